//! Whose turn it is on the cluster. The tests that share it go first, `crate::AT_ONCE` at a time, and those that
//! need it alone follow. In any other order, the cluster would idle while it empties for each of those.
//! Those go in the order of their scenes' names, so that a test which depends on its predecessor fails in every run.

use std::{
    collections::BTreeSet,
    sync::{Condvar, Mutex},
};

const WRECKED: &str = "not run: a test that had the cluster to itself has failed, and has not put it back in order";

struct Turns {
    waiting_to_share: usize,
    sharing: usize,
    waiting_to_be_alone: BTreeSet<&'static str>,
    is_taken: bool,
    is_wrecked: bool,
}

static TURNS: Mutex<Turns> = Mutex::new(Turns {
    waiting_to_share: 0,
    sharing: 0,
    waiting_to_be_alone: BTreeSet::new(),
    is_taken: false,
    is_wrecked: false,
});
static CHANGED: Condvar = Condvar::new();

/// Dropping it ends the turn.
pub enum Turn {
    Shared,
    Alone,
}

impl Turn {
    pub fn shared() -> Self {
        let mut turns = TURNS.lock().unwrap();
        turns.waiting_to_share += 1;
        let mut turns = CHANGED.wait_while(turns, |turns| turns.is_taken || turns.sharing == crate::AT_ONCE).unwrap();
        turns.waiting_to_share -= 1;
        turns.sharing += 1;
        let is_wrecked = turns.is_wrecked;
        drop(turns);
        Self::Shared.unless(is_wrecked)
    }

    pub fn alone(name: &'static str) -> Self {
        let must_wait = |turns: &mut Turns| {
            let is_behind_another = turns.waiting_to_be_alone.first().is_some_and(|first| *first < name);
            turns.is_taken || turns.sharing > 0 || turns.waiting_to_share > 0 || is_behind_another
        };
        let mut turns = TURNS.lock().unwrap();
        turns.waiting_to_be_alone.insert(name);
        let mut turns = CHANGED.wait_while(turns, must_wait).unwrap();
        turns.waiting_to_be_alone.remove(name);
        turns.is_taken = true;
        let is_wrecked = turns.is_wrecked;
        drop(turns);
        Self::Alone.unless(is_wrecked)
    }

    fn unless(self, is_wrecked: bool) -> Self {
        assert!(!is_wrecked, "{WRECKED}");
        self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut turns = TURNS.lock().unwrap();
        match self {
            Self::Shared => turns.sharing -= 1,
            Self::Alone => {
                turns.is_taken = false;
                turns.is_wrecked |= std::thread::panicking();
            }
        }
        CHANGED.notify_all();
    }
}
