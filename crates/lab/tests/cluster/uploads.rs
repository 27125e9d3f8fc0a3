//! What rclone has acknowledged and not yet uploaded, when its pod goes, its keys fail or it is killed.

use anyhow::{Context, ensure};
use serde_json::json;

use crate::common::{Scene, bucket::Client, eventually, until};

/// With this, rclone by itself never repeats an upload, and does not mount before it has uploaded.
const NO_DELAY: &str = "--vfs-write-back=0s";

impl Scene {
    fn pod_on(&self, node: &str) -> serde_json::Value {
        self.pod(node, &["data"], json!({"nodeSelector": {"kubernetes.io/hostname": node}}))
    }

    /// Makes the claim `data` on rclone over a directory, which then refuses every change.
    fn refusing_backend(&self, isolation: &str) {
        let backend = self.backend();
        let flags = ["--allow-other", "--umask=0", "--vfs-cache-mode=writes", "--vfs-write-back=1s"];
        let command = [&["rclone", "mount", &backend, "$(MOUNT_POINT)"], &flags[..]].concat();
        self.prepare_backend(json!({"command": command, "isolation": isolation}));
        self.start(&self.pod_on("node2"));
        self.on_host(&format!("chattr +i {backend} {backend}/f"));
    }

    /// Deletes the last pod of an unknown client that never stops sending, and has this many seconds to finish.
    fn leave_a_client_sending(&self, timeout: u32) {
        // The kernel counts no `send` among what a process has written.
        let sender = r#"socket(S, PF_INET, SOCK_DGRAM, 0); bind(S, sockaddr_in(0, INADDR_LOOPBACK));
            while (1) { send(S, "x" x 9000, 0, getsockname(S)); select(undef, undef, undef, 0.05) }"#;
        let script = format!("perl -MSocket -e '{sender}' & exec bindfs -f {} $(MOUNT_POINT)", self.backend());
        self.prepare_backend(json!({"command": ["sh", "-c", script], "uploadTimeoutSeconds": timeout}));
        self.start(&self.pod_on("node2"));
        self.run("delete pod node2");
    }

    /// Waits until the only helper's log has this text.
    #[track_caller]
    fn await_log(&self, text: &str) {
        eventually(&format!("{text:?} in the helper's log"), || {
            let log = self.try_run(&format!("-n mountwright logs {}", self.helpers().pop().context("no helper")?))?;
            ensure!(log.contains(text), "{log}");
            Ok(())
        });
    }

    /// Finds it by what `doctor` says of the claim `data`.
    #[track_caller]
    fn remove_kept_file(&self, name: &str, content: &str) {
        let doctor = self.command(lab::image::binary().unwrap()).args(["doctor", "-n", self.name, "pvc/data"]);
        let said = doctor.output().unwrap().stdout;
        let kept = said.split_whitespace().find(|word| word.ends_with("/kept")).expect(&said);
        assert_eq!(self.on_host(&format!("find {kept} -name {name} -exec cat {{}} +; rm -r {kept}")), content);
    }
}

