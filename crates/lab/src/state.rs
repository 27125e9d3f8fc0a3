//! A cluster's state directory. The owner, the supervisor and every PID 1 are separate processes,
//! and all that they know of each other is in these files.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::network::MAX_NODES;
use crate::process::Process;
use crate::{Api, Cmd, Platform, files};

/// On a disk, unlike many a /tmp, and outside the directories that nodes cover with their own.
const PARENT: &str = "/var/tmp";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Spec {
    pub nodes: u8,
    pub disk: Option<u64>,
    pub quick_restarts: bool,
    pub platform: Platform,
    /// Where the logs go when the cluster ends.
    pub log_archive: PathBuf,
}

#[derive(Clone, Debug)]
pub(crate) struct State {
    pub dir: PathBuf,
    pub spec: Spec,
}

impl State {
    pub fn create(spec: Spec) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let dir = builder.prefix("mountwright-lab-").tempdir_in(PARENT)?;
        // It will hold the cluster's keys.
        rustix::fs::chmod(dir.path(), rustix::fs::Mode::RWXU)?;
        files::write(&dir.path().join("lab.json"), serde_json::to_vec(&spec)?)?;
        fs::create_dir(dir.path().join("log"))?;
        let dir = dir.keep();
        Ok(Self { dir, spec })
    }

    pub fn open(dir: &Path) -> Result<Self> {
        let spec = fs::read(dir.join("lab.json"));
        let spec = spec.with_context(|| format!("there is no cluster in {}", dir.display()))?;
        Ok(Self { dir: dir.canonicalize()?, spec: serde_json::from_slice(&spec)? })
    }

    /// The nodes that the cluster started with, then the guests that it has gained.
    pub fn nodes(&self) -> impl Iterator<Item = NodeState> {
        self.possible_nodes().take_while(|node| !node.guest || node.joined().exists())
    }

    /// The nodes that exist, then the guests that could follow them.
    pub fn possible_nodes(&self) -> impl Iterator<Item = NodeState> {
        (1..=MAX_NODES).map(|number| NodeState {
            number,
            name: format!("node{number}"),
            dir: self.dir.join(format!("node{number}")),
            guest: number > self.spec.nodes,
        })
    }

    pub fn node(&self, name: &str) -> Result<NodeState> {
        let node = self.nodes().find(|node| node.name == name);
        node.with_context(|| format!("no node {name:?}: the last is node{}", self.nodes().count()))
    }

    /// The cluster's own copy of the helper program, which a rebuild cannot change under it.
    pub fn helper(&self) -> PathBuf {
        self.dir.join("helper")
    }

    pub fn log(&self, component: &str) -> PathBuf {
        self.dir.join(format!("log/{component}.log"))
    }

    pub fn pki(&self, file: &str) -> String {
        format!("{}/pki/{file}", self.dir.display())
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.dir.join(format!("{user}.kubeconfig"))
    }

    /// Image archives that every node loads, in order of name.
    pub fn images(&self) -> PathBuf {
        self.dir.join("images")
    }

    /// Exists once the bridge and the disks are there.
    pub fn open_to_nodes(&self) -> PathBuf {
        self.dir.join("open-to-nodes")
    }

    pub fn api(&self) -> Api {
        Api(self.dir.join("api.sock"))
    }

    /// Exists once the API server is ready.
    pub fn api_ready(&self) -> PathBuf {
        self.dir.join("api-ready")
    }

    /// Exists while the control plane is to be down.
    pub fn outage(&self) -> PathBuf {
        self.dir.join("outage")
    }

    /// Exists if the cluster is to outlive its owner.
    pub fn kept(&self) -> PathBuf {
        self.dir.join("kept")
    }

    pub fn init_record(&self) -> PathBuf {
        self.dir.join("init.pid")
    }

    /// PID 1 of the namespaces that hold the control plane and, nested in them, the nodes.
    pub fn init(&self) -> Result<Process> {
        Process::find(&self.init_record()).context("the cluster is not running")
    }

    /// A command beside the control plane, in the caller's working directory.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        let here = std::env::current_dir().unwrap_or_else(|_| "/".into());
        self.as_admin(Cmd::inside(self.init().map(|p| p.pid), &here, program))
    }

    pub fn as_admin(&self, cmd: Cmd) -> Cmd {
        cmd.env("KUBECONFIG", self.kubeconfig("admin"))
            .env("KUBECACHEDIR", self.dir.join("kubectl-cache"))
            // The cluster's network has no route to a proxy.
            .env("NO_PROXY", "*")
            .env("no_proxy", "*")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NodeState {
    pub number: u8,
    pub name: String,
    pub dir: PathBuf,
    /// A virtual machine, and not a set of namespaces on the machine's kernel.
    pub guest: bool,
}

impl NodeState {
    /// Exists once a guest has all that it needs to boot.
    pub fn joined(&self) -> PathBuf {
        self.dir.join("joined")
    }

    /// Gives `ctr` the cluster's image archives that this node has not seen yet.
    pub fn load_images(&self, cluster: &State, ctr: impl Fn() -> Cmd) -> Result<()> {
        for archive in files::list(&cluster.images()) {
            let name = archive.file_name().context("an archive has a name")?;
            let loaded = self.dir.join("loaded").join(name);
            if !loaded.exists() {
                ctr().args(["--namespace=k8s.io", "images", "import"]).arg(&archive).run()?;
                files::write(&loaded, "")?;
            }
        }
        Ok(())
    }

    /// Holds the node's /var/lib and /srv. A disk of fixed size is mounted here, but only inside
    /// the cluster's namespaces. A guest has this directory only until its own disk is made of it.
    pub fn disk(&self) -> PathBuf {
        self.dir.join("disk")
    }

    pub fn disk_image(&self) -> PathBuf {
        self.dir.join("disk.img")
    }

    /// The node's /var/log. It is never on the disk image, so logs survive a full disk.
    pub fn var_log(&self) -> PathBuf {
        self.dir.join("var-log")
    }

    pub fn init_record(&self) -> PathBuf {
        self.dir.join("init.pid")
    }

    pub fn init(&self) -> Result<Process> {
        Process::find(&self.init_record()).with_context(|| format!("{} is stopped", self.name))
    }
}
