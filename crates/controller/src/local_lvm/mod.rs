//! Taking local-lvm-provisioner's place. Its ConfigMap is translated into a StoragePool, which
//! therefore holds the last good configuration even across our restarts. Its classes and its
//! PersistentVolumes are translated where they are observed.

mod config;

use api::{StoragePool, storage_pool::StoragePoolSpec, text::decode};
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cached, events::Notice};
use serde_json::json;

pub use self::config::InvalidConfig;
use crate::{Controller, Job, volumes::RESTATE};

/// The pool that stands for the ConfigMap.
pub(crate) const POOL: &str = "local-lvm";
/// On that pool: `namespace/name` of the ConfigMap.
pub const SOURCE: &str = "mountwright.dev/source";
const KEY: &str = "config.json";

/// How the old tool was installed.
#[derive(Clone)]
pub struct LocalLvm {
    pub provisioner: String,
    pub namespace: String,
    pub config_map: String,
}

#[derive(PartialEq)]
pub(crate) struct ConfigFile {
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

/// The pool that stands for a `config.json`.
pub fn pool_for(config: &str) -> Result<StoragePool, InvalidConfig> {
    config::parse(config).map(|nodes| StoragePool::new(POOL, StoragePoolSpec { allowed_namespaces: None, nodes }))
}

pub(crate) async fn write_pool(controller: &Controller) -> Result<(), ApiError> {
    let Some(old) = &controller.config.local_lvm else { return Ok(()) };
    let source = format!("{}/{}", old.namespace, old.config_map);
    let (file, pool) = (controller.observed.local_lvm_config.get(&source), controller.observed.pools.get(POOL));
    let complain = |problem: &dyn std::fmt::Display| {
        let message = format!("ConfigMap {source} is not followed: {problem}. StoragePool {POOL} stays as it was");
        let about = file.iter().map(|file| file.reference.clone()).chain(pool.iter().map(|pool| pool.object_ref(&())));
        about.for_each(|about| controller.events.record(about, Notice::warning("InvalidConfig", &message)));
        if file.is_none() && pool.is_none() {
            tracing::warn!("{message}");
        }
        controller.queue.add_within(Job::LocalLvm, RESTATE);
    };
    let parsed = match file.as_ref().map(|file| &file.text) {
        _ if pool.as_ref().is_some_and(|pool| !pool.annotations().contains_key(SOURCE)) => {
            Err("someone else made the pool; delete it".into())
        }
        None => Err("it does not exist".into()),
        Some(None) => Err(format!("it has no key {KEY}")),
        Some(Some(text)) => pool_for(text).map_err(|error| format!("in {KEY}, {error}")),
    };
    let Ok(mut wanted) = parsed.inspect_err(|problem| complain(problem)) else { return Ok(()) };

    let pools = controller.client.all::<StoragePool>();
    let written = match &pool {
        Some(pool) if pool.spec.nodes == wanted.spec.nodes => return Ok(()),
        Some(pool) => pools.patch(&(&pool.metadata).into(), json!({"spec": {"nodes": wanted.spec.nodes}})).await,
        None => {
            wanted.annotations_mut().insert(SOURCE.into(), source.clone());
            pools.create(&wanted).await
        }
    };
    match &written {
        Ok(_) => tracing::info!("StoragePool {POOL} now follows ConfigMap {source}"),
        Err(error) if !error.is_stale() => complain(error),
        Err(_) => {}
    }
    written.map(drop)
}
