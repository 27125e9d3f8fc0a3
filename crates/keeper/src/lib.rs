//! A keeper is the first process of a helper pod, and supervises its daemon: `fuse` a FUSE client, and
//! `server` an NFS server.

pub mod credentials;
mod daemon;
pub mod fuse;
mod link;
pub mod protocol;
pub mod rclone;
pub mod server;

use std::{
    hash::{BuildHasher, RandomState},
    sync::mpsc::Sender,
    thread,
    time::{Duration, Instant},
};

use host::{Context, fuse::Connection};
use rustix::process::{Pid, WaitOptions, wait};
use signal_hook::{
    consts::{SIGCHLD, SIGINT, SIGTERM},
    iterator::Signals,
};

use crate::protocol::{Order, Report, Uploads};

const LAST_BACKOFF: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the keeper must be the first process of a container of its own")]
    NotFirst,
    #[error("the filesystem's Secret lacks the key {0}")]
    NoKey(&'static str),
    #[error(transparent)]
    Host(#[from] host::Error),
}

/// A number in an event is the generation that it is about.
enum Event {
    Mounted(u64, host::Result<Connection>),
    Died(u64),
    Answered(u64, bool),
    /// With the time at which the look began.
    Uploads(u64, Instant, Uploads),
    Checked(u64, host::Result<()>, fuse::leftovers::Leftovers),
    /// No agent has been there for so long that none may ever come.
    Abandoned,
    /// A child's id, and how it failed if it did.
    Exited(u32, Option<String>),
    Order(Order),
    Terminate,
}

/// Takes up the duties of a container's first process, and returns the first report.
fn begin(client: String, events: &Sender<Event>) -> Result<Report, Error> {
    if std::process::id() != 1 {
        return Err(Error::NotFirst);
    }
    forward_signals(events.clone())?;
    let keeper = format!("{:016x}", RandomState::new().hash_one(&client));
    Ok(Report { version: protocol::VERSION, client, keeper, ..Report::default() })
}

fn forward_signals(events: Sender<Event>) -> host::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGCHLD]).context(|| "take signals")?;
    thread::spawn(move || {
        for signal in &mut signals {
            // As the first process, we inherit every orphan.
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let failure = match (status.exit_status(), status.terminating_signal()) {
                    (Some(code @ 1..), _) => Some(format!("exited with status {code}")),
                    (_, signal) => signal.map(|signal| format!("was killed by signal {signal}")),
                };
                let _ = events.send(Event::Exited(Pid::as_raw(Some(pid)).cast_unsigned(), failure));
            }
            if signal != SIGCHLD {
                let _ = events.send(Event::Terminate);
            }
        }
    });
    Ok(())
}
