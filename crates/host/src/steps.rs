//! Lets the crash tests stop the program between any two steps. Every call to the system names its step for
//! the error that it may meet, so a new call is covered without anyone thinking of it.

use std::sync::OnceLock;

/// The steps that begin like this change nothing that outlives the process.
const READ_ONLY_STEPS: [&str; 14] = [
    "open ", "examine ", "read ", "list ", "measure ", "find ", "resolve ", "look ", "watch ", "enter ", "copy ",
    "run lvs", "run vgs", "run pvs",
];

static OBSERVER: OnceLock<fn(&str)> = OnceLock::new();

/// Has `observer` called after each step that may have changed something, for the rest of the process.
pub fn observe(observer: fn(&str)) {
    OBSERVER.get_or_init(|| observer);
}

pub(crate) fn passed(step: impl FnOnce() -> String) {
    if let Some(observer) = OBSERVER.get() {
        let step = step();
        if !READ_ONLY_STEPS.iter().any(|start| step.starts_with(start)) {
            observer(&step);
        }
    }
}

/// The step without the ids and numbers that differ from one attempt to the next.
pub fn outline(step: &str) -> String {
    let words = step
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| word.len() != 4 || !word.chars().all(|c| c.is_ascii_hexdigit()));
    Vec::from_iter(words.filter(|word| !word.is_empty() && !word.contains(|c: char| c.is_ascii_digit()))).join(" ")
}
