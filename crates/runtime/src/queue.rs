//! A queue of keys. One job runs for a key at a time, keys that are added meanwhile merge into one
//! more run, and a job that is stuck gives up its place so that it delays no other. kube's
//! controller has neither that, nor keys that are not objects.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fmt::{Debug, Display},
    hash::Hash,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    task::AbortHandle,
    time::{Instant, sleep_until, timeout},
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Healthy jobs take milliseconds. After this long, one no longer counts against the limit.
const SLOW: Duration = Duration::from_secs(2);

pub trait Key: Clone + Debug + Eq + Hash + Send + Sync + 'static {}
impl<K: Clone + Debug + Eq + Hash + Send + Sync + 'static> Key for K {}

/// Why a job must run again.
pub trait Failure: Display + Send {
    /// An expected failure is not worth a warning.
    fn is_expected(&self) -> bool;
}

impl Failure for crate::ApiError {
    fn is_expected(&self) -> bool {
        self.is_stale()
    }
}

pub struct Queue<K>(Arc<Shared<K>>);

struct Shared<K> {
    state: Mutex<State<K>>,
    wake: Notify,
}

struct State<K> {
    /// Keys that are wanted and not running, oldest first.
    ready: VecDeque<K>,
    wanted: HashSet<K>,
    running: HashSet<K>,
    timers: HashMap<K, (Instant, AbortHandle)>,
    /// For each job that failed last time: the pause after that, and the last warning about it.
    retries: HashMap<K, (Duration, String)>,
}

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        let state = State {
            ready: VecDeque::new(),
            wanted: HashSet::new(),
            running: HashSet::new(),
            timers: HashMap::new(),
            retries: HashMap::new(),
        };
        Self(Arc::new(Shared { state: Mutex::new(state), wake: Notify::new() }))
    }
}

impl<K: Key> Queue<K> {
    pub fn add(&self, key: K) {
        let mut state = self.0.state.lock();
        if state.wanted.insert(key.clone()) && !state.running.contains(&key) {
            state.ready.push_back(key);
            self.0.wake.notify_one();
        }
    }

    /// Runs the key's job within `delay`. Any earlier run cancels the timer, so a job that wants one
    /// asks for it on every run.
    pub fn add_within(&self, key: K, delay: Duration) {
        if delay.is_zero() {
            return self.add(key);
        }
        let due = Instant::now() + delay;
        let mut state = self.0.state.lock();
        if state.timers.get(&key).is_some_and(|(earlier, _)| *earlier <= due) {
            return;
        }
        let queue = self.clone();
        let later = key.clone();
        let timer = tokio::spawn(async move {
            sleep_until(due).await;
            queue.add(later);
        });
        if let Some((_, replaced)) = state.timers.insert(key, (due, timer.abort_handle())) {
            replaced.abort();
        }
    }

    /// Runs jobs for ever, `limit` at a time. One that fails runs again after a growing delay.
    /// Dropping this ends the jobs too.
    pub async fn run<Job, E>(&self, limit: usize, start: impl Fn(K) -> Job)
    where
        Job: Future<Output = Result<(), E>> + Send + 'static,
        E: Failure,
    {
        let places = Arc::new(Semaphore::new(limit));
        let mut jobs = tokio::task::JoinSet::new();
        while let Ok(place) = places.clone().acquire_owned().await {
            let key = self.next().await;
            let queue = self.clone();
            let job = start(key.clone());
            while jobs.try_join_next().is_some() {}
            jobs.spawn(async move {
                let mut job = pin!(job);
                let prompt = timeout(SLOW, &mut job).await;
                drop(place);
                let outcome = match prompt {
                    Ok(outcome) => outcome,
                    Err(_) => job.await,
                };
                queue.finish(key, outcome);
            });
        }
    }

    async fn next(&self) -> K {
        loop {
            if let Some(key) = self.take() {
                return key;
            }
            self.0.wake.notified().await;
        }
    }

    fn take(&self) -> Option<K> {
        let mut state = self.0.state.lock();
        let key = state.ready.pop_front()?;
        state.wanted.remove(&key);
        state.running.insert(key.clone());
        if let Some((_, timer)) = state.timers.remove(&key) {
            timer.abort();
        }
        Some(key)
    }

    fn finish(&self, key: K, outcome: Result<(), impl Failure>) {
        let mut state = self.0.state.lock();
        state.running.remove(&key);
        if state.wanted.contains(&key) {
            state.ready.push_back(key.clone());
            self.0.wake.notify_one();
        }
        let last_retry = state.retries.remove(&key);
        let Err(error) = outcome else { return };
        let (retry, warned) =
            last_retry.map_or((FIRST_RETRY, String::new()), |(last, warned)| (LAST_RETRY.min(last * 2), warned));
        let warning = if error.is_expected() && retry < LAST_RETRY { warned.clone() } else { error.to_string() };
        if warning == warned {
            tracing::debug!(job = ?key, %error, "trying again in {retry:?}");
        } else {
            tracing::warn!(job = ?key, %error, "a job has failed, and is tried until it succeeds");
        }
        state.retries.insert(key.clone(), (retry, warning));
        drop(state);
        self.add_within(key, retry);
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::mpsc, time::sleep};

    use super::*;

    impl Failure for &'static str {
        fn is_expected(&self) -> bool {
            true
        }
    }

    /// Serves a queue on the paused clock, and returns each run's key and start in milliseconds.
    async fn runs(queue: Queue<&'static str>) -> Vec<(&'static str, u128)> {
        let (log, mut logged) = mpsc::unbounded_channel();
        let start = Instant::now();
        let serve = queue.run(1, |key| {
            log.send((key, start.elapsed().as_millis())).unwrap();
            async move {
                match key {
                    "stuck" => std::future::pending().await,
                    "fails" => return Err("broken"),
                    _ => sleep(Duration::from_millis(10)).await,
                }
                Ok(())
            }
        });
        timeout(Duration::from_secs(3), serve).await.unwrap_err();
        std::iter::from_fn(|| logged.try_recv().ok()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn keys_added_during_a_run_merge_into_one_more() {
        let queue = Queue::default();
        queue.add("a");
        let adder = queue.clone();
        tokio::spawn(async move {
            sleep(Duration::from_millis(5)).await;
            (0..3).for_each(|_| adder.add("a"));
        });
        assert_eq!(runs(queue).await, [("a", 0), ("a", 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_job_gives_up_its_place_but_keeps_its_key() {
        let queue = Queue::default();
        queue.add("stuck");
        queue.add("b");
        let adder = queue.clone();
        tokio::spawn(async move {
            sleep(Duration::from_millis(5)).await;
            adder.add("stuck");
        });
        assert_eq!(runs(queue).await, [("stuck", 0), ("b", 2000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_job_backs_off() {
        let queue = Queue::default();
        queue.add("fails");
        let times: Vec<_> = runs(queue).await.iter().map(|run| run.1).collect();
        assert_eq!(times, [0, 100, 300, 700, 1500]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_earliest_timer_wins() {
        let queue = Queue::default();
        for delay in [500, 200, 900] {
            queue.add_within("a", Duration::from_millis(delay));
        }
        assert_eq!(runs(queue).await, [("a", 200)]);
    }
}
