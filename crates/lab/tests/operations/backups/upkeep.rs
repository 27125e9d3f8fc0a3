//! What goes on by itself: schedules, retention, prunes and checks. The real clock starts them.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{
    Scene,
    backups::{API, from_backup},
    eventually, until,
};

impl Scene {
    fn repository_status(&self) -> anyhow::Result<Value> {
        Ok(self.object(&format!("backuprepository/{}", self.name))?["status"].take())
    }
}

#[test]
#[ignore = "wide"]
fn retention_and_pruning_run_by_themselves_and_failures_leave_the_last_good_backup() {
    let scene = Scene::shared("retained");
    let minio = scene.store();
    scene.repository(json!({"url": format!("s3:{}/backups", minio.url), "retryFor": "1s", "pruneInterval": "1s"}));
    scene.app_with_data(json!({}));
    let renew =
        || scene.sh("app", "dd if=/dev/urandom of=/data/noise bs=1M count=8 iflag=fullblock; sha256sum < /data/noise");
    renew();
    scene.put(json!({"apiVersion": API, "kind": "ProtectionSchedule", "metadata": {"namespace": scene.name, "name": "regular"},
        "spec": {"schedule": "* * * * *", "claimSelector": {}, "backups": {"repository": scene.name, "keep": {"last": 1}}}}));
    let await_only_successor = |last: &Value| {
        let only =
            || Ok(Some(scene.stored_backups()).filter(|all| all.len() == 1 && all[0]["subject"] != last["subject"]));
        lab::wait_for("the next backup to be the only one", only).unwrap().remove(0)
    };
    let first = await_only_successor(&Value::Null);
    let sum = renew();
    let second = await_only_successor(&first);
    eventually("the first one's space to come back", || {
        let size = serde_json::from_str::<Value>(&minio.mc("du --json lab/backups")?)?["size"].take();
        ensure!(size.as_u64() < Some(9 << 20), "{size} {}", scene.repository_status()?);
        Ok(())
    });

    minio.mc("quota set lab/backups --size 1MiB").unwrap();
    renew();
    scene.await_warning("regular", &["has failed", "the store is full"]);
    scene.run("wait --for=condition=BackupLate --timeout=4m protectionschedule/regular");
    until("the metric", || Ok(scene.metrics()?.contains("mountwright_schedules_backup_late{} 1")));
    scene.run("delete protectionschedule regular");
    minio.mc("quota clear lab/backups").unwrap();
    scene.run("delete volumebackups --all");
    assert_eq!(scene.stored_backups(), std::slice::from_ref(&second));
    scene.put(scene.backup("last-good", json!({"backupId": second["subject"]["id"]})));
    assert_eq!(scene.read_restored("last-good", "back", "sha256sum < noise"), sum);
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn the_scheduled_check_reports_a_damaged_pack_and_the_manual_repairs_it() {
    let scene = Scene::shared("damaged");
    let minio = scene.store();
    let url = format!("s3:{}/backups", minio.url);
    scene.app_with_data(json!({}));
    scene.take_backup("sound", "data");
    scene.sh("app", "dd if=/dev/urandom of=/data/noise bs=1M count=2 iflag=fullblock");
    scene.take_backup("rotten", "data");
    let pack = minio.mc("find lab/backups/data --larger=1MiB").unwrap();
    let (pack, copy) = (pack.trim(), scene.dir().join("damaged-pack"));
    minio.mc(&format!("cp {pack} {}", copy.display())).unwrap();
    let mut bytes = std::fs::read(&copy).unwrap();
    bytes[1 << 20] ^= 1;
    std::fs::write(&copy, bytes).unwrap();
    minio.mc(&format!("cp {} {pack}", copy.display())).unwrap();

    scene.repository(json!({"url": url, "checkSchedule": "* * * * *", "checkParts": 2}));
    scene.await_repository("Damaged", &pack.rsplit('/').next().unwrap()[..8]);
    scene.repository(json!({"url": url}));
    scene.await_answer("doctor", 1, &["damaged", "docs/backups.md"]);
    until("the metric", || Ok(scene.metrics()?.contains(r#"_state{repository="damaged",state="Damaged"} 1"#)));

    // No pod gets what is left of it.
    scene.put(scene.claim_on("node2", "rotten", "32Mi", from_backup("rotten")));
    scene.await_warning("rotten", &["cannot be restored whole"]);
    assert_eq!(scene.run("get pvc rotten -o jsonpath={.status.phase}"), "Pending");
    scene.run("delete pvc rotten");

    let id = pack.rsplit('/').next().unwrap();
    scene.stock_restic(&url, &format!("restic --retry-lock=2m repair packs {id}"));
    scene.stock_restic(&url, "restic --retry-lock=2m repair snapshots --forget");
    scene.command_says("backups check --repository=damaged");
    scene.await_repository("Available", "");
    assert_eq!(scene.operate_json("backups --repository=damaged")["backups"].as_array().unwrap().len(), 1);
    assert_eq!(scene.read_restored("sound", "sound", "cat kept"), "precious");

    // A backup reads again what its predecessor has lost.
    scene.sh("app", "dd if=/dev/urandom of=/data/noise bs=1M count=8 iflag=fullblock");
    scene.take_backup("lost", "data");
    minio.mc(&format!("rm {}", minio.mc("find lab/backups/data --larger=7MiB").unwrap().trim())).unwrap();
    scene.stock_restic(&url, "restic --retry-lock=2m repair index");
    scene.take_backup("again", "data");
    assert_eq!(scene.read_restored("again", "again", "sha256sum < noise"), scene.sh("app", "sha256sum < /data/noise"));
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_live_lock_is_never_broken_and_others_snapshots_are_never_pruned() {
    let scene = Scene::shared("locked");
    let minio = scene.store();
    let url = format!("s3:{}/backups", minio.url);
    scene.repository(json!({"url": url, "retryFor": "2s"}));
    scene.app_with_data(json!({}));
    scene.start_stock_restic(&url, "(echo theirs; until [ -e go ]; do sleep 0.1; done) | restic backup --stdin");
    let locks = || minio.mc("find lab/backups --path=*locks/*");
    let lock = lab::wait_for("their lock", || Ok(Some(locks()?).filter(|found| !found.is_empty()))).unwrap();

    scene.take_backup("beside", "data");
    scene.await_answer("backups prune --repository=locked", 1, &["locked-stock"]);
    assert_eq!(locks().unwrap(), lock);
    scene.node("node1").run(&["touch", "/srv/locked/go"]).unwrap();
    scene.await_stock_restic();
    scene.command_says("backups prune --repository=locked");
    assert_eq!(scene.stock_restic(&url, "restic dump --quiet --path=/stdin latest stdin"), "theirs\n");
    until("the failure to be forgotten", || Ok(scene.repository_status()?["conditions"][1].is_null()));
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn an_unreadable_record_stops_a_restore_and_a_prune_and_loses_nothing() {
    let scene = Scene::shared("unread");
    let minio = scene.store();
    scene.app_with_data(json!({}));
    scene.take_backup("b", "data");
    let record = scene.stock_restic(&format!("s3:{}/backups", minio.url), "restic snapshots --json --tag=record");
    let record =
        format!("lab/backups/snapshots/{}", serde_json::from_str::<Value>(&record).unwrap()[0]["id"].as_str().unwrap());
    minio.mc(&format!("cp {record} lab/backups/aside")).unwrap();
    minio.mc(&format!("cp /etc/passwd {record}")).unwrap();
    // As on a new cluster, no node has it in its cache.
    let forget = format!(
        "find /var/lib/kubelet/plugins/csi.mountwright.dev -xdev -name {} -delete",
        record.rsplit('/').next().unwrap()
    );
    for node in ["node1", "node2"] {
        scene.node(node).run(&["sh", "-c", &forget]).unwrap();
    }
    for command in ["restore --all --yes", "backups prune"] {
        scene.await_answer(&format!("{command} --repository=unread"), 1, &["cannot read its snapshot"]);
    }
    assert_eq!(scene.stored_backups().len(), 1);
    minio.mc(&format!("mv lab/backups/aside {record}")).unwrap();
    scene.command_says("backups prune --repository=unread");
    assert_eq!(scene.read_restored("b", "back", "cat kept"), "precious");
    scene.clear_backups();
    scene.clear();
}
