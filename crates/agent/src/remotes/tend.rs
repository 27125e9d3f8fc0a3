//! Brings one client's mounts in order: pods are moved to the live one, its keepers are told, and
//! dead mounts that no pod has go. It runs in the node's mount namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use api::{
    node_exports::MOUNT_PREFIX,
    node_remotes::{ClientReport, RemoteClient},
};
use host::{
    DeviceNumber, mount,
    mountinfo::{self, Mount},
    namespace,
    probe::Vitality,
};
use keeper::protocol::Order;
use runtime::events::Notice;

use super::{RemoteJob, SOON, SWEEP, kernel, read_only, vanished};
use crate::{
    Agent, Job,
    healing::{
        self,
        pass::{Outcome, Pass, vitality},
        table::{Table, in_containers, kubelet_mount},
    },
    keepers::{self, Keeper},
};

/// Twice the 5 s for which rclone holds back a closed file.
const DEFAULT_FLUSH_PERIOD: u32 = 10;
/// The longest pause between attempts at a kernel mount that fails or is slow.
const KERNEL_RETRY: Duration = Duration::from_secs(5);
/// An `open` that was under way at a swap has no descriptor yet by which we could see it. It gets this long.
const HANDOVER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ClientState {
    pub(super) report: ClientReport,
    /// The mount that new pods get a copy of.
    pub(super) live: Option<Mount>,
    /// When a pass last changed or missed something.
    disturbed: Option<Instant>,
    /// Since when its kernel mount has had a problem.
    failing: Option<Instant>,
}

impl ClientState {
    fn is_handing_over(&self) -> bool {
        self.disturbed.is_some_and(|at| at.elapsed() < HANDOVER)
    }

    /// A container that began before a swap may show itself after it, so look again, ever less often.
    fn next_look(&mut self, outcome: &Outcome, is_the_kernels: bool) -> Duration {
        if outcome.pods.values().any(|pod| pod.repaired > 0) || (outcome.unsettled && self.disturbed.is_none()) {
            self.disturbed = Some(Instant::now());
        }
        self.disturbed.take_if(|at| !outcome.unsettled && at.elapsed() > SWEEP);
        let is_failing = is_the_kernels && self.report.problem.is_some();
        self.failing = is_failing.then(|| self.failing.unwrap_or_else(Instant::now));
        match (self.failing, self.disturbed) {
            (Some(since), _) => (since.elapsed() / 2).clamp(SOON, KERNEL_RETRY),
            (None, Some(at)) => at.elapsed().clamp(SOON, SWEEP),
            (None, None) => SWEEP,
        }
    }
}

