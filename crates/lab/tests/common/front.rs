//! A scene's filesystem with `openFiles: Keep`, on node2: its client, its front and its backend.

use anyhow::{Context, Result, ensure};
use lab::{Node, wait_for, workspace};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    Scene,
    bucket::{Bucket, Client},
    eventually, merged, until,
};

pub struct Fronted<'a> {
    pub scene: &'a Scene,
    /// With bindfs there is none, and the backend is [`Scene::backend`].
    bucket: Option<Bucket<'a>>,
}

impl Scene {
    /// Makes bindfs over the backend of [`Self::five_mounts`], and the claim `data`.
    pub fn fronted_bindfs(&self, extra_fuse: Value) -> Fronted<'_> {
        self.prepare_backend(merged(json!({"openFiles": "Keep"}), extra_fuse));
        Fronted { scene: self, bucket: None }
    }

    /// The same with these flags, and a path to the backend that leads through its directory `gate`.
    /// That is what [`Fronted::keep_client_away`] needs.
    pub fn gated_bindfs(&self, flags: &[&str], extra_fuse: Value) -> Fronted<'_> {
        let source = format!("{}/gate/..", self.backend());
        self.on_host(&format!("mkdir -p {}/gate", self.backend()));
        let command = [&["bindfs", "-f"], flags, &[&source, "$(MOUNT_POINT)"]].concat();
        self.fronted_bindfs(merged(json!({"command": command}), extra_fuse))
    }

    /// Applies the client's example with `credentials: Swap`, and makes the claim `data`.
    pub fn fronted_bucket(&self, client: Client, extra_fuse: Value) -> Fronted<'_> {
        let example = workspace::keeping_open_files(&workspace::example(client.example()).unwrap());
        let bucket = self.bucket_from(&example, client, &[]);
        self.edit_fuse(merged(json!({"credentials": "Swap", "flushPeriodSeconds": 0}), extra_fuse));
        self.await_edit();
        Fronted { scene: self, bucket: Some(bucket) }
    }

    /// The names of the pods of the scene's fronts.
    pub fn fronts(&self) -> Vec<String> {
        let pods = self.list("-n mountwright pods").unwrap();
        let names = pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str());
        names.filter(|name| name.starts_with(&format!("mountwright-front-{}-", self.name))).map(String::from).collect()
    }

    /// The container's line of mountinfo for `/data`. It begins with the mount's id and its device.
    #[track_caller]
    pub fn data_mount(&self, pod: &str) -> String {
        self.sh(pod, "grep ' /data ' /proc/self/mountinfo")
    }

    /// Deletes the one helper of the scene's client, and waits until another has taken its place.
    #[track_caller]
    pub fn renew_helper(&self) {
        let old = self.helpers().remove(0);
        self.run(&format!("-n mountwright delete pod {old} --wait=false"));
        self.await_only_other_helper(&old);
    }

    #[track_caller]
    pub fn await_only_other_helper(&self, old: &str) {
        eventually("the old helper to go", || {
            let helpers = self.helpers();
            ensure!(helpers.len() == 1 && helpers[0] != old, "{helpers:?} {}", self.filesystem_status()?);
            Ok(())
        });
    }
}

