//! Locks for changes that span more than one transaction.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

/// An async mutex for each key. Entries that are neither locked nor awaited are removed.
#[derive(Debug)]
pub struct KeyedMutex<K>(Mutex<HashMap<K, Arc<tokio::sync::Mutex<()>>>>);

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> KeyedMutex<K> {
    /// Waits for the lock of `key`. The returned future does not borrow `self`.
    pub fn lock(&self, key: K) -> impl Future<Output = OwnedMutexGuard<()>> + use<K> {
        self.get_or_create_mutex(key).lock_owned()
    }

    /// Takes the lock of `key` without waiting, or returns `None` if it is locked.
    pub fn try_lock(&self, key: K) -> Option<OwnedMutexGuard<()>> {
        self.get_or_create_mutex(key).try_lock_owned().ok()
    }

    fn get_or_create_mutex(&self, key: K) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(key).or_default().clone()
    }
}
