//! Backups, as an operator and a tenant meet them.

mod formats;
mod kills;
mod losses;
mod stores;
mod upkeep;

use anyhow::ensure;
use lab::{tree, workspace};
use serde_json::{Value, json};

use crate::common::{
    Scene,
    backups::{PASSWORD, from_backup},
    eventually,
};

/// What restic has said of the backup's files: all, and those that it has read.
fn files_of(status: &Value) -> [u64; 2] {
    ["files", "filesRead"].map(|key| status["statistics"][key].as_u64().unwrap())
}

const SUMS: &str = "sha256sum *";

impl Scene {
    /// Restores the backup as a claim of this name, and returns what the script says in a pod that has it there.
    #[track_caller]
    fn read_restored(&self, backup: &str, name: &str, script: &str) -> String {
        self.put(self.claim(name, "64Mi", from_backup(backup)));
        self.start(&self.pod(name, &[name], json!({"terminationGracePeriodSeconds": 0})));
        let said = self.sh(name, &format!("cd /{name}; {script}"));
        self.run(&format!("delete pod/{name} pvc/{name} --wait=false"));
        said
    }
}

#[test]
fn a_deleted_namespace_comes_back_whole_with_one_command_and_with_stock_restic() {
    let scene = Scene::shared("backed-up");
    let minio = scene.store();
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    scene.put(scene.claim_on("node2", "disk", "16Mi", json!({"volumeMode": "Block"})));
    scene.run("label pvc data app.kubernetes.io/name=shop");
    let pod = scene.pod_with_device("app", &["data", "disk"], "/disk", json!({}));
    scene.start(&pod);
    tree::fill(&scene.reach("app", "data")).unwrap();
    scene.sh("app", "dd if=/dev/urandom of=/disk bs=4097 seek=1000 count=300 conv=fsync");

    // With neither device-mapper nor reflinks, a raw volume must be at rest.
    scene.run("delete pod app");
    scene.await_unstaged("disk");
    scene.take_backup("disk", "disk");
    scene.start(&pod);
    scene.command_says("backup -n backed-up data --name=first --repository=backed-up");
    let [all, read] = files_of(&scene.await_backup("first"));
    assert!(all > 10 && read == all);
    scene.sh("app", "echo more >> /data/kept");
    assert_eq!(files_of(&scene.take_backup("second", "data")), [all, 1]);
    let contents = || (tree::describe(&scene.reach("app", "data")).unwrap(), scene.sh("app", "sha256sum < /disk"));
    let saved = contents();

    let status = scene.operate_json("status");
    let volume = status["volumes"].as_array().unwrap().iter().find(|volume| volume["claim"] == "backed-up/data");
    assert!(volume.unwrap()["lastBackup"]["takenAt"].is_string(), "{status}");
    let volumes = ["data", "disk"].map(|claim| scene.volume_of(claim));
    let metric = |volume| format!("mountwright_backup_last_success_timestamp_seconds{{persistentvolume=\"{volume}\"}}");
    eventually("the metric", || {
        let page = scene.metrics()?;
        ensure!(volumes.iter().all(|volume| page.contains(&metric(volume))), "{page}");
        Ok(())
    });

    // Another namespace gets nothing of it, even if it may use the repository and knows the id.
    let url = format!("s3:{}/backups", minio.url);
    let both =
        json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": [scene.name, "backed-up-other"]});
    scene.repository(json!({"url": url, "allowedNamespaces": {"matchExpressions": [both]}}));
    let other = scene.beside("backed-up-other");
    let first = scene.await_backup("first")["backupId"].take();
    other.put(other.backup("stolen", json!({"repository": scene.name, "backupId": first})));
    other.put(other.claim_on("node1", "stolen", "32Mi", from_backup("stolen")));
    other.await_warning("stolen", &["not among this namespace's backups"]);
    let visible = scene.object("-A volumebackups,backupjobs,storedbackups,backuprepositories,events").unwrap();
    assert!(!visible.to_string().contains(&PASSWORD[..13]));
    other.run("delete volumebackups,pvc --all");

    scene.clear();
    scene.run("delete namespace backed-up --wait=false");
    let directory = scene.node("node1").reach("/srv/backed-up").unwrap();
    let manual = workspace::example("docs/backup-format.md").unwrap();
    let blocks = manual.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    scene.stock_restic(
        &url,
        &format!("NAMESPACE=backed-up\n{}", String::from_iter(blocks).replace("hello.txt", "kept")),
    );
    assert_eq!(tree::describe(&directory.join("restored/volume")).unwrap(), saved.0);
    assert_eq!(
        scene.node("node1").run(&["sh", "-c", "sha256sum < /srv/backed-up/restored/volume.img"]).unwrap().trim(),
        saved.1
    );
    assert_eq!(std::fs::read_to_string(directory.join("kept")).unwrap(), "precious\nmore\n");

    scene.run("wait --for=delete --timeout=3m namespace/backed-up");
    let said = scene.command_says("restore --repository=backed-up --all --yes --node=node1");
    assert!(said.contains("Done: 2 of 2"));
    eventually("the namespace's service account", || scene.api().apply(&pod));
    scene.await_pod("app");
    assert_eq!(contents(), saved);
    assert_eq!(scene.object("pvc/data").unwrap()["metadata"]["labels"], json!({"app.kubernetes.io/name": "shop"}));
    scene.clear();
    scene.clear_backups();
}

