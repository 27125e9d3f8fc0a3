//! Each case is a merge patch for one scene: the claim `a/c` moves from the volume `pvc-c` on `n1` to `new` on `n2`.

mod model;

use api::{VolumeMove, builtin::SELECTED_NODE, persistent_volume::Volume};
use serde::de::DeserializeOwned;
use serde_json::from_value;

use super::*;
use crate::cluster::testing::{OWN_NAMESPACE, bound_claim, bound_volume, cached, conditions, merged, pod};

fn at(second: u64) -> Timestamp {
    Timestamp::from_second(1_900_000_000 + second as i64).unwrap()
}

/// Just after its admission.
fn scene() -> Value {
    let location = json!({"directory": "/p"});
    let claim = json!({"namespace": "a", "name": "c", "uid": "c", "volumeName": "pvc-c"});
    let source = json!({"id": "pvc-c", "location": location, "filesystem": "ext4", "maxPauseSeconds": 10});
    let target = json!({"id": "new", "node": "n2", "pool": "p", "location": location, "size": "100Mi",
        "filesystem": "ext4", "source": source, "transfer": {"node": "n1"}});
    json!({
        "now": 0, "member": {"claim": claim, "original": "pvc-c", "place": "n1", "target": target},
        "replacement": {"stage": "Copying", "keepSeconds": 60,
            "request": {"kind": "VolumeMove", "namespace": "a", "name": "m", "uid": "m"}},
        "request": {"metadata": {}, "spec": {"claimName": "c", "keepOriginal": "60s"}},
        "claim": merged(bound_claim("a/c"), json!({"metadata": {"annotations": {SELECTED_NODE: "n1"}}})),
        "volume": merged(bound_volume("a/c", json!({"node": "n1", "pool": "p", "directory": "/p"})),
            json!({"metadata": {"finalizers": ["kubernetes.io/pv-protection"]}})),
        "original": {"metadata": {"name": "pvc-c"}, "spec": {"state": "Committed", "node": "n1", "pool": "p",
            "location": location, "size": "100Mi", "filesystem": "ext4"}},
    })
}

fn import() -> Value {
    json!({"original": null, "member": {"original": null, "target": {"source": null}},
        "volume": {"spec": {"csi": {"driver": "other"}}}})
}

fn restore() -> Value {
    json!({"member": {"target": {"node": "n1", "source": {"id": "snapshot"}}}})
}

fn one<T: DeserializeOwned>(object: &Value) -> T {
    from_value(object.clone()).unwrap()
}

fn observe(scene: &Value) -> Seen {
    let volume: Option<PersistentVolume> = one(&scene["volume"]);
    let target: Option<LocalVolume> = one(&scene["target"]);
    let is_switched = scene["volume"]["spec"]["csi"]["volumeHandle"] == "new";
    let outage = |key| scene[key].as_str().map(|cause| Problem::new(HELD_UP, cause));
    let found = SeenMember {
        claim: one(&scene["claim"]),
        volume,
        original: one(&scene["original"]),
        current: target.clone().filter(|_| is_switched && outage("targetOutage").is_none()),
        target,
        is_original_needed: scene["isOriginalNeeded"] == true,
        pods: Vec::from_iter(scene["pod"].is_object().then(|| Arc::new(cached(scene["pod"].clone())))),
        target_outage: outage("targetOutage"),
        source_outage: outage("sourceOutage"),
        has_target_departed: scene["targetOutage"] == "departed",
        has_source_departed: scene["sourceOutage"] == "departed",
        has_original_departed: scene["hasOriginalDeparted"] == true,
        helper_problem: outage("helperProblem"),
        stand_in_volume: (scene["standInVolume"] == true)
            .then(|| Revision { name: "stand-in".into(), ..Default::default() }),
        stand_in_claim: (scene["standInClaim"] == true).then(Revision::default),
    };
    let spec = merged(scene["replacement"].clone(), json!({"volumes": [scene["member"]]}));
    Seen {
        replacement: VolumeReplacement::new("r", one(&spec)),
        request: one::<Option<VolumeMove>>(&scene["request"]).map(Into::into),
        members: vec![found],
        another_evicts: scene["anotherEvicts"] == true,
        held_up: scene["heldUp"].as_u64().map(|time| (Problem::new(HELD_UP, "stuck"), Duration::from_secs(time))),
        own_namespace: OWN_NAMESPACE.into(),
        now: at(one(&scene["now"])),
    }
}

