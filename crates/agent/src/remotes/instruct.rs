//! The orders that a client's keepers get after each look at its mounts, apart from those of a handover.

use std::path::PathBuf;

use api::{
    node_remotes::RemoteClient,
    remote_filesystem::{DEFAULT_FLUSH_PERIOD, DEFAULT_UPLOAD_TIMEOUT},
};
use host::mountinfo::Mount;
use keeper::protocol::{Order, Role};

use super::{
    handover::{Situation, are_few},
    unsent,
};
use crate::{
    Agent,
    keepers::{self, Keeper},
};

/// What the pods have of one client.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// They have been moved to the leader's mount.
    pub(super) moved: bool,
    pub(super) in_use: bool,
    /// One that is not being deleted has been granted it.
    pub(super) awaited: bool,
}

/// `is_held` says whether files are still open in a keeper's client.
pub(super) fn instruct(
    agent: &Agent,
    keepers: &[Keeper],
    grant: Option<&RemoteClient>,
    Demand { moved, in_use, awaited }: Demand,
    is_held: impl Fn(&Keeper) -> bool,
) {
    let leader = keepers::leader(keepers).filter(|_| moved).map(|leader| &leader.report.keeper);
    let has_successor = keepers.iter().any(|keeper| keeper.role == Role::Standby);
    for keeper in keepers {
        let (report, leads) = (&keeper.report, leader == Some(&keeper.report.keeper));
        if let Some(grant) = grant {
            let flush_period = grant.flush_period_seconds.unwrap_or(DEFAULT_FLUSH_PERIOD).into();
            keeper.order(Order::Configure { hang_timeout: grant.hang_timeout_seconds.map(Into::into), flush_period });
            let seconds = grant.upload_timeout_seconds.unwrap_or(DEFAULT_UPLOAD_TIMEOUT).into();
            keeper.order(Order::LimitUploads { seconds });
        }
        if leader.is_some() || !in_use {
            keeper.order(Order::Release {
                below: report.generation.saturating_add(u64::from(!leads && !report.serving)),
            });
        }
        // Otherwise a new pod would wait for the end of a long upload.
        let is_uploading = keeper.role == Role::Writer && report.uploads.bytes > 0 && !report.uploads.stalled;
        if awaited && is_uploading && !has_successor {
            agent.keepers.recall(keeper);
        } else if report.retiring && (!in_use || (leader.is_some() && !leads && !is_held(keeper))) {
            agent.keepers.dismiss(keeper);
        }
    }
}

/// rclone repeats a stalled upload whatever the backend holds by then. So a file that no pod on the node can reach
/// any more, and that one elsewhere could be writing, is taken from it. `mounted` are the directories that pods have,
/// which includes those whose grant has gone.
pub(super) fn set_stalled_aside(agent: &Agent, keeper: &Keeper, mounts: &[Mount], mounted: &[String]) {
    if !keeper.report.uploads.stalled {
        return;
    }
    let in_use = || [granted_directories(agent, keeper), mounted.to_vec()].concat();
    let directories = in_use();
    let is_in_use = |path: &PathBuf| directories.iter().any(|directory| path.starts_with(directory));
    if !unsent::of(keeper, mounts).iter().all(is_in_use) {
        agent.keepers.set_aside(keeper, in_use);
    }
}

fn granted_directories(agent: &Agent, keeper: &Keeper) -> Vec<String> {
    let users = agent.grant(&keeper.report.client).into_iter().flat_map(|grant| grant.users);
    users.filter(|user| user.refusal.is_none()).map(|user| user.path).collect()
}

/// Such files are compared with the backend when the client starts. It starts again for that when its keeper says that
/// it is time or when a new pod misses them, as soon as that harms no other pod. Returns what it waits for.
pub(super) fn retry(situation: &Situation, keeper: &Keeper, live: &Mount) -> host::Result<Option<String>> {
    let Situation { agent, mounts, .. } = situation;
    let misses_files =
        |directory: &String| unsent::has_leftovers_in(keeper, mounts, directory.as_ref()).unwrap_or(false);
    let is_missed = keeper.report.set_aside && granted_directories(agent, keeper).iter().any(misses_files);
    let is_due = keeper.report.retry_is_due || is_missed;
    let uploads = keeper.report.uploads;
    let obstacle = if !is_due {
        None
    } else if uploads.stalled || are_few(uploads) {
        situation.user_of(live)?.map(|(_, why)| why)
    } else {
        Some("it is uploading other files".into())
    };
    match (is_due && obstacle.is_none(), keeper.report.paused) {
        (true, false) => keeper.order(Order::Pause),
        (true, true) => keeper.order(Order::Retry),
        (false, true) => keeper.order(Order::Resume),
        (false, false) => {}
    }
    Ok(obstacle)
}
