//! `fsck`: asks a volume's agent to check or repair its filesystem. The agent refuses while the volume is mounted
//! anywhere. The plan only says so sooner, and with names.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use api::{
    LocalVolume,
    builtin::{claims_of, has_ended},
    fsck::{Mode, Outcome},
    local_volume::{Filesystem, FsckReport, FsckRequest, Location, State},
    persistent_volume::Volume,
};
use kube::ResourceExt;
use runtime::Client;
use serde_json::json;

use super::{
    Target,
    cluster::{Cluster, key, named, node_of, not_found, volume_of},
    output::plain,
    plan::{Action, Plan},
};

/// An agent sees a request in well under a second.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

/// `wanted` is `pvc/NAME`, or a volume's id.
pub fn plan(cluster: &Cluster, namespace: &str, wanted: &str, mode: Mode) -> Result<Plan> {
    let local = find(cluster, namespace, wanted)?;
    let id = local.name_any();
    let node = &local.spec.node;
    ensure!(local.spec.state == State::Committed, "{id} is still being made, or is being erased");
    ensure!(local.spec.filesystem != Filesystem::Raw, "{id} is a raw volume; check it from a pod that has the device");
    ensure!(
        !matches!(local.spec.location, Location::HostPath(_)),
        "{id} is local-lvm-provisioner's, and always mounted; docs/volumes.md says how to repair it by hand"
    );
    let is_served = named(&cluster.storage_nodes, node.as_str()).is_some_and(|found| cluster.is_served(found));
    ensure!(is_served, "the agent on node {node}, which has {id}, does not run");
    ensure!(
        local.pending_fsck().is_none(),
        "{id} is being checked already; `kubectl get localvolume {id} -o yaml` shows the result"
    );

    let claim = local.spec.claim.as_ref().map(|claim| claim.key());
    let claim = claim.filter(|key| {
        cluster.claim(key).map(ResourceExt::uid) == local.spec.claim.as_ref().map(|claim| Some(claim.uid.clone()))
    });
    if let Some(claim) = &claim {
        // A pod that waits for a volume which does not mount is not in the way, and starts after the repair.
        let mut running = cluster
            .pods
            .iter()
            .filter(|pod| node_of(pod).is_some() && !has_ended(pod) && api::builtin::is_running(pod));
        if let Some(pod) = running.find(|pod| claims_of(pod).contains(claim)) {
            bail!("{id} is mounted in pod {}; stop it first", key(pod));
        }
    }
    let verb = match mode {
        Mode::Check => "check",
        Mode::Repair => "repair",
        Mode::RepairWithoutLog => "discard the log of, and repair,",
    };
    let mut plan = Plan::default();
    let summary =
        format!("{verb} the filesystem of {id} on node {node}, of claim {}", claim.as_deref().unwrap_or("none"));
    plan.add(summary, [Action::Fsck(id, mode)]);
    if mode != Mode::Check {
        plan.notes.push(
            "a repair may remove damaged files, or move them to lost+found. Copy the volume first if you can".into(),
        );
    }
    Ok(plan)
}

fn find<'a>(cluster: &'a Cluster, namespace: &str, wanted: &str) -> Result<&'a LocalVolume> {
    let Ok(Target::Claim(name)) = wanted.parse() else {
        return named(&cluster.locals, wanted)
            .with_context(|| format!("there is no volume {wanted}; write a claim like pvc/data"));
    };
    let claim = cluster.claim(&format!("{namespace}/{name}"));
    let claim = claim.with_context(|| not_found(namespace, "claim", &name))?;
    let volume = volume_of(claim).and_then(|name| named(&cluster.volumes, name)).map(Volume::parse);
    let local = volume.and_then(|volume| named(&cluster.locals, volume.local_handle().unwrap_or(&volume.name)));
    local.with_context(|| format!("claim {name} has no local volume of Mountwright's"))
}

/// Makes the request, and waits for its result. If we are interrupted, the agent goes on.
pub async fn run(client: &Client, id: &str, mode: Mode) -> Result<()> {
    let locals = client.all::<LocalVolume>();
    let volume_uid = locals.get(id).await?.and_then(|local| local.uid()).with_context(|| format!("{id} has gone"))?;
    let request = FsckRequest { volume_uid, id: jiff::Timestamp::now().to_string(), mode };
    locals.patch_regardless(id, json!({"spec": {"fsck": request}})).await?;
    let started = Instant::now();
    loop {
        let local = locals.get(id).await?.filter(|local| local.spec.fsck.as_ref() == Some(&request));
        let local = local.with_context(|| format!("the request for {id} has been replaced or deleted"))?;
        match local.current_fsck() {
            Some(report) if report.outcome != Outcome::Running => return conclude(id, mode, report),
            None if started.elapsed() > PATIENCE => {
                // A repair must not begin at some later time, when nobody expects it.
                locals.patch_regardless(id, json!({"spec": {"fsck": null}})).await?;
                bail!("the agent on {} has not answered, so the request is withdrawn", local.spec.node);
            }
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

fn conclude(id: &str, mode: Mode, report: &FsckReport) -> Result<()> {
    if report.outcome != Outcome::Refused {
        report.output.lines().for_each(|line| eprintln!("  {}", plain(line)));
    }
    let command = format!("kubectl mountwright fsck {id} --repair");
    match report.outcome {
        Outcome::Clean => eprintln!("{id} is clean."),
        Outcome::Repaired => eprintln!("{id} has been repaired. Look in its lost+found, if it has one now."),
        Outcome::Damaged => bail!("{id} is damaged; to repair it, run `{command}`"),
        Outcome::LogIsStuck => {
            bail!("the log of {id} cannot be replayed; to give up its last writes, run `{command} --discard-log`")
        }
        Outcome::Refused => bail!("nothing was done to {id}: {}", plain(&report.output)),
        Outcome::Failed if mode == Mode::Check => bail!("{id} could not be checked; the lines above say why"),
        Outcome::Running | Outcome::Failed => bail!("{id} could not be repaired; restore it from a backup"),
    }
    Ok(())
}
