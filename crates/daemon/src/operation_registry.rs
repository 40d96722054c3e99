//! The registry of operations, from which HTTP, MCP and the OpenAPI document are generated.

use std::sync::{Arc, LazyLock};

use midwatch_api::Result;
use midwatch_auth::Caller;
use midwatch_runtime::operation::{EncodedReply, OperationSpec, PendingReply, Route};
use midwatch_runtime::run_uncancellable;
use tracing::Instrument;

use crate::authorization::authorize;
use crate::daemon::Daemon;
use crate::{handlers, listener};

/// The routes of each service.
static OPERATIONS: LazyLock<Vec<RegisteredOperation>> = LazyLock::new(|| {
    [
        bind_routes(DAEMON_ROUTES, |daemon| daemon),
        bind_routes(midwatch_supervisor::ROUTES, |daemon| &daemon.sessions),
        bind_routes(midwatch_tasks::ROUTES, |daemon| &daemon.tasks),
        bind_routes(midwatch_workflow_runner::ROUTES, |daemon| &daemon.workflows),
        bind_routes(midwatch_heartbeat::ROUTES, |daemon| &daemon.heartbeats),
        bind_routes(midwatch_coordinator::ROUTES, |daemon| &daemon.coordinator),
    ]
    .into_iter()
    .flatten()
    .collect()
});

/// The operations that span services, or concern the daemon itself.
const DAEMON_ROUTES: &[&[Route<Daemon>]] = &[
    handlers::ROUTES,
    handlers::inbox::ROUTES,
    handlers::overview::ROUTES,
    crate::tools::handlers::ROUTES,
    listener::ROUTES,
];

/// Returns every operation that the daemon serves.
pub(crate) fn list_operations() -> impl Iterator<Item = &'static RegisteredOperation> {
    OPERATIONS.iter()
}

type StartFn = dyn Fn(&Arc<Daemon>, Caller, &[u8]) -> Result<PendingReply> + Send + Sync;

/// A [`Route`] whose service type is erased.
pub(crate) struct RegisteredOperation {
    pub spec: &'static OperationSpec,
    start: Box<StartFn>,
}

fn bind_routes<S>(
    routes: &'static [&'static [Route<S>]],
    get_service: fn(&Arc<Daemon>) -> &Arc<S>,
) -> Vec<RegisteredOperation> {
    let bind = |route: &'static Route<S>| RegisteredOperation {
        spec: &route.spec,
        start: Box::new(move |daemon, caller, request| {
            (route.start)(get_service(daemon).clone(), caller, request)
        }),
    };
    routes.iter().copied().flatten().map(bind).collect()
}

impl RegisteredOperation {
    /// Authorizes `caller`, and only then decodes and executes `request`. Dropping the future does
    /// not cancel the operation.
    pub async fn call(
        &self,
        daemon: &Arc<Daemon>,
        caller: Caller,
        request: &[u8],
    ) -> Result<EncodedReply> {
        authorize(daemon, caller, self.spec)?;
        // The first call after a suspend must not wait for the timer loop to detect the clock jump.
        // An error is ignored, since any write that depends on the adjustment fails as well.
        let _ = daemon.runtime.sync_clock().await;
        let span = tracing::info_span!("operation", name = self.spec.name);
        run_uncancellable((self.start)(daemon, caller, request)?.instrument(span)).await
    }
}
