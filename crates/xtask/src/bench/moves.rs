//! Moves between two plain nodes, under a steady writer: how long that is stopped, and how fast the first pass is.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{Node, wait_for, wait_until};
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, claims::Bench, median, milliseconds, process::Process, xfs};

const RUNS: usize = 5;
const OURS: &str = "mountwright.dev/v1alpha1";
const HELPER: &str = "/usr/local/bin/mountwright tunnel ";
const POLL: Duration = Duration::from_millis(25);
const DEADLINE: Duration = Duration::from_secs(900);
/// About 25 times a second, it overwrites 64 KiB somewhere in the data, and notes the time on the volume.
const WRITER: &str = "trap exit TERM; until [ -e /data/times ]; do sleep 1; done; while :; do
    dd if=/dev/urandom of=/data/file bs=64k count=1 seek=$((RANDOM % $0)) conv=notrunc,fsync status=none
    cut -d' ' -f1 /proc/uptime >> /data/times; usleep 30000; done";

/// Of one move. The times are in milliseconds.
struct Sample {
    restart: f64,
    stop: f64,
    first_pass: f64,
    rsync: f64,
    helper_mib: f64,
    is_tracked: bool,
}

pub fn measure(bench: &Bench) -> Result<()> {
    let nodes = [NODE, "node2"].map(|name| bench.cluster.node(name));
    xfs::with_pool(bench, || compare(bench, &nodes))
}

fn compare(bench: &Bench, nodes: &[Node; 2]) -> Result<()> {
    println!(
        "| Changes | Data | Its own restart | Stopped by a move | The move adds | First pass | `rsync --sparse` | Ratio of speeds | Helper's peak memory |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for (class, mib) in [(xfs::CLASS, 2048), (xfs::CLASS, 205), (OUR_CLASS, 2048), (OUR_CLASS, 205)] {
        let samples = take_samples(bench, nodes, class, mib)?;
        let of = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure).collect());
        let [restart, stop, ours, rsync] =
            [of(|one| one.restart), of(|one| one.stop), of(|one| one.first_pass), of(|one| one.rsync)];
        let memory = samples.iter().map(|one| one.helper_mib).fold(0.0, f64::max);
        let kind = if samples.iter().all(|one| one.is_tracked) { "Tracked" } else { "Compared" };
        println!(
            "| {kind} | {mib} MiB | {restart:.0} ms | {stop:.0} ms | {:.0} ms | {ours:.0} ms | {rsync:.0} ms | {:.2} | {memory:.1} MiB |",
            stop - restart,
            rsync / ours
        );
    }
    Ok(())
}

fn take_samples(bench: &Bench, nodes: &[Node; 2], class: &str, mib: u64) -> Result<Vec<Sample>> {
    let (claims, _) = bench.bind(class, &format!("{}Mi", mib * 5 / 4), &[NODE])?;
    let claim = &claims[0];
    let container = json!({"name": "main", "image": "busybox:lab", "command": ["sh", "-c", WRITER, (mib * 16).to_string()],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let pod = json!({"metadata": {"labels": {"app": "writer"}},
        "spec": {"containers": [container], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}});
    bench.api.apply(
        &json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"namespace": "bench", "name": "writer"},
        "spec": {"serviceName": "writer", "selector": {"matchLabels": {"app": "writer"}}, "template": pod}}),
    )?;
    wait_for("the writer", || in_writer(bench, "true").map(Some))?;
    in_writer(
        bench,
        &format!("dd if=/dev/urandom of=/data/file bs=1M count={mib} iflag=fullblock conv=fsync; touch /data/times"),
    )?;

    let mut samples = Vec::new();
    for run in 0..RUNS {
        let (from, to) = (&nodes[run % 2], &nodes[1 - run % 2]);
        let restart =
            longest_gap(bench, || bench.cluster.kubectl(&["-n", "bench", "delete", "pod", "writer-0"]).map(drop))?;
        let rsync = time_rsync(bench, claim, from, to)?;
        let mut sample = Sample { restart, rsync, stop: 0.0, first_pass: 0.0, helper_mib: 0.0, is_tracked: false };
        sample.stop = longest_gap(bench, || follow_move(bench, claim, nodes, to, &mut sample))?;
        samples.push(sample);
        bench.cluster.kubectl(&["-n", "bench", "delete", "volumemove", "m"])?;
        wait_until("the original to go", || Ok(bench.api.get("volumereplacements")?["items"] == json!([])))?;
    }
    bench.cluster.kubectl(&["-n", "bench", "delete", "statefulset", "writer", "--cascade=foreground"])?;
    bench.release(&claims)?;
    Ok(samples)
}

