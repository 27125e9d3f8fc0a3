//! Claims on remote filesystems, their helpers, and who may mount them.

use anyhow::{Context, ensure};
use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
fn a_client_that_cannot_start_says_why_without_its_secrets() {
    let scene = Scene::shared("broken");
    scene.run("-n mountwright create secret generic broken --from-literal=TOKEN=hunter2000");
    scene.prepare_backend(json!({"secretName": "absent"}));
    scene.put(scene.five_mounts("app"));
    scene.await_warning("app", &["does not start", "secret \"absent\" not found"]);
    scene.filesystem(json!({"image": "absent:lab", "podTemplate": {"spec": {"containers": [{"name": "client", "imagePullPolicy": "Never"}]}}}));
    scene.await_warning("app", &["does not start", "absent:lab"]);
    scene.filesystem(json!({"command": ["sh", "-c", "echo thinking; sleep inf"]}));
    scene.await_warning("app", &["has not mounted", "thinking"]);
    scene.filesystem(
        json!({"secretName": "broken", "command": ["sh", "-c", "echo refused $TOKEN and $(TOKEN) >&2; exit 3"]}),
    );
    scene.await_warning("app", &["exited with status 3", "refused *** and ***"]);
    let logs = scene.on_host("cat /var/log/pods/mountwright_*/*/*.log || true");
    assert!(logs.contains("refused *** and ***"));
    assert!(
        !format!("{logs}{}{}", scene.run("events"), scene.object("storagenodes,remotefilesystems").unwrap())
            .contains("hunter2000")
    );

    scene.filesystem(json!({}));
    scene.await_five_mounts("app");
    // An edit leaves a busy helper alone.
    let client = scene.client();
    eventually("the agent to report it busy", || {
        let node = scene.object("storagenode/node2")?;
        let clients = |part: &str| node[part]["remotes"].as_array().into_iter().flatten();
        let ours = clients("spec").find(|client| client["filesystem"] == scene.name).context("no client")?;
        ensure!(clients("status").any(|report| report["name"] == ours["name"] && report["inUse"] == true), "{node}");
        Ok(())
    });
    scene.filesystem(json!({"secretName": "broken"}));
    eventually("the helper to count as outdated", || {
        let status = scene.object("remotefilesystem/broken")?["status"].take();
        ensure!(status["outdatedClients"] == 1 && status["conditions"][0]["status"] == "True", "{status}");
        Ok(())
    });
    assert_eq!(scene.client(), client);
    scene.clear_remote();
}

#[test]
fn only_a_claims_own_directory_is_erased_and_the_rules_hold_at_mount_time() {
    let scene = Scene::shared("claims");
    let backend = scene.backend();
    scene.prepare_backend(json!({}));
    scene.remote_claim("own", Some("PerClaim"));
    scene.remote_claim("named", Some("PerClaimName"));
    scene.start(&scene.pod_on_host("app", &["own", "named"]));
    assert_eq!(scene.sh("app", "ls -A /own; mkdir -p /own/a/b; ln -s ../../sub /own/a/link; echo kept > /named/f"), "");
    let own = scene.volume_of("own");
    assert_eq!(scene.on_host(&format!("ls {backend}/{own}; cat {backend}/claims/named/f")), "a\nkept");

    let edit = |spec| scene.run(&format!("patch remotefilesystem claims --type=merge -p {}", json!({"spec": spec})));
    edit(json!({"readOnly": true, "allowedNamespaces": {"matchLabels": {"team": "vision"}}}));
    until("the agent to hear of it", || {
        Ok(scene.try_run("get storagenode node2 -o yaml")?.contains("may not use RemoteFilesystem claims"))
    });
    scene.put(scene.pod_on_host("late", &["data"]));
    scene.await_warning("late", &["may not use RemoteFilesystem claims"]);
    scene.run("label namespace claims team=vision");
    scene.await_pod("late");
    assert!(scene.sh("late", "cat /data/f; touch /data/x 2>&1 || true").contains("Read-only file system"));
    edit(json!({"readOnly": false}));
    eventually("writes to work again", || scene.exec(scene.name, "late", "touch /data/w && rm /data/w").map(drop));

    scene.run("delete pod late");
    scene.run("delete pvc data");
    // The pod keeps its client on the node that has the backend.
    scene.start(&scene.pod_on_host("stays", &["named"]));
    scene.run("delete pod/app pvc/own");
    scene.run(&format!("wait --for=delete --timeout=3m pv/{own}"));
    scene.clear_remote();
    assert_eq!(
        scene.on_host(&format!("cd {backend}; find . -type f -o -name 'pvc-*' | sort | xargs")),
        "./claims/named/f ./f ./one ./sub/f"
    );
}

