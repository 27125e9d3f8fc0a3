//! Giving a pod its copy of a remote filesystem, and taking it away.

use std::{
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::{
    fuse_client,
    node_remotes::{RemoteClient, RemoteUser},
};
use host::{
    Context, beneath,
    filesystem::Usage,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    probe, swap,
};
use tonic::{Result, Status};

use super::{RemoteJob, read_only, unsent};
use crate::{Agent, healing::table::kubelet_mount, keepers};

/// A helper starts well within this. Kubelet asks again, after showing our reason as an Event.
const PATIENCE: Duration = Duration::from_secs(20);
const USAGE_PATIENCE: Duration = Duration::from_secs(5);

/// The pod's UID and the volume's name, which kubelet's path for a volume holds.
fn key_of(pods_dir: &Path, target: &Path) -> Option<(String, String)> {
    kubelet_mount(pods_dir, target).map(|found| (found.pod.into(), found.volume.into()))
}

/// What a pod's volume is to be a copy of.
struct Origin {
    client: String,
    always_read_only: bool,
    user: RemoteUser,
    live: Mount,
}

/// Why a pod's volume has no origin.
enum Obstacle {
    /// It should be over in a moment.
    Passing(String),
    Lasting(String),
}

fn find(agent: &Agent, (pod, volume): &(String, String)) -> std::result::Result<Origin, Obstacle> {
    let node = agent.storage_node();
    let mut grants = node
        .iter()
        .flat_map(|node| &node.spec.remotes)
        .flat_map(|client| client.users.iter().map(move |user| (client, user)));
    let found = grants.find(|(_, user)| user.pod == *pod && user.volume == *volume);
    let (client, user) = found
        .ok_or(Obstacle::Passing("Mountwright's controller has not granted this mount; check that it runs".into()))?;
    if let Some(refusal) = &user.refusal {
        return Err(Obstacle::Lasting(refusal.clone()));
    }
    // The last pass may be older than the client's death.
    let serving = client.kernel.is_some() || keepers::leader(&agent.keepers.of(&client.name)).is_some();
    let clients = agent.remotes.clients.lock();
    let state = clients.get(&client.name);
    let problem = state.and_then(|state| state.report.problem.as_ref()).or(client.problem.as_ref());
    match (state.and_then(|state| state.live.clone()).filter(|_| serving), problem) {
        (Some(live), _) if reaches_neighbours(client, user, &live) => {
            Err(Obstacle::Lasting(fuse_client::juicefs_refusal(&client.filesystem)))
        }
        (Some(live), _) if state.is_some_and(|state| state.report.problem.is_none()) => {
            Ok(Origin { client: client.name.clone(), always_read_only: client.read_only, user: user.clone(), live })
        }
        (_, Some(problem)) => {
            // A server of ours is made on demand, and takes a moment to be reachable.
            let obstacle = if client.is_shared_volume() { Obstacle::Passing } else { Obstacle::Lasting };
            Err(obstacle(format!("{}: {problem}", client.title())))
        }
        _ => Err(Obstacle::Passing(format!("the client of {} has not started yet", client.title()))),
    }
}

/// By the mount's type, which tells the client even if a script has started it.
pub(super) fn reaches_neighbours(client: &RemoteClient, user: &RemoteUser, live: &Mount) -> bool {
    live.filesystem == "fuse.juicefs" && !user.path.is_empty() && !client.claims_trust_each_other
}

pub(crate) async fn publish(
    agent: &Arc<Agent>,
    target: PathBuf,
    mut options: Vec<String>,
    read_only: bool,
) -> Result<()> {
    let key = key_of(&agent.config.kubelet_dir.join("pods"), &target)
        .ok_or_else(|| Status::invalid_argument("target_path is not a pod's volume"))?;
    let (mut news, end) = (agent.remotes.news.subscribe(), tokio::time::Instant::now() + PATIENCE);
    let Origin { client, always_read_only, user, live } = loop {
        match find(agent, &key) {
            Ok(found) => break found,
            Err(Obstacle::Passing(_)) if tokio::time::timeout_at(end, news.changed()).await.is_ok() => {}
            // At a code that it takes for final, kubelet would remove a volume that is mounted already.
            Err(Obstacle::Passing(why) | Obstacle::Lasting(why)) => return Err(Status::unavailable(why)),
        }
    };
    options.extend(user.options.iter().cloned());
    options.extend((read_only || always_read_only).then(|| "ro".into()));
    let options = MountOptions::parse(&options);
    let tend = RemoteJob::Tend(client.clone());
    let attach = move |agent: &Arc<Agent>| {
        let (root, path) = (swap::open(&live)?, Path::new(&user.path));
        let place = if always_read_only {
            mountinfo::at(&live.point)?.iter().try_for_each(|live| read_only::enforce(live, true))?;
            beneath::open(root.as_fd(), path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    let cause = io::Error::other("a read-only volume's directory must exist; make it on the backend");
                    host::Error::new(format!("find /{}", path.display()), cause)
                }
                _ => error,
            })
        } else {
            beneath::open_or_create(root.as_fd(), path, 0o777)
        }?;
        let _target = agent.remotes.targets.lock(&key);
        // One that is there already is left to the repair. After a reboot we made it without asking kubelet.
        if let Some(present) = mountinfo::at(&target)? {
            return mount::restrict(swap::open(&present)?, &options);
        }
        let obstacle = unsent::in_the_way(agent, &client, &mountinfo::read()?, path, !always_read_only);
        if let Some(why) = obstacle.context(|| "read rclone's caches")? {
            return Err(host::Error::new("give the pod its directory yet", io::Error::other(why)));
        }
        mount::make_point(&target)?;
        bind(place, &options, &target)
    };
    let attached = agent.on_host(attach).await;
    agent.remotes.queue.add(tend);
    attached.map_err(|error| Status::unavailable(error.to_string()))
}

