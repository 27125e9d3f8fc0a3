//! What the commands say on stderr while they wait. A terminal gets a bar for each move, and a log a few lines.

use std::time::Duration;

use api::{
    Bytes,
    volume_move::{
        Phase, Request, TransferProgress,
        reason::{ABANDONED, HELD_UP},
    },
};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::cli::output::{plain, size, span};

/// A log gets a line for each such part of the first two passes.
const LOGGED_PARTS: u64 = 4;

#[derive(Default)]
pub(super) struct Board(MultiProgress);

pub(super) struct Line {
    bar: ProgressBar,
    /// The pass that the bar's rate is of.
    pass: u32,
    /// The words and the part that the log has last got.
    logged: (String, u64),
}

impl Board {
    pub(super) fn add(&self, request: &Request) -> Line {
        let style =
            ProgressStyle::with_template("{prefix} [{bar:20}] {msg}").expect("it is valid").progress_chars("#.");
        let bar = self.0.add(ProgressBar::new(1).with_style(style).with_prefix(request.claim_key()));
        self.say(&format!("Following {} {}/{}.", request.kind().name(), request.namespace(), request.name()));
        Line { bar, pass: 0, logged: Default::default() }
    }

    pub(super) fn say(&self, words: &str) {
        self.0.suspend(|| eprintln!("{words}"));
    }
}

impl Line {
    pub(super) fn show(&mut self, request: &Request) {
        let (words, progress) = activity(request);
        let mut message = words.clone();
        let mut part = 0;
        if let Some(TransferProgress { pass, done, total, .. }) = progress {
            self.bar.set_length(total.0);
            if std::mem::replace(&mut self.pass, pass) != pass {
                self.bar.set_position(done.0);
                self.bar.reset_eta();
            } else if self.bar.position() != done.0 {
                self.bar.set_position(done.0);
            }
            message += &format!(": {} of {}{}", size(done), size(total), pace(self.bar.per_sec(), self.bar.eta()));
            part = if pass <= 2 { done.0 * LOGGED_PARTS / total.0.max(1) } else { 0 };
        }
        let stage = (words, part);
        if self.bar.is_hidden() && self.logged != stage {
            eprintln!("{}: {message}", request.claim_key());
            self.logged = stage;
        }
        self.bar.set_message(message);
    }

    pub(super) fn end(self, words: &str) {
        self.bar.finish_and_clear();
        self.bar.suspend(|| eprintln!("{words}"));
    }
}

/// What the request is doing, and how far, if it is copying.
fn activity(request: &Request) -> (String, Option<TransferProgress>) {
    let Some(ready) = request.ready() else { return ("waiting for the controller".into(), None) };
    let is_copying = request.status.phase == Phase::Copying && ready.reason != HELD_UP;
    let progress = request.status.progress.filter(|progress| is_copying && progress.pass > 0);
    let words = match progress.map(|progress| progress.pass) {
        Some(1) => "copying".into(),
        Some(2) => "checking the copy".into(),
        Some(_) => "copying what has changed".into(),
        None if ready.reason == HELD_UP => format!("held up: {}", plain(&ready.message)),
        None => plain(&ready.message),
    };
    (words, progress)
}

/// Nothing until a pass has been seen twice.
fn pace(bytes_per_second: f64, left: Duration) -> String {
    match bytes_per_second as u64 {
        0 => String::new(),
        rate => format!(", {}/s, {} left", size(Bytes(rate)), span(left.try_into().unwrap_or_default())),
    }
}

/// For a request that has ended.
pub(super) fn conclusion(request: &Request) -> String {
    let claim = request.claim_key();
    let message = plain(request.ready().map_or("", |ready| &ready.message));
    if request.status.phase != Phase::Succeeded {
        let is_abandoned = request.ready().is_some_and(|ready| ready.reason == ABANDONED);
        return format!("error: claim {claim}{}: {message}", if is_abandoned { "" } else { " is as it was" });
    }
    let mut words = format!("{claim}: {message}.");
    if let Some(milliseconds) = request.status.stopped_milliseconds {
        words += &format!(" No pod could start for {:.1} s.", milliseconds as f64 / 1000.0);
    }
    for original in &request.status.originals {
        let until = original.kept_until.as_ref().map_or("you delete it".into(), |time| time.0.to_string());
        words += &format!(
            "\n  The original {} of claim {} stays in {} until {until}.",
            original.id,
            original.claim_name,
            plain(&original.place)
        );
    }
    words
}
