//! Handlers of the operations that span services, or concern the daemon itself.

mod await_run;
pub(crate) mod inbox;
pub(crate) mod overview;
mod resolve;

use std::sync::Arc;

use midwatch_api::ops::{self, DaemonStatus, DaemonStop};
use midwatch_api::{Context, Result, VERSION};
use midwatch_auth::Caller;
use midwatch_process::ProcessId;
use midwatch_runtime::operation::{Handler, Route};

use crate::daemon::Daemon;

pub(crate) const ROUTES: &[Route<Daemon>] = &[
    Route::unary::<DaemonStatus>(),
    Route::unary::<DaemonStop>(),
    Route::unary::<ops::Resolve>(),
    Route::unary::<ops::AwaitRun>(),
];

impl Handler<DaemonStatus> for Daemon {
    async fn handle(self: Arc<Self>, _: DaemonStatus, _: Caller) -> Result<ops::DaemonInfo> {
        let process = ProcessId::current().context("identify the daemon")?;
        let (home, url) = (self.runtime.home.path().into(), self.listener.get_url());
        Ok(ops::DaemonInfo { process, version: VERSION.into(), home, url })
    }
}

impl Handler<DaemonStop> for Daemon {
    async fn handle(self: Arc<Self>, _: DaemonStop, _: Caller) -> Result<()> {
        self.shutdown.notify_one();
        Ok(())
    }
}
