//! The starting point of the tables for local volumes: the pool `p` has 1000Mi on each of two nodes, and the
//! class `class` uses it. Each object is named after its claim.

use std::time::Duration;

use api::{
    StorageNode, StoragePool,
    builtin::SELECTED_NODE,
    local_volume::{Location, PENDING},
    names::DRIVER,
    persistent_volume::FINALIZER,
    storage_node::NodePool,
};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    memory::Memory,
    plan::{self, Action, Now, Resize, Update},
    view::View,
};
use crate::{
    cluster::testing::{Fixture, bound_volume, conditions, merged, pending_claim},
    config::{Config, LocalLvm},
};

pub(super) const START: &str = "2030-01-01T00:00:00Z";

pub(super) struct Scene {
    pub(super) fixture: Fixture<View>,
    pub(super) memory: Memory,
    pub(super) now: Now,
    /// Of the last plan.
    pub(super) actions: Vec<Action>,
}

impl std::ops::Deref for Scene {
    type Target = Fixture<View>;

    fn deref(&self) -> &Fixture<View> {
        &self.fixture
    }
}

impl std::ops::DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut Fixture<View> {
        &mut self.fixture
    }
}

impl Scene {
    pub(super) fn new() -> Self {
        let local_lvm = Some(LocalLvm { provisioner: "old".into(), namespace: "old".into(), config_map: "old".into() });
        let config = Config { departed_node_grace: Duration::from_secs(3600), local_lvm, ..Config::default() };
        let mut fixture = Fixture::new(config, View::new);
        fixture.put::<StoragePool>(pool());
        fixture.put::<StorageClass>(class());
        for node in ["n1", "n2"] {
            fixture.put::<StorageNode>(storage_node(node, "1000Mi"));
        }
        let now = Now { instant: Instant::now(), wall: START.parse().unwrap() };
        Self { fixture, memory: Memory::default(), now, actions: Vec::new() }
    }

    pub(super) fn after(&mut self, seconds: u64) -> &mut Self {
        self.now.instant += Duration::from_secs(seconds);
        self.now.wall += Duration::from_secs(seconds);
        self
    }

    /// Plans for the volume of this claim, and describes each action but those that queue a job.
    pub(super) fn plan(&mut self, claim: &str) -> String {
        self.actions =
            plan::plan(&self.fixture.view, &mut self.memory, &format!("pvc-{claim}").parse().unwrap(), self.now);
        Vec::from_iter(self.actions.iter().filter_map(describe)).join(", ")
    }

    #[track_caller]
    pub(super) fn assert_warned(&self, words: &str) {
        let has_words =
            |action: &Action| matches!(action, Action::Warn(_, problem) if problem.to_string().contains(words));
        assert!(self.actions.iter().any(has_words), "no warning has {words:?}: {:#?}", self.actions);
    }
}

fn describe(action: &Action) -> Option<String> {
    Some(match action {
        Action::Wake(..) => return None,
        Action::Warn(about, problem) => format!("warn {} {}", about.name.as_ref()?, problem.reason),
        Action::Inform(_, notice) => format!("inform {}", notice.reason),
        Action::Create(local) => format!("create {} on {}", local.spec.size, local.spec.node),
        Action::Update(_, Update::Location(location)) => format!("move to {location}"),
        Action::Update(_, Update::Size(size)) => format!("set size {size}"),
        Action::Update(_, Update::Adopt) => "adopt".into(),
        Action::Update(_, Update::Use { claim, mounted, read_only }) => {
            let mounted = if *mounted { " mounted" } else { "" };
            let read_only = if *read_only { " read-only" } else { "" };
            format!("use by {}{mounted}{read_only}", claim.as_ref().map_or("nobody", |claim| &claim.name))
        }
        Action::Unselect(_) => "unselect".into(),
        Action::Commit(_) => "commit".into(),
        Action::Publish(_) => "publish".into(),
        Action::Rebuild(_) => "rebuild".into(),
        Action::Abandon(_) => "abandon".into(),
        Action::Erase(..) => "erase".into(),
        Action::Forget { .. } => "forget".into(),
        Action::GiveUp(_) => "give up".into(),
        Action::DeleteLocal(_) => "delete local".into(),
        Action::DeletePv(_) => "delete pv".into(),
        Action::SetFinalizer(_, true) => "add finalizer".into(),
        Action::SetFinalizer(_, false) => "remove finalizer".into(),
        Action::SetPvSize(_, size) => format!("set pv size {size}"),
        Action::SetResizeStatus(_, Resize::InProgress) => "resizing".into(),
        Action::SetResizeStatus(_, Resize::Failed(_)) => "resize failed".into(),
        Action::SetResizeStatus(_, Resize::Done { size, charged }) => format!("resized to {size} for {charged}"),
    })
}

pub(super) fn pool() -> Value {
    json!({"metadata": {"name": "p", "creationTimestamp": "2020-01-01T00:00:00Z"}, "spec": {"nodes": [{"file": {"path": "/p"}}]}})
}

pub(super) fn class() -> Value {
    json!({"metadata": {"name": "class", "uid": "class"}, "provisioner": DRIVER, "parameters": {"pool": "p"},
        "volumeBindingMode": "WaitForFirstConsumer"})
}

pub(super) fn storage_node(name: &str, capacity: &str) -> Value {
    with_report(name, json!({"capacity": capacity}))
}

/// A StorageNode whose report on the pool has these changes.
pub(super) fn with_report(name: &str, changes: Value) -> Value {
    let entry = NodePool::new("p", Location::directory("/p"));
    let report = json!({"name": "p", "location": entry.location, "digest": entry.digest(), "capacity": "1000Mi"});
    json!({"metadata": {"name": name, "generation": 1}, "spec": {"pools": [entry]},
        "status": {"conditions": conditions("Serving", ""), "pools": [merged(report, changes)]}})
}

/// A claim for which the scheduler has chosen a node.
pub(super) fn claim_on(node: &str, key: &str, size: &str) -> Value {
    merged(pending_claim(key, size), json!({"metadata": {"annotations": {SELECTED_NODE: node}}}))
}

/// A LocalVolume of 100Mi on `n1`, with the reason of its `Ready` condition.
pub(super) fn local(claim: &str, state: &str, reason: Option<&str>) -> Value {
    json!({
        "metadata": {"name": format!("pvc-{claim}"), "uid": claim, "generation": 1},
        "spec": {"state": state, "node": "n1", "pool": "p", "location": {"directory": "/p"}, "size": "100Mi",
            "filesystem": "ext4", "claim": {"namespace": "a", "name": claim, "uid": claim}},
        "status": reason.map(|reason| json!({"conditions": conditions(reason, "the agent's words"), "size": "100Mi"})),
    })
}

/// The same LocalVolume before its PersistentVolume is created.
pub(super) fn pending(local: Value) -> Value {
    merged(local, json!({"metadata": {"annotations": {PENDING: r#"{"accessModes": []}"#}}}))
}

pub(super) fn pv(claim: &str) -> Value {
    let volume = bound_volume(&format!("a/{claim}"), json!({"node": "n1", "pool": "p", "directory": "/p"}));
    merged(volume, json!({"metadata": {"finalizers": [FINALIZER]}}))
}
