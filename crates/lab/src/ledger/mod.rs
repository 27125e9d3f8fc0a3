//! The ledger: one workload for every kind of volume. It appends, overwrites, renames, truncates and syncs,
//! and records what was acknowledged. Its judge reads the bytes back from somewhere that no cache of the
//! writer's can answer for. Both are the program `examples/ledger.rs`; [`Ledger`] drives them.

mod judge;
mod steps;
mod writer;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::wait::PATIENCE;
use crate::{Node, image, wait_for, wait_within, workspace};

/// Busybox, and the program as `/ledger`.
pub const IMAGE: &str = "ledger:lab";
/// On no disk that a test fills or cuts off. Each ledger has a directory here, with the files below.
const NOTES: &str = "/var/log/ledger";
const ACKNOWLEDGED: &str = "acknowledged";
const ERRORS: &str = "errors";
const MODE: &str = "mode";
const MODE_IN_FORCE: &str = "mode-in-force";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// Open a file for each step.
    Write,
    /// Also keep the log open, and make every other append through that descriptor.
    Hold,
    /// Close everything, and take no step.
    Rest,
    /// Acknowledge one append without making it, which the judge must find.
    Withhold,
}

/// What the judge found: how many acknowledged steps are whole, or which are lost.
pub type Verdict = Result<u64>;

/// One ledger, whose writer runs in pods on one node.
#[derive(Clone, Debug)]
pub struct Ledger {
    pub name: String,
    pub node: Node,
}

/// How far a writer that runs has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    pub(crate) process: u64,
    pub(crate) steps: u64,
    /// The length of its list of errors.
    pub(crate) errors: u64,
    /// Its last error is ENOSPC.
    pub(crate) lacked_space: bool,
    pub(crate) rests: bool,
}

/// By the names of their ledgers.
pub(crate) fn writers_on(node: &Node) -> Result<BTreeMap<String, Progress>> {
    let script = format!(
        r#"pgrep -af '^/ledger write ' | while read -r id _ _ name _; do
            cd {NOTES}/$name && echo $name $id $(stat -c %s {ACKNOWLEDGED} {ERRORS}) \
                $(tail -n1 {ERRORS} | grep -c 'os error 28)') $(grep -s Rest {MODE_IN_FORCE} | wc -l)
        done; true"#
    );
    let parse = |line: &str| {
        let (name, numbers) = line.split_once(' ')?;
        let numbers: Option<Vec<u64>> = numbers.split(' ').map(|number| number.parse().ok()).collect();
        let [process, steps, errors, lacked_space, rests] = numbers?[..] else { return None };
        Some((name.into(), Progress { process, steps, errors, lacked_space: lacked_space > 0, rests: rests > 0 }))
    };
    Ok(node.run(&["busybox", "sh", "-c", &script])?.lines().filter_map(parse).collect())
}

/// The program, as any node can run it.
pub fn program() -> Result<&'static Path> {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    if BUILT.get().is_none() {
        workspace::cargo().args(["build", "--workspace", "--locked", "--example=ledger"]).run()?;
    }
    Ok(BUILT.get_or_init(|| workspace::target_dir().join("debug/examples/ledger")))
}

impl crate::Cluster {
    /// Imports the writer's image: busybox, and the program.
    pub fn import_ledger(&self) -> Result<()> {
        let archive = self.dir().join("ledger.tar");
        image::on_busybox(&archive, &[IMAGE.into()], &[program()?])?;
        self.import_image(archive)
    }
}

