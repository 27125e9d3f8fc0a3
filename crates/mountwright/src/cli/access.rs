//! The flags that say which cluster and which namespace a command is about.

use std::path::PathBuf;

use clap::Args;
use runtime::{Client, client::ConnectError};

const NAMESPACE: &str = "mountwright";

#[derive(Args)]
pub struct Access {
    /// How to reach the cluster [default: $KUBECONFIG, ~/.kube/config, the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace of the claims in question; for controller and convert, Mountwright's own
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl Access {
    pub async fn connect(&self) -> Result<Client, ConnectError> {
        Client::connect(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }

    pub fn own_namespace(&self) -> String {
        self.namespace.clone().or_else(|| std::env::var("POD_NAMESPACE").ok()).unwrap_or_else(|| NAMESPACE.into())
    }
}