fn describe(action: &Action) -> String {
    let text = |value: &Value| value.as_str().map(String::from);
    match action {
        Action::Update(spec) if spec["lostAt"].is_string() => "lostAt".into(),
        Action::Update(spec) => text(&spec["stage"]).unwrap_or_else(|| format!("keep {}", spec["keepSeconds"])),
        Action::UpdateLocal(_, spec) => text(&spec["succession"]["step"]).unwrap_or("throttle".into()),
        Action::CreateVolume(volume) => {
            let Volume { name, deletes_data, .. } = Volume::parse(volume);
            let handle = &json!(volume)["spec"]["csi"]["volumeHandle"];
            format!("create {name} for {}{}", text(handle).unwrap(), if deletes_data { "" } else { " retained" })
        }
        Action::UpdateVolume(_, patch) => match text(&patch["spec"]["persistentVolumeReclaimPolicy"]) {
            Some(policy) => format!("{policy} for {}", text(&patch["spec"]["claimRef"]["name"]).unwrap_or("it".into())),
            None => format!("finalizers {}", patch["metadata"]["finalizers"]),
        },
        Action::DeleteVolume(volume) => format!("delete {}", volume.name),
        other => format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    }
}

/// The actions are expected in full. Words of the trouble, or of the reason for a rollback, follow ` ! `.
#[track_caller]
fn check(base: &[Value], cases: &[(&[Value], &str)]) {
    for (patches, expected) in cases {
        let plan = plan(&observe(&[base, patches].concat().into_iter().fold(scene(), merged)));
        let problem = match &plan.actions[..] {
            [Action::Update(spec)] if spec["stage"] == "RollingBack" => one(&spec["problem"]),
            _ => plan.trouble.map(|trouble| trouble.problem.to_string()),
        };
        let (actions, words) = expected.split_once("! ").map_or((*expected, None), |(one, other)| (one, Some(other)));
        let found = Vec::from_iter(plan.actions.iter().map(describe)).join(", ");
        let has_words = problem.as_ref().map(|problem| words.is_some_and(|words| problem.contains(words)));
        let is_right = found == actions.trim() && has_words.unwrap_or(words.is_none());
        assert!(is_right, "expected {expected:?}, found {found:?} and {problem:?} with {}", json!(patches));
    }
}

/// The new LocalVolume has caught up, and has this reason in its `Ready` condition.
fn target(reason: &str) -> Value {
    let local = json!(crate::moves::objects::local_volume(&one(&scene()["member"])));
    let status = json!({"conditions": conditions(reason, "the agent's words"), "progress": {"caughtUp": true},
        "copiedFrom": (reason == "Available").then_some("pvc-c")});
    json!({"target": merged(local, json!({"metadata": {"generation": 1}, "status": status}))})
}

fn stage(stage: &str) -> Value {
    json!({"replacement": {"stage": stage, "stoppedAt": at(0), "lostAt": at(0)}, "member": {"saved": scene()["volume"].to_string()}})
}

fn told(step: &str) -> Value {
    json!({"original": {"spec": {"succession": {"successor": "new", "step": step}}}})
}

fn phase(object: &str, phase: &str) -> Value {
    json!({object: {"status": {"phase": phase}}})
}

fn gone(object: &str) -> Value {
    json!({object: null})
}

fn deleted(object: &str) -> Value {
    json!({object: {"metadata": {"deletionTimestamp": at(30)}}})
}

fn withdrawn() -> Value {
    let spec = json!({"claimRef": {"name": "replaced-by-new", "uid": null}, "persistentVolumeReclaimPolicy": "Retain"});
    json!({"volume": {"spec": spec, "status": {"phase": "Available"}}, "claim": {"status": {"phase": "Lost"}}})
}

fn switched() -> Value {
    json!({"volume": {"spec": {"csi": {"volumeHandle": "new"}}}, "target": {"spec": {"state": "Committed"}},
        "claim": {"metadata": {"annotations": {SELECTED_NODE: "n2"}}}})
}

fn scheduled(node: &str, created: u64) -> Value {
    json!({"pod": merged(pod("a/x", Some(node), &["c"]), json!({"metadata": {"creationTimestamp": at(created)}}))})
}

fn started() -> Value {
    let container =
        json!({"name": "x", "image": "", "imageID": "", "ready": true, "restartCount": 0, "containerID": "x"});
    json!({"pod": {"status": {"containerStatuses": [container]}}})
}

fn running() -> Value {
    merged(scheduled("n1", 0), started())
}

