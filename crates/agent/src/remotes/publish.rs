//! Gives a pod its copy of a remote filesystem, and takes the copy away. Kubelet's request only says which pod
//! and which volume. What is mounted there comes from the grant.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::{
    Problem, fuse_client,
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
use tokio::time::{Instant, timeout_at};

use super::{ClientState, Job, Remotes, UNHEALTHY, caches, read_only};
use crate::{healing::PodVolume, keepers, mount_table::kubelet_mount};

/// A helper starts well within this. Kubelet asks again, after it has shown our reason as an Event.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(20);
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum PublishError {
    #[error("target_path is not a pod's volume")]
    NotAPodsVolume,
    #[error(transparent)]
    NotReady(#[from] Problem),
    #[error(transparent)]
    Host(#[from] host::Error),
}

/// What a pod's volume is to be a copy of.
struct Source {
    client: String,
    is_read_only: bool,
    /// The volume's directory in the filesystem.
    path: PathBuf,
    options: Vec<String>,
    live: Mount,
}

/// Why a pod's volume has no source.
enum Obstacle {
    /// It should be over in a moment, so the request waits.
    Passing(Problem),
    Lasting(Problem),
}

impl Remotes {
    pub(crate) async fn publish(
        self: &Arc<Self>,
        target: PathBuf,
        mut options: Vec<String>,
        read_only: bool,
    ) -> Result<(), PublishError> {
        let key = self.pod_volume_at(&target).ok_or(PublishError::NotAPodsVolume)?;
        let source = self.wait_for_source(&key).await?;
        options.extend(source.options.iter().cloned());
        if read_only || source.is_read_only {
            options.push("ro".into());
        }
        let client = source.client.clone();
        let attach = move |remotes: &Self| remotes.attach(&source, &key, &MountOptions::parse(&options), &target);
        let attached = self.on_host(attach).await;
        self.queue.add(Job::Reconcile(client));
        attached?
    }

    async fn wait_for_source(&self, key: &PodVolume) -> Result<Source, Problem> {
        let mut changes = self.changes.subscribe();
        let deadline = Instant::now() + CLIENT_TIMEOUT;
        loop {
            match self.find_source(key) {
                Ok(source) => return Ok(source),
                Err(Obstacle::Lasting(problem)) => return Err(problem),
                Err(Obstacle::Passing(problem)) => {
                    if timeout_at(deadline, changes.changed()).await.is_err() {
                        return Err(problem);
                    }
                }
            }
        }
    }

    fn find_source(&self, (pod, volume): &PodVolume) -> Result<Source, Obstacle> {
        let node = self.node.get();
        let grants = node.iter().flat_map(|node| &node.spec.remotes);
        let mut users = grants.flat_map(|grant| grant.users.iter().map(move |user| (grant, user)));
        let Some((grant, user)) = users.find(|(_, user)| user.pod == *pod && user.volume == *volume) else {
            let not_granted = Problem::new(UNHEALTHY, "Mountwright's controller has not granted this mount");
            return Err(Obstacle::Passing(not_granted.with_cure("check that it runs")));
        };
        let has_leader = keepers::leader(&self.keepers.of(&grant.name)).is_some();
        choose_source(grant, user, self.clients.lock().get(&grant.name), has_leader)
    }

    fn attach(
        &self,
        source: &Source,
        key: &PodVolume,
        options: &MountOptions,
        target: &Path,
    ) -> Result<(), PublishError> {
        let directory = open_directory(source)?;
        let _lock = self.healing.pod_volumes.lock(key);
        // A mount that is there already is left to the repair. After a reboot, we made it before kubelet asked.
        if let Some(present) = mountinfo::at(target)? {
            return Ok(mount::restrict(swap::open(&present)?, options)?);
        }
        let upload = self.upload_in_the_way(source, &mountinfo::read()?).context(|| "read rclone's caches")?;
        if let Some(reason) = upload {
            return Err(Problem::new(UNHEALTHY, format!("cannot give the pod its directory yet: {reason}")).into());
        }
        mount::make_point(target)?;
        Ok(attach_copy(directory, options, target)?)
    }

    /// What keeps a new pod from its directory for now, because an upload would undo what the pod writes or reads.
    fn upload_in_the_way(&self, source: &Source, mounts: &[Mount]) -> io::Result<Option<&'static str>> {
        for keeper in self.keepers.of(&source.client) {
            if !keeper.is_setting_aside() && !keeper.report.set_aside {
                continue;
            }
            let queued = caches::queued_in(&keeper, mounts, &source.path)?;
            if queued.iter().any(|data| keeper.is_setting_aside() || !data.exists()) {
                return Ok(Some("rclone has yet to give up its stalled uploads in it, which takes up to 5 minutes"));
            }
        }
        if source.is_read_only {
            return Ok(None);
        }
        for keeper in self.sibling_keepers(&source.client) {
            // In this order, a file that moves from the leftovers to the current cache is not missed.
            if caches::has_leftovers_in(&keeper, mounts, &source.path)?
                || !caches::queued_in(&keeper, mounts, &source.path)?.is_empty()
            {
                return Ok(Some("another client on the node has files in it that are not uploaded yet"));
            }
        }
        Ok(None)
    }

    /// Never asks the filesystem anything, so it works on one that is dead or hangs.
    pub(crate) async fn unpublish(self: &Arc<Self>, target: PathBuf) -> host::Result<()> {
        let key = self.pod_volume_at(&target).unwrap_or_default();
        let detach = move |remotes: &Self| {
            let _lock = remotes.healing.pod_volumes.lock(&key);
            mount::detach(&target)?;
            mount::remove_point(&target)
        };
        self.on_host(detach).await??;
        self.reconcile_known_clients();
        Ok(())
    }

    /// Whether `target` holds anything but a local volume, which is on a block device or is a device's file.
    pub(crate) async fn is_mounted_at(self: &Arc<Self>, target: PathBuf) -> host::Result<bool> {
        let Some(mount) = self.on_host(move |_| mountinfo::at(&target)).await?? else { return Ok(false) };
        let root = mount.root.to_string_lossy();
        let is_device_file =
            mount.filesystem.ends_with("tmpfs") && ["/loop", "/dm-"].iter().any(|kind| root.starts_with(kind));
        Ok(mount.device.major == 0 && !is_device_file)
    }

    /// The figures of a ReadWriteMany volume, if its server answers soon. Those of a remote filesystem
    /// would not be the volume's own.
    pub(crate) async fn usage(self: &Arc<Self>, target: PathBuf) -> Option<Usage> {
        let (_, volume) = self.pod_volume_at(&target)?;
        let is_its_grant = |grant: &RemoteClient| grant.is_shared_volume() && grant.filesystem == volume;
        if !self.node.get()?.spec.remotes.iter().any(is_its_grant) {
            return None;
        }
        let measure = move |_: &Self| {
            let mount = mountinfo::at(&target).ok()??;
            probe::usage(swap::open(&mount).ok()?, mount.device, USAGE_TIMEOUT)
        };
        self.on_host(measure).await.ok()?
    }

    fn pod_volume_at(&self, target: &Path) -> Option<PodVolume> {
        kubelet_mount(&self.pods_dir(), target).map(|found| (found.pod.into(), found.volume.into()))
    }
}

fn choose_source(
    grant: &RemoteClient,
    user: &RemoteUser,
    state: Option<&ClientState>,
    has_leader: bool,
) -> Result<Source, Obstacle> {
    if let Some(refusal) = &user.refusal {
        return Err(Obstacle::Lasting(Problem::new(UNHEALTHY, refusal)));
    }
    let own_problem = state.and_then(|state| state.obstacle.clone());
    // The last run of the client's job may be older than the client's death.
    let is_serving = grant.kernel.is_some() || has_leader;
    if is_serving && let Some(live) = state.and_then(|state| state.live.as_ref()) {
        if reaches_neighbours(grant, user, live) {
            return Err(Obstacle::Lasting(fuse_client::juicefs_refusal(&grant.filesystem)));
        }
        if own_problem.is_none() {
            return Ok(Source {
                client: grant.name.clone(),
                is_read_only: grant.read_only,
                path: user.path.clone().into(),
                options: user.options.clone(),
                live: live.clone(),
            });
        }
    }
    let title = grant.title();
    Err(match own_problem.or_else(|| grant.to_problem()) {
        // An NFS server of ours is made on demand, and takes a moment to be reachable.
        Some(problem) if grant.is_shared_volume() => Obstacle::Passing(problem.context(title)),
        Some(problem) => Obstacle::Lasting(problem.context(title)),
        None => Obstacle::Passing(Problem::new(UNHEALTHY, format!("the client of {title} has not started yet"))),
    })
}

/// Whether the pod could reach other claims' directories from its own. It goes by the mount's type, which
/// names the client even if a script has started it.
pub(super) fn reaches_neighbours(grant: &RemoteClient, user: &RemoteUser, live: &Mount) -> bool {
    live.filesystem == "fuse.juicefs" && !user.path.is_empty() && !grant.claims_trust_each_other
}

fn open_directory(Source { live, path, is_read_only, .. }: &Source) -> Result<OwnedFd, PublishError> {
    let root = swap::open(live)?;
    if !is_read_only {
        return Ok(beneath::open_or_create(root.as_fd(), path, 0o777)?);
    }
    if let Some(current) = mountinfo::at(&live.point)? {
        read_only::enforce(&current, true)?;
    }
    match beneath::open(root.as_fd(), path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let cause = format!("cannot find /{}: a read-only volume's directory must exist", path.display());
            Err(Problem::new(UNHEALTHY, cause).with_cure("make it on the backend").into())
        }
        opened => Ok(opened?),
    }
}

