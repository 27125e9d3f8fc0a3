//! Repairing remote mounts inside running pods.

use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged};

/// Kills the client that many times, each time as soon as the pod's process sees the new mount.
fn kill_repeatedly(scene: &Scene, marker: &str, times: usize) {
    let backend = scene.backend();
    scene.on_host(&format!(
        "table=/proc/$(pgrep -o -f '^sh -c .*{marker}')/mountinfo
         devices() {{ awk '$0 ~ \" {backend} \" {{ print $3 }}' $table | sort -u; }}
         for n in $(seq {times}); do
             old=$(devices); kill -KILL $(pgrep -n -f '^bindfs .*{backend} ')
             until new=$(devices); [ \"$new\" != \"$old\" ] && [ $(echo $new | wc -w) = 1 ]; do sleep 0.01; done
             # An open that was woken by this repair must get through before the next kill.
             lines=$(wc -c < {backend}/rounds); until [ $(wc -c < {backend}/rounds) -gt $((lines + 1)) ]; do sleep 0.01; done
         done"
    ));
}

#[test]
#[ignore = "wide"]
fn a_pod_survives_a_hundred_kills_without_one_failed_open() {
    let scene = Scene::shared("hundred");
    scene.prepare_backend(json!({}));
    scene.on_host(&format!("cd {}; touch rounds; chmod 666 rounds", scene.backend()));
    let mut pod = scene.five_mounts("app");
    let script = "trap exit TERM; touch /tmp/failed; while :; do # opener
        for f in /data/f /ro/f /sub/f /file /data/conf/f; do true < $f; done 2>> /tmp/failed
        { echo >&3 2>/dev/null; } 2>> /tmp/failed 3>> /data/rounds; usleep 1000; done";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.start(&pod);
    scene.await_five_mounts("app");
    let counts = scene.mount_counts("app");

    // In several commands, because each has a deadline.
    (0..10).for_each(|_| kill_repeatedly(&scene, "opener", 10));
    scene.await_five_mounts("app");
    assert_eq!(scene.sh("app", "cat /tmp/failed"), "");
    assert_eq!(scene.run("get pod app -o jsonpath={.status.containerStatuses[0].restartCount}"), "0");
    scene.await_mount_counts("app", &counts);
    assert!(scene.await_repairs("app", 1).iter().all(|message| message.contains("RemoteFilesystem hundred in ")));
    scene.assert_events_are_paced();
    scene.assert_nothing_under_the_mounts("opener");
    // Kubelet cannot remove a bare directory that holds a file, so this also shows that none does.
    scene.clear_remote();
}

#[test]
fn mounts_heal_whatever_else_is_lost_meanwhile() {
    let scene = Scene::alone("losses");
    scene.prepare_backend(json!({}));
    let mut pod = scene.five_mounts("app");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap exit TERM; sleep inf & wait # first life"]);
    scene.start(&pod);
    scene.await_five_mounts("app");
    let counts = scene.mount_counts("app");
    let healed = |repairs| {
        scene.await_repairs("app", repairs);
        scene.await_five_mounts("app");
        scene.await_mount_counts("app", &counts);
    };

    scene.run("-n mountwright delete pods -l app.kubernetes.io/component=helper");
    scene.await_swaps("app", 1);
    healed(0);

    scene.signal("agent", "STOP");
    scene.signal_client("KILL");
    scene.signal("agent", "KILL");
    healed(1);

    // The next container gets its mounts from kubelet's, which were repaired too.
    scene.on_host("kill $(pgrep -o -f '^sh -c trap.*first life')");
    scene.run("wait --for=jsonpath={.status.containerStatuses[0].restartCount}=1 --timeout=3m pod/app");
    scene.await_five_mounts("app");

    scene.host().stop().unwrap();
    scene.host().start().unwrap();
    scene.await_five_mounts("app");
    scene.signal_client("KILL");
    healed(2);
    scene.clear_remote();
    scene.restart_mountwright();
}

#[test]
fn the_annotation_chooses_between_remounting_restarting_and_nothing() {
    let scene = Scene::shared("modes");
    scene.prepare_backend(json!({}));
    for mode in ["Remount", "Restart", "Off"] {
        let mut pod = merged(
            scene.five_mounts(&mode.to_lowercase()),
            json!({"metadata": {"annotations": {"mountwright.dev/repair": mode}}}),
        );
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "trap exit TERM; sleep inf < /data/f & wait"]);
        scene.put(pod);
    }
    ["remount", "restart", "off"].into_iter().for_each(|pod| scene.await_five_mounts(pod));
    scene.signal_client("KILL");
    assert!(scene.await_repairs("remount", 1)[0].contains("must open them again: sleep in container main"));
    assert!(scene.await_repairs("restart", 1)[0].contains("Restarting the containers"));
    scene.run("wait --for=jsonpath={.status.containerStatuses[0].restartCount}=1 --timeout=3m pod/restart");
    ["remount", "restart"].into_iter().for_each(|pod| scene.await_five_mounts(pod));
    assert!(scene.exec(scene.name, "off", "stat -f /data").is_err());
    scene.clear_remote();
}

