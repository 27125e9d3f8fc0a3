//! The Services in front of the servers. They are in our namespace, as the servers are, so no share
//! can own one: a Service that the plan lacks is deleted.

use api::{Problem, nfs_share::ServiceType, node_exports::PORT};
use k8s_openapi::api::core::v1::Service;
use runtime::ApiError;
use serde_json::json;

use super::{
    Job, Shares,
    objects::{self, NFS_PORT_NAME},
    plan::WantedService,
};
use crate::{feature::REFUSAL_RETRY, helpers::pod::CLIENT};

impl Shares {
    pub(super) async fn write_service(&self, name: &str) -> Result<(), ApiError> {
        let plan = self.plan();
        let services = self.client.within::<Service>(&self.view.config.namespace);
        let outcome = match (self.view.service(name), plan.services.get(name)) {
            (Some(found), None) => return services.delete(&found.revision).await,
            (Some(found), Some(wanted)) if differs(&found, wanted) => {
                services.apply(&object(name, wanted, None)).await.map(drop)
            }
            (None, Some(wanted)) => match services.apply(&object(name, wanted, wanted.address.as_deref())).await {
                // The old address is taken. Mounts of that address then hang, but new pods on other nodes work.
                Err(error) if error.is_invalid() && wanted.address.is_some() => {
                    services.apply(&object(name, wanted, None)).await.map(drop)
                }
                outcome => outcome.map(drop),
            },
            _ => Ok(()),
        };
        self.note_refusal(name, outcome.err().map(|error| Problem::new("ServiceRefused", error.to_string())));
        Ok(())
    }

    /// The next plan puts a refusal where people see it.
    fn note_refusal(&self, name: &str, refusal: Option<Problem>) {
        let mut refused = self.refused_services.lock();
        let is_news = refused.remove(name) != refusal;
        if is_news {
            self.queue.add(Job::Plan);
        }
        if let Some(problem) = refusal {
            if is_news {
                tracing::warn!(name, "cannot write an NFS server's Service: {problem}");
            }
            refused.insert(name.into(), problem);
            self.queue.add_within(Job::Service(name.into()), REFUSAL_RETRY);
        }
    }
}

fn differs(found: &objects::Service, wanted: &WantedService) -> bool {
    let leads_to_server = found.export == wanted.export && found.targets_named_port;
    let has_node_port = wanted.spec.node_port.is_none_or(|port| found.node_port == Some(port));
    !leads_to_server || !has_node_port || found.kind != wanted.spec.kind
}

fn object(name: &str, wanted: &WantedService, address: Option<&str>) -> Service {
    let labels = json!({"app.kubernetes.io/name": "mountwright", CLIENT: wanted.export});
    // Otherwise the server would see a node's address in place of the client's.
    let policy = (wanted.spec.kind != ServiceType::ClusterIP).then_some("Local");
    let port = json!({"name": "nfs", "port": PORT, "targetPort": NFS_PORT_NAME, "nodePort": wanted.spec.node_port});
    let service = json!({
        "metadata": {"name": name, "labels": labels, "annotations": {"mountwright.dev/for": wanted.purpose}},
        "spec": {"type": wanted.spec.kind, "selector": labels, "ports": [port], "clusterIP": address, "externalTrafficPolicy": policy},
    });
    serde_json::from_value(service).expect("each field has its type")
}
