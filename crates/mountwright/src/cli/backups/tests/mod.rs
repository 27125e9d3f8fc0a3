//! The nodes `n` and `m` have 1Gi and 2Gi free. This cluster's id is `own`, and it has the namespace `team` and the
//! repository `r`. Unless a test says otherwise, a backup is of 400Mi on the node `gone` of the cluster `destroyed`.

mod reports;
mod restore;

use anyhow::Result;
use serde_json::{Value, json};

use super::{erase, selection};
use crate::cli::{
    cluster::{
        Cluster,
        tests::{cluster, ready_condition},
    },
    plan::{Deed, Plan},
};

type Edit = fn(&mut Value);

fn scene(backups: &[Value], edit: impl FnOnce(&mut Value)) -> Cluster {
    cluster(|all| {
        for kind in ["nodes", "storage_nodes", "registrations"] {
            let other = all[kind][0].to_string().replace(r#""n""#, r#""m""#).replace("1Gi", "2Gi");
            all[kind].as_array_mut().unwrap().push(serde_json::from_str(&other).unwrap());
        }
        all["namespaces"] =
            json!([{"metadata": {"name": "kube-system", "uid": "own"}}, {"metadata": {"name": "team"}}]);
        all["repositories"] = json!([{"metadata": {"name": "r"},
            "spec": {"url": "s3:https://store.example/bucket", "secretName": "keys", "allowedNamespaces": {}},
            "status": {"conditions": ready_condition("True", "Available", "")}}]);
        all["stored_backups"] = json!(backups);
        edit(all);
    })
}

/// A backup of the claim of this key, from half a second after noon on this day of December 2029.
fn backup(id: &str, claim: &str, day: u32) -> Value {
    let (namespace, name) = claim.split_once('/').unwrap();
    let subject = json!({"id": id, "cluster": "destroyed", "namespace": namespace, "backupName": "b", "claimName": name,
        "claimUid": "1", "labels": {"app": "db"}, "storageClassName": "c", "accessModes": ["ReadWriteOncePod"],
        "requested": "400Mi", "node": "gone"});
    let contents = json!({"time": format!("2029-12-{day:02}T12:00:00.500000Z"), "size": "400Mi", "used": "30Mi",
        "filesystem": "ext4", "sectorSize": 512});
    json!({"metadata": {"name": format!("r-{id}")},
        "spec": {"repository": "r", "subject": subject, "contents": contents, "snapshot": "s", "erase": false}})
}

/// The backup with another value at this path of its spec.
fn with(mut backup: Value, path: &str, value: impl Into<Value>) -> Value {
    *backup.pointer_mut(&format!("/spec/{path}")).unwrap() = value.into();
    backup
}

fn text<A: Deed>(plan: &Result<Plan<A>>) -> String {
    plan.as_ref().map_or_else(ToString::to_string, |plan| anstream::adapter::strip_str(&plan.render()).to_string())
}

#[test]
fn a_time_means_the_last_instant_that_it_covers_and_needs_its_zone() {
    for (text, expected) in [
        ("2027-01-31T18:00:00Z", Some("2027-01-31T18:00:00.999999999Z")),
        (" 2027-01-31 20:00:00+02:00 ", Some("2027-01-31T18:00:00.999999999Z")),
        ("2027-01-31T18:00:00.25Z", Some("2027-01-31T18:00:00.25Z")),
        ("2027-01-31", Some("2027-01-31T23:59:59.999999999Z")),
        ("2027-01-31T18:00:00", None),
        ("2027-01-31 18:00", None),
        ("2027-02-30", None),
        ("31.01.2027", None),
        ("9999-12-31", None),
        ("yesterday", None),
        ("", None),
    ] {
        assert_eq!(selection::time(text).ok().map(|time| time.to_string()).as_deref(), expected, "{text}");
    }
}

fn to_erase(edit: impl FnOnce(&mut Value)) -> Cluster {
    let backups = [
        backup("1", "team/data", 1),
        backup("2", "web/data", 2),
        with(backup("3", "team/data", 3), "subject/cluster", "own"),
        with(backup("4", "team/data", 4), "subject/cluster", "distant"),
        with(backup("5", "team/data", 5), "repository", "other"),
    ];
    scene(&backups, edit)
}

#[test]
fn erasing_takes_only_the_backups_that_are_named_and_always_asks() {
    for (namespace, ids, of_cluster, erased, words) in [
        (None, &["1", "3"][..], None, "1 3", "erase backup 1 of claim team/data, of 2029-12-01T12:00:00Z"),
        (None, &["1", "9"], None, "1", "has no backup 9"),
        (None, &["5"], None, "", "has no backup 5"),
        (Some("team"), &["2"], None, "", "has no backup 2"),
        (None, &[], Some("destr"), "1 2", ""),
        (Some("web"), &[], Some("destr"), "2", ""),
        (None, &[], Some("d"), "", "several clusters"),
        (None, &[], Some("typo"), "", "has no backup of cluster typo"),
        (None, &[], Some("own"), "", "that is this cluster"),
    ] {
        let ids = Vec::from_iter(ids.iter().map(ToString::to_string));
        let plan = erase::plan(&to_erase(|_| {}), "r", namespace, &ids, of_cluster);
        let steps = || plan.iter().flat_map(|plan| &plan.steps);
        assert_eq!(Vec::from_iter(steps().map(|step| step.summary.split(' ').nth(2).unwrap())).join(" "), erased);
        assert!(text(&plan).contains(words), "{}", text(&plan));
        assert!(steps().all(|step| !step.actions[0].is_harmless()));
    }
}

#[test]
fn nothing_is_erased_from_a_read_only_repository() {
    let cluster = to_erase(|all| all["repositories"][0]["spec"]["readOnly"] = json!(true));
    assert_eq!(text(&erase::plan(&cluster, "r", None, &["1".into()], None)), "repository r is readOnly");
}

#[test]
fn a_user_who_cannot_tell_which_cluster_this_is_erases_no_whole_cluster() {
    let cluster = to_erase(|all| all["namespaces"] = Value::Null);
    assert!(erase::plan(&cluster, "r", None, &[], Some("own")).is_err());
    assert!(erase::plan(&cluster, "r", None, &["3".into()], None).is_ok());
}
