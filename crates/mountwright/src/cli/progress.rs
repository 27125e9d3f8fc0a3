//! What the commands say on stderr while they wait. A terminal gets a bar for each claim, and a log a few lines.

use std::time::Duration;

use api::{Bytes, volume_move::TransferProgress};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::output::{size, span};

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
    pub(super) fn add(&self, title: String) -> Line {
        let style =
            ProgressStyle::with_template("{prefix} [{bar:20}] {msg}").expect("it is valid").progress_chars("#.");
        let bar = self.0.add(ProgressBar::new(1).with_style(style).with_prefix(title));
        Line { bar, pass: 0, logged: Default::default() }
    }

    pub(super) fn say(&self, words: &str) {
        self.0.suspend(|| eprintln!("{words}"));
    }
}

impl Line {
    pub(super) fn show(&mut self, words: String, progress: Option<TransferProgress>) {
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
            eprintln!("{}: {message}", self.bar.prefix());
            self.logged = stage;
        }
        self.bar.set_message(message);
    }

    pub(super) fn clear(self) {
        self.bar.finish_and_clear();
    }

    pub(super) fn end(self, words: &str) {
        self.bar.finish_and_clear();
        self.bar.suspend(|| eprintln!("{words}"));
    }
}

/// Nothing until a pass has been seen twice.
fn pace(bytes_per_second: f64, left: Duration) -> String {
    match bytes_per_second as u64 {
        0 => String::new(),
        rate => format!(", {}/s, {} left", size(Bytes(rate)), span(left.try_into().unwrap_or_default())),
    }
}
