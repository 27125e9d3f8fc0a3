//! A scene's remote filesystem: bindfs over a directory of node2, and a pod that mounts it in every way.

use anyhow::ensure;
use lab::{Node, wait_for};
use serde_json::{Value, json};

use super::{Scene, eventually, merged, until};

const ALL_GOOD: &str = "data data inner file config";

impl Scene {
    pub fn backend(&self) -> String {
        format!("/srv/{}", self.name)
    }

    pub fn host(&self) -> Node {
        self.node("node2")
    }

    #[track_caller]
    pub fn on_host(&self, script: &str) -> String {
        self.host().run(&["sh", "-ec", script]).unwrap().trim().to_owned()
    }

    /// Applies a RemoteFilesystem of the scene's name, whose client sees the backend at the same path.
    pub fn filesystem(&self, extra_fuse: Value) {
        let backend = self.backend();
        let container = json!({"name": "client", "volumeMounts": [{"name": "backend", "mountPath": backend}]});
        let volume = json!({"name": "backend", "hostPath": {"path": backend, "type": "DirectoryOrCreate"}});
        let fuse = json!({"image": lab::image::CLIENTS, "command": ["bindfs", "-f", backend, "$(MOUNT_POINT)"], "flushPeriodSeconds": 0,
            "podTemplate": {"spec": {"containers": [container], "volumes": [volume]}}});
        let spec = json!({"allowedNamespaces": {}, "fuse": merged(fuse, extra_fuse)});
        self.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "RemoteFilesystem", "metadata": {"name": self.name}, "spec": spec}));
    }

    /// Makes a class on the filesystem, and a claim of it.
    pub fn remote_claim(&self, name: &str, directory: Option<&str>) {
        let class = format!("{}-{name}", self.name);
        let parameters = directory
            .map_or(json!({"filesystem": self.name}), |kind| json!({"filesystem": self.name, "directory": kind}));
        self.put(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": class}, "provisioner": "csi.mountwright.dev", "parameters": parameters}));
        self.put(self.claim(name, "1Gi", json!({"storageClassName": class, "accessModes": ["ReadWriteMany"]})));
    }

    /// Makes a PersistentVolume `SCENE-NAME` with this source, and a claim of it.
    pub fn static_claim(&self, name: &str, csi: Value) {
        let volume = format!("{}-{name}", self.name);
        let modes = ["ReadWriteMany"];
        let spec = json!({"accessModes": modes, "capacity": {"storage": "1Gi"}, "csi": csi});
        self.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}));
        self.put(self.claim(name, "1Gi", json!({"storageClassName": "", "volumeName": volume, "accessModes": modes})));
    }

    pub fn pod_on_host(&self, name: &str, claims: &[&str]) -> Value {
        self.pod(name, claims, json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}}))
    }

    /// Makes what the five mounts show.
    pub fn fill_backend(&self) {
        let backend = self.backend();
        self.on_host(&format!("mkdir -p {backend}/sub {backend}/conf; cd {backend}; echo data > f; echo inner > sub/f; echo file > one; chmod -R a+rwX .; sync -f ."));
        self.run("create configmap conf --from-literal=f=config");
    }

    /// Fills the backend, and makes the claim `data` on all of it.
    pub fn prepare_backend(&self, extra_fuse: Value) {
        self.fill_backend();
        self.filesystem(extra_fuse);
        self.remote_claim("data", None);
    }

    /// An unprivileged pod with a plain, a read-only and two subPath mounts, and a ConfigMap inside.
    pub fn five_mounts(&self, name: &str) -> Value {
        let mut pod = self.pod_on_host(name, &["data"]);
        pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "conf", "configMap": {"name": "conf"}}));
        pod["spec"]["containers"][0]["volumeMounts"] = json!([
            {"name": "data", "mountPath": "/data"},
            {"name": "data", "mountPath": "/ro", "readOnly": true},
            {"name": "data", "mountPath": "/sub", "subPath": "sub"},
            {"name": "data", "mountPath": "/file", "subPath": "one"},
            {"name": "conf", "mountPath": "/data/conf"},
        ]);
        pod
    }

    #[track_caller]
    pub fn await_five_mounts(&self, pod: &str) {
        eventually("all five mounts to work", || {
            let script = "stat -f /data /ro /sub /file >/dev/null && echo $(cat /data/f /ro/f /sub/f /file /data/conf/f) && touch /data/w && ! touch /ro/w 2>/dev/null";
            let read = self.exec(self.name, pod, script)?;
            ensure!(read.trim() == ALL_GOOD, "{read}");
            Ok(())
        });
    }

    /// The names of the helpers of the scene's filesystem.
    pub fn helpers(&self) -> Vec<String> {
        let pods = self.list("-n mountwright pods").unwrap();
        let names = pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str());
        names.filter(|name| name.starts_with(&format!("mountwright-{}-", self.name))).map(String::from).collect()
    }

    /// The status of the scene's filesystem, as text.
    pub fn filesystem_status(&self) -> anyhow::Result<String> {
        Ok(self.object(&format!("remotefilesystem/{}", self.name))?["status"].to_string())
    }

    #[track_caller]
    pub fn await_filesystem(&self, text: &str) {
        eventually(&format!("the filesystem to say {text}"), || {
            let status = self.filesystem_status()?;
            ensure!(status.contains(text), "{status}");
            Ok(())
        });
    }

    #[track_caller]
    pub fn edit_fuse(&self, fields: Value) {
        let patch = json!({"spec": {"fuse": fields}}).to_string();
        self.kubectl(&["patch", "remotefilesystem", self.name, "--type=merge", "-p", &patch]).unwrap();
    }

    /// Waits until the controller has heard of the filesystem's last edit. Before that, it makes helpers as they were.
    #[track_caller]
    pub fn await_edit(&self) {
        until("the controller to hear of the edit", || {
            let filesystem = self.object(&format!("remotefilesystem/{}", self.name))?;
            Ok(filesystem["status"]["conditions"][0]["observedGeneration"] == filesystem["metadata"]["generation"])
        });
    }

    /// How many repairs and planned swaps have been reported on the pod.
    pub fn replacements(&self, pod: &str) -> usize {
        self.await_repairs(pod, 0).len() + self.await_swaps(pod, 0).len()
    }

    /// The id of the scene's client on the node.
    pub fn client(&self) -> String {
        wait_for("the client", || {
            Ok(self
                .host()
                .run(&["pgrep", "-n", "-f", &format!("^[a-z0-9]+ .*{} /.mountwright/mounts", self.backend())])?
                .lines()
                .next()
                .map(String::from))
        })
        .unwrap()
    }

    pub fn signal_client(&self, signal: &str) {
        self.host().run(&["kill", "-s", signal, &self.client()]).unwrap();
    }

    /// How many mounts of the backend the node has, and how many mounts in all the pod's container has.
    pub fn mount_counts(&self, pod: &str) -> (usize, usize) {
        let on_node = self.host().mounts().unwrap().iter().filter(|mount| mount.source == self.backend()).count();
        (on_node, self.sh(pod, "cat /proc/mounts").lines().count())
    }

    #[track_caller]
    pub fn await_mount_counts(&self, pod: &str, expected: &(usize, usize)) {
        eventually(&format!("the mount counts {expected:?}"), || {
            let found = self.mount_counts(pod);
            ensure!(found == *expected, "{found:?}");
            Ok(())
        });
    }

    /// Looks under the mounts of the container whose command line has this word.
    #[track_caller]
    pub fn assert_nothing_under_the_mounts(&self, word: &str) {
        let look =
            "mkdir /peek; mount --bind / /peek; ls /peek/bin/sh; find /peek/data /peek/sub -mindepth 1; umount /peek";
        assert_eq!(
            self.on_host(&format!("nsenter -m -t $(pgrep -o -f '^sh -c .*{word}') /bin/sh -ec '{look}'")),
            "/peek/bin/sh"
        );
    }

    /// Waits until that many repairs have been reported on the pod.
    #[track_caller]
    pub fn await_repairs(&self, pod: &str, count: usize) -> Vec<String> {
        self.await_events(pod, "MountRepaired", count)
    }

    #[track_caller]
    pub fn await_swaps(&self, pod: &str, count: usize) -> Vec<String> {
        self.await_events(pod, "MountSwapped", count)
    }

    /// Deletes the pods and claims, and waits until their helpers and mounts have gone too.
    #[track_caller]
    pub fn clear_remote(&self) {
        self.clear();
        eventually("the helper and its mounts to go", || {
            let helpers = self.helpers();
            ensure!(helpers.is_empty(), "{helpers:?}");
            let mounts = self.host().mounts()?;
            ensure!(mounts.iter().all(|mount| mount.source != self.backend()), "{mounts:#?}");
            Ok(())
        });
    }
}