pub(super) fn bind(place: impl AsFd, options: &MountOptions, target: &Path) -> host::Result<()> {
    let copy = Detached::private_copy(place, options)?;
    copy.share()?;
    copy.attach(target)
}

/// Whether `target` holds anything but a local volume, which is on a block device or is one's node.
pub(crate) async fn is_remote(agent: &Arc<Agent>, target: PathBuf) -> host::Result<bool> {
    let is_node = |mount: &Mount| {
        mount.filesystem.ends_with("tmpfs")
            && ["/loop", "/dm-"].iter().any(|kind| mount.root.to_string_lossy().starts_with(kind))
    };
    let remote = move |mount: Mount| mount.device.major == 0 && !is_node(&mount);
    agent.on_host(move |_| Ok(mountinfo::at(&target)?.is_some_and(remote))).await
}

/// The figures of a ReadWriteMany volume, if its server answers soon. Those of a remote filesystem
/// would not be the volume's own.
pub(crate) async fn usage(agent: &Arc<Agent>, target: PathBuf) -> Option<Usage> {
    let clients = agent.storage_node()?.spec.remotes.clone();
    let (_, volume) = key_of(&agent.config.kubelet_dir.join("pods"), &target)?;
    clients.iter().find(|client| client.is_shared_volume() && client.filesystem == volume)?;
    let ask = move |mount: Mount| probe::usage(swap::open(&mount).ok()?, mount.device, USAGE_PATIENCE);
    agent.on_host(move |_| Ok(mountinfo::at(&target)?.and_then(ask))).await.ok()?
}

/// Never asks the filesystem anything, so it works on one that is dead or hangs.
pub(crate) async fn unpublish(agent: &Arc<Agent>, target: PathBuf) -> host::Result<()> {
    let key = key_of(&agent.config.kubelet_dir.join("pods"), &target).unwrap_or_default();
    let take_away = move |agent: &Arc<Agent>| {
        let _target = agent.remotes.targets.lock(&key);
        mount::detach(&target)?;
        mount::remove_point(&target)
    };
    agent.on_host(take_away).await?;
    agent.remotes.clients.lock().keys().for_each(|client| agent.remotes.queue.add(RemoteJob::Tend(client.clone())));
    Ok(())
}
