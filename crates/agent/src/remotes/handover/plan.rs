//! A handover as a state machine. It turns what a job has observed, and the time, into actions, and does no I/O.

use std::time::{Duration, Instant};

use api::fuse_client::{Storing, Writes};
use front::Shape;
use host::{DeviceNumber, mountinfo::Mount, open_files::Access};
use keeper::protocol::{Order, Role};

use super::{
    super::{open_files::OpenFile, view::View},
    step::{self, Old, SEAL_AFTER, Step},
};
use crate::keepers::{Keeper, KeeperOrder};

/// A shorter wait is not worth a write of the status.
const WORTH_REPORTING: Duration = Duration::from_secs(2);
/// A standby whose helper is deleted has gone well within this. One that lasts is the writer's successor, even if the
/// writer never hears of its own deletion, as when it misses the signal and its pod is then deleted by force.
const STANDBY_PROBATION: Duration = Duration::from_secs(90);
const UPLOADING: &str = "the old client is uploading what it has cached";

/// How far a handover has come, as the keepers' reports show it.
#[derive(Debug)]
pub(super) enum Phase<'a> {
    /// No keeper waits for its turn.
    None,
    /// The new keeper must wait, for this reason if there is one to report.
    Wait(Option<&'static str>),
    /// No other client can write, so the new keeper gets this order.
    Admit(KeeperOrder),
    Replace {
        old: &'a Keeper,
        new: &'a Keeper,
    },
}

/// `siblings` are the keepers of the RemoteFilesystem's other clients on the node.
pub(super) fn phase<'a>(view: &View<'a>, siblings: &[Keeper], has_unconnected_keeper: bool, now: Instant) -> Phase<'a> {
    let Some(new) = view.keeper_with_role(Role::Standby).filter(|keeper| !keeper.report.retiring) else {
        return Phase::None;
    };
    // That keeper's client may be writing.
    if has_unconnected_keeper {
        return Phase::Wait(None);
    }
    match view.keeper_with_role(Role::Writer) {
        None if new.report.shares_cache && siblings.iter().any(|other| other.role == Role::Writer) => {
            Phase::Wait(Some("another client is still running on its cache"))
        }
        None => Phase::Admit(admit(view, siblings, new)),
        Some(old) if old.is_dismissed() => Phase::Wait(Some(UPLOADING)),
        // The deleted helper may be the standby's, with its signal still to come. The writer must not make way
        // then, because a keeper that has made way never serves again.
        Some(old) if !old.report.retiring && now - new.connected_since < STANDBY_PROBATION => Phase::None,
        Some(_) if new.report.behind_front.is_some() && view.fronts.is_empty() => {
            Phase::Wait(Some("its front has not started"))
        }
        Some(old) if new.report.prepared => Phase::Replace { old, new },
        // The new client may never start, and the old one is better than none.
        Some(_) => Phase::None,
    }
}

fn admit(view: &View, siblings: &[Keeper], new: &Keeper) -> KeeperOrder {
    // A client of the protocol's first version runs on the cache directory itself.
    let alone = view.keepers.iter().chain(siblings).all(|keeper| keeper.report.version > 1);
    new.order(Order::Serve { alone })
}

/// What a job has observed in [`Phase::Replace`].
pub(super) struct Replacement<'a> {
    pub(super) view: &'a View<'a>,
    pub(super) siblings: &'a [Keeper],
    pub(super) old: &'a Keeper,
    pub(super) new: &'a Keeper,
    pub(super) open_file: Option<OpenFile>,
    /// The old client's cache may hold unsent files, although its keeper reports none. This is read only
    /// while the filesystem is sealed, because only then can it not change.
    pub(super) has_unreported_writes: bool,
    pub(super) callers_can_wait: bool,
}

