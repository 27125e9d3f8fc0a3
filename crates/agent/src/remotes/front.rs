//! A client's front: the mount that pods get with `openFiles: Keep`. It has a helper and a keeper of its own. That
//! keeper restarts it as it would a client, and pods are then repaired. It makes way only while no file is open.

use std::time::{Duration, Instant};

use api::{
    Problem,
    node_remotes::{FrontReport, reason},
};
use host::mountinfo::Mount;
use keeper::protocol::{Order, Role};
use runtime::events::Notice;

use super::{
    Remotes, UNHEALTHY, deaths,
    open_files::{self, OpenFile},
    view::View,
};
use crate::keepers::{Keeper, KeeperOrder};

/// The front whose helper is being deleted, if its successor waits.
fn outgoing<'a>(view: &View<'a>) -> Option<&'a Keeper> {
    let old = view.fronts.iter().find(|front| front.role == Role::Writer && !front.is_dismissed())?;
    successor(view).filter(|_| old.report.retiring).map(|_| old)
}

fn successor<'a>(view: &View<'a>) -> Option<&'a Keeper> {
    view.fronts.iter().find(|front| front.role == Role::Standby && !front.report.retiring)
}

/// Two fronts would each have locks and writes of their own, so one serves only when no other does.
fn plan_handover(view: &View, has_unconnected_keeper: bool, open_file: Option<&OpenFile>) -> Option<KeeperOrder> {
    if view.fronts.iter().all(|front| front.role != Role::Writer) {
        return successor(view).filter(|_| !has_unconnected_keeper).map(|new| new.order(Order::Serve { alone: false }));
    }
    let old = outgoing(view)?;
    let order = match (open_file, old.report.paused) {
        (Some(_), true) => Order::Resume,
        (Some(_), false) => return None,
        (None, false) if is_recovering(view) => return None,
        (None, false) if old.report.serving => Order::Pause,
        (None, _) => Order::GiveWay,
    };
    Some(old.order(order))
}

/// Closed files can be only in the front's memory then, although no pod has anything open.
fn is_recovering(view: &View) -> bool {
    view.keepers.iter().any(|keeper| keeper.role == Role::Writer && keeper.report.is_recovering())
}

/// Dismisses the retiring fronts that no pod needs.
pub(super) fn dismiss(view: &View, may_have_open_files: impl Fn(&Mount) -> bool) -> Vec<KeeperOrder> {
    if is_recovering(view) {
        return Vec::new();
    }
    let is_left = |front: &Keeper| {
        let is_needed = |mount: &Mount| view.is_live(mount) || may_have_open_files(mount);
        view.live.is_some() && !view.generations.served_by(front).is_some_and(is_needed)
    };
    let unneeded = view.fronts.iter().filter(|front| front.report.retiring && (!view.is_in_use() || is_left(front)));
    unneeded.map(|front| front.order(Order::Dismiss)).collect()
}

/// Whether pods' calls wait in the front.
pub(super) fn is_paused(view: &View) -> bool {
    view.live.is_none() && view.is_in_use() && view.front_mount().is_some()
}

/// Why pods cannot get the front's mount, although its client serves.
pub(super) fn obstacle(view: &View) -> Option<Problem> {
    let needs_front = view.leader()?.report.behind_front.is_some() && view.live.is_none();
    let front = view.fronts.iter().find(|front| needs_front && front.role == Role::Writer)?;
    Some(front.report.to_problem(UNHEALTHY)?.context("its front"))
}

/// `why` is what keeps the client from serving, if that is known.
pub(super) fn timed_out(
    view: &View,
    paused_since: Option<Instant>,
    why: Option<&Problem>,
    now: Instant,
) -> Option<Problem> {
    let timeout = view.pause_timeout();
    if now - paused_since? < timeout {
        return None;
    }
    let cause = format!("calls fail, because no client has served for {timeout:?}");
    let cure = "put right what keeps the client from starting; open files then work again";
    Some(match why {
        Some(why) => Problem::new(reason::PAUSE_TIMED_OUT, format!("{cause}: {}", why.cause))
            .with_cure(why.cure.as_deref().unwrap_or(cure)),
        None => Problem::new(reason::PAUSE_TIMED_OUT, cause).with_cure(cure),
    })
}

pub(super) fn crash_loop(view: &View) -> Option<Problem> {
    let writer = view.keeper_with_role(Role::Writer)?;
    deaths::crash_loop(writer.report.deaths, "calls wait for the next")
}

/// The front reports through its client's keeper, so the last report stands while there is none.
pub(super) fn report(view: &View, last: Option<FrontReport>) -> Option<FrontReport> {
    let status = view.keeper_with_role(Role::Writer).and_then(|writer| writer.report.front.as_ref());
    let Some(status) = status else { return last.filter(|_| !view.fronts.is_empty()) };
    Some(FrontReport {
        pauses: status.pauses,
        pause_milliseconds: status.pause_milliseconds.try_into().unwrap_or(u32::MAX),
        lost_count: status.lost_count,
        lost: status.lost.clone(),
    })
}

