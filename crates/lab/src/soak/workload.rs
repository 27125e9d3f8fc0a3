//! The soak's claims, each with a pod that writes to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{BUCKET, GROUP, NAMESPACE, PATIENCE, POOL, SELECTED_NODE, Soak, witness::is_unhealthy};
use crate::ledger::{Ledger, Mode, Verdict};
use crate::{image, minio, wait_for, wait_within};

const APPS: std::ops::RangeInclusive<usize> = 4..=7;
/// Between two steps of a ledger. An hour of them fits on the smallest volume.
const PAUSE: Duration = Duration::from_millis(400);
/// How long a deletion waits to judge its volume first.
const LAST_LOOK: Duration = Duration::from_secs(2);
const STEP_MIB: u64 = 32;
const LARGEST_MIB: u64 = 512;
/// The class of the ReadWriteMany claims, whose volumes are on node1 and whose pods are on the guest.
const SHARED: &str = "shared";
/// The class and the RemoteFilesystem with `openFiles: Keep`. Its client has the backend at a path of this name.
pub(super) const KEEP: &str = "keep";

pub(super) struct App {
    pub(super) name: String,
    pub(super) ledger: Ledger,
    pub(super) class: &'static str,
    pub(super) mib: u64,
    /// What its pod's spec needs to follow its volume to another node.
    pub(super) roaming: Option<Value>,
    /// Counts its pods.
    life: usize,
}

impl App {
    fn pod_name(&self) -> String {
        format!("{}-{}", self.name, self.life)
    }

    fn pod(&self) -> Value {
        let mut spec = self.ledger.pod_spec(&self.name, PAUSE);
        for (field, value) in self.roaming.iter().filter_map(Value::as_object).flatten() {
            spec[field] = value.clone();
        }
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": NAMESPACE, "name": self.pod_name(), "labels": {"app": self.name}},
            "spec": spec})
    }

    pub(super) fn is_remote(&self) -> bool {
        ["remote", "bucket", KEEP].contains(&self.class)
    }

    /// How its ledger writes, from its first check on.
    fn mode(&self) -> Mode {
        if self.class == KEEP { Mode::Hold } else { Mode::Write }
    }
}

