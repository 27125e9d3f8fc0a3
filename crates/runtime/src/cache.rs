//! A watched collection, cut down to what we use of each object. A change to anything else wakes
//! nobody, and costs no memory. kube's store keeps whole objects and has no indexes, so it does not serve.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Listeners, client::Object, watch::Change};

pub(crate) type Feed<K> = Box<dyn FnMut(&Change<K>)>;

/// What a cache keeps of an object.
pub trait Cached: PartialEq + Send + Sync + Sized + 'static {
    type Source: Object;

    /// `None` leaves the object out of the cache.
    fn from_source(source: Self::Source) -> Option<Self>;
}

/// Keyed by `name`, or by `namespace/name`. [`crate::Wiring`] makes caches and keeps them current.
pub struct Cache<T> {
    state: Mutex<State<T>>,
    filled: watch::Sender<bool>,
    listeners: Listeners<T>,
    admits: Box<dyn Fn(&T) -> bool + Send + Sync>,
}

struct State<T> {
    items: BTreeMap<String, Arc<T>>,
    indexes: Vec<IndexUpdate<T>>,
}

/// Takes a key, and the old and the new value under it.
type IndexUpdate<T> = Box<dyn Fn(&str, Option<&T>, Option<&Arc<T>>) + Send + Sync>;

/// Finds a cache's values by something other than their key, such as their node. The cache keeps it current.
pub struct Index<K, T>(Arc<Mutex<IndexEntries<K, T>>>);

/// By the term, and then by the key in the cache.
type IndexEntries<K, T> = BTreeMap<(K, String), Arc<T>>;

impl<K: Ord + Clone, T> Index<K, T> {
    /// The values that have this term, in the order of their keys.
    pub fn get(&self, term: &K) -> Vec<Arc<T>> {
        self.first(term, usize::MAX)
    }

    /// The same, but no more than `limit`.
    pub fn first(&self, term: &K, limit: usize) -> Vec<Arc<T>> {
        let entries = self.0.lock();
        let from_term = entries.range((term.clone(), String::new())..);
        from_term.take_while(|((found, _), _)| found == term).take(limit).map(|(_, value)| value.clone()).collect()
    }
}

impl<K: Ord + Clone, Rank: Ord, T> Index<(K, Option<Rank>), T> {
    /// No more than `limit` of the values whose term begins with this, the lowest ranks first.
    pub fn lowest(&self, term: &K, limit: usize) -> Vec<Arc<T>> {
        let entries = self.0.lock();
        let from_term = entries.range(((term.clone(), None), String::new())..);
        from_term.take_while(|(((found, _), _), _)| found == term).take(limit).map(|(_, value)| value.clone()).collect()
    }
}

impl<T: Cached> Cache<T> {
    /// A cache that leaves out what `admits` refuses.
    pub(crate) fn new(admits: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        Self {
            state: Mutex::new(State { items: BTreeMap::new(), indexes: Vec::new() }),
            filled: watch::Sender::new(false),
            listeners: Listeners::default(),
            admits: Box::new(admits),
        }
    }

