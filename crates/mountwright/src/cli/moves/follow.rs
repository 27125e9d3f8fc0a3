//! Creates the requests of a plan, a few at a time, and follows each to its end.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use api::{
    VolumeMove, VolumeRestore,
    volume_move::{Aim, Phase, Request, RequestKind, VolumeMoveSpec, VolumeRestoreSpec, reason::REFUSED},
};
use jiff::Timestamp;
use runtime::{ApiError, Client};
use serde_json::json;

use super::{
    plan::{Task, keep_text},
    progress::{activity, conclusion},
};
use crate::cli::{
    claim_names::name_prefix,
    output::count,
    progress::{Board, Line},
};

const POLL: Duration = Duration::from_millis(250);
const STOPPED: &str = "what has begun goes on, and until it ends the same command follows it again";

/// Returns whether all have succeeded.
pub(super) async fn all(client: &Client, tasks: Vec<Task>, at_once: usize, limit: Option<Duration>) -> Result<bool> {
    let total = tasks.len();
    let mut waiting = VecDeque::from(tasks);
    let mut running: Vec<(Request, Line)> = Vec::new();
    let mut succeeded = 0;
    let board = Board::default();
    let started = Instant::now();
    while !waiting.is_empty() || !running.is_empty() {
        if limit.is_some_and(|limit| started.elapsed() >= limit) {
            bail!("the time is up; {STOPPED}");
        }
        while let Some(next) = waiting.pop_front_if(|next| running.len() < at_once || next.has_begun()) {
            let begun = if next.has_begun() { change(client, next).await } else { create(client, next.request).await };
            let request = match begun {
                // One namespace's quota or policy must not keep the others' claims on the node.
                Err(error) if total > 1 && (error.is_forbidden() || error.is_invalid()) => {
                    board.say(&format!("error: {error}"));
                    continue;
                }
                begun => begun?,
            };
            board.say(&format!("Following {} {}/{}.", request.kind().name(), request.namespace(), request.name()));
            let line = board.add(request.claim_key());
            running.push((request, line));
        }
        tokio::time::sleep(POLL).await;
        for (request, mut line) in std::mem::take(&mut running) {
            let live = read(client, &request).await.context(STOPPED)?;
            match live {
                Some(live) if live.status.phase.has_ended() => {
                    line.end(&conclusion(&live));
                    succeeded += usize::from(live.status.phase == Phase::Succeeded);
                    forget_if_refused(client, &live).await?;
                }
                Some(live) => {
                    let (words, progress) = activity(&live);
                    line.show(words, progress);
                    running.push((live, line));
                }
                None => line.end(&format!(
                    "error: {} {} has been deleted, which cancels it unless it was switching already",
                    request.kind().name(),
                    request.name()
                )),
            }
        }
    }
    if total > 1 {
        eprintln!("Done: {succeeded} of {}.", count(total, "move"));
    }
    Ok(succeeded == total)
}

async fn create(client: &Client, request: Request) -> Result<Request, ApiError> {
    let namespace = request.namespace().to_owned();
    let Request { mut metadata, claim_name, aim, pods, keep_original, bytes_per_second, .. } = request;
    metadata.generate_name = Some(name_prefix(&claim_name, Timestamp::now()));
    let keep_original = keep_text(keep_original);
    Ok(match aim {
        Aim::Move { node, class: storage_class_name } => {
            let node_name = node.map(|node| node.0);
            let spec =
                VolumeMoveSpec { claim_name, node_name, storage_class_name, pods, keep_original, bytes_per_second };
            client.within(&namespace).create(&VolumeMove { metadata, spec, status: None }).await?.into()
        }
        Aim::Restore(from) => {
            let spec = VolumeRestoreSpec { claim_name, from, pods, keep_original };
            client.within(&namespace).create(&VolumeRestore { metadata, spec, status: None }).await?.into()
        }
    })
}

async fn change(client: &Client, Task { request, changes }: Task) -> Result<Request, ApiError> {
    if changes.is_empty() {
        return Ok(request);
    }
    let (namespace, name) = (request.namespace(), request.name());
    let patch = json!({"spec": changes});
    Ok(match request.kind() {
        RequestKind::VolumeMove => client.within::<VolumeMove>(namespace).patch_regardless(name, patch).await?.into(),
        RequestKind::VolumeRestore => {
            client.within::<VolumeRestore>(namespace).patch_regardless(name, patch).await?.into()
        }
    })
}

async fn read(client: &Client, request: &Request) -> Result<Option<Request>, ApiError> {
    let (namespace, name) = (request.namespace(), request.name());
    let live: Option<Request> = match request.kind() {
        RequestKind::VolumeMove => client.within::<VolumeMove>(namespace).get(name).await?.map(Into::into),
        RequestKind::VolumeRestore => client.within::<VolumeRestore>(namespace).get(name).await?.map(Into::into),
    };
    Ok(live.filter(|live| live.uid() == request.uid()))
}

/// It has done nothing, and its reason has been shown.
async fn forget_if_refused(client: &Client, request: &Request) -> Result<(), ApiError> {
    if request.ready().is_none_or(|ready| ready.reason != REFUSED) {
        return Ok(());
    }
    let (namespace, seen) = (request.namespace(), (&request.metadata).into());
    let deleted = match request.kind() {
        RequestKind::VolumeMove => client.within::<VolumeMove>(namespace).delete(&seen).await,
        RequestKind::VolumeRestore => client.within::<VolumeRestore>(namespace).delete(&seen).await,
    };
    crate::cli::cluster::if_allowed(deleted).map(drop)
}
