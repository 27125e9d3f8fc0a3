//! Repositories that do not work, and backups that have failed, are held up or are late.

use api::{BackupRepository, VolumeBackup, volume_backup::failed_last};
use kube::ResourceExt;

use crate::cli::{
    cluster::{Cluster, is_within, key, kubectl},
    findings::{Finding, Severity},
};

pub(super) fn all(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(cluster.repositories.iter().filter_map(repository));
    let backups = cluster.backups.iter().filter(|backup| is_within(namespace, Some(&backup.key())));
    let failed = failed_last(backups, &cluster.stored_backups, cluster.id().map(String::as_str));
    findings.extend(failed.into_iter().filter_map(|backup| failure(cluster, backup)));
    for job in cluster.backup_jobs.iter().filter(|job| !job.phase().has_ended()) {
        // A claim's own walk tells of its restore.
        let Some(problem) = job.problem().filter(|_| job.spec.restore.is_none()) else { continue };
        let subject = job.spec.backup.as_ref().map(|order| &order.subject);
        let backup = subject.map(|subject| format!("{}/{}", subject.namespace, subject.backup_name));
        if backup.is_none() || is_within(namespace, backup.as_deref()) {
            let object = backup.map_or(format!("backupjob/{}", job.name_any()), |key| format!("volumebackup/{key}"));
            let finding = Finding::reported(&object, problem.context("it is held up"), "wait; it is tried again");
            findings.push(Finding { severity: Severity::Warning, ..finding });
        }
    }
    for schedule in cluster.schedules.iter().filter(|schedule| is_within(namespace, Some(&key(*schedule)))) {
        let object = format!("protectionschedule/{}", key(schedule));
        findings.extend(schedule.late_backup().map(|late| Finding::reported(&object, late.to_problem(), "")));
    }
    findings
}

fn repository(repository: &BackupRepository) -> Option<Finding> {
    let object = format!("backuprepository/{}", repository.name_any());
    let otherwise = "correct that; it is tried again by itself";
    let fault = repository.fault().map(|problem| Finding::reported(&object, problem, otherwise));
    let maintenance = repository.failed_maintenance().map(|problem| Finding::reported(&object, problem, otherwise));
    fault.or(maintenance.map(|finding| Finding { severity: Severity::Warning, ..finding }))
}

/// A schedule tells of its own.
fn failure(cluster: &Cluster, backup: &VolumeBackup) -> Option<Finding> {
    let problem = backup.failure()?;
    let schedule = backup.labels().get(api::protection_schedule::SCHEDULE_LABEL);
    let is_told = cluster
        .schedules
        .iter()
        .any(|one| one.namespace() == backup.namespace() && one.metadata.name.as_ref() == schedule);
    let again = format!(
        "back the claim up again; `{} delete volumebackup {}` ends this warning",
        kubectl(backup),
        backup.name_any()
    );
    let cure = problem.cure.map_or(again.clone(), |cure| format!("{cure}. Then {again}"));
    let finding =
        Finding::warning(&format!("volumebackup/{}", backup.key()), format!("it has failed: {}", problem.cause), cure);
    (!is_told).then_some(finding)
}
