//! From the kill of a FUSE client until a file has been read through the new mount in every pod.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::wait_for;
use serde_json::json;

use super::{
    NODE,
    claims::{Bench, SLEEPER},
    median, milliseconds,
    process::Process,
};

const KILLS: usize = 15;
/// Lets the work after a repair end. A client that dies sooner after its start is restarted with a delay.
const PAUSE: Duration = Duration::from_millis(1200);
const PATIENCE: Duration = Duration::from_secs(30);
const CLIENTS: [&[&str]; 2] = [
    &["bindfs", "-f", "/backend", "$(MOUNT_POINT)"],
    &["rclone", "mount", "/backend", "$(MOUNT_POINT)", "--allow-other"],
];

pub fn measure(bench: &Bench) -> Result<()> {
    bench.cluster.import_image(lab::image::clients()?)?;
    println!("| Client | Pods | Its start-up | Kill to readable |\n|---|---|---|---|");
    for command in CLIENTS {
        let name = command[0];
        let template = json!({"spec": {"containers": [{"name": "client", "volumeMounts": [{"name": "backend", "mountPath": "/backend"}]}],
            "volumes": [{"name": "backend", "hostPath": {"path": "/srv/bench", "type": "DirectoryOrCreate"}}]}});
        let fuse =
            json!({"image": lab::image::CLIENTS, "command": command, "flushPeriodSeconds": 0, "podTemplate": template});
        bench.api.apply(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "RemoteFilesystem", "metadata": {"name": name}, "spec": {"allowedNamespaces": {}, "fuse": fuse}}))?;
        bench.api.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": "csi.mountwright.dev", "parameters": {"filesystem": name}}))?;
        let ((claim, _), mut pods) = (bench.bind(name, "1Gi", &[NODE])?, Vec::new());
        for count in [1, 50] {
            pods.extend(bench.start_pods(&claim[0], NODE, count - pods.len())?.0);
            let times = (0..KILLS).map(|_| kill_and_read(bench, name, count)).collect::<Result<_>>()?;
            println!(
                "| {name} | {count} | {:.0} ms | {:.0} ms |",
                start_up(bench, name, command, "file")?,
                median(times)
            );
        }
        bench.stop_pods(&pods)?;
        bench.release(&claim)?;
        bench.cluster.kubectl(&["delete", "storageclass,remotefilesystem", name])?;
    }
    Ok(())
}

fn kill_and_read(bench: &Bench, client: &str, pods: usize) -> Result<f64> {
    std::thread::sleep(PAUSE);
    let node = bench.cluster.node(NODE);
    let files = Vec::from_iter(Process::all(&node, SLEEPER)?.into_iter().map(|pod| pod.0.join("root/data/file")));
    ensure!(files.len() == pods, "found {} of {pods} pods", files.len());
    let dead = wait_for("the file", || Ok(Some(fs::metadata(&files[0])?.dev())))?;
    let process = Process::all(&node, client)?.pop().context("the client does not run")?;
    let began = Instant::now();
    process.kill()?;
    for path in &files {
        let is_repaired = |file: fs::File| {
            file.metadata().is_ok_and(|found| found.dev() != dead) && std::io::read_to_string(file).is_ok()
        };
        while !fs::File::open(path).is_ok_and(is_repaired) {
            ensure!(began.elapsed() < PATIENCE, "{} was not repaired", path.display());
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    Ok(milliseconds(began.elapsed()))
}

/// The client by itself, in its helper's container, from its being started until the file can be read on its mount.
pub fn start_up(bench: &Bench, filesystem: &str, command: &[&str], file: &str) -> Result<f64> {
    const SCRIPT: &str = r#"mkdir -p /tmp/alone; began=${EPOCHREALTIME/./}; "$@" & until [ -e "/tmp/alone/$0" ]; do :; done
        read -rn1 < "/tmp/alone/$0" || true
        echo $((${EPOCHREALTIME/./} - began)); umount /tmp/alone; wait"#;
    let helpers = bench.cluster.kubectl(&["-n", "mountwright", "get", "pods", "-o", "name"])?;
    let helper = helpers
        .lines()
        .find(|name| name.starts_with(&format!("pod/mountwright-{filesystem}-")))
        .context("no helper")?;
    let words = command.iter().map(|word| if *word == "$(MOUNT_POINT)" { "/tmp/alone" } else { word });
    let exec = ["-n", "mountwright", "exec", helper, "--", "bash", "-ec", SCRIPT, file];
    let exec = Vec::from_iter(exec.into_iter().chain(words));
    let once = |_| Ok(bench.cluster.kubectl(&exec)?.trim().parse::<f64>()? / 1000.0);
    Ok(median((0..KILLS).map(once).collect::<Result<_>>()?))
}
