//! A schedule's backups. Retention goes by what the repository holds, not by VolumeBackups, so it never counts a backup
//! that has failed or is gone, and never touches one that another cluster has made.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use api::{
    Problem, ProtectionSchedule, VolumeBackup,
    backup_job::Phase,
    protection_schedule::{BACKUP_LATE, Backups, RUN, SCHEDULE_LABEL},
    volume_backup::VolumeBackupSpec,
};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    plan::{CLAIM_UID, View, name_of},
    retention,
};
use crate::{
    cluster::{AnyClaim, BackupRequest, StoredBackup},
    cron,
};

/// The key of the schedule that the VolumeBackup's label names.
pub(super) fn schedule_of_request(request: &BackupRequest) -> Option<String> {
    Some(format!("{}/{}", request.namespace()?, request.run()?.0))
}

pub(super) fn schedule_of_stored(stored: &StoredBackup) -> Option<String> {
    Some(format!("{}/{}", stored.spec.subject.namespace, stored.spec.subject.schedule.as_ref()?))
}

/// A claim's last backup has not ended.
pub(super) struct StillUnderWay;

/// One claim's backups, by their runs.
#[derive(Default)]
struct Series {
    good: BTreeMap<Timestamp, Arc<StoredBackup>>,
    requests: BTreeMap<Timestamp, Arc<BackupRequest>>,
}

/// A schedule's backups in its present repository.
pub(super) struct Own<'a> {
    view: &'a View,
    schedule: &'a ProtectionSchedule,
    settings: &'a Backups,
    /// By their claims' UIDs.
    series: BTreeMap<String, Series>,
}

impl<'a> Own<'a> {
    pub(super) fn of(view: &'a View, schedule: &'a ProtectionSchedule) -> Option<Self> {
        let settings = schedule.spec.backups.as_ref()?;
        let key = format!("{}/{}", schedule.namespace()?, schedule.name_any());
        let cluster = view.cluster.id();
        let mut series: BTreeMap<String, Series> = BTreeMap::new();
        for stored in view.stored_by_schedule.get(&key) {
            let subject = &stored.spec.subject;
            let Some(run) = subject.run.as_ref().map(|run| run.0) else { continue };
            let is_own = Some(&subject.cluster) == cluster.as_ref()
                && subject.backup_name == name_of(schedule, &subject.claim_name, &subject.claim_uid, run);
            if is_own && stored.spec.repository == settings.repository && !stored.spec.erase {
                series.entry(subject.claim_uid.clone()).or_default().good.insert(run, stored);
            }
        }
        for request in view.requests_by_schedule.get(&key) {
            let place = || {
                let (claim_uid, run) = (request.annotations().get(CLAIM_UID)?, request.run()?.1);
                let is_own = request.name_any() == name_of(schedule, request.spec.claim_name.as_ref()?, claim_uid, run);
                (is_own && request.spec.repository == settings.repository).then(|| (claim_uid.clone(), run))
            };
            if let Some((claim_uid, run)) = place() {
                series.entry(claim_uid).or_default().requests.insert(run, request);
            }
        }
        Some(Self { view, schedule, settings, series })
    }

    pub(super) fn count(&self) -> usize {
        self.series.values().map(|series| series.good.len()).sum()
    }

    /// The run of the claim's newest good backup.
    pub(super) fn newest(&self, claim: &AnyClaim) -> Option<Timestamp> {
        self.series.get(&claim.revision.uid)?.good.keys().next_back().copied()
    }

    /// The VolumeBackup that this run lacks for the claim.
    pub(super) fn take(&self, claim: &AnyClaim, due: Timestamp) -> Result<Option<VolumeBackup>, StillUnderWay> {
        let last = self.series.get(&claim.revision.uid).and_then(|series| series.requests.last_key_value());
        if self.newest(claim).max(last.map(|(run, _)| *run)) >= Some(due) {
            return Ok(None);
        }
        if last.is_some_and(|(_, last)| last.is_under_way()) {
            return Err(StillUnderWay);
        }
        let claim_name = Some(claim.revision.name.clone());
        let spec = VolumeBackupSpec {
            claim_name,
            backup_id: None,
            repository: self.settings.repository.clone(),
            erase: false,
        };
        let mut backup =
            VolumeBackup::new(&name_of(self.schedule, &claim.revision.name, &claim.revision.uid, due), spec);
        backup.metadata.namespace = Some(claim.namespace.clone());
        backup.labels_mut().insert(SCHEDULE_LABEL.into(), self.schedule.name_any());
        backup
            .annotations_mut()
            .extend([(RUN.into(), due.to_string()), (CLAIM_UID.into(), claim.revision.uid.clone())]);
        Ok(Some(backup))
    }

