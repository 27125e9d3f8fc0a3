//! The lab's own promises, on a cluster of one node, with each kind of disk. The cluster's owner
//! is a second copy of this test program, so that the test can kill it.

use std::path::Path;
use std::{env, fs};

use anyhow::{Result, ensure};
use lab::{Cluster, Cmd, LoopDevice, Node, Options, wait_for, wait_until};

/// Set for the copy that plays the owner: the file in which it names its cluster.
const REPORT_TO: &str = "LAB_TEST_REPORT_TO";

const POD: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: sleeper}
spec:
  containers:
    - {name: main, image: "busybox:1.37", command: [sh, -c, "echo awake; exec sleep inf"]}
"#;

#[test]
fn a_lab_on_plain_directories_runs_reboots_and_vanishes() -> Result<()> {
    live_and_die(None)
}

#[test]
fn a_lab_on_disk_images_runs_reboots_and_vanishes() -> Result<()> {
    live_and_die(Some(1 << 30))
}

fn live_and_die(disk: Option<u64>) -> Result<()> {
    if let Some(report) = env::var_os(REPORT_TO) {
        return own_a_cluster(disk, report.as_ref());
    }
    let report = tempfile::NamedTempFile::new()?;
    let mut owner = Cmd::new(env::current_exe()?)
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(REPORT_TO, report.path())
        .spawn()?;
    let dir = wait_for("the owner's cluster", || {
        let dir = fs::read_to_string(&report)?;
        Ok((!dir.is_empty() || !owner.is_running()).then_some(dir))
    })?;
    ensure!(!dir.is_empty(), "the owner failed: {}", owner.stdout()?);
    let cluster = Cluster::open(&dir)?;
    let node = cluster.node("node1");

    cluster.apply(POD)?;
    wait_for_pod(&cluster)?;
    kill_as_after_a_cancelled_start(&cluster, &node)?;
    wait_for_pod(&cluster)?;
    node.restart_kubelet()?;
    wait_for_pod(&cluster)?;

    attach(&node, "/srv/kept.img")?;
    let mount = "mkfs.ext4 -q $(losetup -nO NAME -j /srv/kept.img) && mkdir /srv/mounted \
                 && mount $(losetup -nO NAME -j /srv/kept.img) /srv/mounted";
    node.run(&["sh", "-c", mount])?;
    let mounted = || Ok::<_, anyhow::Error>(node.mounts()?.iter().any(|m| m.target == *"/srv/mounted"));
    assert!(mounted()?);
    node.run(&["fsfreeze", "--freeze", "/srv/mounted"])?;
    assert!(node.shut_down_filesystem("/srv".as_ref()).is_err());
    node.shut_down_filesystem("/srv/mounted".as_ref())?;
    node.stop()?;
    assert_eq!(node.loop_devices()?, []);
    assert!(node.run(&["true"]).is_err());
    node.start()?;
    assert!(!mounted()?);
    node.run(&["test", "-s", "/srv/kept.img"])?;
    wait_for_pod(&cluster)?;

    attach(&node, "/var/lib/deleted.img")?;
    node.run(&["rm", "/var/lib/deleted.img"])?;
    let [device]: [LoopDevice; 1] = node.loop_devices()?.try_into().unwrap();
    assert_eq!(device.backing_file, Path::new("/var/lib/deleted.img"));
    assert!(device.deleted && device.direct_io);
    let inode = backing_inode(&device.device)?;
    let mut background = cluster.command("sleep").arg("inf").spawn()?;

    drop(owner); // SIGKILL
    wait_until("the directory to go", || Ok(!cluster.dir().exists()))?;
    wait_until("every process to end", || Ok(!background.is_running() && !any_process_names(&dir)?))?;
    assert_ne!(backing_inode(&device.device)?, inode);
    assert!(!Cmd::new("losetup").run()?.contains(&dir));
    assert!(!fs::read_to_string("/proc/self/mountinfo")?.contains(&dir));
    let logs = cluster.saved_logs();
    assert!(logs.join("node1-kubelet.log").exists());
    let search = Cmd::new("grep").args(["-r", "awake"]);
    search.arg(logs.join("node1-pods")).run().map(drop)
}

fn own_a_cluster(disk: Option<u64>, report: &Path) -> Result<()> {
    let cluster = Cluster::start(Options { nodes: 1, disk, ..Options::new(env!("CARGO_BIN_EXE_lab")) })?;
    fs::write(report, cluster.dir().as_os_str().as_encoded_bytes())?;
    // The report goes when the test ends. If the test is killed itself, the deadline ends us.
    wait_until("the test to end", || Ok(!report.exists()))
}

fn wait_for_pod(cluster: &Cluster) -> Result<()> {
    wait_until("the pod to answer", || {
        let name = cluster.exec("default", "sleeper", "hostname")?;
        Ok(name == "sleeper\n")
    })
}

fn kill_as_after_a_cancelled_start(cluster: &Cluster, node: &Node) -> Result<()> {
    let ctr = || node.command("ctr").arg("--namespace=k8s.io");
    let id = ctr().args(["containers", "list", "--quiet", r#"labels."io.kubernetes.container.name"==main"#]).run()?;
    ctr().args(["tasks", "kill", "--all", "--signal=SIGKILL", id.trim()]).run()?;
    wait_until("the container to start again", || {
        let pod = cluster.api().get("pod/sleeper")?;
        Ok(pod["status"]["containerStatuses"][0]["restartCount"] == 1)
    })
}

fn attach(node: &Node, file: &str) -> Result<()> {
    node.run(&["truncate", "--size=16M", file])?;
    node.run(&["losetup", "--find", "--direct-io=on", file])?;
    assert_eq!(node.loop_devices()?.len(), 1);
    Ok(())
}

fn backing_inode(device: &Path) -> Result<String> {
    let list = Cmd::new("losetup").args(["-nO", "BACK-MAJ:MIN,BACK-INO,BACK-FILE"]);
    Ok(list.arg(device).output()?.stdout)
}

fn any_process_names(dir: &str) -> Result<bool> {
    Ok(fs::read_dir("/proc")?.flatten().any(|process| {
        let command = fs::read_to_string(process.path().join("cmdline"));
        command.is_ok_and(|command| command.contains(dir))
    }))
}
