//! The work on a repository as a whole: opening or initialising it, removing backups, pruning and checking.

use std::collections::BTreeSet;

use api::{BackupJob, Problem, backup_job::reason, backup_repository::Part, helper::CLUSTER};
use kube::api::ListParams;

use crate::{
    Stop, Work,
    complaints::about_the_store,
    emptiness,
    record::Listing,
    restic::{Fault, Run},
};

/// Their ids stay far below the kernel's limit on arguments.
const MOST_AT_ONCE: usize = 5000;

impl Work {
    pub(crate) fn list(&self) -> Result<(), Stop> {
        let known = self.known_backups()?;
        let may_be_new = !self.repository.has_been_seen() && !self.repository.spec.read_only;
        let listing = match self.listing() {
            Err(fault) if fault.has_reason(reason::NO_REPOSITORY) && may_be_new => {
                self.board.say("seeing whether the location is empty");
                self.call(emptiness::prove(&self.repository.spec)).map_err(Stop::Failed)?;
                self.restic.run_quietly(Run::new("initialising the repository", &["init"]))?;
                Listing::default()
            }
            listing => listing?,
        };
        self.update_catalog(known, &listing)?;
        listing.whole().map(drop)
    }

    pub(crate) fn forget(&self) -> Result<(), Stop> {
        let doomed = self.doomed_snapshots()?;
        for ids in Vec::from_iter(doomed.iter().map(String::as_str)).chunks(MOST_AT_ONCE) {
            let args = [&["forget"], ids].concat();
            self.restic.once_unlocked(|| self.restic.run_quietly(Run::new("removing backups", &args)))?;
        }
        let known = self.known_backups()?;
        let listing = self.listing()?;
        self.update_catalog(known, &listing)?;
        // restic 0.18 exits with 0 even if the store has refused.
        if listing.snapshots.iter().any(|snapshot| doomed.contains(&snapshot.id)) {
            let problem = Problem::new(reason::STORE_FAILED, "the store has not removed every backup that it was to");
            return Err(Stop::Failed(
                problem.with_cure("let the keys delete there, and see that it is not append-only"),
            ));
        }
        Ok(())
    }

    /// The snapshots of the backups that are to be erased, and the data of this cluster's attempts that have failed.
    fn doomed_snapshots(&self) -> Result<BTreeSet<String>, Stop> {
        let cluster = std::env::var(CLUSTER).unwrap_or_default();
        let mut listing = self.listing()?.whole()?;
        let mut doomed = BTreeSet::new();
        if listing.unrecorded(&cluster).next().is_some() {
            // Data whose job had ended before a listing, and has no record in that, will never get one.
            let jobs = self.call(self.client.all::<BackupJob>().list(ListParams::default()))?;
            let under_way =
                jobs.iter().filter(|job| !job.phase().has_ended()).filter_map(|job| job.spec.backup.as_ref());
            let under_way = BTreeSet::from_iter(under_way.map(|order| Some(order.subject.id.as_str())));
            let abandoned = listing.unrecorded(&cluster).filter(|data| !under_way.contains(&data.backup_id()));
            let abandoned = BTreeSet::from_iter(abandoned.map(|data| data.id.clone()));
            listing = self.listing()?.whole()?;
            doomed.extend(listing.unrecorded(&cluster).map(|data| data.id.clone()).filter(|id| abandoned.contains(id)));
        }
        let known = self.known_backups()?;
        let to_erase = known.iter().filter(|entry| entry.spec.erase);
        let to_erase = BTreeSet::from_iter(to_erase.map(|entry| Some(entry.spec.subject.id.as_str())));
        doomed.extend(
            listing
                .snapshots
                .iter()
                .filter(|found| to_erase.contains(&found.backup_id()))
                .map(|found| found.id.clone()),
        );
        Ok(doomed)
    }

    pub(crate) fn prune(&self) -> Result<(), Stop> {
        self.forget()?;
        Ok(self.restic.once_unlocked(|| self.restic.run_quietly(Run::new("pruning", &["prune"])))?)
    }

    pub(crate) fn check(&self) -> Result<(), Stop> {
        let Part { number, of } = self.job.spec.part.unwrap_or(Part::ALL);
        let doing = format!("reading back part {number} of {of}");
        // Its cache is a new one each time, which must not outlive a pod that is killed.
        let args = ["check", "--cache-dir=/tmp", &format!("--read-data-subset={number}/{of}")];
        let check = || self.restic.once_unlocked(|| self.restic.run_quietly(Run::new(&doing, &args)));
        // restic 0.18.0 also reports a download that was broken once, and whole when it was repeated.
        let outcome = match check() {
            Err(Fault::Item(_)) => check(),
            outcome => outcome,
        };
        let Err(Fault::Item(words)) = outcome else { return Ok(outcome?) };
        let damage = || {
            let problem = Problem::new(reason::DAMAGED, format!("a check has found the repository damaged: {words}"));
            problem.with_cure("repair it as docs/backups.md says, and run `mountwright backups check`")
        };
        Err(Stop::Failed(about_the_store(&words).unwrap_or_else(damage)))
    }
}