impl<'a> Fronted<'a> {
    pub fn bucket(&self) -> &Bucket<'a> {
        self.bucket.as_ref().expect("bindfs has no bucket")
    }

    pub fn has_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    /// A file of the claim `data`, as the backend has it.
    pub fn stored(&self, name: &str) -> Result<String> {
        match &self.bucket {
            Some(bucket) => bucket.read(name),
            None => self.scene.host().run(&["cat", &format!("{}/{name}", self.scene.backend())]),
        }
    }

    #[track_caller]
    pub fn await_stored(&self, name: &str, expected: &str) {
        eventually(&format!("the backend to have {name}"), || {
            let found = self.stored(name)?;
            ensure!(found == expected, "it has {} bytes, not {}, and begins {found:.80}", found.len(), expected.len());
            Ok(())
        });
    }

    /// A node, and its directory that has all of the claim `data` as the backend has it now.
    pub fn all_stored(&self) -> (Node, String) {
        match &self.bucket {
            Some(bucket) => {
                let copy = bucket.minio.download(&bucket.place_of("data"), self.scene.name).unwrap();
                (self.scene.node("node1"), copy)
            }
            None => (self.scene.host(), self.scene.backend()),
        }
    }

    /// The ids of the node's processes whose command line matches.
    fn processes(&self, pattern: &str) -> Result<Vec<String>> {
        let found = self.scene.host().command("pgrep").args(["-f", pattern]).output()?;
        Ok(found.stdout.lines().map(String::from).collect())
    }

    #[track_caller]
    fn signal(&self, pattern: &str, signal: &str) {
        let host = self.scene.host();
        let id = wait_for(pattern, || host.run(&["pgrep", "-o", "-f", pattern]).map(Some)).unwrap();
        host.run(&["kill", "-s", signal, id.trim()]).unwrap();
    }

    fn client_pattern(&self) -> String {
        format!("^(bindfs .*/srv/|rclone mount :s3:|s3fs ){}[ /]", self.scene.name)
    }

    /// As the controller names the one client of a filesystem on a node. It is needed after the client has gone too.
    fn client_name(&self) -> String {
        Sha256::digest(self.scene.name)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn front_pattern(&self) -> String {
        format!("^/.mountwright/shared/mountwright front --client=front-{} ", self.client_name())
    }

    #[track_caller]
    pub fn signal_client(&self, signal: &str) {
        self.signal(&self.client_pattern(), signal);
    }

    #[track_caller]
    pub fn kill_front(&self) {
        self.signal(&self.front_pattern(), "KILL");
    }

    /// The entries of the StorageNode's `status.remotes` that are the scene's.
    fn reports(&self) -> Result<Vec<Value>> {
        let mut node = self.scene.object("storagenode/node2")?;
        let mut reports: Vec<Value> = serde_json::from_value(node["status"]["remotes"].take())?;
        let client = self.client_name();
        reports.retain(|report| report["name"].as_str().is_some_and(|name| name.ends_with(&client)));
        Ok(reports)
    }

    /// What the StorageNode says of the front.
    pub fn report(&self) -> Result<Value> {
        let reports = self.reports()?;
        let report = reports.iter().map(|report| &report["front"]).find(|front| front.is_object());
        report.cloned().with_context(|| format!("no front is in {reports:?}"))
    }

    #[track_caller]
    pub fn pauses(&self) -> u64 {
        wait_for("the front's report", || Ok(self.report()?["pauses"].as_u64())).unwrap()
    }

    #[track_caller]
    pub fn await_pauses(&self, least: u64) {
        eventually(&format!("{least} new clients to have taken over"), || {
            let report = self.report()?;
            ensure!(report["pauses"].as_u64() >= Some(least), "{report} {}", self.scene.filesystem_status()?);
            Ok(())
        });
    }

    /// Kills the client, and waits until the front reports that the next has taken over.
    #[track_caller]
    pub fn crash_client(&self) {
        let before = self.pauses();
        self.signal_client("KILL");
        self.await_pauses(before + 1);
    }

    /// Kills the client of [`Scene::gated_bindfs`]. No other can start until [`Self::let_client_return`].
    #[track_caller]
    pub fn keep_client_away(&self) {
        self.scene.on_host(&format!("rmdir {}/gate", self.scene.backend()));
        self.signal_client("KILL");
    }

    #[track_caller]
    pub fn let_client_return(&self) {
        self.scene.on_host(&format!("mkdir {}/gate", self.scene.backend()));
    }

    /// Deletes the pods, and waits until the client has uploaded everything and has gone.
    #[track_caller]
    pub fn stop_pods(&self) {
        self.scene.run("delete pods --all --timeout=3m");
        until("the helpers to go", || Ok(self.scene.helpers().is_empty()));
    }

    /// Deletes the pods and claims, and waits until nothing is left of the client and the front.
    #[track_caller]
    pub fn clear(&self) {
        self.scene.clear_remote();
        self.await_nothing_on_the_node();
    }

    /// Waits until the client and the front have no pod, process, mount or status.
    #[track_caller]
    pub fn await_nothing_on_the_node(&self) {
        let scene = self.scene;
        let client = self.client_name();
        eventually("the client and the front to go", || {
            let pods = [scene.helpers(), scene.fronts()].concat();
            ensure!(pods.is_empty(), "{pods:?}");
            let processes = self.processes(&format!("{}|{}", self.client_pattern(), self.front_pattern()))?;
            ensure!(processes.is_empty(), "the processes {processes:?} are left");
            let mut mounts = scene.host().mounts()?;
            mounts.retain(|mount| mount.source == scene.backend() || mount.target.to_string_lossy().contains(&client));
            ensure!(mounts.is_empty(), "{mounts:#?}");
            let reports = self.reports()?;
            ensure!(reports.is_empty(), "{reports:#?}");
            Ok(())
        });
    }
}
