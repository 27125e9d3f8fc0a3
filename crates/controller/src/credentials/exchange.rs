//! One HTTP request and its reply, within limits of time and size. A redirect is not followed, as it
//! would take the credential to another server. This uses the hyper and rustls that kube links already;
//! reqwest would only wrap them.

use std::time::Duration;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::error::{ReplyError, RequestError};

const DEADLINE: Duration = Duration::from_secs(30);
/// The longest session tokens have some kilobytes.
const LARGEST_REPLY: usize = 64 << 10;

pub(super) struct Exchange {
    request: http::Request<String>,
    tls: ClientConfig,
    deadline: Duration,
}

impl Exchange {
    pub(super) fn new(request: http::Request<String>, ca_bundle: Option<&str>) -> Result<Self, RequestError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match ca_bundle {
            Some(pem) => {
                CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).flatten().collect()
            }
            None => rustls_native_certs::load_native_certs().certs,
        });
        if ca_bundle.is_some() && roots.is_empty() {
            return Err(RequestError::CaBundle);
        }
        #[expect(deprecated, reason = "so we get the provider that kube has, and link no second one")]
        let tls = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        Ok(Self { request, tls, deadline: DEADLINE })
    }

    pub(super) async fn run(self) -> Result<(http::StatusCode, Vec<u8>), ReplyError> {
        let host = self.request.uri().host().unwrap_or_default().to_owned();
        let connector =
            hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(self.tls).https_or_http().enable_http1().build();
        let exchange = async {
            let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
            let reply = client
                .request(self.request)
                .await
                .map_err(|error| ReplyError::Unreachable { host: host.clone(), cause: causes(&error) })?;
            let status = reply.status();
            match Limited::new(reply.into_body(), LARGEST_REPLY).collect().await {
                Ok(body) => Ok((status, body.to_bytes().into())),
                Err(error) if error.is::<LengthLimitError>() => Err(ReplyError::TooLong(LARGEST_REPLY)),
                Err(error) => Err(ReplyError::BrokenOff(causes(&*error))),
            }
        };
        let late = |_| Err(ReplyError::Late { host: host.clone(), deadline: self.deadline });
        tokio::time::timeout(self.deadline, exchange).await.unwrap_or_else(late)
    }
}

fn causes(error: &dyn std::error::Error) -> String {
    Vec::from_iter(std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string)).join(": ")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    /// The server sends `start`, then `more` over and over, and never closes first.
    async fn fails(start: &'static str, more: &'static str, deadline: Duration) -> String {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let request =
            http::Request::post(format!("http://{}", listener.local_addr().unwrap())).body(String::new()).unwrap();
        std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            let _ = stream.read(&mut [0; 1024]).and_then(|_| stream.write_all(start.as_bytes()));
            while !more.is_empty() && stream.write_all(more.as_bytes()).is_ok() {}
            let _ = stream.read_to_end(&mut Vec::new());
        });
        Exchange { deadline, ..Exchange::new(request, None).unwrap() }.run().await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_reply_that_never_ends_is_given_up() {
        assert!(fails("HTTP/1.1 200 OK\r\n\r\n", "on and on ", DEADLINE).await.contains("more than 65536 bytes"));
        assert!(fails("HTTP/1.1 200 OK\r\n\r\n{", "", Duration::from_millis(100)).await.contains("did not finish"));
        assert!(fails("gibberish\r\n\r\n", "", DEADLINE).await.contains("cannot reach 127.0.0.1"));
    }
}
