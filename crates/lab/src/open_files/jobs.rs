//! Four jobs in one pod, which all have their working directory on the volume. One tar extracts trees, another
//! creates archives, sqlite commits on one connection, and a logger appends. None repeats a call that has failed.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::IMAGE;
use crate::{Node, wait_for};

const WORK: &str = concat!(include_str!("tree.sh"), include_str!("work.sh"));
const JUDGE: &str = concat!(include_str!("tree.sh"), include_str!("judge.sh"));
/// As `work.sh` names them, in the order of the judge's arguments.
const JOBS: [&str; 4] = ["extract", "archive", "sqlite", "logger"];

/// How many trees, archives, rows and lines the jobs have made.
pub type Steps = [u64; JOBS.len()];

#[derive(Clone, Debug)]
pub struct Jobs {
    pub name: String,
    pub node: Node,
}

impl Jobs {
    /// Where they work, within the volume.
    pub const DIRECTORY: &str = "jobs";

    /// The spec of their pod, which has the claim at `/data`.
    pub fn pod_spec(&self, claim: &str) -> Value {
        let mounts = json!([{"name": "data", "mountPath": "/data"}, {"name": "notes", "mountPath": "/notes"}]);
        let container = json!({"name": "jobs", "image": IMAGE, "command": ["sh", "-c", WORK], "volumeMounts": mounts});
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "notes", "hostPath": {"path": self.notes(), "type": "DirectoryOrCreate"}}]);
        // A pod network would cost a guest more than the pod's own work.
        json!({"hostNetwork": true, "restartPolicy": "Never", "nodeSelector": {"kubernetes.io/hostname": self.node.name()},
            "containers": [container], "volumes": volumes})
    }

    fn notes(&self) -> String {
        format!("/run/jobs/{}", self.name)
    }

    fn in_notes(&self, script: &str) -> Result<String> {
        self.node.run(&["busybox", "sh", "-ec", &format!("cd {}; {script}", self.notes())])
    }

    /// All that the jobs have complained of.
    pub fn errors(&self) -> Result<String> {
        self.in_notes("cat errors")
    }

    fn steps(&self) -> Result<Steps> {
        let sizes = self.in_notes(&format!("stat -c %s {}", JOBS.join(" ")))?;
        let sizes: Vec<u64> = sizes.lines().map(str::parse).collect::<Result<_, _>>()?;
        Ok(sizes[..].try_into()?)
    }

    /// Waits until each job has finished a step from now on.
    pub fn await_progress(&self) -> Result<()> {
        let before = wait_for("the jobs to start", || self.steps().map(Some))?;
        self.await_unless_failed("each job to take a step", || {
            let now = self.steps()?;
            ensure!(now.iter().zip(before).all(|(now, before)| *now > before), "{JOBS:?} have taken {now:?}");
            Ok(())
        })
    }

    /// Has each job finish its step, and close its files. Before that, sqlite checks its database.
    pub fn stop(&self) -> Result<Steps> {
        self.in_notes("touch stop")?;
        self.await_unless_failed("the jobs to end", || {
            let ended = self.in_notes("cat ended")?;
            ensure!(ended.lines().count() == JOBS.len(), "only these have: {ended:?}");
            Ok(())
        })?;
        self.steps()
    }

    fn await_unless_failed(&self, what: &str, check: impl Fn() -> Result<()>) -> Result<()> {
        let errors = wait_for(what, || {
            let checked = check();
            let errors = self.errors()?;
            if errors.is_empty() {
                checked?;
            }
            Ok(Some(errors))
        })?;
        if !errors.is_empty() {
            bail!("a job has failed:\n{errors}");
        }
        Ok(())
    }

    /// Fails unless the node's directory has exactly what these steps have made. It is the backend's
    /// [`Self::DIRECTORY`], or a copy of that.
    pub fn judge(node: &Node, directory: &str, steps: Steps, keeps_empty_directories: bool) -> Result<()> {
        let judge = node.command("sh").args(["-s", directory]).args(steps.map(|count| count.to_string()));
        judge.arg(keeps_empty_directories.to_string()).env("TMPDIR", "/run").stdin(JUDGE).run().map(drop)
    }
}
