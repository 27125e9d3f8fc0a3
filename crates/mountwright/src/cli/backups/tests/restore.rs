use api::builtin::SELECTED_NODE;

use super::*;
use crate::cli::{
    backups::{
        restore::{Wish, plan},
        selection::Selection,
    },
    cluster::key,
};

fn wish(edit: impl FnOnce(&mut Wish)) -> Wish {
    let mut wish = Wish { selection: Selection { repository: "r".into(), ..Selection::default() }, ..Wish::default() };
    edit(&mut wish);
    wish
}

/// As `restore -n team CLAIM` does.
fn name_claim(wish: &mut Wish, claim: &str) {
    wish.selection.namespace = Some("team".into());
    wish.selection.claims.push(claim.into());
}

fn up_to(wish: &mut Wish, time: &str) {
    wish.selection.at = Some(selection::time(time).unwrap());
}

/// `made` has `CLAIM=ID@NODE` for each claim that is created, and `words` are in the plan or the error.
#[track_caller]
fn check(cluster: &Cluster, wish: &Wish, made: &str, words: &str) {
    let plan = plan(cluster, wish);
    let restorations = plan.iter().flat_map(|plan| &plan.steps).flat_map(|step| &step.actions);
    let mut found = Vec::from_iter(restorations.filter_map(|one| {
        let id = one.backup.as_ref()?.backup_id();
        let node = one.claim.metadata.annotations.as_ref().map_or("-", |annotations| &annotations[SELECTED_NODE]);
        Some(format!("{}={id}@{node}", key(&one.claim)))
    }));
    found.sort();
    assert_eq!(found.join(" "), made, "{}", text(&plan));
    assert!(text(&plan).contains(words), "{words:?} is not in {}", text(&plan));
}

type Choice = fn(&mut Wish);

#[test]
fn each_selected_claim_gets_its_last_backup_up_to_the_time() {
    let backups = [
        backup("3", "team/data", 3),
        backup("1", "team/data", 1),
        backup("2", "team/log", 2),
        backup("4", "web/data", 4),
        with(backup("5", "team/data", 5), "erase", true),
        with(backup("6", "team/data", 6), "repository", "other"),
    ];
    let cases: [(Choice, &str, &str); 12] = [
        (|_| {}, "team/data=3@m team/log=2@m web/data=4@m", "namespace web is created"),
        (|wish| wish.selection.namespace = Some("team".into()), "team/data=3@m team/log=2@m", ""),
        (|wish| name_claim(wish, "data"), "team/data=3@m", "from backup 3 of 2029-12-03T12:00:00Z"),
        (
            |wish| ["log", "typo"].into_iter().for_each(|one| name_claim(wish, one)),
            "team/log=2@m",
            "Left out: claim team/typo",
        ),
        (|wish| wish.selection.id = Some("1".into()), "team/data=1@m", ""),
        (|wish| up_to(wish, "2029-12-02"), "team/data=1@m team/log=2@m", "Note: claim web/data has only later"),
        (|wish| up_to(wish, "2029-12-03T12:00:00Z"), "team/data=3@m team/log=2@m", ""),
        (|wish| up_to(wish, "2029-12-03T11:59:59Z"), "team/data=1@m team/log=2@m", ""),
        (
            |wish| {
                name_claim(wish, "log");
                up_to(wish, "2029-12-01");
            },
            "",
            "Left out: claim team/log has only later",
        ),
        (|wish| wish.selection.id = Some("5".into()), "", "holds no such backup"),
        (|wish| wish.selection.id = Some("6".into()), "", "holds no such backup"),
        (|wish| wish.selection.namespace = Some("typo".into()), "", "holds no such backup"),
    ];
    for (choice, made, words) in cases {
        check(&scene(&backups, |_| {}), &wish(choice), made, words);
    }
}

#[test]
fn the_backups_of_two_clusters_are_never_mixed() {
    let backups = [backup("1", "team/data", 1), with(backup("2", "team/data", 2), "subject/cluster", "distant")];
    let cases: [(Choice, &str, &str); 5] = [
        (|_| {}, "", "--from-cluster: destroye (1 backup, the last of 2029-12-01T12:00:00Z), distant (1 backup"),
        (|wish| wish.selection.cluster = Some("destroye".into()), "team/data=1@m", ""),
        (|wish| wish.selection.cluster = Some("d".into()), "", "several clusters"),
        (|wish| wish.selection.id = Some("2".into()), "team/data=2@m", ""),
        (|wish| up_to(wish, "2029-12-01"), "team/data=1@m", ""),
    ];
    for (choice, made, words) in cases {
        check(&scene(&backups, |_| {}), &wish(choice), made, words);
    }
}

