//! The front among Mountwright's other parts: its own death and renewal, theirs, a change of mode, and a drain.

use anyhow::ensure;
use lab::ledger::Mode;
use serde_json::json;

use crate::common::{Scene, bucket::Client, eventually, front::Fronted, until};

/// Writes a new file of this name through a crash of the client.
#[track_caller]
fn assert_a_file_survives_a_crash(fronted: &Fronted, name: &str) {
    fronted.scene.calls(&[&format!("open new /data/{name} create"), "write new before"]);
    fronted.crash_client();
    fronted.scene.calls(&["write new -after", "close new"]);
    assert_eq!(fronted.stored(name).unwrap(), "before-after");
}

#[test]
#[ignore = "wide"]
fn when_the_front_dies_its_mounts_are_repaired() {
    let scene = Scene::shared("dead-front");
    let fronted = scene.fronted_bindfs(json!({}));
    scene.start_caller(scene.five_mounts("app"));
    scene.await_five_mounts("app");
    let counts = scene.mount_counts("app");
    scene.calls(&["open log /data/log create", "write log first"]);

    fronted.kill_front();
    let repair = scene.await_repairs("app", 1).remove(0);
    assert!(repair.contains("must open them again: open_files"), "{repair}");
    scene.await_five_mounts("app");
    scene.await_mount_counts("app", &counts);
    assert!(scene.try_call("write log -second").is_err());
    assert_eq!(fronted.stored("log").unwrap(), "first");

    assert_a_file_survives_a_crash(&fronted, "next");
    assert_eq!(scene.replacements("app"), 1);
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_deleted_front_makes_way_once_no_file_is_open() {
    let scene = Scene::shared("new-front");
    let fronted = scene.fronted_bindfs(json!({}));
    scene.start_caller(scene.five_mounts("app"));
    scene.calls(&["open log /data/log create", "write log first"]);
    let mount = scene.data_mount("app");
    let old = scene.fronts().remove(0);

    scene.run(&format!("-n mountwright delete pod {old} --wait=false"));
    scene.await_filesystem("HandoverWaiting");
    scene.call("write log -second");
    assert_eq!(scene.data_mount("app"), mount);
    scene.call("close log");

    eventually("the old front to go", || {
        let fronts = scene.fronts();
        ensure!(fronts.len() == 1 && fronts[0] != old, "{fronts:?} {}", scene.filesystem_status()?);
        Ok(())
    });
    scene.await_swaps("app", 1);
    scene.await_five_mounts("app");
    assert_eq!(fronted.stored("log").unwrap(), "first-second");
    assert_a_file_survives_a_crash(&fronted, "next");
    assert_eq!(scene.await_repairs("app", 0), [""; 0], "a planned swap is no repair");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn open_files_need_neither_the_agent_nor_the_controller() {
    let scene = Scene::alone("unattended");
    let fronted = scene.fronted_bindfs(json!({}));
    scene.start_caller(scene.five_mounts("app"));
    scene.calls(&["open log /data/log create", "write log 1"]);
    let mount = scene.data_mount("app");
    let pods = [scene.fronts(), scene.helpers()];
    let restart_both = || {
        scene.run("-n mountwright delete pods -l app.kubernetes.io/component=agent");
        scene.run("-n mountwright delete pods -l app.kubernetes.io/component=controller");
        scene.await_mountwright();
    };

    restart_both();
    scene.call("write log 2");
    fronted.crash_client();
    scene.call("write log 3");

    scene.signal("agent", "STOP");
    fronted.signal_client("KILL");
    let written = scene.try_call("write log 4");
    scene.signal("agent", "KILL");
    written.unwrap();
    restart_both();
    fronted.await_pauses(2);

    scene.calls(&["write log 5", "close log"]);
    assert_eq!(fronted.stored("log").unwrap(), "12345");
    scene.await_five_mounts("app");
    assert_eq!(scene.data_mount("app"), mount);
    assert_eq!([scene.fronts(), scene.helpers()], pods);
    assert_eq!(scene.replacements("app"), 0);
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_new_helper_switches_from_fail_to_keep_and_back() {
    let scene = Scene::shared("switched");
    let fronted = scene.fronted_bindfs(json!({"openFiles": "Fail"}));
    scene.start_caller(scene.five_mounts("app"));
    scene.await_five_mounts("app");
    let counts = scene.mount_counts("app");
    assert_eq!(scene.fronts(), [""; 0]);
    let switch = |mode: &str, swaps| {
        scene.edit_fuse(json!({"openFiles": mode}));
        scene.await_edit();
        scene.renew_helper();
        scene.await_swaps("app", swaps);
        scene.await_five_mounts("app");
    };

    switch("Keep", 1);
    assert_eq!(scene.fronts().len(), 1);
    assert_a_file_survives_a_crash(&fronted, "kept");
    assert_eq!(scene.await_repairs("app", 0), [""; 0]);

    switch("Fail", 2);
    until("the front to go", || Ok(scene.fronts().is_empty()));
    scene.await_mount_counts("app", &counts);
    scene.call("open log /data/log create");
    fronted.signal_client("KILL");
    scene.await_repairs("app", 1);
    assert!(scene.try_call("write log late").is_err());
    scene.await_five_mounts("app");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_drain_completes_and_the_writes_to_open_files_reach_the_bucket() {
    let scene = Scene::alone("kept-drain");
    let fronted = scene.fronted_bucket(Client::Rclone, json!({}));
    let ledger = scene.start_ledger("data", "node2");
    ledger.set(Mode::Hold).unwrap();
    let mut pod = scene.pod_on_host("app", &["data"]);
    let script =
        "exec 3> /data/last; trap 'sleep 3; echo goodbye >&3; exit' TERM; echo hello >&3; sleep inf 3>&- & wait";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.start(&pod);
    until("its first line", || Ok(scene.exec(scene.name, "app", "cat /data/last")? == "hello\n"));

    // A drain evicts in no order, and this is the worst.
    scene.run("cordon node2");
    for helper in [scene.fronts(), scene.helpers()].concat() {
        scene.run(&format!("-n mountwright delete pod {helper} --wait=false"));
    }
    ledger.await_round().unwrap();
    scene.run("drain node2 --ignore-daemonsets --force --timeout=3m");
    assert_eq!(fronted.stored("last").unwrap(), "hello\ngoodbye\n");
    fronted.bucket().assert_whole(&ledger, "data");
    assert_eq!(ledger.errors().unwrap(), "");
    scene.run("uncordon node2");
    fronted.clear();
    scene.await_mountwright();
}
