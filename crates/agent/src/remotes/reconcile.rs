//! One run of a client's job, in the node's mount namespace. Pods are moved to the live mount, keepers get their
//! orders, and dead mounts that no pod has are removed. The decisions are in other files; this one has their order.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    time::{Duration, Instant},
};

use api::{
    Problem,
    node_exports::MOUNT_PREFIX,
    node_remotes::{ClientReport, FrontReport, REMOTES_DIR, UnsentFiles, front_of},
};
use host::{
    DeviceNumber, mount,
    mountinfo::{self, Mount},
    namespace::{self, Namespace},
};

use super::{
    ClientState, Job, Remotes, UNHEALTHY,
    deaths::Deaths,
    front, generations,
    handover::Handover,
    keeper_orders,
    kernel::{self, KernelState},
    read_only,
    schedule::{Run, Schedule},
    unsent,
    view::{Observed, View},
};
use crate::{
    config::home_in,
    healing::{Outcome, Pass, Scope, Subject},
    keepers::Keeper,
    mount_table::in_containers,
};

/// How long a mount of our own NFS server may fail before that is reported.
const KERNEL_PATIENCE: Duration = Duration::from_secs(10);

/// What came of moving the pods to the live mount.
struct Repaired {
    outcome: Outcome,
    /// The containers' mount namespaces. They are read only if a generation is dead.
    namespaces: Vec<Namespace>,
    /// The filesystems that pods had before the repair. So one is forgotten only when a later run finds it nowhere.
    still_used: HashSet<DeviceNumber>,
}

/// What a run has found, for the status and the next run.
struct Findings {
    obstacle: Option<Problem>,
    problem: Option<Problem>,
    handover: Option<Handover>,
    unsent: Option<UnsentFiles>,
    front: Option<FrontReport>,
    /// What a new front waits for.
    front_waits: Option<String>,
    paused_since: Option<Instant>,
    run: Run,
}

impl Remotes {
    pub(super) fn reconcile(&self, client: &str) -> host::Result<()> {
        let started = Instant::now();
        let grant = self.grant(client);
        // Before the mount table, so that the table has the mount of each keeper that says it serves.
        let keepers = self.keepers.of(client);
        let fronts = self.keepers.of(&front_of(client));
        let kubelet_dir = self.config.real_kubelet_dir()?;
        let directory = home_in(&kubelet_dir).join(REMOTES_DIR).join(client);
        let pods_dir = kubelet_dir.join("pods");
        let mut mounts = mountinfo::read()?;
        let kernel = kernel::ensure_mounted(grant.as_ref(), &directory, &mut mounts)?;
        // After the mount table, so that a pod that has a mount and is not listed has really been deleted.
        let node = self.node.get();
        let view = View::new(Observed {
            grant: grant.as_ref(),
            keepers: &keepers,
            fronts: &fronts,
            pods: node.as_ref().map(|node| &node.spec.pods[..]),
            mounts: &mounts,
            directory: &directory,
            pods_dir: &pods_dir,
            kernel_mount: kernel.live.as_ref(),
        });
        self.apply(client, &view, &kernel, started)?;
        if self.unexamined.lock().remove(client) {
            self.status.request_write();
        }
        self.restore_vanished_mounts(&view)
    }

