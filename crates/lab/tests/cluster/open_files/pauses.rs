//! A client that does not come back, or does not stay.

use std::time::{Duration, Instant};

use anyhow::ensure;
use rustix::io::Errno;
use serde_json::json;

use crate::common::{Scene, eventually};

/// Longer than a test waits for anything.
const NEVER: u32 = 3600;
/// What a shell reports for a process that SIGTERM has ended.
const TERMINATED: &str = "143";

#[test]
#[ignore = "wide"]
fn a_call_that_waits_can_be_interrupted_and_fails_after_the_timeout() {
    let scene = Scene::shared("timed-out");
    let fronted = scene.gated_bindfs(&[], json!({"pauseTimeoutSeconds": NEVER}));
    scene.start_caller(scene.five_mounts("app"));
    scene.await_five_mounts("app");
    let mounts = scene.sh("app", "cat /proc/self/mountinfo");
    scene.call("open log /data/log create");

    fronted.keep_client_away();
    assert_eq!(scene.sh("app", "timeout 2 stat /data/f > /dev/null 2>&1; echo $?"), TERMINATED);

    scene.edit_fuse(json!({"pauseTimeoutSeconds": 3}));
    assert_eq!(scene.try_call("write log late"), Err(Errno::IO));
    scene.await_filesystem(r#""reason":"PauseTimedOut""#);
    // Linux unmounts what is on a directory if a lookup says that the directory has gone.
    scene.sh("app", "for _ in 1 2 3; do cat /data/conf/f; done > /dev/null 2>&1; true");

    fronted.let_client_return();
    scene.await_five_mounts("app");
    scene.await_filesystem("every mount works");
    assert_eq!(scene.sh("app", "cat /proc/self/mountinfo"), mounts);
    assert_eq!(fronted.stored("log").unwrap(), "", "a call that failed has taken effect");
    assert_eq!(scene.replacements("app"), 0);
    fronted.clear();
}

/// Starts the pod `app` with a file that it has written and not closed.
fn start_with_an_open_file(scene: &Scene) {
    scene.start_caller(scene.five_mounts("app"));
    scene.calls(&["open log /data/log create", "write log first", "cd /data/sub"]);
}

/// Deletes the pod while one of its calls waits.
fn delete_during_a_call(scene: &Scene) {
    let waiter = scene.sh("app", "stat /data/f > /dev/null 2>&1 & echo $!");
    eventually("the call to wait", || {
        let state = scene.exec(scene.name, "app", &format!("cat /proc/{waiter}/stat"))?;
        ensure!(state.contains("(stat) S") || state.contains("(stat) D"), "{state}");
        Ok(())
    });
    scene.run("delete pod app --timeout=3m");
}

#[test]
#[ignore = "wide"]
fn a_pod_can_be_deleted_while_its_client_is_gone() {
    let scene = Scene::shared("client-gone");
    let fronted = scene.gated_bindfs(&[], json!({"pauseTimeoutSeconds": NEVER}));
    start_with_an_open_file(&scene);
    fronted.keep_client_away();
    delete_during_a_call(&scene);
    fronted.let_client_return();
    assert_eq!(fronted.stored("log").unwrap(), "first");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_pod_can_be_deleted_while_its_client_is_stopped() {
    let scene = Scene::shared("client-stopped");
    let fronted = scene.fronted_bindfs(json!({}));
    start_with_an_open_file(&scene);
    let client = scene.client();
    fronted.signal_client("STOP");
    delete_during_a_call(&scene);
    // Its helper may have ended it by now.
    scene.on_host(&format!("kill -CONT {client} || [ ! -e /proc/{client} ]"));
    assert_eq!(fronted.stored("log").unwrap(), "first");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_crash_loop_is_reported_and_not_slowed() {
    let scene = Scene::shared("unslowed");
    let fronted = scene.fronted_bindfs(json!({}));
    start_with_an_open_file(&scene);
    let began = Instant::now();
    for _ in 0..20 {
        fronted.signal_client("KILL");
        scene.call("write log .");
    }
    // Delays that doubled would add up to minutes.
    assert!(began.elapsed() < Duration::from_secs(60), "20 restarts took {:?}", began.elapsed());
    scene.await_filesystem(r#""reason":"CrashLoop""#);
    scene.call("close log");
    assert_eq!(fronted.stored("log").unwrap(), format!("first{}", ".".repeat(20)));
    assert_eq!(scene.replacements("app"), 0);
    fronted.clear();
}
