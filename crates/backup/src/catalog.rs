//! The StoredBackups of a repository, which only repeat what it holds.

use std::collections::BTreeSet;

use api::{
    StoredBackup,
    backup_repository::REPOSITORY_LABEL,
    stored_backup::{self, StoredBackupSpec},
};
use kube::{Resource, ResourceExt, api::ListParams};
use runtime::ApiError;
use serde_json::json;

use crate::{
    Stop, Work,
    record::{self, Listing},
};

#[derive(Debug, PartialEq)]
enum Change {
    Create(Box<StoredBackupSpec>),
    /// `restic copy` and `restic tag` give a snapshot another id.
    SetSnapshot(String, String),
    Delete(Box<StoredBackup>),
}

/// `known` must have been read before the listing was. So an entry that a backup adds meanwhile is not deleted.
fn plan(known: Vec<StoredBackup>, listing: &Listing, repository: &str) -> Vec<Change> {
    let mut backups = listing.backups(repository);
    let with_remains = BTreeSet::from_iter(listing.0.iter().filter_map(|snapshot| snapshot.backup_id()));
    let mut changes = Vec::new();
    for entry in known {
        let id = entry.spec.subject.id.as_str();
        match backups.remove(id) {
            Some(held) if held.snapshot == entry.spec.snapshot => {}
            Some(held) => changes.push(Change::SetSnapshot(entry.name_any(), held.snapshot)),
            // Its removal was cut short, and only the entry says that the rest is to go.
            None if entry.spec.erase && with_remains.contains(id) => {}
            None => changes.push(Change::Delete(entry.into())),
        }
    }
    changes.extend(backups.into_values().map(|spec| Change::Create(spec.into())));
    changes
}

impl Work {
    pub(crate) fn known_backups(&self) -> Result<Vec<StoredBackup>, ApiError> {
        let own = ListParams::default().labels(&format!("{REPOSITORY_LABEL}={}", self.job.spec.repository));
        self.call(self.client.all().list(own))
    }

    pub(crate) fn listing(&self) -> Result<Listing, crate::restic::Fault> {
        self.restic.snapshots(&[record::OURS.into()]).map(Listing)
    }

    pub(crate) fn update_catalog(&self, known: Vec<StoredBackup>, listing: &Listing) -> Result<(), Stop> {
        let unreadable = listing.count_unreadable();
        if unreadable > 0 {
            tracing::warn!(unreadable, "some records are of a later release, or their tags were changed");
        }
        let entries = self.client.all::<StoredBackup>();
        for change in plan(known, listing, &self.job.spec.repository) {
            self.board.go_on()?;
            let changed = match change {
                Change::Create(spec) => self.add_to_catalog(*spec),
                Change::SetSnapshot(name, snapshot) => {
                    self.call(entries.patch_regardless(&name, json!({"spec": {"snapshot": snapshot}}))).map(drop)
                }
                Change::Delete(entry) => self.call(entries.delete_regardless(&(&entry.metadata).into())),
            };
            match changed {
                // One record must not keep all others from being restored.
                Err(error) if error.is_stale() || error.is_invalid() => tracing::warn!(%error, "the listing goes on"),
                changed => changed?,
            }
        }
        Ok(())
    }

    pub(crate) fn add_to_catalog(&self, spec: StoredBackupSpec) -> Result<(), ApiError> {
        let mut entry = StoredBackup::new(&stored_backup::name_of(&spec.repository, &spec.subject.id), spec);
        entry.labels_mut().insert(REPOSITORY_LABEL.into(), self.repository.name_any());
        entry.owner_references_mut().extend(self.repository.owner_ref(&()));
        self.call(self.client.all().ensure_created(&entry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::{DATA_4, ID, RECORD_4, listing};

    #[test]
    fn the_catalog_follows_the_repository_and_remembers_an_erasure_until_nothing_is_left() {
        let held = listing(&[DATA_4, RECORD_4]).backups("r").remove(ID).unwrap();
        let entry = |erase| StoredBackup::new("e", StoredBackupSpec { erase, ..held.clone() });
        for (known, snapshots, expected) in [
            (None, &[DATA_4, RECORD_4][..], Some(Change::Create(held.clone().into()))),
            (None, &[DATA_4], None),
            (Some(true), &[DATA_4, RECORD_4], None),
            (Some(false), &[RECORD_4, DATA_4], Some(Change::SetSnapshot("e".into(), "1".into()))),
            (Some(false), &[RECORD_4], Some(Change::Delete(entry(false).into()))),
            (Some(true), &[RECORD_4], None),
            (Some(true), &[], Some(Change::Delete(entry(true).into()))),
        ] {
            let changes = plan(Vec::from_iter(known.map(entry)), &listing(snapshots), "r");
            assert_eq!(changes, Vec::from_iter(expected), "{known:?} {snapshots:?}");
        }
    }
}
