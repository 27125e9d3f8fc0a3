//! A helper, killed with its restic after each request that it makes of the store.

use lab::{minio::Minio, relay::Relay};
use serde_json::json;

use super::SUMS;
use crate::common::{
    Scene,
    backups::{API, from_backup},
    until,
};

const WRITES: &[&str] = &["PUT", "POST", "DELETE"];

struct Stage {
    scene: Scene,
    relay: Relay,
    minio: Minio,
}

impl Stage {
    /// No prune comes by itself after the first.
    fn new(name: &'static str) -> Self {
        let scene = Scene::alone(name);
        scene.app_with_data(json!({}));
        let minio = Minio::start(&scene, "http", "backups").unwrap();
        let relay = Relay::start(&scene, minio.port).unwrap();
        scene.open_repository(json!({"url": format!("s3:{}/backups", relay.url)}));
        Self { scene, relay, minio }
    }

    /// Gives a file new contents, and returns the sums of all.
    fn change(&self, file: &str) -> String {
        self.scene.sh("app", &format!("cd /data; dd if=/dev/urandom of={file} bs=64k count=16 iflag=fullblock; {SUMS}"))
    }

    /// Begins the work again and again, each time with a kill one answer to these methods later, until it ends without
    /// one. `begin` gets the round and a function that arms the kill, and names the object that shows the end.
    fn kill_at_each(
        &self,
        methods: &'static [&'static str],
        begin: impl Fn(usize, &dyn Fn()) -> String,
        judge: impl Fn(usize),
    ) -> usize {
        let Self { scene, relay, .. } = self;
        for round in 0.. {
            let what = begin(round, &|| relay.hold_after(round, methods));
            let has_ended = || {
                Ok(["Succeeded", "Failed", "Bound"]
                    .map(Some)
                    .contains(&scene.object(&what)?["status"]["phase"].as_str()))
            };
            until("the step, or the end", || Ok(relay.held().is_some() || has_ended()?));
            let step = relay.held();
            if let Some(step) = &step {
                println!("{what}: killed after {step:.40}");
                scene.signal("backup-job", "KILL");
            }
            relay.release();
            until("the end", has_ended);
            judge(round);
            if step.is_none() {
                return round;
            }
        }
        unreachable!()
    }

    /// No lock is left, and restic finds nothing amiss.
    fn end(self) {
        let Self { scene, minio, .. } = &self;
        assert_eq!(minio.mc("find lab/backups --path=*locks/*").unwrap(), "");
        scene.command_says(&format!("backups prune --repository={}", scene.name));
        let said = scene.stock_restic(
            &format!("s3:{}/backups", minio.url),
            "restic check --read-data --quiet; restic list snapshots",
        );
        assert_eq!(said.lines().count(), 2 * scene.stored_backups().len(), "{said}");
        scene.await_no_view();
        scene.clear_backups();
        scene.clear();
    }
}

#[test]
#[ignore = "wide"]
fn a_backup_is_restored_after_a_kill_at_each_of_its_steps() {
    let stage = Stage::new("killed-backups");
    let scene = &stage.scene;
    let begin = |round, arm: &dyn Fn()| {
        stage.change("file");
        arm();
        scene.begin_backup(&format!("b{round}"), "data");
        format!("volumebackup/b{round}")
    };
    let kills = stage.kill_at_each(WRITES, begin, |round| {
        let name = format!("b{round}");
        scene.await_backup(&name);
        assert_eq!(scene.read_restored(&name, &name, SUMS), scene.sh("app", &format!("cd /data; {SUMS}")));
    });
    // Each of its two snapshots has a lock, data, a tree, an index, itself, and the lock's removal.
    assert!(kills >= 12, "{kills}");
    assert_eq!(scene.stored_backups().len(), kills + 1);
    stage.end();
}

#[test]
#[ignore = "wide"]
fn a_backup_is_restored_after_a_kill_at_each_step_of_a_prune() {
    let stage = Stage::new("killed-prunes");
    let scene = &stage.scene;
    scene.command_says("backups prune --repository=killed-prunes");
    // The doomed backup shares a pack with the kept one, which is therefore packed again.
    let begin = |round, arm: &dyn Fn()| {
        stage.change("shared");
        stage.change("file");
        let doomed = scene.take_backup(&format!("doomed{round}"), "data")["backupId"].take();
        stage.change("file");
        scene.take_backup(&format!("b{round}"), "data");
        arm();
        // Its removal starts by itself, and the prune waits for that.
        let erase = json!({"spec": {"erase": true}});
        scene.run(&format!("patch storedbackup killed-prunes-{} --type=merge -p {erase}", doomed.as_str().unwrap()));
        scene.put(json!({"apiVersion": API, "kind": "BackupJob", "metadata": {"name": format!("prune{round}")},
            "spec": {"repository": scene.name, "task": "Prune"}}));
        format!("backupjob/prune{round}")
    };
    let kills = stage.kill_at_each(WRITES, begin, |round| {
        scene.await_phase(&format!("backupjob/prune{round}"), "Succeeded", "");
        let name = format!("b{round}");
        assert_eq!(scene.read_restored(&name, &name, SUMS), scene.sh("app", &format!("cd /data; {SUMS}")));
        assert_eq!(scene.stored_backups().len(), round + 1);
    });
    assert!(kills >= 10, "{kills}");
    stage.end();
}

#[test]
#[ignore = "wide"]
fn a_restore_is_whole_before_a_pod_starts_after_a_kill_at_each_of_its_steps() {
    let stage = Stage::new("killed-restores");
    let scene = &stage.scene;
    scene.put(scene.claim_on("node2", "disk", "32Mi", json!({"volumeMode": "Block"})));
    scene.start(&scene.pod_with_device("disk", &["disk"], "/disk", json!({})));
    // restic fetches this in more than one request, so a kill comes between two of them.
    scene.sh("app", "dd if=/dev/urandom of=/data/large bs=1M count=20 iflag=fullblock");
    scene.sh("disk", "dd if=/dev/urandom of=/disk bs=1M seek=3 count=6 iflag=fullblock conv=fsync");

    for (claim, pod, script) in [("data", "app", "cat /data/* | sha256sum"), ("disk", "disk", "sha256sum < /disk")] {
        let saved = scene.sh(pod, script);
        scene.run(&format!("delete pod {pod}"));
        scene.await_unstaged(claim);
        scene.take_backup(claim, claim);
        let begin = |round, arm: &dyn Fn()| {
            let name = format!("{claim}{round}");
            let mut spec = from_backup(claim);
            let once = json!({"restartPolicy": "Never"});
            let mut reader = scene.pod(&name, &[&name], once.clone());
            if claim == "disk" {
                spec["volumeMode"] = json!("Block");
                reader = scene.pod_with_device(&name, &[&name], &format!("/{name}"), once);
            }
            reader["spec"]["containers"][0]["command"] = json!(["sh", "-c", script.replace(claim, &name)]);
            arm();
            scene.put_all([scene.claim(&name, "32Mi", spec), reader]);
            format!("pvc/{name}")
        };
        let kills = stage.kill_at_each(&["GET", "PUT", "DELETE"], begin, |round| {
            let name = format!("{claim}{round}");
            scene.run(&format!("wait --for=jsonpath={{.status.phase}}=Succeeded --timeout=3m pod/{name}"));
            assert_eq!(scene.run(&format!("logs {name}")).trim(), saved);
            scene.run(&format!("delete pod/{name} pvc/{name} --wait=false"));
        });
        assert!(kills >= 8, "{kills}");
    }
    stage.end();
}