impl Soak {
    /// The directory behind the filesystems of bindfs, which every node but a guest can reach.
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
        let bindfs = |path: &str, open_files: &str| {
            let template = json!({"spec": {"containers": [{"name": "client", "volumeMounts": [{"name": "backend", "mountPath": path}]}],
                "volumes": [{"name": "backend", "hostPath": {"path": backend}}]}});
            let fuse = json!({"image": image::CLIENTS, "command": ["bindfs", "-f", path, "$(MOUNT_POINT)"], "openFiles": open_files,
                "flushPeriodSeconds": 0, "podTemplate": template});
            json!({"allowedNamespaces": {}, "fuse": fuse})
        };
        let options = format!("-oallow_other,use_path_request_style,url={}", self.minio.url);
        let s3fs = json!({"image": image::CLIENTS, "command": ["s3fs", BUCKET, "$(MOUNT_POINT)", "-f", options], "secretName": "bucket", "flushPeriodSeconds": 0});
        let keys = json!({"AWS_ACCESS_KEY_ID": minio::ROOT[0], "AWS_SECRET_ACCESS_KEY": minio::ROOT[1]});
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "mountwright", "name": "bucket"}, "stringData": keys}),
            class("bucket", json!({"filesystem": "bucket", "directory": "PerClaim"})),
            ours("RemoteFilesystem", "bucket", json!({"allowedNamespaces": {}, "fuse": s3fs})),
            class(SHARED, json!({"csi.storage.k8s.io/fstype": "xfs"})),
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
            class("ext4", json!({})),
            class("xfs", json!({"csi.storage.k8s.io/fstype": "xfs"})),
            class("remote", json!({"filesystem": "soak", "directory": "PerClaim"})),
            ours("RemoteFilesystem", "soak", bindfs("/backend", "Fail")),
            class(KEEP, json!({"filesystem": KEEP, "directory": "PerClaim"})),
            ours("RemoteFilesystem", KEEP, bindfs(&format!("/{KEEP}"), "Keep")),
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
        match self.guest {
            Some(_) => &["xfs", "ext4", "thick", "thin", SHARED, "bucket", KEEP],
            None => &["xfs", "ext4", "remote", "bucket", KEEP],
        }
    }

    /// The scheduler warns of a pod that comes before its class has room on its node.
    pub(super) fn offers_room(&self) -> Result<bool> {
        let list = self.cluster.api().get("-n mountwright csistoragecapacities")?;
        let offers = || list["items"].as_array().into_iter().flatten().filter(|offer| offer["capacity"] != "0");
        Ok(self.classes().iter().all(|class| {
            let nodes = if ["thick", "thin"].contains(class) { 1 } else { 2 };
            offers().filter(|offer| offer["storageClassName"] == *class).count() == nodes
        }))
    }

    /// Makes one app of each class.
    pub(super) fn populate(&mut self) -> Result<()> {
        self.classes().iter().try_for_each(|class| self.create(class))
    }

    pub(super) fn change(&mut self) -> Result<()> {
        let chosen = self.rng.usize(..self.apps.len());
        let classes = self.classes();
        let class = classes[self.rng.usize(..classes.len())];
        // Growing ext4 takes a capability that the machine may lack, and a guest has.
        let can_grow = |app: &App| app.class != "ext4" && !app.is_remote() && app.mib < LARGEST_MIB;
        let app = &self.apps[chosen];
        match self.rng.usize(..4) {
            0 if self.apps.len() < *APPS.end() => self.create(class),
            1 if self.apps.len() > *APPS.start() && !self.is_being_copied(&app.name) => self.delete(chosen),
            2 if can_grow(app) && !self.is_being_cloned(&app.name) => self.grow(chosen),
            _ => self.replace_pod(chosen),
        }
    }

    pub(super) fn put(&self, object: &Value) -> Result<()> {
        wait_for("the API server", || self.cluster.api().apply(object).map(Some))
    }

    pub(super) fn remove(&self, what: &str) -> Result<()> {
        wait_for("the API server", || self.kubectl(&format!("delete {what} --wait=false --ignore-not-found")).map(Some))
            .map(drop)
    }

    fn await_bound(&self, claim: &str) -> Result<()> {
        wait_within(PATIENCE, &format!("claim {claim}"), || {
            Ok((self.get(&format!("pvc/{claim}"))?["status"]["phase"] == "Bound").then_some(()))
        })
    }

    pub(super) fn create(&mut self, class: &'static str) -> Result<()> {
        self.made += 1;
        let node = match (&self.guest, class) {
            (Some(guest), "thick" | "thin" | SHARED) => guest.clone(),
            // A helper is too much for an emulated node. Only a guest's power cut loses a pool's own cache.
            (Some(_), "ext4" | "bucket" | KEEP) => "node1".into(),
            _ => format!("node{}", self.rng.u8(1..=2)),
        };
        let name = format!("app{}", self.made);
        let ledger = Ledger { name: name.clone(), node: self.cluster.node(&node) };
        let roams = self.guest.is_none() && ["ext4", "xfs"].contains(&class);
        let app = App {
            roaming: roams.then(|| ledger.roam(&self.cluster)).transpose()?,
            ledger,
            name,
            class,
            mib: if ["xfs", SHARED].contains(&class) { 300 } else { STEP_MIB },
            life: 0,
        };
        let metadata = json!({"namespace": NAMESPACE, "name": app.name, "labels": {"app": app.name}});
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": format!("{}Mi", app.mib)}}});
        let mut claim =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec});
        if class == SHARED {
            claim["metadata"]["annotations"] = json!({SELECTED_NODE: "node1"});
            claim["spec"]["accessModes"] = json!(["ReadWriteMany"]);
        }
        self.put(&claim)?;
        // Until then, the scheduler complains that the pod does not want the claim's node.
        if class == SHARED && self.is_calm {
            self.await_bound(&app.name)?;
        }
        self.put(&app.pod())?;
        if class == "ext4" {
            let spec = json!({"claimName": app.name, "clients": ["192.0.2.7"]});
            self.put(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NFSShare", "metadata": metadata, "spec": spec}))?;
        }
        self.note("create", &format!("{} of class {class} on {node}", app.name));
        self.apps.push(app);
        Ok(())
    }

    /// A volume whose writer does not answer just now goes unchecked.
    fn delete(&mut self, index: usize) -> Result<()> {
        let app = self.apps.remove(index);
        // Its volume may be replaced while it is judged.
        let is_moving =
            self.get(&format!("volumemoves -l app={}", app.name)).is_ok_and(|list| list["items"] != json!([]));
        if !is_moving && let Ok(verdict) = self.verify(&app, LAST_LOOK) {
            verdict?;
        }
        self.remove(&format!("pods,pvc,nfsshares,volumemoves -l app={}", app.name))?;
        self.note("delete", &app.name);
        Ok(())
    }

    /// Kubernetes refuses this until the claim is bound.
    fn grow(&mut self, index: usize) -> Result<()> {
        let name = self.apps[index].name.clone();
        let mib = self.apps[index].mib + STEP_MIB;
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

    /// Fails unless the app has its size and no fault, its share serves, and it has written since `before`.
    pub(super) fn ensure_settled(&self, index: usize, before: &mut Option<u64>) -> Result<()> {
        let app = &self.apps[index];
        let claim = self.get(&format!("pvc/{}", app.name))?;
        let has_its_size = claim["status"]["capacity"]["storage"] == format!("{}Mi", app.mib);
        ensure!(has_its_size && !is_unhealthy(&claim), "its claim says {}", claim["status"]);
        let shares = self.get(&format!("nfsshares -l app={}", app.name))?;
        let shares = shares["items"].as_array().into_iter().flatten();
        let ready = Vec::from_iter(shares.map(|share| &share["status"]["conditions"][0]["status"]));
        let expected = Vec::from_iter((app.class == "ext4").then_some("True"));
        ensure!(ready == expected, "its shares' readiness is {ready:?}, not {expected:?}");
        if !app.is_remote() {
            let size = self.cluster.exec(NAMESPACE, &app.pod_name(), "echo $(($(stat -fc '%b * %S' /data) >> 20))")?;
            let mib: u64 = size.trim().parse()?;
            let overhead = if ["xfs", SHARED].contains(&app.class) { 70 } else { 8 + app.mib / 8 };
            ensure!(mib + overhead >= app.mib, "its filesystem has only {mib} MiB");
        }
        let written = app.ledger.acknowledged()?;
        ensure!(written > *before.get_or_insert(written), "it does not write: {}", app.ledger.describe()?);
        Ok(())
    }

    /// The CSI part of its PersistentVolume.
    pub(super) fn volume_of(&self, app: &App) -> Result<Value> {
        let claim = self.get(&format!("pvc/{}", app.name))?;
        ensure!(claim["status"]["phase"] == "Bound", "the claim is not bound");
        Ok(self.get(&format!("pv/{}", claim["spec"]["volumeName"].as_str().unwrap_or_default()))?["spec"]["csi"].take())
    }

    /// Judges the ledger by what the backend holds. An error says that this could not be read.
    pub(super) fn verify(&self, app: &App, patience: Duration) -> Result<Verdict> {
        let csi = self.volume_of(app)?;
        let volume = csi["volumeHandle"].as_str().unwrap_or_default();
        let ledger = &app.ledger;
        let node1 = self.cluster.node("node1");
        let verdict = ledger.set_within(patience, Mode::Rest).and_then(|()| match app.class {
            "remote" | KEEP => ledger.judge_directory(&node1, &format!("{}/{volume}", self.backend())),
            "bucket" => self.minio.judge(ledger, &format!("{BUCKET}/{volume}")),
            "thick" | "thin" => {
                let find = format!("$(lvs --noheadings -o lv_dm_path -S 'lv_name=~{volume}' | xargs)");
                ledger.judge_disk(&ledger.node, &find)
            }
            _ => {
                let node = self.cluster.node(csi["volumeAttributes"]["node"].as_str().context("it has no node")?);
                ledger.judge_disk(&node, &format!("{POOL}/{volume}.img"))
            }
        });
        ledger.ask_for(app.mode())?;
        verdict
    }

    /// Has a writer acknowledge a step that it does not take, to show that the check can fail.
    pub fn plant_loss(&self) -> Result<()> {
        self.apps.first().context("there is no volume")?.ledger.set(Mode::Withhold)
    }
}
