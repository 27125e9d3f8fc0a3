//! Following collections of the API server.

use std::{
    collections::HashMap,
    io::BufRead,
    sync::{Arc, Condvar, Mutex, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use lab::Api;
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(300);
const WORKERS: usize = 8;

/// Calls `each` with the type and the object of every change to a collection, until the cluster or we end.
fn follow(api: &Api, path: &str, mut each: impl FnMut(&str, Value) + Send + 'static) -> Result<()> {
    let api = api.clone();
    let path = format!("{path}?watch=1");
    let mut stream = api.stream(&path)?;
    std::thread::spawn(move || {
        loop {
            for mut event in
                stream.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str::<Value>(&line).ok())
            {
                let object = event["object"].take();
                each(event["type"].as_str().unwrap_or_default(), object);
            }
            // The API server drops a watcher that falls behind. A new watch begins with all objects.
            let Ok(again) = api.stream(&path) else { break };
            stream = again;
        }
    });
    Ok(())
}

/// Answers each object for which `plan` returns a request. It must be harmless to repeat or to fail.
pub fn react(
    api: &Api,
    path: &str,
    mut plan: impl FnMut(&Value) -> Option<(&'static str, String, Value)> + Send + 'static,
) -> Result<()> {
    let (requests, inbox) = mpsc::channel::<(&str, String, Value)>();
    let inbox = Arc::new(Mutex::new(inbox));
    for (api, inbox) in std::iter::repeat_n((api.clone(), inbox), WORKERS) {
        let next = move || inbox.lock().ok()?.recv().ok();
        std::thread::spawn(move || {
            std::iter::from_fn(next).for_each(|(method, path, body)| drop(api.call(method, &path, &body)))
        });
    }
    follow(api, path, move |kind, object| {
        if let Some(request) = (kind != "DELETED").then(|| plan(&object)).flatten() {
            let _ = requests.send(request);
        }
    })
}

/// When each object of a collection first had each phase and each true condition, or was `DELETED`.
pub struct Timeline(Arc<(Mutex<Firsts>, Condvar)>);

type Firsts = HashMap<(String, String), Instant>;

impl Timeline {
    pub fn of(api: &Api, path: &str) -> Result<Self> {
        let shared = Arc::new((Mutex::new(Firsts::new()), Condvar::new()));
        let timeline = Self(shared.clone());
        follow(api, path, move |kind, object| {
            let now = Instant::now();
            let status = &object["status"];
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            let conditions =
                status["conditions"].as_array().into_iter().flatten().filter(|found| found["status"] == "True");
            let states =
                conditions.filter_map(|found| found["type"].as_str()).chain(status["phase"].as_str()).chain([kind]);
            if let Ok(mut firsts) = shared.0.lock() {
                for state in states {
                    firsts.entry((name.into(), state.into())).or_insert(now);
                }
            }
            shared.1.notify_all();
        })?;
        Ok(timeline)
    }

    /// When the last of these objects reached the state.
    pub fn last(&self, names: &[String], state: &str) -> Result<Instant> {
        let mut last = None;
        for key in names.iter().map(|name| (name.clone(), state.to_owned())) {
            let firsts = self.0.0.lock().map_err(|_| anyhow!("a watch has failed"))?;
            let waited = self.0.1.wait_timeout_while(firsts, PATIENCE, |firsts| !firsts.contains_key(&key));
            let reached = waited.ok().and_then(|(firsts, _)| firsts.get(&key).copied());
            last = last.max(Some(reached.with_context(|| format!("{} was not {state} after {PATIENCE:?}", key.0))?));
        }
        last.context("no objects")
    }
}
