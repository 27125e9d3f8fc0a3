//! Creates the claims of a restore, and follows each until it is bound.

use std::time::{Duration, Instant};

use anyhow::Result;
use api::{
    LocalVolume, VolumeId,
    builtin::SELECTED_NODE,
    local_volume::{State, TransferProgress, reason},
};
use k8s_openapi::api::core::v1::{Event, Namespace, PersistentVolumeClaim};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client};

use super::{jobs::Session, restore::Restoration};
use crate::cli::{
    cluster::{Cluster, key, latest},
    output::{count, plain},
    progress::Line,
};

/// The agents of a new installation measure their pools within this.
const UNTIL_MEASURED: Duration = Duration::from_secs(30);
/// A claim that has no volume after this long will not get one by itself.
const UNTIL_ADMITTED: Duration = Duration::from_secs(60);
/// Each takes two calls in each round. The controller restores no more of one namespace at once.
const MOST_WATCHED: usize = 16;

pub(super) async fn read_when_measured(client: &Client) -> Result<Cluster, ApiError> {
    let began = Instant::now();
    loop {
        let cluster = Cluster::read(client).await?;
        let is_measured =
            |node: &api::StorageNode| node.status.is_some() && node.pool_reports().len() >= node.spec.pools.len();
        let mut living = cluster.storage_nodes.iter().filter(|node| cluster.is_up(&node.name_any()) == Some(true));
        if (cluster.pool_uses().next().is_some() && living.all(is_measured)) || began.elapsed() > UNTIL_MEASURED {
            return cluster.with_stored_backups(client).await;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

enum Sight {
    Bound(String),
    Underway(String, Option<TransferProgress>),
    /// It has no volume.
    Waiting,
    Failed(String),
}

/// Returns whether every claim that is to be filled now is bound.
pub(super) async fn all(session: &Session<'_>, restorations: Vec<Restoration>) -> Result<bool> {
    let total = restorations.len();
    let mut done = 0;
    let mut watched: Vec<(PersistentVolumeClaim, Option<Line>, Option<Instant>)> = Vec::new();
    for restoration in restorations {
        match create(session.client, &restoration).await {
            Ok(claim) if restoration.is_filled_now => watched.push((claim, None, None)),
            Ok(_) => done += 1,
            // One namespace's quota or policy must not keep the others' claims from coming back.
            Err(error) if error.is_forbidden() || error.is_invalid() || error.is_stale() => eprintln!("error: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    while !watched.is_empty() {
        session.pause().await?;
        let rest = watched.split_off(watched.len().min(MOST_WATCHED));
        for (claim, line, waits_since) in std::mem::take(&mut watched) {
            let name = key(&claim);
            let mut line = line.unwrap_or_else(|| session.board.add(name.clone()));
            match look(session.client, &claim).await? {
                Sight::Bound(node) => {
                    line.end(&format!("{name}: restored on node {node}."));
                    done += 1;
                }
                Sight::Failed(why) => line.end(&format!("error: claim {name}: {why}")),
                Sight::Waiting if waits_since.is_some_and(|since| since.elapsed() > UNTIL_ADMITTED) => {
                    line.end(&format!(
                        "error: claim {name} is created, and waits: {}",
                        why_waiting(session.client, &claim).await?
                    ));
                }
                Sight::Waiting => {
                    line.show("waiting for its volume".into(), None);
                    watched.push((claim, Some(line), waits_since.or(Some(Instant::now()))));
                }
                Sight::Underway(words, progress) => {
                    line.show(words, progress);
                    watched.push((claim, Some(line), None));
                }
            }
        }
        // Those that are held up go to the back, so that they hide no others.
        watched.splice(0..0, rest);
    }
    if total > 0 {
        eprintln!("Done: {done} of {}.", count(total, "claim"));
    }
    Ok(done == total)
}

async fn create(
    client: &Client,
    Restoration { backup, claim, creates_namespace, .. }: &Restoration,
) -> Result<PersistentVolumeClaim, ApiError> {
    let Some(backup) = backup else { return Ok(claim.clone()) };
    let name = claim.namespace().unwrap_or_default();
    if *creates_namespace {
        let mut namespace = Namespace::default();
        namespace.metadata.name = Some(name.clone());
        client.all().ensure_created(&namespace).await?;
    }
    client.within(&name).ensure_created(backup).await?;
    client.within(&name).create(claim).await
}

async fn look(client: &Client, claim: &PersistentVolumeClaim) -> Result<Sight, ApiError> {
    let live =
        client.within::<PersistentVolumeClaim>(&claim.namespace().unwrap_or_default()).get(&claim.name_any()).await?;
    let Some(live) = live.filter(|live| live.uid() == claim.uid()) else {
        return Ok(Sight::Failed("it has been deleted".into()));
    };
    let id = VolumeId::for_claim(&claim.uid().unwrap_or_default()).map(|id| id.to_string()).unwrap_or_default();
    let local = client.all::<LocalVolume>().get(&id).await?.filter(|local| local.spec.state != State::Erase);
    let is_bound = live.status.and_then(|status| status.phase).as_deref() == Some("Bound");
    let Some(local) = local else {
        // Kubernetes gives a claim any volume that is free and suits it, whatever its data source.
        let other = "Kubernetes has bound it to a volume that existed, so it is not restored; delete it, and reserve that volume";
        return Ok(if is_bound { Sight::Failed(other.into()) } else { Sight::Waiting });
    };
    let progress = local.status.as_ref().and_then(|status| status.progress);
    Ok(match local.current_ready() {
        _ if is_bound => Sight::Bound(local.spec.node.to_string()),
        Some(ready) if ready.reason == reason::GIVEN_UP => {
            Sight::Failed(format!("{}. Delete the claim before you try again", plain(&ready.message)))
        }
        Some(ready) if ready.reason == reason::WORKING => Sight::Underway(plain(&ready.message), progress),
        Some(ready) if !ready.is_true() => Sight::Underway(format!("held up: {}", plain(&ready.message)), None),
        Some(_) => Sight::Underway("binding it".into(), None),
        None => Sight::Underway(format!("waiting for node {}", local.spec.node), None),
    })
}

async fn why_waiting(client: &Client, claim: &PersistentVolumeClaim) -> Result<String, ApiError> {
    let about_it =
        ListParams::default().fields(&format!("type=Warning,involvedObject.uid={}", claim.uid().unwrap_or_default()));
    let warnings = client.within::<Event>(&claim.namespace().unwrap_or_default()).list(about_it).await?;
    let otherwise = if claim.annotations().contains_key(SELECTED_NODE) {
        "`mountwright doctor` may say why"
    } else {
        "no pod of it is scheduled"
    };
    Ok(plain(latest(warnings.iter()).and_then(|warning| warning.message.as_deref()).unwrap_or(otherwise)))
}