#[test]
fn static_volumes_get_a_client_each_and_stay_inside_the_filesystem() {
    let scene = Scene::shared("static");
    scene.prepare_backend(json!({"isolation": "PerVolume"}));
    scene.on_host(&format!("ln -s /etc {}/link", scene.backend()));
    let paths = [("part", "/sub/"), ("up", "sub/../.."), ("link", "link")];
    for (claim, path) in paths {
        let attributes = json!({"filesystem": "static", "path": path});
        scene.static_claim(claim, json!({"driver": "csi.mountwright.dev", "volumeHandle": format!("Any text/{claim}"), "volumeAttributes": attributes}));
    }
    scene.put_all(["up", "link"].map(|claim| scene.pod_on_host(claim, &[claim])));
    scene.await_warning("up", &["contains .."]);
    scene.await_warning("link", &["symbolic link"]);
    scene.start(&scene.pod_on_host("app", &["data", "part"]));
    let read = "echo $(cat /data/f /part/f; stat -c %d /data /part | uniq | wc -l)";
    assert_eq!(scene.sh("app", read), "data inner 2");
    scene.signal_client("KILL");
    scene.await_repairs("app", 1);
    assert_eq!(scene.sh("app", read), "data inner 2");

    scene.run("delete pv static-part static-up static-link --wait=false");
    scene.clear_remote();
    assert_eq!(scene.on_host(&format!("cat {}/sub/f", scene.backend())), "inner");
}

#[test]
fn a_kernel_mount_that_is_refused_says_why_and_one_that_has_vanished_comes_back() {
    let scene = Scene::shared("kernel");
    let filesystem = |option| {
        let spec = json!({"allowedNamespaces": {}, "kernel": {"type": "tmpfs", "source": scene.backend(), "options": [option]}});
        scene.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "RemoteFilesystem", "metadata": {"name": "kernel"}, "spec": spec}));
    };
    filesystem("colour=blue");
    scene.remote_claim("data", None);
    scene.put(scene.pod_on_host("app", &["data"]));
    scene.await_warning("app", &["Unknown parameter 'colour'"]);
    filesystem("size=1m");
    scene.await_pod("app");
    scene.sh("app", "echo kept > /data/f");

    let uid = scene.run("get pod app -o jsonpath={.metadata.uid}");
    let target = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{}/mount", scene.volume_of("data"));
    scene.on_host(&format!("umount --lazy {target}"));
    eventually("kubelet's mount to be back", || scene.host().run(&["grep", "kept", &format!("{target}/f")]).map(drop));
    scene.clear_remote();
}

#[test]
fn a_directory_is_erased_although_its_persistent_volume_was_deleted_first() {
    let scene = Scene::shared("reversed");
    scene.fill_backend();
    scene.filesystem(json!({}));
    scene.remote_claim("data", Some("PerClaim"));
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.sh("app", "touch /data/f");
    let volume = scene.volume_of("data");
    scene.run(&format!("delete pv {volume} --wait=false"));
    scene.clear_remote();
    assert_eq!(scene.on_host(&format!("find {} -name {volume}", scene.backend())), "");
}
