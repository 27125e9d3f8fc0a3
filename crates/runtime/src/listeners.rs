//! Tells features of a change, so that whoever makes the change need not know them.

use std::sync::Arc;

use parking_lot::RwLock;

type Listener<T> = Box<dyn Fn(&T) + Send + Sync>;

/// A listener should only put keys on its owner's queue. It must not wait.
pub struct Listeners<T>(RwLock<Vec<Listener<T>>>);

impl<T> Default for Listeners<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T> Listeners<T> {
    /// Calls `listener` on each change, for as long as `owner` lives.
    pub fn add<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: impl Fn(&Owner, &T) + Send + Sync + 'static,
    ) {
        let owner = Arc::downgrade(owner);
        self.0.write().push(Box::new(move |change| {
            if let Some(owner) = owner.upgrade() {
                listener(&owner, change);
            }
        }));
    }

    pub fn notify(&self, change: &T) {
        for listener in self.0.read_recursive().iter() {
            listener(change);
        }
    }
}
