//! Whether a client works for pods. Most clients answer `statfs` by themselves, so the check looks up a name that
//! does not exist, which only the backend can deny. [`Checker`] observes, and [`judge`] names the fault.
//! The check only reports: it never restarts a client, or keeps a pod from its mount.

use std::{
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use api::{Problem, fuse_client::Program, node_remotes::reason};
use host::{mountinfo, processes};
use rustix::{
    io::Errno,
    thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};

use crate::daemon::KeyRefusals;

/// With the deadline, a fault shows well within 30 s. A bucket's provider charges for each lookup.
const INTERVAL: Duration = Duration::from_secs(15);
/// rclone lists the whole root for a lookup. Where that takes long, it pauses this many times as long.
const LISTING_PAUSE: u32 = 50;
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);
const DEADLINE: Duration = Duration::from_secs(5);
/// How often the calls that wait are counted, and a fault is checked again.
pub(super) const TICK: Duration = Duration::from_secs(5);
/// A client that is dying fails a call too, and is replaced within this.
const SECOND_TRY: Duration = Duration::from_secs(1);
/// Calls are stuck if some have waited at this many ticks in a row, and no data has moved.
const STUCK_TICKS: u32 = 3;
/// A client that only retries a request moves less than this in a tick.
const IDLE_BYTES: u64 = 64 << 10;
const NOBODY: u32 = 65534;

/// What came of looking up a name that does not exist.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lookup {
    Absent,
    Found,
    /// The kernel lets nobody but root into this mount.
    OnlyRoot,
    Failed(Errno),
    Unanswered,
}

#[derive(Clone, Copy)]
struct Seen {
    program: Program,
    lookup: Lookup,
    /// The code with which the backend has just refused the client's keys, by the client's output.
    key_refusal: Option<&'static str>,
    moves_data: bool,
    calls_are_stuck: bool,
}

pub(super) struct Checker {
    program: Program,
    point: PathBuf,
    key_refusals: Arc<KeyRefusals>,
    /// A lookup that has not returned. There is one at most, however long the client hangs.
    pending: Option<mpsc::Receiver<Lookup>>,
    began: Instant,
    /// After a lookup that went well.
    next_due: Instant,
    traffic: u64,
    waiting_ticks: u32,
}

impl Checker {
    pub(super) fn new(program: Program, point: PathBuf, key_refusals: Arc<KeyRefusals>) -> Self {
        Self {
            program,
            point,
            key_refusals,
            pending: None,
            began: Instant::now(),
            next_due: Instant::now(),
            traffic: traffic(),
            waiting_ticks: 0,
        }
    }

    /// Call it once in a [`TICK`]. It takes no longer than the deadline allows.
    pub(super) fn check(&mut self) -> Option<Problem> {
        let has_waiting_calls = self.program == Program::Rclone && self.has_waiting_calls();
        let mut lookup = Lookup::Absent;
        if Instant::now() >= self.next_due {
            lookup = self.look_up_twice();
            if lookup == Lookup::Absent {
                self.next_due = self.began + interval(self.program, self.began.elapsed());
            }
        }
        let before = std::mem::replace(&mut self.traffic, traffic());
        let moves_data = self.traffic.abs_diff(before) > IDLE_BYTES;
        self.waiting_ticks = if has_waiting_calls && !moves_data { self.waiting_ticks + 1 } else { 0 };
        judge(Seen {
            program: self.program,
            lookup,
            key_refusal: self.key_refusals.within(INTERVAL),
            moves_data,
            calls_are_stuck: self.waiting_ticks >= STUCK_TICKS,
        })
    }

    fn has_waiting_calls(&self) -> bool {
        let mount = mountinfo::at(&self.point).ok().flatten();
        mount.is_some_and(|mount| host::fuse::calls_under_way(mount.device).is_ok_and(|count| count > 0))
    }

    fn look_up_twice(&mut self) -> Lookup {
        match self.look_up() {
            Lookup::Failed(_) => {
                thread::sleep(SECOND_TRY);
                self.look_up()
            }
            lookup => lookup,
        }
    }

    fn look_up(&mut self) -> Lookup {
        let answer = self.pending.take().unwrap_or_else(|| {
            self.began = Instant::now();
            let (sender, answer) = mpsc::channel();
            let point = self.point.clone();
            host::fuse::spawn_call(move || {
                let _ = sender.send(look_up_as_a_pod(&point));
            });
            answer
        });
        answer.recv_timeout(DEADLINE).unwrap_or_else(|_| {
            self.pending = Some(answer);
            Lookup::Unanswered
        })
    }
}

fn interval(program: Program, lookup_took: Duration) -> Duration {
    if program == Program::Rclone { (lookup_took * LISTING_PAUSE).clamp(INTERVAL, LONGEST_INTERVAL) } else { INTERVAL }
}

fn traffic() -> u64 {
    let traffic = processes::traffic();
    traffic.read + traffic.written
}

