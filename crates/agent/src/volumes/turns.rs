//! Copies take turns, a slice at a time. Each pool has its own turns, so a disk that hangs stops no other's copies.
//! Restores have theirs apart, because any number of them can be under way, and a view that waits runs out of room.

use std::{collections::HashMap, sync::Arc};

use api::local_volume::Location;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More copies at once would only make each slower, and the volumes too.
const PARALLEL_COPIES: usize = 4;

/// What a copy reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reads {
    Volume,
    Snapshot,
}

#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<(Location, Reads), Arc<Semaphore>>>);

impl Turns {
    /// The turn of a copy into `location` lasts until the result is dropped.
    pub(super) async fn take(&self, location: &Location, reads: Reads) -> OwnedSemaphorePermit {
        let new = || Arc::new(Semaphore::new(PARALLEL_COPIES));
        let turns = self.0.lock().entry((location.clone(), reads)).or_insert_with(new).clone();
        turns.acquire_owned().await.expect("nothing closes the semaphore")
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Poll, Waker},
    };

    use super::*;

    #[test]
    fn restores_hold_up_neither_a_view_nor_another_pool() {
        let turns = Turns::default();
        let take = |path: &str, reads| {
            let location = Location::directory(path);
            match pin!(turns.take(&location, reads)).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(turn) => Some(turn),
                Poll::Pending => None,
            }
        };
        let mut restores = Vec::from_iter(std::iter::from_fn(|| take("/p", Reads::Snapshot)).take(100));
        assert_eq!(restores.len(), PARALLEL_COPIES);
        assert!(take("/p", Reads::Volume).is_some());
        assert!(take("/other", Reads::Snapshot).is_some());
        restores.pop();
        assert!(take("/p", Reads::Snapshot).is_some());
    }
}
