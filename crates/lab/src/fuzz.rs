//! A fuzzer for parsers. It mutates valid inputs, and keeps some of the mutants that are still valid, so that it
//! wanders ever further from where it began. It is not guided by coverage.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use fastrand::Rng;
use proptest::test_runner::{Config, RngSeed};

/// Set it to fuzz for that long from a fresh seed. Otherwise the same few cases run every time.
pub const FUZZ_SECONDS: &str = "MOUNTWRIGHT_FUZZ_SECONDS";
const QUICK_CASES: usize = 3000;
const KEPT: usize = 500;
const LONGEST: usize = 4096;
const TOKENS: [&str; 24] = [
    "0",
    "1",
    "2",
    "-1",
    "18446744073709551615",
    "4294967296",
    "1e999",
    ".",
    "/",
    "..",
    " ",
    "\n",
    "\\",
    "\"",
    ",",
    ":",
    "- ",
    "null",
    "[",
    "{",
    "&a ",
    "*a",
    "\u{feff}",
    "é",
];

/// `parse` returns `Some` for input that it accepts, and panics if that breaks one of its rules.
///
/// # Panics
/// With the input, if `parse` does. Also if it accepts all mutants or none, because then nothing is tested.
pub fn fuzz<T>(valid: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> Option<T>) {
    let span =
        std::env::var(FUZZ_SECONDS).ok().map(|text| Duration::from_secs(text.parse().expect("a number of seconds")));
    let (mut rng, began) = (span.map_or(Rng::with_seed(1), |_| Rng::new()), Instant::now());
    let mut corpus = Vec::from_iter(valid.iter().map(|input| input.as_ref().to_vec()));
    let (mut cases, mut accepted) = (0, 0);
    while span.map_or(cases < QUICK_CASES, |span| began.elapsed() < span) {
        let mut input = corpus[rng.usize(..corpus.len())].clone();
        (0..rng.usize(1..4)).for_each(|_| mutate(&mut input, &corpus, &mut rng));
        input.truncate(LONGEST);
        let outcome = catch_unwind(AssertUnwindSafe(|| parse(&input).is_some()));
        cases += 1;
        if outcome.unwrap_or_else(|_| panic!("on the input b\"{}\"", input.escape_ascii())) {
            accepted += 1;
            if corpus.len() == KEPT {
                corpus.swap_remove(rng.usize(valid.len()..KEPT));
            }
            corpus.push(input);
        }
    }
    println!("{}: {cases} cases, of which {accepted} were accepted", std::thread::current().name().unwrap_or_default());
    assert!((1..cases).contains(&accepted));
}

fn mutate(input: &mut Vec<u8>, corpus: &[Vec<u8>], rng: &mut Rng) {
    let span = |length: usize, rng: &mut Rng| {
        let (start, most) = (rng.usize(..=length), [1, 1, 4, 64][rng.usize(..4)]);
        start..length.min(start + rng.usize(..=most))
    };
    let (replaced, donor) = (span(input.len(), rng), &corpus[rng.usize(..corpus.len())]);
    let replacement = match rng.usize(..4) {
        0 => Vec::new(),
        1 => vec![rng.u8(..)],
        2 => TOKENS[rng.usize(..TOKENS.len())].into(),
        _ => donor[span(donor.len(), rng)].into(),
    };
    input.splice(replaced, replacement);
}

/// Has property tests run the same cases every time, so that a failure repeats.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Config::default() }
}