    /// The good backups that no rule keeps. In a damaged repository, the older ones may be the only sound ones.
    pub(super) fn expired(&self) -> Vec<Arc<StoredBackup>> {
        let cluster = &self.view.cluster;
        let repository = cluster.backups.repositories.get(&self.settings.repository);
        let may_remove = repository.is_some_and(|repository| {
            let is_allowed = cluster
                .namespace_matches(&self.schedule.namespace().unwrap_or_default(), &repository.spec.allowed_namespaces);
            is_allowed
                && !repository.spec.read_only
                && repository.status.as_ref().is_some_and(|status| status.damage.is_none())
        });
        let of_series = |series: &Series| {
            let kept = retention::kept(&BTreeSet::from_iter(series.good.keys().copied()), self.settings.keep);
            let unkept = series.good.iter().filter(|(run, _)| !kept.contains(run)).map(|(_, stored)| stored.clone());
            Vec::from_iter(unkept.filter(|stored| may_remove && !self.is_needed(stored)))
        };
        self.series.values().flat_map(of_series).collect()
    }

    /// A restore in place needs its backup from its admission on, which can be long before it has a job.
    fn is_needed(&self, stored: &StoredBackup) -> bool {
        let cluster = &self.view.cluster;
        let replacements = cluster.replacements.all.all();
        let members = replacements.iter().filter(|one| one.spec.stage.is_under_way()).flat_map(|one| &one.spec.volumes);
        let mut sources = members.filter_map(|member| member.target.backup.as_ref());
        sources.any(|source| source.id == stored.spec.subject.id) || cluster.is_backup_needed(stored)
    }

    /// The VolumeBackups that stand for nothing, and have been followed by another.
    pub(super) fn outdated(&self) -> Vec<Arc<BackupRequest>> {
        let of_series = |(claim_uid, series): (&String, &Series)| {
            let is_outdated = |(run, request): &(&Timestamp, &Arc<BackupRequest>)| match request.phase() {
                _ if series.good.contains_key(run) => false,
                Phase::Succeeded => series.good.keys().next_back() > Some(run),
                Phase::Failed => {
                    let claim = request.claim_key().and_then(|key| self.view.cluster.claims.get(&key));
                    let has_its_claim = claim.is_some_and(|claim| claim.revision.uid == *claim_uid);
                    // It is the schedule's verdict until a later one has an outcome.
                    !has_its_claim || series.requests.range(**run..).skip(1).any(|(_, later)| !later.is_under_way())
                }
                Phase::Pending | Phase::Running => false,
            };
            Vec::from_iter(series.requests.iter().filter(is_outdated).map(|(_, request)| request.clone()))
        };
        self.series.iter().flat_map(of_series).collect()
    }

    /// What keeps the backups from being taken, or why a claim's last one has failed.
    pub(super) fn failure(&self, claims: &[Arc<AnyClaim>]) -> Option<Problem> {
        let cluster = &self.view.cluster;
        let name = &self.settings.repository;
        let refusal =
            |what, cure| Some(Problem::new("BackupRefused", format!("BackupRepository {name} {what}")).with_cure(cure));
        match cluster.backups.repositories.get(name) {
            None => return refusal("does not exist", "create it, or correct spec.backups.repository"),
            Some(found) if !cluster.namespace_matches(&self.schedule.namespace()?, &found.spec.allowed_namespaces) => {
                return refusal("does not allow this namespace", "label the namespace to match its allowedNamespaces");
            }
            Some(found) if found.spec.read_only => return refusal("is readOnly", "use another"),
            Some(_) => {}
        }
        claims.iter().find_map(|claim| {
            let (run, last) = self
                .series
                .get(&claim.revision.uid)?
                .requests
                .iter()
                .rev()
                .find(|(_, request)| !request.is_under_way())?;
            let failure = last.failure().filter(|_| self.newest(claim) < Some(*run))?;
            let context = format!("backup {} of claim {} has failed", last.name_any(), claim.revision.name);
            Some(failure.with_reason("BackupFailed").context(context))
        })
    }

    /// A claim for which two runs have come due since its last good backup, or since it could first have had one.
    pub(super) fn late(&self, claims: &[Arc<AnyClaim>], cron: &croner::Cron, now: Timestamp) -> Option<Problem> {
        let last = cron::latest(cron, now)?;
        let one_before = cron::latest(cron, last - jiff::SignedDuration::from_secs(1))?;
        let begun = self.schedule.creation_timestamp().map(|time| time.0);
        let is_late = |claim: &&Arc<AnyClaim>| self.newest(claim).or(begun.max(claim.created)) < Some(one_before);
        let claim = claims.iter().find(is_late)?;
        let since =
            self.newest(claim).map_or("no good backup".into(), |run| format!("no good backup since that of {run}"));
        let cure = "see its last VolumeBackup, or run the schedule less often";
        Some(Problem::new(BACKUP_LATE, format!("claim {} has {since}", claim.revision.name)).with_cure(cure))
    }
}