    fn apply(&self, client: &str, view: &View, kernel: &KernelState, started: Instant) -> host::Result<()> {
        let last = self.clients.lock().get(client).cloned();
        let last = last.unwrap_or_else(|| self.state_after_restart(client));
        // Before pods are moved to the mount, so that none of them can write to it.
        let read_only_problem = enforce_read_only(view, last.handover.as_ref()).err();
        let obstacle = kernel.problem.clone().or_else(|| view.keeper_problem()).or(read_only_problem);
        let obstacle = obstacle.or_else(|| front::obstacle(view));
        let paused_since = front::is_paused(view).then(|| last.paused_since.unwrap_or(started));
        let (is_planned, deaths) = self.observe_deaths(client, view);
        let is_passing = kernel.problem.is_some()
            && !kernel.is_lasting
            && last.schedule.kernel_failing_for(started) < KERNEL_PATIENCE;
        let problem = front::timed_out(view, paused_since, obstacle.as_ref(), started)
            .or_else(|| obstacle.clone().filter(|_| !is_passing))
            .or_else(|| kernel.failure.clone())
            .or_else(|| deaths.crash_loop(started))
            .or_else(|| front::crash_loop(view))
            .or_else(|| view.checked_fault());

        let repaired = self.repair(view)?;
        self.instruct_keepers(view, &repaired, &last.schedule);

        let has_unconnected_keeper = generations::has_unconnected_keeper(&view.generations);
        let handover = self.advance_handover(client, view, has_unconnected_keeper, last.handover)?;
        let (has_new_front, front_waits) = self.advance_front(client, view, has_unconnected_keeper)?;
        let retry_waits = self.handle_stalled_uploads(view, handover.is_some(), last.report.unsent.as_ref())?;
        // The cache of a keeper that has not connected would look abandoned.
        let unsent = if has_unconnected_keeper {
            last.report.unsent
        } else {
            self.find_unsent(client, view, last.report.unsent)
        };
        let unsent = unsent.map(|files| UnsentFiles { retry_waits, ..files });

        self.tell_of_repair(client, view, &repaired, is_planned, started);
        self.tell_of_problem(view, problem.as_ref(), last.report.problem.is_some());
        let front = front::report(view, last.report.front.clone());
        self.tell_of_pause(view, last.report.front.as_ref(), front.as_ref());
        let is_needed = |mount: &Mount| view.is_live(mount) || repaired.still_used.contains(&mount.device);
        let has_mounts = generations::remove_obsolete(&view.generations, is_needed);
        if view.grant.is_none() && view.keepers.is_empty() && view.fronts.is_empty() && !has_mounts && unsent.is_none()
        {
            return self.forget(client, view.generations.directory);
        }

        let leader = view.leader().filter(|_| view.live.is_some());
        let has_stalled_uploads =
            leader.is_some_and(|leader| leader.report.uploads.stalled || leader.report.retry_is_due);
        let is_of_the_kernel = view.grant.is_some_and(|grant| grant.kernel.is_some());
        let run = Run {
            has_repaired: repaired.outcome.has_repaired(),
            is_unsettled: repaired.outcome.is_unsettled,
            has_left_nested_mounts: repaired.outcome.has_left_nested_mounts,
            kernel_mount_fails: obstacle.is_some() && is_of_the_kernel,
            must_check: is_of_the_kernel || deaths.is_recent(started),
            must_poll: handover.is_some()
                || has_new_front
                || paused_since.is_some()
                || has_unconnected_keeper
                || has_stalled_uploads,
            took: started.elapsed(),
        };
        self.remember(
            client,
            view,
            Findings { obstacle, problem, handover, unsent, front, front_waits, paused_since, run },
        );
        Ok(())
    }

    /// Returns whether the live mount took over by plan, and what is known of the client's deaths.
    fn observe_deaths(&self, client: &str, view: &View) -> (bool, Deaths) {
        let mut clients = self.clients.lock();
        let Some(ClientState { deaths, .. }) = clients.get_mut(client) else {
            return (view.old_client_serves(), Deaths::default());
        };
        let is_planned = view.live.is_some_and(|live| {
            deaths.observe(live.device, view.is_in_use(), view.old_client_serves(), Instant::now())
        });
        (is_planned, deaths.clone())
    }

    /// Unsent files stay reported until their caches can be searched, because the report is what keeps their helper.
    fn state_after_restart(&self, client: &str) -> ClientState {
        let mut state = ClientState::default();
        state.report.unsent = self.node.get().and_then(|node| node.report_on_client(client)?.unsent.clone());
        state
    }

