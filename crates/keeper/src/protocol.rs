//! What a keeper and its node's agent say to each other: one JSON value on each line. A busy helper
//! outlives upgrades, so a field or a variant may be added, but none may change or go.

use std::{
    io::{BufRead, Read},
    path::PathBuf,
};

use api::{
    Problem,
    fuse_client::{Traits, Writes},
};
use serde::{Deserialize, Serialize};

/// Since version 2, a FUSE client waits for its turn, and rclone has a cache to itself.
pub const VERSION: u32 = 2;
/// A report has a few hundred bytes, and a daemon's last words. A longer line ends the connection.
pub const LONGEST_LINE: usize = 1 << 20;

/// From the keeper: all of its state, when it connects and at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub client: String,
    /// New for each keeper process.
    pub keeper: String,
    /// Counts the client's starts. The mounts of earlier ones are dead.
    pub generation: u64,
    /// Whether this generation's mount has answered.
    pub serving: bool,
    /// Why the client does not start, or that it is slow. It holds no secret.
    pub problem: Option<String>,
    /// The cure by itself. It counts only where `problem` ends with it.
    #[serde(default)]
    pub cure: Option<String>,
    /// The helper pod is being deleted.
    pub retiring: bool,
    /// Milliseconds from the last client's death until this one served.
    pub outage: u64,
    /// From an NFS server's keeper: the digest of the export with which it answers.
    #[serde(default)]
    pub answered: Option<String>,
    /// The Secret's files have changed since the client started.
    #[serde(default)]
    pub old_secret: bool,
    #[serde(default)]
    pub role: Role,
    /// A standby has done all that it may do before its turn.
    #[serde(default)]
    pub prepared: bool,
    /// The client's processes are stopped, with no call under way.
    #[serde(default)]
    pub paused: bool,
    /// The keeper has been dismissed, and the client runs on for its uploads.
    #[serde(default)]
    pub flushing: bool,
    #[serde(default)]
    pub writes: Writes,
    /// The client must never run beside another, because they would share a cache.
    #[serde(default)]
    pub shares_cache: bool,
    #[serde(default)]
    pub uploads: Uploads,
    #[serde(default)]
    pub cache: Option<CachePlace>,
    /// Unsent files have been taken from the client, and wait for its next start.
    #[serde(default)]
    pub set_aside: bool,
    /// How many requests to set files aside the keeper has dealt with.
    #[serde(default)]
    pub asides: u64,
    /// The files that are set aside have waited long enough for another attempt.
    #[serde(default)]
    pub retry_is_due: bool,
    /// An unknown client is being stopped at its timeout, without having been seen to finish its uploads.
    #[serde(default)]
    pub cut_short: bool,
    /// What the last check through the mount found, or what the client said as it failed to start.
    /// Unlike `problem`, it keeps no pod from the mount.
    #[serde(default)]
    pub fault: Option<Fault>,
    /// The client serves, and its first check has not ended.
    #[serde(default)]
    pub unchecked: bool,
    /// The helper pod's UID.
    #[serde(default)]
    pub pod: Option<String>,
    /// Pods get the front's mount, and not this client's own.
    #[serde(default)]
    pub behind_front: Option<Traits>,
    /// What the front that passes calls to this keeper's clients has last said.
    #[serde(default)]
    pub front: Option<front::protocol::Status>,
    /// Behind a front: how many clients in a row have died soon after their start.
    #[serde(default)]
    pub deaths: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: String,
    pub cause: String,
    pub cure: Option<String>,
}

impl From<Problem> for Fault {
    fn from(Problem { reason, cause, cure }: Problem) -> Self {
        Self { reason: reason.into(), cause, cure }
    }
}

impl From<Fault> for Problem {
    fn from(Fault { reason, cause, cure }: Fault) -> Self {
        Self { reason: reason.into(), cause, cure }
    }
}

impl Report {
    pub fn to_problem(&self, reason: &'static str) -> Option<Problem> {
        Some(Problem::from_status(reason, self.problem.as_ref()?, self.cure.as_deref()))
    }

    pub(crate) fn set_problem(&mut self, cause: String, cure: Option<&str>) {
        let problem = Problem { reason: "".into(), cause, cure: cure.map(String::from) };
        (self.problem, self.cure) = Problem::to_status(Some(&problem));
    }
}

/// A keeper has these in turn. Of one client's keepers, one at most is the writer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    Standby,
    #[default]
    Writer,
    /// Its client is read-only, or has ended.
    Relieved,
}

/// What has been written and not yet uploaded. An unknown client has one file while it moves data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Uploads {
    pub files: u32,
    pub bytes: u64,
    /// Uploads are due, and make no progress.
    pub stalled: bool,
}

impl Uploads {
    /// Whether a new client can take these over without keeping its callers waiting. It uploads them again from the
    /// start, after it has compared each with the backend.
    pub fn are_few(self) -> bool {
        self.files <= 100 && self.bytes <= 64 << 20
    }
}

