//! Handing a filesystem over from one client to the next, as for new keys or a new helper. Two clients that
//! write one file each upload their own copy of it, so the new client serves only once the old one cannot write.
//!
//! If no file is open, the old client is paused, checked and ended, and callers wait for the new one. If files
//! are open for reading, the old client's filesystem is made read-only, and it goes on serving those readers.
//! Behind a front no mount is replaced: calls wait there while the old client stores its files and ends.
//! `step` has the rules and `plan` the state machine. This file observes, and applies the actions.

mod plan;
mod step;

use std::{collections::VecDeque, time::Instant};

use api::fuse_client::Writes;
use host::mountinfo::Mount;
use keeper::protocol::Order;

pub(super) use self::plan::Handover;
use self::plan::{Action, Phase, Replacement};
use super::{Remotes, caches, open_files, read_only, view::View};
use crate::keepers::Keeper;

impl Remotes {
    /// Takes the next step. Returns the handover, unless there is none or it is over.
    pub(super) fn advance_handover(
        &self,
        client: &str,
        view: &View,
        has_unconnected_keeper: bool,
        earlier: Option<Handover>,
    ) -> host::Result<Option<Handover>> {
        let siblings = self.sibling_keepers(client);
        let mut handover = earlier.unwrap_or_else(|| Handover::new(Instant::now()));
        match plan::phase(view, &siblings, has_unconnected_keeper, Instant::now()) {
            Phase::None => return Ok(None),
            Phase::Admit(order) => {
                self.keepers.send(order);
                return Ok(None);
            }
            Phase::Wait(None) => {}
            Phase::Wait(Some(reason)) => handover.waits_for = Some(reason.into()),
            Phase::Replace { old, new } => {
                let mount = view.generations.served_by(old);
                let open_file = match mount {
                    Some(mount) => open_files::find(view, mount)?,
                    None => None,
                };
                let is_sealed = mount.is_some_and(|mount| handover.has_sealed(mount));
                let seen = Replacement {
                    view,
                    siblings: &siblings,
                    old,
                    new,
                    open_file,
                    has_unreported_writes: is_sealed && has_unreported_writes(old, view.table.mounts),
                    callers_can_wait: self.callers_can_wait,
                };
                self.replace_client(&mut handover, seen)?;
            }
        }
        Ok(Some(handover))
    }

    fn replace_client(&self, handover: &mut Handover, mut seen: Replacement) -> host::Result<()> {
        let now = Instant::now();
        let mut actions = VecDeque::from(handover.plan(&seen, now));
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Send(order) => {
                    let makes_way =
                        matches!(order.order, Order::GiveWay | Order::Relieve | Order::End | Order::Dismiss);
                    let ends_mount = makes_way && !seen.keeps_files_open();
                    if let Some(mount) = seen.view.generations.served_by(seen.old).filter(|_| ends_mount) {
                        self.retire(&seen.old.report.client, mount);
                    }
                    self.keepers.send(order);
                }
                Action::Seal(mount) => match read_only::enforce(mount, true) {
                    Ok(()) => {
                        seen.has_unreported_writes = has_unreported_writes(seen.old, seen.view.table.mounts);
                        actions.extend(handover.sealed(mount, &seen, Instant::now()));
                    }
                    Err(_) => handover.seal_was_refused(),
                },
                Action::Unseal(mount) => read_only::set(mount, seen.view.is_read_only())?,
            }
        }
        handover.count_time(&seen, now);
        Ok(())
    }
}

/// The keeper's last look at its cache may be older than the last write.
fn has_unreported_writes(keeper: &Keeper, mounts: &[Mount]) -> bool {
    keeper.report.writes == Writes::Cached && keeper.report.uploads.files == 0 && !caches::is_clean(keeper, mounts)
}