    fn repair(&self, view: &View) -> host::Result<Repaired> {
        let dead = view.dead_devices();
        let mut repaired = Repaired {
            outcome: Outcome::default(),
            namespaces: Vec::new(),
            still_used: view.pod_mounts.iter().map(|(mount, _)| mount.device).collect(),
        };
        if dead.is_empty() {
            return Ok(repaired);
        }
        repaired.namespaces = namespace::others()?;
        let dead_in_containers = in_containers(&repaired.namespaces, &dead);
        if let Some(live) = view.live {
            let scope = Scope {
                host: &view.table,
                pods_dir: view.pods_dir,
                live,
                dead: &dead,
                may_guess: false,
                users: view.users(),
                pods: view.pods,
            };
            let successors = self.successors(view.table.mounts);
            let pass = Pass { scope, pod_volumes: &self.healing.pod_volumes, successors: &successors };
            repaired.outcome = pass.run(&repaired.namespaces)?;
        }
        repaired.outcome.is_unsettled |= !dead_in_containers.is_empty();
        repaired.still_used.extend(dead_in_containers);
        Ok(repaired)
    }

    /// For each dead filesystem of any client, that client's live mount.
    fn successors(&self, mounts: &[Mount]) -> HashMap<DeviceNumber, Mount> {
        let live_mounts: Vec<Mount> = self.clients.lock().values().filter_map(|state| state.live.clone()).collect();
        let by_directory: HashMap<_, _> = live_mounts.iter().map(|live| (live.point.parent(), live)).collect();
        let successor = |mount: &Mount| {
            let live = *by_directory.get(&mount.point.parent())?;
            (live.id != mount.id).then(|| (mount.device, live.clone()))
        };
        mounts.iter().filter_map(successor).collect()
    }

    fn instruct_keepers(&self, view: &View, repaired: &Repaired, schedule: &Schedule) {
        let must_hold = schedule.must_hold_callers(repaired.outcome.has_left_nested_mounts, Instant::now());
        // First, because pods' calls wait for it, and looking for open files is slow.
        for order in keeper_orders::configure_and_release(view, must_hold) {
            self.keepers.send(order);
        }
        let may_have_open_files = |mount: &Mount| {
            schedule.was_just_disturbed(Instant::now())
                || repaired.still_used.contains(&mount.device)
                || is_open_in_a_pod(view, &repaired.namespaces, mount.device)
        };
        let replaced = keeper_orders::replaced_keepers(view).into_iter();
        let with_open_files: Vec<&str> =
            replaced.filter(|(_, mount)| may_have_open_files(mount)).map(|(keeper, _)| keeper.id()).collect();
        for order in keeper_orders::dismiss_or_recall(view, &with_open_files) {
            self.keepers.send(order);
        }
        for order in front::dismiss(view, may_have_open_files) {
            self.keepers.send(order);
        }
    }

    /// Returns what the next attempt at the uploads waits for.
    fn handle_stalled_uploads(
        &self,
        view: &View,
        is_handing_over: bool,
        last_report: Option<&UnsentFiles>,
    ) -> host::Result<Option<String>> {
        let Some((leader, live)) = view.leader().zip(view.live) else { return Ok(None) };
        self.set_stalled_uploads_aside(view, leader);
        // A handover pauses the client too, and the new client makes the next attempt anyway.
        if is_handing_over {
            return Ok(None);
        }
        let waits_for = self.retry_uploads(view, leader, live)?;
        if waits_for.is_none() && leader.report.retry_is_due {
            // Otherwise a pod that opens and closes files all the time would have the status written as often.
            return Ok(last_report.and_then(|files| files.retry_waits.clone()));
        }
        Ok(waits_for)
    }

