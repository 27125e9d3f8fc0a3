//! ProtectionSchedules. Their rules have tables in the controller; here the real clock starts the runs.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged, snapshots::from_snapshot};

const LABEL: &str = "mountwright.dev/schedule";

fn schedule(scene: &Scene, spec: Value) -> Value {
    let usual = json!({"claimSelector": {"matchLabels": {"kept": "yes"}}, "snapshots": {"keep": {"last": 1}}});
    json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "ProtectionSchedule",
        "metadata": {"namespace": scene.name, "name": "regular"}, "spec": merged(usual, spec)})
}

/// Waits until the schedule has exactly one snapshot, which is ready and not this one. Returns its name.
fn await_successor(scene: &Scene, last: &str) -> String {
    let only = || {
        let mut all = scene.list(&format!("volumesnapshots -l {LABEL}"))?;
        all.retain(|snapshot| snapshot["metadata"]["name"] != "mine");
        let is_next = |only: &Value| only["status"]["readyToUse"] == true && only["metadata"]["name"] != last;
        ensure!(all.len() == 1 && is_next(&all[0]), "{all:#?}");
        Ok(all[0]["metadata"]["name"].as_str().map(String::from))
    };
    lab::wait_for("the schedule's next snapshot", only).unwrap()
}

#[test]
fn a_schedule_makes_up_for_a_missed_run_and_removes_only_its_own_older_snapshot() {
    let scene = Scene::shared("scheduled");
    scene.app_with_data(json!({}));
    scene.put(scene.claim_on("node2", "other", "16Mi", json!({})));
    scene.run("label pvc data kept=yes");
    scene.put(merged(scene.snapshot("mine", "data"), json!({"metadata": {"labels": {LABEL: "regular"}}})));
    let refused =
        scene.api().apply(&schedule(&scene, json!({"schedule": "@daily", "snapshots": {"keep": {"last": 0}}})));
    assert!(refused.unwrap_err().to_string().contains("keep at least one: set last"));
    for text in ["* * * *", "0 0 * * * *", "@every 1h", "TZ=Europe/Paris 0 1 * * *"] {
        let refused = scene.api().apply(&schedule(&scene, json!({"schedule": text})));
        assert!(refused.unwrap_err().to_string().contains("five cron fields in UTC"), "{text}");
    }

    // As if the controller had been down at the start of this year.
    scene.put(schedule(&scene, json!({"schedule": "@yearly"})));
    scene.run("wait --for=condition=Ready --timeout=3m protectionschedule/regular");
    let long_ago = json!({"status": {"nextScheduleTime": "2020-01-01T00:00:00Z"}});
    scene.run(&format!("patch protectionschedule regular --subresource=status --type=merge -p {long_ago}"));
    let first = await_successor(&scene, "");
    scene.await_warning("regular", &["due at 2020-01-01", "did not happen on time"]);

    scene.sh("app", "echo newer > /data/kept");
    scene.put(schedule(&scene, json!({"schedule": "* * * * *"})));
    await_successor(&scene, &first);
    eventually("the schedule to be in order", || {
        let status = scene.object("protectionschedule/regular")?["status"].take();
        ensure!(
            status["conditions"][1].is_null() && status["claims"] == 1 && status["lastSuccessTime"].is_string(),
            "{status}"
        );
        Ok(())
    });
    scene.run("delete protectionschedule regular");
    scene.await_snapshot("mine");
    let mut left = scene.list("volumesnapshots").unwrap();
    left.retain(|snapshot| snapshot["metadata"]["deletionTimestamp"].is_null());
    let newest = left.last().unwrap()["metadata"]["name"].as_str().unwrap();
    scene.put(scene.claim("restored", "32Mi", from_snapshot(newest)));
    scene.start(&scene.pod("restored", &["restored"], json!({})));
    assert_eq!(scene.sh("restored", "cat /restored/kept"), "newer");
    scene.clear_snapshots();
    scene.clear();
}
