//! fio on a volume, and on a directory of the same kind of disk, by turns.

use anyhow::{Context, Result};
use lab::Node;
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, claims::Bench, median};

const RUNS: usize = 3;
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
    lab::tools::ensure_fio()?;
    let node = bench.cluster.add_guest()?;
    let entry = json!({"nodeNames": [node.name()], "lvm": {"volumeGroups": ["bench"], "devices": ["/dev/scratch0"]}});
    bench.api.apply(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "StoragePool", "metadata": {"name": "bench-lvm"}, "spec": {"nodes": [entry]}}))?;
    bench.api.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "bench-lvm"}, "provisioner": "csi.mountwright.dev", "parameters": {"pool": "bench-lvm"}}))?;
    bench.cluster.kubectl(&["wait", "--for=condition=Ready", "--timeout=5m", "storagepool/bench-lvm"])?;
    node.run(&["sh", "-ec", "mkfs.ext4 -q /dev/scratch1; mkdir /srv/plain; mount /dev/scratch1 /srv/plain"])?;
    compare(bench, &node, "bench-lvm", "/srv/plain")
}

fn compare(bench: &Bench, node: &Node, class: &str, plain: &str) -> Result<()> {
    let (claim, _) = bench.bind(class, "1Gi", &[node.name()])?;
    let ((pods, _), volume) = (bench.start_pods(&claim[0], node.name(), 1)?, bench.volume_of(&claim[0])?);
    let mut targets = node.mounts()?.into_iter().map(|mount| mount.target.display().to_string());
    let mounted = targets.find(|target| target.contains(&volume)).context("the volume is not mounted")?;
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
            let report = fio.run()?;
            let job = serde_json::from_str::<Value>(&report[report.find('{').unwrap_or(0)..])?["jobs"][0].take();
            samples[index].push(["read", "write"].iter().filter_map(|way| job[way]["iops"].as_f64()).sum());
        }
        let [disk, ours] = samples.map(median);
        println!("| {title} | {disk:.0} | {ours:.0} | {:.2} |", ours / disk);
    }
    node.run(&["rm", &format!("{plain}/bench.0.0")])?;
    bench.stop_pods(&pods)?;
    bench.release(&claim).map(drop)
}
