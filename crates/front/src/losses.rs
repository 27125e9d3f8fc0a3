//! The files that could not be kept, until their claims have been told.

use std::{
    collections::VecDeque,
    path::Path,
    time::{Duration, Instant},
};

use api::node_remotes::{CLAIM_DEPTH, Loss, LostFile};

/// Long enough for an agent or a controller that restarts.
const LISTED_FOR: Duration = Duration::from_secs(600);
const MOST_LISTED: usize = 50;
/// So that one tenant's losses do not hide another's.
const MOST_IN_A_CLAIM: usize = 5;

#[derive(Default)]
pub(crate) struct Losses {
    pub(crate) count: u32,
    latest: VecDeque<(Instant, LostFile)>,
}

fn claim_of(path: &Path) -> Vec<&std::ffi::OsStr> {
    path.parent().into_iter().flatten().take(CLAIM_DEPTH).collect()
}

impl Losses {
    pub(crate) fn add(&mut self, path: &Path, cause: Loss, now: Instant) {
        self.count += 1;
        self.latest.push_back((now, LostFile { path: path.to_string_lossy().into_owned(), cause }));
        let is_neighbour = |(_, file): &(Instant, LostFile)| claim_of(file.path.as_ref()) == claim_of(path);
        if self.latest.iter().filter(|entry| is_neighbour(entry)).count() > MOST_IN_A_CLAIM
            && let Some(oldest) = self.latest.iter().position(is_neighbour)
        {
            self.latest.remove(oldest);
        }
        if self.latest.len() > MOST_LISTED {
            self.latest.pop_front();
        }
    }

    pub(crate) fn listed(&self, now: Instant) -> Vec<LostFile> {
        self.latest.iter().filter(|(at, _)| now - *at < LISTED_FOR).map(|(_, file)| file.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_losses_in_one_claim_hide_none_in_another_and_all_are_listed_only_for_a_time() {
        let now = Instant::now();
        let mut losses = Losses::default();
        losses.add("quiet/file".as_ref(), Loss::Replaced, now);
        for number in 0..100 {
            losses.add(format!("busy/{number}").as_ref(), Loss::TooLarge, now);
        }
        let paths = Vec::from_iter(losses.listed(now).into_iter().map(|file| file.path));
        assert_eq!(paths, ["quiet/file", "busy/95", "busy/96", "busy/97", "busy/98", "busy/99"]);
        assert_eq!((losses.count, losses.listed(now + LISTED_FOR).len()), (101, 0));
    }
}