    /// What the cache would keep of this object.
    pub fn view_of(&self, source: T::Source) -> Option<T> {
        T::from_source(source).filter(&self.admits)
    }

    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.state.lock().items.get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.state.lock().items.values().cloned().collect()
    }

    /// A new index, which finds each value by the terms that `terms_of` gives. Make it before the watch runs.
    pub fn index<K, Terms>(&self, terms_of: impl Fn(&T) -> Terms + Send + Sync + 'static) -> Index<K, T>
    where
        K: Ord + Send + 'static,
        Terms: IntoIterator<Item = K>,
    {
        let entries = Arc::new(Mutex::new(BTreeMap::new()));
        let index = Index(entries.clone());
        self.state.lock().indexes.push(Box::new(move |key, old, new| {
            let mut entries = entries.lock();
            for term in old.into_iter().flat_map(&terms_of) {
                entries.remove(&(term, key.to_owned()));
            }
            if let Some(new) = new {
                entries.extend(terms_of(new).into_iter().map(|term| ((term, key.to_owned()), new.clone())));
            }
        }));
        index
    }

    /// After each change, calls `listener` with the old value and then with the new, where there is one.
    pub fn on_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: impl Fn(&Owner, &T) + Send + Sync + 'static,
    ) {
        self.listeners.add(owner, listener);
    }

    /// Waits for the first complete list. Until then, absence from the cache means nothing.
    pub async fn filled(&self) {
        let _ = self.filled.subscribe().wait_for(|filled| *filled).await;
    }

    /// What keeps the cache current, when a watch calls it.
    pub(crate) fn into_feed(self: Arc<Self>) -> Feed<T::Source> {
        let mut listing = Vec::new();
        Box::new(move |change| {
            let view = |object: &Option<T::Source>| self.view_of(object.clone()?);
            let changed = match change {
                Change::ListBegins => return listing.clear(),
                Change::Listed(key, object) => return listing.extend(view(object).map(|value| (key.clone(), value))),
                Change::ListEnds => self.replace_all(std::mem::take(&mut listing)),
                Change::Is(key, object) => self.state.lock().set(key.clone(), view(object)),
            };
            for value in changed {
                self.listeners.notify(&value);
            }
        })
    }

    /// Takes a new list in one step, so that no reader sees half of it. Returns the values that changed.
    fn replace_all(&self, listing: Vec<(String, T)>) -> Vec<Arc<T>> {
        let mut state = self.state.lock();
        let listed: HashSet<&String> = listing.iter().map(|(key, _)| key).collect();
        let gone: Vec<String> = state.items.keys().filter(|key| !listed.contains(key)).cloned().collect();
        let mut changed = Vec::new();
        for key in gone {
            changed.extend(state.set(key, None));
        }
        for (key, value) in listing {
            changed.extend(state.set(key, Some(value)));
        }
        self.filled.send_replace(true);
        changed
    }
}

impl<T: Cached> State<T> {
    /// Returns the old value and the new, or nothing if they are equal.
    fn set(&mut self, key: String, new: Option<T>) -> Vec<Arc<T>> {
        if self.items.get(&key).map(Arc::as_ref) == new.as_ref() {
            return Vec::new();
        }
        let old = self.items.remove(&key);
        let new = new.map(Arc::new);
        for update in &self.indexes {
            update(&key, old.as_deref(), new.as_ref());
        }
        if let Some(new) = &new {
            self.items.insert(key, new.clone());
        }
        old.into_iter().chain(new).collect()
    }
}

/// Keeps the whole object.
#[derive(Debug, PartialEq)]
pub struct Whole<K>(pub K);

impl<K: Object + PartialEq> Cached for Whole<K> {
    type Source = K;

    fn from_source(source: K) -> Option<Self> {
        Some(Self(source))
    }
}

impl<K> std::ops::Deref for Whole<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Namespace;

    use super::*;

    #[derive(Debug, PartialEq)]
    struct Colour(&'static str);

    impl Cached for Colour {
        type Source = Namespace;

        fn from_source(_: Namespace) -> Option<Self> {
            None
        }
    }

    fn list(cache: &Cache<Colour>, items: &[(&str, &'static str)]) -> Vec<&'static str> {
        let listing = items.iter().map(|(key, colour)| (key.to_string(), Colour(colour))).collect();
        cache.replace_all(listing).iter().map(|colour| colour.0).collect()
    }

    #[test]
    fn a_new_list_reports_only_what_went_changed_or_came() {
        let cache = Cache::new(|_| true);
        list(&cache, &[("a", "red"), ("b", "green"), ("c", "blue")]);
        assert_eq!(list(&cache, &[("b", "green"), ("c", "cyan"), ("d", "grey")]), ["red", "blue", "cyan", "grey"]);
    }

    #[test]
    fn an_index_follows_a_new_list() {
        let cache = Cache::new(|_| true);
        let by_colour = cache.index(|colour: &Colour| [colour.0]);
        list(&cache, &[("a", "red"), ("b", "red"), ("c", "reddish")]);
        assert_eq!(by_colour.get(&"red").len(), 2);
        list(&cache, &[("a", "green"), ("c", "reddish")]);
        assert_eq!((by_colour.get(&"red").len(), by_colour.get(&"green").len()), (0, 1));
    }
}
