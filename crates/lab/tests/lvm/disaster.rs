//! A cluster is destroyed with its disks, and another brings its claims back from the bucket. A process has only one
//! cluster, so the test runs itself once for each. The two share nothing but the store's directory, and notes of what
//! must come back.

use std::{fs, path::Path, time::Duration};

use anyhow::ensure;
use jiff::Timestamp;
use lab::{Cmd, minio::Minio};
use serde_json::{Value, json};

use crate::common::{Scene, backups::API, eventually, ledger::PAUSE, until};

const KEPT: &str = "MOUNTWRIGHT_TEST_KEPT";
const CLAIMS: [&str; 3] = ["db", "disk", "shared"];

#[test]
#[ignore = "wide"]
fn a_destroyed_cluster_comes_back_from_a_bucket_with_one_command() {
    if let Some(kept) = std::env::var_os(KEPT) {
        let kept = Path::new(&kept);
        return if kept.join("notes").exists() { come_back(kept) } else { live(kept) };
    }
    // So that this process's own cluster is at rest.
    let _turn = crate::common::Turn::alone("disaster");
    let kept = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let name = std::thread::current().name().unwrap().to_owned();
    let run = || {
        let test = Cmd::new(std::env::current_exe().unwrap()).args(["--exact", &name, "--ignored", "--nocapture"]);
        let output = test.env(KEPT, kept.path()).deadline(Duration::from_secs(1500)).output().unwrap();
        println!("{}", output.stdout);
        assert!(output.status.success(), "{}", output.stderr);
    };
    run();
    let first = notes(kept.path())["cluster"].take();
    until("the first cluster's disks to go", || Ok(!Path::new(first.as_str().unwrap()).exists()));
    run();
}

fn notes(kept: &Path) -> Value {
    serde_json::from_slice(&fs::read(kept.join("notes")).unwrap()).unwrap()
}

fn open_store(scene: &Scene, kept: &Path) -> Minio {
    let minio = Minio::start_with(scene, "https", "backups", Some(&kept.join("store"))).unwrap();
    scene.repository_secret(json!({}));
    scene.repository(json!({"url": format!("s3:{}/backups", minio.url), "caBundle": minio.authority().unwrap(), "pruneInterval": "1s"}));
    minio
}

fn schedule(scene: &Scene, selector: Value) {
    scene.put(json!({"apiVersion": API, "kind": "ProtectionSchedule", "metadata": {"namespace": scene.name, "name": "regular"},
        "spec": {"schedule": "* * * * *", "claimSelector": selector, "backups": {"repository": scene.name, "keep": {"last": 1}}}}));
}

fn live(kept: &Path) {
    let scene = Scene::alone("shop");
    let _minio = open_store(&scene, kept);
    scene.start_busy_database("node1", 1);
    scene.put(scene.claim_on("node1", "shared", "32Mi", json!({"accessModes": ["ReadWriteMany"]})));
    scene.put(scene.claim_on("node2", "disk", "32Mi", json!({"volumeMode": "Block"})));
    let disk = scene.ledger("disk", "node2");
    scene.start(&scene.ledger_pod("disk", disk.raw_pod_spec("disk", PAUSE)));
    let ledgers = [scene.start_ledger("shared", "node2"), disk];
    ledgers[1].await_round().unwrap();

    let steps = || ledgers.each_ref().map(|ledger| ledger.acknowledged().unwrap());
    let (least, moment) = (steps(), scene.sql("db", "select pg_current_snapshot()"));
    let (rows, promised) = (scene.committed_by("db", &moment), Timestamp::now());
    assert!(!rows.starts_with("0|"));
    schedule(&scene, json!({}));
    eventually("a backup of each claim", || {
        let stored = scene.stored_backups();
        let is_later =
            |spec: &&Value| spec["contents"]["time"].as_str().unwrap().parse::<Timestamp>().unwrap() > promised;
        let has_one = |claim: &&str| stored.iter().filter(is_later).any(|spec| spec["subject"]["claimName"] == *claim);
        ensure!(CLAIMS.iter().all(has_one), "{:#}", scene.object("volumebackups")?);
        Ok(())
    });
    assert!(!scene.sh("db", "cat /tmp/pgbench").contains("abort"));
    assert!(ledgers.iter().all(|ledger| ledger.errors().unwrap().is_empty()));
    // A later run would be cut off with the cluster, and its lock would take half an hour to expire.
    scene.run("delete protectionschedule regular");
    until("the jobs to end", || Ok(scene.list("-n mountwright pods -l mountwright.dev/backup-job")?.is_empty()));
    let notes = json!({"cluster": scene.dir(), "moment": moment, "rows": rows, "least": least, "most": steps()});
    fs::write(kept.join("notes"), notes.to_string()).unwrap();
}

fn come_back(kept: &Path) {
    let (scene, notes) = (Scene::alone("shop"), notes(kept));
    scene.run("delete namespace shop");
    let _minio = open_store(&scene, kept);
    let restore =
        scene.command(lab::image::binary().unwrap()).args(["restore", "--repository", "shop", "--all", "--yes"]);
    let output = restore.deadline(lab::LONG_DEADLINE).output().unwrap();
    println!("{}{}", output.stdout, output.stderr);
    assert!(output.status.success() && output.stderr.contains("Done: 3 of 3"));

    scene.import_image(lab::image::postgresql().unwrap()).unwrap();
    scene.start_database(&scene.database("db", ""));
    assert!(scene.run("logs db").contains("automatic recovery in progress"));
    scene.assert_database_is_sound("db");
    assert_eq!(scene.committed_by("db", notes["moment"].as_str().unwrap()), notes["rows"]);
    println!("PostgreSQL has every transaction that was promised: {}", notes["rows"]);

    assert_eq!(scene.object("pvc/shared").unwrap()["spec"]["accessModes"], json!(["ReadWriteMany"]));
    // Only the guest can mount NFS.
    scene.run("cordon node1");
    for (at, claim) in ["shared", "disk"].into_iter().enumerate() {
        scene.start_reader(claim, &[claim], claim == "disk");
        let [least, most] = ["least", "most"].map(|key| notes[key][at].as_u64().unwrap());
        println!(
            "{claim}: {}",
            scene.sh(claim, &scene.ledger(claim, "node2").copy_judge(&format!("/{claim}"), &(least..=most)))
        );
    }
    scene.run("uncordon node1");

    // The same schedule here prunes only what this cluster has made.
    let theirs = scene.stored_backups();
    scene.run("label pvc db kept=yes");
    schedule(&scene, json!({"matchLabels": {"kept": "yes"}}));
    let status = || Ok(scene.object("backuprepository/shop")?["status"].take());
    let pruned = lab::wait_within(Duration::from_secs(400), "a prune", || {
        status().map(|status| status.get("lastPrune").filter(|last| last.is_object()).cloned())
    });
    assert!(pruned.unwrap()["failure"].is_null());
    scene.run("delete protectionschedule regular");
    let all = scene.stored_backups();
    assert!(theirs.iter().all(|one| all.contains(one)) && all.len() > theirs.len(), "{all:#?}");
    scene.command(lab::image::binary().unwrap()).args(["backups", "check"]).run().unwrap();
}
