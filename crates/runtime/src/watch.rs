//! One watch, which feeds any number of caches. It starts again after each failure.

use std::{pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Resource,
    runtime::watcher::{Config, Event, watcher},
};

use crate::client::{Object, Objects, readable};

/// Small pages keep the peak of memory low while a large collection is listed.
const PAGE_SIZE: u32 = 100;
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// A key is `name`, or `namespace/name`. An object that is gone or cannot be read is `None`.
pub enum Change<K> {
    ListBegins,
    Listed(String, Option<K>),
    ListEnds,
    Is(String, Option<K>),
}

pub type Feed<'a, K> = Box<dyn FnMut(&Change<K>) + 'a>;

/// Runs for ever.
pub async fn follow<K: Object>(objects: Objects<K>, filter: Config, mut feeds: Vec<Feed<'_, K>>) {
    let (kind, mut events) = (K::kind(&()), pin!(watcher(objects.guarded(), filter.page_size(PAGE_SIZE))));
    let (mut retry, mut warned) = (FIRST_RETRY, false);
    while let Some(event) = events.next().await {
        let change = match event {
            Ok(Event::Init) => Change::ListBegins,
            Ok(Event::InitApply(object)) => Change::Listed(key_of(&object), readable(object)),
            Ok(Event::InitDone) => Change::ListEnds,
            Ok(Event::Apply(object)) => Change::Is(key_of(&object), readable(object)),
            Ok(Event::Delete(object)) => Change::Is(key_of(&object), None),
            Err(error) => {
                // One failure is routine: a watch expired, or a CRD is a moment late.
                if retry > FIRST_RETRY && !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%kind, %error, "cannot watch; trying again");
                }
                tokio::time::sleep(retry).await;
                retry = LAST_RETRY.min(retry * 2);
                continue;
            }
        };
        // A list begins before the API server has answered anything.
        if matches!(change, Change::ListEnds | Change::Is(..)) {
            retry = FIRST_RETRY;
            if std::mem::take(&mut warned) {
                tracing::info!(%kind, "watching again");
            }
        }
        feeds.iter_mut().for_each(|feed| feed(&change));
    }
}

fn key_of(object: &impl Resource) -> String {
    let (meta, name) = (object.meta(), object.meta().name.as_deref().unwrap_or_default());
    meta.namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}
