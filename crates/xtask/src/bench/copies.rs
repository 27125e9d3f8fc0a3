//! Snapshots: how fast a copy is on a plain node, and how long a writer waits on a guest, which has device-mapper.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{Node, wait_for, wait_until};
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, claims::Bench, disk, median, milliseconds};

const RUNS: usize = 5;
const VOLUMES: &str = "/var/lib/mountwright/pools/default/volumes";
const SNAPSHOTS: &str = "/apis/snapshot.storage.k8s.io/v1/namespaces/bench/volumesnapshots";
/// A hundredth of the time that is measured, or less.
const POLL: Duration = Duration::from_millis(10);
const DEADLINE: Duration = Duration::from_secs(600);

/// Takes a snapshot of the claim. Returns its LocalSnapshot, and the time from that object's creation until it was ready.
fn take(bench: &Bench, claim: &str) -> Result<(Value, Duration)> {
    let spec = json!({"source": {"persistentVolumeClaimName": claim}});
    let snapshot = json!({"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot", "metadata": {"name": "s"}, "spec": spec});
    bench.api.call("POST", SNAPSHOTS, &snapshot)?;
    let mut began = Instant::now();
    loop {
        let local = bench.api.get("localsnapshots")?["items"].get(0).cloned().unwrap_or_default();
        if local.is_null() {
            began = Instant::now();
        } else if local["status"]["conditions"][0]["status"] == "True" {
            return Ok((local, began.elapsed()));
        }
        ensure!(began.elapsed() < DEADLINE, "the snapshot is not ready: {}", local["status"]);
        sleep(POLL);
    }
}

fn discard(bench: &Bench) -> Result<()> {
    bench.api.call("DELETE", &format!("{SNAPSHOTS}/s"), &Value::Null)?;
    wait_until("the snapshot to go", || {
        Ok(bench.api.get("-n bench volumesnapshots,localsnapshots")?["items"] == json!([]))
    })
}

pub fn speed(bench: &Bench) -> Result<()> {
    let node = bench.cluster.node(NODE);
    println!(
        "| In use, of 4 GiB | Snapshot | `cp` of the volume's image | Ratio of speeds | `cp` of the snapshot's image | Ratio of speeds | Agent's peak memory |"
    );
    println!("|---|---|---|---|---|---|---|");
    for mib in [512, 2048] {
        let (claim, _) = bench.bind(OUR_CLASS, "4Gi", &[NODE])?;
        let (pods, _) = bench.start_pods(&claim[0], NODE, 1)?;
        let mounted = disk::mount_point(bench, &node, &claim[0])?;
        node.run(&["sh", "-ec", &format!("head -c {mib}M /dev/urandom > {mounted}/file; sync -f {mounted}")])?;
        bench.stop_pods(&pods)?;
        let image = format!("{VOLUMES}/{}.img", bench.volume_of(&claim[0])?);
        wait_until("the volume to be idle", || Ok(node.run(&["losetup", "-j", &image])?.is_empty()))?;

        let forget =
            |file: &str| node.run(&["sh", "-ec", &format!("sync -f /srv; dd if=$(echo {file}) iflag=nocache count=0")]);
        let copy = |file: &str| {
            forget(file)?;
            let began = Instant::now();
            node.run(&["sh", "-ec", &format!("cp --sparse=always --reflink=never {file} /srv/copy; sync /srv/copy")])?;
            let time = milliseconds(began.elapsed());
            node.run(&["rm", "/srv/copy"]).map(|_| time)
        };
        let mut samples = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            forget(&image)?;
            samples[0].push(milliseconds(take(bench, &claim[0])?.1));
            samples[1].push(copy(&image)?);
            // The volume's image has no holes, so cp reads all of it. This one has just the blocks in use.
            samples[2].push(copy(&format!("{VOLUMES}/snap-*.img"))?);
            discard(bench)?;
        }
        let [ours, whole, sparse] = samples.map(median);
        let memory = bench.processes()?[1].peak_mib()?;
        let rivals = [whole, sparse].map(|rival| format!("{rival:.0} ms | {:.2}", rival / ours)).join(" | ");
        println!("| {mib} MiB | {ours:.0} ms | {rivals} | {memory:.1} MiB |");
        bench.release(&claim)?;
    }
    Ok(())
}

/// The longest that one direct write to the directory took, in milliseconds, from before `work` until after it.
fn longest_write(node: &Node, directory: &str, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let job = "--name=probe --size=1M --rw=randwrite --bs=4k --direct=1 --rate_iops=200 --time_based --runtime=3600";
    let script = format!("echo $$ > /run/probe; exec fio --thread {job} --output-format=json --directory={directory}");
    let probe = format!("{directory}/probe.0.0");
    node.run(&["sh", "-ec", &format!("dd if=/dev/zero of={probe} bs=1M count=1 conv=fsync; sync -f {probe}")])?;
    let fio = node.command("sh").args(["-ec", &script]).spawn()?;
    wait_for("the writer", || node.run(&["sh", "-c", &format!("! cmp -sn 1M {probe} /dev/zero")]).map(Some))?;
    work()?;
    node.run(&["sh", "-c", "kill -INT $(cat /run/probe)"])?;
    let writes = disk::job_of(&fio.wait(DEADLINE)?.stdout)?["write"].take();
    Ok(writes["lat_ns"]["max"].as_f64().context("fio tells no latency")? / 1e6)
}

pub fn pauses(bench: &Bench) -> Result<()> {
    let node = disk::guest(bench)?;
    let thin = json!({"pool": "pool", "overcommitPercent": 400});
    disk::lvm_class(bench, &node, "bench-thin", json!({"devices": ["/dev/scratch2"], "thin": thin}))?;
    println!(
        "| Pool | Volume, half full | Longest write: bare freeze and thaw | Longest write: snapshot | Ratio | The agent's bound |"
    );
    println!("|---|---|---|---|---|---|");
    for (pool, class) in [("File, with the layer", OUR_CLASS), ("Thin LVM", "bench-thin")] {
        for mib in [102, 1024] {
            let (claim, _) = bench.bind(class, &format!("{mib}Mi"), &[node.name()])?;
            let (pods, _) = bench.start_pods(&claim[0], node.name(), 1)?;
            let mounted = disk::mount_point(bench, &node, &claim[0])?;
            let fill = format!("yes | dd of={mounted}/file bs=1M count={} iflag=fullblock conv=fsync", mib / 2);
            node.run(&["sh", "-ec", &fill])?;
            let mut samples = [Vec::new(), Vec::new(), Vec::new()];
            for _ in 0..RUNS {
                let bare = || node.run(&["xfs_io", "-x", "-c", "freeze", "-c", "thaw", &mounted]).map(drop);
                samples[0].push(longest_write(&node, &mounted, bare)?);
                let mut local = Value::Null;
                samples[1]
                    .push(longest_write(&node, &mounted, || take(bench, &claim[0]).map(|taken| local = taken.0))?);
                samples[2].push(local["status"]["pauseMilliseconds"].as_f64().context("no pause is reported")?);
                discard(bench)?;
            }
            let [bare, ours, bound] = samples.map(median);
            println!("| {pool} | {mib} MiB | {bare:.0} ms | {ours:.0} ms | {:.1} | {bound:.0} ms |", ours / bare);
            bench.stop_pods(&pods)?;
            bench.release(&claim)?;
        }
    }
    Ok(())
}
