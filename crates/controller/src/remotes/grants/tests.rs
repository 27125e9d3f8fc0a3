//! The rules of grants, as tables.

use api::{RemoteFilesystem, StorageNode};
use k8s_openapi::api::core::v1::{self as core, PersistentVolume, Pod};
use serde_json::{Value, json};

use super::*;
use crate::{
    cluster::testing::{bound_volume, merged, node, pod},
    config::Config,
    remotes::testing::{Scene, filesystem, grant, helper, released, scene, scene_with, volume},
};

fn users(grants: &Grants) -> Vec<&RemoteUser> {
    grants.clients.iter().flat_map(|client| &client.users).collect()
}

fn served_pods(grants: &Grants) -> Vec<&str> {
    let mut pods =
        Vec::from_iter(users(grants).into_iter().filter(|user| user.refusal.is_none()).map(|user| &*user.pod));
    pods.sort();
    pods.dedup();
    pods
}

fn refused_pods(grants: &Grants) -> Vec<&str> {
    grants.refusals.iter().filter_map(|(pod, _)| pod.name.as_deref()).collect()
}

/// Gives the namespace this many claims, and returns their names.
fn claims(scene: &mut Scene, namespace: &str, count: usize) -> Vec<String> {
    let names = Vec::from_iter((0..count).map(|number| format!("{namespace}{number:036}")));
    for name in &names {
        scene.put::<PersistentVolume>(volume(&format!("{namespace}/{name}")));
    }
    names
}

#[test]
fn a_node_is_granted_only_what_its_own_live_pods_use() {
    let mut scene = scene();
    scene.put::<Pod>(pod("a/here", Some("n1"), &["c"]));
    scene.put::<Pod>(pod("a/elsewhere", Some("n2"), &["c"]));
    scene.put::<Pod>(pod("a/unscheduled", None, &["c"]));
    scene.put::<Pod>(pod("b/same-claim-name", Some("n1"), &["c"]));
    scene.put::<Pod>(merged(pod("a/ended", Some("n1"), &["c"]), json!({"status": {"phase": "Succeeded"}})));
    let grants = grant(&mut scene, &[], None);
    assert_eq!(json!(users(&grants)), json!([{"pod": "here", "volume": "pvc-c", "path": "pvc-c"}]));
    assert_eq!(grants.pods.len(), 1);
}

#[test]
fn a_pod_with_other_volumes_is_listed_only_if_other_drivers_are_repaired() {
    for heal_other_drivers in [false, true] {
        let mut scene = scene_with(Config { heal_other_drivers, ..Config::default() });
        scene.put::<Pod>(pod("a/pod", Some("n1"), &["local"]));
        assert_eq!(grant(&mut scene, &[], None).pods.len(), usize::from(heal_other_drivers));
    }
}