pub(super) fn attach_copy(directory: impl AsFd, options: &MountOptions, target: &Path) -> host::Result<()> {
    let copy = Detached::private_copy(directory, options)?;
    copy.share()?;
    copy.attach(target)
}

#[cfg(test)]
mod tests {
    use super::{super::fixture::*, *};

    #[test]
    fn a_pod_gets_only_a_mount_that_works_and_waits_only_for_what_will_pass() {
        let mount = Scene::new(vec![writer("a")]).mounts.remove(0);
        let juicefs = Mount { filesystem: "fuse.juicefs".into(), ..mount.clone() };
        let juicefs = ClientState { live: Some(juicefs), ..Default::default() };
        let serving = ClientState { live: Some(mount), ..Default::default() };
        let mut slow = serving.clone();
        slow.obstacle = Some(Problem::new(UNHEALTHY, "slow"));

        let grant = RemoteClient::default();
        let trusting = RemoteClient { claims_trust_each_other: true, ..grant.clone() };
        let no_helper = RemoteClient { problem: Some("no helper".into()), ..grant.clone() };
        let shared = RemoteClient { name: "shared-1".into(), ..no_helper.clone() };
        let user = RemoteUser { path: "pvc-a".into(), ..Default::default() };
        let refused = RemoteUser { refusal: Some("no".into()), ..user.clone() };
        for (case, grant, user, state, has_leader, expected) in [
            ("it serves", &grant, &user, Some(&serving), true, "mount"),
            ("it serves, whatever the controller thinks", &no_helper, &user, Some(&serving), true, "mount"),
            ("the pod is refused", &grant, &refused, Some(&serving), true, "fail"),
            ("it has not started", &grant, &user, None, false, "wait"),
            ("it has died since the last run", &grant, &user, Some(&serving), false, "wait"),
            ("it is slow", &grant, &user, Some(&slow), true, "fail"),
            ("its helper does not run", &no_helper, &user, None, false, "fail"),
            ("our NFS server is starting", &shared, &user, None, false, "wait"),
            ("JuiceFS, between strangers", &grant, &user, Some(&juicefs), true, "fail"),
            ("JuiceFS, with trust", &trusting, &user, Some(&juicefs), true, "mount"),
        ] {
            let found = match choose_source(grant, user, state, has_leader) {
                Ok(_) => "mount",
                Err(Obstacle::Passing(_)) => "wait",
                Err(Obstacle::Lasting(_)) => "fail",
            };
            assert_eq!(found, expected, "{case}");
        }
    }
}
