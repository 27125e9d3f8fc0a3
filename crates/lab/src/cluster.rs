//! A cluster, as tests and xtask drive it. The process that starts one is its owner, and holds a
//! pipe to its supervisor. However the owner ends, the pipe closes and the supervisor cleans up.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ChildStdin;

use anyhow::{Context, Result, ensure};

use crate::helper::{self, Role};
use crate::network::MAX_NODES;
use crate::state::{Spec, State};
use crate::{Api, Cmd, Node, Platform, base_images, files, guest, pki, tools, wait_for, wait_until, workspace};

/// A node keeps Mountwright's image twice, packed and unpacked, and kubelet wants 15% free.
const SMALLEST_DISK: u64 = 1 << 30;
/// In the control plane's own /run.
const ETCD_SNAPSHOT: &str = "/run/etcd-snapshot";

#[derive(Clone, Debug)]
pub struct Options {
    /// A program whose `main` begins with [`helper::dispatch`]. The tests of this crate have one
    /// in `env!("CARGO_BIN_EXE_lab")`.
    pub helper: PathBuf,
    pub nodes: u8,
    /// Gives each node a filesystem of this many bytes for /var/lib and /srv, and switches on
    /// kubelet's disk eviction. Otherwise they are plain directories on the machine's disk.
    pub disk: Option<u64>,
    /// Has kubelet restart a container within a second, however often it has ended. Kubernetes 1.30 cannot.
    pub quick_restarts: bool,
    /// Once the cluster has started, leave it running until [`Cluster::down`].
    pub keep: bool,
}

impl Options {
    /// Two nodes with plain directories, which end with their owner.
    pub fn new(helper: impl Into<PathBuf>) -> Self {
        Self { helper: helper.into(), nodes: 2, disk: None, quick_restarts: false, keep: false }
    }
}

#[derive(Debug)]
pub struct Cluster {
    state: State,
    /// Held only by an owner whose end is the cluster's end.
    tether: Option<ChildStdin>,
}

impl Cluster {
    /// Installs what is missing, starts a cluster, and waits until its nodes can run pods.
    pub fn start(options: Options) -> Result<Self> {
        ensure!((1..=MAX_NODES).contains(&options.nodes), "a lab has 1 to {MAX_NODES} nodes");
        ensure!(
            options.disk.is_none_or(|size| size >= SMALLEST_DISK),
            "a node's disk needs at least {} MiB",
            SMALLEST_DISK >> 20
        );
        let platform = Platform::from_environment()?;
        tools::ensure_for(platform)?;
        let state = State::create(Spec {
            nodes: options.nodes,
            disk: options.disk,
            quick_restarts: options.quick_restarts,
            platform,
            log_archive: workspace::target_dir().join("lab-logs"),
        })?;
        let tether = Cmd::new(&options.helper)
            .args(&helper::command_line(&state, Role::Supervisor)[1..])
            .log_to(state.log("supervisor"))
            .spawn_tethered()
            .inspect_err(|_| drop(files::remove_tree(&state.dir)))?;
        let mut cluster = Self { state, tether: Some(tether) };
        let logs = cluster.saved_logs();
        (cluster.boot()).with_context(|| format!("the cluster did not start; see {}", logs.display()))?;
        if options.keep {
            files::write(&cluster.state.kept(), "")?;
            cluster.tether = None;
        }
        Ok(cluster)
    }