fn evicts() -> Value {
    json!({"request": {"spec": {"pods": "Evict"}}})
}

#[test]
fn stopping_begins_once_the_copy_has_caught_up_and_the_pods_may_stop() {
    let cases: &[(&[Value], _)] = &[
        (&[], "BeginStopping"),
        (&[gone("target")], "CreateLocal"),
        (&[gone("target"), import()], "create original-of-new for pvc-c retained, CreateClaim, CreateLocal"),
        (&[json!({"target": {"status": {"progress": {"caughtUp": false}}}})], ""),
        (&[json!({"request": {"spec": {"bytesPerSecond": "1Mi"}}})], "throttle"),
        (&[running()], ""),
        (&[running(), deleted("pod")], "BeginStopping"),
        (&[running(), evicts()], "BeginStopping"),
        (&[running(), evicts(), json!({"anotherEvicts": true})], ""),
        (&[json!({"sourceOutage": "down", "heldUp": 9000})], "! down"),
        (&[json!({"sourceOutage": "down"}), target("Available")], "BeginStopping"),
        (&[json!({"targetOutage": "down"}), target("Available")], "! down"),
        (&[json!({"helperProblem": "no image"}), target("SourceUnavailable")], "! no image"),
        (&[target("Failed")], "! on node n2: the agent's words"),
        (&[json!({"target": {"status": null}})], "! has not answered"),
    ];
    check(&[target("Working")], cases);
}

#[test]
fn a_move_turns_back_until_it_switches() {
    let cases: &[(&[Value], _)] = &[
        (&[gone("request")], "RollingBack ! cancelled"),
        (&[gone("claim")], "RollingBack ! claim c has been deleted"),
        (&[deleted("claim")], "RollingBack ! claim c has been deleted"),
        (&[json!({"targetOutage": "departed"})], "RollingBack ! departed"),
        (&[target("GivenUp")], "RollingBack ! the agent's words"),
        (&[target("NoSpace")], "RollingBack ! the agent's words"),
        (&[target("Available"), json!({"target": {"status": {"copiedFrom": null}}})], "RollingBack ! an empty volume"),
    ];
    check(&[target("Working")], cases);
    check(&[target("Working"), stage("Stopping")], cases);
}

#[test]
fn the_claim_is_lost_before_a_pod_stops_and_the_old_volume_is_unused_before_the_switch() {
    let base = [target("Working"), stage("Stopping")];
    check(&base, &[(&[running(), evicts()], "Close, Retain for replaced-by-new ! has not let go")]);
    let restored = || merged(restore(), target("Available"));
    let unused = |successor| json!({"original": {"status": {"unusedFor": successor}}});
    let imported = || merged(import(), json!({"standInVolume": true, "standInClaim": true}));
    let cases: &[(&[Value], _)] = &[
        (&[running(), evicts(), phase("volume", "Bound")], "! has not let go"),
        (&[running(), evicts(), phase("claim", "Bound")], "MarkLost ! has not let go"),
        (&[running(), evicts()], "Evict"),
        (&[running(), evicts(), deleted("pod")], ""),
        (&[running()], "! pod x has started meanwhile"),
        (&[scheduled("n1", 1)], "Evict"),
        (&[json!({"heldUp": 119})], "! still mounted"),
        (&[json!({"heldUp": 120})], "RollingBack ! given back after 120 s"),
        (&[unused("new")], ""),
        (&[target("Available")], "Switching"),
        (&[target("Available"), scheduled("n1", 1)], "Evict"),
        (&[target("Available"), scheduled("n1", 9), json!({"replacement": {"lostAt": null}})], "lostAt"),
        (&[target("Available"), scheduled("n1", 9), json!({"replacement": {"lostAt": at(8)}})], "Evict"),
        (&[target("Available"), json!({"sourceOutage": "departed"})], "Switching"),
        (&[target("Available"), json!({"sourceOutage": "down"}), gone("request")], "ForgetLocal, RollingBack"),
        (&[running(), deleted("pod"), json!({"now": 90000})], "! has not stopped within its grace period"),
        (&[restored(), json!({"hasOriginalDeparted": true})], "Switching"),
        (&[imported(), target("Available"), running(), deleted("pod")], ""),
        (&[target("Available"), json!({"targetOutage": "down"})], "! down"),
        (&[restored(), unused("earlier")], "! still mounted"),
        (&[restored(), unused("new")], "Switching"),
        (&[imported(), running(), deleted("pod")], ""),
        (&[imported()], "EndImport"),
        (&[imported(), json!({"target": {"spec": {"transfer": {"last": true}}}})], ""),
    ];
    check(&[&base[..], &[told("Close"), withdrawn()]].concat(), cases);
}

