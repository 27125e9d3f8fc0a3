//! Where the cluster is, how to reach it and as whom, decided as kubectl decides it. kube reads the files, but
//! we choose from them. kube's own choice fails on a file in `KUBECONFIG` that is missing and on an empty entry in
//! `NO_PROXY`, lets `NO_PROXY` overrule `proxy-url`, and takes an unknown user for an anonymous one.

use std::{env, io::ErrorKind, path::PathBuf, time::Duration};

use kube::{
    Config,
    config::{AuthInfo, Cluster, Context, ExecAuthCluster, InClusterError, Kubeconfig, KubeconfigError},
};
use rustls_pki_types::{CertificateDer, pem::PemObject};

use crate::proxy::{self, InvalidProxy, Proxy};

/// kubectl's flags.
#[derive(Default)]
pub struct Options {
    /// Without one: the files in `KUBECONFIG`, or `~/.kube/config`, or the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub as_user: Option<String>,
    pub as_groups: Vec<String>,
    pub as_uid: Option<String>,
    /// For each call but those that fill caches.
    pub deadline: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(
        "cannot find the cluster: no kubeconfig has a current context, and this is not a pod ({0}); give --kubeconfig or --context"
    )]
    Nowhere(InClusterError),
    #[error("cannot find the cluster: {0}")]
    Unreadable(KubeconfigError),
    #[error("cannot find the cluster: {} is not a kubeconfig: {cause}", file.display())]
    Syntax { file: PathBuf, cause: String },
    #[error("cannot find the cluster: the kubeconfig has no current context; give --context")]
    NoContext,
    #[error("cannot find the cluster: the kubeconfig has no {kind} {name:?}; `kubectl config get-{kind}s` lists them")]
    Unknown { kind: &'static str, name: String },
    #[error("cannot find the cluster: its server in the kubeconfig is not a URL")]
    Server,
    #[error("cannot find the cluster: its certificate authority in the kubeconfig is not PEM")]
    Authority,
    #[error("cannot reach the cluster: {0}")]
    Proxy(InvalidProxy),
    #[error("a group or a UID can be impersonated only with a user; give --as too")]
    NobodyToImpersonate,
    #[error("cannot use the cluster's credentials: {0}")]
    Client(Box<kube::Error>),
}

impl Options {
    pub(crate) fn resolve(&self) -> Result<(Config, Option<Proxy>), ConnectError> {
        let file = self.read_kubeconfig()?;
        let wants_file = self.kubeconfig.is_some() || [&self.context, &self.cluster, &self.user] != [&None; 3];
        let (mut config, proxy) = if wants_file || file.current_context.is_some() {
            self.choose_from(file)?
        } else {
            // A pod's proxy variables are for the world outside. The API server's Service is never out there.
            (Config::incluster().map_err(ConnectError::Nowhere)?, None)
        };
        config.proxy_url = proxy.as_ref().map(|proxy| proxy.url().clone());
        self.impersonate(&mut config.auth_info)?;
        Ok((config, proxy))
    }

    /// Of several files, the first that has a name or a current context wins.
    fn read_kubeconfig(&self) -> Result<Kubeconfig, ConnectError> {
        let files = match (&self.kubeconfig, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
            (Some(file), _) => vec![file.clone()],
            (None, Some(list)) => env::split_paths(&list).collect(),
            (None, None) => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
        };
        let may_be_missing = self.kubeconfig.is_none();
        let mut merged = Kubeconfig::default();
        for file in files {
            let mut next = match Kubeconfig::read_from(&file) {
                Ok(next) => next,
                Err(KubeconfigError::ReadConfig(error, _)) if may_be_missing && error.kind() == ErrorKind::NotFound => {
                    continue;
                }
                // A snippet could show a token.
                Err(KubeconfigError::Parse(error)) => {
                    return Err(ConnectError::Syntax { file, cause: error.without_snippet().to_string() });
                }
                Err(error) => return Err(ConnectError::Unreadable(error)),
            };
            next.current_context = non_empty(next.current_context);
            merged = merged.merge(next).map_err(ConnectError::Unreadable)?;
        }
        Ok(merged)
    }

    fn choose_from(&self, file: Kubeconfig) -> Result<(Config, Option<Proxy>), ConnectError> {
        let unknown = |kind, name: &str| ConnectError::Unknown { kind, name: name.into() };
        let context = match self.context.as_ref().or(file.current_context.as_ref()) {
            Some(name) => {
                let found = file.contexts.into_iter().find(|context| context.name == *name);
                found.and_then(|found| found.context).ok_or_else(|| unknown("context", name))?
            }
            None if self.cluster.is_some() => Context::default(),
            None => return Err(ConnectError::NoContext),
        };
        let cluster_name = self.cluster.as_ref().unwrap_or(&context.cluster);
        let cluster = file.clusters.into_iter().find(|cluster| cluster.name == *cluster_name);
        let cluster = cluster.and_then(|found| found.cluster).ok_or_else(|| unknown("cluster", cluster_name))?;
        let user_name = self.user.as_ref().or(context.user.as_ref());
        let user = match (file.auth_infos.into_iter().find(|user| Some(&user.name) == user_name), &self.user) {
            (Some(found), _) => found.auth_info.unwrap_or_default(),
            (None, Some(name)) => return Err(unknown("user", name)),
            (None, None) => AuthInfo::default(),
        };

        let mut config = config_of(&cluster, user)?;
        if let Some(namespace) = non_empty(context.namespace) {
            config.default_namespace = namespace;
        }
        let proxy = match non_empty(cluster.proxy_url) {
            Some(url) => Proxy::parse(&url, "the kubeconfig's proxy-url").map(Some),
            None => proxy::from_environment(&config.cluster_url),
        };
        Ok((config, proxy.map_err(ConnectError::Proxy)?))
    }

    /// Each flag replaces its own field of the kubeconfig's user.
    fn impersonate(&self, user: &mut AuthInfo) -> Result<(), ConnectError> {
        user.impersonate = self.as_user.clone().or(non_empty(user.impersonate.take()));
        user.impersonate_uid = self.as_uid.clone().or(non_empty(user.impersonate_uid.take()));
        if !self.as_groups.is_empty() {
            user.impersonate_groups = Some(self.as_groups.clone());
        }
        let has_groups = user.impersonate_groups.as_ref().is_some_and(|groups| !groups.is_empty());
        if user.impersonate.is_none() && (has_groups || user.impersonate_uid.is_some()) {
            return Err(ConnectError::NobodyToImpersonate);
        }
        Ok(())
    }
}

fn config_of(cluster: &Cluster, mut user: AuthInfo) -> Result<Config, ConnectError> {
    // This form has the certificate authority's bytes, whether they were in the kubeconfig or in a file.
    let loaded = ExecAuthCluster::try_from(cluster).map_err(ConnectError::Unreadable)?;
    let server = cluster.server.as_ref().and_then(|server| server.parse().ok()).ok_or(ConnectError::Server)?;
    let mut config = Config::new(server);
    if let Some(pem) = &loaded.certificate_authority_data {
        let certificates = CertificateDer::pem_slice_iter(pem).map(|found| found.map(|der| der.to_vec()));
        config.root_cert = Some(certificates.collect::<Result<_, _>>().map_err(|_| ConnectError::Authority)?);
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name = non_empty(cluster.tls_server_name.clone());
    if let Some(plugin) = user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(loaded);
    }
    config.auth_info = user;
    Ok(config)
}

/// To Go, an empty string is an absent one.
fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}
