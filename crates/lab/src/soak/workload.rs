//! The soak's claims, each with a pod that writes to it.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{GROUP, NAMESPACE, Soak, records};
use crate::{image, wait_for};

const APPS: std::ops::RangeInclusive<usize> = 4..=7;
/// On no disk that the soak fills or cuts off.
const ACKS: &str = "/var/log/soak";
const STEP_MIB: u64 = 32;
const LARGEST_MIB: u64 = 512;

pub(super) struct App {
    pub(super) name: String,
    node: String,
    pub(super) class: &'static str,
    mib: u64,
    /// Counts its pods.
    life: usize,
}

impl App {
    fn pod_name(&self) -> String {
        format!("{}-{}", self.name, self.life)
    }

    fn pod(&self) -> Value {
        let container = json!({"name": "writer", "image": "busybox:lab", "command": ["sh", "-c", records::WRITER.replace('$', "$$")],
            "env": [{"name": "NAME", "value": self.name}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "acks", "mountPath": "/acks"}]});
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": self.name}},
            {"name": "acks", "hostPath": {"path": ACKS, "type": "DirectoryOrCreate"}}]);
        // A pod network would cost a guest more than the pod's own work.
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": NAMESPACE, "name": self.pod_name(), "labels": {"app": self.name}},
            "spec": {"hostNetwork": true, "nodeSelector": {"kubernetes.io/hostname": self.node}, "containers": [container], "volumes": volumes}})
    }
}

impl Soak {
    /// The directory behind the remote filesystem, which every node but a guest can reach.
    pub(super) fn backend(&self) -> String {
        format!("{}/backend", self.cluster.dir().display())
    }

