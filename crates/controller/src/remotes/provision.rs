//! Gives a claim on a remote filesystem its PersistentVolume. That touches no storage: the volume's directory
//! appears at its first mount.

use std::collections::BTreeMap;

use api::{
    Explain, Problem,
    fuse_client::{Program, juicefs_refusal},
    names::DRIVER,
    persistent_volume::{FINALIZER, PROVISIONED_BY},
    remote_settings::{self, ClaimDirectory, FILESYSTEM, InvalidSetting, PATH},
};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeSpec};
use kube::api::ObjectMeta;
use runtime::{
    ApiError,
    events::{Notice, RECHECK},
};

use super::{Job, Remotes, view::View};
use crate::cluster::{Class, PendingClaim};

const FAILED: &str = "ProvisioningFailed";

enum Step {
    Nothing,
    Refuse(Problem),
    Create { filesystem: String, volume: Box<PersistentVolume> },
}

impl Remotes {
    pub(super) async fn provision(&self, key: &str) -> Result<(), ApiError> {
        let Some(claim) = self.view.cluster.pending_claims.get(key) else { return Ok(()) };
        match plan(&self.view, &claim) {
            Step::Nothing => {}
            Step::Refuse(problem) => {
                self.events.record(claim.reference(), problem.with_reason(FAILED));
                self.queue.add_within(Job::Provision(key.into()), RECHECK);
            }
            Step::Create { filesystem, volume } => {
                self.client.all().create(&*volume).await?;
                let message = format!("made a volume on RemoteFilesystem {filesystem}");
                self.events.record(claim.reference(), Notice::normal("ProvisioningSucceeded", message));
            }
        }
        Ok(())
    }
}

fn plan(view: &View, claim: &PendingClaim) -> Step {
    let Some(class) = view.cluster.classes.get(&claim.class) else { return Step::Nothing };
    let Some(filesystem) = class.remote_filesystem() else { return Step::Nothing };
    // If the namespace is not in the cache yet, its arrival queues the claim again.
    let has_volume = view.cluster.volumes.get(claim.volume.as_str()).is_some();
    if has_volume || view.cluster.namespaces.get(&claim.namespace).is_none() {
        return Step::Nothing;
    }
    match attributes(view, claim, &class, filesystem) {
        Err(problem) => Step::Refuse(problem),
        // Kubernetes may still find an existing volume for the claim.
        Ok(_) if claim.provisioner.as_deref() != Some(DRIVER) => Step::Nothing,
        Ok(attributes) => Step::Create {
            filesystem: filesystem.clone(),
            volume: Box::new(persistent_volume(claim, &class, attributes)),
        },
    }
}

/// The volume's attributes, or why the claim cannot have a volume.
fn attributes(
    view: &View,
    claim: &PendingClaim,
    class: &Class,
    filesystem: &str,
) -> Result<BTreeMap<String, String>, Problem> {
    let in_class = |error: InvalidSetting| error.problem(FAILED).context(format!("storage class {}", class.name));
    let path = ClaimDirectory::parse(&class.parameters).map_err(in_class)?.map(|directory| match directory {
        ClaimDirectory::PerClaim => claim.volume.to_string(),
        ClaimDirectory::PerClaimName => claim.key(),
    });
    remote_settings::mount_options(class.mount_options.as_deref().unwrap_or_default()).map_err(in_class)?;
    claim.check_supported(false).map_err(|error| error.problem(FAILED))?;
    let found = view.filesystems.get(filesystem);
    let fuse = found.as_ref().and_then(|found| found.spec.fuse.as_ref());
    let leaks_between_directories =
        fuse.is_some_and(|fuse| Program::of(&fuse.command) == Program::JuiceFs && !fuse.claims_trust_each_other);
    if path.is_some() && leaks_between_directories {
        return Err(juicefs_refusal(filesystem));
    }
    if claim.is_block() {
        return Err(Problem::new(FAILED, "a remote filesystem has no volumeMode Block").with_cure("use Filesystem"));
    }
    view.check_access(filesystem, &claim.namespace)?;
    let mut attributes = BTreeMap::from([(FILESYSTEM.into(), filesystem.into())]);
    attributes.extend(path.map(|path| (PATH.into(), path)));
    Ok(attributes)
}

