//! The volumes that this node exports. Each has a directory with its settings and its mount, which its
//! server's keeper follows. A node mounts another's export as it does a remote filesystem.

mod source;

use std::{collections::BTreeMap, net::IpAddr, path::Path, sync::Arc, time::Duration};

use api::node_exports::{EXPORTS_DIR, ExportReport, NodeExport, RECOVERY, SETTINGS};
use host::{Context, beneath, dir::Dir, mount};
use keeper::protocol::Order;
use parking_lot::Mutex;

use crate::{Agent, Job, JobError};

/// A backstop: the StorageNode, keepers and the table of mounts report what matters at once.
const SWEEP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Shares {
    /// What was last found of each export, and whether it serves a pod's mount.
    reports: Mutex<BTreeMap<String, (ExportReport, bool)>>,
}

impl Shares {
    pub(crate) fn reports(&self) -> Vec<ExportReport> {
        self.reports.lock().values().map(|(report, _)| report.clone()).collect()
    }

    /// The exports that must follow kubelet's mounts.
    pub(crate) fn borrowed(&self) -> Vec<String> {
        self.reports.lock().iter().filter(|(_, (_, borrowed))| *borrowed).map(|(name, _)| name.clone()).collect()
    }
}

/// Asks for the job of each export that is wanted or has a directory.
pub(crate) fn wake_all(agent: &Agent) {
    let present = std::fs::read_dir(agent.config.home().join(EXPORTS_DIR)).into_iter().flatten().flatten();
    present.for_each(|entry| agent.queue.add(Job::Export(entry.file_name().to_string_lossy().into_owned())));
    let node = agent.storage_node();
    node.iter()
        .flat_map(|node| &node.spec.exports)
        .for_each(|export| agent.queue.add(Job::Export(export.name.clone())));
}

/// This node's addresses. A server sees one of them, but which depends on the network plug-in.
pub(crate) fn addresses() -> Vec<String> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // kube-proxy's IPVS mode keeps every Service's address on an interface that is down.
    let usable = interfaces.filter(|found| found.is_oper_up() && !found.is_loopback() && !found.is_link_local());
    let sorted: std::collections::BTreeSet<IpAddr> = usable.map(|found| found.ip()).collect();
    sorted.iter().map(IpAddr::to_string).collect()
}

pub(crate) async fn tend(agent: &Arc<Agent>, name: String) -> Result<(), JobError> {
    // A StorageNode that is missing withdraws nothing. The name becomes a directory's.
    let Some(node) = agent.storage_node().filter(|_| name.parse::<api::VolumeId>().is_ok()) else { return Ok(()) };
    let wanted = node.spec.exports.iter().find(|export| export.name == name).cloned();
    let (worker, export, directory) = (agent.clone(), wanted.clone(), name.clone());
    let outcome = agent.on_disk(move |_| arrange(&worker, &directory, export)).await;

    let keepers = agent.keepers.of(&name);
    let has_successor = keepers.iter().any(|keeper| !keeper.report.retiring);
    for keeper in &keepers {
        let done = keeper.report.retiring && (has_successor || wanted.is_none());
        keeper.order(if done { Order::Dismiss } else { Order::Reload });
    }
    let report = wanted.map(|export| {
        let problem = outcome.as_ref().map_or_else(|error| Some(error.to_problem().to_string()), Clone::clone);
        let answered = keepers.iter().find_map(|keeper| keeper.report.answered.clone()).filter(|_| problem.is_none());
        let problem = problem.or_else(|| keepers.iter().find_map(|keeper| keeper.report.problem.clone()));
        (ExportReport { name: name.clone(), answered, problem, cure: None }, export.local_volume.is_none())
    });
    let mut reports = agent.shares.reports.lock();
    if reports.remove(&name) != report {
        agent.queue.add(Job::Report);
    }
    if let Some(report) = report {
        reports.insert(name.clone(), report);
        agent.queue.add_within(Job::Export(name), SWEEP);
    }
    Ok(outcome.map(drop)?)
}

/// Makes the export's directory what `wanted` says. Returns what is wrong with its volume.
fn arrange(agent: &Agent, name: &str, wanted: Option<NodeExport>) -> Result<Option<String>, engine::Error> {
    let (home, inside) = (Dir::root(&agent.config.home())?, Path::new("/").join(EXPORTS_DIR).join(name));
    let Some(dir) = (if wanted.is_some() { Some(home.resolve_or_create(&inside)?) } else { home.resolve(&inside)? })
    else {
        return Ok(None);
    };
    let path = agent.config.home().join(EXPORTS_DIR).join(name);
    let stored: NodeExport =
        dir.read(SETTINGS)?.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
    let store = |export: &NodeExport| {
        if *export != stored {
            dir.replace(SETTINGS, serde_json::json!(export).to_string().as_bytes())?;
            dir.sync()?;
        }
        host::Result::Ok(())
    };
    let withdraw = |export: &NodeExport| {
        store(&NodeExport { rules: Vec::new(), ..export.clone() })?;
        // This fails until the keeper has stopped the server. Its report then brings us back.
        source::release(agent, export, &path.join(export.data_path()))
    };
    let Some(export) = wanted else {
        withdraw(&stored)?;
        let descriptor = std::fs::File::open(&path).context(|| format!("open {}", path.display()))?;
        beneath::remove_tree(std::os::fd::AsFd::as_fd(&descriptor), RECOVERY)?;
        let data = path.join(stored.data_path());
        data.ancestors().take_while(|level| *level != path).try_for_each(mount::remove_point)?;
        [SETTINGS, &Dir::draft_of(SETTINGS)].into_iter().try_for_each(|file| dir.remove_file(file).map(drop))?;
        mount::remove_point(&path)?;
        return Ok(None);
    };
    dir.create_dir(RECOVERY, 0o700)?;
    // First, because the file says what to release.
    if stored.name.is_empty() {
        store(&export)?;
    }
    let data = path.join(export.data_path());
    data.parent().map(std::fs::create_dir_all).transpose().context(|| format!("make {}", data.display()))?;
    let refusal = source::provide(agent, &export, &data)?;
    if refusal.is_some() {
        return withdraw(&export).map(|()| refusal);
    }
    store(&export)?;
    // It is served all the same, so that its data can be copied out.
    source::fault(agent, &export, &data)
}
