//! A lock for each key, so that work on one volume or disk never waits for another's.

use std::{collections::HashSet, hash::Hash, time::Duration};

use parking_lot::{Condvar, Mutex};

use super::Error;

/// Well within the two minutes that kubelet gives a call, so that it hears why.
const PATIENCE: Duration = Duration::from_secs(30);
/// A burst of claims queues for one disk. The controller, like kubelet, waits two minutes for each.
const PATIENCE_IN_A_QUEUE: Duration = Duration::from_secs(110);

pub struct Locks<K> {
    held: Mutex<HashSet<K>>,
    released: Condvar,
    patience: Duration,
}

pub struct Guard<'a, K: Eq + Hash> {
    locks: &'a Locks<K>,
    key: K,
}

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self { held: Mutex::default(), released: Condvar::new(), patience: PATIENCE }
    }
}

impl<K: Clone + Eq + Hash> Locks<K> {
    /// For keys that many volumes share.
    pub fn with_queues() -> Self {
        Self { patience: PATIENCE_IN_A_QUEUE, ..Self::default() }
    }

    pub fn lock(&self, key: &K) -> Result<Guard<'_, K>, Error> {
        let mut held = self.held.lock();
        self.released.wait_while_for(&mut held, |held| held.contains(key), self.patience);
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
        let locks = Locks { patience: Duration::ZERO, ..Locks::default() };
        let first = locks.lock(&1).unwrap();
        assert!(matches!(locks.lock(&1), Err(Error::Busy)));
        assert!(locks.lock(&2).is_ok());
        drop(first);
        assert!(locks.lock(&1).is_ok());
    }

    #[test]
    fn everyone_in_a_queue_gets_a_turn_alone() {
        let (locks, turns) = (Locks::with_queues(), Mutex::new(0));
        let take_a_turn = || {
            let _turn = locks.lock(&()).unwrap();
            let mut turns = turns.try_lock().expect("no other holder");
            std::thread::yield_now();
            *turns += 1;
        };
        std::thread::scope(|threads| (0..50).for_each(|_| drop(threads.spawn(take_a_turn))));
        assert_eq!(turns.into_inner(), 50);
    }
}
