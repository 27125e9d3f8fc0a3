//! Snapshots that have failed, are stuck or do not go; schedules; and the kinds and the class that both need.

use api::{
    ProtectionSchedule,
    names::DRIVER,
    volume_snapshot::{
        BOUND_FINALIZER, CLAIM_FINALIZER, CLONE_FINALIZER, CONTENT_FINALIZER, IS_DEFAULT_CLASS, SOURCE_FINALIZER,
        VolumeSnapshotClass,
    },
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::objects::{held_by_finalizer, unready};
use crate::cli::{
    cluster::{Cluster, is_within, key, kubectl, named},
    findings::{Finding, Severity},
    snapshots::{self, Linked, State},
};

/// A snapshot gets its first status, and one that nothing holds goes, within a few seconds.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

pub(super) fn all(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let mut snapshots = snapshots::all(cluster);
    snapshots.retain(|linked| is_within(namespace, linked.key().as_deref()));
    let schedules = Vec::from_iter(cluster.schedules.iter().filter(|found| is_within(namespace, Some(&key(*found)))));
    let mut findings =
        Vec::from_iter(kinds(cluster, &schedules).or_else(|| default_class(cluster, &snapshots, &schedules)));
    findings.extend(snapshots.iter().filter_map(|linked| snapshot(cluster, linked)));
    for schedule in schedules.into_iter().filter(|schedule| !schedule.spec.suspend) {
        findings.extend(unready(schedule, schedule.conditions()));
        findings.extend(missed_run(cluster, schedule));
        findings.extend(missing_class(cluster, schedule));
    }
    if !cluster.hidden_kinds.is_empty() {
        let kinds = cluster.hidden_kinds.join(", ");
        findings
            .push(Finding::ok("cluster", format!("you may not list these kinds, so they were not checked: {kinds}")));
    }
    findings
}

/// What is wrong with the snapshots of one claim.
pub fn snapshots_of(cluster: &Cluster, claim: &PersistentVolumeClaim) -> Vec<Finding> {
    let is_of_claim = |linked: &&Linked| linked.snapshot.and_then(|found| found.claim_key()) == Some(key(claim));
    snapshots::all(cluster).iter().filter(is_of_claim).filter_map(|linked| snapshot(cluster, linked)).collect()
}

/// A warning where something needs what is missing, and otherwise a note.
fn lack(is_needed: bool, message: &str, cure: String) -> Finding {
    if is_needed { Finding::warning("cluster", message, cure) } else { Finding::note("cluster", message, cure) }
}

fn kinds(cluster: &Cluster, schedules: &[&ProtectionSchedule]) -> Option<Finding> {
    let is_needed =
        schedules.iter().any(|schedule| schedule.spec.snapshots.is_some()) || !cluster.local_snapshots.is_empty();
    let cure = format!("install them, or {}", cluster.helm_set("snapshots.createDefinitions=true"));
    let message = "it lacks Kubernetes' snapshot CRDs, so no snapshot can be taken or restored";
    cluster.lacks_snapshot_kinds.then(|| lack(is_needed, message, cure))
}

fn default_class(cluster: &Cluster, snapshots: &[Linked], schedules: &[&ProtectionSchedule]) -> Option<Finding> {
    if cluster.hides::<VolumeSnapshotClass>() {
        return None;
    }
    let ours = Vec::from_iter(cluster.snapshot_classes.iter().filter(|class| class.driver == DRIVER));
    let defaults = Vec::from_iter(ours.iter().filter(|class| class.is_default()));
    let annotate = |class: &VolumeSnapshotClass, change: &str| {
        format!("`kubectl annotate --overwrite volumesnapshotclass {} {IS_DEFAULT_CLASS}{change}`", class.name_any())
    };
    let (how_many, cure) = match (&defaults[..], ours.first()) {
        ([_], _) => return None,
        ([], None) => ("no", format!("create one, or {}", cluster.helm_set("snapshots.createClass=true"))),
        ([], Some(class)) => ("no", annotate(class, "=true")),
        ([.., last], _) => ("more than one", annotate(last, "-")),
    };
    let waits_for_a_class = |linked: &Linked| {
        let spec = linked.snapshot.filter(|_| linked.content.is_none()).map(|snapshot| &snapshot.spec);
        spec.is_some_and(|spec| {
            spec.volume_snapshot_class_name.is_none() && spec.source.persistent_volume_claim_name.is_some()
        })
    };
    let is_needed = snapshots.iter().any(waits_for_a_class)
        || schedules.iter().any(|schedule| {
            !schedule.spec.suspend && schedule.spec.snapshots.as_ref().is_some_and(|own| own.class_name.is_none())
        });
    let message =
        format!("{how_many} VolumeSnapshotClass is the default for {DRIVER}, so each snapshot must name its class");
    Some(lack(is_needed, &message, cure))
}

/// The schedule itself shows this only after its first run.
fn missing_class(cluster: &Cluster, schedule: &ProtectionSchedule) -> Option<Finding> {
    let class = schedule.spec.snapshots.as_ref()?.class_name.as_ref()?;
    let is_missing = cluster.hidden_kinds.is_empty() && named(&cluster.snapshot_classes, class).is_none();
    let cure = format!("create it, or `{} edit protectionschedule {}`", kubectl(schedule), schedule.name_any());
    let message = format!("its VolumeSnapshotClass {class} does not exist");
    is_missing.then(|| Finding::error(&format!("protectionschedule/{}", key(schedule)), message, cure))
}

fn missed_run(cluster: &Cluster, schedule: &ProtectionSchedule) -> Option<Finding> {
    let object = format!("protectionschedule/{}", key(schedule));
    let otherwise =
        format!("`{}` may show why; this goes with the next run that is on time", cluster.controller_logs());
    let finding = Finding::reported(&object, schedule.missed_run()?.to_problem(), otherwise);
    Some(Finding { severity: Severity::Warning, ..finding })
}

/// The first of its objects that exists, as kubectl names it, and when that was created.
fn first_object(linked: &Linked) -> Option<(String, Option<Timestamp>)> {
    fn describe(kind: &str, object: &impl ResourceExt) -> (String, Option<Timestamp>) {
        (format!("{kind}/{}", key(object)), object.creation_timestamp().map(|time| time.0))
    }
    let of_snapshot = linked.snapshot.map(|snapshot| describe("volumesnapshot", snapshot));
    let of_content = linked.content.map(|content| describe("volumesnapshotcontent", content));
    of_snapshot.or(of_content).or(linked.local.map(|local| describe("localsnapshot", local)))
}

fn snapshot(cluster: &Cluster, linked: &Linked) -> Option<Finding> {
    let (object, created) = first_object(linked)?;
    let is_long_ago = |time: Timestamp| cluster.now.duration_since(time) >= PATIENCE;
    let node = linked.node();
    let has_node = node.as_ref().is_none_or(|node| cluster.is_up(node).is_some());
    match linked.state() {
        State::Deleting if linked.deleted_at().is_some_and(is_long_ago) => not_deleted(cluster, linked, &object),
        // The node's own finding counts its snapshots.
        _ if !has_node => None,
        State::Faulty(fault) => {
            let is_final = linked.has_failed_for_good();
            let otherwise = match linked.snapshot {
                Some(snapshot) if is_final => {
                    format!("`{} delete volumesnapshot {}`, and take another", kubectl(snapshot), snapshot.name_any())
                }
                _ => "correct what that names, or delete the snapshot".into(),
            };
            let context = if is_final { "it has failed for good" } else { "it cannot be used" };
            Some(Finding::reported(&object, fault.context(context), otherwise))
        }
        State::Pending if created.is_none_or(is_long_ago) && !cluster.hides_snapshots() => {
            Some(stuck(cluster, linked, &object))
        }
        _ => None,
    }
}

fn stuck(cluster: &Cluster, linked: &Linked, object: &str) -> Finding {
    let of_controller = format!("`{}` shows what the controller has done", cluster.controller_logs());
    let (why, cure) = match (linked.content, linked.local) {
        (_, Some(local)) if local.conditions().is_empty() => (
            format!("the agent on {} has not answered", local.spec.node),
            agents_log(cluster, local.spec.node.as_str()),
        ),
        (None, None) => ("it has no VolumeSnapshotContent".into(), with_snapshot_controller(of_controller)),
        (Some(_), None) => ("its content has no LocalSnapshot".into(), of_controller),
        (_, Some(_)) => ("its agent's report has not reached it".into(), with_snapshot_controller(of_controller)),
    };
    Finding::warning(object, format!("it is not ready, and reports no error: {why}"), cure)
}

fn with_snapshot_controller(cure: String) -> String {
    format!("{cure}. If Kubernetes' snapshot-controller runs, read its log too")
}

fn agents_log(cluster: &Cluster, node: &str) -> String {
    match cluster.agent_on(node) {
        Some(pod) => format!("`{} logs {}` shows why", kubectl(pod), pod.name_any()),
        None => format!("see that an agent runs on {node}"),
    }
}

fn not_deleted(cluster: &Cluster, linked: &Linked, object: &str) -> Option<Finding> {
    let context = "it is being deleted, but it stays";
    let warning = |why: String, cure: String| Some(Finding::warning(object, format!("{context}: {why}"), cure));
    if let Some(snapshot) = linked.snapshot.filter(|snapshot| snapshot.metadata.deletion_timestamp.is_none()) {
        return Some(Finding::warning(
            object,
            format!("its content {} is being deleted, and stays for as long as this exists", snapshot.content_name()),
            format!(
                "restore what you need, then `{} delete volumesnapshot {}`",
                kubectl(snapshot),
                snapshot.name_any()
            ),
        ));
    }
    if let Some(claim) = linked.snapshot.and_then(|snapshot| snapshots::waiting_claim(cluster, snapshot)) {
        let cure = format!("wait until that is bound, or `{} delete pvc {}`", kubectl(claim), claim.name_any());
        return warning(format!("claim {} is to be filled from it", claim.name_any()), cure);
    }
    if let Some(node) = linked.node().filter(|node| cluster.is_up(node) != Some(true)) {
        let cure = format!("bring it back or, if it is gone for good, run `kubectl mountwright node forget {node}`");
        return Some(Finding::error(object, format!("{context}: its node {node} is away"), cure));
    }
    if let Some(fault) = linked.fault() {
        let otherwise = "correct what that names or, to keep the data, set its content's deletionPolicy to Retain";
        return Some(Finding::reported(object, fault.context(context), otherwise));
    }
    // Zeroing can take hours.
    if linked.is_at_work() {
        return None;
    }
    let of_snapshot = linked.snapshot.and_then(|snapshot| held_by_another("volumesnapshot", snapshot));
    let of_content = linked.content.and_then(|content| held_by_another("volumesnapshotcontent", content));
    let cure = with_snapshot_controller(format!("`{}` shows what the controller has done", cluster.controller_logs()));
    of_snapshot.or(of_content).or_else(|| warning("no cause was found".into(), cure))
}

/// For a claim that is being deleted. Its cure never removes the finalizer, which would erase the only data.
pub fn held_for_a_copy(cluster: &Cluster, object: &str, claim: &PersistentVolumeClaim) -> Option<Finding> {
    let has = |finalizer: &str| claim.finalizers().iter().any(|found| found == finalizer);
    let kubectl = kubectl(claim);
    let snapshot = snapshots::waiting_snapshot(cluster, claim).filter(|_| has(CLAIM_FINALIZER));
    let clone = snapshots::waiting_clone(cluster, claim).filter(|_| has(CLONE_FINALIZER));
    let (kind, copy) = match (snapshot, clone) {
        (Some(snapshot), _) => ("volumesnapshot", snapshot.name_any()),
        (None, Some(clone)) => ("pvc", clone.name_any()),
        (None, None) => {
            let message = "it is being deleted, and is still kept for a snapshot or a clone";
            let cure = format!(
                "`{kubectl} get volumesnapshots,pvc` lists them; if none waits, see `{}`",
                cluster.controller_logs()
            );
            return (has(CLAIM_FINALIZER) || has(CLONE_FINALIZER)).then(|| Finding::error(object, message, cure));
        }
    };
    let message = format!("it is being deleted, and stays until {kind} {copy} has a copy of its data");
    let cure = format!(
        "`{kubectl} describe {kind} {copy}` shows what that waits for. To lose the data instead, `{kubectl} delete {kind} {copy}`"
    );
    Some(Finding::error(object, message, cure))
}

fn held_by_another(kind: &str, object: &impl ResourceExt) -> Option<Finding> {
    object.meta().deletion_timestamp.as_ref()?;
    let is_known = |finalizer: &str| [BOUND_FINALIZER, SOURCE_FINALIZER, CONTENT_FINALIZER].contains(&finalizer);
    let others = Vec::from_iter(object.finalizers().iter().filter(|finalizer| !is_known(finalizer)).cloned());
    held_by_finalizer(&format!("{kind}/{}", key(object)), kind, object, &others)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::{
        cluster::tests::{bind, cluster, ready_condition, take_snapshot, unready_snapshot},
        doctor::survey,
        findings::Findings,
    };

    type Edit = fn(&mut Value);

    fn findings(edit: Edit) -> Findings {
        let cluster = cluster(|all| {
            take_snapshot(all, "n");
            edit(all);
        });
        survey(&cluster, None)
    }

    fn schedule(all: &mut Value) -> &mut Value {
        all["schedules"] = json!([{"metadata": {"namespace": "team", "name": "hourly"},
            "spec": {"claimSelector": {}, "schedule": "@hourly", "snapshots": {"keep": {"last": 1}}},
            "status": {"conditions": ready_condition("True", "Scheduled", "")}}]);
        &mut all["schedules"][0]
    }

    fn delete(all: &mut Value, list: &str) {
        all[list][0]["metadata"]["deletionTimestamp"] = json!("2029-12-31T23:30:00Z");
    }

    fn hold_claim(all: &mut Value, finalizer: &str) {
        bind(all, "a", "n");
        delete(all, "claims");
        all["claims"][0]["metadata"]["finalizers"] = json!([finalizer]);
    }

    fn only_content_is_left(all: &mut Value) {
        all["snapshots"] = json!([]);
        delete(all, "contents");
    }

    #[test]
    fn each_trouble_has_its_severity_and_its_cure() {
        use Severity::{Error, Ok, Warning};
        let cases: &[(Severity, &str, &str, Edit)] = &[
            (Error, "failed for good: lost", "delete volumesnapshot monday", |all| {
                unready_snapshot(all, "GivenUp", "lost")
            }),
            (Error, "cannot be used: it is not on its disk", "delete the snapshot", |all| {
                all["local_snapshots"][0]["status"]["conditions"] =
                    ready_condition("False", "Missing", "it is not on its disk")
            }),
            (Warning, "the agent on n has not answered", "an agent runs on n", |all| {
                all["snapshots"][0]["status"] = Value::Null;
                all["local_snapshots"][0]["status"] = Value::Null;
            }),
            (Warning, "has no VolumeSnapshotContent", "snapshot-controller", |all| {
                all["snapshots"][0]["status"] = Value::Null;
                all["contents"] = json!([]);
                all["local_snapshots"] = json!([]);
            }),
            (Error, "it holds 1 snapshot, and is not in the cluster", "node forget gone", |all| {
                take_snapshot(all, "gone")
            }),
            (Error, "it stays: its node gone is away", "node forget gone", |all| {
                take_snapshot(all, "gone");
                only_content_is_left(all);
            }),
            (Error, "it stays: the disk is away", "Retain", |all| {
                unready_snapshot(all, "PoolUnavailable", "the disk is away");
                only_content_is_left(all);
            }),
            (Error, "the finalizer example.com/x holds it", "patch volumesnapshotcontent", |all| {
                only_content_is_left(all);
                all["contents"][0]["metadata"]["finalizers"] = json!([CONTENT_FINALIZER, "example.com/x"]);
            }),
            (Warning, "stays for as long as this exists", "delete volumesnapshot monday", |all| {
                delete(all, "contents")
            }),
            (Warning, "claim copy is to be filled from it", "delete pvc copy", |all| {
                delete(all, "snapshots");
                all["claims"] = json!([{"metadata": {"namespace": "team", "name": "copy"},
                    "spec": {"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "monday"}}}]);
            }),
            (Error, "stays until volumesnapshot monday has", "delete volumesnapshot monday", |all| {
                hold_claim(all, CLAIM_FINALIZER);
                unready_snapshot(all, "Copying", "")
            }),
            (Error, "stays until volumesnapshot tuesday has", "delete volumesnapshot tuesday", |all| {
                hold_claim(all, CLAIM_FINALIZER);
                // The first one was whole before it went missing, so it does not hold the claim.
                all["snapshots"][0]["status"] = json!({"readyToUse": false, "error": {"message": "missing"}});
                all["snapshots"]
                    .as_array_mut()
                    .unwrap()
                    .push(json!({"metadata": {"namespace": "team", "name": "tuesday"},
                    "spec": {"source": {"persistentVolumeClaimName": "data"}}}));
            }),
            (Error, "stays until pvc copy has", "delete pvc copy", |all| {
                hold_claim(all, CLONE_FINALIZER);
                all["claims"].as_array_mut().unwrap().push(json!({"metadata": {"namespace": "team", "name": "copy"},
                    "spec": {"dataSource": {"kind": "PersistentVolumeClaim", "name": "data"}}}));
            }),
            (Error, "still kept for a snapshot", "get volumesnapshots,pvc", |all| hold_claim(all, CLAIM_FINALIZER)),
            (Error, "VolumeSnapshotClass typo does not exist", "edit protectionschedule hourly", |all| {
                schedule(all)["spec"]["snapshots"]["className"] = json!("typo")
            }),
            (Error, "it selects no claim", "edit protectionschedule hourly", |all| {
                schedule(all)["status"]["conditions"] = ready_condition("False", "NoClaims", "it selects no claim")
            }),
            (Warning, "a run was missed", "next run", |all| {
                let conditions = &mut schedule(all)["status"]["conditions"];
                *conditions = ready_condition("True", "Late", "a run was missed");
                conditions[0]["type"] = json!("MissedRun");
            }),
            (Warning, "snapshot CRDs", "createDefinitions=true", |all| all["lacks_snapshot_kinds"] = json!(true)),
            (Ok, "snapshot CRDs", "createDefinitions=true", |all| {
                all["lacks_snapshot_kinds"] = json!(true);
                all["local_snapshots"] = json!([]);
            }),
            (Ok, "no VolumeSnapshotClass is the default", "createClass=true", |all| {
                all["snapshot_classes"] = json!([])
            }),
            (Warning, "no VolumeSnapshotClass is the default", "volumesnapshotclass s", |all| {
                schedule(all);
                all["snapshot_classes"][0]["metadata"]["annotations"] = json!({});
            }),
            (Ok, "staged without", "start them again", |all| {
                let mut conditions = ready_condition("True", "NoLayer", "it was staged without device-mapper");
                conditions[0]["type"] = json!("RestageNeeded");
                all["locals"] = json!([{"metadata": {"name": "a"}, "status": {"conditions": conditions}, "spec":
                    {"state": "Committed", "node": "n", "pool": "p", "location": {"directory": "/p"}, "size": "32Mi", "filesystem": "xfs"}}]);
            }),
        ];
        for (severity, cause, cure, edit) in cases {
            let found = findings(*edit);
            let is_it = |finding: &Finding| {
                let has_cure = finding.cure.as_ref().is_some_and(|text| text.contains(cure));
                finding.severity == *severity && finding.message.contains(cause) && has_cure
            };
            assert!(found.findings.iter().any(is_it), "{cause}:\n{}", found.render());
        }
    }

    #[test]
    fn what_is_whole_or_on_its_way_or_suspended_is_no_problem() {
        let edits: [Edit; 6] = [
            |_| {},
            |all| unready_snapshot(all, "Working", ""),
            |all| all["snapshots"] = json!([]),
            |all| {
                unready_snapshot(all, "Working", "");
                only_content_is_left(all);
            },
            |all| {
                all["snapshots"][0]["status"] = Value::Null;
                all["snapshots"][0]["metadata"]["creationTimestamp"] = all["now"].clone();
            },
            |all| {
                let schedule = schedule(all);
                schedule["spec"]["suspend"] = json!(true);
                schedule["status"]["conditions"] = ready_condition("False", "NoClaims", "");
            },
        ];
        for edit in edits {
            let found = findings(edit);
            assert!(found.healthy, "{}", found.render());
        }
    }
}
