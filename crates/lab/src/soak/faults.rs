//! The soak's faults. Each is over when its function returns. The lengths of time here are the faults' own.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    PATIENCE, REST_PATIENCE, Soak,
    witness::is_unhealthy,
    workload::{App, KEEP},
};
use crate::{Node, ledger::Mode, mounts::Mount, wait_within};

#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// Of the processes whose command line matches. Some run only for a claim of one class.
    Kill(&'static str, &'static str, Option<&'static str>),
    /// Of the server behind the claims of this class: MinIO, or the processes whose command line matches.
    Hang(&'static str, Option<&'static str>, &'static str),
    /// A kill of the clients that have `openFiles: Keep`, which no call may notice.
    KillBehindFront,
    Kubelet,
    PowerCut,
    Outage,
    Partition,
    FullDisk,
}

const AGENT: &str = "^/usr/local/bin/mountwright agent";
const FAULTS: [Fault; 16] = [
    Fault::Kill("the controller", "^/usr/local/bin/mountwright controller", None),
    Fault::Kill("the agents", AGENT, None),
    Fault::Kill("the keepers", "^[^ ]*/mountwright ([^ ]+ )?keeper ", Some("bucket")),
    Fault::Kill("the NFS keepers", "^[^ ]*/mountwright ([^ ]+ )?nfs-keeper ", Some("ext4")),
    Fault::Kill("the FUSE clients", "^(bindfs|s3fs) ", Some("bucket")),
    Fault::Kill("the fronts", "^[^ ]*/mountwright front ", Some(KEEP)),
    Fault::KillBehindFront,
    Fault::Kill("the NFS servers", "^[^ ]*ganesha.nfsd ", Some("ext4")),
    Fault::Hang("the bucket's server", None, "bucket"),
    Fault::Hang("the FUSE clients", Some("^bindfs "), "remote"),
    Fault::Hang("the NFS servers", Some("^[^ ]*ganesha.nfsd "), "shared"),
    Fault::Kubelet,
    Fault::PowerCut,
    Fault::Outage,
    Fault::Partition,
    Fault::FullDisk,
];
/// A hang lasts until its claims show it. The witness judges whether that was soon enough.
const LONGEST_HANG: Duration = Duration::from_secs(45);
const FILLER: &str = "/srv/filler";

impl Soak {
    /// Every fault comes once in this many rounds.
    pub const ROUNDS_OF_ALL_FAULTS: usize = FAULTS.len();

    pub(super) fn cause_fault(&mut self) -> Result<()> {
        if self.deck.is_empty() {
            self.deck = FAULTS.into();
            self.rng.shuffle(&mut self.deck);
        }
        let fault = self.deck.remove(0);
        let node = self.cluster.nodes().remove(self.rng.usize(..2));
        // Most are brief. Some outlast the controller's Lease, or the time after which a node is not Ready.
        let length = if self.rng.usize(..4) == 0 { self.longest_fault } else { 8 };
        let length = Duration::from_secs(self.rng.u64(2..=length));
        sleep(Duration::from_millis(self.rng.u64(..1500)));
        match fault {
            Fault::Kill(_, _, Some(class)) | Fault::Hang(_, _, class) if !self.classes().contains(&class) => {}
            Fault::Kill(what, pattern, class) => {
                if let Some(class) = class.filter(|class| self.apps.iter().all(|app| app.class != *class)) {
                    self.create(class)?;
                }
                self.kill(what, pattern)?;
            }
            Fault::Hang(what, pattern, class) => self.hang(what, pattern, class)?,
            Fault::KillBehindFront => self.kill_behind_front()?,
            Fault::Kubelet => {
                self.note("kill kubelet", node.name());
                node.restart_kubelet()?;
            }
            Fault::PowerCut => {
                // The scheduler may have left that node without a volume to lose.
                let has_volumes = |node: &Node| node.own.guest || staged_on(node).is_ok_and(|found| !found.is_empty());
                let node = [node.clone()].into_iter().chain(self.cluster.nodes()).find(has_volumes).unwrap_or(node);
                self.note("power cut", &format!("{} for {length:?}", node.name()));
                self.drop_unwritten_data(&node)?;
                node.stop()?;
                sleep(length);
                node.start()?;
            }
            Fault::Outage => {
                self.note("API outage", &format!("{length:?}"));
                self.cluster.stop_control_plane()?;
                sleep(length);
                self.cluster.start_control_plane()?;
            }
            Fault::Partition => {
                self.note("partition", &format!("{} for {length:?}", node.name()));
                self.cluster.command("ip").args(["link", "set", node.name(), "nomaster"]).run()?;
                self.change()?;
                sleep(length);
                self.cluster
                    .command("ip")
                    .args(["link", "set", node.name(), "master", crate::network::BRIDGE])
                    .run()?;
            }
            Fault::FullDisk => {
                // A guest's disk is too large, and sparse.
                let node = if node.own.guest { self.cluster.node("node1") } else { node };
                self.note("full disk", &format!("{} for {length:?}", node.name()));
                // It takes what there is, and then fails.
                let said = node.command("fallocate").args(["--length=1T", FILLER]).output()?.stderr;
                let taken = node.run(&["stat", "--format=%b", FILLER])?;
                ensure!(said.contains("No space left") && taken.trim() != "0", "the disk was not filled: {said}");
                self.change()?;
                sleep(length);
                node.run(&["rm", FILLER])?;
            }
        }
        Ok(())
    }

    /// Returns how many processes got the signal.
    fn signal(&self, pattern: &str, signal: &str) -> Result<usize> {
        self.cluster.nodes().iter().map(|node| signal_on(node, pattern, signal)).sum()
    }

    fn hang(&mut self, what: &str, pattern: Option<&str>, class: &'static str) -> Result<()> {
        if self.apps.iter().all(|app| app.class != class) {
            self.create(class)?;
        }
        // So that a writer is there to feel it.
        self.check()?;
        let send = |signal: &str| {
            pattern.map_or_else(|| self.minio.signal(signal), |pattern| self.signal(pattern, signal).map(drop))
        };
        send("STOP")?;
        let began = Instant::now();
        let is_shown = |app: &App| self.get(&format!("pvc/{}", app.name)).is_ok_and(|claim| is_unhealthy(&claim));
        let all_show = || Ok(self.apps.iter().filter(|app| app.class == class).all(is_shown).then_some(()));
        let shown = wait_within(LONGEST_HANG, &format!("the claims to show the hang of {what}"), all_show);
        let length = began.elapsed();
        // The witness must see it too.
        sleep(Duration::from_secs(3));
        send("CONT")?;
        shown.with_context(|| self.diagnosis())?;
        self.note(&format!("hang {what}"), &format!("shown after {length:.0?}"));
        Ok(())
    }

    fn kill_behind_front(&mut self) -> Result<()> {
        if self.apps.iter().all(|app| app.class != KEEP) {
            self.create(KEEP)?;
        }
        let ledger = self.apps.iter().find(|app| app.class == KEEP).context("it has just been made")?.ledger.clone();
        let holds = wait_within(PATIENCE, &format!("{} to hold its log open", ledger.name), || {
            self.revive()?;
            ledger.set_within(REST_PATIENCE, Mode::Hold).map(Some)
        });
        holds.with_context(|| self.diagnosis())?;
        // A descriptor that an earlier fault has broken fails within a round.
        ledger.await_round()?;
        let before = ledger.errors()?;
        self.kill("the clients behind a front", &format!("^bindfs -f /{KEEP} "))?;
        ledger.await_round().with_context(|| self.diagnosis())?;
        let errors = ledger.errors()?;
        ensure!(errors == before, "{} has felt the kill: {}", ledger.name, errors.trim_start_matches(&before));
        Ok(())
    }

    /// Waits until there is one to kill.
    fn kill(&mut self, what: &str, pattern: &str) -> Result<()> {
        let killed = wait_within(PATIENCE, &format!("{what} to run"), || {
            let killed = self.signal(pattern, "KILL")?;
            if killed == 0 {
                self.revive()?;
            }
            Ok((killed > 0).then_some(killed))
        });
        let killed = killed.with_context(|| self.diagnosis())?;
        self.note(&format!("kill {what}"), &format!("{killed} processes"));
        Ok(())
    }

    /// Shuts each volume's filesystem down without flushing it. Stopping a guest does that by itself.
    fn drop_unwritten_data(&mut self, node: &Node) -> Result<()> {
        if node.own.guest {
            return Ok(());
        }
        // An agent that ran on would see the shutdowns, and could mount and freeze a volume after them.
        signal_on(node, AGENT, "STOP")?;
        for (device, point) in staged_on(node)? {
            if node.shut_down_filesystem(&point).is_ok() {
                self.note("shut down unflushed", &device);
            }
        }
        Ok(())
    }
}

/// Returns how many processes got the signal. A node sees only its own.
fn signal_on(node: &Node, pattern: &str, signal: &str) -> Result<usize> {
    let ids = node.command("pgrep").args(["-f", pattern]).output()?.stdout;
    Ok(ids.lines().filter(|id| node.run(&["kill", "-s", signal, id]).is_ok()).count())
}

/// A mount point for each device that holds a staged volume.
fn staged_on(node: &Node) -> Result<BTreeMap<String, PathBuf>> {
    let is_volume = |mount: &Mount| mount.target.ends_with("globalmount") && mount.source.starts_with("/dev/");
    Ok(node.mounts()?.into_iter().filter(is_volume).map(|mount| (mount.source, mount.target)).collect())
}
