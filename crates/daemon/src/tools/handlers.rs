//! Handlers that list and call tools. The caller's allowlist is checked on every call.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use midwatch_api::session::SessionSpec;
use midwatch_api::tool::{CallTool, ListTools, Tool, ToolResult};
use midwatch_api::{Code, Context, Error, Result, SessionId};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{EncodedReply, Handler, Route};
use midwatch_runtime::tools::ToolAudience::{InboxAnswerer, User};
use midwatch_runtime::tools::{TOOLS, ToolSpec, not_allowed_error};
use midwatch_supervisor::ToolServer;
use serde_json::value::{RawValue, to_raw_value};

use super::arguments::ArgumentSchema;
use crate::daemon::Daemon;
use crate::operation_registry::{RegisteredOperation, list_operations};

pub(crate) const ROUTES: &[Route<Daemon>] =
    &[Route::unary::<ListTools>(), Route::unary::<CallTool>()];

/// The approximate size of one page of a streamed reply.
const PAGE_SIZE_BYTES: usize = 32 * 1024;

struct RegisteredTool {
    spec: &'static ToolSpec,
    operation: &'static RegisteredOperation,
    arguments: ArgumentSchema,
}

static REGISTERED_TOOLS: LazyLock<Vec<RegisteredTool>> = LazyLock::new(|| {
    let register = |spec: &'static ToolSpec| {
        let operation =
            list_operations().find(|operation| operation.spec.name == spec.operation)?;
        Some(RegisteredTool {
            spec,
            operation,
            arguments: ArgumentSchema::from_operation(operation.spec),
        })
    };
    TOOLS.iter().filter_map(register).collect()
});

fn describe_matching_tools(predicate: impl Fn(&ToolSpec) -> bool) -> Vec<Tool> {
    let describe = |RegisteredTool { spec, operation, arguments }: &RegisteredTool| Tool {
        name: spec.name.into(),
        description: operation.spec.generate_description(),
        input_schema: arguments.schema.clone(),
        effect: spec.get_effect(),
    };
    REGISTERED_TOOLS.iter().filter(|tool| predicate(tool.spec)).map(describe).collect()
}

fn load_allowlist(daemon: &Daemon, caller: Caller) -> Result<impl Fn(&ToolSpec) -> bool> {
    let granted = daemon.list_granted_tools(caller)?;
    Ok(move |spec: &ToolSpec| match caller {
        Caller::Operator if spec.is_for(InboxAnswerer) => {
            daemon.runtime.load_config().mcp.answer_inbox
        }
        Caller::Operator => spec.is_for(User),
        _ => spec.is_granted(&granted),
    })
}

impl Handler<ListTools> for Daemon {
    async fn handle(self: Arc<Self>, _: ListTools, caller: Caller) -> Result<Vec<Tool>> {
        Ok(describe_matching_tools(load_allowlist(&self, caller)?))
    }
}

impl Handler<CallTool> for Daemon {
    async fn handle(self: Arc<Self>, mut request: CallTool, caller: Caller) -> ToolResult {
        let tool = find_allowed_tool(&self, caller, &request.name)?;
        // Environment variables can cause commands to run, so only the operator may supply them.
        request.origin.take_if(|_| caller != Caller::Operator);
        let encoded =
            serde_json::to_vec(&tool.arguments.build_request(request)?).context("encode")?;
        match tool.operation.call(&self, caller, &encoded).await? {
            EncodedReply::Unary(reply) => Ok(reply),
            EncodedReply::Lines(lines) => read_first_page(lines).await,
        }
    }
}

fn find_allowed_tool(
    daemon: &Daemon,
    caller: Caller,
    name: &str,
) -> Result<&'static RegisteredTool> {
    let is_allowed = load_allowlist(daemon, caller)?;
    match REGISTERED_TOOLS.iter().find(|tool| tool.spec.name == name) {
        Some(tool) if is_allowed(tool.spec) => Ok(tool),
        Some(_) => Err(not_allowed_error(name, is_allowed)),
        None => Err(Error { code: Code::UnknownTool, ..not_allowed_error(name, is_allowed) }),
    }
}

/// Returns the first page of lines from `chunks`, and whether more follow.
async fn read_first_page(mut chunks: BoxStream<'_, Result<Vec<u8>>>) -> ToolResult {
    #[derive(serde::Serialize)]
    struct Page<'a> {
        events: Vec<&'a RawValue>,
        more: bool,
    }

    let mut text = Vec::new();
    let find_page_end = |text: &[u8]| {
        Some(
            PAGE_SIZE_BYTES
                + text.get(PAGE_SIZE_BYTES..)?.iter().position(|&byte| byte == b'\n')?
                + 1,
        )
    };
    while find_page_end(&text).is_none_or(|end| end == text.len())
        && let Some(chunk) = chunks.try_next().await?
    {
        text.extend(chunk);
    }
    let (page, rest) = text.split_at(find_page_end(&text).unwrap_or(text.len()));
    let events = serde_json::Deserializer::from_slice(page).into_iter().collect::<Result<_, _>>();
    let page = Page { events: events.context("read the log")?, more: !rest.is_empty() };
    to_raw_value(&page).context("encode the reply")
}

impl Daemon {
    /// Returns the names of the tools that are granted to `caller`, or none if it is not a session.
    pub(crate) fn list_granted_tools(&self, caller: Caller) -> Result<Vec<String>> {
        let Caller::Session(session) = caller else { return Ok(Vec::new()) };
        Ok([self.coordinator.list_tools(session)?, self.heartbeats.list_tools(session)?].concat())
    }
}

/// Serves the tool calls that reach the daemon through workers.
pub(crate) struct WorkerTools(pub Arc<Daemon>);

#[async_trait]
impl ToolServer for WorkerTools {
    fn describe_tools(&self, spec: &SessionSpec) -> Result<Vec<Tool>> {
        let mut granted = self.0.heartbeats.list_tools(spec.id)?;
        granted.extend(spec.lineage.iter().flat_map(|lineage| lineage.tools.clone()));
        Ok(describe_matching_tools(|tool| tool.is_granted(&granted)))
    }

    async fn call_tool(&self, session: SessionId, call: CallTool) -> ToolResult {
        self.0.clone().handle(call, Caller::Session(session)).await
    }
}

#[cfg(test)]
mod tests {
    use midwatch_api::ops::Access;

    use super::*;
    use midwatch_runtime::tools::ToolAudience::{Child, Coordinator};

    #[test]
    fn each_tool_is_an_operation_that_its_audience_may_call_with_a_plain_schema() {
        assert_eq!(REGISTERED_TOOLS.len(), TOOLS.len());
        for RegisteredTool { spec, operation, arguments } in REGISTERED_TOOLS.iter() {
            assert!(
                !spec.is_for(Coordinator) || operation.spec.access != Access::Operator,
                "{spec:?}"
            );
            assert!(!spec.is_for(Child) || spec.is_for(Coordinator), "{spec:?}");
            let schema = serde_json::to_string(&arguments.schema).unwrap();
            assert_eq!(arguments.schema["type"], "object");
            for forbidden in ["$ref", "\"null\"", "anyOf", "\"environment\""] {
                assert!(!schema.contains(forbidden), "{}: {schema}", spec.name);
            }
        }
    }
}
