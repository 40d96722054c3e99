//! Rolling back a workflow run whose creation did not finish.

use std::sync::Arc;

use midwatch_api::Result;
use midwatch_runtime::Intent;
use midwatch_workflow::RunPaths;
use serde::{Deserialize, Serialize};

use crate::WorkflowService;

/// The intent to create a workflow run, whose log is written before its row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkflowIntent {
    pub(crate) workflow: RunPaths,
}

impl Intent for WorkflowIntent {
    type Service = WorkflowService;

    async fn undo(&self, _: &Arc<WorkflowService>) -> Result<()> {
        self.workflow.workflow.remove_runs(&[self.workflow.id])
    }
}
