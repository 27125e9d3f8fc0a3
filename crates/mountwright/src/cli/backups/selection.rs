//! Which backups a restore means: one for each claim.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use api::stored_backup::StoredBackupSpec;
use jiff::{Timestamp, civil, tz::TimeZone};

use crate::cli::{cluster::Cluster, output::count};

#[derive(Default)]
pub(super) struct Selection {
    pub(super) repository: String,
    pub(super) namespace: Option<String>,
    /// Empty: all.
    pub(super) claims: Vec<String>,
    pub(super) id: Option<String>,
    pub(super) at: Option<Timestamp>,
    /// The start of a cluster's id.
    pub(super) cluster: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("write it like 2027-01-31T18:00:00Z, with Z or an offset, or as the date 2027-01-31")]
pub(super) struct NotATime;

/// The last instant that the text covers. So a time that `backups` has printed selects that very backup.
pub(super) fn time(text: &str) -> Result<Timestamp, NotATime> {
    let text = text.trim();
    if let Ok(time) = text.parse::<Timestamp>() {
        let rest_of_its_second = if time.subsec_nanosecond() == 0 { 999_999_999 } else { time.subsec_nanosecond() };
        return Timestamp::new(time.as_second(), rest_of_its_second).map_err(|_| NotATime);
    }
    let date = civil::Date::strptime("%Y-%m-%d", text).map_err(|_| NotATime)?;
    TimeZone::UTC.to_timestamp(date.to_datetime(civil::Time::MAX)).map_err(|_| NotATime)
}

/// Enough of a cluster's id to tell it from others.
pub(super) fn short_id(cluster: &str) -> &str {
    &cluster[..cluster.floor_char_boundary(8)]
}

impl Selection {
    fn covers(&self, backup: &StoredBackupSpec) -> bool {
        let subject = &backup.subject;
        let is_of_the_claims = self.namespace.as_ref().is_none_or(|namespace| *namespace == subject.namespace)
            && (self.claims.is_empty() || self.claims.contains(&subject.claim_name));
        let is_the_one = self.id.as_ref().is_none_or(|id| *id == subject.id)
            && self.cluster.as_ref().is_none_or(|cluster| subject.cluster.starts_with(cluster));
        is_of_the_claims && is_the_one && backup.repository == self.repository && !backup.erase
    }

    /// By each claim's key: its backups from each cluster, oldest first, whatever their time.
    pub(super) fn candidates<'a>(&self, cluster: &'a Cluster) -> BTreeMap<String, Vec<&'a StoredBackupSpec>> {
        let mut all = Vec::from_iter(
            cluster.stored_backups.iter().map(|stored| &stored.spec).filter(|backup| self.covers(backup)),
        );
        all.sort_by_key(|backup| backup.contents.time.0);
        let mut by_claim: BTreeMap<_, Vec<_>> = BTreeMap::new();
        all.into_iter().for_each(|backup| by_claim.entry(backup.subject.claim_key()).or_default().push(backup));
        by_claim
    }

    pub(super) fn is_in_time(&self, backup: &StoredBackupSpec) -> bool {
        self.at.is_none_or(|at| backup.contents.time.0 <= at)
    }
}

/// Two clusters that share a repository may each have a claim of one name, with other data.
pub(super) fn ensure_one_cluster<'a>(backups: impl Iterator<Item = &'a StoredBackupSpec>) -> Result<()> {
    let mut clusters: BTreeMap<&String, (usize, Timestamp)> = BTreeMap::new();
    for backup in backups {
        let (number, newest) = clusters.entry(&backup.subject.cluster).or_default();
        (*number, *newest) = (*number + 1, backup.contents.time.0.max(*newest));
    }
    if clusters.len() <= 1 {
        return Ok(());
    }
    let describe = |(id, (number, newest)): (&&String, &(usize, Timestamp))| {
        format!("{} ({}, the last of {newest:.0})", short_id(id), count(*number, "backup"))
    };
    bail!(
        "these backups are of several clusters; choose one with --from-cluster: {}",
        Vec::from_iter(clusters.iter().map(describe)).join(", ")
    )
}
