//! The engine does long work in slices, and a CSI call returns when the last one is done.

use std::{thread::sleep, time::Duration};

use api::VolumeId;
use engine::{Engine, Error};

const AFTER_ANOTHER_COPY: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(10);

pub(super) fn run_all_slices<T>(mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match work() {
            Err(Error::Unfinished { .. }) => {}
            Err(Error::AwaitsCopy) => sleep(AFTER_ANOTHER_COPY),
            outcome => return outcome,
        }
    }
}

/// The same for a copy into `id`. A caller that gets an error may never come back, so a step that fails with the
/// view open is repeated until the engine gives the copy up.
pub(super) fn run_copy<T>(engine: &Engine, id: &VolumeId, work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    repeat_while(|| engine.has_view(id), AFTER_A_FAILURE, work)
}

fn repeat_while<T>(
    has_view: impl Fn() -> bool,
    wait: Duration,
    mut work: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    for _ in 1..engine::MOST_FAILURES {
        match run_all_slices(&mut work) {
            // Another call has the copy.
            Err(Error::Busy) => return Err(Error::Busy),
            Err(_) if has_view() => sleep(wait),
            outcome => return outcome,
        }
    }
    run_all_slices(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_step_is_repeated_only_while_its_view_is_open_and_nobody_else_has_it() {
        let failure: fn() -> Error = || Error::NothingAt("/p".into());
        for (has_view, error, expected) in
            [(true, failure, engine::MOST_FAILURES), (false, failure, 1), (true, || Error::Busy, 1)]
        {
            let mut steps = 0;
            let step = || {
                steps += 1;
                Err::<(), _>(error())
            };
            assert!(repeat_while(|| has_view, Duration::ZERO, step).is_err());
            assert_eq!(steps, expected);
        }
    }
}
