//! Late-bound observers and post-commit actions, through which a lower service notifies a higher
//! one without depending on it.

use std::ops::Deref;
use std::sync::OnceLock;

/// A collaborator that the daemon registers at startup, after it has constructed all services.
pub struct LateBound<T: ?Sized>(OnceLock<Box<T>>);

impl<T: ?Sized> LateBound<T> {
    /// Sets the collaborator. Panics on a second call.
    pub fn bind(&self, collaborator: Box<T>) {
        assert!(self.0.set(collaborator).is_ok(), "a collaborator is registered twice");
    }
}

impl<T: ?Sized> Default for LateBound<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T: ?Sized> Deref for LateBound<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().expect("the daemon registers each collaborator before it starts a service")
    }
}

/// In-memory actions that must run after a transaction commits, and not if it rolls back.
#[derive(Default)]
#[must_use = "call `run` after the commit"]
pub struct PostCommit(Vec<Box<dyn FnOnce() + Send>>);

impl PostCommit {
    /// Defers `action`.
    pub fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self(vec![Box::new(action)])
    }

    /// Runs the actions in order.
    pub fn run(self) {
        self.0.into_iter().for_each(|action| action());
    }
}

impl FromIterator<Self> for PostCommit {
    fn from_iter<I: IntoIterator<Item = Self>>(batches: I) -> Self {
        Self(batches.into_iter().flat_map(|batch| batch.0).collect())
    }
}