/// Returns when to run again, unless the client is gone.
pub(super) fn tend(agent: &Agent, client: &str) -> host::Result<Option<Duration>> {
    let (remotes, grant, started) = (&agent.remotes, agent.grant(client), Instant::now());
    // Before the table, so that the table has the mount of each keeper that says it serves.
    let keepers = agent.keepers.of(client);
    let kubelet_dir = agent.config.real_kubelet_dir()?;
    let directory =
        kubelet_dir.join(agent.mounts_of(client).strip_prefix(&agent.config.kubelet_dir).unwrap_or(Path::new("")));
    let mut mounts = mountinfo::read()?;
    let mut problem =
        keepers.iter().filter(|keeper| !keeper.dismissed).find_map(|keeper| keeper.report.problem.clone());
    let live = match grant.as_ref().and_then(|grant| grant.kernel.as_ref()) {
        Some(spec) => kernel::live_mount(
            spec,
            grant.as_ref().is_some_and(|grant| grant.problem.is_none()),
            &directory,
            &mut mounts,
            &mut problem,
        )?,
        None => keepers::leader(&keepers)
            .and_then(|leader| mounts.iter().find(|mount| mount.point == directory.join(leader.report.mount_name())))
            .cloned(),
    };

    let (host, pods_dir) = (Table(&mounts), kubelet_dir.join("pods"));
    let generations: Vec<&Mount> = mounts.iter().filter(|mount| mount.point.parent() == Some(&directory)).collect();
    let is_ours = |mount: &&Mount| generations.iter().any(|generation| generation.device == mount.device);
    let in_pods: Vec<_> = mounts
        .iter()
        .filter(is_ours)
        .filter_map(|mount| Some((mount, kubelet_mount(&pods_dir, &mount.point)?)))
        .filter(|(mount, _)| host.is_visible(mount))
        .collect();
    let mut users: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    let granted = grant.iter().flat_map(|grant| &grant.users).map(|user| (user.pod.as_str(), user.volume.as_str()));
    for (pod, volume) in granted.chain(in_pods.iter().map(|(_, found)| (found.pod, found.volume))) {
        users.entry(pod.into()).or_default().insert(volume.into());
    }

    let (pods, what) =
        (agent.healed_pods(), grant.as_ref().map_or_else(|| "a remote filesystem".into(), RemoteClient::title));
    let is_live = |mount: &Mount| live.as_ref().is_some_and(|live| live.device == mount.device);
    let dead: Vec<DeviceNumber> =
        generations.iter().filter(|mount| !is_live(mount)).map(|mount| mount.device).collect();
    let namespaces = if dead.is_empty() { Vec::new() } else { namespace::others()? };
    // As they were before the repair, so a filesystem is forgotten only when a later look finds it nowhere.
    let mut still_used = in_containers(&namespaces, &dead);
    let lingers = !still_used.is_empty();
    still_used.extend(in_pods.iter().map(|(mount, _)| mount.device));
    let mut outcome = Outcome::default();
    if let Some(live) = &live {
        let as_before = || generations.iter().any(|mount| read_only::is_enforced(mount));
        let enforced = read_only::enforce(live, grant.as_ref().map_or_else(as_before, |grant| grant.read_only));
        problem = problem.or(enforced.err().map(|error| format!("{error}; stop the pods that write to it")));
    }
    if let Some(live) = live.as_ref().filter(|_| !dead.is_empty()) {
        let (targets, successors, pods) = (&remotes.targets, &successors(agent, &mounts), pods.as_deref());
        let pass =
            Pass { host, pods_dir: &pods_dir, targets, live, dead: &dead, guesses: false, successors, users, pods };
        outcome = pass.run(&namespaces)?;
    }
    outcome.unsettled |= lingers;
    // A client that has been relieved goes on serving the files that are open in it.
    let is_handing_over = remotes.clients.lock().get(client).is_some_and(ClientState::is_handing_over);
    let is_held = |keeper: &Keeper| {
        let own = generations.iter().find(|mount| mount.point == directory.join(keeper.report.mount_name()));
        own.filter(|_| keeper.report.serving).is_some_and(|own| {
            let of_pods = namespaces.iter().filter(|found| {
                found.container().is_some_and(|(pod, _)| in_pods.iter().any(|(_, user)| user.pod == pod))
            });
            is_handing_over
                || still_used.contains(&own.device)
                || of_pods.into_iter().any(|found| !found.users_of(&[own.device]).is_empty())
        })
    };
    instruct(agent, &keepers, grant.as_ref(), live.is_some(), !in_pods.is_empty(), is_held);

    let took = keepers::leader(&keepers)
        .map_or(started.elapsed(), |leader| Duration::from_millis(leader.report.outage) + leader.since.elapsed());
    let pods = pods.unwrap_or_default();
    let planned = keepers.iter().filter(|keeper| keeper.report.serving).count() > 1;
    agent.tell(healing::conclude(&outcome, &namespaces, &pods, &what, took, planned));
    if agent.repairs.enter(client, &what, &outcome, took) {
        agent.queue.add(Job::Report);
    }
    if let Some(problem) = &problem {
        let affected = pods.iter().filter(|pod| in_pods.iter().any(|(_, found)| found.pod == pod.uid));
        agent.tell(
            affected
                .map(|pod| (pod.reference(), Notice::warning("RemoteUnhealthy", format!("{what}: {problem}"))))
                .collect(),
        );
    }
    let wanted = |mount: &Mount| is_live(mount) || still_used.contains(&mount.device);
    let left = tidy(&directory, &generations, &keepers, wanted);

    let mut clients = remotes.clients.lock();
    if grant.is_none() && keepers.is_empty() && !left {
        if client.starts_with(MOUNT_PREFIX) {
            mount::remove_point(&directory)?;
        }
        clients.remove(client);
        agent.queue.add(Job::Report);
        return Ok(None);
    }
    let state = clients.entry(client.into()).or_default();
    let report = ClientReport {
        name: client.into(),
        serving: live.is_some(),
        in_use: !in_pods.is_empty(),
        old_secret: keepers::leader(&keepers).is_some_and(|leader| leader.report.old_secret),
        problem,
        ..state.report.clone()
    };
    if std::mem::replace(&mut state.report, report) != state.report {
        agent.queue.add(Job::Report);
    }
    let again = state.next_look(&outcome, grant.as_ref().is_some_and(|grant| grant.kernel.is_some()));
    // A network plug-in may give the node another address with its first pod.
    if client.starts_with(MOUNT_PREFIX) {
        agent.queue.add(Job::Report);
    }
    state.live = live.clone();
    drop(clients);
    remotes.news.send_replace(());

    if let Some((live, grant)) = live.zip(grant) {
        vanished::restore(agent, &grant, &pods_dir, &mounts, &live)?;
        if !grant.erase.is_empty() {
            remotes.queue.add(RemoteJob::Erase(client.into()));
        }
    }
    Ok(Some(again))
}

