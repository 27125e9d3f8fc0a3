//! An operator's work, with only the files of a release, outside the checkout. node3 is a spare name.

mod backups;
#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod doctor;
mod manifests;
mod monitoring;
mod moves;
mod platforms;
mod recovery;
mod repair;
mod reports;
mod snapshots;

use std::path::PathBuf;

use anyhow::ensure;
use lab::{Cluster, Cmd, Options, Output, dist};
use serde_json::Value;

use crate::common::{Scene, eventually};

const AT_ONCE: usize = 8;

fn start() -> Cluster {
    let cluster = Cluster::start(Options { nodes: 3, ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.node("node3").stop().unwrap();
    cluster.kubectl(&["delete", "node", "node3"]).unwrap();
    let dir = release_dir(&cluster);
    let release = dist::build(&dir, "registry.example/mountwright").unwrap();
    let checked = Cmd::new("env").arg("-C").arg(&dir).args(["sha256sum", "--check"]).arg(release.checksums).run();
    assert_eq!(checked.unwrap().matches(": OK").count(), 4);
    Cmd::new("tar").arg("-xf").arg(release.program).arg("-C").arg(&dir).run().unwrap();
    cluster.import_image(release.image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster.import_ledger().unwrap();
    install(&cluster, &[]);
    cluster
}

fn release_dir(cluster: &Cluster) -> PathBuf {
    cluster.dir().join("release")
}

/// How full the machine's own disk is must not decide a test, so the default pool has no reserve. The controller
/// stays on the node that no test takes away.
fn install(cluster: &Cluster, flags: &[&str]) {
    let chart = release_dir(cluster).join(format!("mountwright-{}.tgz", dist::VERSION));
    let helm = cluster.command("helm").args(["upgrade", "--install", "mountwright"]).arg(chart);
    helm.args(["-n", "mountwright", "--create-namespace", "--set=logFormat=json,defaultPool.reserve=0"])
        .arg(r#"--set-json=controller.nodeSelector={"kubernetes.io/hostname":"node1"}"#)
        .args(flags)
        .run()
        .unwrap();
}

impl Scene {
    /// `kubectl mountwright`, with `line` split at spaces.
    fn plugin(&self, line: &str) -> Cmd {
        let script = format!("PATH={}:$PATH exec kubectl mountwright \"$@\"", release_dir(self).display());
        self.command("sh").args(["-c", &script, "sh"]).args(line.split(' '))
    }

    #[track_caller]
    fn operate(&self, line: &str) -> String {
        self.plugin(line).run().unwrap()
    }

    #[track_caller]
    fn operate_json(&self, line: &str) -> Value {
        serde_json::from_str(&self.operate(&format!("{line} -o json"))).unwrap()
    }

    /// Runs a command that must succeed at its first try, and returns all that it says.
    #[track_caller]
    fn command_says(&self, line: &str) -> String {
        let output = self.plugin(line).deadline(lab::LONG_DEADLINE).output().unwrap();
        println!("$ {line}\n{}{}", output.stdout, output.stderr);
        assert!(output.status.success(), "{output:?}");
        output.stdout + &output.stderr
    }

    /// Waits until the command ends with this status, and says all of these words.
    #[track_caller]
    fn await_answer(&self, line: &str, code: i32, words: &[&str]) {
        eventually(&format!("`{line}` to say {words:?}"), || {
            let Output { status, stdout, stderr } = self.plugin(line).output()?;
            let said = stdout + &stderr;
            ensure!(status.code() == Some(code) && words.iter().all(|word| said.contains(word)), "{status}: {said}");
            Ok(())
        });
    }
}
