//! Backups and restores against stock restic: the image's own, in a pod that mounts the claim, with the same store.

use std::{
    fs,
    io::Read,
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{
    minio::{Minio, ROOT},
    wait_for, wait_until,
};
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, claims::Bench, median, process::Process, xfs};

const RUNS: usize = 3;
const OURS: &str = "mountwright.dev/v1alpha1";
/// For its inodes.
const SIZE: &str = "4Gi";
/// Of all files together, which do not compress.
const BYTES: usize = 1 << 30;
const HELPER: &str = "/usr/local/bin/mountwright backup-job ";
const RESTIC: &str = "/usr/bin/restic ";
const POLL: Duration = Duration::from_millis(50);
const DEADLINE: Duration = Duration::from_secs(1800);
const TASKS: [&str; 3] = ["First backup", "After a 1% change", "Restore"];

/// Of one task. The times are in seconds.
#[derive(Clone, Copy, Default)]
struct Sample {
    /// Until the helper's first process runs.
    start: f64,
    /// From then on.
    work: f64,
    restic_mib: f64,
    helper_mib: f64,
}

struct Trial<'a> {
    bench: &'a Bench<'a>,
    minio: &'a Minio,
    class: &'a str,
    files: usize,
}

pub fn measure(bench: &Bench) -> Result<()> {
    let minio = Minio::start(bench.cluster, "http", "backups")?;
    let keys = json!({"RESTIC_PASSWORD": "bench", "AWS_ACCESS_KEY_ID": ROOT[0], "AWS_SECRET_ACCESS_KEY": ROOT[1]});
    for namespace in ["mountwright", "bench"] {
        bench.api.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": "bench"}, "stringData": keys}))?;
    }
    println!(
        "| Files | View | Task | Stock restic | Mountwright | Ratio | Before its pod runs | Files read | Stock restic's memory | Ours: restic and helper |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    let compare = |class, files| Trial { bench, minio: &minio, class, files }.compare();
    xfs::with_pool(bench, || compare(xfs::CLASS, 20_000).and_then(|()| compare(xfs::CLASS, 200_000)))?;
    compare(OUR_CLASS, 20_000)?;
    bench.cluster.kubectl(&["-n", "mountwright", "delete", "secret", "bench"]).map(drop)
}

impl Trial<'_> {
    fn compare(&self) -> Result<()> {
        let (claims, _) = self.bench.bind(self.class, SIZE, &[NODE])?;
        self.write(&claims[0], 1)?;
        let mut samples = Vec::new();
        let mut read = [0; 2];
        for _ in 0..RUNS {
            samples.push(self.run(&claims[0], &mut read)?);
        }
        for (at, task) in TASKS.iter().enumerate() {
            let of = |side: usize, figure: fn(&Sample) -> f64| {
                median(samples.iter().map(|run| figure(&run[at][side])).collect())
            };
            let [stock, ours] = [0, 1].map(|side| of(side, |one| one.work));
            println!(
                "| {} | {} | {task} | {stock:.1} s | {ours:.1} s | {:.2} | {:.1} s | {} | {:.0} MiB | {:.0} + {:.0} MiB |",
                self.files,
                if self.class == xfs::CLASS { "Reflink" } else { "A copy" },
                ours / stock,
                of(1, |one| one.start),
                read.get(at).map_or("-".into(), u64::to_string),
                of(0, |one| one.restic_mib),
                of(1, |one| one.restic_mib),
                of(1, |one| one.helper_mib),
            );
        }
        self.bench.release(&claims).map(drop)
    }

    /// Each task's samples: stock restic's, and ours. Both begin with a new repository, and one key opens both.
    fn run(&self, claim: &str, read: &mut [u64; 2]) -> Result<Vec<[Sample; 2]>> {
        let bench = self.bench;
        let url = |name: &str| format!("s3:{}/backups/{name}", self.minio.url);
        bench.api.apply(&json!({"apiVersion": OURS, "kind": "BackupRepository", "metadata": {"name": "bench"},
            "spec": {"url": url("ours"), "secretName": "bench", "allowedNamespaces": {}}}))?;
        self.kubectl("wait --for=condition=Ready --timeout=3m backuprepository/bench")?;
        // How long a key takes to derive depends on how busy the machine was when it was made.
        self.minio.mc("cp --recursive lab/backups/ours/ lab/backups/stock/")?;
        let restic = |words: &str| format!("{RESTIC}--repo={} --quiet {words}", url("stock"));

        let mut samples = Vec::new();
        for (at, name) in ["first", "second"].into_iter().enumerate() {
            if at > 0 {
                self.write(claim, 100)?;
            }
            self.start_pod(claim)?;
            let stock = self.time_stock(&restic("backup --host=bench /data"))?;
            // With no view, a volume in use would be frozen for longer than its class allows.
            if self.class == OUR_CLASS {
                self.stop_pod()?;
            }
            let backup = json!({"apiVersion": OURS, "kind": "VolumeBackup", "metadata": {"namespace": "bench", "name": name},
                "spec": {"claimName": claim, "repository": "bench"}});
            let (ours, status) = self.time_ours(&backup, &format!("volumebackup/{name}"), "Succeeded")?;
            read[at] = status["statistics"]["filesRead"].as_u64().context("no statistics")?;
            samples.push([stock, ours]);
            self.stop_pod()?;
        }

        let (empty, _) = bench.bind(self.class, SIZE, &[NODE])?;
        self.start_pod(&empty[0])?;
        let stock = self.time_stock(&(restic("restore latest --target=/ --sparse") + "; sync -f /data"))?;
        self.stop_pod()?;
        bench.release(&empty)?;
        let restored = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"namespace": "bench", "name": "restored", "annotations": {"volume.kubernetes.io/selected-node": NODE}},
            "spec": {"storageClassName": self.class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": SIZE}},
                "dataSourceRef": {"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": "second"}}});
        samples.push([stock, self.time_ours(&restored, "pvc/restored", "Bound")?.0]);
        bench.release(&["restored".into()])?;

        self.kubectl("delete volumebackup/first volumebackup/second backuprepository/bench")?;
        wait_until("its backups to be forgotten", || Ok(bench.api.get("storedbackups")?["items"] == json!([])))?;
        self.minio.mc("rm --recursive --force lab/backups")?;
        Ok(samples)
    }

    fn kubectl(&self, line: &str) -> Result<String> {
        self.bench.cluster.kubectl(&Vec::from_iter(["-n", "bench"].into_iter().chain(line.split(' '))))
    }

    fn in_pod(&self, script: &str) -> Result<String> {
        let exec =
            self.bench.cluster.command("kubectl").args(["-n", "bench", "exec", "stock", "--", "bash", "-ec", script]);
        exec.deadline(DEADLINE).run()
    }

    /// Returns where the machine reaches the claim's files.
    fn start_pod(&self, claim: &str) -> Result<PathBuf> {
        let container = json!({"name": "main", "image": "mountwright:dev", "imagePullPolicy": "Never", "command": ["sh", "-c", "trap exit TERM; sleep inf & wait"],
            "envFrom": [{"secretRef": {"name": "bench"}}], "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "cache", "mountPath": "/root/.cache"}], "securityContext": {"runAsUser": 0}});
        self.bench.api.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "bench", "name": "stock"},
            "spec": {"containers": [container], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}},
                {"name": "cache", "hostPath": {"path": "/srv/restic-cache", "type": "DirectoryOrCreate"}}]}}))?;
        wait_for("the pod", || self.in_pod("true").map(Some))?;
        let uid = self.kubectl("get pod stock -o jsonpath={.metadata.uid}")?;
        let path =
            format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{}/mount", self.bench.volume_of(claim)?);
        self.bench.cluster.node(NODE).reach(&path)
    }

    /// The volume's cache goes with its mount, so stock restic reads from the disk, as that of a view must.
    fn stop_pod(&self) -> Result<()> {
        self.kubectl("delete pod stock --ignore-not-found")?;
        let is_staged = |mount: &lab::Mount| mount.target.ends_with("globalmount");
        wait_until("the volume to be unmounted", || Ok(!self.bench.cluster.node(NODE).mounts()?.iter().any(is_staged)))
    }

    /// Gives every `step`th file new contents. A directory has 200 files.
    fn write(&self, claim: &str, step: usize) -> Result<()> {
        let root = self.start_pod(claim)?;
        let mut bytes = vec![0; BYTES / self.files];
        let mut random = fs::File::open("/dev/urandom")?;
        for number in (0..self.files).step_by(step) {
            let directory = root.join(format!("d{}", number / 200));
            random.read_exact(&mut bytes)?;
            fs::create_dir_all(&directory)?;
            fs::write(directory.join(format!("f{number}")), &bytes)?;
        }
        self.stop_pod()
    }

    fn note_memory(&self, sample: &mut Sample) -> Result<bool> {
        let node = self.bench.cluster.node(NODE);
        let peak = |all: &[Process], so_far| all.iter().flat_map(Process::peak_mib).fold(so_far, f64::max);
        let helpers = Process::all(&node, HELPER)?;
        sample.restic_mib = peak(&Process::all(&node, RESTIC)?, sample.restic_mib);
        sample.helper_mib = peak(&helpers, sample.helper_mib);
        Ok(!helpers.is_empty())
    }

    /// The shell times it, so `kubectl exec` is not counted.
    fn time_stock(&self, script: &str) -> Result<Sample> {
        let timed = format!("TIMEFORMAT=%R; {{ time {{ {script}; }}; }} 2>&1");
        let mut sample = Sample::default();
        std::thread::scope(|scope| {
            let running = scope.spawn(|| self.in_pod(&timed));
            while !running.is_finished() {
                self.note_memory(&mut sample)?;
                sleep(POLL);
            }
            let said = running.join().expect("it does not panic")?;
            Ok(Sample { work: said.lines().last().context("bash has given no time")?.parse()?, ..sample })
        })
    }

    /// Applies the object, and waits until it has that phase. Returns its status too.
    fn time_ours(&self, object: &Value, what: &str, phase: &str) -> Result<(Sample, Value)> {
        let (began, mut sample) = (Instant::now(), Sample::default());
        self.bench.api.apply(object)?;
        loop {
            // Asking the API server meanwhile would take processor time from this side alone.
            while self.note_memory(&mut sample)? && began.elapsed() < DEADLINE {
                if sample.start == 0.0 {
                    sample.start = began.elapsed().as_secs_f64();
                }
                sleep(POLL);
            }
            let status = self.bench.api.get(&format!("-n bench {what}"))?["status"].take();
            if status["phase"] == phase {
                return Ok((Sample { work: began.elapsed().as_secs_f64() - sample.start, ..sample }, status));
            }
            ensure!(status["phase"] != "Failed" && began.elapsed() < DEADLINE, "{what} has not ended well: {status}");
            sleep(POLL);
        }
    }
}
