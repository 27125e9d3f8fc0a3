//! A client for servers other than the API server. It follows no redirect, as that would take a credential to another
//! server. Nor does it repeat a request, as that may have spent the credential.

use reqwest::{Client, redirect, retry};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::proxy::Proxy;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("caBundle holds no certificate")]
    CaBundle,
    #[error("the url or the proxy cannot be used: {0}")]
    Client(String),
}

impl api::Explain for SetupError {
    fn cure(&self) -> Option<String> {
        matches!(self, Self::CaBundle).then(|| "give it as PEM, not in base64".into())
    }
}

impl From<reqwest::Error> for SetupError {
    fn from(error: reqwest::Error) -> Self {
        Self::Client(causes(error))
    }
}

pub fn client(ca_bundle: Option<&str>, proxy: Option<&Proxy>) -> Result<Client, SetupError> {
    let mut client = Client::builder()
        .tls_backend_preconfigured(tls(ca_bundle)?)
        .redirect(redirect::Policy::none())
        .retry(retry::never())
        // The caller has chosen the proxy, so reqwest must not read the variables by its own rules.
        .no_proxy();
    if let Some(proxy) = proxy {
        client = client.proxy(reqwest::Proxy::all(proxy.url().to_string())?);
    }
    Ok(client.build()?)
}

fn tls(ca_bundle: Option<&str>) -> Result<ClientConfig, SetupError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_bundle {
        Some(pem) => CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).flatten().collect(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    if ca_bundle.is_some() && roots.is_empty() {
        return Err(SetupError::CaBundle);
    }
    #[expect(deprecated, reason = "so we get the provider that kube has, and link no second one")]
    Ok(ClientConfig::builder().with_root_certificates(roots).with_no_client_auth())
}

/// Without the URL, whose query may hold a key.
pub fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
