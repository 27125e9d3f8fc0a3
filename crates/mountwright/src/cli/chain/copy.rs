//! A claim that starts as a copy of a snapshot, a backup or another claim. Like any other, it is made on the node
//! that the scheduler chooses.

use api::{
    BackupRepository, Bytes, Explain, LocalVolume, StoredBackup, VolumeBackup,
    local_volume::{self, reason},
    volume_backup::Unusable,
    volume_snapshot::{DeletionPolicy, GROUP, VolumeSnapshot},
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::Value;

use super::{
    Step, Walk, broken,
    claim::{capacity, is_bound, requested},
    name_of_claim,
};
use crate::cli::{
    checks,
    cluster::{kubectl, named},
    findings::{Finding, Link},
    output::size,
    snapshots::{self, Source, State},
};

const ANOTHER_SOURCE: &str = "create the claim again with another source";
/// Where `kubectl apply` keeps the manifest as its user wrote it.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The API server drops a `dataSource` whose group or kind it does not know, and says nothing.
pub(super) fn dropped_source(claim: &PersistentVolumeClaim) -> Option<Finding> {
    let applied: Value = serde_json::from_str(claim.annotations().get(LAST_APPLIED)?).ok()?;
    let name = applied["spec"]["dataSource"]["name"].as_str()?;
    let message = format!("Kubernetes has dropped the dataSource of its manifest, so it is no copy of {name}");
    let cure = format!(
        "create the claim again; a snapshot's apiGroup is {GROUP}, and its kind VolumeSnapshot; a VolumeBackup goes in dataSourceRef"
    );
    claim.spec.as_ref()?.data_source.is_none().then(|| Finding::warning(&name_of_claim(claim), message, cure))
}

impl<'a> Walk<'a> {
    /// For a claim that is not bound: its source, and the copy itself.
    pub(super) fn source(&mut self, claim: &PersistentVolumeClaim) -> Step {
        let Some(source) = Source::of(claim) else { return Ok(()) };
        let local = self.volume_being_made(claim);
        if local.is_none() {
            match source {
                Source::Snapshot(name) => self.source_snapshot(claim, name)?,
                Source::Claim(name) => self.source_claim(claim, name)?,
                Source::Backup(name) => self.source_backup(claim, name)?,
            }
        }
        let Some(local) = local else { return Ok(()) };
        let node = local.spec.node.as_str();
        let storage_node = named(&self.cluster.storage_nodes, node);
        self.require(Link::Node, storage_node.and_then(|found| checks::agent(self.cluster, found)))?;
        if let Some(sender) =
            local.active_transfer().and_then(|from| named(&self.cluster.storage_nodes, from.node.as_str()))
        {
            self.require(Link::Node, checks::agent(self.cluster, sender))?;
        }
        match local.current_ready().filter(|ready| ready.reason == reason::WORKING) {
            Some(ready) => {
                self.on_its_way(claim, format!("it is being filled from {source} on node {node}: {}", ready.message))
            }
            None => Ok(()),
        }
    }

    fn volume_being_made(&self, claim: &PersistentVolumeClaim) -> Option<&'a LocalVolume> {
        self.cluster.locals.iter().find(|local| {
            let is_for_claim =
                local.spec.claim.as_ref().is_some_and(|owner| Some(&owner.uid) == claim.metadata.uid.as_ref());
            is_for_claim && local.spec.state != local_volume::State::Erase
        })
    }

    fn source_backup(&mut self, claim: &PersistentVolumeClaim, name: &str) -> Step {
        let cluster = self.cluster;
        let is_hidden =
            cluster.hides::<VolumeBackup>() || cluster.hides::<StoredBackup>() || cluster.hides::<BackupRepository>();
        if is_hidden || cluster.namespaces.is_none() {
            return Ok(());
        }
        let source = Source::Backup(name);
        match cluster.backup(&claim.namespace().unwrap_or_default(), name) {
            Ok(_) => self.holds(Link::Claim, &name_of_claim(claim), format!("its source, {source}, is ready")),
            Err(Unusable::NotReady) => {
                return self.on_its_way(claim, format!("its source, {source}, is not ready yet"));
            }
            Err(why) => return unusable(claim, source, &why.to_string(), &why.cure().unwrap_or(ANOTHER_SOURCE.into())),
        }
        Ok(())
    }

    fn source_snapshot(&mut self, claim: &PersistentVolumeClaim, name: &str) -> Step {
        if self.cluster.hides::<VolumeSnapshot>() {
            return Ok(());
        }
        let source = Source::Snapshot(name);
        let key = format!("{}/{name}", claim.namespace().unwrap_or_default());
        let Some(snapshot) = self.cluster.snapshots.iter().find(|snapshot| snapshot.key() == key) else {
            let retained = self.cluster.contents.iter().find(|content| {
                content.is_ours()
                    && content.spec.deletion_policy == DeletionPolicy::Retain
                    && content.snapshot_key() == key
            });
            let Some(content) = retained else { return missing(claim, source, "volumesnapshot") };
            let cure = format!(
                "its data is retained: `kubectl delete volumesnapshotcontent {}`, and once `kubectl mountwright orphans` \
                 lists it, `kubectl mountwright recover {}`",
                content.name_any(),
                content.snapshot_id()
            );
            return unusable(claim, source, "does not exist", &cure);
        };
        let linked = snapshots::link(self.cluster, snapshot);
        if let Some(content) = linked.content.filter(|content| !content.is_ours() && !self.cluster.is_partial) {
            let what = format!("belongs to the driver {}", content.spec.driver);
            return unusable(claim, source, &what, "create the claim again with a class of that driver");
        }
        if let Some(node) = linked.node().filter(|node| self.cluster.is_up(node).is_none() && !self.cluster.is_partial)
        {
            return broken(Link::Node, checks::not_in_cluster(&node, &format!("the snapshot {key}")));
        }
        match linked.state() {
            State::Faulty(fault) => {
                let is_final = linked.has_failed_for_good();
                let otherwise =
                    if is_final { ANOTHER_SOURCE.into() } else { format!("correct that, or {ANOTHER_SOURCE}") };
                unusable(claim, source, &format!("is not ready: {}", fault.cause), &fault.cure.unwrap_or(otherwise))
            }
            State::Deleting => unusable(claim, source, "is being deleted", ANOTHER_SOURCE),
            State::Ready => self.fits(claim, source, linked.summary().size_bytes.map(Bytes)),
            _ => self.on_its_way(claim, format!("its source, {source}, is not ready yet")),
        }
    }

    fn source_claim(&mut self, claim: &PersistentVolumeClaim, name: &str) -> Step {
        let source = Source::Claim(name);
        let Some(original) = self.cluster.claim(&format!("{}/{name}", claim.namespace().unwrap_or_default())) else {
            return missing(claim, source, "pvc");
        };
        if !is_bound(original) {
            let cure = format!(
                "start a pod that uses that claim; `{} describe pvc {name}` shows what it waits for",
                kubectl(claim)
            );
            let message = format!("it is not bound: its source, {source}, has no volume to copy");
            return broken(Link::Claim, Finding::warning(&name_of_claim(claim), message, cure));
        }
        self.fits(claim, source, capacity(original))
    }

    fn fits(&mut self, claim: &PersistentVolumeClaim, source: Source, least: Option<Bytes>) -> Step {
        let name = name_of_claim(claim);
        if let Some((wanted, least)) = requested(claim).zip(least).filter(|(wanted, least)| wanted < least) {
            let message =
                format!("it is not bound: it asks for {}, but its source, {source}, has {}", size(wanted), size(least));
            return broken(
                Link::Claim,
                Finding::error(&name, message, format!("create the claim again with at least {least}")),
            );
        }
        self.holds(Link::Claim, &name, format!("its source, {source}, is ready"));
        Ok(())
    }

    /// Ends the walk. A copy can take hours, so this is the answer about one claim, but no problem of the cluster.
    fn on_its_way(&self, claim: &PersistentVolumeClaim, why: String) -> Step {
        let name = name_of_claim(claim);
        let message = format!("it is not bound yet: {why}");
        let cure = "wait; it is bound when its copy is whole";
        let finding = if self.is_survey { Finding::ok(&name, message) } else { Finding::warning(&name, message, cure) };
        broken(Link::Claim, finding)
    }
}

fn unusable(claim: &PersistentVolumeClaim, source: Source, what: &str, cure: &str) -> Step {
    let message = format!("it is not bound: its source, {source}, {what}");
    broken(Link::Claim, Finding::error(&name_of_claim(claim), message, cure))
}

fn missing(claim: &PersistentVolumeClaim, source: Source, kind: &str) -> Step {
    let cure = format!("create that, or create the claim again with one that `{} get {kind}` lists", kubectl(claim));
    unusable(claim, source, "does not exist", &cure)
}
