//! The StoredBackups of a repository, which only repeat what it holds.

use std::collections::BTreeSet;

use api::{
    BackupRepository, Problem, StoredBackup,
    backup_job::reason,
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
fn plan(known: Vec<StoredBackup>, listing: &Listing, repository: &BackupRepository) -> Vec<Change> {
    let mut backups = listing.backups(&repository.name_any());
    let with_remains = BTreeSet::from_iter(listing.snapshots.iter().filter_map(|snapshot| snapshot.backup_id()));
    let mut changes = Vec::new();
    for entry in known {
        let id = entry.spec.subject.id.as_str();
        // Kubernetes is about to delete those of an earlier object of this name.
        if entry.owner_references().iter().any(|owner| Some(&owner.uid) != repository.metadata.uid.as_ref()) {
            changes.push(Change::Delete(entry.into()));
            continue;
        }
        match backups.remove(id) {
            Some(held) if held.snapshot == entry.spec.snapshot => {}
            Some(held) => changes.push(Change::SetSnapshot(entry.name_any(), held.snapshot)),
            // Its removal was cut short, and only the entry says that the rest is to go.
            None if entry.spec.erase && with_remains.contains(id) => {}
            None if listing.gap.is_some() => {}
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
        self.restic.snapshots("listing the backups", &[record::OURS.into()])
    }

    pub(crate) fn update_catalog(&self, known: Vec<StoredBackup>, listing: &Listing) -> Result<(), Stop> {
        self.ensure_same_location()?;
        let unreadable = listing.count_unreadable();
        if unreadable > 0 {
            tracing::warn!(unreadable, "some records are of a later release, or their tags were changed");
        }
        let entries = self.client.all::<StoredBackup>();
        for change in plan(known, listing, &self.repository) {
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

    /// For a backup that has just become whole.
    pub(crate) fn announce(&self, spec: StoredBackupSpec) -> Result<(), Stop> {
        self.ensure_same_location()?;
        Ok(self.add_to_catalog(spec)?)
    }

    /// The catalog is of the present location. Retention would count a backup that is somewhere else.
    fn ensure_same_location(&self) -> Result<(), Stop> {
        let present = self.call(self.client.all::<BackupRepository>().get(&self.job.spec.repository))?;
        let is_the_same = |present: BackupRepository| {
            present.uid() == self.repository.uid() && present.place_digest() == self.repository.place_digest()
        };
        let changed =
            || Stop::Setback(Problem::new(reason::NO_REPOSITORY, "the repository was moved or replaced meanwhile"));
        present.is_some_and(is_the_same).then_some(()).ok_or_else(changed)
    }

    fn add_to_catalog(&self, spec: StoredBackupSpec) -> Result<(), ApiError> {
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

    fn repository(uid: &str) -> BackupRepository {
        let spec = json!({"secretName": "s", "allowedNamespaces": {}});
        serde_json::from_value(json!({"metadata": {"name": "r", "uid": uid}, "spec": spec})).unwrap()
    }

    #[test]
    fn an_entry_outlasts_an_incomplete_list_and_is_made_anew_for_a_new_owner() {
        let whole = listing(&[DATA_4, RECORD_4]);
        let mut entry = StoredBackup::new("e", whole.backups("r").remove(ID).unwrap());
        entry.owner_references_mut().extend(repository("old").owner_ref(&()));
        let incomplete = Listing { gap: Some(Problem::new(reason::DAMAGED, "")), ..listing(&[DATA_4]) };
        assert_eq!(plan(vec![entry.clone()], &incomplete, &repository("old")), []);
        let anew = [Change::Delete(entry.clone().into()), Change::Create(entry.spec.clone().into())];
        assert_eq!(plan(vec![entry], &whole, &repository("new")), anew);
    }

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
            let changes = plan(Vec::from_iter(known.map(entry)), &listing(snapshots), &repository("new"));
            assert_eq!(changes, Vec::from_iter(expected), "{known:?} {snapshots:?}");
        }
    }
}
