//! A lock for each key, so that work on one volume or disk never waits for another's.
//! A wait has a limit, so a hung disk turns into an error and does not collect threads.

use std::{collections::HashSet, hash::Hash, time::Duration};

use parking_lot::{Condvar, Mutex};

use crate::Error;

/// Well within the two minutes that kubelet gives a call, so that kubelet hears why the call failed.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A burst of claims queues for one disk. The controller, like kubelet, waits two minutes for each.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(110);

pub struct Locks<K> {
    held: Mutex<HashSet<K>>,
    released: Condvar,
    timeout: Duration,
}

pub struct Guard<'a, K: Eq + Hash> {
    locks: &'a Locks<K>,
    key: K,
}

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self { held: Mutex::default(), released: Condvar::new(), timeout: TIMEOUT }
    }
}

impl<K: Clone + Eq + Hash> Locks<K> {
    /// For keys that many volumes share.
    pub fn with_queues() -> Self {
        Self { timeout: QUEUE_TIMEOUT, ..Self::default() }
    }

    pub fn lock(&self, key: &K) -> Result<Guard<'_, K>, Error> {
        let mut held = self.held.lock();
        self.released.wait_while_for(&mut held, |held| held.contains(key), self.timeout);
        if !held.insert(key.clone()) {
            return Err(Error::Busy);
        }
        Ok(Guard { locks: self, key: key.clone() })
    }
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
    fn a_key_is_refused_only_while_it_is_held() {
        let locks = Locks { timeout: Duration::ZERO, ..Locks::default() };
        let first = locks.lock(&1).unwrap();
        assert!(matches!(locks.lock(&1), Err(Error::Busy)));
        assert!(locks.lock(&2).is_ok());
        drop(first);
        assert!(locks.lock(&1).is_ok());
    }

    #[test]
    fn everyone_in_a_queue_gets_a_turn_alone() {
        let locks = Locks::with_queues();
        let turns = Mutex::new(0);
        let take_a_turn = || {
            let _turn = locks.lock(&()).unwrap();
            let mut turns = turns.try_lock().expect("no other thread has the lock");
            std::thread::yield_now();
            *turns += 1;
        };
        std::thread::scope(|threads| (0..50).for_each(|_| drop(threads.spawn(take_a_turn))));
        assert_eq!(turns.into_inner(), 50);
    }
}
