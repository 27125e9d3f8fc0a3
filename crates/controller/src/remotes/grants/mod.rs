//! What a node's agent may mount, as a pure function of the pods that are scheduled there. So an agent cannot
//! ask for more, and a helper starts before kubelet wants it. Each namespace has a budget on the node: a pod
//! past that is refused, and what is granted already is never taken away.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use api::{
    Explain, Problem,
    fuse_client::{self, Program},
    node_remotes::{HealedPod, RemoteClient, RemoteUser},
    problem::LIMIT_EXCEEDED,
    remote_filesystem::Isolation,
};
use k8s_openapi::api::core::v1::ObjectReference;

use super::{
    assignment::{self, Division, Request},
    view::{RemoteVolume, View},
};
use crate::{
    budget::{Budget, MOUNT_BYTES, json_size},
    cluster::{AnyVolume, Node, ScheduledPod},
    shares,
};

/// Of one pod: its remote and its ReadWriteMany volumes together.
const MOST_VOLUMES: usize = 128;
/// Of one namespace on one node at a time. Each may need a helper pod of its own.
const MOST_ERASURES: usize = 16;
/// What an entry of `spec.remotes` may take without its users, a problem's text included.
const CLIENT_BYTES: usize = 768;
/// What a user of a new client takes more, if that client is refused.
const REFUSAL_BYTES: usize = 352;

#[derive(Default)]
pub(super) struct Grants {
    pub(super) clients: Vec<RemoteClient>,
    pub(super) pods: Vec<HealedPod>,
    /// The pods that are past a limit.
    pub(super) refusals: Vec<(ObjectReference, Problem)>,
}

/// One pod's use of one volume.
struct Use {
    user: RemoteUser,
    volume: Source,
}

enum Source {
    Remote(Arc<RemoteVolume>),
    Shared(Arc<AnyVolume>),
}

/// A node's grants, while they are worked out.
struct Planner<'a> {
    view: &'a View,
    shares: &'a shares::Plan,
    node: &'a Node,
    /// Its StorageNode has been deleted, so only a pod's running shows that the pod was granted its volumes.
    has_lost_grants: bool,
    /// As the node's StorageNode has them now.
    stored: &'a [RemoteClient],
    clients: BTreeMap<String, RemoteClient>,
    /// By UID.
    pods: BTreeMap<String, HealedPod>,
    refusals: Vec<(ObjectReference, Problem)>,
    bytes: Budget,
    /// A FUSE client is a pod that no tenant's quota counts.
    helpers: Budget,
    /// The clients that have been counted against that budget.
    with_helper: HashSet<String>,
}

/// `erasing` names the released volumes whose directories this node is to erase.
pub(super) fn plan(view: &View, shares: &shares::Plan, node: &Node, erasing: &[&str]) -> Grants {
    let storage_node = view.cluster.storage_nodes.get(node.name.as_str());
    let spec = storage_node.as_ref().map(|found| &found.spec);
    let mut planner = Planner {
        view,
        shares,
        node,
        has_lost_grants: spec.is_none(),
        stored: spec.map_or(&[], |spec| &spec.remotes),
        clients: BTreeMap::new(),
        pods: BTreeMap::new(),
        refusals: Vec::new(),
        bytes: Budget::new(MOUNT_BYTES),
        helpers: Budget::of_helpers(node.max_pods),
        with_helper: HashSet::new(),
    };
    planner.add_pods(spec.map_or(&[], |spec| &spec.pods));
    planner.keep_users_of_lost_volumes();
    planner.add_erasures(erasing);
    // A client whose files wait for upload gets a helper for that, with or without pods.
    for report in storage_node.iter().flat_map(|found| &found.status).flat_map(|status| &status.remotes) {
        let waiting = report.unsent.as_ref().filter(|files| files.waiting > 0);
        if let Some(files) = waiting.filter(|files| view.filesystems.get(&files.filesystem).is_some()) {
            planner.remote_client(&report.name, &files.filesystem, "");
        }
    }

    // The order must not depend on who came first, or each run would rewrite the StorageNode.
    let mut clients = Vec::from_iter(planner.clients.into_values());
    for client in &mut clients {
        client.users.sort_by(|one, other| (&one.pod, &one.volume).cmp(&(&other.pod, &other.volume)));
        client.erase.sort();
    }
    Grants { clients, pods: planner.pods.into_values().collect(), refusals: planner.refusals }
}

