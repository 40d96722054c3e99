//! Rolling back a session whose creation did not finish.

use std::fs;
use std::sync::Arc;

use midwatch_api::{Context, Result, SessionId};
use midwatch_runtime::Intent;
use serde::{Deserialize, Serialize};

use crate::{SessionService, index};

/// The intent to create a session, whose log is written before its row.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SessionIntent {
    pub(crate) session: SessionId,
}

impl Intent for SessionIntent {
    type Service = SessionService;

    async fn undo(&self, service: &Arc<SessionService>) -> Result<()> {
        let id = self.session;
        // The row exists if an earlier rollback could not stop the worker, and recovery adopted the
        // session.
        if service.runtime.store.read(|db| index::has_session(db, id))? {
            return Ok(());
        }
        for backend in service.backends.iter().filter(|backend| backend.records().contains(id)) {
            backend.stop(id).await?;
        }
        let directory = service.runtime.home.session_directory(id);
        if directory.exists() {
            fs::remove_dir_all(&directory)
                .context(format_args!("remove {}", directory.display()))?;
        }
        Ok(())
    }
}
