//! The duties of a container's first process: it takes the signals, and reaps every child.
//! Both reach the keeper's loop as events.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::mpsc::Sender,
    thread,
};

use api::helper::POD_UID;
use host::Context;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};
use signal_hook::{
    consts::{SIGCHLD, SIGINT, SIGKILL, SIGTERM},
    iterator::Signals,
};

use crate::{
    Error, Event,
    protocol::{self, Report},
};

/// How a process ended. Its `Display` follows the name of the process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    Success,
    Status(i32),
    Signal(i32),
}

impl Exit {
    fn of(status: WaitStatus) -> Self {
        match (status.exit_status(), status.terminating_signal()) {
            (Some(code @ 1..), _) => Self::Status(code),
            (_, Some(signal)) => Self::Signal(signal),
            _ => Self::Success,
        }
    }

    /// Whether it was ended from outside, as by an operator or the OOM killer. Other signals mean a crash.
    pub(crate) fn was_killed(self) -> bool {
        matches!(self, Self::Signal(SIGKILL | SIGTERM))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => f.write_str("exited"),
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

/// Takes up those duties, and returns a report that only names this keeper, its pod and its client.
pub(crate) fn begin(client: String, events: &Sender<Event>) -> Result<Report, Error> {
    if std::process::id() != 1 {
        return Err(Error::NotFirst);
    }
    forward_signals(events.clone())?;
    let keeper = format!("{:016x}", RandomState::new().hash_one(&client));
    let pod = std::env::var(POD_UID).ok();
    Ok(Report { version: protocol::VERSION, client, keeper, pod, ..Report::default() })
}

fn forward_signals(events: Sender<Event>) -> host::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGCHLD]).context(|| "take signals")?;
    thread::spawn(move || {
        for signal in &mut signals {
            // As the first process, we inherit every process whose parent has ended.
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let process = Pid::as_raw(Some(pid)).cast_unsigned();
                let _ = events.send(Event::Exited { process, exit: Exit::of(status) });
            }
            if signal != SIGCHLD {
                let _ = events.send(Event::Terminate);
            }
        }
    });
    Ok(())
}
