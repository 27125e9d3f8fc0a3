//! What `openFiles: Keep` costs: its speed beside the bare client, its pause after a kill, and the front's memory.
//! The benchmark makes the calls itself, on the mount that a pod has.

mod memory;
mod pause;
mod speed;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use lab::{minio::Minio, wait_for, wait_until, workspace};
use rustix::fs::{Mode, OFlags, openat};
use serde_json::json;

use super::{
    NODE,
    claims::{Bench, SLEEPER},
    process::Process,
};

const BUCKET: &str = "front";
/// The backend of bindfs, on the node.
const DIRECTORY: &str = "/srv/bench-front";
/// Begins the command line of a front.
const FRONT: &str = "/.mountwright/shared/mountwright front ";

#[derive(Clone, Copy)]
enum Client<'a> {
    /// With the example's flags. MinIO has the bucket's objects in this directory.
    Rclone(&'a Minio, &'a Path),
    Bindfs,
}

/// A RemoteFilesystem on all of its client's backend, with a claim and a pod.
struct Mounted {
    name: String,
    claims: Vec<String>,
    pods: Vec<String>,
    /// The pod's `/data`, as the machine can reach it.
    path: PathBuf,
    root: File,
}

pub fn measure(bench: &Bench) -> Result<()> {
    speed::print_head();
    with_each_client(bench, |client| {
        let bare = Mounted::start(bench, client, "Fail")?;
        let kept = Mounted::start(bench, client, "Keep")?;
        speed::compare(client, &bare, &kept)?;
        bare.stop(bench)?;
        kept.stop(bench)
    })?;
    println!();
    // A new front, whose memory owes nothing to earlier work.
    let kept = Mounted::start(bench, Client::Bindfs, "Keep")?;
    memory::measure(bench, &kept)?;
    kept.stop(bench)?;
    remove_backend(bench)
}

/// The client's cache is empty, as it is for its start-up alone.
pub fn measure_pause(bench: &Bench) -> Result<()> {
    let mut pauses = Vec::new();
    with_each_client(bench, |client| {
        let bare = Mounted::start(bench, client, "Fail")?;
        pause::prepare(client, &bare)?;
        bare.stop(bench)?;
        let kept = Mounted::start(bench, client, "Keep")?;
        pauses.push(pause::measure(bench, client, &kept)?);
        kept.stop(bench)
    })?;
    pause::print(&pauses);
    remove_backend(bench)
}

fn with_each_client(bench: &Bench, measure: impl FnMut(Client) -> Result<()>) -> Result<()> {
    bench.cluster.import_image(lab::image::clients()?)?;
    let data = bench.cluster.dir().join(format!("minio-of-{}", std::process::id()));
    let minio = Minio::start_with(bench.cluster, "http", BUCKET, Some(&data))?;
    [Client::Rclone(&minio, &data.join(BUCKET)), Client::Bindfs].into_iter().try_for_each(measure)?;
    bench.cluster.kubectl(&["-n", "mountwright", "delete", "secret", "fail-rclone-keys", "keep-rclone-keys"]).map(drop)
}

fn remove_backend(bench: &Bench) -> Result<()> {
    bench.cluster.node(NODE).run(&["rm", "-rf", "--one-file-system", DIRECTORY]).map(drop)
}

impl Client<'_> {
    fn program(self) -> &'static str {
        match self {
            Self::Rclone(..) => "rclone",
            Self::Bindfs => "bindfs",
        }
    }

    /// Applies a RemoteFilesystem and a class of this name.
    fn apply(self, bench: &Bench, name: &str, open_files: &str) -> Result<()> {
        match self {
            Self::Rclone(minio, _) => {
                let example = minio.example("examples/remotes/rclone.yaml")?;
                let example = if open_files == "Keep" { workspace::keeping_open_files(&example) } else { example };
                let example = example
                    .replace(":s3:datasets", &format!(":s3:{BUCKET}"))
                    .replace("datasets", name)
                    .replace(", directory: PerClaim", "")
                    .replace("    secretName:", "    flushPeriodSeconds: 0\n    secretName:");
                bench.cluster.apply(&example)
            }
            Self::Bindfs => {
                let template = json!({"spec": {"containers": [{"name": "client", "volumeMounts": [{"name": "backend", "mountPath": "/backend"}]}],
                    "volumes": [{"name": "backend", "hostPath": {"path": DIRECTORY, "type": "DirectoryOrCreate"}}]}});
                let fuse = json!({"image": lab::image::CLIENTS, "command": ["bindfs", "-f", "/backend", "$(MOUNT_POINT)"],
                    "openFiles": open_files, "flushPeriodSeconds": 0, "podTemplate": template});
                bench.api.apply(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "RemoteFilesystem", "metadata": {"name": name},
                    "spec": {"allowedNamespaces": {}, "fuse": fuse}}))?;
                bench.api.apply(
                    &json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
                    "provisioner": "csi.mountwright.dev", "parameters": {"filesystem": name}}),
                )
            }
        }
    }
}

impl Mounted {
    fn start(bench: &Bench, client: Client, open_files: &str) -> Result<Self> {
        let name = format!("{}-{}", open_files.to_lowercase(), client.program());
        client.apply(bench, &name, open_files)?;
        let node = bench.cluster.node(NODE);
        let others = Process::all(&node, SLEEPER)?;
        let (claims, _) = bench.bind(&name, "10Gi", &[NODE])?;
        let (pods, _) = bench.start_pods(&claims[0], NODE, 1)?;
        let is_new = |process: &Process| others.iter().all(|other| other.0 != process.0);
        // The first is the pod's shell. A child of it looks the same until it has started its program.
        let process = wait_for("the pod's process", || Ok(Process::all(&node, SLEEPER)?.into_iter().find(is_new)))?;
        let path = process.0.join("root/data");
        Ok(Self { name, claims, pods, root: File::open(&path)?, path })
    }

    /// Opens a path within the mount. The way there through /proc would add to the time of each call.
    fn open(&self, path: &str, flags: OFlags) -> Result<File> {
        let opened = openat(&self.root, path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(0o644));
        Ok(opened.with_context(|| format!("cannot open {path} on {}", self.name))?.into())
    }

    /// Waits until the client's directory cache shows what another client has made.
    fn await_entry(&self, name: &str) -> Result<()> {
        wait_until(&format!("{name} to show on {}", self.name), || Ok(self.path.join(name).exists()))
    }

    fn stop(self, bench: &Bench) -> Result<()> {
        drop(self.root);
        bench.stop_pods(&self.pods)?;
        bench.release(&self.claims)?;
        wait_until("the helpers to go", || {
            Ok(!bench.cluster.kubectl(&["-n", "mountwright", "get", "pods", "-o", "name"])?.contains(&self.name))
        })?;
        bench.cluster.kubectl(&["delete", "storageclass,remotefilesystem", &self.name]).map(drop)
    }
}
