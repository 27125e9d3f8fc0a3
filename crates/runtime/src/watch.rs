//! One watch, which feeds any number of caches. It resumes from its last version only when the API server has
//! ended it on time. After any other end it lists again: etcd may have been restored meanwhile, and a watch from
//! a version that etcd has not reached gets neither events nor an error. kube's own watcher would resume.

use std::time::Duration;

use futures::StreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::collection::{Collection, key_of, parse};

/// Small pages keep the peak of memory low while a large collection is listed.
const PAGE_SIZE: u32 = 100;
/// The API server's own limit on a request.
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// We ask the API server to end each watch after this. kube allows less than 295 s.
const WATCH_LIFE: Duration = Duration::from_secs(290);
/// How far from that a watch may end, and still count as on time.
const TOLERANCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// A key is `name`, or `namespace/name`. An object that is gone or cannot be read is `None`.
pub(crate) enum Change<K> {
    ListBegins,
    Listed(String, Option<K>),
    ListEnds,
    Is(String, Option<K>),
}

impl Change<Value> {
    pub(crate) fn decode<K>(self, decode: fn(Value) -> Option<K>) -> Change<K> {
        match self {
            Self::ListBegins => Change::ListBegins,
            Self::Listed(key, object) => Change::Listed(key, object.and_then(decode)),
            Self::ListEnds => Change::ListEnds,
            Self::Is(key, object) => Change::Is(key, object.and_then(decode)),
        }
    }
}

#[derive(Default, PartialEq)]
pub(crate) struct Selectors {
    pub(crate) labels: Option<String>,
    pub(crate) fields: Option<String>,
    /// A kind that the API server does not know has no objects.
    pub(crate) is_optional: bool,
}

#[derive(Debug, thiserror::Error)]
enum Interruption {
    #[error(transparent)]
    Failed(Box<kube::Error>),
    #[error("the API server did not answer in time")]
    Silent,
    #[error("the API server ended the watch early")]
    CutShort,
}

impl From<kube::Error> for Interruption {
    fn from(error: kube::Error) -> Self {
        Self::Failed(Box::new(error))
    }
}

struct Watch {
    collection: Collection,
    selectors: Selectors,
    tell: Box<dyn FnMut(Change<Value>)>,
    /// The last resource version that we have heard of.
    version: String,
}

/// Runs for ever, and calls `tell` with each change.
pub(crate) async fn follow(collection: Collection, selectors: Selectors, tell: Box<dyn FnMut(Change<Value>)>) {
    let kind = collection.kind.clone();
    let mut watch = Watch { collection, selectors, tell, version: String::new() };
    let mut retry = FIRST_RETRY;
    let mut warned = false;
    loop {
        let mut outcome = watch.list().await;
        let listed = Instant::now();
        if outcome.is_ok() && std::mem::take(&mut warned) {
            tracing::info!(%kind, "watching again");
        }
        let error = loop {
            match outcome {
                Ok(()) => outcome = watch.resume().await,
                Err(error) => break error,
            }
        };
        let is_unknown = matches!(&error, Interruption::Failed(error) if matches!(&**error, kube::Error::Api(status) if status.code == 404));
        let is_absent = is_unknown && watch.selectors.is_optional;
        if is_absent {
            (watch.tell)(Change::ListBegins);
            (watch.tell)(Change::ListEnds);
        }
        if listed.elapsed() > LAST_RETRY {
            retry = FIRST_RETRY;
        }
        // One failure is routine: a watch expired, or a CRD is a moment late.
        if retry > FIRST_RETRY && !is_absent && !std::mem::replace(&mut warned, true) {
            tracing::warn!(%kind, %error, "cannot watch; trying again");
        }
        sleep(retry).await;
        retry = LAST_RETRY.min(retry * 2);
    }
}

impl Watch {
    /// The request names no version, so the answer is etcd's present state.
    async fn list(&mut self) -> Result<(), Interruption> {
        let mut params = ListParams {
            label_selector: self.selectors.labels.clone(),
            field_selector: self.selectors.fields.clone(),
            limit: Some(PAGE_SIZE),
            ..Default::default()
        };
        (self.tell)(Change::ListBegins);
        loop {
            let page =
                timeout(PAGE_DEADLINE, self.collection.page(&params)).await.map_err(|_| Interruption::Silent)??;
            for object in page.items {
                let object = parse(&object)?;
                (self.tell)(Change::Listed(key_of(&object), Some(object)));
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version = page.metadata.resource_version.unwrap_or_default();
                (self.tell)(Change::ListEnds);
                return Ok(());
            }
        }
    }

    /// Follows one watch, and succeeds if the API server ends it on time.
    async fn resume(&mut self) -> Result<(), Interruption> {
        let params = WatchParams {
            label_selector: self.selectors.labels.clone(),
            field_selector: self.selectors.fields.clone(),
            timeout: Some(WATCH_LIFE.as_secs() as u32),
            bookmarks: true,
            ..Default::default()
        };
        let due = Instant::now() + WATCH_LIFE;
        let opened = timeout(PAGE_DEADLINE, self.collection.watch(&params, &self.version)).await;
        let mut events = opened.map_err(|_| Interruption::Silent)??;
        while let Some(event) = timeout_at(due + TOLERANCE, events.next()).await.map_err(|_| Interruption::Silent)? {
            match event? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    self.note_version(&object);
                    (self.tell)(Change::Is(key_of(&object), Some(object)));
                }
                WatchEvent::Deleted(object) => {
                    self.note_version(&object);
                    (self.tell)(Change::Is(key_of(&object), None));
                }
                WatchEvent::Bookmark(bookmark) => self.version = bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            }
        }
        // A process that was suspended sees the end late, whenever it came.
        let is_on_time = (due - TOLERANCE..due + TOLERANCE).contains(&Instant::now());
        if is_on_time { Ok(()) } else { Err(Interruption::CutShort) }
    }

    fn note_version(&mut self, object: &Value) {
        if let Some(version) = object["metadata"]["resourceVersion"].as_str() {
            version.clone_into(&mut self.version);
        }
    }
}