#[test]
fn a_refused_volume_stays_listed_with_the_cause_and_the_cure() {
    let only_b = json!({"allowedNamespaces": {"matchLabels": {"name": "b"}}});
    let attributes = |attributes: Value| json!({"csi": {"volumeAttributes": attributes}});
    for (of_filesystem, of_volume, words) in [
        (only_b, json!({}), "namespace a may not use RemoteFilesystem f; label the namespace"),
        (json!({}), attributes(json!({"filesystem": "none"})), "\"none\" does not exist; create it"),
        (json!({}), attributes(json!({"path": "a/../b"})), "contains ..; create the PersistentVolume again"),
        (json!({}), attributes(json!({"subDir": "x"})), "attribute \"subDir\" is not supported"),
        (json!({}), json!({"mountOptions": ["uid=1"]}), "mount option \"uid\""),
    ] {
        let mut scene = scene();
        scene.put::<RemoteFilesystem>(filesystem(of_filesystem));
        scene.put::<PersistentVolume>(merged(volume("a/c"), json!({"spec": of_volume})));
        scene.put::<Pod>(pod("a/pod", Some("n1"), &["c"]));
        let grants = grant(&mut scene, &[], None);
        let refusal = users(&grants)[0].refusal.as_ref().unwrap();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_read_only_volume_gets_a_read_only_mount_that_outlasts_its_filesystem_object() {
    let mut scene = scene();
    scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": null, "kernel": {"type": "nfs4", "source": "nas:/"}})));
    scene.put::<PersistentVolume>(merged(volume("a/c"), json!({"spec": {"accessModes": ["ReadOnlyMany"]}})));
    scene.put::<Pod>(pod("a/pod", Some("n1"), &["c"]));
    let before = grant(&mut scene, &[], None).clients.remove(0);
    assert!(before.read_only && before.kernel.as_ref().unwrap().options == ["ro"] && before.users[0].options == ["ro"]);
    scene.remove::<RemoteFilesystem>("f");
    let after = grant(&mut scene, &[], None).clients.remove(0);
    assert_eq!((after.name, after.read_only, after.kernel), (before.name, true, before.kernel));
}

#[test]
fn a_helper_that_does_not_start_is_named_in_its_grant() {
    let mut scene = scene();
    scene.put::<Pod>(pod("a/pod", Some("n1"), &["c"]));
    scene.put::<Pod>(merged(helper("h", "n1", json!({})), json!({"status": {"message": "x".repeat(10_000)}})));
    let client = grant(&mut scene, &[], None).clients.remove(0);
    assert!(client.problem.as_ref().unwrap().starts_with("helper pod h does not start: xxx"));
    assert!(json_size(&RemoteClient { users: Vec::new(), ..client }) <= CLIENT_BYTES);
}

#[test]
fn files_that_wait_for_upload_keep_their_client_without_a_pod() {
    for (waiting, clients) in [(1, 1), (0, 0)] {
        let mut scene = scene();
        let unsent = json!({"filesystem": "f", "directory": "/d", "waiting": waiting, "kept": 1, "examples": []});
        grant(&mut scene, &[], Some(json!({"unsent": unsent})));
        assert_eq!(grant(&mut scene, &[], None).clients.len(), clients);
    }
}

#[test]
fn a_claim_that_a_pod_lists_12000_times_is_granted_once() {
    let mut scene = scene();
    scene.put::<PersistentVolume>(bound_volume(
        "a/rwx",
        json!({"node": "n2", "pool": "p", "directory": "/p", "shared": "xfs"}),
    ));
    scene.put::<Pod>(pod("a/pod", Some("n1"), &[["c"; 12_000], ["rwx"; 12_000]].concat()));
    let grants = grant(&mut scene, &[], None);
    assert_eq!((users(&grants).len(), grants.refusals.len()), (2, 0));
}

#[test]
fn a_pod_with_too_many_volumes_is_refused_but_keeps_those_that_it_has() {
    let mut scene = scene();
    let mut names = Vec::from_iter((0..MOST_VOLUMES).map(|number| format!("a{number:036}")));
    names.push("c".into());
    scene.put::<Pod>(pod("a/early", Some("n1"), &names));
    grant(&mut scene, &[], None);
    claims(&mut scene, "a", MOST_VOLUMES);
    scene.put::<Pod>(pod("a/late", Some("n1"), &names));
    scene.put::<Pod>(pod("a/within", Some("n1"), &names[1..]));
    let grants = grant(&mut scene, &[], None);
    assert_eq!((served_pods(&grants), refused_pods(&grants)), (vec!["early", "within"], vec!["early", "late"]));
    assert_eq!(users(&grants).len(), 1 + MOST_VOLUMES);
}

#[test]
fn a_namespace_cannot_fill_a_node_and_a_full_node_of_ordinary_pods_fits() {
    let mut scene = scene();
    let names = claims(&mut scene, "a", 6);
    for number in 0..400 {
        scene.put::<Pod>(pod(&format!("a/{number:036}"), Some("n1"), &names));
    }
    grant(&mut scene, &[], None);
    let other = claims(&mut scene, "b", 1);
    scene.put::<Pod>(pod("b/other", Some("n1"), &other));
    let grants = grant(&mut scene, &[], None);
    assert!(served_pods(&grants).contains(&"other") && served_pods(&grants).len() > 110);
    assert_eq!(served_pods(&grants).len() + grants.refusals.len(), 401);
    assert!(json_size(&grants.clients) + json_size(&grants.pods) < MOUNT_BYTES * 2 / 3);

    let again = grant(&mut scene, &[], None);
    assert_eq!((again.clients, again.pods), (grants.clients, grants.pods));
}

#[test]
fn a_namespace_gets_a_third_of_a_nodes_pods_for_clients_and_a_waiting_pod_moves_up() {
    let mut scene = scene();
    scene.put::<core::Node>(merged(node("n1"), json!({"status": {"allocatable": {"pods": "6"}}})));
    scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"isolation": "PerVolume"}})));
    let names = claims(&mut scene, "a", 3);
    for (name, claim) in ["z1", "z2", "a-late"].into_iter().zip(&names) {
        scene.put::<Pod>(pod(&format!("a/{name}"), Some("n1"), &[claim]));
        grant(&mut scene, &[], None);
    }
    let other = claims(&mut scene, "b", 1);
    scene.put::<Pod>(pod("b/other", Some("n1"), &other));
    let grants = grant(&mut scene, &[], None);
    assert_eq!((served_pods(&grants), refused_pods(&grants)), (vec!["other", "z1", "z2"], vec!["a-late"]));
    scene.remove::<Pod>("a/z1");
    scene.remove::<Pod>("b/other");
    assert_eq!(served_pods(&grant(&mut scene, &[], None)), ["a-late", "z2"]);
}

