//! Collects the caches and the workers that features ask for, and then runs them. No job starts before
//! every cache is full, because a job would take a cache that is still filling for the truth.

use std::{any::Any, marker::PhantomData, sync::Arc};

use futures::future::{LocalBoxFuture, join_all};
use k8s_openapi::NamespaceResourceScope;

use crate::{
    Cache, Cached, Client, Queue,
    cache::Feed,
    client::{Object, readable},
    collection::key_of,
    queue::{Failure, Key},
    watch::{self, Change, Selectors},
};

/// The objects of one kind that a cache follows. Caches with equal selections share one watch.
pub struct Selection<K> {
    namespace: Option<String>,
    selectors: Selectors,
    kind: PhantomData<K>,
}

impl<K: Object> Selection<K> {
    /// Objects of a cluster-scoped kind, or of every namespace.
    pub fn all() -> Self {
        Self { namespace: None, selectors: Selectors::default(), kind: PhantomData }
    }

    pub fn within(namespace: &str) -> Self
    where
        K: Object<Scope = NamespaceResourceScope>,
    {
        Self { namespace: Some(namespace.into()), ..Self::all() }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { selectors: Selectors { labels: Some(selector.into()), ..self.selectors }, ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { selectors: Selectors { fields: Some(selector.into()), ..self.selectors }, ..self }
    }

    /// For a kind that is not ours, whose CRD may be absent. Then it has no objects, until the CRD comes.
    pub fn optional(self) -> Self {
        Self { selectors: Selectors { is_optional: true, ..self.selectors }, ..self }
    }

    fn equals(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.selectors == other.selectors
    }
}

struct Watch<K: 'static> {
    selection: Selection<K>,
    feeds: Vec<Feed<K>>,
}

trait AnyWatch: Any {
    fn run(self: Box<Self>, client: &Client) -> LocalBoxFuture<'static, ()>;
}

impl<K: Object> AnyWatch for Watch<K> {
    fn run(self: Box<Self>, client: &Client) -> LocalBoxFuture<'static, ()> {
        let Watch { selection, mut feeds } = *self;
        let collection = client.objects::<K>(selection.namespace.as_deref()).collection;
        let tell = move |change: Change<serde_json::Value>| {
            let change = change.decode(readable);
            for feed in &mut feeds {
                feed(&change);
            }
        };
        Box::pin(watch::follow(collection, selection.selectors, Box::new(tell)))
    }
}

#[derive(Default)]
pub struct Wiring {
    watches: Vec<Box<dyn AnyWatch>>,
    first_lists: Vec<LocalBoxFuture<'static, ()>>,
    preparations: Vec<Box<dyn FnOnce()>>,
    workers: Vec<LocalBoxFuture<'static, ()>>,
}

impl Wiring {
    /// A cache of the selected objects.
    pub fn cache<T: Cached>(&mut self, selection: Selection<T::Source>) -> Arc<Cache<T>> {
        self.cache_admitting(selection, |_| true)
    }

    /// The same, but it leaves out the values that `admits` refuses.
    pub fn cache_admitting<T: Cached>(
        &mut self,
        selection: Selection<T::Source>,
        admits: impl Fn(&T) -> bool + Send + Sync + 'static,
    ) -> Arc<Cache<T>> {
        self.follow(Cache::new(admits), selection)
    }

    /// Calls `prepare` once the caches are full, before any job.
    pub fn before_jobs(&mut self, prepare: impl FnOnce() + 'static) {
        self.preparations.push(Box::new(prepare));
    }

    /// Runs a job for each key on `queue`, `limit` at a time.
    pub fn jobs<Owner, K, Job, E>(
        &mut self,
        owner: &Arc<Owner>,
        queue: &Queue<K>,
        limit: usize,
        job: fn(Arc<Owner>, K) -> Job,
    ) where
        Owner: 'static,
        K: Key,
        Job: Future<Output = Result<(), E>> + Send + 'static,
        E: Failure,
    {
        let owner = owner.clone();
        let queue = queue.clone();
        self.workers.push(Box::pin(async move { queue.run(limit, |key| job(owner.clone(), key)).await }));
    }

