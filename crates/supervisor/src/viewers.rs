//! Counts the attached viewers of each session.

use std::collections::HashMap;
use std::sync::Arc;

use midwatch_api::SessionId;
use parking_lot::Mutex;

use crate::SessionService;

/// The number of viewers per session. A session without viewers has no entry.
#[derive(Default)]
pub(crate) struct ViewerCounts(Mutex<HashMap<SessionId, usize>>);

impl ViewerCounts {
    pub fn is_watched(&self, session: SessionId) -> bool {
        self.0.lock().contains_key(&session)
    }
}

/// Counts as one viewer of `session` until it is dropped.
pub(crate) struct ViewerGuard {
    service: Arc<SessionService>,
    session: SessionId,
}

impl ViewerGuard {
    pub fn acquire(service: Arc<SessionService>, session: SessionId) -> Self {
        *service.viewers.0.lock().entry(session).or_default() += 1;
        service.runtime.notify_settings_changed();
        Self { service, session }
    }
}

impl Drop for ViewerGuard {
    fn drop(&mut self) {
        self.service.viewers.0.lock().retain(|session, count| {
            *count -= usize::from(*session == self.session);
            *count > 0
        });
        self.service.runtime.notify_settings_changed();
    }
}