#[test]
fn a_claim_is_made_again_as_its_record_says() {
    let raw = with(backup("1", "team/data", 1), "contents/filesystem", "none");
    let grown = with(backup("1", "team/data", 1), "contents/size", "600Mi");
    for (backup, mode, size) in [(raw, "Block", "400Mi"), (grown, "Filesystem", "600Mi")] {
        let one = plan(&scene(&[backup], |_| {}), &wish(|_| {})).unwrap().steps.remove(0).actions.remove(0);
        let request = one.backup.as_ref().unwrap();
        let spec = json!({"storageClassName": "c", "accessModes": ["ReadWriteOncePod"], "volumeMode": mode,
            "resources": {"requests": {"storage": size}},
            "dataSourceRef": {"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": request.metadata.name}});
        assert_eq!((json!(one.claim.spec), json!(one.claim.metadata.labels)), (spec, json!({"app": "db"})));
        assert_eq!(json!(request.spec), json!({"backupId": "1", "repository": "r", "erase": false}));
        assert!(request.key().starts_with("team/") && !one.creates_namespace && !one.is_harmless());
    }
}

#[test]
fn a_claim_gets_any_size_that_holds_its_backup() {
    let cluster = scene(&[with(backup("1", "team/data", 1), "contents/used", "100Mi")], |_| {});
    for (mib, made, words) in [
        (100, "team/data=1@m", "(100Mi, class c)"),
        (1500, "team/data=1@m", "(1.5Gi, class c)"),
        (3000, "", "no node can take it"),
        (90, "", "holds 100Mi; give a larger --size"),
    ] {
        check(&cluster, &wish(|wish| wish.size = Some(api::Bytes::mib(mib))), made, words);
    }
}

/// The claim `team/data`. `from` is the id of the backup that an earlier run has made it from.
fn existing(uid: &str, from: Option<&str>, volume: Option<&str>) -> Value {
    let source =
        |id| json!({"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": format!("restored-r-{id}")});
    json!({"metadata": {"namespace": "team", "name": "data", "uid": uid},
        "spec": {"dataSource": from.map(source), "volumeName": volume}})
}

fn with_claim(claim: Value) -> Cluster {
    let backups = [backup("1", "team/data", 1), backup("2", "team/data", 2), backup("3", "team/log", 1)];
    scene(&backups, |all| all["claims"] = json!([claim]))
}

const REFUSED: &str = "Left out: claim team/data exists, and is never overwritten";
const STAYS: &str = "Note: claim team/data exists, and stays";
const FOLLOWED: &str = "follow the restore of claim team/data";

#[test]
fn a_claim_that_exists_is_never_overwritten_and_passes_for_restored_only_if_it_has_the_data() {
    for (claim, among_all, by_name) in [
        (existing("1", None, Some("v")), STAYS, REFUSED),
        (existing("new", Some("2"), Some("v")), STAYS, REFUSED),
        (existing("new", Some("2"), None), FOLLOWED, FOLLOWED),
        (existing("new", None, Some("v")), REFUSED, REFUSED),
        (existing("new", None, None), REFUSED, REFUSED),
        (existing("new", Some("3"), None), REFUSED, REFUSED),
    ] {
        let cluster = with_claim(claim);
        check(&cluster, &wish(|_| {}), "team/log=3@m", among_all);
        check(&cluster, &wish(|wish| name_claim(wish, "data")), "", by_name);
    }
}

#[test]
fn a_restore_from_a_later_backup_is_not_taken_for_the_one_that_is_asked_for() {
    let wish = wish(|wish| up_to(wish, "2029-12-01"));
    for (from, volume, words) in [("1", None, FOLLOWED), ("2", None, REFUSED), ("2", Some("v"), REFUSED)] {
        check(&with_claim(existing("new", Some(from), volume)), &wish, "team/log=3@m", words);
    }
}

