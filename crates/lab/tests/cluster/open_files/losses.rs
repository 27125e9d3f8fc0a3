//! What cannot be saved fails and is reported. It never gives wrong bytes.

use anyhow::ensure;
use lab::open_files::calls::mebibytes;
use rustix::io::Errno;
use serde_json::json;

use crate::common::{Scene, bucket::Client, eventually, front::Fronted, until};

/// The tests of the limit write several times as much.
const LIMIT: &str = "4Mi";

impl Fronted<'_> {
    /// Waits until the claim has a Warning of this reason on the file, and the front reports no other loss.
    #[track_caller]
    fn await_only_loss(&self, name: &str, reason: &str, cause: &str) {
        let message = self.scene.await_events("data", reason, 1).remove(0);
        assert!(message.contains(name), "{message}");
        self.scene.await_warning("data", &[&message]);
        let report = self.report().unwrap();
        let lost = &report["lost"][0];
        let is_the_file = lost["path"].as_str().is_some_and(|path| path.ends_with(name));
        assert!(report["lostCount"] == 1 && is_the_file && lost["cause"] == cause, "{report}");
    }
}

/// The sum of the metric's series.
fn total(scene: &Scene, metric: &str) -> anyhow::Result<f64> {
    let page = scene.metrics()?;
    let series = page.lines().filter(|line| line.starts_with(metric));
    Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}

#[test]
fn a_file_that_was_replaced_while_the_client_was_down_is_stale_and_its_lost_writes_are_reported() {
    let scene = Scene::shared("supplanted");
    let fronted = scene.fronted_bucket(Client::S3fs, json!({}));
    let bucket = fronted.bucket();
    for name in ["contested", "reread", "untouched"] {
        bucket.write(name, "old");
    }
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open contested /data/contested append", "write contested -ours", "open reread /data/reread read"]);
    scene.calls(&["open untouched /data/untouched append", "write untouched -ours"]);
    assert_eq!(scene.call("read reread 1"), "o");

    fronted.signal_client("STOP");
    bucket.write("contested", "theirs");
    bucket.write("reread", "theirs");
    fronted.crash_client();

    assert_eq!(scene.try_call("write contested -more"), Err(Errno::STALE));
    assert_eq!(scene.try_call("read reread 9"), Err(Errno::STALE));
    scene.call("close untouched");
    assert_eq!(fronted.stored("untouched").unwrap(), "old-ours");
    assert_eq!(scene.sh("app", "cat /data/contested"), "theirs");

    // The reader has lost no write.
    fronted.await_only_loss("contested", "WritesLost", "Replaced");
    let program = lab::image::binary().unwrap();
    eventually("doctor to name the file", || {
        let said = scene.command(&program).args(["doctor", "-n", scene.name, "pvc/data"]).output()?.stdout;
        ensure!(said.contains("contested"), "{said}");
        Ok(())
    });
    for metric in ["mountwright_remote_lost_files_total", "mountwright_remote_pauses_total"] {
        until(metric, || Ok(total(&scene, metric)? >= 1.0));
    }
    fronted.stop_pods();
    assert_eq!(fronted.stored("contested").unwrap(), "theirs");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn past_the_limit_s3fs_stores_the_file_and_it_survives() {
    let scene = Scene::shared("limit-s3fs");
    let fronted = scene.fronted_bucket(Client::S3fs, json!({"rememberedWrites": LIMIT}));
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open large /data/large create", "fill large 0 18"]);
    eventually("a part of the open file to be stored", || {
        let stored = fronted.stored("large")?;
        ensure!(!stored.is_empty() && mebibytes(0..18).starts_with(&stored), "it has {} bytes", stored.len());
        Ok(())
    });
    fronted.crash_client();
    scene.calls(&["fill large 18 20", "close large"]);
    fronted.await_stored("large", &mebibytes(0..20));
    assert_eq!(fronted.report().unwrap()["lostCount"], 0);
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn past_the_limit_a_file_that_rclone_has_whole_in_its_cache_survives() {
    let scene = Scene::shared("limit-cached");
    let fronted = scene.fronted_bucket(Client::Rclone, json!({"rememberedWrites": LIMIT}));
    fronted.bucket().write("truncated", &mebibytes(100..130));
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open created /data/created create", "fill created 0 18"]);
    scene.calls(&["open truncated /data/truncated truncate", "fill truncated 0 18"]);
    fronted.crash_client();
    for name in ["created", "truncated"] {
        scene.calls(&[&format!("fill {name} 18 20"), &format!("close {name}")]);
        fronted.await_stored(name, &mebibytes(0..20));
    }
    assert_eq!(fronted.report().unwrap()["lostCount"], 0);
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn past_the_limit_a_large_file_that_is_changed_in_place_on_rclone_fails() {
    let scene = Scene::shared("limit-in-place");
    let fronted = scene.fronted_bucket(Client::Rclone, json!({}));
    let original = mebibytes(100..130);
    fronted.bucket().write("patched", &original);
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open patched /data/patched change", "fill patched 0 8"]);
    // Within the default limit, it survives.
    fronted.crash_client();
    scene.call("fill patched 8 9");

    scene.edit_fuse(json!({"rememberedWrites": LIMIT}));
    scene.await_edit();
    // Nothing shows when the running front has the new limit. Until it has, each round is survived.
    until("a write to fail", || {
        scene.call("fill patched 9 10");
        fronted.crash_client();
        let written = scene.try_call("write patched more");
        assert!(matches!(written, Ok(_) | Err(Errno::STALE)), "{written:?}");
        Ok(written.is_err())
    });
    fronted.await_only_loss("patched", "WritesLost", "TooLarge");
    fronted.stop_pods();
    assert!(fronted.stored("patched").unwrap() == original, "the backend has a mix of old and new");
    let caches = "/var/lib/kubelet/plugins/csi.mountwright.dev/caches";
    let kept = scene.on_host(&format!("find {caches} -path '*/kept/*' -name patched"));
    let (directory, _) = kept.split_once("/kept/").expect("rclone's copy is kept on the node");
    scene.on_host(&format!("rm -r {directory}/kept"));
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn a_forwarded_lock_is_taken_again_unless_another_has_taken_it() {
    let scene = Scene::shared("forwarded");
    let backend = scene.backend();
    let fronted = scene.gated_bindfs(&["--enable-lock-forwarding", "--multithreaded"], json!({}));
    let is_locked = |path: &str| scene.on_host(&format!("flock -n -E 75 {path} true || echo $?")) == "75";
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open guarded /data/guarded create", "lock guarded", "open other /data/other create", "lock other"]);
    assert!(is_locked(&format!("{backend}/guarded")));

    fronted.crash_client();
    assert!(is_locked(&format!("{backend}/guarded")));
    scene.call("write guarded ours");

    fronted.keep_client_away();
    let rival = scene.host().command("flock").args(["--no-fork", &format!("{backend}/guarded"), "sh", "-c"]);
    let rival = rival.arg("echo locked; exec sleep inf").spawn().unwrap();
    until("the rival to get the lock", || Ok(rival.stdout()?.contains("locked")));
    fronted.let_client_return();
    fronted.await_pauses(2);

    assert_eq!(scene.try_call("write guarded -more"), Err(Errno::STALE));
    fronted.await_only_loss("guarded", "LockLost", "LockTaken");
    assert_eq!(fronted.stored("guarded").unwrap(), "ours");
    assert!(is_locked(&format!("{backend}/other")));
    scene.calls(&["write other ours", "close other"]);
    until("the lock to go with its file", || Ok(!is_locked(&format!("{backend}/other"))));
    drop(rival);
    fronted.clear();
}