#[test]
fn a_sub_path_that_has_become_a_link_is_refused_and_the_rest_heals() {
    let scene = Scene::shared("link");
    scene.prepare_backend(json!({}));
    let mut pod = scene.five_mounts("app");
    let inside = json!({"name": "data", "mountPath": "/data/inside", "subPath": "sub"});
    pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(inside);
    scene.start(&pod);
    scene.on_host(&format!("cd {}; mv sub real; ln -s /etc sub", scene.backend()));
    scene.signal_client("KILL");
    scene.await_warning("app", &["/sub", "symbolic link"]);
    assert_eq!(
        scene.sh("app", "echo $(cat /data/f /file /data/conf/f; stat -f /sub /data/inside 2>/dev/null)"),
        "data file config"
    );
    // A repair that found no directory there would make one.
    scene.signal_client("STOP");
    scene.on_host(&format!("cd {}; rm sub; mv real sub", scene.backend()));
    scene.signal_client("CONT");
    scene.await_five_mounts("app");
    eventually("the nested subPath", || scene.exec(scene.name, "app", "grep inner /data/inside/f").map(drop));
    scene.clear_remote();
}

/// Starts a pod with one volume at /data and another at /data/part. Each has a client of its own.
fn start_nested_volumes(scene: &Scene, extra_fuse: Value) {
    scene.prepare_backend(merged(json!({"isolation": "PerVolume"}), extra_fuse));
    let attributes = json!({"filesystem": scene.name, "path": "sub"});
    scene.static_claim(
        "part",
        json!({"driver": "csi.mountwright.dev", "volumeHandle": scene.name, "volumeAttributes": attributes}),
    );
    let mut pod = scene.pod_on_host("app", &["data", "part"]);
    pod["spec"]["containers"][0]["volumeMounts"][1]["mountPath"] = json!("/data/part");
    scene.start(&pod);
}

/// `which` is pgrep's flag for the clients to kill.
fn kill_and_await_nested_volumes(scene: &Scene, which: &str) {
    let before = scene.sh("app", "stat -c %d /data /data/part");
    scene.on_host(&format!("kill -KILL $(pgrep {which} -f '^bindfs -f {} ')", scene.backend()));
    eventually("both volumes", || {
        let read = scene.exec(scene.name, "app", "stat -f /data /data/part >/dev/null && cat /data/f /data/part/f")?;
        let now = scene.exec(scene.name, "app", "stat -c %d /data /data/part")?;
        anyhow::ensure!(read == "data\ninner\n" && now.trim() != before, "{read}");
        Ok(())
    });
}

#[test]
fn a_volume_inside_another_heals_when_either_dies_or_both() {
    let scene = Scene::shared("nested");
    start_nested_volumes(&scene, json!({}));
    for which in ["-o", "-n", "-o", ""] {
        kill_and_await_nested_volumes(&scene, which);
    }
    scene.run("delete pv nested-part --wait=false");
    scene.clear_remote();
}

/// If a lookup of the inner mount point fails, the kernel unmounts the inner volume. With these options, each use of
/// the path leads to such a lookup, and no earlier call fails in its place.
#[test]
#[ignore = "wide"]
fn a_busy_volume_inside_another_stays_mounted_however_often_both_clients_die() {
    let scene = Scene::shared("entwined");
    let command = ["bindfs", "-f", &scene.backend(), "$(MOUNT_POINT)", "-o", "attr_timeout=600,entry_timeout=0"];
    start_nested_volumes(&scene, json!({"command": command}));
    scene.sh("app", "for _ in 1 2; do while :; do stat -f /data /data/part; done > /dev/null 2>&1 & done");
    for _ in 0..100 {
        kill_and_await_nested_volumes(&scene, "");
    }
    scene.run("delete pv entwined-part --wait=false");
    scene.clear_remote();
}