#[test]
fn a_claim_that_is_being_deleted_is_not_said_to_stay() {
    let mut claim = existing("1", None, Some("v"));
    claim["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
    check(&with_claim(claim), &wish(|_| {}), "team/log=3@m", "Left out: claim team/data is being deleted");
}

#[test]
fn another_name_restores_beside_a_claim_without_its_labels_and_overwrites_nothing_either() {
    let cluster = with_claim(existing("1", None, Some("v")));
    let renamed = |claim: &str, name: &str| Wish { name: Some(name.into()), ..wish(|wish| name_claim(wish, claim)) };
    check(&cluster, &renamed("data", "copy"), "team/copy=2@m", "");
    assert_eq!(plan(&cluster, &renamed("data", "copy")).unwrap().steps[0].actions[0].claim.metadata.labels, None);
    check(&cluster, &renamed("log", "data"), "", REFUSED);
}

#[test]
fn a_claim_that_could_not_be_filled_is_left_out_with_the_cure() {
    fn only_gold() -> Value {
        json!({"matchLabels": {"tier": "gold"}})
    }
    let cases: [(Edit, &str); 7] = [
        (|all| all["classes"] = json!([]), "\"c\" does not exist; create it, or name another with --class"),
        (|all| all["classes"][0]["provisioner"] = json!("other"), "is not a valid one"),
        (|all| all["classes"][0]["parameters"]["pool"] = json!("q"), "pool q has no working storage"),
        (|all| all["repositories"][0]["spec"]["allowedNamespaces"] = only_gold(), "repository r does not allow"),
        (|all| all["pools"][0]["spec"]["allowedNamespaces"] = only_gold(), "pool p does not allow"),
        (
            |all| {
                all["namespaces"] = json!([]);
                all["repositories"][0]["spec"]["allowedNamespaces"] = only_gold();
            },
            "create the namespace first",
        ),
        (
            |all| all["namespaces"][1]["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z"),
            "namespace team is being deleted",
        ),
    ];
    let backups = [backup("1", "team/data", 1)];
    for (edit, words) in cases {
        check(&scene(&backups, edit), &wish(|_| {}), "", words);
    }
    let renamed = scene(&backups, |all| all["classes"][0]["metadata"]["name"] = json!("new"));
    check(&renamed, &wish(|wish| wish.class = Some("new".into())), "team/data=1@m", "class new");
}

#[test]
fn a_claim_goes_to_its_old_node_or_to_the_open_one_with_most_room() {
    fn taint(all: &mut Value, node: usize) {
        all["nodes"][node]["spec"] = json!({"taints": [{"key": "k", "effect": "NoSchedule"}]});
    }
    let cases: [(&str, Edit, &str); 7] = [
        ("gone", |_| {}, "m"),
        ("n", |_| {}, "n"),
        ("n", |all| taint(all, 0), "n"),
        ("gone", |all| taint(all, 1), "n"),
        ("n", |all| all["nodes"][0]["spec"] = json!({"unschedulable": true}), "m"),
        ("n", |all| all["nodes"][0]["status"]["conditions"][0]["status"] = json!("Unknown"), "m"),
        (
            "m",
            |all| {
                all["nodes"][0]["metadata"]["labels"] = json!({"disk": "ssd"});
                all["classes"][0]["allowedTopologies"] =
                    json!([{"matchLabelExpressions": [{"key": "disk", "values": ["ssd"]}]}]);
            },
            "n",
        ),
    ];
    for (old, edit, node) in cases {
        let cluster = scene(&[with(backup("1", "team/data", 1), "subject/node", old)], edit);
        check(&cluster, &wish(|_| {}), &format!("team/data=1@{node}"), "");
    }
}

#[test]
fn the_user_or_a_waiting_pod_chooses_the_node() {
    let cases: [(Choice, &str, &str); 4] = [
        (|_| {}, "team/data=1@- team/log=2@m", "where its first pod is scheduled"),
        (|wish| wish.waits_for_pods = true, "team/data=1@- team/log=2@-", ""),
        (|wish| wish.node = Some("n".into()), "team/data=1@n team/log=2@n", ""),
        (|wish| wish.node = Some("typo".into()), "", "there is no node typo"),
    ];
    let cluster = scene(&[backup("1", "team/data", 1), backup("2", "team/log", 1)], |all| {
        let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
        all["pods"] =
            json!([{"metadata": {"namespace": "team", "name": "p"}, "spec": {"containers": [], "volumes": volumes}}]);
    });
    for (choice, made, words) in cases {
        check(&cluster, &wish(choice), made, words);
    }
}

#[test]
fn claims_that_shared_a_node_stay_together_as_far_as_there_is_room_and_no_room_is_promised_twice() {
    /// Its key, its old node and its mebibytes.
    type Claim = (&'static str, &'static str, u32);
    let cases: [(&[Claim], &str, &str); 5] = [
        (&[("team/a", "n", 600), ("team/b", "n", 600)], "team/a=0@m team/b=1@m", ""),
        (&[("team/a", "x", 1200), ("team/b", "y", 400)], "team/a=0@m team/b=1@n", ""),
        (&[("team/a", "x", 900), ("team/b", "x", 900), ("web/c", "x", 900)], "team/a=0@m team/b=1@m web/c=2@n", ""),
        (&[("team/a", "x", 1500), ("team/b", "x", 900)], "team/a=0@m team/b=1@n", "fit no one node"),
        (&[("team/a", "x", 1500), ("team/b", "y", 1500)], "team/a=0@m", "Left out: claim team/b: no node can take it"),
    ];
    for (claims, made, words) in cases {
        let backups = claims.iter().enumerate().map(|(id, (claim, node, size))| {
            with(with(backup(&id.to_string(), claim, 1), "subject/node", *node), "contents/size", format!("{size}Mi"))
        });
        check(&scene(&Vec::from_iter(backups), |_| {}), &wish(|_| {}), made, words);
    }
}
