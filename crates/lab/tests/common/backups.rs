//! A scene's backups. Its repository has the scene's name, and allows only its namespace.

use std::path::PathBuf;

use anyhow::ensure;
use lab::minio::{Minio, ROOT};
use serde_json::{Value, json};

use super::{Scene, eventually, ledger::PAUSE, merged};

pub const API: &str = "mountwright.dev/v1alpha1";
pub const PASSWORD: &str = "correct horse 'battery\" $taple";
const HOME: &str = "/var/lib/kubelet/plugins/csi.mountwright.dev";

/// What a claim's spec needs to be filled from the VolumeBackup.
pub fn from_backup(name: &str) -> Value {
    json!({"dataSourceRef": {"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": name}})
}

impl Scene {
    /// Applies the repository's Secret, which has MinIO's keys unless `extra` has others.
    pub fn repository_secret(&self, extra: Value) {
        let keys = json!({"RESTIC_PASSWORD": PASSWORD, "AWS_ACCESS_KEY_ID": ROOT[0], "AWS_SECRET_ACCESS_KEY": ROOT[1]});
        self.put(json!({"apiVersion": "v1", "kind": "Secret", "stringData": merged(keys, extra),
            "metadata": {"namespace": "mountwright", "name": format!("{}-backups", self.name)}}));
    }

    pub fn repository(&self, mut spec: Value) {
        spec["secretName"] = json!(format!("{}-backups", self.name));
        if spec["allowedNamespaces"].is_null() {
            spec["allowedNamespaces"] = json!({"matchLabels": {"kubernetes.io/metadata.name": self.name}});
        }
        self.put(json!({"apiVersion": API, "kind": "BackupRepository", "metadata": {"name": self.name}, "spec": spec}));
    }

    /// Applies the Secret and the repository, and waits until that works.
    #[track_caller]
    pub fn open_repository(&self, spec: Value) {
        self.repository_secret(json!({}));
        self.repository(spec);
        self.await_repository("Available", "");
    }

    /// Starts a server with the bucket `backups`, and opens the repository there.
    #[track_caller]
    pub fn store(&self) -> Minio {
        let minio = Minio::start(self, "http", "backups").unwrap();
        self.open_repository(json!({"url": format!("s3:{}/backups", minio.url)}));
        minio
    }

    #[track_caller]
    pub fn await_repository(&self, reason: &str, words: &str) {
        eventually(&format!("the repository to say {reason} and {words:?}"), || {
            let found = self.object(&format!("backuprepository/{}", self.name))?;
            let ready = &found["status"]["conditions"][0];
            let is_current = ready["observedGeneration"] == found["metadata"]["generation"];
            ensure!(is_current && ready["reason"] == reason && ready["message"].to_string().contains(words), "{ready}");
            Ok(())
        });
    }

    pub fn backup(&self, name: &str, spec: Value) -> Value {
        json!({"apiVersion": API, "kind": "VolumeBackup", "metadata": {"namespace": self.name, "name": name},
            "spec": merged(json!({"repository": self.name}), spec)})
    }

    pub fn begin_backup(&self, name: &str, claim: &str) {
        self.put(self.backup(name, json!({"claimName": claim})));
    }

    /// Returns its status, once it has succeeded.
    #[track_caller]
    pub fn await_backup(&self, name: &str) -> Value {
        self.await_phase(&format!("volumebackup/{name}"), "Succeeded", "is in repository")
    }

    #[track_caller]
    pub fn take_backup(&self, name: &str, claim: &str) -> Value {
        self.begin_backup(name, claim);
        self.await_backup(name)
    }

    #[track_caller]
    pub fn await_failed_backup(&self, name: &str, reason: &str) {
        let status = self.await_phase(&format!("volumebackup/{name}"), "Failed", "");
        println!("{name}: {}", status["conditions"][0]["message"]);
        assert_eq!(status["conditions"][0]["reason"], reason, "{status}");
    }

    /// The specs of the repository's StoredBackups.
    pub fn stored_backups(&self) -> Vec<Value> {
        let specs = self.list("storedbackups").unwrap().into_iter().map(|mut stored| stored["spec"].take());
        specs.filter(|spec| spec["repository"] == self.name).collect()
    }

    /// Where the machine reaches a filesystem that a pod on a plain node has.
    pub fn reach(&self, pod: &str, claim: &str) -> PathBuf {
        let pod = self.object(&format!("pod/{pod}")).unwrap();
        let (uid, node) = (pod["metadata"]["uid"].as_str().unwrap(), pod["spec"]["nodeName"].as_str().unwrap());
        let path = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{}/mount", self.volume_of(claim));
        self.node(node).reach(&path).unwrap()
    }

