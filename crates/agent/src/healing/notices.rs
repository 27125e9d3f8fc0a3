//! The Events that tell a pod what came of a repair.

use api::{Problem, node_remotes::Repair};
use runtime::events::Notice;

use super::{Subject, pass::PodOutcome};

/// An Event holds 1 KiB, and the cure comes last.
const LISTED_PROBLEMS: usize = 3;

/// `processes` still have files of the replaced mounts open.
pub(super) fn for_pod(subject: &Subject, repair: Repair, result: &PodOutcome, processes: &[String]) -> Vec<Notice> {
    let title = subject.title;
    let mut notices = Vec::new();
    if !result.containers.is_empty() && result.repaired > 0 {
        let names = processes.join(", ");
        let old_files = if processes.is_empty() {
            "No process holds a dead file".into()
        } else if subject.old_client_serves {
            format!("These stay with the old client until they open their files again: {names}")
        } else if repair == Repair::Restart {
            format!("Restarting the containers that held dead files: {names}")
        } else {
            format!("These still hold dead files, and must open them again: {names}")
        };
        let count = result.repaired;
        notices.push(if subject.is_planned {
            Notice::normal("MountSwapped", format!("moved {count} mounts of {title} to a new client. {old_files}"))
        } else {
            let milliseconds = subject.outage.as_millis();
            Notice::normal(
                "MountRepaired",
                format!("repaired {count} mounts of {title} in {milliseconds} ms. {old_files}"),
            )
        });
    }
    if !result.problems.is_empty() {
        let listed = &result.problems[..result.problems.len().min(LISTED_PROBLEMS)];
        let cause = format!("not all mounts of {title} work: {}", listed.join("; "));
        notices.push(Problem::new("MountRepairFailed", cause).with_cure("put that right, or restart the pod").into());
    }
    notices
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn subject(is_planned: bool) -> Subject<'static> {
        Subject { key: "key", title: "volume v", outage: Duration::ZERO, is_planned, old_client_serves: is_planned }
    }

    #[test]
    fn a_pod_is_told_what_became_of_its_open_files() {
        let result = PodOutcome { repaired: 2, problems: Vec::new(), containers: vec![(0, Vec::new())] };
        let some = ["tail in container app".to_owned()];
        for (is_planned, repair, processes, words) in [
            (false, Repair::Restart, &some[..0], "No process holds"),
            (false, Repair::Remount, &some[..], "must open them again: tail"),
            (false, Repair::Restart, &some[..], "Restarting"),
            (true, Repair::Restart, &some[..], "stay with the old client"),
        ] {
            let notices = for_pod(&subject(is_planned), repair, &result, processes);
            assert!(matches!(&notices[..], [only] if !only.warning && only.message.contains(words)), "{notices:?}");
            assert_eq!(notices[0].reason, if is_planned { "MountSwapped" } else { "MountRepaired" });
        }
    }

    #[test]
    fn thousands_of_failures_do_not_push_the_cure_out_of_the_event() {
        let result = PodOutcome { problems: vec!["/data: cannot open it".into(); 12_000], ..Default::default() };
        let notices = for_pod(&subject(false), Repair::Remount, &result, &[]);
        assert!(notices[0].message.len() < 1024 && notices[0].message.ends_with("restart the pod"));
    }
}