impl Planner<'_> {
    fn add_pods(&mut self, stored_pods: &[HealedPod]) {
        let pods = self.view.cluster.pods_by_node.get(&self.node.name);
        self.count_running_helpers(&pods);
        let stored_pods: HashSet<&str> = stored_pods.iter().map(|pod| pod.uid.as_str()).collect();
        let stored_users = self.stored.iter().flat_map(|client| &client.users);
        let stored_users: HashSet<(&str, &str)> = stored_users.map(|user| (&*user.pod, &*user.volume)).collect();

        let mut newcomers = Vec::new();
        for pod in &pods {
            let uses = self.uses_of(pod);
            let volume_count = uses.len();
            let was_granted = |found: &Use| {
                self.had_lost_grant(pod) || stored_users.contains(&(&*found.user.pod, &*found.user.volume))
            };
            let (old, new): (Vec<_>, Vec<_>) = uses.into_iter().partition(was_granted);
            let is_needed = volume_count > 0 || self.view.config.heal_other_drivers;
            let is_stored = !old.is_empty() || stored_pods.contains(pod.identity.uid.as_str());
            if is_needed && is_stored {
                self.grant(pod, old);
            }
            if !new.is_empty() || (is_needed && !is_stored) {
                newcomers.push((pod, new, volume_count));
            }
        }
        for (pod, uses, volume_count) in newcomers {
            match self.check_limits(pod, &uses, volume_count) {
                Ok(()) => self.grant(pod, uses),
                Err(problem) => self.refusals.push((pod.identity.reference(), problem)),
            }
        }
    }

    /// A running pod keeps its mount when its claim or its PersistentVolume is forced away. So it keeps its grant,
    /// or the mount would lose its helper and its repairs.
    fn keep_users_of_lost_volumes(&mut self) {
        let pods = self.view.cluster.pods_by_node.get(&self.node.name);
        let running: HashMap<&str, &HealedPod> =
            pods.iter().filter(|pod| pod.running).map(|pod| (&*pod.identity.uid, &pod.identity)).collect();
        let granted = self.clients.values().flat_map(|client| &client.users);
        let granted: HashSet<(String, String)> = granted.map(|user| (user.pod.clone(), user.volume.clone())).collect();
        for client in self.stored.iter().filter(|client| !client.is_shared_volume()) {
            for user in client.users.iter().filter(|user| !granted.contains(&(user.pod.clone(), user.volume.clone()))) {
                let Some(pod) = running.get(&*user.pod) else { continue };
                self.remote_client(&client.name, &client.filesystem, &pod.namespace);
                self.pods.insert(pod.uid.clone(), (*pod).clone());
                self.bytes.charge(&pod.namespace, json_size(user));
                self.clients.entry(client.name.clone()).and_modify(|client| client.users.push(user.clone()));
            }
        }
    }

    fn had_lost_grant(&self, pod: &ScheduledPod) -> bool {
        self.has_lost_grants && pod.running
    }

    /// Counts each FUSE client that serves a pod already against that pod's namespace.
    fn count_running_helpers(&mut self, pods: &[Arc<ScheduledPod>]) {
        let namespaces: HashMap<&str, &str> =
            pods.iter().map(|pod| (&*pod.identity.uid, &*pod.identity.namespace)).collect();
        for client in self.stored.iter().filter(|client| client.kernel.is_none() && !client.is_shared_volume()) {
            let mut served = client.users.iter().filter(|user| user.refusal.is_none());
            if let Some(namespace) = served.find_map(|user| namespaces.get(&*user.pod)) {
                self.helpers.charge(namespace, self.pods_for(client));
                self.with_helper.insert(client.name.clone());
            }
        }
    }

    fn uses_of(&self, pod: &ScheduledPod) -> Vec<Use> {
        let mut uses = Vec::new();
        for claim in &pod.claims {
            for volume in self.view.volumes_by_claim.get(claim) {
                uses.push(Use { user: self.remote_user(&pod.identity, &volume), volume: Source::Remote(volume) });
            }
            for volume in self.view.cluster.volumes_by_claim.get(claim) {
                let Some(options) = volume.shared().map(|local| local.mount_options.clone()) else { continue };
                let user = RemoteUser {
                    pod: pod.identity.uid.clone(),
                    volume: volume.name.clone(),
                    options,
                    ..Default::default()
                };
                uses.push(Use { user, volume: Source::Shared(volume) });
            }
        }
        uses
    }

    fn remote_user(&self, pod: &HealedPod, volume: &RemoteVolume) -> RemoteUser {
        let mut options = volume.options.clone().unwrap_or_default();
        if volume.read_only {
            options.push("ro".into());
        }
        let invalid = volume.path.as_ref().err().or(volume.options.as_ref().err());
        let forbidden = self.view.check_access(&volume.filesystem, &pod.namespace).err();
        let refusal = forbidden.or(invalid.map(|setting| setting.problem("InvalidVolume")));
        let (refusal, cure) = Problem::to_status(refusal.as_ref());
        RemoteUser {
            pod: pod.uid.clone(),
            volume: volume.revision.name.clone(),
            path: volume.path.clone().unwrap_or_default(),
            options,
            refusal,
            cure,
        }
    }

    fn check_limits(&self, pod: &ScheduledPod, uses: &[Use], volume_count: usize) -> Result<(), Problem> {
        if volume_count > MOST_VOLUMES {
            let cause =
                format!("the pod has {volume_count} remote and ReadWriteMany volumes, and may have {MOST_VOLUMES}");
            return Err(Problem::new(LIMIT_EXCEEDED, cause).with_cure("use fewer claims, or split the pod"));
        }
        let namespace = &pod.identity.namespace;
        let clients = uses.iter().map(|found| self.client_of(found));
        let new_clients: HashSet<String> = clients.filter(|client| !self.clients.contains_key(client)).collect();
        let of_users: usize = uses.iter().map(|found| json_size(&found.user)).sum();
        let bytes = json_size(&pod.identity) + of_users + new_clients.len() * (CLIENT_BYTES + REFUSAL_BYTES);
        if self.bytes.allows(namespace, bytes) {
            return Ok(());
        }
        let cause = format!("namespace {namespace} has all the mounts that it may have on node {}", self.node.name);
        let problem =
            Problem::new(LIMIT_EXCEEDED, cause).with_cure("run the pod on another node, or stop other pods there");
        if volume_count == 0 {
            return Err(problem.context("the pod runs, but other drivers' mounts in it would not be repaired"));
        }
        Err(problem)
    }

    fn client_of(&self, found: &Use) -> String {
        match &found.volume {
            Source::Shared(volume) => self.shares.mount_of(&self.node.name, volume).name,
            Source::Remote(volume) => self.assign(volume, &found.user, volume.read_only).0,
        }
    }

    fn grant(&mut self, pod: &ScheduledPod, uses: Vec<Use>) {
        let namespace = &pod.identity.namespace;
        if self.pods.insert(pod.identity.uid.clone(), pod.identity.clone()).is_none() {
            self.bytes.charge(namespace, json_size(&pod.identity));
        }
        for Use { mut user, volume } in uses {
            let name = match volume {
                Source::Shared(volume) => self.add_client(self.shares.mount_of(&self.node.name, &volume), namespace),
                Source::Remote(volume) => {
                    let (name, conflict) = self.assign(&volume, &user, volume.read_only);
                    user.refuse(conflict.as_ref());
                    self.remote_client(&name, &volume.filesystem, namespace);
                    if user.refusal.is_none()
                        && let Err(problem) = self.take_helper(&name, pod)
                    {
                        user.refuse(Some(&problem));
                        self.refusals.push((pod.identity.reference(), problem));
                    }
                    name
                }
            };
            self.bytes.charge(namespace, json_size(&user));
            self.clients.entry(name).and_modify(|client| client.users.push(user));
        }
    }

    /// Counts the client's helper pod against the namespace, if it needs one and is not counted yet.
    fn take_helper(&mut self, client: &str, pod: &ScheduledPod) -> Result<(), Problem> {
        let namespace = &pod.identity.namespace;
        if self.clients[client].kernel.is_some() || self.with_helper.contains(client) {
            return Ok(());
        }
        let pods = self.pods_for(&self.clients[client]);
        if !self.helpers.allows(namespace, pods) && !self.had_lost_grant(pod) {
            let cause =
                format!("namespace {namespace} has all the FUSE clients that it may have on node {}", self.node.name);
            return Err(Problem::new(LIMIT_EXCEEDED, cause)
                .with_cure("run the pod on another node, or raise that kubelet's maxPods"));
        }
        self.helpers.charge(namespace, pods);
        self.with_helper.insert(client.into());
        Ok(())
    }

    /// A front takes a pod of its own.
    fn pods_for(&self, client: &RemoteClient) -> usize {
        let filesystem = self.view.filesystems.get(&client.filesystem);
        let open_files = filesystem.and_then(|found| Some(found.spec.fuse.as_ref()?.open_files));
        if open_files == Some(api::remote_filesystem::OpenFiles::Keep) { 2 } else { 1 }
    }

    fn add_erasures(&mut self, names: &[&str]) {
        let mut volumes = Vec::from_iter(names.iter().filter_map(|name| self.view.volumes.get(name)));
        let under_way: HashSet<&String> = self.stored.iter().flat_map(|client| &client.erase).collect();
        volumes.sort_by_key(|volume| !under_way.contains(&volume.revision.name));
        let mut counts: HashMap<&str, usize> = HashMap::new();
        for volume in &volumes {
            let Some(claim) = &volume.deleted_claim else { continue };
            let count = counts.entry(&claim.namespace).or_default();
            if *count == MOST_ERASURES {
                continue;
            }
            let directory = &volume.revision.name;
            let eraser = RemoteUser { volume: directory.clone(), path: directory.clone(), ..RemoteUser::default() };
            if let (name, None) = self.assign(volume, &eraser, false) {
                *count += 1;
                self.remote_client(&name, &volume.filesystem, &claim.namespace);
                self.clients.entry(name).and_modify(|client| client.erase.push(directory.clone()));
            }
        }
    }

    fn assign(&self, volume: &RemoteVolume, user: &RemoteUser, read_only: bool) -> (String, Option<Problem>) {
        let request = Request { filesystem: &volume.filesystem, user, read_only, division: self.division(volume) };
        request.assign(&Vec::from_iter(self.stored.iter().chain(self.clients.values())))
    }

    /// How the filesystem's clients on the node are divided.
    fn division(&self, volume: &RemoteVolume) -> Division {
        let filesystem = self.view.filesystems.get(&volume.filesystem);
        let Some(fuse) = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref()) else {
            // A deleted RemoteFilesystem no longer says which kind its helpers are.
            let [_, own] = assignment::writers_of(&volume.filesystem, &volume.revision.name);
            let has_own = !self.view.helpers.of_client_on(&self.node.name, &own).is_empty();
            return if has_own { Division::PerVolume } else { Division::PerNode };
        };
        match fuse.isolation {
            _ if fuse_client::shares_cache(fuse) => Division::OneCache,
            Isolation::PerNode => Division::PerNode,
            Isolation::PerVolume if Program::of(&fuse.command).is_shared_filesystem() => Division::PerVolume,
            Isolation::PerVolume => Division::PerDirectory,
        }
    }

    /// Adds a client of a RemoteFilesystem, unless it is there.
    fn remote_client(&mut self, name: &str, filesystem: &str, namespace: &str) {
        if self.clients.contains_key(name) {
            return;
        }
        let mut client = RemoteClient { name: name.into(), filesystem: filesystem.into(), ..Default::default() };
        let problem_of = |helper: &str| self.view.helpers.problem_of(&self.node.name, helper);
        client.set_problem(problem_of(name).or_else(|| problem_of(&api::node_remotes::front_of(name))).as_ref());
        if let Some(found) = self.view.filesystems.get(filesystem) {
            let is_for_readers = assignment::is_for_readers(name);
            client.read_only = found.spec.read_only || is_for_readers;
            client.kernel = found.spec.kernel.clone();
            // Otherwise the kernel may give this mount the filesystem of the writers' mount.
            if let Some(kernel) = client.kernel.as_mut().filter(|_| is_for_readers) {
                kernel.options.push("ro".into());
            }
            if let Some(fuse) = &found.spec.fuse {
                client.hang_timeout_seconds = fuse.hang_timeout_seconds;
                client.flush_period_seconds = fuse.flush_period_seconds;
                client.upload_timeout_seconds = fuse.upload_timeout_seconds;
                client.pause_timeout_seconds = fuse.pause_timeout_seconds;
                client.remembered_writes = fuse.remembered_writes;
                client.claims_trust_each_other = fuse.claims_trust_each_other;
            }
        } else if let Some(stored) = self.stored.iter().find(|stored| stored.name == name) {
            // Without its RemoteFilesystem, the mount keeps the settings that it had.
            client.read_only = stored.read_only;
            client.kernel = stored.kernel.clone();
            client.hang_timeout_seconds = stored.hang_timeout_seconds;
            client.flush_period_seconds = stored.flush_period_seconds;
            client.upload_timeout_seconds = stored.upload_timeout_seconds;
            client.pause_timeout_seconds = stored.pause_timeout_seconds;
            client.remembered_writes = stored.remembered_writes;
            client.claims_trust_each_other = stored.claims_trust_each_other;
        }
        self.add_client(client, namespace);
    }

    /// Adds the client, unless it is there, and returns its name.
    fn add_client(&mut self, client: RemoteClient, namespace: &str) -> String {
        let name = client.name.clone();
        if !self.clients.contains_key(&name) {
            self.bytes.charge(namespace, CLIENT_BYTES);
            self.clients.insert(name.clone(), client);
        }
        name
    }
}
