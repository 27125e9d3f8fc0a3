//! `cargo xtask demo`: a claim, a backup and a repair on a fresh cluster, in numbered steps.
//! Each step checks its own result, so a demo that reaches its end has also passed a test.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Options, minio::Minio, tools, wait_for, wait_until, workspace};

use crate::kept;

const EXAMPLE: &str = "examples/first-claim.yaml";
const BACKUP_EXAMPLE: &str = "examples/backup.yaml";
const REMOTE_EXAMPLE: &str = "examples/first-remote.yaml";

/// The size of the example's claim.
const CLAIM_MIB: u64 = 64;

/// Each node gets a sparse disk, so the pool has room however full this machine is.
const DISK: u64 = 20 << 30;

const GREETING: &str = "Hello from Mountwright";

type Step = (&'static str, fn(&Cluster) -> Result<()>);

const WALK: [Step; 9] = [
    ("Claim a volume and start a pod on it", start_pod),
    ("Look at the pool and the volume", look),
    ("Write a file", write_file),
    ("Write past the volume's size", overfill),
    ("Recreate the pod and read the file back", recreate_pod),
    ("Back the claim up to a bucket, delete it, and restore it", back_up_and_restore),
    ("Delete the claim", delete_claim),
    ("Start a pod on a remote filesystem", start_remote),
    ("Kill its FUSE client, and read on in the same container", kill_client),
];

/// Set-up, build, start and install.
const PREPARATIONS: usize = 4;

pub fn run(keep: bool) -> Result<()> {
    if keep {
        kept::ensure_none()?;
    }
    let began = Instant::now();
    let mut progress = Progress { done: 0, total: PREPARATIONS + WALK.len() + usize::from(!keep) };
    progress.step("Install what the lab needs", || tools::ensure().and_then(|()| tools::ensure_minio()))?;
    let images = progress.step("Build the images", || Ok([lab::image::build()?, lab::image::clients()?]))?;
    let cluster = progress.step("Start a cluster of two nodes", || match keep {
        true => kept::start(2, Some(DISK)),
        false => Cluster::start(Options { disk: Some(DISK), ..Options::new(std::env::current_exe()?) }),
    })?;

    let installed = progress.step("Install Mountwright", || {
        images.iter().try_for_each(|image| cluster.import_image(image))?;
        cluster.install(&[])?;
        show(&cluster, &["get", "pods", "-n", "mountwright"])
    });
    let walked =
        installed.and_then(|()| (WALK.iter()).try_for_each(|(title, step)| progress.step(title, || step(&cluster))));

    if keep {
        println!("\nThe cluster is still running:");
        kept::print_usage();
        return walked;
    }
    walked.with_context(|| format!("the demo failed; see {}", cluster.saved_logs().display()))?;
    progress.step("Clean up", || cluster.down())?;
    println!("\nDone in {:.0?}.", began.elapsed());
    Ok(())
}

struct Progress {
    done: usize,
    total: usize,
}

impl Progress {
    fn step<T>(&mut self, title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.done += 1;
        println!("[{}/{}] {title}", self.done, self.total);
        let began = Instant::now();
        let value = work().with_context(|| format!("step {} failed", self.done))?;
        println!("    done in {:.1} s", began.elapsed().as_secs_f64());
        Ok(value)
    }
}

fn start_pod(cluster: &Cluster) -> Result<()> {
    apply(cluster, EXAMPLE)?;
    show(cluster, &["get", "pvc", "data"])
}

/// Applies an example, and waits for its pod.
fn apply(cluster: &Cluster, example: &str) -> Result<()> {
    cluster.apply(&workspace::example(example)?)?;
    print_command(&format!("kubectl apply -f {example}"), "");
    let ready = ["wait", "--for=condition=Ready", "pod/writer", "--timeout=2m"];
    cluster.kubectl(&ready).with_context(|| {
        let events = cluster.kubectl(&["events"]).unwrap_or_default();
        format!("the pod did not start:\n{events}")
    })?;
    Ok(())
}

fn look(cluster: &Cluster) -> Result<()> {
    operate(cluster, "status")?;
    let volumes = count(cluster, "localvolumes")?;
    ensure!(volumes == 1, "expected one volume, found {volumes}");
    let df = in_pod(cluster, "df -Pm /data")?;
    let size = df.lines().last().and_then(|l| l.split_whitespace().nth(1));
    let size: u64 = size.context("df printed no size")?.parse()?;
    // The filesystem's own structures take a part.
    let plausible = CLAIM_MIB / 2..=CLAIM_MIB;
    ensure!(plausible.contains(&size), "the volume holds {size} MiB");
    Ok(())
}

fn write_file(cluster: &Cluster) -> Result<()> {
    let user = in_pod(cluster, "id -u")?;
    ensure!(user.trim() != "0", "the pod runs as root");
    in_pod(cluster, &format!("echo {GREETING} > /data/greeting"))?;
    read_file(cluster)
}

fn read_file(cluster: &Cluster) -> Result<()> {
    let text = in_pod(cluster, "cat /data/greeting")?;
    ensure!(text.trim() == GREETING, "the file holds {text:?}");
    Ok(())
}

fn overfill(cluster: &Cluster) -> Result<()> {
    let count = 2 * CLAIM_MIB;
    let write = format!("dd if=/dev/zero of=/data/big bs=1M count={count}");
    let said = cluster.exec("default", "writer", &format!("{write} 2>&1; rm /data/big"))?;
    print_command(&format!("kubectl exec writer -- {write}"), &said);
    let refused = said.contains("No space left on device");
    ensure!(refused, "{count} MiB fitted into {CLAIM_MIB} MiB");
    Ok(())
}

fn recreate_pod(cluster: &Cluster) -> Result<()> {
    delete_pod(cluster)?;
    start_pod(cluster)?;
    read_file(cluster)
}

/// MinIO stands for a store far away. It ends with this step, so the repository goes too.
fn back_up_and_restore(cluster: &Cluster) -> Result<()> {
    let minio = Minio::start(cluster, "http", "backups")?;
    let example = minio.example(BACKUP_EXAMPLE)?;
    cluster.apply(&example)?;
    print_command(&format!("kubectl apply -f {BACKUP_EXAMPLE}"), "");
    cluster.kubectl(&["wait", "--for=condition=Ready", "backuprepository/offsite", "--timeout=3m"])?;
    operate(cluster, "backup data")?;
    delete_claim(cluster)?;
    operate(cluster, "backups")?;
    operate(cluster, "restore --repository offsite --all --yes")?;
    start_pod(cluster)?;
    read_file(cluster)?;
    cluster.kubectl(&["delete", "volumebackups", "--all"])?;
    cluster.command("kubectl").args(["delete", "-f-"]).stdin(example).run().map(drop)
}

fn delete_claim(cluster: &Cluster) -> Result<()> {
    delete_pod(cluster)?;
    show(cluster, &["delete", "pvc", "data"])?;
    wait_for("the volume to go", || {
        for kind in ["localvolumes", "persistentvolumes"] {
            ensure!(count(cluster, kind)? == 0, "{kind} are left");
        }
        for node in cluster.nodes() {
            let devices = node.loop_devices()?;
            ensure!(devices.is_empty(), "{} has {devices:?}", node.name());
        }
        Ok(Some(()))
    })?;
    show(cluster, &["get", "localvolumes"])
}

fn start_remote(cluster: &Cluster) -> Result<()> {
    apply(cluster, REMOTE_EXAMPLE)?;
    write_file(cluster)
}

fn kill_client(cluster: &Cluster) -> Result<()> {
    let helper =
        cluster.kubectl(&["get", "pods", "-n", "mountwright", "-l", "mountwright.dev/client", "-o", "name"])?;
    show(cluster, &["exec", "-n", "mountwright", helper.trim(), "--", "sh", "-c", "kill -KILL $(pidof rclone)"])?;
    let repairs = ["get", "events", "--field-selector=reason=MountRepaired", "-o=custom-columns=EVENT:.message"];
    wait_until("the repair", || Ok(cluster.kubectl(&repairs)?.contains("repaired")))?;
    show(cluster, &repairs)?;
    read_file(cluster)?;
    let restarts = &cluster.api().get("pod/writer")?["status"]["containerStatuses"][0]["restartCount"];
    ensure!(restarts == 0, "the container has restarted");
    show(cluster, &["get", "pod", "writer"])?;
    // The controller takes a moment to sum up the nodes' reports.
    cluster.kubectl(&["wait", "--for=condition=Ready", "remotefilesystem/trial", "--timeout=3m"])?;
    operate(cluster, "status")?;
    operate(cluster, "doctor")
}

fn operate(cluster: &Cluster, command: &str) -> Result<()> {
    // Its progress comes on stderr, between the lines of its stdout.
    let program = cluster.command("sh").args(["-c", r#"exec "$@" 2>&1"#, "sh"]).arg(lab::image::binary()?);
    let output = program.args(command.split(' ')).output()?;
    print_command(&format!("kubectl mountwright {command}"), &output.stdout);
    ensure!(output.status.success(), "`{command}` failed");
    Ok(())
}

fn delete_pod(cluster: &Cluster) -> Result<()> {
    show(cluster, &["delete", "pod", "writer", "--now"])
}

fn count(cluster: &Cluster, kind: &str) -> Result<usize> {
    let names = cluster.kubectl(&["get", kind, "-o", "name"])?;
    Ok(names.lines().count())
}

/// Runs kubectl and shows all that it says: "No resources found" comes on stderr.
fn show(cluster: &Cluster, args: &[&str]) -> Result<()> {
    let output = cluster.command("kubectl").args(args).output()?;
    let command = format!("kubectl {}", args.join(" "));
    print_command(&command, &(output.stdout + &output.stderr));
    ensure!(output.status.success(), "`{command}` failed");
    Ok(())
}

fn in_pod(cluster: &Cluster, script: &str) -> Result<String> {
    let said = cluster.exec("default", "writer", script)?;
    print_command(&format!("kubectl exec writer -- sh -c '{script}'"), &said);
    Ok(said)
}

fn print_command(command: &str, output: &str) {
    println!("    $ {command}");
    for line in output.lines() {
        println!("    {line}");
    }
}
