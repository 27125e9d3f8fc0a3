//! Each case is a merge patch for one namespace. Its claims `c`, `d` and `e` have 100Mi each in the pool `p` on `n1`,
//! and the request is about `c`. The node `n2` has more room than `n3`.

use api::{VolumeBackup, VolumeMove, VolumeRestore, builtin::SELECTED_NODE, names::DRIVER};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    backups::testing::{by_id, only_for, raw, repository, stored},
    cluster::testing::{
        DELETED, bound_claim, bound_volume, content, local_snapshot, merged, node, pod, ready_content, replacement,
        snapshot, snapshot_id,
    },
};

fn scene() -> Value {
    let class = |name, pool| json!({"metadata": {"name": name}, "provisioner": DRIVER, "parameters": {"pool": pool}});
    let pool = |name| json!({"metadata": {"name": name}, "spec": {"nodes": []}});
    let mut scene = json!({
        "request": {"metadata": {"namespace": "a", "name": "m", "uid": "m"}, "spec": {"claimName": "c"}},
        "nodes": {"n1": node("n1"), "n2": node("n2"), "n3": node("n3")},
        "free": {"n1": "500Mi", "n2": "1000Mi", "n3": "800Mi"}, "location": {"directory": "/p"},
        "classes": {"class": class("class", "p"), "fast": class("fast", "q")}, "pools": {"p": pool("p"), "q": pool("q")},
        "snapshot": snapshot(), "content": ready_content(), "data": local_snapshot("Committed", Some("Available")),
    });
    for name in ["c", "d", "e"] {
        let volume = bound_volume(&format!("a/{name}"), json!({"node": "n1", "pool": "p", "directory": "/p"}));
        let spec = json!({"storageClassName": "class", "accessModes": ["ReadWriteOnce"], "nodeAffinity": only("n1")});
        scene["claims"][name] = bound_claim(&format!("a/{name}"));
        scene["volumes"][name] = merged(volume, json!({"spec": spec}));
        scene["locals"][name] = local(&format!("pvc-{name}"), name);
    }
    scene
}

fn local(id: &str, claim: &str) -> Value {
    json!({"metadata": {"name": id}, "spec": {"state": "Committed", "node": "n1", "pool": "p", "size": "100Mi",
        "location": {"directory": "/p"}, "filesystem": "ext4", "claim": {"namespace": "a", "name": claim, "uid": claim}}})
}

fn only(node: &str) -> Value {
    let on_node = json!({"key": NODE_LABEL, "operator": "In", "values": [node]});
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}})
}

fn asks(spec: Value) -> Value {
    json!({"request": {"spec": spec}})
}

fn to(node: &str) -> Value {
    asks(json!({"nodeName": node}))
}

fn spec(kind: &str, name: &str, spec: Value) -> Value {
    json!({kind: {name: {"spec": spec}}})
}

/// A pod on `n1`.
fn runs(name: &str, claims: &[&str]) -> Value {
    json!({"pods": {name: pod(&format!("a/{name}"), Some("n1"), claims)}})
}

fn cordoned(node: &str) -> Value {
    spec("nodes", node, json!({"unschedulable": true}))
}

fn shared(claim: &str) -> Value {
    spec("volumes", claim, json!({"accessModes": ["ReadWriteMany"], "nodeAffinity": null}))
}

fn foreign(claim: &str) -> Value {
    merged(spec("volumes", claim, json!({"csi": null, "local": {"path": "/data"}})), json!({"locals": {claim: null}}))
}

fn other_move(name: &str, claim: &str, stage: &str) -> Value {
    json!({"replacements": {name: replacement(name, claim, stage)}})
}

fn one<T: DeserializeOwned>(object: &Value) -> T {
    from_value(object.clone()).unwrap()
}

fn all<T: DeserializeOwned>(objects: &Value) -> Vec<T> {
    objects.as_object().into_iter().flat_map(|objects| objects.values()).map(one).collect()
}

