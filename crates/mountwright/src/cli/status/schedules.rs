//! The ProtectionSchedules in `status`.

use api::protection_schedule::{BACKUP_LATE, MISSED_RUN};
use jiff::Timestamp;
use serde::Serialize;

use super::{READY, ago, or_dash, state, state_of};
use crate::cli::{
    cluster::{Cluster, is_within, key},
    output::{plain, span},
};

pub const HEADER: [&str; 8] =
    ["SCHEDULE", "WHEN (UTC)", "CLAIMS", "SNAPSHOTS", "BACKUPS", "LAST SUCCESS", "NEXT IN", "STATE"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    name: String,
    schedule: String,
    claims: u32,
    snapshots: u32,
    backups: u32,
    last_success: Option<Timestamp>,
    next_run: Option<Timestamp>,
    state: String,
}

pub fn gather(cluster: &Cluster, namespace: Option<&str>) -> Vec<Schedule> {
    let wanted = cluster.schedules.iter().filter(|schedule| is_within(namespace, Some(&key(*schedule))));
    let mut schedules = Vec::from_iter(wanted.map(|schedule| {
        let status = schedule.status.clone().unwrap_or_default();
        Schedule {
            name: key(schedule),
            schedule: schedule.spec.schedule.clone(),
            claims: status.claims,
            snapshots: status.snapshots,
            backups: status.backups,
            last_success: status.last_success_time.map(|time| time.0),
            next_run: status.next_schedule_time.map(|time| time.0),
            state: match state_of(&status.conditions) {
                _ if schedule.spec.suspend => "Suspended".into(),
                state if state == READY && schedule.late_backup().is_some() => BACKUP_LATE.into(),
                state if state == READY && schedule.missed_run().is_some() => MISSED_RUN.into(),
                state => state,
            },
        }
    }));
    schedules.sort_by_key(|schedule| schedule.state == READY);
    schedules
}

impl Schedule {
    pub fn row(&self, now: Timestamp) -> [String; 8] {
        [
            self.name.clone(),
            plain(&self.schedule),
            self.claims.to_string(),
            self.snapshots.to_string(),
            self.backups.to_string(),
            or_dash(self.last_success.map(|at| ago(at, now))),
            or_dash(self.next_run.map(|at| if at > now { span(now.duration_until(at)) } else { "now".into() })),
            state(&self.state),
        ]
    }
}