fn in_writer(bench: &Bench, script: &str) -> Result<String> {
    bench.cluster.exec("bench", "writer-0", script)
}

/// The longest time between two writes, from before `work` until a new pod has written.
fn longest_gap(bench: &Bench, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let await_writes = || {
        let times = || wait_for("the writer", || in_writer(bench, "cat /data/times").map(Some));
        let before = times()?.lines().count();
        wait_for("more writes", || Ok(Some(times()?).filter(|now| now.lines().count() > before + 1)))
    };
    let first = await_writes()?.lines().count();
    work()?;
    let times = Vec::from_iter(await_writes()?.lines().skip(first - 1).filter_map(|line| line.parse::<f64>().ok()));
    Ok(times.windows(2).map(|two| two[1] - two[0]).fold(0.0, f64::max) * 1000.0)
}

/// The first pass is timed from the start of its second helper until its last byte is flushed.
fn follow_move(bench: &Bench, claim: &str, nodes: &[Node; 2], to: &Node, sample: &mut Sample) -> Result<()> {
    let spec = json!({"claimName": claim, "nodeName": to.name(), "pods": "Evict", "keepOriginal": "0s"});
    bench.api.apply(&json!({"apiVersion": OURS, "kind": "VolumeMove", "metadata": {"namespace": "bench", "name": "m"}, "spec": spec}))?;
    let mut began = Instant::now();
    let mut helpers = Vec::new();
    loop {
        if helpers.len() < 2 {
            helpers = nodes.iter().flat_map(|node| Process::all(node, HELPER)).flatten().collect();
            began = Instant::now();
        }
        sample.helper_mib = helpers.iter().flat_map(Process::peak_mib).fold(sample.helper_mib, f64::max);
        let status: Value = bench.api.get("-n bench volumemove/m")?["status"].take();
        let progress = &status["progress"];
        let is_past_first =
            progress["pass"].as_u64() > Some(1) || (progress["pass"] == 1 && progress["done"] == progress["total"]);
        if is_past_first && sample.first_pass == 0.0 {
            sample.first_pass = milliseconds(began.elapsed());
        }
        sample.is_tracked |= progress["tracked"] == true;
        if status["phase"] == "Succeeded" {
            return Ok(());
        }
        ensure!(status["phase"] != "Failed" && began.elapsed() < DEADLINE, "the move has not ended well: {status}");
        sleep(POLL);
    }
}

/// From a cold cache to the same kind of disk, through rsync's daemon, which encrypts nothing.
fn time_rsync(bench: &Bench, claim: &str, from: &Node, to: &Node) -> Result<f64> {
    let csi = bench.api.get(&format!("pv/{}", bench.volume_of(claim)?))?["spec"]["csi"].take();
    let (directory, id) =
        csi["volumeAttributes"]["directory"].as_str().zip(csi["volumeHandle"].as_str()).context("no image")?;
    let address = bench.api.get(&format!("node/{}", from.name()))?["status"]["addresses"][0]["address"].take();
    let module = format!("{}::pool", address.as_str().context("the node has no address")?);
    let settings = format!("reverse lookup = no\n[pool]\npath = {directory}/volumes\nuid = 0\n");
    let serve =
        r#"printf %s "$0" > /run/rsyncd.conf; exec rsync --daemon --no-detach --config=/run/rsyncd.conf </dev/null"#;
    let _daemon = from.command("sh").args(["-ec", serve, &settings]).spawn()?;
    wait_for("rsync's daemon", || to.run(&["rsync", &module]).map(Some))?;
    let forget = format!("dd if={directory}/volumes/{id}.img iflag=nocache count=0");
    from.run(&["sh", "-ec", &forget])?;

    let copy = format!("{directory}/../rsync.img");
    let began = Instant::now();
    to.run(&["sh", "-ec", &format!("rsync --sparse {module}/{id}.img {copy}; sync {copy}")])?;
    let time = milliseconds(began.elapsed());
    from.run(&["sh", "-ec", &forget])?;
    to.run(&["rm", &copy]).map(|_| time)
}
