//! Node directories. Only /srv is a lab node's own, so the example's root moves there.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged, until};

fn directory(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NodeDirectory", "metadata": {"name": name}, "spec": spec})
}

impl Scene {
    fn put_user(&self, user: &str, cache: &str, data: Option<&str>) {
        let namespace = format!("user-space-{user}");
        let labels = json!({"tier": "bfl"});
        let mut annotations = json!({"appcache_hostpath": cache});
        data.into_iter().for_each(|data| annotations["dbdata_hostpath"] = json!(data));
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "busybox:lab"}]}});
        self.put_all([
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": template},
                "metadata": {"namespace": namespace, "name": "bfl", "labels": labels, "annotations": annotations}}),
        ]);
    }

    #[track_caller]
    fn await_tree(&self, node: &str, root: &str, expected: &str) {
        eventually(&format!("{root} on {node}"), || {
            let script = format!("find {root} -mindepth 1 -printf '%P %U:%G %m\\n' | LC_ALL=C sort | paste -sd,");
            let found = self.node(node).run(&["sh", "-c", &script])?;
            ensure!(found.trim() == expected, "{found}");
            Ok(())
        });
    }
}

#[test]
fn olares_directories_appear_on_every_node_and_are_kept_right() {
    let scene = Scene::shared("olares");
    let root = "/srv/olares/userdata";
    let object = "nodedirectory/userdata";
    scene.put_user("ann", &format!("{root}/Cache/ann"), Some(&format!("{root}/dbdata/ann")));
    scene.put_user("half", &format!("{root}/Cache/half"), None);
    scene.put_user("out", &format!("{root}/Cache/out"), Some("/srv/olares/elsewhere"));
    scene.put_user("up", &format!("{root}/../up"), Some(&format!("{root}/dbdata/up")));
    let example = lab::workspace::example("examples/olares-directories.yaml").unwrap();
    scene.apply(&example.replace("/olares/userdata", root)).unwrap();
    let tree = "userdata 0:0 755,userdata/Cache 0:0 755,userdata/Cache/ann 0:0 755,userdata/Cache/ann/launcher 65532:65532 755,\
        userdata/dbdata 0:0 755,userdata/dbdata/ann 0:0 755,\
        userdata/dbdata/ann/mdbdata 1001:1001 755,userdata/dbdata/ann/mdbdata-config 1001:1001 755";
    ["node1", "node2"].into_iter().for_each(|node| scene.await_tree(node, "/srv/olares", tree));
    let failures = scene.await_status(object, "\"readyNodes\":2")["failures"].to_string();
    for why in ["half/bfl: it lacks the annotation dbdata_hostpath", "not below any of allowedRoots", "contains .."] {
        assert!(failures.contains(why), "{failures}");
    }
    ["half", "out", "up"]
        .into_iter()
        .for_each(|user| drop(scene.run(&format!("-n user-space-{user} delete statefulset bfl"))));

    scene.node("node3").start().unwrap();
    scene.await_tree("node3", "/srv/olares", tree);
    assert_eq!(scene.await_status(object, "\"readyNodes\":3")["conditions"][0]["status"], "True");

    let launcher = format!("{root}/Cache/ann/launcher");
    scene.on_host(&format!("install -o 7 -g 7 -m 600 /dev/null {launcher}/own; chown 9:9 {launcher}; chmod 700 {launcher}; rmdir {root}/dbdata/ann/*"));
    let tree = tree.replace("65532 755,", "65532 755,userdata/Cache/ann/launcher/own 7:7 600,");
    scene.await_tree("node2", "/srv/olares", &tree);

    // An edit applies, and deletes nothing.
    let edit = json!({"spec": {"directories": [{"underAnnotation": "appcache_hostpath", "path": "launcher", "mode": "2770"}]}});
    scene.run(&format!("patch {object} --type=merge -p {edit}"));
    scene.await_status(object, "InPlace");
    scene.run(&format!("delete {object}"));
    scene.await_tree("node2", "/srv/olares", &tree.replace("65532 755", "65532 2770"));
}

#[test]
fn a_tenant_who_swaps_a_directory_for_a_link_gets_nothing_outside() {
    let scene = Scene::shared("swapper");
    scene.on_host("mkdir -p /srv/swap/tenant/real/a /srv/outside/a; ln -s /srv/outside /srv/swap/tenant/link; ln -s link /srv/swap/tenant/x");
    let put = |uid: u32| {
        let paths = ["x", "x/a", "x/new"]
            .map(|path| json!({"path": format!("/srv/swap/tenant/{path}"), "uid": uid, "mode": "0777"}));
        let on_node2 = json!({"matchLabels": {"kubernetes.io/hostname": "node2"}});
        scene.put(directory(
            "swapped",
            json!({"nodeSelector": on_node2, "allowedRoots": ["/srv/swap"], "directories": paths}),
        ));
    };
    put(1000);
    scene.await_status("nodedirectory/swapped", "node node2: /srv/swap/tenant/x/a: x is a symbolic link");
    let swap = "cd /srv/swap/tenant; rm x; while :; do for d in real link; do mv -T $d x || rm -rf x; mv -T x $d; done; done 2> /dev/null";
    let swapper = scene.host().command("sh").args(["-c", swap]).spawn().unwrap();
    // Each edit makes the agent look again.
    (1001..1020).for_each(put);
    drop(swapper);
    // In one step, because the agent may still be making directories there.
    scene.on_host("cd /srv/swap/tenant; mv -T x gone || true");
    put(1020);
    scene.await_status("nodedirectory/swapped", "InPlace");
    assert_eq!(scene.on_host("find /srv/outside -printf '%P %U %m,'"), "0 755,a 0 755,");
    scene.run("delete nodedirectory swapped");
}

#[test]
fn a_bad_mode_owner_or_path_is_refused_and_a_conflict_is_named() {
    let scene = Scene::shared("refused");
    let one = |extra| json!({"directories": [merged(json!({"path": "/srv/refused"}), extra)]});
    for (spec, why) in [
        (one(json!({"mode": "0888"})), "mode"),
        (one(json!({"mode": 493})), "mode"),
        (one(json!({"uid": -1})), "uid"),
        (one(json!({"path": "relative"})), "a path is absolute"),
        (one(json!({"path": "/srv/../etc"})), "must not contain .."),
        (one(json!({"path": "a", "underAnnotation": "b"})), "needs forEach"),
        (merged(one(json!({})), json!({"forEach": {"statefulSets": {}}})), "needs allowedRoots"),
    ] {
        let refusal = format!("{:#}", scene.apply(&directory("bad", spec).to_string()).unwrap_err());
        assert!(refusal.contains(why), "{refusal}");
    }
    scene.put(directory("one", one(json!({"uid": 1}))));
    scene.put(directory("two", one(json!({"uid": 2}))));
    scene.await_status("nodedirectory/two", "NodeDirectory one gives it another owner");
    until("the first to hold", || Ok(scene.host().run(&["stat", "-c", "%u", "/srv/refused"])? == "1\n"));
    scene.run("delete nodedirectory one two");
}
