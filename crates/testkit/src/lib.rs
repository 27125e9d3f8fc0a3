//! What the unit tests of several crates share. It needs neither root nor a cluster; the crate `lab` has those tools.

mod fuzz;

pub use fuzz::fuzz;
use proptest::test_runner::{Config, RngSeed};

/// Has property tests run the same cases every time, so that a failure repeats.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Config::default() }
}
