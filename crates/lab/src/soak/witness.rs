//! Watches every writer and every claim throughout the soak. What a writer feels must show on its claim in time.
//! A writer feels an error at once, and a pause when that has lasted for [`PATIENCE`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::NAMESPACE;
use crate::{
    Cluster,
    ledger::{self, Progress},
};

const PATIENCE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_secs(1);

/// Apps, their ledgers and their claims have the same names.
#[derive(Default)]
struct Look {
    /// By node. One that is off has no entry.
    writers: BTreeMap<String, BTreeMap<String, Progress>>,
    /// `None` while the API server does not answer, and so can show nothing.
    claims: Option<Claims>,
}

#[derive(Default)]
struct Claims {
    /// Those whose pod runs, and is not being deleted.
    in_use: BTreeSet<String>,
    unhealthy: BTreeSet<String>,
    /// The claims on s3fs, which keeps open files on the node's disk. No health check notices when that disk is full.
    of_bucket: BTreeSet<String>,
    /// The claim of each of our Warnings, by its UID.
    warnings: BTreeMap<String, String>,
}

struct Writer {
    node: String,
    progress: Progress,
    last_step: Duration,
    /// Its first error that its claim has not accounted for.
    failed: Option<Duration>,
    is_pause_judged: bool,
}

#[derive(Default)]
pub struct Testimony {
    /// How long each fault that was felt took to show.
    pub delays: Vec<Duration>,
    pub never_shown: Vec<String>,
    writers: BTreeMap<String, Writer>,
    warnings: BTreeSet<String>,
    /// When each claim last had its condition, or a new Warning.
    shown: BTreeMap<String, Duration>,
}

impl Testimony {
    fn take(&mut self, now: Duration, look: Look) {
        let Some(claims) = look.claims else { return self.writers.clear() };
        let warned = claims.warnings.into_iter().filter(|(uid, _)| self.warnings.insert(uid.clone()));
        self.shown.extend(warned.map(|(_, claim)| claim).chain(claims.unhealthy).map(|claim| (claim, now)));

        // A pod that has ended has kubelet to speak for it.
        self.writers.retain(|app, writer| {
            let is_same = |found: &Progress| found.process == writer.progress.process;
            claims.in_use.contains(app)
                && look.writers.get(&writer.node).is_none_or(|all| all.get(app).is_some_and(is_same))
        });
        for (node, writers) in look.writers {
            for (app, progress) in writers {
                let new = Writer { node: node.clone(), progress, last_step: now, failed: None, is_pause_judged: false };
                let has_full_cache = progress.lacked_space && claims.of_bucket.contains(&app);
                let writer = self.writers.entry(app).or_insert(new);
                let has_failed = progress.errors > writer.progress.errors;
                if has_failed && !has_full_cache {
                    writer.failed.get_or_insert(now);
                }
                if progress.steps > writer.progress.steps || progress.rests || (has_failed && has_full_cache) {
                    writer.last_step = now;
                    writer.is_pause_judged = false;
                }
                writer.progress = progress;
            }
        }
        self.judge(now);
    }

    fn judge(&mut self, now: Duration) {
        for (app, writer) in &mut self.writers {
            let shown = self.shown.get(app).copied();
            if let Some(failed) = writer.failed {
                // A Warning is not repeated for a second death that comes soon after the first.
                if shown.is_some_and(|shown| shown + PATIENCE >= failed) {
                    self.delays
                        .extend(shown.and_then(|shown| shown.checked_sub(failed)).filter(|_| !writer.is_pause_judged));
                    writer.failed = None;
                    writer.is_pause_judged = true;
                } else if now > failed + PATIENCE {
                    self.never_shown.push(format!("{app} got an error at {} s", failed.as_secs()));
                    writer.failed = None;
                }
            }
            let pause = now - writer.last_step;
            if writer.is_pause_judged || pause <= 2 * INTERVAL {
                continue;
            }
            if shown == Some(now) {
                self.delays.push(pause);
            } else if pause > PATIENCE {
                self.never_shown.push(format!("{app} could not write from {} s on", writer.last_step.as_secs()));
            }
            writer.is_pause_judged = shown == Some(now) || pause > PATIENCE;
        }
    }
}

/// Dropping it ends the watch.
pub(super) struct Witness {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Testimony>,
}

