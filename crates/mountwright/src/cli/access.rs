//! The flags that say which cluster and which namespace a command is about, and who asks. They are kubectl's.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use runtime::{
    Client,
    connection::{ConnectError, Options},
};

const NAMESPACE: &str = "mountwright";

#[derive(Args)]
pub struct Access {
    /// How to reach the cluster [default: $KUBECONFIG, ~/.kube/config, the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The kubeconfig's cluster [default: the context's]
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user [default: the context's]
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// Act as this user or service account
    #[arg(long = "as", global = true, value_name = "NAME")]
    as_user: Option<String>,
    /// With --as, act as a member of this group; may be repeated
    #[arg(long, global = true, value_name = "NAME")]
    as_group: Vec<String>,
    /// With --as, act with this UID
    #[arg(long, global = true, value_name = "UID")]
    as_uid: Option<String>,
    /// How long to wait for each answer of the API server; 0 means the default [default: 30s]
    #[arg(long, global = true, value_parser = timeout, value_name = "DURATION")]
    request_timeout: Option<Duration>,
    /// The namespace of the claims in question; for controller and convert, Mountwright's own
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("write it like 5s or 2m")]
pub struct NotATimeout;

/// To kubectl, a bare number is seconds.
pub fn timeout(text: &str) -> Result<Duration, NotATimeout> {
    if let Ok(seconds) = text.parse() {
        return Ok(Duration::from_secs(seconds));
    }
    let duration: jiff::SignedDuration = text.parse().map_err(|_| NotATimeout)?;
    duration.try_into().map_err(|_| NotATimeout)
}

impl Access {
    pub fn connect(&self) -> Result<Client, ConnectError> {
        // Scripts pass an unset variable as an empty value, which kubectl takes for no flag.
        let given = |flag: &Option<String>| flag.clone().filter(|value| !value.is_empty());
        Client::connect(&Options {
            kubeconfig: self.kubeconfig.clone(),
            context: given(&self.context),
            cluster: given(&self.cluster),
            user: given(&self.user),
            as_user: given(&self.as_user),
            as_groups: self.as_group.clone(),
            as_uid: given(&self.as_uid),
            deadline: self.request_timeout.filter(|deadline| !deadline.is_zero()),
        })
    }

    pub fn own_namespace(&self) -> String {
        self.namespace.clone().or_else(|| std::env::var("POD_NAMESPACE").ok()).unwrap_or_else(|| NAMESPACE.into())
    }
}