    pub(super) fn surroundings(&self) -> Result<Vec<Value>> {
        let backend = self.backend();
        std::fs::create_dir(&backend)?;
        let class = |name: &str, parameters: Value| {
            json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": "csi.mountwright.dev",
                "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true, "parameters": parameters})
        };
        let ours = |kind: &str, name: &str, spec: Value| json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let template = json!({"spec": {"containers": [{"name": "client", "volumeMounts": [{"name": "backend", "mountPath": "/backend"}]}],
            "volumes": [{"name": "backend", "hostPath": {"path": backend}}]}});
        let fuse = json!({"image": image::CLIENTS, "command": ["bindfs", "-f", "/backend", "$(MOUNT_POINT)"], "flushPeriodSeconds": 0, "podTemplate": template});
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
            class("ext4", json!({})),
            class("xfs", json!({"csi.storage.k8s.io/fstype": "xfs"})),
            class("remote", json!({"filesystem": "soak", "directory": "PerClaim"})),
            ours("RemoteFilesystem", "soak", json!({"allowedNamespaces": {}, "fuse": fuse})),
        ];
        for (name, disk, thin) in
            [("thick", "/dev/scratch0", json!(null)), ("thin", "/dev/scratch1", json!({"pool": "pool"}))]
        {
            let lvm = json!({"volumeGroups": [format!("{GROUP}-{name}")], "devices": [disk], "thin": thin});
            let pool = self
                .guest
                .as_ref()
                .map(|guest| ours("StoragePool", name, json!({"nodes": [{"nodeNames": [guest], "lvm": lvm}]})));
            objects.extend(pool.into_iter().flat_map(|pool| [pool, class(name, json!({"pool": name}))]));
        }
        Ok(objects)
    }

    pub(super) fn classes(&self) -> &'static [&'static str] {
        if self.guest.is_some() { &["xfs", "ext4", "thick", "thin"] } else { &["xfs", "ext4", "remote", "xfs"] }
    }

    /// Makes one app of each class.
    pub(super) fn populate(&mut self) -> Result<()> {
        self.classes().iter().try_for_each(|class| self.create(class))
    }

    pub(super) fn change(&mut self) -> Result<()> {
        let (chosen, classes) = (self.rng.usize(..self.apps.len()), self.classes());
        let class = classes[self.rng.usize(..classes.len())];
        // Growing ext4 takes a capability that the machine may lack, and a guest has.
        let can_grow = |app: &App| !["ext4", "remote"].contains(&app.class) && app.mib < LARGEST_MIB;
        match self.rng.usize(..4) {
            0 if self.apps.len() < *APPS.end() => self.create(class),
            1 if self.apps.len() > *APPS.start() => self.delete(chosen),
            2 if can_grow(&self.apps[chosen]) => self.grow(chosen),
            _ => self.replace_pod(chosen),
        }
    }

    pub(super) fn put(&self, object: &Value) -> Result<()> {
        wait_for("the API server", || self.cluster.api().apply(object).map(Some))
    }

    fn remove(&self, what: &str) -> Result<()> {
        wait_for("the API server", || self.kubectl(&format!("delete {what} --wait=false --ignore-not-found")).map(Some))
            .map(drop)
    }

    pub(super) fn create(&mut self, class: &'static str) -> Result<()> {
        self.made += 1;
        let node = match (&self.guest, class) {
            (Some(guest), "thick" | "thin") => guest.clone(),
            // An NFS server is too much for an emulated node. Only a guest's power cut loses a pool's own cache.
            (Some(_), "ext4") => "node1".into(),
            _ => format!("node{}", self.rng.u8(1..=2)),
        };
        let app = App {
            name: format!("app{}", self.made),
            node,
            class,
            mib: if class == "xfs" { 300 } else { STEP_MIB },
            life: 0,
        };
        let metadata = json!({"namespace": NAMESPACE, "name": app.name, "labels": {"app": app.name}});
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": format!("{}Mi", app.mib)}}});
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}),
            app.pod(),
        ];
        if class == "ext4" {
            let spec = json!({"claimName": app.name, "clients": ["192.0.2.7"]});
            objects.push(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NFSShare", "metadata": metadata, "spec": spec}));
        }
        objects.iter().try_for_each(|object| self.put(object))?;
        self.note("create", &format!("{} of class {class} on {}", app.name, app.node));
        self.apps.push(app);
        Ok(())
    }

    /// A volume that is not mounted just now goes unchecked.
    fn delete(&mut self, index: usize) -> Result<()> {
        let app = self.apps.remove(index);
        if let Ok(verdict) = self.verify(&app) {
            verdict?;
        }
        self.remove(&format!("pods,pvc,nfsshares -l app={}", app.name))?;
        self.note("delete", &app.name);
        Ok(())
    }

    /// Kubernetes refuses this until the claim is bound.
    fn grow(&mut self, index: usize) -> Result<()> {
        let (name, mib) = (self.apps[index].name.clone(), self.apps[index].mib + STEP_MIB);
        let patch = json!({"spec": {"resources": {"requests": {"storage": format!("{mib}Mi")}}}});
        if self.kubectl(&format!("patch pvc {name} -p {patch}")).is_ok() {
            self.apps[index].mib = mib;
            self.note("grow", &format!("{name} to {mib}Mi"));
        }
        Ok(())
    }

    /// The new pod starts while the old one stops.
    fn replace_pod(&mut self, index: usize) -> Result<()> {
        self.remove(&format!("pod/{}", self.apps[index].pod_name()))?;
        self.apps[index].life += 1;
        self.put(&self.apps[index].pod())?;
        self.note("new pod", &self.apps[index].pod_name());
        Ok(())
    }

    /// Replaces the pods that kubelet has evicted or refused, as a workload's controller would.
    pub(super) fn revive(&mut self) -> Result<()> {
        let query = "pods --field-selector=status.phase!=Failed,status.phase!=Succeeded";
        let alive = wait_for("the API server", || self.get(query).map(Some))?;
        let names = Vec::from_iter(alive["items"].as_array().into_iter().flatten().map(|pod| &pod["metadata"]["name"]));
        let is_gone = |index: &usize| names.iter().all(|name| **name != self.apps[*index].pod_name());
        Vec::from_iter((0..self.apps.len()).filter(is_gone)).into_iter().try_for_each(|index| self.replace_pod(index))
    }

    fn acknowledgements(&self, app: &App) -> Result<String> {
        self.cluster.node(&app.node).run(&["cat", &format!("{ACKS}/{}", app.name)])
    }

    /// Fails unless the app has its size, its share serves, and it has written since `before`.
    pub(super) fn ensure_settled(&self, index: usize, before: &mut Option<usize>) -> Result<()> {
        let app = &self.apps[index];
        let size = self.get(&format!("pvc/{}", app.name))?["status"]["capacity"]["storage"].take();
        ensure!(size == format!("{}Mi", app.mib), "its claim has {size}");
        let shares = self.get(&format!("nfsshares -l app={}", app.name))?;
        let shares = shares["items"].as_array().into_iter().flatten();
        let ready = Vec::from_iter(shares.map(|share| &share["status"]["conditions"][0]["status"]));
        let expected = Vec::from_iter((app.class == "ext4").then_some("True"));
        ensure!(ready == expected, "its shares' readiness is {ready:?}, not {expected:?}");
        let mib: u64 = self
            .cluster
            .exec(NAMESPACE, &app.pod_name(), "echo $(($(stat -fc '%b * %S' /data) >> 20))")?
            .trim()
            .parse()?;
        let overhead = if app.class == "xfs" { 70 } else { 8 + app.mib / 8 };
        ensure!(mib + overhead >= app.mib, "its filesystem has only {mib} MiB");
        let written = self.acknowledgements(app)?.len();
        ensure!(written > *before.get_or_insert(written), "it does not write");
        Ok(())
    }

    /// The outer error says that the volume could not be read, and the inner that it has lost a record.
    pub(super) fn verify(&self, app: &App) -> Result<Result<usize>> {
        let acknowledgements = self.acknowledgements(app)?;
        let log = self.cluster.exec(
            NAMESPACE,
            &app.pod_name(),
            "names=$(ls /data) && case $names in *log*) cat /data/log;; esac",
        )?;
        Ok(records::verify(&app.name, &acknowledgements, &log))
    }

    /// Damages one acknowledged record, to show that the check can fail.
    pub fn plant_loss(&self) -> Result<()> {
        let app = self.apps.first().context("there is no volume")?;
        let number = self.acknowledgements(app)?.lines().next().context("nothing is acknowledged")?.to_owned();
        let script = format!(
            "at=$(awk '$3 == {number} {{ print at }} {{ at += length + 1 }}' /data/log | head -n 1); printf x | dd of=/data/log bs=1 seek=$at conv=notrunc"
        );
        self.cluster.exec(NAMESPACE, &app.pod_name(), &script).map(drop)
    }
}
