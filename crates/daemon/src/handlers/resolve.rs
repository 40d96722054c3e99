//! Resolves an id, an id prefix or a name across sessions, tasks and workflow runs.

use std::sync::Arc;

use midwatch_api::Result;
use midwatch_api::ops::{Resolve, Resolved};
use midwatch_auth::Caller;
use midwatch_runtime::operation::Handler;
use midwatch_runtime::resolve::RunMatches;

use crate::daemon::Daemon;

impl Handler<Resolve> for Daemon {
    async fn handle(self: Arc<Self>, request: Resolve, caller: Caller) -> Result<Resolved> {
        let (target, mut matches) = (request.target.trim(), RunMatches::default());
        if !target.is_empty() {
            matches.extend(self.sessions.find_matches(target, caller)?);
            // Tasks and workflow runs are not visible to a session.
            if caller == Caller::Operator {
                matches.extend(self.tasks.find_matches(target, request.directory.as_deref())?);
                matches.extend(self.workflows.find_matches(target)?);
            }
        }
        matches.select_run(target)
    }
}
