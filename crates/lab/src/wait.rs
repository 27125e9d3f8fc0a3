//! Waiting for a condition, by polling it until a deadline. An error from the condition means
//! "not yet", and the last one explains a timeout.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

/// Covers kubelet's longest pause between two attempts at a mount, 2 min 2 s, with room to spare.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

/// Pauses double between these bounds. Many probes start a process.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Polls `probe` for up to three minutes, until it returns a value.
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_within(PATIENCE, what, probe)
}

/// The same for a condition that has no value.
pub fn wait_until(what: &str, mut is_met: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(if is_met()? { Some(()) } else { None }))
}

/// Polls `probe` for up to `limit`, until it returns a value.
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    let mut last_error = None;
    loop {
        match probe() {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => {}
            Err(error) => last_error = Some(error),
        }
        if start.elapsed() >= limit {
            let cause = last_error.map_or(String::new(), |e| format!("; last error: {e:#}"));
            return Err(anyhow!("waited {limit:?} for {what}{cause}"));
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_means_not_yet() {
        let mut answers = [Err(anyhow!("early")), Ok(None), Ok(Some(7))].into_iter();
        assert_eq!(wait_for("seven", || answers.next().unwrap()).unwrap(), 7);
    }

    #[test]
    fn a_timeout_reports_the_last_error() {
        let result = wait_within::<()>(Duration::ZERO, "rain", || Err(anyhow!("dry")));
        let message = result.unwrap_err().to_string();
        assert_eq!(message, "waited 0ns for rain; last error: dry");
    }
}
