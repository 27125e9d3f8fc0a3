//! A lock for each key, so that work on one volume or disk never waits for another's.

use std::{collections::HashSet, hash::Hash, time::Duration};

use parking_lot::{Condvar, Mutex};

use super::Error;

/// Well within the two minutes that kubelet gives a call, so that it hears why.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Locks<K> {
    held: Mutex<HashSet<K>>,
    released: Condvar,
}

pub(crate) struct Guard<'a, K: Eq + Hash> {
    locks: &'a Locks<K>,
    key: K,
}

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self { held: Mutex::new(HashSet::new()), released: Condvar::new() }
    }
}

impl<K: Clone + Eq + Hash> Locks<K> {
    pub(crate) fn lock(&self, key: &K) -> Result<Guard<'_, K>, Error> {
        let mut held = self.held.lock();
        self.released.wait_while_for(&mut held, |held| held.contains(key), PATIENCE);
        if held.insert(key.clone()) { Ok(Guard { locks: self, key: key.clone() }) } else { Err(Error::Busy) }
    }
}

impl<K: Eq + Hash> Drop for Guard<'_, K> {
    fn drop(&mut self) {
        self.locks.held.lock().remove(&self.key);
        self.locks.released.notify_all();
    }
}
