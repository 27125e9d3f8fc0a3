//! `status`: everything on one screen, with problems first.

mod backups;
mod moves;
mod originals;
mod schedules;

use api::{
    Bytes, Condition, condition, local_volume::State, node_remotes::reason, node_repairs::PastRepair,
    storage_node::ThinUse,
};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use self::{
    backups::{LastBackup, Repository},
    moves::Move,
    originals::Original,
    schedules::Schedule,
};
use super::{
    checks::NEARLY_FULL_PERCENT,
    cluster::{Cluster, is_within, key},
    doctor,
    findings::Finding,
    output::{GREEN, RED, YELLOW, count, paint, sections, size, span, table},
    snapshots::{self, Summary},
};

/// Without `--all`, longer lists are cut, so that the whole fits a screen.
const LISTED: usize = 10;
const BAR_WIDTH: u64 = 20;

#[derive(Serialize)]
pub struct Status {
    #[serde(skip)]
    now: Timestamp,
    problems: Vec<Finding>,
    pools: Vec<Pool>,
    volumes: Vec<Volume>,
    snapshots: Vec<Summary>,
    schedules: Vec<Schedule>,
    repositories: Vec<Repository>,
    moves: Vec<Move>,
    originals: Vec<Original>,
    shares: Vec<Share>,
    remotes: Vec<Remote>,
    credentials: Vec<Credential>,
    /// What is left out, and why.
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Pool {
    node: String,
    pool: String,
    location: String,
    /// Its node serves, and it was measured.
    measured: bool,
    capacity_bytes: u64,
    /// By its volumes, its snapshots and its orphans.
    used_bytes: u64,
    free_bytes: u64,
    snapshot_bytes: u64,
    thin: Option<ThinUse>,
    volumes: usize,
    orphans: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    id: String,
    claim: Option<String>,
    node: String,
    pool: String,
    size_bytes: u64,
    /// The size that it is to grow to.
    #[serde(skip_serializing_if = "Option::is_none")]
    growing_to_bytes: Option<u64>,
    /// As last measured. A raw volume has none, and neither has one that was never mounted.
    usage: Option<Usage>,
    /// Its claim's last good backup, in any repository.
    last_backup: Option<LastBackup>,
    state: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    used_bytes: u64,
    free_bytes: u64,
    used_inodes: u64,
    free_inodes: u64,
    used_percent: u64,
    inodes_percent: u64,
    nearly_full: bool,
}

#[derive(Serialize)]
struct Share {
    name: String,
    claim: String,
    endpoints: Vec<String>,
    state: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Remote {
    /// What the table calls it.
    #[serde(skip)]
    name: String,
    of: String,
    node: String,
    pods: usize,
    state: String,
    recent_repairs: Vec<PastRepair>,
    /// With `openFiles: Keep`.
    #[serde(skip_serializing_if = "Option::is_none")]
    front: Option<api::node_remotes::FrontReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Credential {
    name: String,
    state: String,
    expires_at: Option<Timestamp>,
    next_attempt: Option<Timestamp>,
}

const READY: &str = "Ready";
const ORIGINAL: &str = "Original";

fn state_of(conditions: &[Condition]) -> String {
    condition::ready(conditions).map_or("Unknown", |ready| if ready.is_true() { READY } else { &ready.reason }).into()
}

pub fn gather(cluster: &Cluster, namespace: Option<&str>) -> Status {
    let pools = cluster.pool_uses().map(|pool| Pool {
        node: pool.node.name_any(),
        pool: pool.report.name.clone(),
        location: pool.report.location.to_string(),
        measured: pool.report.was_measured() && cluster.is_served(pool.node),
        capacity_bytes: pool.report.capacity.0,
        used_bytes: pool.used.0,
        free_bytes: (pool.report.capacity - pool.used).0,
        snapshot_bytes: pool.report.snapshot_size.0,
        thin: pool.report.thin,
        volumes: pool.volumes,
        orphans: pool.report.orphan_count,
    });
    let shares = cluster.shares.iter().filter(|share| is_within(namespace, Some(&key(*share)))).map(|share| {
        let status = share.status.clone().unwrap_or_default();
        let endpoints = status.endpoints.iter().map(|at| format!("{}:{} {}", at.host, at.port, at.path)).collect();
        Share { name: key(share), claim: share.spec.claim_name.clone(), endpoints, state: state_of(&status.conditions) }
    });
    let credentials = cluster.rotations.iter().map(|rotation| {
        let status = rotation.status.clone().unwrap_or_default();
        let [expires_at, next_attempt] = [status.expires_at, status.next_attempt].map(|time| time.map(|time| time.0));
        Credential { name: rotation.name_any(), state: state_of(&status.conditions), expires_at, next_attempt }
    });
    Status {
        now: cluster.now,
        problems: doctor::survey(cluster, namespace).findings.into_iter().filter(Finding::is_problem).collect(),
        pools: pools.collect(),
        volumes: volumes(cluster, namespace),
        snapshots: snapshots(cluster, namespace),
        schedules: schedules::gather(cluster, namespace),
        repositories: backups::repositories(cluster),
        moves: moves::gather(cluster, namespace),
        originals: originals::gather(cluster, namespace),
        shares: shares.collect(),
        remotes: remotes(cluster),
        credentials: credentials.collect(),
        notes: cluster.hidden_kinds.iter().map(|kind| format!("you may not list the kind {kind}")).collect(),
    }
}

fn volumes(cluster: &Cluster, namespace: Option<&str>) -> Vec<Volume> {
    let last_backups = backups::last_by_claim(cluster);
    let all = cluster.locals.iter().map(|local| Volume {
        id: local.name_any(),
        claim: local.spec.claim.as_ref().map(api::local_volume::ClaimRef::key),
        node: local.spec.node.to_string(),
        pool: local.spec.pool.clone(),
        size_bytes: local.size().0,
        growing_to_bytes: (local.spec.size > local.size()).then_some(local.spec.size.0),
        usage: local.usage().map(|usage| Usage {
            used_bytes: usage.used.0,
            free_bytes: usage.free.0,
            used_inodes: usage.used_inodes,
            free_inodes: usage.free_inodes,
            used_percent: usage.percent_of_bytes(),
            inodes_percent: usage.percent_of_inodes(),
            nearly_full: local.nearly_full().is_some(),
        }),
        last_backup: local.spec.claim.as_ref().and_then(|claim| last_backups.get(&claim.uid).cloned()),
        state: match local.spec.state {
            _ if cluster.is_up(local.spec.node.as_str()) != Some(true) => "NodeDown",
            State::Provisioning => "Provisioning",
            State::Erase => "Erasing",
            State::Committed if local.fault().is_some() => "Unhealthy",
            State::Committed if local.is_replaced() => ORIGINAL,
            State::Committed if condition::ready(local.conditions()).is_none() => "Unchecked",
            State::Committed => READY,
        },
    });
    let mut volumes: Vec<Volume> = all.filter(|volume| is_within(namespace, volume.claim.as_deref())).collect();
    let has_room = |volume: &Volume| volume.usage.as_ref().is_none_or(|usage| !usage.nearly_full);
    volumes.sort_by_key(|volume| (volume.state == READY, has_room(volume), volume.claim.clone()));
    volumes
}

/// Those that are not ready come first, and then the newest.
fn snapshots(cluster: &Cluster, namespace: Option<&str>) -> Vec<Summary> {
    let all = snapshots::all(cluster);
    let wanted = all.iter().filter(|linked| is_within(namespace, linked.key().as_deref()));
    let mut summaries = Vec::from_iter(wanted.map(|linked| {
        let is_down = linked.node().is_some_and(|node| cluster.is_up(&node) != Some(true));
        let summary = linked.summary();
        if is_down { Summary { state: "NodeDown".into(), progress: None, ..summary } } else { summary }
    }));
    summaries.sort_by_key(|summary| (summary.state == READY, std::cmp::Reverse(summary.taken_at)));
    summaries
}

fn remotes(cluster: &Cluster) -> Vec<Remote> {
    let mut remotes = Vec::new();
    for node in &cluster.storage_nodes {
        let repairs = || node.status.iter().flat_map(|status| &status.repairs.recent);
        let repairs_of = |of: &str| repairs().filter(|repair| repair.of == of).cloned().collect();
        let failing = node.failing_repairs();
        for grant in &node.spec.remotes {
            let front = node.report_on_client(&grant.name).and_then(|report| report.front.clone());
            let state = match node.report_on_client(&grant.name) {
                Some(report) if report.reason.as_deref() == Some(reason::PAUSE_TIMED_OUT) => reason::PAUSE_TIMED_OUT,
                Some(report) if front.is_some() && report.in_use && !report.serving => "Paused",
                _ if failing.iter().any(|failing| failing.of == grant.title()) => "Dead",
                Some(report) if report.serving => match report.reason.as_deref() {
                    _ if report.problem.is_none() && !node.lost_files(grant).is_empty() => "FilesLost",
                    _ if report.problem.is_none() && (report.unchecked || !cluster.is_served(node)) => "Unchecked",
                    _ if report.problem.is_none() => READY,
                    Some(
                        why @ (reason::KEY_REFUSED
                        | reason::NO_ALLOW_OTHER
                        | reason::BACKEND_FAILING
                        | reason::CRASH_LOOP),
                    ) => why,
                    _ => "Slow",
                },
                _ => "NotMounted",
            };
            let of = grant.title();
            remotes.push(Remote {
                name: if grant.is_shared_volume() { of.clone() } else { grant.filesystem.clone() },
                node: node.name_any(),
                pods: grant.users.len(),
                state: state.into(),
                recent_repairs: repairs_of(&of),
                front,
                of,
            });
        }
    }
    remotes.sort_by_key(|remote| remote.state == READY);
    remotes
}

fn bar(pool: &Pool) -> String {
    if !pool.measured {
        return paint(RED, "unavailable");
    }
    let percent = (u128::from(pool.used_bytes) * 100)
        .checked_div(pool.capacity_bytes.into())
        .map_or(100, |part| part.min(100) as u64);
    let filled = (percent * BAR_WIDTH).div_ceil(100) as usize;
    let style = if percent >= NEARLY_FULL_PERCENT { YELLOW } else { GREEN };
    let thin = pool.thin.map(|thin| format!(", written {}%, metadata {}%", thin.data_percent, thin.metadata_percent));
    format!(
        "[{}{}] {percent:>3}%{}",
        paint(style, "#".repeat(filled)),
        ".".repeat(BAR_WIDTH as usize - filled),
        thin.unwrap_or_default()
    )
}

fn fill(usage: Option<&Usage>) -> [String; 2] {
    let Some(usage) = usage else { return ["-", "-"].map(String::from) };
    let cells =
        [format!("{} ({}%)", size(Bytes(usage.used_bytes)), usage.used_percent), format!("{}%", usage.inodes_percent)];
    if usage.nearly_full { cells.map(|cell| paint(YELLOW, cell)) } else { cells }
}

fn state(text: &str) -> String {
    paint(if text == READY { GREEN } else { YELLOW }, text)
}

fn ago(time: Timestamp, now: Timestamp) -> String {
    format!("{} ago", span(now.duration_since(time)))
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

fn snapshot_row(snapshot: &Summary, now: Timestamp) -> [String; 7] {
    let percent = snapshot.progress.as_ref().map(|progress| format!(" {}%", progress.percent));
    [
        or_dash(snapshot.name.clone().or_else(|| snapshot.id.clone())),
        or_dash(snapshot.claim.clone()),
        or_dash(snapshot.node.clone()),
        or_dash(snapshot.taken_at.map(|at| span(now.duration_since(at)))),
        or_dash(snapshot.size_bytes.map(|bytes| size(Bytes(bytes)))),
        or_dash(snapshot.room_bytes.map(|bytes| size(Bytes(bytes)))),
        state(&format!("{}{}", snapshot.state, percent.unwrap_or_default())),
    ]
}

impl Status {
    pub fn render(&self, all: bool) -> String {
        let limit = if all { usize::MAX } else { LISTED };
        let rest = |total: usize| {
            if total > limit { format!("and {} more; --all lists them\n", total - limit) } else { String::new() }
        };
        let problems = match self.problems.len() {
            0 => paint(GREEN, "No problems.") + "\n",
            total => self.problems.iter().take(limit).map(Finding::render).collect::<String>() + &rest(total),
        };
        let pools = self.pools.iter().map(|pool| {
            let orphans =
                if pool.orphans > 0 { format!(" + {}", count(pool.orphans as usize, "orphan")) } else { String::new() };
            let snapshots = match pool.snapshot_bytes {
                0 => String::new(),
                bytes => format!(" + {} of snapshots", size(Bytes(bytes))),
            };
            let [used, capacity] = [pool.used_bytes, pool.capacity_bytes].map(|bytes| size(Bytes(bytes)));
            [
                pool.node.clone(),
                pool.pool.clone(),
                bar(pool),
                used,
                capacity,
                format!("{}{snapshots}{orphans}", pool.volumes),
            ]
        });
        // Originals have a table of their own.
        let current = Vec::from_iter(self.volumes.iter().filter(|volume| volume.state != ORIGINAL));
        let volumes = current.iter().take(limit).map(|volume| {
            let name = volume.claim.clone().unwrap_or_else(|| volume.id.clone());
            let growth = volume.growing_to_bytes.map(|bytes| format!(", growing to {}", size(Bytes(bytes))));
            let sizes = size(Bytes(volume.size_bytes)) + &growth.unwrap_or_default();
            let [used, inodes] = fill(volume.usage.as_ref());
            let backup = or_dash(volume.last_backup.as_ref().map(|last| ago(last.taken_at, self.now)));
            [name, volume.node.clone(), volume.pool.clone(), sizes, used, inodes, state(volume.state), backup]
        });
        let snapshots = self.snapshots.iter().take(limit).map(|snapshot| snapshot_row(snapshot, self.now));
        let schedules = self.schedules.iter().take(limit).map(|schedule| schedule.row(self.now));
        let shares = self.shares.iter().take(limit).map(|share| {
            [share.name.clone(), share.claim.clone(), or_dash(share.endpoints.first().cloned()), state(&share.state)]
        });
        let remotes = self.remotes.iter().take(limit).map(|remote| {
            let repairs = remote.recent_repairs.last().map(|last| {
                let ago = span(self.now.duration_since(last.at.0));
                format!("{}, the last {ago} ago in {} ms", remote.recent_repairs.len(), last.milliseconds)
            });
            let pauses = remote.front.as_ref().filter(|front| front.pauses > 0);
            let pauses =
                pauses.map(|front| format!("{} pauses, the last of {} ms", front.pauses, front.pause_milliseconds));
            let repairs = repairs.into_iter().chain(pauses).reduce(|repairs, pauses| format!("{repairs}; {pauses}"));
            [remote.name.clone(), remote.node.clone(), remote.pods.to_string(), state(&remote.state), or_dash(repairs)]
        });
        let credentials = self.credentials.iter().map(|credential| {
            let left =
                |at: Timestamp, past: &str| if at > self.now { span(self.now.duration_until(at)) } else { past.into() };
            let expiry = credential.expires_at.map(|at| left(at, &paint(RED, "expired")));
            [
                credential.name.clone(),
                state(&credential.state),
                or_dash(expiry),
                or_dash(credential.next_attempt.map(|at| left(at, "now"))),
            ]
        });
        sections([
            problems,
            table(["NODE", "POOL", "FILL", "USED", "CAPACITY", "VOLUMES"], pools),
            table(["VOLUME", "NODE", "POOL", "SIZE", "USED", "INODES", "STATE", "LAST BACKUP"], volumes)
                + &rest(current.len()),
            table(["SNAPSHOT", "CLAIM", "NODE", "AGE", "SIZE", "ROOM", "STATE"], snapshots)
                + &rest(self.snapshots.len()),
            table(schedules::HEADER, schedules) + &rest(self.schedules.len()),
            table(backups::HEADER, self.repositories.iter().map(|repository| repository.row(self.now))),
            table(moves::HEADER, self.moves.iter().take(limit).map(Move::row)) + &rest(self.moves.len()),
            table(originals::HEADER, self.originals.iter().take(limit).map(|original| original.row(self.now)))
                + &rest(self.originals.len()),
            table(["SHARE", "CLAIM", "ENDPOINT", "STATE"], shares) + &rest(self.shares.len()),
            table(["REMOTE MOUNT", "NODE", "PODS", "STATE", "RECENT REPAIRS"], remotes) + &rest(self.remotes.len()),
            table(["CREDENTIAL", "STATE", "TIME LEFT", "RENEWED IN"], credentials),
            self.notes.iter().map(|note| format!("Note: {note}\n")).collect(),
        ])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::cluster::tests::{cluster, ready_condition, report, take_snapshot, unready_snapshot};

    #[test]
    fn snapshots_and_schedules_are_listed_and_their_room_is_not_free() {
        let cluster = cluster(|all| {
            take_snapshot(all, "n");
            unready_snapshot(all, "Working", "");
            report(all)["snapshotSize"] = json!("256Mi");
            all["schedules"] = json!([{"metadata": {"namespace": "team", "name": "hourly"},
                "spec": {"claimSelector": {}, "schedule": "0 * * * *", "snapshots": {"keep": {"last": 1}}},
                "status": {"conditions": ready_condition("True", "Scheduled", ""), "claims": 1, "snapshots": 3,
                    "lastSuccessTime": "2029-12-31T23:30:00Z", "nextScheduleTime": "2030-01-01T00:30:00Z"}}]);
        });
        let status = gather(&cluster, None);
        let expected = "\
No problems.

NODE   POOL   FILL                          USED    CAPACITY   VOLUMES
n      p      [#####...............]  25%   256Mi   1Gi        0 + 256Mi of snapshots

SNAPSHOT      CLAIM   NODE   AGE   SIZE   ROOM   STATE
team/monday   data    n      60m   32Mi   -      Copying 25%

SCHEDULE      WHEN (UTC)   CLAIMS   SNAPSHOTS   BACKUPS   LAST SUCCESS   NEXT IN   STATE
team/hourly   0 * * * *    1        3           0         30m ago        30m       Ready
";
        assert_eq!(anstream::adapter::strip_str(&status.render(false)).to_string(), expected);
        assert_eq!(json!(status)["pools"][0]["freeBytes"], 768 << 20);
        let of_others = gather(&cluster, Some("other"));
        assert!(of_others.snapshots.is_empty() && of_others.schedules.is_empty());
    }

    #[test]
    fn problems_come_first_and_a_credential_shows_its_time_left() {
        let cluster = cluster(|all| {
            report(all)["orphanCount"] = json!(2);
            report(all)["orphanSize"] = json!("256Mi");
            all["rotations"] = json!([{"metadata": {"name": "keys"}, "spec": {"source": {}, "target": {"secretName": "s"}},
                "status": {"expiresAt": "2030-01-01T00:42:00Z", "nextAttempt": "2030-01-01T00:00:30Z"}}]);
        });
        let page = anstream::adapter::strip_str(&gather(&cluster, None).render(false)).to_string();
        let expected = "\
WARNING  node/n: pool p has 2 orphans of 256Mi
         cure: list them with `kubectl mountwright orphans`, then `kubectl mountwright recover` or erase them

NODE   POOL   FILL                          USED    CAPACITY   VOLUMES
n      p      [#####...............]  25%   256Mi   1Gi        0 + 2 orphans

CREDENTIAL   STATE     TIME LEFT   RENEWED IN
keys         Unknown   42m         30s
";
        assert_eq!(page, expected);
    }
}
