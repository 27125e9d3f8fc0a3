//! What `snapshot` says while it waits, and at the end. A terminal gets one line that changes, and a log a few lines.

use std::{
    io::{IsTerminal, stderr},
    time::Duration,
};

use api::{Bytes, local_snapshot::Method};

use super::Summary;
use crate::cli::output::size;

/// The instant is usually fixed within a few seconds.
const USUAL_WAIT: Duration = Duration::from_secs(15);
/// A log gets a line for each such part of the copy.
const LOGGED_PERCENT: u64 = 25;
/// Goes to the start of the line, and clears it.
const CLEAR_LINE: &str = "\r\x1b[K";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Waiting,
    WaitingLong,
    Fixed,
    Copied { parts: u64 },
}

/// Writes to stderr. When it is dropped, it clears its line of the terminal.
pub struct Display {
    is_terminal: bool,
    logged: Option<Stage>,
}

impl Display {
    pub fn new() -> Self {
        Self { is_terminal: stderr().is_terminal(), logged: None }
    }

    pub fn show(&mut self, summary: &Summary, waited: Duration) {
        let (stage, line) = describe(summary, waited);
        if self.is_terminal {
            eprint!("{CLEAR_LINE}{line}");
        } else if self.logged.replace(stage) != Some(stage) {
            eprintln!("{line}");
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if self.is_terminal {
            eprint!("{CLEAR_LINE}");
        }
    }
}

/// Each line fits in 80 columns, because a line that wraps cannot be cleared.
fn describe(summary: &Summary, waited: Duration) -> (Stage, String) {
    let fixed = summary.taken_at.map(|at| format!("Instant fixed at {at:.0}. "));
    match (&summary.progress, fixed) {
        (Some(progress), fixed) => {
            let [done, total] = [progress.done_bytes, progress.total_bytes].map(|bytes| size(Bytes(bytes)));
            let line = format!("{}Copied {done} of {total} ({}%).", fixed.unwrap_or_default(), progress.percent);
            (Stage::Copied { parts: progress.percent / LOGGED_PERCENT }, line)
        }
        (None, Some(fixed)) => (Stage::Fixed, format!("{fixed}Copying.")),
        (None, None) if waited < USUAL_WAIT => (Stage::Waiting, "Waiting for its instant to be fixed.".into()),
        (None, None) => (Stage::WaitingLong, "Still waiting; `kubectl mountwright doctor` may say why.".into()),
    }
}

/// For a snapshot that is ready. It leaves out what the user may not read.
pub fn conclusion(summary: &Summary) -> String {
    let method = summary.method.map(|method| match method {
        Method::ThinSnapshot => "a thin snapshot",
        Method::DeviceMapper => "device-mapper",
        Method::Reflink => "a reflink",
        Method::Freeze => "a freeze for the whole copy",
        Method::Idle => "a copy of the idle volume",
    });
    let details = [
        ("instant", summary.taken_at.map(|at| format!("{at:.0}"))),
        ("size", summary.size_bytes.map(|bytes| size(Bytes(bytes)))),
        ("room", summary.room_bytes.map(|bytes| size(Bytes(bytes)))),
        ("node", summary.node.clone()),
        ("method", method.map(String::from)),
        ("pause", summary.pause_milliseconds.map(|pause| format!("{pause} ms"))),
    ];
    let lines = details.into_iter().filter_map(|(label, value)| Some(format!("  {label:<9}{}\n", value?)));
    format!("Snapshot {} is ready.\n{}", summary.name.as_deref().unwrap_or_default(), lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::snapshots::Progress;

    #[test]
    fn a_log_gets_a_new_line_only_for_a_new_stage() {
        let fixed = || Summary { taken_at: "2030-01-01T00:00:00.5Z".parse().ok(), ..Summary::default() };
        let copied = |percent: u64| Summary {
            progress: Some(Progress { done_bytes: percent << 20, total_bytes: 100 << 20, percent }),
            ..fixed()
        };
        for (summary, seconds, stage, words) in [
            (Summary::default(), 0, Stage::Waiting, "Waiting"),
            (Summary::default(), 20, Stage::WaitingLong, "doctor"),
            (fixed(), 20, Stage::Fixed, "Instant fixed at 2030-01-01T00:00:00Z. Copying."),
            (copied(26), 20, Stage::Copied { parts: 1 }, "Copied 26Mi of 100Mi (26%)."),
            (copied(49), 20, Stage::Copied { parts: 1 }, "(49%)"),
        ] {
            let (found, line) = describe(&summary, Duration::from_secs(seconds));
            assert!(found == stage && line.contains(words) && line.len() < 80, "{found:?} {line}");
        }
    }
}