impl Ledger {
    /// The spec of a pod that writes to the claim, which it has at `/data`.
    pub fn pod_spec(&self, claim: &str, pause: Duration) -> Value {
        let script = format!("trap exit TERM; /ledger write {} /data /notes {} & wait", self.name, pause.as_millis());
        let mounts = json!([{"name": "data", "mountPath": "/data"}, {"name": "notes", "mountPath": "/notes"}]);
        let container =
            json!({"name": "writer", "image": IMAGE, "command": ["sh", "-c", script], "volumeMounts": mounts});
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "notes", "hostPath": {"path": self.note(""), "type": "DirectoryOrCreate"}}]);
        // A pod network would cost a guest more than the pod's own work.
        json!({"hostNetwork": true, "nodeSelector": {"kubernetes.io/hostname": self.node.name()},
            "containers": [container], "volumes": volumes})
    }

    /// Lets its pods run on any plain node, by giving all of those one directory for its notes. Returns what such a
    /// pod's spec needs in place of its `nodeSelector`.
    pub fn roam(&self, cluster: &crate::Cluster) -> Result<Value> {
        let notes = cluster.dir().join(format!("ledger-{}", self.name));
        std::fs::create_dir_all(&notes)?;
        for node in cluster.nodes().iter().filter(|node| node.is_running() && !node.own.guest) {
            let link = format!("mkdir -p {NOTES}; ln -sfn {} {NOTES}/{}", notes.display(), self.name);
            node.run(&["sh", "-ec", &link])?;
        }
        let wish = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [self.node.name()]});
        let preferred = json!([{"weight": 100, "preference": {"matchExpressions": [wish]}}]);
        Ok(
            json!({"nodeSelector": null, "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}),
        )
    }

    /// The same for a raw volume.
    pub fn raw_pod_spec(&self, claim: &str, pause: Duration) -> Value {
        let mut spec = self.pod_spec(claim, pause);
        let container = &mut spec["containers"][0];
        container["volumeMounts"] = json!([container["volumeMounts"][1]]);
        container["volumeDevices"] = json!([{"name": "data", "devicePath": "/data"}]);
        spec
    }

    fn note(&self, file: &str) -> String {
        format!("{NOTES}/{}/{file}", self.name)
    }

    /// How many steps have been acknowledged.
    pub fn acknowledged(&self) -> Result<u64> {
        Ok(self.node.run(&["busybox", "stat", "-c", "%s", &self.note(ACKNOWLEDGED)])?.trim().parse()?)
    }

    /// The steps that have failed, a line each. A failed step is no loss.
    pub fn errors(&self) -> Result<String> {
        self.node.run(&["busybox", "cat", &self.note(ERRORS)])
    }

    /// Waits until a step of each kind has been acknowledged from now on.
    pub fn await_round(&self) -> Result<()> {
        let before = wait_for("the writer", || self.acknowledged().map(Some))?;
        wait_for(&format!("ledger {} to write", self.name), || {
            ensure!(self.acknowledged()? > before + steps::ROUND.len() as u64, "{}", self.describe()?);
            Ok(Some(()))
        })
    }

    /// To explain a writer that does not go on: its orders, its last error, and where it waits in the kernel.
    pub(crate) fn describe(&self) -> Result<String> {
        let script = format!(
            r#"cd {NOTES}/$0; echo "asked for $(cat {MODE}), obeys $(cat {MODE_IN_FORCE}), last error: $(tail -n1 {ERRORS})"
            for id in $(pgrep -f "^/ledger write $0 "); do grep State /proc/$id/status; cat /proc/$id/stack; done; true"#
        );
        self.node.run(&["busybox", "sh", "-c", &script, &self.name])
    }

    /// Tells the writer, and waits until it has obeyed.
    pub fn set(&self, mode: Mode) -> Result<()> {
        self.set_within(PATIENCE, mode)
    }

    pub(crate) fn set_within(&self, patience: Duration, mode: Mode) -> Result<()> {
        let asked = self.ask_for(mode)?;
        wait_within(patience, &format!("ledger {} to {mode:?}", self.name), || {
            let in_force = self.node.run(&["busybox", "cat", &self.note(MODE_IN_FORCE)])?;
            ensure!(in_force == asked, "{}", self.describe()?);
            Ok(Some(()))
        })
    }

    /// Returns the request, which no earlier one equals.
    pub(crate) fn ask_for(&self, mode: Mode) -> Result<String> {
        let asked = json!([mode, fastrand::u64(..)]).to_string();
        let script = r#"printf %s "$0" > "$1.new" && mv "$1.new" "$1""#;
        self.node.run(&["busybox", "sh", "-c", script, &asked, &self.note(MODE)]).map(|_| asked)
    }

    /// Runs a shell script on the node, in which the command `judge PATH` judges a directory, or a raw
    /// volume's bytes. An error says that they could not be read, or that there is nothing to judge yet.
    pub fn judge_by(&self, node: &Node, script: &str) -> Result<Verdict> {
        let acknowledged = self.acknowledged()?;
        ensure!(acknowledged > 0, "ledger {} has acknowledged no step", self.name);
        let judge = format!("judge() {{ {} judge {} \"$1\" {acknowledged}; }}", program()?.display(), self.name);
        let said = node.run(&["unshare", "--mount", "sh", "-ec", &format!("{judge}\n{script}")])?;
        Ok(match said.lines().last() {
            Some("whole") => Ok(acknowledged),
            said => Err(anyhow::anyhow!("ledger {} of {acknowledged} steps: {}", self.name, said.unwrap_or_default())),
        })
    }

    /// A command for a pod of [`IMAGE`] that has a copy of the volume at `path`. It fails unless the copy is of one
    /// instant, at which a number of steps within this range had been acknowledged.
    pub fn copy_judge(&self, path: &str, acknowledged: &RangeInclusive<u64>) -> String {
        format!("/ledger copy {} {path} {} {}", self.name, acknowledged.start(), acknowledged.end())
    }

    /// Judges a backend that is a directory of the node.
    pub fn judge_directory(&self, node: &Node, directory: &str) -> Result<Verdict> {
        self.judge_by(node, &format!("judge {directory}"))
    }

    /// Judges a fresh mount of a copy of the volume's image or device, which holds only what has left the
    /// volume's own filesystem. The writer must be at rest.
    pub fn judge_disk(&self, node: &Node, disk: &str) -> Result<Verdict> {
        let script = format!(
            "mount -t tmpfs tmpfs /mnt; cd /mnt; mkdir fresh
             bytes() {{ dd if={disk} iflag=direct bs=1M status=none \"$@\"; }}
             # A journal may be written back meanwhile.
             for attempt in 1 2 3; do bytes of=copy conv=sparse; bytes | cmp -s copy && break; [ $attempt != 3 ]; done
             mount -o loop copy fresh 2>/dev/null || mount -o loop,nouuid copy fresh; judge fresh; umount fresh"
        );
        self.judge_by(node, &script)
    }
}

/// The program's `main`.
pub fn main(args: &[String]) -> Result<()> {
    match args {
        [role, ledger, volume, notes, pause] if role == "write" => {
            writer::run(ledger, volume.as_ref(), notes.as_ref(), Duration::from_millis(pause.parse()?))?
        }
        [role, ledger, volume, acknowledged] if role == "judge" => {
            let lost = judge::lost(ledger, volume.as_ref(), acknowledged.parse()?)?;
            match lost.first() {
                None => println!("whole"),
                Some(first) => {
                    println!("has lost {}, the first being {first}: {:?}", lost.len(), steps::step(*first).1)
                }
            }
        }
        [role, ledger, copy, least, most] if role == "copy" => {
            // A step is whole before it is acknowledged.
            let steps = judge::instant(ledger, copy.as_ref(), most.parse::<u64>()? + 1)?;
            let Some(steps) = steps else { bail!("the copy is of no instant up to step {most}") };
            ensure!(steps >= least.parse()?, "the copy has only {steps} of {least} steps");
            println!("{steps}");
        }
        _ => bail!(
            "usage: ledger write NAME VOLUME NOTES PAUSE_MS | judge NAME VOLUME ACKNOWLEDGED | copy NAME COPY LEAST MOST"
        ),
    }
    Ok(())
}
