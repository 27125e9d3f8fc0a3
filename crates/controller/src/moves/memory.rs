//! What the controller remembers of moves beyond their objects. Losing it costs a wait.

use std::{collections::HashMap, time::Duration};

use api::{
    Problem, VolumeReplacement,
    volume_replacement::{RequestRef, Stage},
};
use tokio::time::Instant;

/// The cache has a new replacement well within this, if it was created at all.
const UNTIL_CACHED: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Memory {
    /// Each with the stage that it was in, which is `None` before its admission.
    troubles: HashMap<RequestRef, (Option<Stage>, Problem, Instant)>,
    /// So that no second request gets their claims before the cache has them.
    admitted: Vec<(VolumeReplacement, Instant)>,
}

impl Memory {
    /// What has held the request up without a break in this stage, and for how long.
    pub(super) fn held_up(&self, request: &RequestRef, stage: Option<Stage>) -> Option<(Problem, Duration)> {
        let (_, problem, since) = self.troubles.get(request).filter(|(then, ..)| *then == stage)?;
        Some((problem.clone(), since.elapsed()))
    }

    /// Returns for how long there has been any trouble.
    pub(super) fn note_trouble(
        &mut self,
        request: &RequestRef,
        stage: Option<Stage>,
        problem: Option<&Problem>,
    ) -> Duration {
        let earlier = self.troubles.remove(request).filter(|(then, ..)| *then == stage);
        let since = earlier.map_or_else(Instant::now, |(.., since)| since);
        self.troubles.extend(problem.map(|problem| (request.clone(), (stage, problem.clone(), since))));
        since.elapsed()
    }

    pub(super) fn note_admitted(&mut self, replacement: VolumeReplacement) {
        self.admitted.retain(|(_, at)| at.elapsed() < UNTIL_CACHED);
        self.admitted.push((replacement, Instant::now()));
    }

    pub(super) fn forget_admitted(&mut self, request: &RequestRef) {
        self.admitted.retain(|(replacement, _)| replacement.spec.request != *request);
    }

    pub(super) fn admitted(&self) -> impl Iterator<Item = &VolumeReplacement> {
        self.admitted.iter().filter(|(_, at)| at.elapsed() < UNTIL_CACHED).map(|(replacement, _)| replacement)
    }
}