#[test]
#[ignore = "wide"]
fn a_tenant_rolls_back_and_an_operator_selects_erases_and_never_overwrites() {
    let scene = Scene::shared("selected");
    let _minio = scene.store();
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    scene.put(scene.stateful_set("app", scene.pod("app", &["data"], json!({}))["spec"].take()));
    scene.await_pod("app-0");
    scene.run("create role backer --verb=create,get,list,patch,delete --resource=volumebackups,volumerestores");
    scene.run("create rolebinding backer --role=backer --user=backer");
    scene.run("create rolebinding view --clusterrole=view --user=backer");
    let await_text = |text: &str| {
        eventually(text, || {
            ensure!(scene.exec(scene.name, "app-0", "cat /data/kept")?.trim() == text);
            Ok(())
        })
    };
    for name in ["older", "newer"] {
        scene.sh("app-0", &format!("echo {name} > /data/kept"));
        scene.await_answer(
            &format!("backup -n selected data --name={name} --repository=selected --as=backer"),
            0,
            &["is ready"],
        );
    }
    for forbidden in ["get backuprepositories", "get storedbackups", "get backupjobs", "-n mountwright get secrets"] {
        assert!(scene.try_run(&format!("{forbidden} --as=backer")).unwrap_err().to_string().contains("Forbidden"));
    }
    let uid = scene.run("get pvc data -o jsonpath={.metadata.uid}");
    scene.command_says("rollback -n selected data --backup=older --as=backer --yes");
    await_text("older");
    assert_eq!(scene.run("get pvc data -o jsonpath={.metadata.uid}"), uid);

    let restore = "restore --repository=selected -n selected data";
    scene.await_answer(&format!("{restore} --yes"), 1, &["is never overwritten"]);
    let listed = scene.operate_json("backups --repository=selected")["backups"].take();
    let [older, newer] = [0, 1].map(|at| ["id", "takenAt"].map(|key| listed[at][key].as_str().unwrap()));
    scene.await_answer(&format!("{restore} --name=beside --dry-run"), 0, &[newer[0]]);
    scene.await_answer(&format!("{restore} --name=beside --at={} --dry-run", older[1]), 0, &[older[0]]);
    assert!(scene.object("pvc/beside").is_err());

    // Deleting the object erases nothing.
    scene.run("delete volumebackup newer");
    scene.run("patch volumebackup older --as=backer --type=merge -p {\"spec\":{\"erase\":true}}");
    eventually("one backup to be left", || {
        ensure!(scene.stored_backups().len() == 1);
        Ok(())
    });
    scene.command_says("backups prune --repository=selected");
    scene.put(scene.backup("found", json!({"backupId": newer[0]})));
    assert_eq!(scene.read_restored("found", "beside", "cat kept"), "newer");
    scene.command_says(&format!("backups erase {} --repository=selected --yes", newer[0]));
    scene.await_answer("backups --repository=selected", 0, &["No backups"]);
    await_text("older");
    scene.clear_moves();
    scene.clear_backups();
}

#[test]
#[ignore = "wide"]
fn a_grown_volume_comes_back_with_more_files_than_a_new_one_of_its_size_could_have() {
    let scene = Scene::shared("crowded");
    let _minio = scene.store();
    scene.class(scene.name, json!({"allowVolumeExpansion": true}));
    let pod = scene.app_with_data(json!({"resources": {"requests": {"storage": "128Mi"}}}));
    scene.run("delete pod app");
    scene.resize("data", "512Mi");
    scene.await_size("data", "512Mi");
    scene.start(&pod);
    // A new ext4 of this size has 32,768 inodes.
    scene.sh("app", "cd /data; seq 40000 | xargs touch 2> /dev/null");
    scene.take_backup("b", "data");
    for (flags, size) in [("", "512Mi"), (" --size=64Mi", "64Mi")] {
        scene.run("delete pod/app pvc/data");
        scene.command_says(&format!("restore -n crowded data --repository=crowded --node=node2 --yes{flags}"));
        scene.recreate_and_read(&pod);
        assert_eq!(scene.sh("app", "ls /data | wc -l"), "40001");
        scene.await_size("data", size);
    }
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_backups_of_a_file_pool_with_and_without_reflinks() {
    let scene = Scene::alone("plain-instants");
    let pool = "/var/lib/mountwright/pools/reflinks";
    scene.on_host(&format!(
        "truncate -s 2G /srv/reflinks; mkfs.xfs -q /srv/reflinks; mount --mkdir -o loop /srv/reflinks {pool}"
    ));
    for (scene, filesystems) in [(&scene, &["ext4"][..]), (&scene.beside("reflinks"), &["ext4", "xfs", "raw"])] {
        let _minio = scene.store();
        filesystems.iter().for_each(|filesystem| scene.assert_backup_shows_one_instant(filesystem, "node2"));
        scene.await_no_view();
        scene.clear_backups();
    }
}