/// Where an rclone client's caches are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CachePlace {
    /// The major and minor number of a filesystem, and a path from its root.
    pub device: [u32; 2],
    pub directory: PathBuf,
    /// The name of the cache that the client has.
    pub current: Option<String>,
}

impl Report {
    /// Whether the front has files that it has yet to write to this client again.
    pub fn is_recovering(&self) -> bool {
        self.front.as_ref().is_some_and(|front| front.is_recovering)
    }

    /// Whether this keeper runs a front, and not a client.
    pub fn is_of_front(&self) -> bool {
        self.client.starts_with(api::node_remotes::FRONT_PREFIX)
    }

    pub fn mount_name(&self) -> String {
        format!("{}.{}", self.keeper, self.generation)
    }
}

/// A request from the agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Settings that apply without a new helper, in seconds.
    Configure {
        hang_timeout: Option<u64>,
        flush_period: u64,
    },
    /// Pods have been moved off the generations below this one, so their callers may try again.
    Release {
        below: u64,
    },
    /// No pod needs this retiring keeper any more.
    Dismiss,
    /// An NFS server's directory may have changed.
    Reload,
    /// How long a dismissed client may go on uploading.
    LimitUploads {
        seconds: u64,
    },
    /// No other client writes, so this standby may. If it is `alone`, none runs on the cache directory itself.
    Serve {
        alone: bool,
    },
    /// A pod needs this dismissed keeper after all.
    Recall,
    /// Take the stalled uploads from the client, except those in these directories.
    SetAside {
        in_use: Vec<String>,
    },
    /// Stop the client's processes if no call is under way. One of the next three follows.
    Pause,
    Resume,
    /// End the client for a successor. Callers wait.
    GiveWay,
    /// Start the client again, so that the files that were set aside are compared with the backend, and uploaded.
    Retry,
    /// The client's filesystem has been made read-only, for a successor.
    Relieve,
    /// The same, and the client is to end now, although calls are under way.
    End,
    /// The helper pod is being deleted. This means the same as kubelet's signal, which can be lost.
    Retire,
    /// Settings for the front, in seconds and bytes.
    ConfigureFront {
        pause_timeout: u64,
        most_remembered: u64,
    },
    /// Have the front hold all calls and the client store its files, and then report `paused`. `GiveWay` follows.
    /// With `must_upload`, the successor cannot take over unsent files.
    Flush {
        must_upload: bool,
    },
}

pub fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("strings and numbers always encode");
    line.push(b'\n');
    line
}

/// Skips the requests that only a later keeper knows.
pub(crate) fn orders(mut stream: impl BufRead) -> impl Iterator<Item = Order> {
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        stream.by_ref().take(LONGEST_LINE as u64 + 1).read_until(b'\n', &mut line).ok()?;
        line.ends_with(b"\n").then_some(line)
    });
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_the_protocol() {
        let report = Report { client: "a".into(), problem: Some("b".into()), ..Report::default() };
        let lines = [
            to_line(&report),
            to_line(&Order::Configure { hang_timeout: Some(5), flush_period: 10 }),
            to_line(&Order::Dismiss),
        ];
        fn round_trip<T: Serialize + serde::de::DeserializeOwned + PartialEq>(input: &[u8]) -> Option<()> {
            let message: T = serde_json::from_slice(input).ok()?;
            let line = to_line(&message);
            assert!(
                line.iter().filter(|byte| **byte == b'\n').count() == 1
                    && serde_json::from_slice::<T>(&line).unwrap() == message
            );
            Some(())
        }
        testkit::fuzz(&lines, |input| round_trip::<Report>(input).or(round_trip::<Order>(input)));
    }

    #[test]
    fn orders_end_at_a_line_that_is_too_long_but_not_at_an_unknown_one() {
        let after = |length: usize| format!("\"Reload\"\n{}\n\"Dismiss\"\n", "x".repeat(length));
        assert_eq!(Vec::from_iter(orders(after(LONGEST_LINE).as_bytes())), [Order::Reload, Order::Dismiss]);
        assert_eq!(Vec::from_iter(orders(after(LONGEST_LINE + 1).as_bytes())), [Order::Reload]);
    }

    /// Running helpers speak this. Never edit it.
    #[test]
    fn version_1_is_understood() {
        let line = r#"{"version":1,"client":"c","keeper":"k","generation":2,"serving":true,"problem":null,"retiring":false,"outage":9}"#;
        assert_eq!(serde_json::from_str::<Report>(line).unwrap().mount_name(), "k.2");
        let orders =
            [Order::Configure { hang_timeout: None, flush_period: 3 }, Order::Release { below: 2 }, Order::Dismiss];
        let expected =
            "{\"Configure\":{\"hang_timeout\":null,\"flush_period\":3}}\n{\"Release\":{\"below\":2}}\n\"Dismiss\"\n";
        assert_eq!(String::from_utf8(orders.iter().flat_map(to_line).collect()).unwrap(), expected);
    }
}
