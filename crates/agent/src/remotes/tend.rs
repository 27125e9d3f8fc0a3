//! Brings one client's mounts in order: pods are moved to the live one, its keepers are told, and
//! dead mounts that no pod has go. It runs in the node's mount namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use api::{
    node_exports::MOUNT_PREFIX,
    node_remotes::{ClientReport, RemoteClient, UnsentFiles},
};
use host::{
    DeviceNumber, mount,
    mountinfo::{self, Mount},
    namespace,
};
use keeper::protocol::Role;
use runtime::events::Notice;

use super::{
    RemoteJob, SOON, SWEEP,
    generations::Generations,
    handover::{Handover, Situation},
    instruct::{Demand, instruct, retry, set_stalled_aside},
    kernel, read_only, unsent, vanished,
};
use crate::{
    Agent, Job,
    healing::{
        self,
        pass::{Outcome, Pass},
        table::{Table, in_containers, kubelet_mount},
    },
    keepers::{self, Keeper},
};

/// Nothing tells us when a file is closed. A look for open files takes at most a twentieth of the time.
const LOOK_FOR_OPEN_FILES: Duration = Duration::from_millis(50);
const LOOK_SHARE: u32 = 20;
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
    handover: Option<Handover>,
    /// As its last grant had it.
    pub(super) filesystem: Option<String>,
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
    let needed = keepers.iter().filter(|keeper| !keeper.is_dismissed() && keeper.role != Role::Relieved);
    let mut problem = needed.into_iter().find_map(|keeper| keeper.report.problem.clone());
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
    let generations = Generations::new(&directory, &keepers, &mounts);
    let is_ours = |mount: &&Mount| generations.mounts.iter().any(|generation| generation.device == mount.device);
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
    let unused = Vec::from_iter(
        keepers.iter().filter(|keeper| keeper.role == Role::Standby).filter_map(|keeper| generations.of(keeper)),
    );
    let dead = generations.mounts.iter().filter(|mount| !is_live(mount) && !unused.contains(mount));
    let dead: Vec<DeviceNumber> = dead.map(|mount| mount.device).collect();
    let namespaces = if dead.is_empty() { Vec::new() } else { namespace::others()? };
    // As they were before the repair, so a filesystem is forgotten only when a later look finds it nowhere.
    let mut still_used = in_containers(&namespaces, &dead);
    let lingers = !still_used.is_empty();
    still_used.extend(in_pods.iter().map(|(mount, _)| mount.device));

    let (handover, reported) = remotes
        .clients
        .lock()
        .get(client)
        .map(|state| (state.handover.clone(), state.report.unsent.clone()))
        .unwrap_or_default();
    let is_read_only = grant.as_ref().map_or_else(|| generations.were_read_only(), |grant| grant.read_only);
    if let Some(live) = &live {
        let enforced = read_only::enforce(
            live,
            is_read_only || handover.as_ref().is_some_and(|handover| handover.has_sealed(live)),
        );
        problem = problem.or(enforced.err().map(|error| format!("{error}; stop the pods that write to it")));
    }
    let mut outcome = Outcome::default();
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
        generations.of(keeper).filter(|_| keeper.report.serving).is_some_and(|own| {
            let of_pods = namespaces.iter().filter(|found| {
                found.container().is_some_and(|(pod, _)| in_pods.iter().any(|(_, user)| user.pod == pod))
            });
            is_handing_over
                || still_used.contains(&own.device)
                || of_pods.into_iter().any(|found| !found.users_of(&[own.device]).is_empty())
        })
    };
    let pods = pods.unwrap_or_default();
    let mut granted = grant.iter().flat_map(|grant| &grant.users).filter(|user| user.refusal.is_none());
    let awaited = granted.any(|user| pods.iter().any(|pod| pod.uid == user.pod && !pod.terminating));
    let in_use = !in_pods.is_empty();
    instruct(agent, &keepers, grant.as_ref(), Demand { moved: live.is_some(), in_use, awaited }, is_held);

    let mounted_by =
        Vec::from_iter(pods.iter().filter(|pod| in_pods.iter().any(|(_, found)| found.pod == pod.uid)).cloned());
    let has_stranger = generations.has_stranger();
    let situation = Situation {
        agent,
        grant: grant.as_ref(),
        keepers: &keepers,
        siblings: &agent.siblings_of(client),
        mounts: &mounts,
        generations: &generations,
        has_stranger,
        pods: &mounted_by,
        is_read_only,
    };
    let handover = situation.advance(handover)?;
    let leader = keepers::leader(&keepers).zip(live.as_ref());
    let mut retry_waits = None;
    if let Some((leader, live)) = leader {
        let directory = |mount: &Mount| mount.root.to_string_lossy().trim_start_matches('/').to_owned();
        set_stalled_aside(agent, leader, &mounts, &Vec::from_iter(in_pods.iter().map(|(mount, _)| directory(mount))));
        if handover.is_none() {
            // Otherwise a pod that opens and closes files all the time would have the status written as often.
            let earlier = reported.as_ref().filter(|_| leader.report.retry_is_due);
            retry_waits = retry(&situation, leader, live)?.or_else(|| earlier?.retry_waits.clone());
        }
    }
    let unsent = if has_stranger {
        reported
    } else {
        let filesystem = grant.as_ref().map(|grant| grant.filesystem.as_str());
        // The node's disk may be full, which must not keep pods from their mounts.
        unsent::look(agent, client, filesystem, &keepers, &mounts, in_use, reported.as_ref()).unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot tell whether files wait for upload");
            reported
        })
    };
    let unsent = unsent.map(|files| UnsentFiles { retry_waits, ..files });

    let took = keepers::leader(&keepers)
        .map_or(started.elapsed(), |leader| Duration::from_millis(leader.report.outage) + leader.since.elapsed());
    let planned = keepers.iter().filter(|keeper| keeper.report.serving).count() > 1;
    agent.tell(healing::conclude(&outcome, &namespaces, &pods, &what, took, planned));
    if agent.repairs.enter(client, &what, &outcome, took) {
        agent.queue.add(Job::Report);
    }
    if let Some(problem) = &problem {
        agent.tell(
            mounted_by
                .iter()
                .map(|pod| (pod.reference(), Notice::warning("RemoteUnhealthy", format!("{what}: {problem}"))))
                .collect(),
        );
    }
    let wanted = |mount: &Mount| is_live(mount) || still_used.contains(&mount.device);
    let left = generations.tidy(wanted);

    let mut clients = remotes.clients.lock();
    if grant.is_none() && keepers.is_empty() && !left && unsent.is_none() {
        if client.starts_with(MOUNT_PREFIX) {
            mount::remove_point(&directory)?;
        }
        clients.remove(client);
        agent.queue.add(Job::Report);
        return Ok(None);
    }
    let state = clients.entry(client.into()).or_default();
    let report = ClientReport {
        cure: None,
        name: client.into(),
        serving: live.is_some(),
        in_use,
        old_secret: keepers::leader(&keepers).is_some_and(|leader| leader.report.old_secret),
        problem,
        handover: handover.as_ref().and_then(Handover::obstacle),
        unsent,
        ..state.report.clone()
    };
    if std::mem::replace(&mut state.report, report) != state.report {
        agent.queue.add(Job::Report);
    }
    let mut again = state.next_look(&outcome, grant.as_ref().is_some_and(|grant| grant.kernel.is_some()));
    if handover.is_some()
        || has_stranger
        || leader.is_some_and(|(leader, _)| leader.report.uploads.stalled || leader.report.retry_is_due)
    {
        again = again.min(LOOK_FOR_OPEN_FILES.max(started.elapsed() * LOOK_SHARE));
    }
    state.handover = handover;
    state.filesystem = grant.as_ref().map(|grant| grant.filesystem.clone()).or(state.filesystem.take());
    // A network plug-in may give the node another address with its first pod.
    if client.starts_with(MOUNT_PREFIX) {
        agent.queue.add(Job::Report);
    }
    state.live = live.clone();
    // The answer to an order that was called off must go too, or it would pass for that to a later one.
    let has_erase_report = !state.report.erased.is_empty() || state.report.erase_problem.is_some();
    drop(clients);
    remotes.news.send_replace(());

    if let Some((live, grant)) = live.zip(grant) {
        vanished::restore(agent, &grant, &pods_dir, &mounts, &live)?;
        if !grant.erase.is_empty() || has_erase_report {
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