#[test]
fn the_switch_replaces_the_persistent_volume_and_keeps_what_is_behind_it() {
    let finalizers = |names: &[&str]| merged(deleted("volume"), json!({"volume": {"metadata": {"finalizers": names}}}));
    let versioned = json!({"volume": {"metadata": {"resourceVersion": "7"}}});
    let cases: &[(&[Value], _)] = &[
        (&[], "Retain for it ! not bound"),
        (&[withdrawn(), told("Close"), gone("request")], "delete pvc-c, Replace ! not bound"),
        (
            &[withdrawn(), finalizers(&["x", "external-attacher/x"])],
            r#"finalizers ["external-attacher/x"] ! not bound"#,
        ),
        (&[withdrawn(), finalizers(&["external-attacher/x"])], "! still attached"),
        (&[gone("volume")], "create pvc-c for new ! not bound"),
        (&[gone("volume"), json!({"member": {"retain": true}})], "create pvc-c for new retained ! not bound"),
        (&[switched(), phase("volume", "Pending"), phase("claim", "Lost")], "! not bound"),
        (&[switched(), versioned, phase("claim", "Lost")], "AnnotateClaim ! not bound"),
        (&[switched(), json!({"target": {"spec": {"state": "Provisioning"}}})], "! not bound"),
        (&[switched(), json!({"standInVolume": true, "standInClaim": true})], "DeleteStandInClaim, Done"),
        (&[gone("claim"), gone("volume")], "create pvc-c for new ! not bound"),
        (&[gone("claim"), gone("volume"), gone("target")], "Done"),
    ];
    check(&[target("Available"), stage("Switching"), told("Replace")], cases);
}

#[test]
fn a_rollback_gives_the_claim_its_old_persistent_volume() {
    let untouched = json!({"member": {"saved": null}, "standInVolume": true, "standInClaim": true});
    let cases: &[(&[Value], _)] = &[
        (&[withdrawn(), told("Close")], "CallOff, Delete for c ! not bound"),
        (&[phase("claim", "Lost")], "! not bound"),
        (&[gone("volume")], "create pvc-c for pvc-c ! not bound"),
        (&[gone("volume"), gone("claim")], "RolledBack"),
        (&[], "RolledBack"),
        (&[import(), untouched], "DeleteStandInClaim, delete stand-in, RolledBack"),
        (&[stage("RolledBack")], ""),
        (&[stage("RolledBack"), phase("request", "Failed")], "Delete"),
    ];
    check(&[stage("RollingBack"), told("CallOff")], cases);
}

#[test]
fn an_original_is_erased_after_its_time_if_the_present_volume_is_ready() {
    let expired = json!({"now": 60, "replacement": {"resumedAt": at(0), "keptUntil": at(60)}});
    let cases: &[(&[Value], _)] = &[
        (&[], "EraseOriginal"),
        (&[json!({"now": 59})], ""),
        (&[json!({"now": 59}), gone("request"), gone("claim")], ""),
        (&[json!({"request": {"spec": {"keepOriginal": "2m"}}})], "keep 120"),
        (&[json!({"isOriginalNeeded": true})], ""),
        (&[told("Close")], "Replace"),
        (&[target("Missing"), switched()], "! is not Ready"),
        (&[json!({"target": {"metadata": {"generation": 2}}})], "! is not Ready"),
        (&[json!({"targetOutage": "down"})], "! is not Ready"),
        (&[gone("claim"), gone("volume"), gone("target")], "EraseOriginal"),
        (&[target("Missing"), switched(), gone("claim")], "! is not Ready"),
        (&[gone("original")], ""),
        (&[gone("original"), phase("request", "Succeeded")], "Delete"),
    ];
    check(&[target("Available"), stage("Done"), told("Replace"), switched(), expired], cases);
}

#[test]
fn the_first_status_that_says_succeeded_says_when_the_original_is_erased() {
    let seen =
        observe(&[stage("Done"), json!({"replacement": {"resumedAt": at(0)}})].into_iter().fold(scene(), merged));
    let status = crate::moves::status::of(&seen, plan(&seen).phase, &Default::default());
    assert_eq!((status.phase, json!(status.originals[0].kept_until)), (Phase::Succeeded, json!(at(60))));
}
