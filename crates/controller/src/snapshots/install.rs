//! Kubernetes' snapshot CRDs and our class, for a cluster that lacks them. Each is only ever created, and no release
//! owns it: an upgrade or an uninstall that removed such a CRD would take every driver's snapshots with it.

use std::time::{Duration, Instant};

use api::{
    names::{DRIVER, PRODUCT_LABEL},
    volume_snapshot::{DEFAULT_CLASS, DeletionPolicy, IS_DEFAULT_CLASS, VolumeSnapshotClass},
};
use k8s_openapi::{Resource, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client};

use crate::config::SnapshotSettings;

const RETRY: Duration = Duration::from_millis(250);
/// The API server serves a new kind well within this.
const PATIENCE: Duration = Duration::from_secs(10);
const SLOW_RETRY: Duration = Duration::from_secs(60);

pub(super) fn definitions() -> Vec<CustomResourceDefinition> {
    serde_saphyr::from_str(include_str!("definitions.yaml")).expect("a test reads the file")
}

/// Each controller does this once, before it is ready, so a snapshot can follow `helm install --wait` at once.
/// An administrator may delete any of the objects afterwards, as to install the snapshot-controller's own.
/// If it takes long, as when a webhook is down, it goes on in the background and holds up no other work.
pub(crate) async fn install(client: &Client, settings: SnapshotSettings) {
    let _ = tokio::time::timeout(PATIENCE, tokio::spawn(keep_trying(client.clone(), settings))).await;
}

async fn keep_trying(client: Client, settings: SnapshotSettings) {
    let began = Instant::now();
    while let Err(error) = attempt(&client, settings).await {
        let is_refused = error.is_forbidden() || error.is_invalid();
        // A kind may be new, or another controller may have been quicker.
        let is_early = began.elapsed() < PATIENCE && !is_refused;
        if !is_early {
            tracing::warn!(%error, "snapshots may lack their CRDs or their class");
        }
        if is_refused {
            return;
        }
        tokio::time::sleep(if is_early { RETRY } else { SLOW_RETRY }).await;
    }
}

async fn attempt(client: &Client, settings: SnapshotSettings) -> Result<(), ApiError> {
    let kinds = client.all::<CustomResourceDefinition>();
    let mut has_kinds = true;
    for definition in definitions() {
        let name = definition.name_any();
        if kinds.get(&name).await?.is_some() {
            continue;
        }
        has_kinds = settings.create_definitions;
        if settings.create_definitions {
            kinds.create_by_name(&definition).await?;
            tracing::info!(name, "made a CRD of Kubernetes' snapshot API");
        }
    }
    if settings.create_class && has_kinds {
        let classes = client.all::<VolumeSnapshotClass>();
        if let Some(class) = missing_class(&classes.list(ListParams::default()).await?) {
            classes.create(&class).await?;
            tracing::info!("made VolumeSnapshotClass {DEFAULT_CLASS}");
        }
    }
    Ok(())
}

/// With two defaults for one driver, a snapshot that names no class would fail.
fn missing_class(classes: &[VolumeSnapshotClass]) -> Option<VolumeSnapshotClass> {
    if classes.iter().any(|class| class.name_any() == DEFAULT_CLASS) {
        return None;
    }
    let mut class = VolumeSnapshotClass {
        api_version: VolumeSnapshotClass::API_VERSION.into(),
        driver: DRIVER.into(),
        deletion_policy: DeletionPolicy::Delete,
        ..Default::default()
    };
    class.metadata.name = Some(DEFAULT_CLASS.into());
    let [key, value] = PRODUCT_LABEL;
    class.labels_mut().insert(key.into(), value.into());
    if !classes.iter().any(|other| other.driver == DRIVER && other.is_default()) {
        class.annotations_mut().insert(IS_DEFAULT_CLASS.into(), "true".into());
    }
    Some(class)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_definitions_have_no_label_by_which_an_uninstall_would_find_them() {
        assert_eq!(definitions().iter().map(|definition| definition.labels().len()).collect::<Vec<_>>(), [0; 3]);
    }

    #[test]
    fn our_class_is_the_default_unless_our_driver_has_one() {
        for (name, driver, is_default) in
            [("own", DRIVER, Some(false)), ("own", "other", Some(true)), (DEFAULT_CLASS, DRIVER, None)]
        {
            let metadata = json!({"name": name, "annotations": {IS_DEFAULT_CLASS: "true"}});
            let class =
                from_value(json!({"metadata": metadata, "driver": driver, "deletionPolicy": "Retain"})).unwrap();
            assert_eq!(missing_class(&[class]).map(|class| class.is_default()), is_default);
        }
    }
}