impl Remotes {
    /// Takes the next step of a change of fronts. Returns whether one is under way, and the file that it waits for.
    pub(super) fn advance_front(
        &self,
        client: &str,
        view: &View,
        has_unconnected_keeper: bool,
    ) -> host::Result<(bool, Option<String>)> {
        let mount = outgoing(view).and_then(|old| view.generations.served_by(old));
        let open_file = mount.map(|mount| open_files::find(view, mount)).transpose()?.flatten();
        if let Some(order) = plan_handover(view, has_unconnected_keeper, open_file.as_ref()) {
            if let Some(mount) = mount.filter(|_| order.order == Order::GiveWay) {
                self.retire(client, mount);
            }
            self.keepers.send(order);
        }
        let waits_for = open_file.map(|file| format!("its front is being replaced, and {}", file.description));
        Ok((successor(view).is_some(), waits_for))
    }

    pub(super) fn tell_of_pause(&self, view: &View, before: Option<&FrontReport>, now: Option<&FrontReport>) {
        let Some((_, now)) = before.zip(now).filter(|(before, now)| now.pauses > before.pauses) else { return };
        let waited = Duration::from_millis(now.pause_milliseconds.into());
        let message = format!("a new client of {} has taken over, and calls waited for {waited:?}", view.title());
        for pod in view.mounting_pods() {
            self.events.record(pod.reference(), Notice::normal("ClientReplaced", &message));
        }
    }
}

#[cfg(test)]
mod tests {
    use host::open_files::Access;

    use super::{super::fixture::*, *};

    #[test]
    fn a_front_serves_only_alone_and_makes_way_only_while_it_is_paused_with_no_file_open() {
        let old = || writer("f").retiring();
        let paused = || old().with(|report| report.paused = true);
        let serve = Some(("g", Order::Serve { alone: false }));
        for (case, fronts, is_open, expected) in [
            ("the first", vec![standby("g")], false, serve.clone()),
            ("the old one has made way", vec![relieved("f"), standby("g")], false, serve),
            ("the old one stays", vec![writer("f"), standby("g")], false, None),
            ("no successor", vec![old()], false, None),
            ("a file is open", vec![old(), standby("g")], true, None),
            ("none is", vec![old(), standby("g")], false, Some(("f", Order::Pause))),
            ("one was opened before the pause", vec![paused(), standby("g")], true, Some(("f", Order::Resume))),
            ("paused", vec![paused(), standby("g")], false, Some(("f", Order::GiveWay))),
        ] {
            let scene = Scene::new(vec![writer("a").behind("f.1")]).with_fronts(fronts);
            let file = is_open.then(|| OpenFile { access: Access::Read, description: String::new() });
            let order = plan_handover(&scene.view(), false, file.as_ref());
            assert_eq!(order.as_ref().map(|order| (&*order.keeper, order.order.clone())), expected, "{case}");
        }
    }

    #[test]
    fn pods_get_the_fronts_mount_and_keep_it_while_there_is_no_client() {
        let dead = || writer("a").behind("f.1").with(|report| report.serving = false);
        for (case, keepers, live, dead_mounts, paused) in [
            ("serving", vec![writer("a").behind("f.1")], Some("f.1"), &[][..], false),
            ("its client has died", vec![dead()], None, &[], true),
            ("its client's helper has gone", vec![], None, &[], true),
            ("its client still speaks of an earlier front", vec![writer("a").behind("e.1")], None, &[], true),
            ("a client without a front has taken over", vec![dead(), writer("b")], Some("b.1"), &["f.1"], false),
        ] {
            let scene = Scene::new(keepers).with_fronts(vec![writer("f")]).mounted_by("pod", "f.1");
            let view = scene.view();
            assert_eq!(view.live.map(|mount| mount.device), live.map(|name| scene.device(name)), "{case}");
            assert_eq!(
                view.dead_devices(),
                Vec::from_iter(dead_mounts.iter().map(|name| scene.device(name))),
                "{case}"
            );
            assert_eq!(is_paused(&view), paused, "{case}");
        }
    }

    #[test]
    fn a_deleted_front_is_dismissed_only_when_no_pod_needs_it() {
        let scene = |keeper: Keeper| Scene::new(vec![keeper]).with_fronts(vec![writer("f").retiring()]);
        let fronted = || writer("a").behind("f.1");
        for (case, scene, has_open_files, is_dismissed) in [
            ("no pod", scene(fronted()), false, true),
            (
                "no pod, but files to write again",
                scene(fronted().with(|report| report.front.as_mut().unwrap().is_recovering = true)),
                false,
                false,
            ),
            ("in use", scene(fronted()).mounted_by("pod", "f.1"), false, false),
            (
                "in a pause",
                scene(fronted().with(|report| report.serving = false)).mounted_by("pod", "f.1"),
                false,
                false,
            ),
            ("pods have moved, but for a reader", scene(writer("a")).mounted_by("pod", "a.1"), true, false),
            ("pods have moved", scene(writer("a")).mounted_by("pod", "a.1"), false, true),
        ] {
            assert_eq!(dismiss(&scene.view(), |_| has_open_files).len(), usize::from(is_dismissed), "{case}");
        }
    }
}