impl<'a> Replacement<'a> {
    fn old_mount(&self) -> Option<&'a Mount> {
        self.view.generations.served_by(self.old)
    }

    /// Whether the new client can take over behind the old one's front.
    pub(super) fn keeps_files_open(&self) -> bool {
        let Some((old, new)) = self.old.report.behind_front.zip(self.new.report.behind_front) else { return false };
        // A client that is not mounted now has most likely the options of the other.
        let mounts = self.view.generations.own(self.old).zip(self.view.generations.own(self.new));
        let has_same_shape = mounts.map_or(old == new, |(ours, theirs)| Shape::of(ours, old) == Shape::of(theirs, new));
        let cannot_go_on_writing = old.storing == Storing::AtEnd && self.access() == Some(Access::Write);
        has_same_shape && (!cannot_go_on_writing || self.old.report.paused)
    }

    fn access(&self) -> Option<Access> {
        self.open_file.as_ref().map(|file| file.access)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Action<'a> {
    Send(KeeperOrder),
    /// Make the filesystem read-only, and then call [`Handover::sealed`] or [`Handover::seal_was_refused`].
    Seal(&'a Mount),
    /// Take that back.
    Unseal(&'a Mount),
}

/// What the agent remembers of a handover that is under way. If it is lost, the handover begins again.
#[derive(Clone)]
pub(in super::super) struct Handover {
    started: Instant,
    last_look: Instant,
    /// These two are as in [`Old`].
    idle_for: Duration,
    ready_for: Duration,
    /// The filesystem that we have sealed, and when.
    seal: Option<(DeviceNumber, Instant)>,
    pub(super) waits_for: Option<String>,
}

impl Handover {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            started: now,
            last_look: now,
            idle_for: Duration::ZERO,
            ready_for: Duration::ZERO,
            seal: None,
            waits_for: None,
        }
    }

    pub(in super::super) fn has_sealed(&self, mount: &Mount) -> bool {
        self.seal.is_some_and(|(device, _)| device == mount.device)
    }

    /// What the new client waits for, once that is worth reporting.
    pub(in super::super) fn obstacle(&self, now: Instant) -> Option<String> {
        self.waits_for.clone().filter(|_| now - self.started >= WORTH_REPORTING)
    }

    pub(super) fn plan<'a>(&mut self, seen: &Replacement<'a>, now: Instant) -> Vec<Action<'a>> {
        let old = seen.old;
        let send = |order| vec![Action::Send(old.order(order))];
        let described = self.describe_old(seen, now);
        match step::next(described) {
            Step::WaitForFiles => {
                self.waits_for = seen.open_file.as_ref().map(|file| file.description.clone());
                Vec::new()
            }
            Step::WaitForUploads => {
                self.waits_for = Some(UPLOADING.into());
                Vec::new()
            }
            Step::Seal => seen.old_mount().map(Action::Seal).into_iter().collect(),
            Step::Pause => send(Order::Pause),
            Step::Flush => send(Order::Flush { must_upload: described.has_other_cache }),
            Step::Resume => send(Order::Resume),
            Step::End => send(Order::End),
            // A client that fails to start has no callers to keep waiting.
            Step::GiveWay if !old.report.serving && old.report.problem.is_some() => send(Order::Dismiss),
            Step::GiveWay => send(Order::GiveWay),
            Step::Dismiss => send(Order::Dismiss),
            Step::Relieve => {
                vec![Action::Send(old.order(Order::Relieve)), Action::Send(admit(seen.view, seen.siblings, seen.new))]
            }
        }
    }

    /// Plans again, right after [`Action::Seal`] has worked.
    pub(super) fn sealed<'a>(&mut self, mount: &'a Mount, seen: &Replacement<'a>, now: Instant) -> Vec<Action<'a>> {
        // Pods' writes would fail for as long as those files take to upload, so try for a better moment first.
        if seen.has_unreported_writes && self.ready_for < SEAL_AFTER {
            return vec![Action::Unseal(mount)];
        }
        self.seal = Some((mount.device, now));
        self.plan(seen, now)
    }

    pub(super) fn seal_was_refused(&mut self) {
        self.waits_for.get_or_insert_with(|| "a file is open for writing".into());
    }

    /// Counts the time since the last look. Call it after planning.
    pub(super) fn count_time(&mut self, seen: &Replacement, now: Instant) {
        let passed = now - self.last_look;
        self.last_look = now;
        if seen.access() != Some(Access::Write) {
            self.idle_for += passed;
            if seen.old.report.uploads.are_few() {
                self.ready_for += passed;
            }
        }
    }

    fn describe_old(&self, seen: &Replacement, now: Instant) -> Old {
        let old = &seen.old.report;
        let new = &seen.new.report;
        // A client that has been started again has a new filesystem, which is not sealed.
        let seal = self.seal.filter(|_| seen.old_mount().is_some_and(|mount| self.has_sealed(mount)));
        let mut uploads = old.uploads;
        if seen.has_unreported_writes {
            uploads.files = uploads.files.max(1);
        }
        let cache_location = |keeper: &Keeper| keeper.report.cache.clone().map(|cache| (cache.device, cache.directory));
        let runs_on_the_cache_directory = old.version == 1 && new.writes == Writes::Cached;
        Old {
            kept_open_after: seen.keeps_files_open().then(|| now - self.started),
            serving: old.serving,
            paused: old.paused,
            writes: old.writes,
            uploads,
            open: seen.access(),
            shares_cache: old.shares_cache || new.shares_cache || runs_on_the_cache_directory,
            sealed_for: seal.map(|(_, since)| now - since),
            flush_period: seen.view.flush_period(),
            upload_timeout: seen.view.upload_timeout(),
            callers_can_wait: seen.callers_can_wait,
            has_other_cache: cache_location(seen.old) != cache_location(seen.new),
            idle_for: self.idle_for,
            ready_for: self.ready_for,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::super::fixture::*, *};

    fn seen<'a>(view: &'a View<'a>, access: Option<Access>) -> Replacement<'a> {
        Replacement {
            view,
            siblings: &[],
            old: &view.keepers[0],
            new: &view.keepers[1],
            open_file: access.map(|access| OpenFile { access, description: "pod team/app has a file open".into() }),
            has_unreported_writes: false,
            callers_can_wait: true,
        }
    }

    fn send(keeper: &str, order: Order) -> Action<'static> {
        Action::Send(KeeperOrder { keeper: keeper.into(), order })
    }

    fn rclone_with_a_successor() -> Scene {
        Scene::new(vec![writer("a").with(|report| report.writes = Writes::Cached), standby("b")])
    }

    #[test]
    fn a_new_client_serves_only_when_no_other_can_write() {
        let sharing = || standby("b").with(|report| report.shares_cache = true);
        let old = || writer("a").retiring();
        let lasting = standby("b");
        let now = lasting.connected_since + STANDBY_PROBATION;
        let recent = Keeper { connected_since: lasting.connected_since + Duration::from_secs(1), ..standby("b") };
        let version_1 = writer("c").with(|report| report.version = 1);
        let flushing = writer("a").with(|report| report.flushing = true);
        let unprepared = standby("b").with(|report| report.prepared = false);
        for (case, keepers, siblings, has_unconnected_keeper, expected) in [
            ("the first client", vec![standby("b")], vec![], false, "serve alone"),
            ("the old one is read-only", vec![relieved("a"), standby("b")], vec![], false, "serve alone"),
            ("the agent has just started", vec![standby("b")], vec![], true, "wait"),
            ("the old one still uploads", vec![flushing, standby("b")], vec![], false, "wait"),
            ("a sibling runs on its cache", vec![sharing()], vec![writer("c")], false, "wait"),
            ("a sibling has its own cache", vec![standby("b")], vec![writer("c")], false, "serve alone"),
            ("a sibling is of version 1", vec![standby("b")], vec![version_1], false, "serve"),
            ("the old one writes", vec![old(), recent.clone()], vec![], false, "replace"),
            ("the standby may be the deleted one", vec![writer("a"), recent], vec![], false, "none"),
            ("the writer has not heard of its deletion", vec![writer("a"), lasting], vec![], false, "replace"),
            ("the new one may never start", vec![old(), unprepared], vec![], false, "none"),
            ("the new one is retiring", vec![old(), standby("b").retiring()], vec![], false, "none"),
        ] {
            let found = match phase(&Scene::new(keepers).view(), &siblings, has_unconnected_keeper, now) {
                Phase::None => "none",
                Phase::Wait(_) => "wait",
                Phase::Admit(KeeperOrder { order: Order::Serve { alone: true }, .. }) => "serve alone",
                Phase::Admit(_) => "serve",
                Phase::Replace { .. } => "replace",
            };
            assert_eq!(found, expected, "{case}");
        }
    }

    #[test]
    fn a_writer_is_waited_for_without_end_and_named_after_two_seconds() {
        let scene = rclone_with_a_successor();
        let view = scene.view();
        let writing = seen(&view, Some(Access::Write));
        let start = Instant::now();
        let mut handover = Handover::new(start);
        for (second, is_reported) in [(0, false), (2, true), (86_400, true)] {
            let now = start + Duration::from_secs(second);
            assert_eq!(handover.plan(&writing, now), []);
            handover.count_time(&writing, now);
            assert_eq!(handover.obstacle(now).is_some_and(|text| text.contains("team/app")), is_reported);
        }
        // That time does not count as time in which the client could not be paused.
        assert_eq!(handover.plan(&seen(&view, None), handover.last_look), [send("a", Order::Pause)]);
    }

    #[test]
    fn under_a_reader_the_old_client_is_sealed_and_relieved_before_the_new_one_is_admitted() {
        let scene = rclone_with_a_successor();
        let view = scene.view();
        let reading = seen(&view, Some(Access::Read));
        let now = Instant::now();
        let mut handover = Handover::new(now);
        assert_eq!(handover.plan(&reading, now), [Action::Seal(&scene.mounts[0])]);
        assert_eq!(
            handover.sealed(&scene.mounts[0], &reading, now),
            [send("a", Order::Relieve), send("b", Order::Serve { alone: true })]
        );
    }

    #[test]
    fn a_write_that_the_keeper_has_not_seen_yet_is_never_left_behind() {
        let scene = rclone_with_a_successor();
        let view = scene.view();
        let mount = &scene.mounts[0];
        let dirty = Replacement { has_unreported_writes: true, ..seen(&view, Some(Access::Read)) };
        let start = Instant::now();
        let mut handover = Handover::new(start);
        assert_eq!(handover.sealed(mount, &dirty, start), [Action::Unseal(mount)]);
        assert!(!handover.has_sealed(mount));

        let later = start + SEAL_AFTER;
        handover.count_time(&dirty, later);
        assert_eq!(handover.sealed(mount, &dirty, later), []);
        assert!(handover.has_sealed(mount));
        assert_eq!(handover.obstacle(later).unwrap(), UPLOADING);
    }

    #[test]
    fn a_seal_does_not_count_for_a_client_that_has_been_started_again() {
        let restarted = writer("a").with(|report| report.generation = 2);
        let scene = Scene::new(vec![restarted, standby("b")]).with_generation("a.1");
        let view = scene.view();
        let now = Instant::now();
        let mut handover = Handover { seal: Some((scene.device("a.1"), now)), ..Handover::new(now) };
        assert_eq!(handover.plan(&seen(&view, Some(Access::Write)), now), []);
    }

    #[test]
    fn an_old_client_that_does_not_serve_gives_way_unless_it_cannot_start_at_all() {
        for (problem, order) in [(None, Order::GiveWay), (Some("wrong keys".into()), Order::Dismiss)] {
            let old = writer("a").with(|report| report.serving = false).with(|report| report.problem = problem);
            let scene = Scene::new(vec![old, standby("b")]);
            let now = Instant::now();
            assert_eq!(Handover::new(now).plan(&seen(&scene.view(), None), now), [send("a", order)]);
        }
    }
}