impl Witness {
    pub(super) fn start(cluster: Cluster, began: Instant) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut testimony = Testimony::default();
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let nodes = cluster.nodes().into_iter();
                let writers = nodes.filter_map(|node| Some((node.name().into(), ledger::writers_on(&node).ok()?)));
                let look = Look { writers: writers.collect(), claims: read_claims(&cluster).ok() };
                testimony.take(began.elapsed(), look);
            }
            testimony
        });
        Self { stop, thread }
    }

    pub(super) fn finish(self) -> Result<Testimony> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the witness has failed"))
    }
}

pub(super) fn is_unhealthy(claim: &Value) -> bool {
    claim["status"]["conditions"].as_array().into_iter().flatten().any(|found| found["type"] == "VolumeUnhealthy")
}

fn read_claims(cluster: &Cluster) -> Result<Claims> {
    let list = |what: &str| -> Result<Vec<Value>> {
        Ok(serde_json::from_value(cluster.api().get(&format!("-n {NAMESPACE} {what}"))?["items"].take())?)
    };
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let pods = list("pods --field-selector=status.phase=Running")?;
    let staying = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    let events = list("events --field-selector=type=Warning,involvedObject.kind=PersistentVolumeClaim")?;
    let of_health =
        events.iter().filter(|event| ["VolumeUnhealthy", "ClientRestarted"].contains(&&*text(&event["reason"])));
    let claims = list("pvc")?;
    let names_of = |is_meant: fn(&Value) -> bool| {
        claims.iter().filter(|claim| is_meant(claim)).map(|claim| text(&claim["metadata"]["name"])).collect()
    };
    Ok(Claims {
        in_use: staying.map(|pod| text(&pod["metadata"]["labels"]["app"])).collect(),
        unhealthy: names_of(is_unhealthy),
        of_bucket: names_of(|claim| claim["spec"]["storageClassName"] == "bucket"),
        warnings: of_health
            .map(|event| (text(&event["metadata"]["uid"]), text(&event["involvedObject"]["name"])))
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_or_a_long_pause_must_show_within_thirty_seconds() {
        // The writer pauses from second 10 until `resumes`, or fails once at second 10.
        for (resumes, fails, shown_at, delays, missed) in [
            (10, false, None, &[][..], 0),
            (35, false, None, &[], 0),
            (90, false, None, &[], 1),
            (90, false, Some(30), &[20], 0),
            (90, false, Some(45), &[], 1),
            (10, true, None, &[], 1),
            (10, true, Some(12), &[2], 0),
        ] {
            let mut testimony = Testimony::default();
            for second in 0..100 {
                let steps = if (10..resumes).contains(&second) { 10 } else { second };
                let progress = Progress {
                    process: 7,
                    steps,
                    errors: (fails && second >= 10).into(),
                    lacked_space: false,
                    rests: false,
                };
                let claims = Claims {
                    in_use: ["app".into()].into(),
                    unhealthy: BTreeSet::from_iter((shown_at == Some(second)).then(|| "app".into())),
                    ..Claims::default()
                };
                let writers = [("node".into(), [("app".into(), progress)].into())].into();
                testimony.take(Duration::from_secs(second), Look { writers, claims: Some(claims) });
            }
            let found = Vec::from_iter(testimony.delays.iter().map(Duration::as_secs));
            assert_eq!((&found[..], testimony.never_shown.len()), (delays, missed), "{resumes} {fails} {shown_at:?}");
        }
    }

    #[test]
    fn only_a_buckets_lack_of_space_need_not_show() {
        for (of_bucket, lacked_space, is_missed) in [(true, true, false), (true, false, true), (false, true, true)] {
            let mut testimony = Testimony::default();
            for second in 0..100 {
                let progress = Progress { process: 7, steps: 0, errors: second, lacked_space, rests: false };
                let claims = Claims {
                    in_use: ["app".into()].into(),
                    of_bucket: BTreeSet::from_iter(of_bucket.then(|| "app".into())),
                    ..Claims::default()
                };
                let writers = [("node".into(), [("app".into(), progress)].into())].into();
                testimony.take(Duration::from_secs(second), Look { writers, claims: Some(claims) });
            }
            assert_eq!(!testimony.never_shown.is_empty(), is_missed, "{of_bucket} {lacked_space}");
        }
    }
}
