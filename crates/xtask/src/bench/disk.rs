//! fio on a volume, and on a directory of the same kind of disk, by turns.

use anyhow::{Context, Result};
use lab::Node;
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, claims::Bench, median};

const RUNS: usize = 3;
/// Those that the benchmark's own cluster starts with.
const PLAIN_NODES: usize = 2;
const JOBS: [(&str, &str); 5] = [
    ("Sequential read, 1 MiB", "--rw=read --bs=1M --iodepth=4 --direct=1"),
    ("Sequential write, 1 MiB", "--rw=write --bs=1M --iodepth=4 --direct=1"),
    ("Random read, 4 KiB", "--rw=randread --bs=4k --iodepth=16 --direct=1"),
    ("Random write, 4 KiB", "--rw=randwrite --bs=4k --iodepth=16 --direct=1"),
    ("Write and fdatasync, 4 KiB", "--rw=write --bs=4k --fdatasync=1"),
];

pub fn of_files(bench: &Bench) -> Result<()> {
    lab::tools::ensure_fio()?;
    compare(bench, &bench.cluster.node(NODE), OUR_CLASS, "/srv")
}

pub fn of_lvm(bench: &Bench) -> Result<()> {
    let node = guest(bench)?;
    lvm_class(bench, &node, "bench-lvm", json!({"devices": ["/dev/scratch0"]}))?;
    node.run(&["sh", "-ec", "mkfs.ext4 -q /dev/scratch1; mkdir /srv/plain; mount /dev/scratch1 /srv/plain"])?;
    compare(bench, &node, "bench-lvm", "/srv/plain")
}

/// A guest gives a file volume the layer for snapshots. Its rival is the same loop device without that.
pub fn of_layer(bench: &Bench) -> Result<()> {
    let node = guest(bench)?;
    let script = "cd /srv; fallocate -l 1G bare.img; mkfs.ext4 -q -E nodiscard,assume_storage_prezeroed=1 bare.img
        mkdir bare; mount $(losetup --find --show --direct-io=on bare.img) bare";
    node.run(&["sh", "-ec", script])?;
    compare(bench, &node, OUR_CLASS, "/srv/bare")
}

/// The cluster's guest, which is added if it has none.
pub fn guest(bench: &Bench) -> Result<Node> {
    lab::tools::ensure_fio()?;
    bench.cluster.nodes().into_iter().nth(PLAIN_NODES).map_or_else(|| bench.cluster.add_guest(), Ok)
}

/// Makes a pool, a volume group and a class of this name.
pub fn lvm_class(bench: &Bench, node: &Node, name: &str, mut lvm: Value) -> Result<()> {
    lvm["volumeGroups"] = json!([name]);
    let entry = json!({"nodeNames": [node.name()], "lvm": lvm});
    bench.api.apply(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "StoragePool", "metadata": {"name": name}, "spec": {"nodes": [entry]}}))?;
    bench.api.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": "csi.mountwright.dev", "parameters": {"pool": name}}))?;
    bench.cluster.kubectl(&["wait", "--for=condition=Ready", "--timeout=5m", &format!("storagepool/{name}")]).map(drop)
}

/// Where the node has the claim's volume, which a pod must be using.
pub fn mount_point(bench: &Bench, node: &Node, claim: &str) -> Result<String> {
    let volume = bench.volume_of(claim)?;
    let mut targets = node.mounts()?.into_iter().map(|mount| mount.target.display().to_string());
    targets.find(|target| target.contains(&volume)).context("the volume is not mounted")
}

/// The one job in fio's report, which may follow its notes.
pub fn job_of(report: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&report[report.find('{').unwrap_or(0)..])?["jobs"][0].take())
}

fn compare(bench: &Bench, node: &Node, class: &str, plain: &str) -> Result<()> {
    let (claim, _) = bench.bind(class, "1Gi", &[node.name()])?;
    let (pods, _) = bench.start_pods(&claim[0], node.name(), 1)?;
    let mounted = mount_point(bench, node, &claim[0])?;
    println!("| Class {class} | Its disk, IOPS | The volume | Ratio |\n|---|---|---|---|");
    for (title, options) in JOBS {
        let mut samples = [Vec::new(), Vec::new()];
        for (index, directory) in (0..RUNS).flat_map(|_| [plain, &mounted].into_iter().enumerate()) {
            let fio = node.command("fio").args([
                "--name=bench",
                "--size=256M",
                "--runtime=2",
                "--time_based",
                "--ioengine=libaio",
            ]);
            let fio = fio.args(["--output-format=json", "--directory", directory]).args(options.split(' '));
            let job = job_of(&fio.run()?)?;
            samples[index].push(["read", "write"].iter().filter_map(|way| job[way]["iops"].as_f64()).sum());
        }
        let [disk, ours] = samples.map(median);
        println!("| {title} | {disk:.0} | {ours:.0} | {:.2} |", ours / disk);
    }
    node.run(&["rm", &format!("{plain}/bench.0.0")])?;
    bench.stop_pods(&pods)?;
    bench.release(&claim).map(drop)
}
