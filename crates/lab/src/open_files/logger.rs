//! A logger. It writes numbered lines through one descriptor, and never syncs. It is no shell script, because
//! a shell closes a copy of the descriptor after each line, which makes some clients store the file.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::raw;

/// In the working directory.
const LOG: &str = "lines";
const PAUSE: Duration = Duration::from_millis(20);

/// Writes until the file `stop` exists. For each line, it adds a byte to the file `steps`.
pub(super) fn run(stop: &Path, steps: &Path) -> Result<()> {
    let mut steps = File::options().append(true).open(steps)?;
    let mut log = File::options().create_new(true).append(true).open(LOG).context("cannot create the log")?;
    let mut length = 0;
    let mut number = 0;
    while !stop.exists() {
        number += 1;
        let line = format!("{number}\n");
        log.write_all(line.as_bytes()).with_context(|| format!("cannot write line {number}"))?;
        length += line.len() as u64;
        let found = fs::metadata(LOG).with_context(|| format!("cannot find the log after line {number}"))?;
        ensure!(found.len() == length, "after line {number}, the log has {} bytes and not {length}", found.len());
        steps.write_all(b".")?;
        std::thread::sleep(PAUSE);
    }
    raw::close(log).context("cannot close the log")
}
