//! A restore in place from a backup. Unlike a snapshot, a backup is as near to one node as to another.

use api::{
    Explain, Problem,
    local_volume::{Filesystem, reason::POOL_UNAVAILABLE},
    volume_backup::Unusable,
    volume_move::{Request, reason},
    volume_replacement::Member,
};

use super::{Bound, Facts, Obstacle, Wish, choose_node, place_on};

pub(super) fn admit(
    request: &Request,
    facts: &Facts<'_>,
    bound: Bound<'_>,
    name: &str,
) -> Result<Vec<Member>, Obstacle> {
    let unusable = |why: Unusable| {
        let problem = Problem { cause: format!("VolumeBackup {name} {why}"), ..why.problem(reason::REFUSED) };
        match why {
            Unusable::NotReady => Obstacle::Wait(problem.with_reason(reason::HELD_UP)),
            _ => Obstacle::Refuse(problem),
        }
    };
    let backup = facts.backup.clone().unwrap_or(Err(Unusable::NotReady)).map_err(unusable)?;
    let local = bound.own_volume()?;
    let wish = Wish { source: None, backup: Some((&backup).into()), ..Wish::to_copy(bound, local) };
    let contents = &backup.contents;
    if contents.is_raw() != (wish.filesystem == Filesystem::Raw) {
        return Err(Obstacle::refuse("the backup has another volumeMode than the claim", "use a backup of this claim"));
    }
    if contents.used > wish.size {
        let cause = format!("the backup holds {}, and the claim has only {}", contents.used.coarse(), wish.size);
        return Err(Obstacle::refuse(cause, "grow the claim first"));
    }
    let present = &local.spec.node;
    match facts.node(present) {
        // The old volume could not be closed, so its claim would never be switched.
        Some(_) if local.current_ready().is_some_and(|ready| ready.reason == POOL_UNAVAILABLE) => {
            Err(Obstacle::refuse(
                format!("the claim's volume is in a pool that does not work on node {present}"),
                "repair the pool; or, if its disk is dead, delete the claim and restore the backup into a new one",
            ))
        }
        Some(node) => place_on(request, facts, &wish, node, Some(present)).map(|(members, _)| members),
        // Its node has gone for good, which is what a backup is for.
        None => choose_node(request, facts, &wish, Some(present), true),
    }
}