    /// Runs a script on node1, in a pod that has restic, the repository's keys, and the node's `/srv/SCENE` as its
    /// directory. Nothing of Mountwright's runs there.
    pub fn start_stock_restic(&self, url: &str, script: &str) {
        let image = self.run(
            "-n mountwright get daemonset mountwright-agent -o jsonpath={.spec.template.spec.containers[0].image}",
        );
        let container = json!({"name": "main", "image": image, "imagePullPolicy": "Never", "workingDir": "/out",
            "command": ["sh", "-ec", script], "securityContext": {"privileged": true, "runAsUser": 0},
            "env": [{"name": "RESTIC_REPOSITORY", "value": url}], "envFrom": [{"secretRef": {"name": format!("{}-backups", self.name)}}],
            "volumeMounts": [{"name": "out", "mountPath": "/out"}]});
        self.put(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "mountwright", "name": format!("{}-stock", self.name),
                "labels": {"app.kubernetes.io/component": "helper"}},
            "spec": {"nodeName": "node1", "restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container],
                "volumes": [{"name": "out", "hostPath": {"path": format!("/srv/{}", self.name), "type": "DirectoryOrCreate"}}]}}));
    }

    /// Waits until that script has succeeded, and returns what it has said.
    #[track_caller]
    pub fn await_stock_restic(&self) -> String {
        let pod = format!("{}-stock", self.name);
        let phase = || self.try_run(&format!("-n mountwright get pod {pod} -o jsonpath={{.status.phase}}"));
        let ended = || Ok(Some(phase()?).filter(|phase| phase == "Succeeded" || phase == "Failed"));
        let (phase, said) = (lab::wait_for("restic", ended).unwrap(), self.run(&format!("-n mountwright logs {pod}")));
        self.run(&format!("-n mountwright delete pod {pod}"));
        assert_eq!(phase, "Succeeded", "{said}");
        said
    }

    #[track_caller]
    pub fn stock_restic(&self, url: &str, script: &str) -> String {
        self.start_stock_restic(url, script);
        self.await_stock_restic()
    }

    /// Waits until no node has a view, a socket or a loop device of a backup. It is for a test that is alone.
    #[track_caller]
    pub fn await_no_view(&self) {
        eventually("the views to go", || {
            for node in self.nodes().into_iter().filter(lab::Node::is_running) {
                let notes =
                    node.command("find").args(["backup-views", "backup-jobs"].map(|name| format!("{HOME}/{name}")));
                let left = notes.args(["-mindepth", "1"]).output()?.stdout;
                let devices = format!("{:?}", node.loop_devices()?);
                ensure!(left.is_empty() && !devices.contains("for-backup"), "{left} {devices}");
            }
            Ok(())
        });
    }

    /// Deletes the VolumeBackups and the repository, and waits until no object of theirs is left.
    #[track_caller]
    pub fn clear_backups(&self) {
        self.run("delete volumebackups --all");
        self.run(&format!("delete backuprepository {}", self.name));
        eventually("the repository's objects to go", || {
            let mut left = self.list("backupjobs,storedbackups")?;
            left.retain(|object| object["spec"]["repository"] == self.name);
            ensure!(left.is_empty(), "{left:#?}");
            Ok(())
        });
    }

    /// A volume on node2 is written throughout its backup, whose restore on this node must show one instant.
    /// `filesystem` is the claim's name too, and `raw` for none.
    pub fn assert_backup_shows_one_instant(&self, filesystem: &str, node: &str) {
        let is_raw = filesystem == "raw";
        let size = if filesystem == "xfs" { "300Mi" } else { "32Mi" };
        let class = format!("{}-{filesystem}", self.name);
        self.class(
            &class,
            json!({"parameters": {"csi.storage.k8s.io/fstype": if is_raw { "ext4" } else { filesystem }}}),
        );
        let mode = json!({"volumeMode": if is_raw { "Block" } else { "Filesystem" }});
        self.put(self.claim(filesystem, size, merged(mode.clone(), json!({"storageClassName": class}))));
        let ledger = self.ledger(filesystem, "node2");
        let writer = if is_raw { ledger.raw_pod_spec(filesystem, PAUSE) } else { ledger.pod_spec(filesystem, PAUSE) };
        self.start(&self.ledger_pod(filesystem, writer));
        ledger.await_round().unwrap();

        let before = ledger.acknowledged().unwrap();
        self.take_backup(filesystem, filesystem);
        let steps = before..=ledger.acknowledged().unwrap();
        let restored = format!("{filesystem}-restored");
        self.put(self.claim_on(node, &restored, size, merged(mode, from_backup(filesystem))));
        self.start_reader(&restored, &[&restored], is_raw);
        self.sh(&restored, &ledger.copy_judge(&format!("/{restored}"), &steps));
        // The scene's own class names no filesystem.
        assert_eq!(self.local_volume_of(&restored)["spec"]["filesystem"], if is_raw { "none" } else { filesystem });
        ledger.await_round().unwrap();
        assert_eq!(ledger.errors().unwrap(), "");
        self.clear();
    }
}
