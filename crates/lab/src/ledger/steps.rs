//! What each step of a ledger does. It follows from the step's number alone, so the judge needs only
//! to know how many steps were acknowledged. Every step leaves a trace that no later one covers.

use std::ops::Range;

use sha2::{Digest, Sha256};

pub(super) const LOG: &str = "log";
/// A round's file is made with this length, has this part overwritten, and is then cut.
pub(super) const FULL_LENGTH: usize = 6000;
pub(super) const OVERWRITTEN: Range<usize> = 1000..3000;
pub(super) const CUT_LENGTH: usize = 3500;
/// A raw volume has no files. Its steps fill this many blocks, and then overwrite them in turn.
pub(super) const BLOCKS: u64 = 1024;
pub(super) const BLOCK_LENGTH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Step {
    Append,
    Create,
    Overwrite,
    Rename,
    Truncate,
    /// Through the descriptor that the writer holds open, if it holds one.
    AppendHeld,
}

pub(super) const ROUND: [Step; 6] =
    [Step::Append, Step::Create, Step::Overwrite, Step::Rename, Step::Truncate, Step::AppendHeld];

/// The round that a step belongs to, and what it does. The first step has the number 0.
pub(super) fn step(number: u64) -> (u64, Step) {
    let length = ROUND.len() as u64;
    (number / length, ROUND[(number % length) as usize])
}

/// The name of a round's file before its rename, and after.
pub(super) fn names(round: u64) -> [String; 2] {
    [format!("{round}.new"), round.to_string()]
}

/// Text that no other ledger, and no other purpose, has.
pub(super) fn text(ledger: &str, purpose: &str, number: u64, length: usize) -> Vec<u8> {
    let digest = Sha256::digest(format!("{ledger} {purpose} {number}"));
    let line: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{number} {line} ").bytes().cycle().take(length).collect()
}

/// A line of the log, without its line break.
pub(super) fn record(ledger: &str, number: u64) -> Vec<u8> {
    text(ledger, "record", number, 72)
}
