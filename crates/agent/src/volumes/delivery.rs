//! How hard a job tries to write its status, which matters while the API server is slow or away.

use std::time::Duration;

use engine::Error;
use runtime::queue::Failure;
use tokio::time::{Instant, sleep, timeout};

/// A view fills up while its copy waits, and the next slice brings newer progress anyway.
const FOR_PROGRESS: Duration = Duration::from_secs(2);
/// A copy that has failed for good begins again, with another pause, if its status does not say so.
const FOR_A_LAST_WORD: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(2);

/// Writes the status of work that has ended with `error`, or with none. Returns whether it is known to be written.
pub(super) async fn deliver<T, E: Failure, Write: Future<Output = Result<T, E>>>(
    error: Option<&Error>,
    write: impl Fn() -> Write,
) -> Result<bool, E> {
    let patience = match error {
        Some(Error::Unfinished { .. }) => return Ok(matches!(timeout(FOR_PROGRESS, write()).await, Ok(Ok(_)))),
        Some(Error::Copy(failure)) if failure.is_final() => FOR_A_LAST_WORD,
        _ => Duration::ZERO,
    };
    let began = Instant::now();
    loop {
        match write().await {
            Ok(_) => return Ok(true),
            Err(error) if error.is_expected() || began.elapsed() >= patience => return Err(error),
            Err(error) => tracing::debug!(%error, "trying again in {RETRY:?}"),
        }
        sleep(RETRY).await;
    }
}

#[cfg(test)]
mod tests {
    use engine::CopyFailure;

    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
    #[error("{self:?}")]
    enum Fault {
        Refused,
        Silent,
        Stale,
    }

    impl Failure for Fault {
        fn is_expected(&self) -> bool {
            *self == Self::Stale
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_neither_holds_up_a_copy_nor_loses_its_last_word() {
        use Fault::*;
        let working = || Some(Error::Unfinished { work: "copying", percent: 1 });
        let failed = || Some(CopyFailure::Corrupt.into());
        for (error, fault, lasts, expected, took) in [
            (working(), Refused, 0, Ok(true), 0),
            (working(), Refused, 60, Ok(false), 0),
            (working(), Silent, 60, Ok(false), 2),
            (failed(), Refused, 60, Ok(true), 60),
            (failed(), Refused, 9000, Err(Refused), 3600),
            (failed(), Stale, 60, Err(Stale), 0),
            (Some(Error::Busy), Refused, 60, Err(Refused), 0),
            (None, Silent, 60, Err(Silent), 30),
        ] {
            let began = Instant::now();
            let write = || async {
                if began.elapsed().as_secs() >= lasts {
                    return Ok(());
                }
                sleep(Duration::from_secs(if fault == Silent { 30 } else { 0 })).await;
                Err(fault)
            };
            let outcome = deliver(error.as_ref(), write).await;
            assert_eq!((outcome, began.elapsed().as_secs()), (expected, took), "{error:?}, {fault} for {lasts} s");
        }
    }
}
