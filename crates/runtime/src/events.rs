//! Events, for the object that a user looks at. A job may say the same thing on every run; it is
//! written once, and again before the API server lets it expire. kube's recorder would write it every time.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use api::{Problem, problem::CURE};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Client, client::Object};

/// The API server keeps an Event for an hour by default.
pub const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
/// How often a job looks at a lasting problem, so that its Event is renewed before it expires.
pub const RECHECK: Duration = Duration::from_secs(REPEAT_AFTER.as_secs() / 3);
/// The API's limit on an Event's note.
const MESSAGE_BYTES: usize = 1024;

/// For an Event about a cluster-scoped object of which only the name is known.
pub fn reference_to<K: Object>(name: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some(K::api_version(&()).into()),
        kind: Some(K::kind(&()).into()),
        name: Some(name.into()),
        ..Default::default()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: Cow<'static, str>,
    pub message: String,
    pub cure: Option<String>,
}

impl From<Problem> for Notice {
    fn from(problem: Problem) -> Self {
        Self { warning: true, message: problem.to_string(), reason: problem.reason, cure: problem.cure }
    }
}

impl Notice {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: false, reason: reason.into(), message: message.into(), cure: None }
    }

    /// A hash of the message less its sizes, which drift without saying anything new.
    fn gist(&self) -> u64 {
        let words = self.message.split(' ').filter(|word| !word.starts_with(|c: char| c.is_ascii_digit()));
        let mut hasher = DefaultHasher::new();
        words.chain([&*self.reason]).for_each(|word| word.hash(&mut hasher));
        hasher.finish()
    }
}

pub struct Recorder {
    client: Client,
    component: &'static str,
    /// When each warning was last written, by the object's UID and the warning's gist.
    warned: Mutex<HashMap<(Option<String>, u64), Instant>>,
    /// How many have been recorded, by whether they warn and by reason.
    counts: Mutex<BTreeMap<(bool, Cow<'static, str>), u64>>,
}

impl Recorder {
    pub fn new(client: Client, component: &'static str) -> Self {
        Self { client, component, warned: Mutex::default(), counts: Mutex::default() }
    }

    pub fn counts(&self) -> BTreeMap<(bool, Cow<'static, str>), u64> {
        self.counts.lock().clone()
    }

    /// Writes the Event in the background: no job waits for one, or fails with it.
    pub fn record(self: &std::sync::Arc<Self>, about: ObjectReference, notice: impl Into<Notice>) {
        let mut notice = notice.into();
        // First of all, because a message may quote a tenant's text of any length.
        notice.message.truncate(notice.message.floor_char_boundary(MESSAGE_BYTES));
        let key = (about.uid.clone(), notice.gist());
        if notice.warning {
            let mut warned = self.warned.lock();
            if warned.get(&key).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
                return;
            }
            // Pruning only before the map would grow keeps the cost of each warning constant.
            if warned.len() == warned.capacity() {
                warned.retain(|_, at| at.elapsed() < REPEAT_AFTER);
            }
            warned.insert(key.clone(), Instant::now());
        }
        *self.counts.lock().entry((notice.warning, notice.reason.clone())).or_default() += 1;
        let name = about.name.clone().unwrap_or_default();
        tracing::info!(
            kind = about.kind,
            namespace = about.namespace,
            name,
            reason = &*notice.reason,
            "{}",
            notice.message
        );

        let events = self.client.within::<Event>(about.namespace.as_deref().unwrap_or("default"));
        let now = Time(jiff::Timestamp::now());
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{name}-")),
                annotations: notice.cure.map(|cure| [(CURE.into(), cure)].into()),
                ..Default::default()
            },
            involved_object: about,
            type_: Some(if notice.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(notice.reason.into()),
            message: Some(notice.message),
            source: Some(EventSource { component: Some(self.component.into()), host: None }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Default::default()
        };
        let recorder = self.clone();
        tokio::spawn(async move {
            if let Err(error) = events.create(&event).await {
                recorder.warned.lock().remove(&key);
                tracing::debug!(%error, "an Event was lost");
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_size_is_not_news_but_a_new_node_is() {
        let gist = |message| Notice::from(Problem::new("Full", message)).gist();
        assert_eq!(gist("node1 has 20Mi free"), gist("node1 has 1Gi free"));
        assert_ne!(gist("node1 has 20Mi free"), gist("node2 has 20Mi free"));
    }
}
