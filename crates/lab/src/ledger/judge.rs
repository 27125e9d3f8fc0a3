//! The ledger's judge: are the bytes of every acknowledged step there? The step after those may have been
//! taken in whole or in part, and so may later ones.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::steps::{self, BLOCK_LENGTH, BLOCKS, CUT_LENGTH, FULL_LENGTH, LOG, OVERWRITTEN, Step};

/// The acknowledged steps that the volume does not show. It is a directory, or a raw volume's bytes.
pub(super) fn lost(ledger: &str, volume: &Path, acknowledged: u64) -> io::Result<Vec<u64>> {
    if fs::metadata(volume)?.is_dir() {
        lost_in_files(ledger, volume, acknowledged)
    } else {
        lost_in_blocks(ledger, volume, acknowledged)
    }
}

/// The number of steps in a copy, if it has those and no later one, as at one instant. It has at most `most`.
pub(super) fn instant(ledger: &str, copy: &Path, most: u64) -> io::Result<Option<u64>> {
    let lacking = lost(ledger, copy, most + 1)?;
    Ok(lacking.first().copied().filter(|first| lacking.iter().copied().eq(*first..=most)))
}

fn lost_in_files(ledger: &str, dir: &Path, acknowledged: u64) -> io::Result<Vec<u64>> {
    let read = |name: &str| match fs::read(dir.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    };
    let log = read(LOG)?.unwrap_or_default();
    // After a power cut, zeros can follow a record where the next was to go.
    let records = BTreeSet::from_iter(log.split(|byte| matches!(byte, b'\n' | 0)));
    let mut lost = Vec::new();
    let mut new = None;
    let mut renamed = None;
    for number in 0..acknowledged {
        let (round, step) = steps::step(number);
        if step == Step::Create {
            // In this order, a rename between the two reads hides nothing.
            let names = steps::names(round);
            new = read(&names[0])?;
            renamed = read(&names[1])?;
        }
        let file = renamed.as_deref().or(new.as_deref()).unwrap_or_default();
        let is_there = match step {
            Step::Append | Step::AppendHeld => records.contains(&steps::record(ledger, number)[..]),
            Step::Create => {
                let made = steps::text(ledger, "create", round, FULL_LENGTH);
                let agrees = |at: usize| OVERWRITTEN.contains(&at) || file[at] == made[at];
                [FULL_LENGTH, CUT_LENGTH].contains(&file.len()) && (0..file.len()).all(agrees)
            }
            Step::Overwrite => {
                file.get(OVERWRITTEN) == Some(&steps::text(ledger, "overwrite", round, OVERWRITTEN.len())[..])
            }
            Step::Rename => new.is_none() && renamed.is_some(),
            Step::Truncate => file.len() == CUT_LENGTH,
        };
        if !is_there {
            lost.push(number);
        }
    }
    Ok(lost)
}

/// The writer must be at rest, or it could overwrite any number of blocks meanwhile.
fn lost_in_blocks(ledger: &str, path: &Path, acknowledged: u64) -> io::Result<Vec<u64>> {
    let device = File::open(path)?;
    let mut lost = Vec::new();
    let mut block = vec![0; BLOCK_LENGTH];
    // The block that the next step overwrites is left out.
    for number in acknowledged.saturating_sub(BLOCKS - 1)..acknowledged {
        device.read_exact_at(&mut block, number % BLOCKS * BLOCK_LENGTH as u64)?;
        if block != steps::text(ledger, "block", number, BLOCK_LENGTH) {
            lost.push(number);
        }
    }
    Ok(lost)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::writer::Writer;

    fn written(steps: impl Iterator<Item = u64>) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        let writer = Writer { ledger: "a", volume: dir.path(), held: None };
        // A step may fail for want of the one that was withheld.
        steps.for_each(|number| drop(writer.take(number)));
        dir
    }

    #[test]
    fn a_ledger_is_whole_after_any_step_and_after_steps_that_were_repeated() {
        let dir = written((0..12).flat_map(|number| [number, number]));
        for acknowledged in 0..=12 {
            assert_eq!(lost("a", dir.path(), acknowledged).unwrap(), [0; 0]);
            assert_eq!(lost("a", written(0..acknowledged).path(), acknowledged).unwrap(), [0; 0]);
        }
    }

    #[test]
    fn the_judge_names_a_step_that_was_withheld() {
        for withheld in 0..12 {
            let dir = written((0..12).filter(|number| *number != withheld));
            assert_eq!(lost("a", dir.path(), 12).unwrap().first(), Some(&withheld));
        }
    }

    #[test]
    fn a_copy_is_of_one_instant_only_with_no_gap_and_nothing_too_new() {
        for steps in 0..=12 {
            assert_eq!(instant("a", written(0..steps).path(), 12).unwrap(), Some(steps));
        }
        assert_eq!(instant("a", written(0..13).path(), 12).unwrap(), None);
        assert_eq!(instant("a", written((0..9).filter(|number| *number != 5)).path(), 12).unwrap(), None);
    }

    #[test]
    fn another_ledgers_bytes_do_not_count() {
        assert_eq!(lost("b", written(0..6).path(), 6).unwrap(), [0, 1, 2, 5]);
    }

    #[test]
    fn the_judge_names_a_block_that_was_not_overwritten() {
        let image = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let writer = Writer { ledger: "a", volume: image.path(), held: None };
        let withheld = BLOCKS + 3;
        (0..BLOCKS + 9).filter(|number| *number != withheld).for_each(|number| writer.write_block(number).unwrap());
        assert_eq!(lost("a", image.path(), BLOCKS + 9).unwrap(), [withheld]);
    }
}