#[test]
fn running_pods_keep_their_grants_when_the_storage_node_is_deleted() {
    let mut scene = scene();
    scene.put::<core::Node>(merged(node("n1"), json!({"status": {"allocatable": {"pods": "3"}}})));
    scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"isolation": "PerVolume"}})));
    let names = claims(&mut scene, "a", 3);
    for ((name, phase), claim) in [("one", "Running"), ("two", "Running"), ("new", "Pending")].into_iter().zip(&names) {
        scene.put::<Pod>(merged(pod(&format!("a/{name}"), Some("n1"), &[claim]), json!({"status": {"phase": phase}})));
    }
    scene.remove::<StorageNode>("n1");
    for _ in 0..2 {
        let grants = grant(&mut scene, &[], None);
        assert_eq!((served_pods(&grants), refused_pods(&grants)), (vec!["one", "two"], vec!["new"]));
    }
}

#[test]
fn a_pod_pays_in_advance_for_the_clients_that_it_needs() {
    let mut scene = scene();
    scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"isolation": "PerVolume"}})));
    let names = claims(&mut scene, "a", 2 * MOST_VOLUMES);
    for (name, claims) in ["first", "second"].into_iter().zip(names.chunks(MOST_VOLUMES)) {
        scene.put::<Pod>(pod(&format!("a/{name}"), Some("n1"), claims));
    }
    assert_eq!(grant(&mut scene, &[], None).clients.len(), MOST_VOLUMES);
}

#[test]
fn each_namespace_has_a_few_erasures_at_a_time_and_those_under_way_stay() {
    let mut scene = scene();
    let keys = Vec::from_iter((0..100).map(|number| format!("a/{number:03}")).chain(["b/other".into()]));
    for key in &keys {
        scene.put::<PersistentVolume>(released(key));
    }
    let names = Vec::from_iter(keys.iter().map(|key| format!("pvc-{}", &key[2..])));
    grant(&mut scene, &["pvc-099"], None);
    // The volume of the claim `c` is bound.
    let erasing = Vec::from_iter(names.iter().map(String::as_str).chain(["pvc-c"]));
    let erase = grant(&mut scene, &erasing, None).clients.remove(0).erase;
    assert_eq!(erase.len(), MOST_ERASURES + 1);
    assert_eq!(erase[MOST_ERASURES - 1..], ["pvc-099", "pvc-other"]);
}
