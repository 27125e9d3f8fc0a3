//! The Services in front of the servers. They are in our namespace, as the servers are, so no share
//! can own one: a Service that the plan lacks is deleted.

use api::{nfs_share::ServiceType, node_exports::PORT};
use k8s_openapi::api::core::v1::Service;
use runtime::ApiError;
use serde_json::json;

use super::plan::WantedService;
use crate::{
    Controller, Job, REFUSAL_RETRY,
    observed::{CLIENT, NFS_PORT_NAME},
};

pub(crate) async fn write(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let (namespace, plan) = (&controller.config.namespace, controller.share_plan());
    let services = controller.client.within::<Service>(namespace);
    let outcome = match (controller.observed.services.get(&format!("{namespace}/{name}")), plan.services.get(name)) {
        (Some(found), None) => return services.delete(&found.revision).await,
        (Some(found), Some(wanted))
            if (&found.export, found.kind) != (&wanted.export, wanted.spec.kind)
                || !found.targets_server
                || wanted.spec.node_port.is_some_and(|port| found.node_port != Some(port)) =>
        {
            services.apply(&object(name, wanted, None)).await.map(drop)
        }
        (None, Some(wanted)) => match services.apply(&object(name, wanted, wanted.address.as_deref())).await {
            // Mounts at the old address then hang, but new pods on other nodes work.
            Err(error) if error.is_invalid() && wanted.address.is_some() => {
                services.apply(&object(name, wanted, None)).await.map(drop)
            }
            outcome => outcome.map(drop),
        },
        _ => Ok(()),
    };
    let (problem, mut refused) = (outcome.err().map(|error| error.to_string()), controller.refused_services.lock());
    if refused.remove(name) != problem {
        problem.iter().for_each(|problem| tracing::warn!(name, "cannot write an NFS server's Service: {problem}"));
        controller.queue.add(Job::Shares);
    }
    if let Some(problem) = problem {
        refused.insert(name.into(), problem);
        controller.queue.add_within(Job::Service(name.into()), REFUSAL_RETRY);
    }
    Ok(())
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
