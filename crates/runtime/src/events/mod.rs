//! Events, for the object that a user looks at. A job may say the same thing on every run; it is
//! written once, and again before the API server lets it expire. kube's recorder would write it every time.
//! `pace` also holds each object to five Events a minute.

mod pace;

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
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

use self::pace::Pace;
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

fn key_of(object: &ObjectReference) -> String {
    object.uid.clone().unwrap_or_else(|| format!("{:?}/{:?}", object.kind, object.name))
}

pub struct Recorder {
    client: Client,
    component: &'static str,
    /// By [`key_of`] the object.
    paces: Mutex<HashMap<String, Pace>>,
    /// How many have been recorded, by whether they warn and by reason.
    counts: Mutex<BTreeMap<(bool, Cow<'static, str>), u64>>,
}

impl Recorder {
    pub fn new(client: Client, component: &'static str) -> Self {
        Self { client, component, paces: Mutex::default(), counts: Mutex::default() }
    }

    pub fn counts(&self) -> BTreeMap<(bool, Cow<'static, str>), u64> {
        self.counts.lock().clone()
    }

    /// Writes the Event in the background: no job waits for one, or fails with it.
    pub fn record(self: &Arc<Self>, about: ObjectReference, notice: impl Into<Notice>) {
        let mut notice = notice.into();
        // First of all, because a message may quote a tenant's text of any length.
        notice.message.truncate(notice.message.floor_char_boundary(MESSAGE_BYTES));
        let now = Instant::now();
        let mut paces = self.paces.lock();
        // Pruning only before the map would grow keeps the cost of each Event constant.
        if paces.len() == paces.capacity() {
            paces.retain(|_, pace| !pace.is_spent(now));
        }
        let pace = paces.entry(key_of(&about)).or_default();
        if !pace.offer(notice.clone(), now) {
            return;
        }
        *self.counts.lock().entry((notice.warning, notice.reason.clone())).or_default() += 1;
        let ObjectReference { kind, namespace, name, .. } = &about;
        tracing::info!(kind, namespace, name, reason = &*notice.reason, "{}", notice.message);
        self.write_what_is_due(&about, pace);
    }

    /// Notes that the object's warnings of this reason no longer hold, so that the next one is news.
    pub fn forget(&self, about: &ObjectReference, reason: &str) {
        if let Some(pace) = self.paces.lock().get_mut(&key_of(about)) {
            pace.forget_ended(reason);
        }
    }

    fn write_what_is_due(self: &Arc<Self>, about: &ObjectReference, pace: &mut Pace) {
        while let Some(notice) = pace.take(Instant::now()) {
            self.write(about.clone(), notice);
        }
        let Some(turn) = pace.next_turn().filter(|_| !pace.has_timer) else { return };
        pace.has_timer = true;
        let recorder = self.clone();
        let about = about.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(turn).await;
            if let Some(pace) = recorder.paces.lock().get_mut(&key_of(&about)) {
                pace.has_timer = false;
                recorder.write_what_is_due(&about, pace);
            }
        });
    }

    fn write(self: &Arc<Self>, about: ObjectReference, notice: Notice) {
        let name = about.name.clone().unwrap_or_default();
        let gist = notice.gist();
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
                if let Some(pace) = recorder.paces.lock().get_mut(&key_of(&event.involved_object)) {
                    pace.forget_lost(gist);
                }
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