/// For each dead filesystem of any client, that client's live mount.
fn successors(agent: &Agent, mounts: &[Mount]) -> Vec<(DeviceNumber, Mount)> {
    let lives: Vec<Mount> = agent.remotes.clients.lock().values().filter_map(|state| state.live.clone()).collect();
    let successor = |mount: &Mount| {
        let live = lives.iter().find(|live| live.point.parent() == mount.point.parent() && live.id != mount.id)?;
        Some((mount.device, live.clone()))
    };
    mounts.iter().filter_map(successor).collect()
}

fn instruct(
    agent: &Agent,
    keepers: &[Keeper],
    grant: Option<&RemoteClient>,
    moved: bool,
    in_use: bool,
    is_held: impl Fn(&Keeper) -> bool,
) {
    let leader = keepers::leader(keepers).filter(|_| moved).map(|leader| &leader.report.keeper);
    for keeper in keepers {
        let (report, leads) = (&keeper.report, leader == Some(&keeper.report.keeper));
        if let Some(grant) = grant {
            let flush_period = grant.flush_period_seconds.unwrap_or(DEFAULT_FLUSH_PERIOD).into();
            keeper.order(Order::Configure { hang_timeout: grant.hang_timeout_seconds.map(Into::into), flush_period });
        }
        if leader.is_some() || !in_use {
            keeper.order(Order::Release {
                below: report.generation.saturating_add(u64::from(!leads && !report.serving)),
            });
        }
        if report.retiring && (!in_use || (leader.is_some() && !leads && !is_held(keeper))) {
            agent.keepers.dismiss(keeper);
        }
    }
}

/// Removes the mounts that are neither `wanted` nor a keeper's, and returns whether any is left.
/// The directory itself stays, because a helper that is starting has it mounted.
fn tidy(directory: &Path, generations: &[&Mount], keepers: &[Keeper], wanted: impl Fn(&Mount) -> bool) -> bool {
    let mut left = false;
    for point in std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let name = point.file_name().unwrap_or_default().to_string_lossy();
        let (owner, generation) =
            name.split_once('.').map_or(("", 0), |(owner, number)| (owner, number.parse().unwrap_or(0)));
        let mounted = generations.iter().find(|mount| mount.point == point);
        let obsolete = match (keepers.iter().find(|keeper| keeper.report.keeper == owner), mounted) {
            (Some(keeper), _) => generation < keeper.report.generation,
            // Its keeper may only be about to connect.
            (None, Some(mount)) => owner == "kernel" || vitality(mount) == Some(Vitality::Dead),
            (None, None) => point
                .symlink_metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|made| made.elapsed().is_ok_and(|age| age > SWEEP)),
        };
        let removed = obsolete
            && !mounted.is_some_and(|mount| wanted(mount))
            && mount::detach(&point).and_then(|_| mount::remove_point(&point)).is_ok();
        left |= !removed;
    }
    left
}