#[test]
fn files_that_could_not_be_uploaded_are_reported_and_replace_nothing_newer() {
    let scene = Scene::shared("stale");
    let bucket = scene.bucket(Client::Rclone, &[NO_DELAY, "--dir-cache-time=1h"]);
    scene.edit_fuse(json!({"flushPeriodSeconds": 0}));
    scene.start(&scene.pod_on("node2"));
    scene.sh("node2", "ls /data");
    bucket.user("disable", "user0");
    scene.sh("node2", "for name in contested dated alone; do echo old | dd of=/data/$name conv=fsync; done");
    scene.run("delete pod node2");
    bucket.write("contested", "new\n");
    bucket.write_with_an_old_date("dated", "new\n");
    eventually("the helper to go, or the files to be reported", || {
        ensure!(scene.helpers().is_empty() || scene.filesystem_status()?.contains("DataNotUploaded"));
        Ok(())
    });

    bucket.user("enable", "user0");
    scene.start(&scene.pod_on("node2"));
    until("the file that replaces nothing", || Ok(bucket.read("alone")? == "old\n"));
    assert_eq!(scene.sh("node2", "cat /data/contested; date -r /data/dated +%Y"), "new\n2001");
    scene.run("delete pod node2");
    bucket.await_no_helper();
    assert_eq!(["contested", "dated"].map(|name| bucket.read(name).unwrap()), ["new\n"; 2]);

    scene.await_warning("data", &["node node2 holds files", "such as contested", "could replace newer data"]);
    scene.await_filesystem("DataNotUploaded");
    scene.remove_kept_file("contested", "old");
    // The agent would look again by itself within its sweep.
    scene.start(&scene.pod_on("node2"));
    scene.await_filesystem("every mount works");
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn a_stalled_upload_replaces_nothing_newer_while_another_pod_keeps_its_client_busy() {
    let scene = Scene::shared("busy");
    let bucket = scene.bucket(Client::Rclone, &["--dir-cache-time=1h", "-v"]);
    scene.edit_fuse(json!({"flushPeriodSeconds": 0}));
    scene.put(scene.claim("other", "1Gi", json!({"accessModes": ["ReadWriteMany"]})));
    scene.put(scene.pod_on_host("reader", &["other"]));
    scene.start(&scene.pod_on("node2"));
    scene.await_pod("reader");
    scene.sh("reader", "cd /other; sleep inf > /dev/null 2>&1 & echo $! > /tmp/holder");
    scene.sh("node2", "echo first > /data/contested");
    scene.await_log("contested: vfs cache: upload succeeded try #1");
    bucket.user("disable", "user0");
    scene.sh("node2", "echo old > /data/contested; echo old > /data/alone");
    // rclone now pauses for long enough that a new pod can start before its next attempt.
    scene.await_log("try #4");
    scene.run("delete pod node2");
    eventually("the files to be set aside", || {
        let find = "find /var/lib/kubelet/plugins/csi.mountwright.dev/caches -path '*/vfs/*/busy/*' -name contested";
        let found = scene.host().run(&["sh", "-c", find])?;
        ensure!(found.lines().count() == 1 && found.contains("/aside."), "{found}");
        Ok(())
    });
    scene.await_warning("data", &["could not be uploaded"]);
    bucket.write("contested", "new\n");
    // If this made a file of zeros in the cache, that attempt would upload it.
    scene.start(&scene.pod_on("node2"));
    scene.sh("node2", "cat /data/contested || true");

    bucket.user("enable", "user0");
    let helper = scene.helpers().remove(0);
    // It also says this when it finds that the file has gone.
    scene.await_log("contested: vfs cache: upload succeeded try #5");
    assert_eq!(bucket.read("contested").unwrap(), "new\n");
    assert_eq!((scene.helpers(), scene.replacements("reader")), (vec![helper], 0));

    scene.await_warning("data", &["cannot while pod busy/reader has a file open"]);
    scene.run("annotate pod reader mountwright.dev/repair=Off");
    scene.await_warning("data", &["pod busy/reader", "its repair is Off"]);
    scene.sh("reader", "kill $(cat /tmp/holder)");
    scene.run("annotate pod reader mountwright.dev/repair-");
    until("the file that replaces nothing", || Ok(bucket.read("alone")? == "old\n"));
    scene.await_warning("data", &["such as contested", "could replace newer data"]);
    assert_eq!(bucket.read("contested").unwrap(), "new\n");
    scene.remove_kept_file("contested", "old");
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn a_file_is_out_of_rclones_reach_between_attempts_however_many_have_failed() {
    let scene = Scene::shared("refusing");
    let backend = scene.backend();
    scene.refusing_backend("PerNode");
    scene.sh("node2", "echo mine > /data/f");
    scene.run("delete pod node2");
    // Each failure of rclone's own attempts doubles its pause, so the fifth comes half a minute after the first.
    let log = lab::wait_for("the third restart", || {
        let Some(helper) = scene.helpers().pop() else { return Ok(None) };
        let log = scene.try_run(&format!("-n mountwright logs {helper}"))?;
        Ok(log.split("starting the client again").nth(3).filter(|rest| rest.contains("set aside")).map(|_| log.clone()))
    });
    // When rclone gives its upload up, it gives this the time of ours, which is as long.
    scene.on_host(&format!("chattr -i {backend} {backend}/f; echo hers > {backend}/f"));
    assert!(!log.unwrap().contains("try #5"));
    scene.await_warning("data", &["could replace newer data"]);
    assert_eq!(scene.on_host(&format!("cat {backend}/f")), "hers");
    scene.remove_kept_file("f", "mine");
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn a_pod_that_is_refused_while_it_runs_keeps_its_unsent_files() {
    let scene = Scene::shared("outcast");
    let backend = scene.backend();
    scene.refusing_backend("PerNode");
    let nobody = json!({"spec": {"allowedNamespaces": {"matchLabels": {"team": "another"}}}});
    scene.run(&format!("patch remotefilesystem outcast --type=merge -p {nobody}"));
    scene.sh("node2", "echo mine > /data/f");
    scene.await_log("try #5");
    scene.sh("node2", "echo more >> /data/f");
    scene.on_host(&format!("chattr -i {backend} {backend}/f"));
    until("the upload", || Ok(scene.on_host(&format!("cat {backend}/f")) == "mine\nmore"));
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn a_pod_waits_for_the_files_that_another_client_has_set_aside() {
    let scene = Scene::shared("overlap");
    let backend = scene.backend();
    scene.refusing_backend("PerVolume");
    scene.on_host(&format!("chattr +i {backend}/sub {backend}/sub/f"));
    scene.sh("node2", "echo mine > /data/sub/f");
    scene.run("delete pod node2");
    scene.await_log("set aside for 20s");
    let attributes = json!({"filesystem": "overlap", "path": "sub"});
    scene.static_claim(
        "part",
        json!({"driver": "csi.mountwright.dev", "volumeHandle": "part", "volumeAttributes": attributes}),
    );
    scene.put(scene.pod_on_host("second", &["part"]));
    scene.await_warning("second", &["another client on the node has files in it that are not uploaded"]);
    scene.on_host(&format!("chattr -R -i {backend}"));
    scene.await_pod("second");
    scene.sh("second", "echo more >> /part/f");
    scene.run("delete pv overlap-part --wait=false");
    scene.clear_remote();
    assert_eq!(scene.on_host(&format!("cat {backend}/sub/f")), "mine\nmore");
}

#[test]
fn a_client_runs_on_until_its_upload_is_done() {
    let scene = Scene::shared("slow");
    let bucket = scene.bucket(Client::Rclone, &["--bwlimit=500K"]);
    scene.edit_fuse(json!({"flushPeriodSeconds": 1}));
    scene.start(&scene.pod_on("node2"));
    scene.sh("node2", "yes | head -c 10m | dd of=/data/large bs=1M conv=fsync");
    scene.run("delete pod node2");
    bucket.await_no_helper();
    assert!(bucket.read("large").unwrap() == "y\n".repeat(5 << 20));
    scene.clear_remote();
}

#[test]
fn an_unknown_client_runs_on_while_it_sends_and_its_timeout_is_reported() {
    let scene = Scene::shared("sending");
    // Longer than a client that is quiet would run on.
    scene.leave_a_client_sending(8);
    scene.await_warning("sending", &["stopped at its upload timeout while it still moved data"]);
    assert!(scene.run("events -n default --for remotefilesystem/sending").contains("UploadCutShort"));
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn an_agent_that_started_after_the_last_pod_reports_the_timeout_too() {
    let scene = Scene::alone("untold");
    scene.leave_a_client_sending(45);
    eventually("the grant to go", || {
        ensure!(!scene.try_run("get storagenode node2 -o jsonpath={.spec.remotes}")?.contains("untold"));
        Ok(())
    });
    scene.restart_mountwright();
    scene.await_warning("node2", &["node node2: the client ", "was stopped at its upload timeout"]);
    scene.clear_remote();
}

#[test]
fn a_killed_client_mounts_before_it_uploads_and_what_outlasts_the_timeout_is_uploaded_later() {
    let scene = Scene::shared("endless");
    let bucket = scene.bucket(Client::Rclone, &[NO_DELAY, "--bwlimit=2K"]);
    scene.start(&scene.pod_on("node2"));
    scene.sh("node2", "yes | head -c 2m | dd of=/data/large bs=1M conv=fsync");
    // Never closed, so rclone has not recorded its length.
    let log =
        "exec 3>> /data/log; for n in $(seq 53); do echo $n >&3; sync /data/log; done; touch /tmp/done; sleep inf";
    scene.sh("node2", &format!("sh -c '{log}' > /dev/null 2>&1 & until [ -e /tmp/done ]; do usleep 10000; done"));
    bucket.kill_client();
    scene.await_repairs("node2", 1);
    assert_eq!(scene.sh("node2", "echo $(wc -c < /data/large) $(wc -l < /data/log)"), "2097152 53");

    scene.edit_fuse(json!({"flushPeriodSeconds": 0, "uploadTimeoutSeconds": 1}));
    until("the node to hear of it", || {
        let node = scene.object("storagenode/node2")?["spec"].to_string();
        Ok(node.contains(r#""uploadTimeoutSeconds":1"#))
    });
    scene.run("delete pod node2");
    scene.await_warning("data", &["could not be uploaded", "uploaded by themselves"]);
    let mut command = scene.object("remotefilesystem/endless").unwrap()["spec"]["fuse"]["command"].take();
    command.as_array_mut().unwrap().pop();
    scene.edit_fuse(json!({"command": command}));
    until("the uploads", || {
        Ok(bucket.read("large")? == "y\n".repeat(1 << 20) && bucket.read("log")?.lines().count() == 53)
    });
    scene.await_filesystem("Idle");
    scene.clear_remote();
}

#[test]
fn a_file_that_was_taken_over_and_uploaded_can_be_appended_to() {
    let scene = Scene::shared("taken");
    let bucket = scene.bucket(Client::Rclone, &["--dir-cache-time=1h", "--vfs-write-back=3s"]);
    scene.edit_fuse(json!({"flushPeriodSeconds": 0}));
    scene.start(&scene.pod_on("node2"));
    let await_object = |text: &str| {
        eventually("the upload", || {
            let found = bucket.read("log")?;
            ensure!(found.len() == text.len(), "{found:?}");
            Ok(())
        });
        assert_eq!(bucket.read("log").unwrap(), text);
    };
    scene.sh("node2", "echo 1 >> /data/log");
    await_object("1\n");
    scene.sh("node2", "echo 2 >> /data/log");
    bucket.kill_client();
    scene.await_repairs("node2", 1);
    scene.sh("node2", "ls /data");
    await_object("1\n2\n");
    scene.sh("node2", "echo three >> /data/log");
    await_object("1\n2\nthree\n");
    scene.clear_remote();
}

#[test]
fn no_example_replaces_anothers_objects_and_each_of_rclone_has_a_bounded_write_cache() {
    let paths =
        lab::Cmd::new("git").arg("-C").arg(lab::workspace::root()).args(["ls-files", "examples"]).run().unwrap();
    let mut owners = std::collections::BTreeMap::new();
    for path in paths.lines().filter(|path| path.contains("remote") || path.contains("credentials")) {
        for object in lab::workspace::example(path).unwrap().split("\n---\n") {
            let value = |key: &str| object.lines().find_map(|line| line.strip_prefix(key)).map(String::from);
            let target = value("  target: {secretName: ").map(|name| ("Secret".into(), name.replace('}', "")));
            for name in value("kind: ").zip(value("  name: ")).into_iter().chain(target) {
                assert_eq!(owners.insert(name.clone(), path), None, "{path} has {name:?} too");
            }
            if object.contains("command:") && object.contains("rclone") {
                let flags = ["--vfs-cache-mode=writes", "--vfs-write-back=1s", "--vfs-cache-max-size="];
                assert!(flags.iter().all(|flag| object.contains(flag)), "{path}");
            }
        }
    }
    assert!(owners.contains_key(&("RemoteFilesystem".into(), "datasets".into())));
}