/// It changes the calling thread's user for good.
fn look_up_as_a_pod(point: &Path) -> Lookup {
    // A new name each time, because the kernel and the client may remember that an earlier one was absent.
    let path = point.join(format!(".mountwright-check-{:016x}", RandomState::new().hash_one(point)));
    let look_up = || match rustix::fs::lstat(&path) {
        Ok(_) => Lookup::Found,
        Err(Errno::NOENT | Errno::INVAL) => Lookup::Absent,
        Err(errno) => Lookup::Failed(errno),
    };
    let user = Uid::from_raw(NOBODY);
    let group = Gid::from_raw(NOBODY);
    let has_changed = set_thread_groups(&[])
        .and_then(|()| set_thread_res_gid(group, group, Gid::ROOT))
        .and_then(|()| set_thread_res_uid(user, user, Uid::ROOT));
    let as_user = look_up();
    if as_user != Lookup::Failed(Errno::ACCESS) || has_changed.is_err() {
        return as_user;
    }
    let _ = set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT);
    let _ = set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT);
    let mount = mountinfo::at(point).ok().flatten();
    if mount.is_some_and(|mount| mount.filesystem_options.iter().all(|option| option != "allow_other")) {
        return Lookup::OnlyRoot;
    }
    // The root directory's mode keeps this user out. Which users may enter is the administrator's choice.
    look_up()
}

pub(super) fn key_refused(evidence: impl std::fmt::Display) -> Problem {
    Problem::new(reason::KEY_REFUSED, format!("the backend refuses the client's keys ({evidence})"))
        .with_cure("put keys that work into the filesystem's Secret")
}

fn judge(seen: Seen) -> Option<Problem> {
    // rclone answers from its listing of the directory for minutes, and JuiceFS keeps names apart from data.
    // Their lookups prove less, so what happens to pods' calls counts too.
    let lookup_proves_little = matches!(seen.program, Program::Rclone | Program::JuiceFs);
    let is_doubtful = seen.lookup != Lookup::Absent || lookup_proves_little;
    let slow = |what: &str| {
        Problem::new(reason::BACKEND_SLOW, format!("the backend is slow or down: {what}"))
            .with_cure("check the server, and the network from the node to it")
    };
    Some(match (seen.lookup, seen.key_refusal.filter(|_| is_doubtful)) {
        (Lookup::OnlyRoot, _) => {
            Problem::new(reason::NO_ALLOW_OTHER, "the client has mounted without allow_other, so only root can use it")
                .with_cure(
                    "add that option to fuse.command, as --allow-other or -o allow_other, and delete the helper pod",
                )
        }
        (_, Some(code)) => key_refused(code),
        (Lookup::Failed(errno @ (Errno::ACCESS | Errno::PERM)), _) => key_refused(errno),
        // s3fs shows an object that it may not read as a file with no permissions.
        (Lookup::Found, _) if seen.program == Program::S3fs => key_refused("access is denied"),
        (Lookup::Failed(errno), _) => {
            Problem::new(reason::BACKEND_FAILING, format!("calls through the mount fail: {errno}"))
                .with_cure("check the server, and the bucket and the address in fuse.command")
        }
        (Lookup::Unanswered, _) if !seen.moves_data => slow(&format!("a call has waited for more than {DEADLINE:?}")),
        _ if seen.calls_are_stuck => slow("pods' calls wait, and no data moves"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_key_a_missing_option_and_a_slow_backend_are_told_apart() {
        use Lookup::*;
        use Program::*;
        let of =
            |program, lookup| Seen { program, lookup, key_refusal: None, moves_data: false, calls_are_stuck: false };
        let refused = |seen| Seen { key_refusal: Some("ExpiredToken"), ..seen };
        for (case, seen, expected) in [
            ("it works", of(Rclone, Absent), None),
            ("a filesystem that has every name", of(Other, Found), None),
            ("no allow_other", refused(of(Rclone, OnlyRoot)), Some("NoAllowOther")),
            ("EIO, and the client says why", refused(of(Mountpoint, Failed(Errno::IO))), Some("KeyRefused")),
            ("EIO for another cause", of(Mountpoint, Failed(Errno::IO)), Some("BackendFailing")),
            ("even root is denied", of(Other, Failed(Errno::ACCESS)), Some("KeyRefused")),
            ("s3fs gets 403", of(S3fs, Found), Some("KeyRefused")),
            ("new keys have arrived", refused(of(Mountpoint, Absent)), None),
            ("rclone's listing hides a revoked key", refused(of(Rclone, Absent)), Some("KeyRefused")),
            ("no answer", of(S3fs, Unanswered), Some("BackendSlow")),
            ("a long listing", Seen { moves_data: true, ..of(Rclone, Unanswered) }, None),
            (
                "rclone's listing hides an outage",
                Seen { calls_are_stuck: true, ..of(Rclone, Absent) },
                Some("BackendSlow"),
            ),
        ] {
            assert_eq!(judge(seen).as_ref().map(|problem| &*problem.reason), expected, "{case}");
        }
    }
}
