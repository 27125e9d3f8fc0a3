//! A lock for each key, so that work on one volume or disk never waits for another's.

use std::{
    collections::HashMap,
    hash::Hash,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::Error;

/// Well within the two minutes that kubelet gives a call, so that it hears why.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Locks<K> {
    /// Since when each key's present holder has had it.
    held: Mutex<HashMap<K, Instant>>,
    released: Condvar,
}

pub(crate) struct Guard<'a, K: Eq + Hash> {
    locks: &'a Locks<K>,
    key: K,
}

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self { held: Mutex::default(), released: Condvar::new() }
    }
}

impl<K: Clone + Eq + Hash> Locks<K> {
    pub(crate) fn lock(&self, key: &K) -> Result<Guard<'_, K>, Error> {
        let (mut held, arrived) = (self.held.lock(), Instant::now());
        while let Some(since) = held.get(key) {
            let left = patience_left(arrived, *since, Instant::now()).ok_or(Error::Busy)?;
            self.released.wait_for(&mut held, left);
        }
        held.insert(key.clone(), Instant::now());
        Ok(Guard { locks: self, key: key.clone() })
    }
}

/// Only one holder that is stuck ends the waiting. A long queue that moves, as in a burst of claims, does not.
fn patience_left(arrived: Instant, held_since: Instant, now: Instant) -> Option<Duration> {
    (arrived.max(held_since) + PATIENCE).checked_duration_since(now)
}

impl<K: Eq + Hash> Drop for Guard<'_, K> {
    fn drop(&mut self) {
        self.locks.held.lock().remove(&self.key);
        self.locks.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_holder_gets_the_whole_patience() {
        let start = Instant::now();
        let left = |seconds: [u64; 3]| {
            let [arrived, held_since, now] = seconds.map(|second| start + Duration::from_secs(second));
            patience_left(arrived, held_since, now).map(|left| left.as_secs())
        };
        assert_eq!([[0, 0, 31], [0, 95, 100], [100, 0, 101]].map(left), [None, Some(25), Some(29)]);
    }
}