    /// Runs for ever, and calls `started` when the jobs begin. Dropping it ends the watches and the jobs.
    pub async fn run(self, client: &Client, started: impl FnOnce()) {
        let watches = join_all(self.watches.into_iter().map(|watch| watch.run(client)));
        let work = async {
            join_all(self.first_lists).await;
            for prepare in self.preparations {
                prepare();
            }
            started();
            join_all(self.workers).await;
        };
        tokio::join!(watches, work);
    }

    /// Gives an object to every cache of its kind, as a watch without selectors would. Tests fill caches with it.
    pub fn put<K: Object>(&mut self, object: K) {
        let key = key_of(&serde_json::json!({"metadata": object.meta()}));
        self.feed(&Change::Is(key, Some(object)));
    }

    /// The opposite of [`Self::put`].
    pub fn remove<K: Object>(&mut self, key: &str) {
        self.feed::<K>(&Change::Is(key.into(), None));
    }

    fn feed<K: Object>(&mut self, change: &Change<K>) {
        for feed in self.watches_of::<K>().flat_map(|watch| &mut watch.feeds) {
            feed(change);
        }
    }

    fn follow<T: Cached>(&mut self, cache: Cache<T>, selection: Selection<T::Source>) -> Arc<Cache<T>> {
        let cache = Arc::new(cache);
        let feed = cache.clone().into_feed();
        let shared = self.watches_of().find(|watch| watch.selection.equals(&selection));
        match shared {
            Some(watch) => watch.feeds.push(feed),
            None => self.watches.push(Box::new(Watch { selection, feeds: vec![feed] })),
        }
        let filling = cache.clone();
        self.first_lists.push(Box::pin(async move { filling.filled().await }));
        cache
    }

    fn watches_of<K: Object>(&mut self) -> impl Iterator<Item = &mut Watch<K>> {
        self.watches.iter_mut().filter_map(|watch| (&mut **watch as &mut dyn Any).downcast_mut())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Pod, Secret};
    use parking_lot::Mutex;
    use serde_json::{from_value, json};

    use super::*;
    use crate::cache::Whole;

    #[test]
    fn only_equal_selections_of_one_kind_share_a_watch() {
        let mut wiring = Wiring::default();
        wiring.cache::<Whole<Pod>>(Selection::all());
        wiring.cache::<Whole<Pod>>(Selection::all());
        assert_eq!(wiring.watches.len(), 1);
        wiring.cache::<Whole<Pod>>(Selection::within("a"));
        wiring.cache::<Whole<Pod>>(Selection::all().labels("a=b"));
        wiring.cache::<Whole<Secret>>(Selection::all());
        assert_eq!(wiring.watches.len(), 4);
    }

    #[test]
    fn an_index_and_a_listener_follow_each_change() {
        let mut wiring = Wiring::default();
        let pods = wiring.cache::<Whole<Pod>>(Selection::all());
        let node_of = |pod: &Whole<Pod>| pod.spec.clone()?.node_name;
        let by_node = pods.index(node_of);
        let heard = Arc::new(Mutex::new(Vec::new()));
        pods.on_change(&heard, move |heard, pod| heard.lock().extend(node_of(pod)));
        for (name, node) in [("a", "n1"), ("b", "n1"), ("c", "n10"), ("a", "n2"), ("a", "n2")] {
            wiring.put::<Pod>(from_value(json!({"metadata": {"name": name}, "spec": {"nodeName": node}})).unwrap());
        }
        assert_eq!(["n1", "n10", "n2", "n3"].map(|node| by_node.get(&node.into()).len()), [1, 1, 1, 0]);
        assert_eq!(*heard.lock(), ["n1", "n1", "n10", "n1", "n2"]);
    }
}
