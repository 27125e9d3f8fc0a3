//! The ledger's writer. It repeats a step until the step and its sync succeed, and only then acknowledges
//! it, in a directory outside the volume. So a second writer can go on where a first was killed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::time::Duration;

use super::steps::{self, BLOCK_LENGTH, BLOCKS, CUT_LENGTH, FULL_LENGTH, LOG, OVERWRITTEN, Step};
use super::{ACKNOWLEDGED, ERRORS, MODE, MODE_IN_FORCE, Mode};

pub(super) struct Writer<'a> {
    pub ledger: &'a str,
    /// A directory, or a raw volume's device.
    pub volume: &'a Path,
    pub held: Option<File>,
}

/// Writes for ever, with a pause after each step.
pub(super) fn run(ledger: &str, volume: &Path, notes: &Path, pause: Duration) -> io::Result<()> {
    // One byte for each step. The lock keeps a pod's successor waiting.
    let mut acknowledged = appending(&notes.join(ACKNOWLEDGED))?;
    acknowledged.lock()?;
    // Read only once. In a guest the notes are on 9p, where another process's `stat` can put an older length back.
    let mut number = acknowledged.metadata()?.len();
    let mut errors = appending(&notes.join(ERRORS))?;
    let mut writer = Writer { ledger, volume, held: None };
    let mut has_withheld = false;
    loop {
        std::thread::sleep(pause);
        let asked = fs::read(notes.join(MODE)).unwrap_or_default();
        let mode = serde_json::from_slice(&asked).map_or(Mode::Write, |(mode, _request): (Mode, u64)| mode);
        let withholds = mode == Mode::Withhold && !has_withheld;
        if withholds && steps::step(number).1 == Step::Append {
            has_withheld = true;
            acknowledged.write_all(b".")?;
            number += 1;
            continue;
        }
        let outcome = writer.hold(mode == Mode::Hold).and_then(|()| match mode {
            Mode::Rest => Ok(()),
            _ => writer.take(number).and_then(|()| acknowledged.write_all(b".")).map(|()| number += 1),
        });
        match outcome {
            Ok(()) if withholds => {}
            Ok(()) => fs::write(notes.join(MODE_IN_FORCE), asked)?,
            Err(error) => {
                writer.held = None;
                // In one write, so that a reader never sees half a line.
                errors.write_all(format!("step {number}, {:?}: {error}\n", steps::step(number).1).as_bytes())?;
            }
        }
    }
}

fn appending(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

impl Writer<'_> {
    fn hold(&mut self, wanted: bool) -> io::Result<()> {
        if wanted != self.held.is_some() {
            self.held = wanted.then(|| appending(&self.volume.join(LOG))).transpose()?;
        }
        Ok(())
    }

    pub(super) fn take(&self, number: u64) -> io::Result<()> {
        if fs::metadata(self.volume)?.file_type().is_block_device() {
            return self.write_block(number);
        }
        let (round, step) = steps::step(number);
        let [new, renamed] = steps::names(round).map(|name| self.volume.join(name));
        let open = |path: &Path| File::options().write(true).open(path);
        match (step, &self.held) {
            (Step::AppendHeld, Some(log)) => self.append(log, number)?,
            (Step::Append | Step::AppendHeld, _) => self.append(&appending(&self.volume.join(LOG))?, number)?,
            (Step::Create, _) => {
                let mut file = File::create(new)?;
                file.write_all(&steps::text(self.ledger, "create", round, FULL_LENGTH))?;
                file.sync_all()?;
            }
            (Step::Overwrite, _) => {
                let file = open(&new)?;
                let text = steps::text(self.ledger, "overwrite", round, OVERWRITTEN.len());
                file.write_all_at(&text, OVERWRITTEN.start as u64)?;
                file.sync_all()?;
            }
            (Step::Rename, _) => match fs::rename(new, &renamed) {
                // An attempt that failed may have done it all the same.
                Err(error) if error.kind() == io::ErrorKind::NotFound && renamed.exists() => {}
                outcome => outcome?,
            },
            (Step::Truncate, _) => {
                // rclone undoes the shortening of a file that it has not fetched, whatever Mountwright does.
                let mut file = File::options().read(true).write(true).open(&renamed)?;
                io::copy(&mut file, &mut io::sink())?;
                file.set_len(CUT_LENGTH as u64)?;
                file.sync_all()?;
            }
        }
        let changes_names = number == 0 || matches!(step, Step::Create | Step::Rename);
        if changes_names { File::open(self.volume)?.sync_all() } else { Ok(()) }
    }

    /// A record begins with a line break, so that one cut short spoils no other.
    fn append(&self, mut log: &File, number: u64) -> io::Result<()> {
        log.write_all(&[&b"\n"[..], &steps::record(self.ledger, number)].concat())?;
        log.sync_all()
    }

    pub(super) fn write_block(&self, number: u64) -> io::Result<()> {
        let device = File::options().write(true).open(self.volume)?;
        let offset = number % BLOCKS * BLOCK_LENGTH as u64;
        device.write_all_at(&steps::text(self.ledger, "block", number, BLOCK_LENGTH), offset)?;
        device.sync_all()
    }
}
