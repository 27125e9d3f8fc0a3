//! Takes local-lvm-provisioner's place. Its ConfigMap is translated into a StoragePool, which therefore holds
//! the last good configuration even across our restarts. Its classes and its PersistentVolumes are translated
//! where they are parsed.

mod config;

use std::sync::Arc;

use api::{Explain, Problem, StoragePool, parameters::LOCAL_LVM_POOL, storage_pool::StoragePoolSpec, text::decode};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::{Resource, ResourceExt};
use runtime::{
    ApiError, Cache, Cached, Client, Queue, Selection,
    events::{RECHECK, Recorder},
};
use serde_json::json;

use self::config::InvalidConfig;
use crate::{cluster::Cluster, feature::Setup};

/// An annotation on the pool: `namespace/name` of the ConfigMap.
pub const SOURCE: &str = "mountwright.dev/source";
const KEY: &str = "config.json";
const INVALID: &str = "InvalidConfig";

#[derive(PartialEq)]
struct ConfigFile {
    reference: ObjectReference,
    text: Option<String>,
}

impl Cached for ConfigFile {
    type Source = ConfigMap;

    fn from_source(map: ConfigMap) -> Option<Self> {
        // kubectl files what is not UTF-8 under `binaryData`, and kubelet mounted that just the same.
        let binary = || Some(decode(&map.binary_data.as_ref()?.get(KEY)?.0));
        let text = map.data.as_ref().and_then(|data| data.get(KEY).cloned()).or_else(binary);
        Some(Self { reference: map.object_ref(&()), text })
    }
}

/// Why the ConfigMap is not followed.
#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("someone else made the pool")]
    ForeignPool,
    #[error("it does not exist")]
    Missing,
    #[error("it has no key {KEY}")]
    NoKey,
    #[error("in {KEY}, {0}")]
    Invalid(#[from] InvalidConfig),
}

impl Explain for Unusable {
    fn cure(&self) -> Option<String> {
        matches!(self, Self::ForeignPool).then(|| "delete it".into())
    }
}

struct Translator {
    /// `namespace/name` of the ConfigMap.
    source: String,
    files: Arc<Cache<ConfigFile>>,
    cluster: Arc<Cluster>,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<()>,
}

/// The pool that stands for a `config.json`.
pub fn pool_for(config: &str) -> Result<StoragePool, InvalidConfig> {
    let nodes = config::parse(config)?;
    Ok(StoragePool::new(LOCAL_LVM_POOL, StoragePoolSpec { allowed_namespaces: None, nodes }))
}

pub(super) fn start(setup: &mut Setup) {
    let Some(old) = setup.config.local_lvm.clone() else { return };
    let by_name = Selection::within(&old.namespace).fields(&format!("metadata.name={}", old.config_map));
    let translator = Arc::new(Translator {
        source: format!("{}/{}", old.namespace, old.config_map),
        files: setup.wiring.cache(by_name),
        cluster: setup.cluster.clone(),
        client: setup.client.clone(),
        events: setup.events.clone(),
        queue: Queue::default(),
    });
    translator.queue.add(());
    translator.files.on_change(&translator, |translator, _| translator.queue.add(()));
    setup.cluster.pools.on_change(&translator, |translator, _| translator.queue.add(()));
    setup.wiring.jobs(&translator, &translator.queue, 1, Translator::write_pool);
}

impl Translator {
    async fn write_pool(self: Arc<Self>, (): ()) -> Result<(), ApiError> {
        let mut wanted = match self.wanted_pool() {
            Ok(pool) => pool,
            Err(unusable) => {
                self.warn(unusable.problem(INVALID));
                return Ok(());
            }
        };
        let pools = self.client.all::<StoragePool>();
        let written = match self.cluster.pools.get(LOCAL_LVM_POOL) {
            Some(pool) if pool.spec.nodes == wanted.spec.nodes => return Ok(()),
            Some(pool) => pools.patch(&(&pool.metadata).into(), json!({"spec": {"nodes": wanted.spec.nodes}})).await,
            None => {
                wanted.annotations_mut().insert(SOURCE.into(), self.source.clone());
                pools.create(&wanted).await
            }
        };
        match &written {
            Ok(_) => tracing::info!("StoragePool {LOCAL_LVM_POOL} now follows ConfigMap {}", self.source),
            Err(error) if error.is_stale() => {}
            Err(error) => self.warn(Problem::new(INVALID, error.to_string())),
        }
        written.map(drop)
    }

    fn wanted_pool(&self) -> Result<StoragePool, Unusable> {
        if self.cluster.pools.get(LOCAL_LVM_POOL).is_some_and(|pool| !pool.annotations().contains_key(SOURCE)) {
            return Err(Unusable::ForeignPool);
        }
        let file = self.files.get(&self.source).ok_or(Unusable::Missing)?;
        Ok(pool_for(file.text.as_ref().ok_or(Unusable::NoKey)?)?)
    }

    /// Tells the ConfigMap and the pool, or the log if neither exists.
    fn warn(&self, problem: Problem) {
        let source = &self.source;
        let problem = problem.context(format!(
            "StoragePool {LOCAL_LVM_POOL} stays as it was, because ConfigMap {source} is not followed"
        ));
        let file = self.files.get(source).map(|file| file.reference.clone());
        let pool = self.cluster.pools.get(LOCAL_LVM_POOL).map(|pool| pool.object_ref(&()));
        if file.is_none() && pool.is_none() {
            tracing::warn!("{problem}");
        }
        for about in file.into_iter().chain(pool) {
            self.events.record(about, problem.clone());
        }
        self.queue.add_within((), RECHECK);
    }
}