    /// The node's disk may be full, which must not keep pods from their mounts.
    fn find_unsent(&self, client: &str, view: &View, last_report: Option<UnsentFiles>) -> Option<UnsentFiles> {
        unsent::find(&self.config.home(), client, view, last_report.as_ref()).unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot tell whether files wait for upload");
            last_report
        })
    }

    fn tell_of_repair(&self, client: &str, view: &View, repaired: &Repaired, is_planned: bool, started: Instant) {
        let title = view.title();
        let is_front = |front: &&Keeper| view.generations.own(front).is_some_and(|mount| view.is_live(mount));
        let outage = match view.fronts.iter().find(is_front).or(view.leader()) {
            Some(leader) => Duration::from_millis(leader.report.outage) + leader.serving_since.elapsed(),
            None => started.elapsed(),
        };
        let old_client_serves = view.old_client_serves();
        let subject = Subject { key: client, title: &title, outage, is_planned, old_client_serves };
        self.healing.conclude(&subject, &repaired.outcome, &repaired.namespaces, view.pods.unwrap_or_default());
    }

    fn tell_of_problem(&self, view: &View, problem: Option<&Problem>, had_problem: bool) {
        for pod in view.mounting_pods() {
            match problem {
                Some(problem) => {
                    self.events.record(pod.reference(), problem.clone().with_reason(UNHEALTHY).context(view.title()))
                }
                None if had_problem => self.events.forget(&pod.reference(), UNHEALTHY),
                None => {}
            }
        }
    }

    fn forget(&self, client: &str, directory: &Path) -> host::Result<()> {
        // A ReadWriteMany volume has no helper that could have the directory mounted.
        if client.starts_with(MOUNT_PREFIX) {
            mount::remove_point(directory)?;
        }
        self.clients.lock().remove(client);
        self.status.request_write();
        Ok(())
    }

    /// Stores the findings, and queues what follows from them.
    fn remember(&self, client: &str, view: &View, findings: Findings) {
        let now = Instant::now();
        let mut clients = self.clients.lock();
        let state = clients.entry(client.into()).or_default();
        let last_report = state.report.clone();
        let run = findings.run;
        update(state, client, view, findings, now);
        let delay = state.schedule.next_delay(run, now);
        let has_changed = state.report != last_report;
        // The result of an erasure that was called off must go too, or it would pass for that of a later one.
        let has_erase_result = !state.report.erased.is_empty() || state.report.erase_problem.is_some();
        drop(clients);

        self.changes.send_replace(());
        self.queue.add_within(Job::Reconcile(client.into()), delay);
        // For an NFS mount of ours, the addresses may have changed: a network plug-in can add one with the first pod.
        if has_changed || client.starts_with(MOUNT_PREFIX) {
            self.status.request_write();
        }
        if view.live.is_some() && view.grant.is_some_and(|grant| !grant.erase.is_empty() || has_erase_result) {
            self.queue.add(Job::Erase(client.into()));
        }
    }
}

fn update(state: &mut ClientState, client: &str, view: &View, findings: Findings, now: Instant) {
    let (problem, cure) = Problem::to_status(findings.problem.as_ref());
    state.report = ClientReport {
        name: client.into(),
        serving: view.live.is_some(),
        in_use: view.is_in_use(),
        old_secret: view.leader().is_some_and(|leader| leader.report.old_secret),
        problem,
        cure,
        reason: findings.problem.map(|problem| problem.reason.into()),
        unchecked: view.leader().is_some_and(|leader| leader.report.unchecked),
        just_repaired: state.deaths.is_recent(now),
        handover: findings.handover.as_ref().and_then(|handover| handover.obstacle(now)).or(findings.front_waits),
        front: findings.front,
        unsent: findings.unsent,
        // These two belong to the job that erases.
        erased: std::mem::take(&mut state.report.erased),
        erase_problem: state.report.erase_problem.take(),
    };
    state.obstacle = findings.obstacle;
    state.handover = findings.handover;
    state.paused_since = findings.paused_since;
    if let Some(live) = view.live {
        state.deaths.note_first(live.device);
    }
    state.live = view.live.cloned();
    if let Some(grant) = view.grant {
        state.filesystem = Some(grant.filesystem.clone());
    }
}

/// Makes the live filesystem read-only if the grant or a handover wants that, and writable again if neither does.
fn enforce_read_only(view: &View, handover: Option<&Handover>) -> Result<(), Problem> {
    let Some(live) = view.live else { return Ok(()) };
    let is_sealed = handover.is_some_and(|handover| handover.has_sealed(live));
    read_only::enforce(live, view.is_read_only() || is_sealed)
        .map_err(|error| Problem::new(UNHEALTHY, error.to_string()).with_cure("stop the pods that write to it"))
}

/// Whether a process in one of the client's pods has a file of this filesystem open.
fn is_open_in_a_pod(view: &View, namespaces: &[Namespace], device: DeviceNumber) -> bool {
    let pods = view.uids_of_mounting_pods();
    let mut containers = namespaces.iter().filter(|found| found.container().is_some_and(|(pod, _)| pods.contains(pod)));
    containers.any(|container| !container.users_of(&[device]).is_empty())
}
