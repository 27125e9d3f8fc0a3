//! What a LocalVolume with a `transfer` needs beside its two agents: helper pods that join their nodes, the keys of
//! those, and for a clone a snapshot to send. Each lasts only as long as the transfer has work to do.

mod helpers;

use std::sync::Arc;

use api::{
    LocalSnapshot, LocalVolume, NodeName, Problem,
    helper::{CERTIFICATE, CERTIFIED_NAME, PRIVATE_KEY},
    local_snapshot::LocalSnapshotSpec,
    local_volume::{Source, State, Transfer},
    names::digest,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use runtime::{ApiError, Cache, Cached, Client, Index, Queue, Selection, client::Revision};
use serde_json::json;

use crate::{
    cluster::{Cluster, Node},
    config::Config,
    feature::{Feature, PARALLEL_JOBS, Setup},
    helpers::{HelperUser, Helpers, Wanted},
};

/// On the Secret of each transfer.
const KEYS_LABEL: &str = "mountwright.dev/transfer-keys";
/// Of one namespace's new claims. Each takes a pod on two nodes. Its moves have a limit of their own.
const MOST_AT_ONCE: usize = 8;

/// A LocalVolume whose transfer has work to do.
#[derive(Debug, PartialEq)]
struct Active {
    id: String,
    /// It names the transfer's Secret and helpers. No later volume with the same id has it.
    name: String,
    node: NodeName,
    namespace: String,
    created: Option<Timestamp>,
    is_of_a_move: bool,
    /// `None` for another driver's volume.
    source: Option<Source>,
    transfer: Transfer,
}

impl Cached for Active {
    type Source = LocalVolume;

    fn from_source(volume: LocalVolume) -> Option<Self> {
        Some(Self {
            id: volume.name_any(),
            name: format!("transfer-{}", digest(&volume.uid()?)),
            transfer: Transfer { bytes_per_second: None, last: false, ..volume.active_transfer()?.clone() },
            created: volume.creation_timestamp().map(|time| time.0),
            namespace: volume.spec.claim?.namespace,
            node: volume.spec.node,
            is_of_a_move: volume.spec.standby,
            source: volume.spec.source,
        })
    }
}

impl Active {
    /// An agent reaches its own volumes without them.
    fn needs_helpers(&self) -> bool {
        self.source.is_none() || self.transfer.node != self.node
    }

    fn nodes(&self) -> [NodeName; 2] {
        [self.node.clone(), self.transfer.node.clone()]
    }
}

#[derive(PartialEq)]
struct Keys(Revision);

impl Cached for Keys {
    type Source = Secret;

    fn from_source(secret: Secret) -> Option<Self> {
        Some(Self((&secret.metadata).into()))
    }
}

pub(crate) struct Transfers {
    active: Arc<Cache<Active>>,
    by_name: Index<String, Active>,
    by_node: Index<NodeName, Active>,
    by_namespace: Index<String, Active>,
    by_source: Index<String, Active>,
    keys: Arc<Cache<Keys>>,
    cluster: Arc<Cluster>,
    config: Arc<Config>,
    helpers: Arc<Helpers>,
    client: Client,
    /// Of transfers' names.
    queue: Queue<String>,
}

impl Feature for Transfers {
    fn start(setup: &mut Setup) -> Arc<Self> {
        let active = setup.wiring.cache::<Active>(Selection::all());
        let transfers = Arc::new(Self {
            by_name: active.index(|active| [active.name.clone()]),
            by_node: active.index(Active::nodes),
            by_namespace: active.index(|active| [active.namespace.clone()]),
            by_source: active.index(|active| active.source.as_ref().map(|source| source.id.clone())),
            active,
            keys: setup.wiring.cache(Selection::within(&setup.config.namespace).labels(KEYS_LABEL)),
            cluster: setup.cluster.clone(),
            config: setup.config.clone(),
            helpers: setup.feature(),
            client: setup.client.clone(),
            queue: Queue::default(),
        });
        transfers.helpers.register(transfers.clone());
        transfers.active.on_change(&transfers, |transfers, active| {
            transfers.wake(active);
            transfers.turns_in(&active.namespace).iter().for_each(|next| transfers.wake(next));
        });
        transfers.keys.on_change(&transfers, |transfers, Keys(secret)| {
            transfers.queue.add(secret.name.clone());
            transfers.by_name.get(&secret.name).iter().for_each(|active| transfers.wake(active));
        });
        setup.cluster.snapshots.locals.on_change(&transfers, |transfers, snapshot| {
            transfers.by_source.get(&snapshot.name_any()).iter().for_each(|active| transfers.wake(active));
        });
        // A helper is told the address of its peer.
        transfers.helpers.pods.on_change(&transfers, |transfers, node| {
            transfers.by_node.get(node).iter().for_each(|active| transfers.helpers.wake(&active.node));
        });
        setup.wiring.jobs(&transfers, &transfers.queue, PARALLEL_JOBS, Self::reconcile);
        transfers
    }
}

impl HelperUser for Transfers {
    fn wanted_helpers(&self, node: &Node) -> Vec<Wanted> {
        let can_start = |active: &Arc<Active>| {
            let snapshot = active.source.as_ref().filter(|_| active.transfer.snapshot_of.is_some());
            let has_source = snapshot.is_none_or(|source| {
                self.cluster.snapshots.locals.get(&source.id).is_some_and(|snapshot| snapshot.is_ready())
            });
            active.needs_helpers() && has_source && self.has_its_turn(active) && self.keys_of(&active.name).is_some()
        };
        let active = self.by_node.get(&node.name).into_iter().filter(can_start);
        active.flat_map(|active| helpers::wanted(&active, &node.name, &self.helpers.pods, &self.config)).collect()
    }
}

impl Transfers {
    /// Why a helper of the transfer into this volume does not run.
    pub(crate) fn problem_of(&self, id: &str) -> Option<Problem> {
        helpers::problem_of(&*self.active.get(id)?, &self.helpers.pods, &self.config)
    }

    fn turns_in(&self, namespace: &String) -> Vec<Arc<Active>> {
        let mut all = self.by_namespace.get(namespace);
        all.retain(|active| !active.is_of_a_move);
        all.sort_by_key(|active| active.created);
        all.truncate(MOST_AT_ONCE);
        all
    }

    fn has_its_turn(&self, active: &Active) -> bool {
        active.is_of_a_move || self.turns_in(&active.namespace).iter().any(|other| other.id == active.id)
    }

    fn keys_of(&self, name: &str) -> Option<Arc<Keys>> {
        self.keys.get(&format!("{}/{name}", self.config.namespace))
    }

    fn wake(&self, active: &Active) {
        self.queue.add(active.name.clone());
        active.nodes().iter().for_each(|node| self.helpers.wake(node));
    }

    async fn reconcile(self: Arc<Self>, name: String) -> Result<(), ApiError> {
        let secrets = self.client.within::<Secret>(&self.config.namespace);
        let keys = self.keys_of(&name);
        let Some(active) = self.by_name.get(&name).pop() else {
            return if let Some(keys) = keys { secrets.delete(&keys.0).await } else { Ok(()) };
        };
        if !self.has_its_turn(&active) {
            return Ok(());
        }
        if keys.is_none() && active.needs_helpers() {
            secrets.create(&new_keys(&name)).await?;
        }
        if let Some((snapshot, volume)) = active.source.as_ref().zip(active.transfer.snapshot_of.clone())
            && self.cluster.snapshots.locals.get(&snapshot.id).is_none()
            && let Ok(id) = snapshot.id.parse()
        {
            // It has no content, so it is erased once no volume waits for it.
            let (node, location) = (active.transfer.node.clone(), snapshot.location.clone());
            let spec =
                LocalSnapshotSpec { state: State::Provisioning, node, location, source: Some(volume), origin: None };
            self.client.all().create(&LocalSnapshot::labelled(&id, spec)).await?;
        }
        Ok(())
    }
}

/// The certificate is valid for centuries, so that no node's clock matters. It ends with its Secret.
fn new_keys(name: &str) -> Secret {
    let made = rcgen::generate_simple_self_signed([CERTIFIED_NAME.into()]).expect("the name is valid");
    let secret = json!({
        "metadata": {"name": name, "labels": {KEYS_LABEL: "true"}},
        "type": "kubernetes.io/tls",
        "immutable": true,
        "stringData": {CERTIFICATE: made.cert.pem(), PRIVATE_KEY: made.signing_key.serialize_pem()},
    });
    serde_json::from_value(secret).expect("it is a Secret")
}
