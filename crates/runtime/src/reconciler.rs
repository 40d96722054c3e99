//! A keyed reconciler: at most one task works on each key, and runs again if the key is marked
//! meanwhile.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fmt::Debug;
use std::hash::Hash;

use midwatch_api::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::RETRY_DELAY;

/// The keys that have work to do.
pub struct Reconciler<K> {
    dirty_keys: Mutex<HashSet<K>>,
    changed: Notify,
}

impl<K> Default for Reconciler<K> {
    fn default() -> Self {
        Self { dirty_keys: Mutex::default(), changed: Notify::new() }
    }
}

impl<K: Debug + Clone + Eq + Hash + Send + 'static> Reconciler<K> {
    /// Schedules a reconciliation of `key`, after any that is in progress for it.
    pub fn mark_dirty(&self, key: K) {
        self.dirty_keys.lock().insert(key);
        self.changed.notify_one();
    }

    /// Calls `reconcile` for each dirty key, and again after a delay if that fails.
    pub async fn run<F>(&self, reconcile: impl Fn(K) -> F) -> Infallible
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (mut active_keys, mut tasks) = (HashSet::new(), JoinSet::new());
        loop {
            for key in self.dirty_keys.lock().extract_if(|key| active_keys.insert(key.clone())) {
                let work = Box::pin(reconcile(key.clone()));
                tasks.spawn(async move {
                    let result = work.await;
                    if let Err(error) = &result {
                        tracing::error!("cannot reconcile {key:?}: {error}");
                        tokio::time::sleep(RETRY_DELAY).await;
                    }
                    (key, result)
                });
            }
            tokio::select! {
                () = self.changed.notified() => {}
                Some(Ok((key, result))) = tasks.join_next() => {
                    active_keys.remove(&key);
                    self.dirty_keys.lock().extend(result.is_err().then_some(key));
                }
            }
        }
    }
}