    /// A cluster that another process started. Dropping the result leaves it running.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { state: State::open(dir.as_ref())?, tether: None })
    }

    /// Ends the cluster, and waits until nothing is left of it but its saved logs.
    pub fn down(mut self) -> Result<()> {
        self.end()
    }

    /// The state directory, for [`Self::open`].
    pub fn dir(&self) -> &Path {
        &self.state.dir
    }

    pub fn platform(&self) -> Platform {
        self.state.spec.platform
    }

    /// Whether it was started with [`Options::disk`].
    pub fn has_own_disks(&self) -> bool {
        self.state.spec.disk.is_some()
    }

    /// Where the logs of the components and the pods go when the cluster ends.
    pub fn saved_logs(&self) -> PathBuf {
        helper::saved_logs(&self.state)
    }

    /// The administrator's kubeconfig. Its server is only reachable through [`Self::command`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.state.kubeconfig("admin")
    }

    /// A command on the cluster's network, with `KUBECONFIG` and `PATH` set.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        self.state.command(program)
    }

    /// The network that [`Self::command`] is in.
    pub(crate) fn network(&self) -> Result<std::fs::File> {
        Ok(std::fs::File::open(format!("/proc/{}/ns/net", self.state.init()?.pid.as_raw_nonzero()))?)
    }

    pub fn api(&self) -> Api {
        self.state.api()
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.command("kubectl").args(args).run()
    }

    pub fn helm(&self, args: &[&str]) -> Result<String> {
        self.command("helm").args(args).run()
    }

    /// `kubectl apply`, as a user would run it.
    pub fn apply(&self, manifest: &str) -> Result<()> {
        let apply = self.command("kubectl").args(["apply", "-f", "-"]);
        apply.stdin(manifest).run().map(drop)
    }

    /// Runs a shell script in a pod, and returns its stdout.
    pub fn exec(&self, namespace: &str, pod: &str, script: &str) -> Result<String> {
        self.kubectl(&["exec", "-n", namespace, pod, "--", "sh", "-c", script])
    }

    /// Loads an image archive on every node. A stopped node loads it when it starts.
    pub fn import_image(&self, archive: impl AsRef<Path>) -> Result<()> {
        let archive = archive.as_ref();
        let _one_importer = files::lock(&self.dir().join("images.lock"))?;
        let images = self.state.images();
        let earlier = files::list(&images);
        // A repeat would change nothing, and would keep a guest busy for long.
        if let Some(last) = earlier.last()
            && Cmd::new("cmp").arg("--silent").args([last, archive]).output()?.status.success()
        {
            return Ok(());
        }
        let copy = images.join(format!("{:04}.tar", earlier.len()));
        let imported = fs::copy(archive, &copy).map_err(Into::into).and_then(|_| {
            self.on_every_node(|node| match node.is_running() {
                true => node.load_images(),
                false => Ok(()),
            })
        });
        // An archive that containerd refuses must not stop the next import or the next boot.
        imported
            .inspect_err(|_| drop(fs::remove_file(&copy)))
            .with_context(|| format!("cannot import {}", archive.display()))
    }

    /// Installs or upgrades the chart with the image `mountwright:dev`, and waits for its pods.
    /// The image must have been imported.
    pub fn install(&self, extra_helm_args: &[&str]) -> Result<()> {
        self.command("helm")
            .args(["upgrade", "--install", "mountwright"])
            .arg(workspace::chart())
            .args(["-n", "mountwright", "--create-namespace", "--wait"])
            .args(["--set", "image.repository=mountwright"])
            .args(["--set", "image.tag=dev"])
            .args(extra_helm_args)
            .run()
            .map(drop)
    }

    /// Kills etcd, the API server, the controller manager and the scheduler. The nodes run on.
    pub fn stop_control_plane(&self) -> Result<()> {
        files::write(&self.state.outage(), "")?;
        let etcd = self.command("cat").arg(helper::ETCD_PID_FILE).run()?;
        self.command("kill").args(["-KILL", &etcd]).run()?;
        wait_until("the control plane to stop", || Ok(!self.state.api_ready().exists()))
    }

    /// Call it while the control plane is stopped. A kubelet registers again only when it restarts.
    pub fn wipe_etcd(&self) -> Result<()> {
        self.command("rm").args(["-rf", "--one-file-system", helper::ETCD_DATA]).run().map(drop)
    }

    /// Takes a snapshot of etcd. Call it while the control plane is stopped.
    pub fn save_etcd(&self) -> Result<()> {
        self.command("cp").args(["-aT", helper::ETCD_DATA, ETCD_SNAPSHOT]).run().map(drop)
    }

    /// Puts that snapshot back, with its old revision. Call it while the control plane is stopped.
    pub fn restore_etcd(&self) -> Result<()> {
        self.wipe_etcd()?;
        self.command("mv").args(["-T", ETCD_SNAPSHOT, helper::ETCD_DATA]).run().map(drop)
    }

    pub fn start_control_plane(&self) -> Result<()> {
        fs::remove_file(self.state.outage())?;
        wait_until("the control plane", || Ok(self.state.api_ready().exists()))
    }

    /// Adds a guest as the next node, and waits until it can run pods. Import images first: the
    /// machine unpacks those for the guest, which is slow at unpacking later ones itself.
    pub fn add_guest(&self) -> Result<Node> {
        tools::Kit::ensure(self.platform().kernel)?;
        let _no_importer = files::lock(&self.dir().join("images.lock"))?;
        let own = self.state.possible_nodes().nth(self.state.nodes().count());
        let own = own.with_context(|| format!("a lab has at most {MAX_NODES} nodes"))?;
        // An earlier attempt may have left half a node.
        files::remove_tree(&own.dir)?;
        pki::admit(&self.state, &own)?;
        guest::node::create(&self.state, &own)?;
        files::write(&own.joined(), "")?;
        let node = self.try_node(&own.name)?;
        node.start().with_context(|| format!("the guest did not start; see {}", self.saved_logs().display()))?;
        Ok(node)
    }

    /// # Panics
    /// If the cluster has no such node.
    #[track_caller]
    pub fn node(&self, name: &str) -> Node {
        match self.try_node(name) {
            Ok(node) => node,
            Err(error) => panic!("{error}"),
        }
    }

    pub fn try_node(&self, name: &str) -> Result<Node> {
        Ok(Node { cluster: self.state.clone(), own: self.state.node(name)? })
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.state.nodes().map(|n| self.node(&n.name)).collect()
    }

    fn boot(&self) -> Result<()> {
        wait_until("the cluster's namespaces", || {
            let failed = !self.dir().exists();
            Ok(failed || self.state.open_to_nodes().exists())
        })?;
        self.state.init()?;
        fs::create_dir(self.state.images())?;
        base_images::write_archive(&self.state.images().join("0000.tar"))?;
        self.on_every_node(Node::start)?;
        // Until this account exists, the API server refuses pods.
        wait_for("the default service account", || self.api().get("serviceaccount/default").map(|_| Some(())))
    }

    fn on_every_node(&self, action: impl Fn(&Node) -> Result<()> + Sync) -> Result<()> {
        let nodes = self.nodes();
        std::thread::scope(|scope| {
            let threads: Vec<_> = nodes.iter().map(|n| scope.spawn(|| action(n))).collect();
            threads
                .into_iter()
                .try_for_each(|thread| (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn end(&mut self) -> Result<()> {
        self.tether = None;
        helper::tear_down(&self.state)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.tether.is_none() {
            return;
        }
        if let Err(error) = self.end() {
            eprintln!("cannot clean up {}: {error:#}", self.dir().display());
        }
        if std::thread::panicking() {
            eprintln!("The cluster's logs: {}", self.saved_logs().display());
        }
    }
}