#[test]
fn a_deleted_helper_waits_for_its_writers_and_then_serves_only_its_readers() {
    let scene = Scene::shared("relieved");
    scene.prepare_backend(json!({}));
    let mut pod = scene.five_mounts("app");
    let script = "trap exit TERM; await() { until [ -e /tmp/$1 ]; do usleep 50000; done; }
        exec 4< /data/f 3> /data/open; await write; echo late >&3; exec 3>&-
        await read; cat <&4 > /tmp/got; exec 4<&-; sleep inf & wait";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.start(&pod);
    eventually("the open file", || scene.exec(scene.name, "app", "test -e /data/open").map(drop));
    let first = scene.helpers().remove(0);
    scene.run(&format!("-n mountwright delete pod {first} --wait=false"));
    scene.await_filesystem("pod relieved/app has a file open for writing");
    scene.sh("app", "touch /tmp/write");
    assert!(scene.await_swaps("app", 1)[0].contains("stay with the old client"));
    scene.await_five_mounts("app");
    assert_eq!(scene.on_host(&format!("cat {}/open", scene.backend())), "late");

    // Its successor has no open file, and so shows when a helper that nothing holds would go.
    let second = scene.helpers().into_iter().find(|helper| *helper != first).unwrap();
    scene.run(&format!("-n mountwright delete pod {second} --timeout=3m"));
    scene.await_five_mounts("app");
    scene.sh("app", "touch /tmp/read");
    scene.run(&format!("-n mountwright wait --for=delete --timeout=3m pod/{first}"));
    assert_eq!(scene.sh("app", "cat /tmp/got"), "data");
    assert_eq!(scene.await_repairs("app", 0), [""; 0], "a planned swap is no repair");
    scene.clear_remote();
}

#[test]
fn a_stopped_client_delays_no_other_and_a_hang_timeout_frees_its_pods() {
    let scene = Scene::shared("stopped");
    let other = scene.beside("running");
    for each in [&scene, &other] {
        each.prepare_backend(json!({}));
        each.start(&each.five_mounts("app"));
    }
    let stopped = scene.client();
    scene.signal_client("STOP");
    scene.await_warning("app", &["has not answered"]);
    other.signal_client("KILL");
    other.await_repairs("app", 1);
    other.await_five_mounts("app");
    assert_eq!(scene.client(), stopped, "a slow client was killed");

    scene.filesystem(json!({"hangTimeoutSeconds": 1}));
    scene.clear_remote();
    other.clear_remote();
}

#[test]
fn a_drain_completes_and_the_last_write_reaches_the_backend() {
    let scene = Scene::alone("drain");
    // It holds a closed file back for 5 s.
    let command = json!([
        "rclone",
        "mount",
        "--allow-other",
        "--umask=0",
        "--vfs-cache-mode=writes",
        scene.backend(),
        "$(MOUNT_POINT)"
    ]);
    scene.prepare_backend(json!({"command": command, "flushPeriodSeconds": 10}));
    let mut template = scene.pod_on_host("app", &["data"]);
    template["metadata"] = json!({"labels": {"app": "app"}});
    template["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "exec 3> /data/last; trap 'sleep 3; echo goodbye >&3; exit' TERM; sleep inf 3>&- & wait"]);
    let spec = json!({"selector": {"matchLabels": {"app": "app"}}, "template": {"metadata": template["metadata"], "spec": template["spec"]}});
    scene.put(json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"namespace": scene.name, "name": "app"}, "spec": spec}));
    scene.run("wait --for=jsonpath={.status.readyReplicas}=1 --timeout=3m replicaset/app");

    // A drain evicts in no order, and this is the worst.
    scene.run("cordon node2");
    scene.run("-n mountwright delete pods -l app.kubernetes.io/component=helper --wait=false");
    scene.run("drain node2 --ignore-daemonsets --timeout=3m");
    assert_eq!(scene.on_host(&format!("cat {}/last", scene.backend())), "goodbye");
    scene.run("delete replicaset app");
    scene.run("uncordon node2");
    scene.clear_remote();
    scene.await_mountwright();
}