fn judge<T>(patches: &[Value], judge: impl FnOnce(&Request, &Facts<'_>) -> T) -> T {
    let scene = patches.iter().cloned().fold(scene(), merged);
    let request = match scene["request"]["spec"].get("from") {
        Some(_) => one::<VolumeRestore>(&scene["request"]).into(),
        None => one::<VolumeMove>(&scene["request"]).into(),
    };
    let room = |node: &NodeName, wanted: &[(String, Bytes)]| {
        let no_room = |cause, is_passing| NoRoom { problem: Problem::new(reason::REFUSED, cause), is_passing };
        let free = one::<Option<Bytes>>(&scene["free"][node.as_str()]).ok_or_else(|| no_room("no report", true))?;
        if wanted.iter().map(|(_, size)| *size).sum::<Bytes>() > free {
            return Err(no_room("it is full", false));
        }
        Ok(Room { slots: wanted.iter().map(|(_, size)| (one(&scene["location"]), *size)).collect(), free })
    };
    let (snapshot, content, data): (Option<_>, Option<_>, Option<_>) =
        (one(&scene["snapshot"]), one(&scene["content"]), one(&scene["data"]));
    let namespace_labels = &[("name".into(), "a".into())].into();
    let (repository, stored): (Option<_>, Option<_>) = (one(&scene["repository"]), one(&scene["stored"]));
    let resolve = |backup: VolumeBackup| {
        backup.resolve(repository.as_ref(), namespace_labels, stored.as_ref()).map(|stored| stored.spec.clone())
    };
    let facts = Facts {
        backup: Some(one::<Option<_>>(&scene["backup"]).map_or(Err(volume_backup::Unusable::Missing), resolve)),
        claims: &all(&scene["claims"]),
        pods: &all(&scene["pods"]),
        stateful_sets: &all(&scene["sets"]),
        quotas: &all(&scene["quotas"]),
        namespace_labels,
        volumes: &all(&scene["volumes"]),
        locals: &all(&scene["locals"]),
        replacements: &all(&scene["replacements"]),
        nodes: &all(&scene["nodes"]),
        classes: &all(&scene["classes"]),
        pools: &all(&scene["pools"]),
        snapshot: Some(Stored::of_snapshot("s", snapshot.as_ref(), content.as_ref(), data.as_ref())),
        room: &room,
    };
    judge(&request, &facts)
}

fn describe(Member { claim, target, .. }: &Member) -> String {
    let from = target.transfer.as_ref().map_or("in place", |transfer| transfer.node.as_str());
    format!("{} {} {from}>{}/{}", claim.name, target.size, target.node, target.pool)
}

/// An admission is expected in full, as `CLAIM SIZE FROM>NODE/POOL` for each claim. An obstacle is expected as
/// `wait: WORDS` or `refuse: WORDS`.
#[track_caller]
fn check(base: &[Value], cases: &[(&[Value], &str)]) {
    for (patches, expected) in cases {
        let found = match judge(&[base, patches].concat(), admit) {
            Ok(members) => Vec::from_iter(members.iter().map(describe)).join(", "),
            Err(Obstacle::Wait(problem)) => format!("wait: {problem}"),
            Err(Obstacle::Refuse(problem)) => format!("refuse: {problem}"),
        };
        let is_right = match expected.split_once(": ") {
            Some((kind, words)) => found.starts_with(kind) && found.contains(words),
            None => found == *expected,
        };
        assert!(is_right, "expected {expected:?}, found {found:?} with {}", json!(patches));
    }
}

#[test]
fn a_claim_goes_to_the_named_node_or_to_the_open_one_with_most_room() {
    let tainted = || spec("nodes", "n2", json!({"taints": [{"key": "k", "effect": "NoSchedule"}]}));
    let tolerant = spec("pods", "x", json!({"tolerations": [{"operator": "Exists"}]}));
    let cases: &[(&[Value], _)] = &[
        (&[], "c 100Mi n1>n2/p"),
        (&[json!({"free": {"n1": "9000Mi"}})], "c 100Mi n1>n2/p"),
        (&[to("n3")], "c 100Mi n1>n3/p"),
        (&[to("n1")], ""),
        (&[json!({"request": {"status": {"sourceNodeName": "n3"}}})], ""),
        (&[cordoned("n2")], "c 100Mi n1>n3/p"),
        (&[tainted()], "c 100Mi n1>n3/p"),
        (&[tainted(), runs("x", &["c"])], "c 100Mi n1>n3/p"),
        (&[tainted(), runs("x", &["c"]), tolerant], "c 100Mi n1>n2/p"),
        (&[spec("locals", "c", json!({"size": "200Mi"}))], "c 200Mi n1>n2/p"),
        (&[to("n9")], "refuse: there is no node n9"),
        (&[to("n2"), json!({"nodes": {"n2": {"metadata": {"labels": null}}}})], "refuse: has not registered"),
        (&[cordoned("n2"), cordoned("n3")], "refuse: there is no other node"),
        (&[json!({"free": {"n2": "99Mi", "n3": "99Mi"}})], "refuse: it is full"),
        (&[json!({"free": {"n2": "99Mi", "n3": null}})], "wait: on node n3: no report"),
    ];
    check(&[], cases);
}

#[test]
fn a_claim_that_changes_its_pool_stays_on_its_node_if_it_can() {
    let fast = |changes| json!({"classes": {"fast": changes}});
    let base = [asks(json!({"storageClassName": "fast"}))];
    let cases: &[(&[Value], _)] = &[
        (&[], "c 100Mi n1>n1/q"),
        (&[cordoned("n1"), runs("x", &["c", "d"])], "c 100Mi n1>n1/q"),
        (&[json!({"free": {"n1": "99Mi"}})], "c 100Mi n1>n2/q"),
        (&[to("n2"), runs("x", &["c", "d"])], "c 100Mi n1>n2/q, d 100Mi n1>n2/p"),
        (&[cordoned("n1"), runs("x", &["c"]), asks(json!({"nodeName": "n1", "pods": "Evict"}))], "refuse: is cordoned"),
        (&[fast(json!({"parameters": {"pool": "p"}}))], "c 100Mi n1>n1/p"),
        (&[asks(json!({"storageClassName": "class"}))], ""),
        (&[fast(Value::Null)], "refuse: storage class fast does not exist"),
        (&[fast(json!({"provisioner": "other"}))], "refuse: does not make local volumes"),
        (&[fast(json!({"parameters": {"filesystem": "remote"}}))], "refuse: does not make local volumes"),
        (&[fast(json!({"parameters": {"colour": "red"}}))], "refuse: is not valid"),
        (&[json!({"pools": {"q": null}})], "refuse: StoragePool q does not exist"),
    ];
    check(&base, cases);

    for (filesystem, options) in [("ext4", json!(["noatime"])), ("xfs", Value::Null)] {
        let parameters = json!({"csi.storage.k8s.io/fstype": filesystem});
        let class = fast(json!({"reclaimPolicy": "Retain", "mountOptions": ["noatime"], "parameters": parameters}));
        let member = judge(&[base[0].clone(), class], admit).unwrap().remove(0);
        assert_eq!((json!(member.mount_options), member.target.filesystem), (options, Filesystem::Ext4));
        assert!(member.retain && member.claim.storage_class_name == "fast");
    }
}

#[test]
fn a_pods_other_local_claims_follow_or_the_move_says_why_not() {
    let both = "c 100Mi n1>n2/p, d 100Mi n1>n2/p";
    let picky = || spec("pods", "y", json!({"nodeSelector": {"disk": "ssd"}}));
    let cases: &[(&[Value], _)] = &[
        (&[], both),
        (&[runs("y", &["e"]), picky()], both),
        (&[runs("y", &["d", "e"])], &format!("{both}, e 100Mi n1>n2/p")),
        (&[json!({"pods": {"x": {"status": {"phase": "Succeeded"}}}})], "c 100Mi n1>n2/p"),
        (&[shared("d")], "c 100Mi n1>n2/p"),
        (&[shared("c"), cordoned("n2")], "c 100Mi n1>n2/p"),
        (&[foreign("d"), spec("volumes", "d", json!({"nodeAffinity": null}))], "c 100Mi n1>n2/p"),
        (&[foreign("d")], "refuse: claim d, which is another driver's and cannot follow"),
        (&[runs("y", &["d"]), picky()], "refuse: pod y could not start there"),
        (&[json!({"free": {"n2": "199Mi"}})], "refuse: it is full"),
        (&[other_move("other", "d", "Copying")], "wait: claim d waits for VolumeMove other"),
    ];
    check(&[to("n2"), runs("x", &["c", "d"])], cases);
}

#[test]
fn the_claims_of_a_stateful_set_that_is_scaled_down_stay_together() {
    let named = |claim: &str, name: &str| json!({"claims": {claim: {"metadata": {"name": name}}}});
    let templates = ["data", "log"].map(|name| json!({"metadata": {"name": name}}));
    let set = json!({"sets": {"db": {"metadata": {"namespace": "a", "name": "db"},
        "spec": {"selector": {}, "template": {"spec": {"containers": []}}, "volumeClaimTemplates": templates}}}});
    let picky = || spec("sets", "db", json!({"template": {"spec": {"nodeSelector": {"disk": "ssd"}}}}));
    let alone = "log-db-0 100Mi n1>n2/p";
    let cases: &[(&[Value], _)] = &[
        (&[], "log-db-0 100Mi n1>n2/p, data-db-0 100Mi n1>n2/p"),
        (&[named("d", "data-db-x-0")], alone),
        (&[json!({"sets": {"db": {"metadata": {"deletionTimestamp": DELETED}}}})], alone),
        (&[picky()], "refuse: pod db-0 could not start there"),
        (
            &[picky(), asks(json!({"nodeName": "n1", "storageClassName": "fast", "pods": "Evict"}))],
            "log-db-0 100Mi n1>n1/q",
        ),
    ];
    let request = asks(json!({"claimName": "log-db-0", "nodeName": "n2"}));
    check(&[set, request, named("c", "log-db-0"), named("d", "data-db-0"), named("e", "data-db-1")], cases);
}

#[test]
fn a_move_gets_a_tenant_nothing_that_a_new_claim_would_not() {
    let allows = |pool, name| spec("pools", pool, json!({"allowedNamespaces": {"matchLabels": {"name": name}}}));
    let topology = json!([{"matchLabelExpressions": [{"key": NODE_LABEL, "values": ["n3"]}]}]);
    let on_n3 = |class: &str| json!({"classes": {class: {"allowedTopologies": topology}}});
    let quota = |resource, limit| {
        spec("quotas", "q", json!({"hard": {format!("fast.storageclass.storage.k8s.io/{resource}"): limit}}))
    };
    let fast = |kind, name| spec(kind, name, json!({"storageClassName": "fast"}));
    let one_claim = || quota("persistentvolumeclaims", "1");
    let cases: &[(&[Value], _)] = &[
        (&[allows("q", "a"), allows("p", "b")], "c 100Mi n1>n1/q"),
        (&[allows("q", "b")], "refuse: namespace a may not use StoragePool q"),
        (&[allows("p", "b"), to("n2"), runs("x", &["c", "d"])], "refuse: may not use StoragePool p"),
        (&[on_n3("fast")], "c 100Mi n1>n3/q"),
        (&[on_n3("fast"), to("n2")], "refuse: class fast does not allow that node"),
        (&[on_n3("class"), asks(json!({"storageClassName": null}))], "c 100Mi n1>n3/p"),
        (&[quota("requests.storage", "100Mi"), one_claim()], "c 100Mi n1>n1/q"),
        (&[quota("requests.storage", "99Mi")], "refuse: requests.storage to 99Mi"),
        (&[quota("requests.storage", "0"), fast("claims", "c")], "c 100Mi n1>n1/q"),
        (&[one_claim(), fast("claims", "d")], "refuse: persistentvolumeclaims to 1"),
        (&[one_claim(), fast("volumes", "d")], "refuse: persistentvolumeclaims to 1"),
        (&[one_claim(), other_move("other", "d", "Copying")], "refuse: persistentvolumeclaims to 1"),
        (&[one_claim(), other_move("other", "d", "RolledBack")], "c 100Mi n1>n1/q"),
    ];
    check(&[asks(json!({"storageClassName": "fast"}))], cases);
}

#[test]
fn an_import_is_read_where_its_data_is_and_gets_the_size_that_fits() {
    let volume = |changes| spec("volumes", "c", changes);
    let host_path = || volume(json!({"local": null, "hostPath": {"path": "/data"}, "nodeAffinity": null}));
    let nfs = || volume(json!({"local": null, "nfs": {"server": "s", "path": "/"}, "nodeAffinity": null}));
    let selected = json!({"claims": {"c": {"metadata": {"annotations": {SELECTED_NODE: "n3"}}}}});
    let xfs = json!({"classes": {"fast": {"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}}});
    let quota = spec("quotas", "q", json!({"hard": {"fast.storageclass.storage.k8s.io/requests.storage": "100Mi"}}));
    let remote = json!({"driver": DRIVER, "volumeHandle": "r", "volumeAttributes": {"filesystem": "remote"}});
    let cases: &[(&[Value], _)] = &[
        (&[], "c 100Mi n1>n1/q"),
        (&[to("n2")], "c 100Mi n1>n2/q"),
        (&[host_path(), runs("x", &["c"])], "c 100Mi n1>n1/q"),
        (&[host_path(), selected], "c 100Mi n3>n3/q"),
        (
            &[host_path(), runs("x", &["c"]), runs("y", &["c"]), spec("pods", "y", json!({"nodeName": "n2"}))],
            "refuse: on several nodes",
        ),
        (&[volume(json!({"capacity": {"storage": "400Mi"}})), quota], "c 100Mi n1>n1/q"),
        (&[host_path()], "refuse: nothing says which node"),
        (&[nfs()], "c 100Mi n2>n2/q"),
        (&[nfs(), runs("x", &["c"]), to("n2")], "c 100Mi n1>n2/q"),
        (&[nfs(), volume(json!({"nodeAffinity": only("n9")}))], "refuse: no node can mount"),
        (&[volume(json!({"capacity": {"storage": "400Mi"}}))], "c 400Mi n1>n1/q"),
        (&[volume(json!({"capacity": {"storage": "1Ti"}}))], "c 100Mi n1>n1/q"),
        (&[xfs], "c 300Mi n1>n1/q"),
        (&[to("n1"), json!({"free": {"n1": "99Mi"}})], "refuse: it is full"),
        (&[asks(json!({"storageClassName": null}))], "refuse: give the storageClassName"),
        (&[volume(json!({"volumeMode": "Block"}))], "refuse: raw block volume cannot be imported"),
        (&[volume(json!({"local": null, "csi": remote}))], "refuse: is on a RemoteFilesystem"),
    ];
    let base = [foreign("c"), asks(json!({"storageClassName": "fast"}))];
    check(&base, cases);
    let offers_more = volume(json!({"accessModes": ["ReadWriteOnce", "ReadWriteMany"]}));
    assert_eq!(judge(&[&base[..], &[offers_more]].concat(), admit).unwrap()[0].claim.access_modes, ["ReadWriteOnce"]);
}

#[test]
fn a_claim_is_restored_on_its_node_from_a_snapshot_that_it_can_hold() {
    let base = [asks(json!({"from": {"snapshotName": "s"}})), spec("locals", "c", json!({"size": "400Mi"}))];
    let thin = json!({"directory": null, "thinPool": "g/t"});
    let handle = format!("{}:n1:thinPool:g/t", snapshot_id());
    let in_thin_pool = json!({"location": thin, "data": {"spec": {"location": thin}},
        "content": {"status": {"snapshotHandle": handle}}});
    let cases: &[(&[Value], _)] = &[
        (&[runs("x", &["c", "d"])], "c 400Mi n1>n1/p"),
        (&[spec("locals", "c", json!({"node": "n2"}))], "c 400Mi n1>n2/p"),
        (&[in_thin_pool], "c 400Mi in place>n1/p"),
        (&[spec("locals", "c", json!({"size": "299Mi"}))], "refuse: grow the claim first"),
        (&[spec("volumes", "c", json!({"volumeMode": "Block"}))], "refuse: another volumeMode"),
        (&[json!({"data": {"status": {"filesystem": "none"}}})], "refuse: another volumeMode"),
        (&[foreign("c")], "refuse: import it first"),
        (&[json!({"snapshot": null})], "refuse: VolumeSnapshot s does not exist"),
        (&[json!({"snapshot": {"metadata": {"deletionTimestamp": DELETED}}})], "refuse: is being deleted"),
        (&[json!({"content": {"spec": {"driver": "other"}}})], "refuse: is another driver's"),
        (&[json!({"content": null}), json!({"content": content()})], "wait: is not ready yet"),
        (&[json!({"content": {"spec": {"volumeSnapshotRef": {"namespace": "b"}}}})], "wait: is not ready yet"),
    ];
    check(&base, cases);
    let Member { target, mount_options, .. } = judge(&base, admit).unwrap().remove(0);
    assert_eq!((target.filesystem, mount_options), (Filesystem::Xfs, Some(Vec::new())));
    assert_eq!(target.source.unwrap().id, snapshot_id().as_str());
}

#[test]
fn a_claim_is_restored_from_a_backup_that_it_can_hold_and_elsewhere_only_if_its_node_has_gone() {
    let objects = json!({"backup": by_id("1"), "repository": repository(json!({})), "stored": stored("1", json!({}))});
    let base = [asks(json!({"from": {"backupName": "b"}})), objects];
    let dead = json!({"type": "Ready", "status": "False", "reason": "PoolUnavailable", "message": "",
        "observedGeneration": 1, "lastTransitionTime": DELETED});
    let backup = |changes| json!({"stored": {"spec": changes}});
    let block = || spec("volumes", "c", json!({"volumeMode": "Block"}));
    let gone = || json!({"nodes": {"n1": null}});
    let d_on_n3 =
        merged(spec("volumes", "d", json!({"nodeAffinity": only("n3")})), spec("locals", "d", json!({"node": "n3"})));
    let cases: &[(&[Value], _)] = &[
        (&[runs("x", &["c", "d"])], "c 100Mi in place>n1/p"),
        (&[backup(json!({"subject": {"claimName": "d", "cluster": "other", "node": "n2"}}))], "c 100Mi in place>n1/p"),
        (&[backup(json!({"contents": {"size": "400Mi"}}))], "c 100Mi in place>n1/p"),
        (&[backup(raw()), block()], "c 100Mi in place>n1/p"),
        (&[gone()], "c 100Mi in place>n2/p"),
        (&[gone(), runs("x", &["c", "d"])], "c 100Mi in place>n2/p"),
        (&[gone(), runs("x", &["c", "d"]), d_on_n3], "c 100Mi in place>n3/p"),
        (&[json!({"free": {"n1": "99Mi"}})], "refuse: it is full"),
        (
            &[json!({"locals": {"c": {"metadata": {"generation": 1}, "status": {"conditions": [dead]}}}})],
            "refuse: if its disk is dead",
        ),
        (&[backup(json!({"contents": {"size": "400Mi", "used": "101Mi"}}))], "refuse: grow the claim first"),
        (&[backup(raw()), block(), spec("locals", "c", json!({"size": "99Mi"}))], "refuse: grow the claim first"),
        (&[backup(raw())], "refuse: another volumeMode"),
        (&[block()], "refuse: another volumeMode"),
        (&[foreign("c")], "refuse: import it first"),
        (&[json!({"backup": null})], "refuse: VolumeBackup b does not exist"),
        (&[backup(json!({"erase": true}))], "refuse: has been erased"),
        (&[backup(json!({"subject": {"namespace": "b"}}))], "refuse: is not among this namespace's backups"),
        (&[json!({"repository": only_for("b")})], "refuse: does not allow this namespace"),
        (&[json!({"stored": null, "repository": {"status": null}})], "wait: is not ready yet"),
    ];
    check(&base, cases);

    let of_xfs = [&base[..], &[backup(json!({"contents": {"filesystem": "xfs"}}))]].concat();
    let Member { target, mount_options, .. } = judge(&of_xfs, admit).unwrap().remove(0);
    assert_eq!((target.filesystem, mount_options, target.source), (Filesystem::Ext4, None, None));
    assert_eq!(target.backup.unwrap().id, "1");
}

#[test]
fn a_claim_is_restored_only_from_its_own_original() {
    let old = |changes| spec("locals", "old", changes);
    let replaced = old(json!({"node": "n2", "succession": {"successor": "pvc-c", "step": "Replace"}}));
    let cases: &[(&[Value], _)] = &[
        (&[], "c 100Mi n2>n1/p"),
        (&[old(json!({"claim": {"uid": "another"}}))], "refuse: has no original pvc-old"),
        (&[old(json!({"succession": {"step": "CallOff"}}))], "refuse: has no original pvc-old"),
        (&[json!({"nodes": {"n1": null}}), old(json!({"pool": "q"}))], "c 100Mi n2>n2/q"),
        (&[old(json!({"state": "Erase"}))], "refuse: has no original pvc-old"),
        (&[asks(json!({"from": {"originalId": "original-of-x"}}))], "refuse: is another driver's volume"),
        (&[asks(json!({"from": {"originalId": "pvc-c"}}))], "refuse: has no original pvc-c"),
    ];
    let kept = json!({"locals": {"old": local("pvc-old", "c")}});
    check(&[asks(json!({"from": {"originalId": "pvc-old"}})), kept, replaced], cases);
}

#[test]
fn only_a_bound_claim_that_stays_and_has_no_other_move_is_admitted() {
    let metadata = |kind: &str, metadata| json!({kind: {"c": {"metadata": metadata}}});
    let owner = json!([{"apiVersion": "v1", "kind": "Pod", "name": "x", "uid": "x"}]);
    let earlier =
        Vec::from_iter((0..lookup::MOST_ORIGINALS).map(|number| other_move(&format!("m{number}"), "c", "Done")));
    let cases: &[(&[Value], _)] = &[
        (&[json!({"claims": {"c": null}})], "refuse: claim c does not exist"),
        (&[spec("claims", "c", json!({"volumeName": null}))], "refuse: is not bound"),
        (&[spec("volumes", "d", json!({"csi": {"volumeHandle": "pvc-c"}}))], "refuse: with PersistentVolume pvc-d"),
        (&[spec("volumes", "c", json!({"claimRef": {"uid": "another"}}))], "refuse: is not bound"),
        (&[metadata("claims", json!({"deletionTimestamp": DELETED}))], "refuse: claim c is being deleted"),
        (&[metadata("volumes", json!({"deletionTimestamp": DELETED}))], "refuse: PersistentVolume that is being"),
        (&[metadata("claims", json!({"ownerReferences": owner}))], "refuse: is an ephemeral volume"),
        (&[json!({"locals": {"c": null}})], "wait: has no LocalVolume yet"),
        (&[other_move("other", "c", "RollingBack")], "wait: waits for VolumeMove other"),
        (&[other_move("other", "c", "Switching"), json!({"volumes": {"c": null}})], "wait: waits for VolumeMove"),
        (&earlier[1..], "c 100Mi n1>n2/p"),
        (&earlier, "refuse: has 8 originals already"),
    ];
    check(&[], cases);
}

#[test]
fn pods_are_not_stopped_if_they_could_no_longer_start_on_the_new_node() {
    let base = [to("n2"), runs("x", &["c", "d"])];
    let members = judge(&base, admit).unwrap();
    let terminating = json!({"pods": {"x": {"metadata": {"deletionTimestamp": DELETED}}}});
    let cases: &[(&[Value], _)] = &[
        (&[], None),
        (&[cordoned("n2")], Some("on node n2: pod x could not start there: the node is cordoned")),
        (&[cordoned("n2"), terminating], None),
        (&[runs("y", &["d", "e"])], Some("on node n2: pod y also has claim e, which is not part of this move")),
        (&[runs("y", &["d", "e"]), shared("e")], None),
    ];
    for (patches, expected) in cases {
        let found = judge(&[&base, *patches].concat(), |_, facts| check_again(facts, &members));
        assert_eq!(found.err().map(|problem| problem.cause).as_deref(), *expected, "{}", json!(patches));
    }
}

#[test]
fn a_pod_goes_only_where_its_affinity_to_other_pods_allows() {
    let term = json!([{"labelSelector": {"matchLabels": {"app": "y"}}, "topologyKey": NODE_LABEL}]);
    let rule = |kind: &str| {
        spec("pods", "x", json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": term}}}))
    };
    let on_n2 = || spec("pods", "y", json!({"nodeName": "n2"}));
    let cases: &[(&[Value], _)] = &[
        (&[rule("podAffinity")], "refuse: is too far from pod y"),
        (&[rule("podAffinity"), on_n2()], "c 100Mi n1>n2/p"),
        (&[rule("podAffinity"), runs("y", &["c"])], "c 100Mi n1>n2/p"),
        (&[rule("podAntiAffinity")], "c 100Mi n1>n2/p"),
        (&[rule("podAntiAffinity"), on_n2()], "refuse: is too near pod y"),
    ];
    let labelled = json!({"pods": {"y": {"metadata": {"labels": {"app": "y"}}}}});
    check(&[to("n2"), runs("x", &["c"]), runs("y", &["d"]), labelled], cases);
}

#[test]
fn pods_that_share_a_claim_are_evicted_only_if_their_budget_allows_all_at_once() {
    let is_ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    let pods = ["a/x", "a/y"].map(|name| one::<Pod>(&merged(pod(name, Some("n1"), &["c"]), is_ready.clone())));
    for (selector, allowed, passes) in [
        (json!({}), 1, false),
        (json!({}), 2, true),
        (Value::Null, 0, true),
        (json!({"matchLabels": {"a": "b"}}), 0, true),
    ] {
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 2, "desiredHealthy": 0, "expectedPods": 2});
        let budget = one(&json!({"metadata": {"name": "b"}, "spec": {"selector": selector}, "status": status}));
        assert_eq!(check_budgets(&[budget], &pods.each_ref()).is_ok(), passes, "{selector} {allowed}");
    }
}
