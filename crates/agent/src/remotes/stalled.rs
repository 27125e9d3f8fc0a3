//! rclone repeats a stalled upload whatever the backend holds by then. So a file that no pod on this node can reach
//! any more, and that a pod elsewhere could be writing, is *set aside*: taken out of rclone's cache. The client
//! compares such files with the backend when it starts, so it is restarted for each retry.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use host::mountinfo::Mount;
use keeper::protocol::{Order, Report};

use super::{
    Remotes, caches,
    open_files::{self, OpenFile},
    view::{View, allowed_users},
};
use crate::keepers::Keeper;

impl Remotes {
    pub(super) fn set_stalled_uploads_aside(&self, view: &View, leader: &Keeper) {
        if !leader.report.uploads.stalled {
            return;
        }
        // The mounted directories include those whose grant has gone.
        let mounted = view.mounted_directories();
        let in_use = || outermost(self.granted_directories(leader).iter().chain(&mounted));
        if has_unreachable_file(&caches::unsent_paths(leader, view.table.mounts), &in_use()) {
            self.keepers.set_aside(leader.id(), in_use);
        }
    }

    /// Restarts the client when its keeper says that it is time, or when a new pod misses the files that were
    /// set aside, as soon as that harms no other pod. Returns what the restart waits for.
    pub(super) fn retry_uploads(&self, view: &View, leader: &Keeper, live: &Mount) -> host::Result<Option<String>> {
        let report = &leader.report;
        let misses_files = |directory: &String| {
            caches::has_leftovers_in(leader, view.table.mounts, directory.as_ref()).unwrap_or(false)
        };
        let is_due =
            report.retry_is_due || (report.set_aside && self.granted_directories(leader).iter().any(misses_files));
        let open_file = if is_due && can_spare_its_uploads(report) { open_files::find(view, live)? } else { None };
        let Retry { order, waits_for } = plan_retry(report, is_due, open_file);
        if order == Some(Order::Retry) && report.behind_front.is_none() {
            self.retire(&report.client, live);
        }
        if let Some(order) = order {
            self.keepers.send(leader.order(order));
        }
        Ok(waits_for)
    }

    /// From the grant as it is at this moment, which may be newer than the job's view.
    fn granted_directories(&self, keeper: &Keeper) -> BTreeSet<String> {
        let grant = self.grant(&keeper.report.client);
        grant.iter().flat_map(allowed_users).map(|user| user.path.clone()).collect()
    }
}

/// The directories that lie in no other. A pod's subPaths must not make an order longer than a keeper reads.
fn outermost<'a>(directories: impl Iterator<Item = &'a String>) -> Vec<String> {
    let all: BTreeSet<&Path> = directories.map(Path::new).collect();
    let outermost = all.iter().filter(|path| !path.ancestors().skip(1).any(|parent| all.contains(parent)));
    outermost.map(|path| path.to_string_lossy().into_owned()).collect()
}

fn has_unreachable_file(unsent: &[PathBuf], in_use: &[String]) -> bool {
    let in_use: BTreeSet<&Path> = in_use.iter().map(Path::new).collect();
    unsent.iter().any(|file| !file.ancestors().any(|directory| in_use.contains(directory)))
}

/// A restart begins each upload again.
fn can_spare_its_uploads(report: &Report) -> bool {
    report.uploads.stalled || report.uploads.are_few()
}

#[derive(Debug, PartialEq)]
struct Retry {
    order: Option<Order>,
    waits_for: Option<String>,
}

fn plan_retry(report: &Report, is_due: bool, open_file: Option<OpenFile>) -> Retry {
    let waits_for = if !is_due {
        None
    } else if can_spare_its_uploads(report) {
        open_file.map(|file| file.description)
    } else {
        Some("it is uploading other files".into())
    };
    // The client is paused first and checked again, so that no file is opened between the check and the restart.
    let may_restart = is_due && waits_for.is_none();
    let order = match (may_restart, report.paused) {
        (true, false) => Some(Order::Pause),
        (true, true) => Some(Order::Retry),
        (false, true) => Some(Order::Resume),
        (false, false) => None,
    };
    Retry { order, waits_for }
}

#[cfg(test)]
mod tests {
    use host::open_files::Access;

    use super::{super::fixture::*, *};

    fn strings(texts: &[&str]) -> Vec<String> {
        texts.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_stalled_file_is_set_aside_only_if_no_pod_on_the_node_can_reach_it() {
        for (in_use, expected) in
            [(&[][..], true), (&["pvc-a"], false), (&["pvc-b"], true), (&["pvc"], true), (&[""], false)]
        {
            assert_eq!(has_unreachable_file(&["pvc-a/dir/file".into()], &strings(in_use)), expected, "{in_use:?}");
        }
    }

    #[test]
    fn a_pods_sub_paths_add_nothing_to_the_order() {
        let mut directories = strings(&["pvc-a", "pvc-a2", "pvc-b/only-this"]);
        directories.extend((0..12_000).map(|number| format!("pvc-a/{number}")));
        assert_eq!(outermost(directories.iter()), ["pvc-a", "pvc-a2", "pvc-b/only-this"]);
        assert_eq!(outermost(strings(&["pvc-a", ""]).iter()), [""]);
    }

    #[test]
    fn a_client_is_restarted_for_a_retry_only_while_it_is_paused_with_no_file_open() {
        let paused = || writer("a").with(|report| report.paused = true);
        let large = |stalled| writer("a").uploading(1 << 30, stalled);
        let reader = || Some(OpenFile { access: Access::Read, description: "a reader".into() });
        for (case, keeper, is_due, open_file, order, waits_for) in [
            ("not due", writer("a"), false, None, None, None),
            ("due", writer("a"), true, None, Some(Order::Pause), None),
            ("paused", paused(), true, None, Some(Order::Retry), None),
            ("a file is open", writer("a"), true, reader(), None, Some("a reader")),
            ("a file was opened before the pause", paused(), true, reader(), Some(Order::Resume), Some("a reader")),
            ("paused for a handover that was called off", paused(), false, None, Some(Order::Resume), None),
            ("a large upload moves", large(false), true, None, None, Some("it is uploading other files")),
            ("a large upload has stalled", large(true), true, None, Some(Order::Pause), None),
        ] {
            let expected = Retry { order, waits_for: waits_for.map(Into::into) };
            assert_eq!(plan_retry(&keeper.report, is_due, open_file), expected, "{case}");
        }
    }
}
