//! `doctor`: reads the cluster, or as much of it as the user may, and runs the checks or walks one chain.

use anyhow::{Context, Result};
use runtime::Client;

use super::{
    Target,
    chain::Chain,
    checks,
    cluster::{Cluster, key, not_found},
    findings::Findings,
};

/// The whole cluster. `namespace` limits only the pods, claims, snapshots, schedules and shares that are looked at.
pub fn survey(cluster: &Cluster, namespace: Option<&str>) -> Findings {
    // Every other finding would only follow from this one.
    if let Some(finding) = checks::installed(cluster) {
        return Findings::new(vec![finding]);
    }
    Findings::new([checks::all(cluster, namespace), Chain::new(cluster).survey(namespace)].concat())
}

pub async fn run(client: &Client, target: Option<Target>, namespace: Option<&str>) -> Result<Findings> {
    let Some(target) = target else {
        return Ok(survey(&Cluster::read(client).await?.with_stored_backups(client).await?, namespace));
    };
    let namespace = namespace.unwrap_or(client.default_namespace());
    let cluster = Cluster::read_as_allowed(client, namespace).await?.with_stored_backups(client).await?;
    let chain = Chain::new(&cluster);
    Ok(Findings::new(match target {
        Target::Claim(name) => chain.of_claim(
            cluster.claim(&format!("{namespace}/{name}")).with_context(|| not_found(namespace, "claim", &name))?,
        ),
        Target::Pod(name) => {
            let pod = cluster.pods.iter().find(|pod| key(*pod) == format!("{namespace}/{name}"));
            chain.of_pod(pod.with_context(|| not_found(namespace, "pod", &name))?)
        }
    }))
}