fn persistent_volume(claim: &PendingClaim, class: &Class, attributes: BTreeMap<String, String>) -> PersistentVolume {
    let will_be_erased =
        attributes.get(PATH) == Some(&claim.volume.to_string()) && class.reclaim_policy.as_deref() == Some("Delete");
    // With no fsType, kubelet never changes the files' owner for a pod's fsGroup.
    let csi = CSIPersistentVolumeSource {
        driver: DRIVER.into(),
        volume_handle: claim.volume.to_string(),
        volume_attributes: Some(attributes),
        ..Default::default()
    };
    let spec = PersistentVolumeSpec {
        access_modes: claim.spec.access_modes.clone(),
        capacity: claim.spec.resources.clone().and_then(|resources| resources.requests),
        claim_ref: Some(claim.reference()),
        csi: Some(csi),
        mount_options: class.mount_options.clone(),
        persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
        storage_class_name: Some(class.name.clone()),
        ..Default::default()
    };
    let metadata = ObjectMeta {
        name: Some(claim.volume.to_string()),
        annotations: Some([(PROVISIONED_BY.into(), DRIVER.into())].into()),
        finalizers: will_be_erased.then(|| vec![FINALIZER.into()]),
        ..Default::default()
    };
    PersistentVolume { metadata, spec: Some(spec), status: None }
}

#[cfg(test)]
mod tests {
    use api::RemoteFilesystem;
    use k8s_openapi::api::storage::v1::StorageClass;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{cached, merged, pending_claim},
        remotes::testing::{filesystem, scene},
    };

    fn outcome(of_filesystem: Value, of_class: Value, of_claim: Value) -> String {
        let mut scene = scene();
        scene.put::<RemoteFilesystem>(filesystem(of_filesystem));
        let class = json!({"metadata": {"name": "class", "uid": "1"}, "provisioner": DRIVER, "parameters": {"filesystem": "f"}});
        scene.put::<StorageClass>(merged(class, of_class));
        match plan(&scene.view, &cached(merged(pending_claim("a/new", "1Gi"), of_claim))) {
            Step::Nothing => "nothing".into(),
            Step::Refuse(problem) => problem.to_string(),
            Step::Create { volume, .. } => json!(volume)["spec"]["csi"]["volumeAttributes"].to_string(),
        }
    }

    #[test]
    fn a_claim_gets_the_directory_that_its_class_names_or_hears_why_not() {
        let same = || json!({});
        let directory = |value: &str| json!({"parameters": {"directory": value}});
        let juicefs = |trusting: bool| json!({"fuse": {"command": ["juicefs"], "claimsTrustEachOther": trusting}});
        for (filesystem, class, claim, words) in [
            (same(), same(), same(), r#"{"filesystem":"f"}"#),
            (same(), directory("PerClaim"), same(), r#""path":"pvc-new""#),
            (same(), directory("PerClaimName"), same(), r#""path":"a/new""#),
            (same(), directory("Each"), same(), "not PerClaim or PerClaimName; create the class again"),
            (same(), json!({"parameters": {"pool": "p"}}), same(), "parameter \"pool\" is unknown"),
            (same(), json!({"mountOptions": ["uid=1"]}), same(), "storage class class: mount option \"uid\""),
            (same(), json!({"parameters": {"filesystem": "none"}}), same(), "does not exist; create it"),
            (json!({"allowedNamespaces": {"matchLabels": {"name": "b"}}}), same(), same(), "namespace a may not use"),
            (juicefs(false), directory("PerClaim"), same(), "claimsTrustEachOther"),
            (juicefs(false), same(), same(), r#"{"filesystem":"f"}"#),
            (juicefs(true), directory("PerClaim"), same(), r#""path":"pvc-new""#),
            (same(), same(), json!({"spec": {"volumeMode": "Block"}}), "no volumeMode Block"),
            (same(), same(), json!({"spec": {"selector": {}}}), "without spec.selector"),
            (same(), same(), json!({"metadata": {"annotations": null}}), "nothing"),
            (same(), same(), json!({"metadata": {"uid": "c"}}), "nothing"),
            (same(), json!({"parameters": null}), same(), "nothing"),
        ] {
            let found = outcome(filesystem, class, claim);
            assert!(found.contains(words), "{found} lacks {words}");
        }
    }
}
