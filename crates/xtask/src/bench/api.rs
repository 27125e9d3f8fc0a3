//! The API server, through `kubectl proxy`. Starting kubectl for each call would cost more than what is timed.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Child, Cluster, wait_for};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(300);
const WORKERS: usize = 8;

#[derive(Clone)]
pub struct Api(PathBuf);

impl Api {
    /// It works for as long as the child lives.
    pub fn start(cluster: &Cluster) -> Result<(Self, Child)> {
        let socket = cluster.dir().join(format!("bench-{}.sock", std::process::id()));
        let proxy = cluster.command("kubectl").args(["proxy", "--unix-socket"]).arg(&socket).spawn()?;
        wait_for("the proxy", || Ok(Some(UnixStream::connect(&socket)?)))?;
        Ok((Self(socket), proxy))
    }

    /// In HTTP/1.0 a body is simply all that follows its headers.
    fn open(&self, method: &str, path: &str, body: &Value) -> Result<BufReader<UnixStream>> {
        let (mut stream, body) =
            (UnixStream::connect(&self.0)?, if body.is_null() { String::new() } else { body.to_string() });
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let head = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}",
            body.len()
        );
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let mut reply = BufReader::new(stream);
        let head = Vec::from_iter((&mut reply).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let succeeded = head.first().and_then(|line| line.split(' ').nth(1)).is_some_and(|code| code.starts_with('2'));
        ensure!(succeeded, "{method} {path}: {}", std::io::read_to_string(reply)?);
        Ok(reply)
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_reader(self.open(method, path, body)?)?)
    }

    /// Calls `each` with the type and the object of every change to a collection, until the proxy ends.
    fn follow(&self, path: &str, mut each: impl FnMut(&str, Value) + Send + 'static) -> Result<()> {
        let (api, path) = (self.clone(), format!("{path}?watch=1"));
        let mut stream = api.open("GET", &path, &Value::Null)?;
        std::thread::spawn(move || {
            loop {
                for mut event in
                    stream.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str::<Value>(&line).ok())
                {
                    let object = event["object"].take();
                    each(event["type"].as_str().unwrap_or_default(), object);
                }
                // The API server drops a watcher that falls behind. A new watch begins with all objects.
                let Ok(again) = api.open("GET", &path, &Value::Null) else { break };
                stream = again;
            }
        });
        Ok(())
    }

    /// Answers each object for which `plan` returns a request. It must be harmless to repeat or to fail.
    pub fn react(
        &self,
        path: &str,
        mut plan: impl FnMut(&Value) -> Option<(&'static str, String, Value)> + Send + 'static,
    ) -> Result<()> {
        let (requests, inbox) = mpsc::channel::<(&str, String, Value)>();
        let inbox = Arc::new(Mutex::new(inbox));
        for (api, inbox) in std::iter::repeat_n((self.clone(), inbox), WORKERS) {
            let next = move || inbox.lock().ok()?.recv().ok();
            std::thread::spawn(move || {
                std::iter::from_fn(next).for_each(|(method, path, body)| drop(api.call(method, &path, &body)))
            });
        }
        self.follow(path, move |kind, object| {
            if let Some(request) = (kind != "DELETED").then(|| plan(&object)).flatten() {
                let _ = requests.send(request);
            }
        })
    }
}

/// When each object of a collection first had each phase and each true condition, or was `DELETED`.
pub struct Timeline(Arc<(Mutex<Firsts>, Condvar)>);

type Firsts = HashMap<(String, String), Instant>;

impl Timeline {
    pub fn of(api: &Api, path: &str) -> Result<Self> {
        let shared = Arc::new((Mutex::new(Firsts::new()), Condvar::new()));
        let timeline = Self(shared.clone());
        api.follow(path, move |kind, object| {
            let (now, status, name) =
                (Instant::now(), &object["status"], object["metadata"]["name"].as_str().unwrap_or_default());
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
