//! `heartbeat put`, `delete`, `rollback` and `history`.

use clap::{ArgGroup, Args};
use midwatch_api::heartbeat::{
    DeletePolicy, ListRevisions, PolicyChangeResult, PolicyEdit, PutPolicy, RollBackPolicy,
};
use midwatch_api::page::PageRequest;
use midwatch_api::{Code, IdempotencyKey, Result, RevisionId};
use midwatch_config::Config;
use midwatch_heartbeat::resolve;

use super::{build_agent_selector, diagnostics, read_policy_file, view};
use crate::commands::sessions::LimitArgs;
use crate::connection::Connection;
use crate::ui::Format;

#[derive(Args)]
pub struct PolicyTarget {
    /// The agent whose policy it is
    agent: String,
    /// The digest that the policy has now, as `show` prints it; leave it out only if there is none
    #[arg(long, value_name = "DIGEST")]
    expect: Option<String>,
}

#[derive(Args)]
pub struct Put {
    #[command(flatten)]
    target: PolicyTarget,
    /// The new policy, or - for standard input
    file: String,
}

#[derive(Args)]
#[command(group(ArgGroup::new("to").required(true)))]
pub struct Rollback {
    #[command(flatten)]
    target: PolicyTarget,
    /// Go back to this revision
    #[arg(long, value_name = "ID", group = "to")]
    revision: Option<String>,
    /// Go back to the content that had this digest
    #[arg(long, group = "to")]
    digest: Option<String>,
}

#[derive(Args)]
pub struct History {
    /// The agent whose policy it is
    agent: String,
    #[command(flatten)]
    list_limit: LimitArgs,
    /// List those that are older than this revision
    #[arg(long, value_name = "ID")]
    before: Option<RevisionId>,
}

impl PolicyTarget {
    fn into_edit(self) -> Result<PolicyEdit> {
        Ok(PolicyEdit {
            agent: build_agent_selector(self.agent)?,
            expect: self.expect,
            key: Some(IdempotencyKey::random()),
        })
    }

    pub fn delete_policy(self, daemon: &mut Connection, format: Format) -> Result<()> {
        print_change(&daemon.call(&DeletePolicy { edit: self.into_edit()? })?, format)
    }
}

impl Put {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<()> {
        // The daemon also validates the policy, but its diagnostics cannot refer to the user's
        // file.
        let (source, content) = read_policy_file(&self.file);
        let policy = resolve(&source, &content, Config::load(&daemon.home)?.heartbeat);
        diagnostics::print_diagnostics(&policy.diagnostics, content.bytes(), Format::Text);
        let text = content.bytes().and_then(|bytes| str::from_utf8(bytes).ok());
        let Some(body) = text.filter(|_| policy.valid).map(str::to_owned) else {
            let first_diagnostic = policy.diagnostics.first().map_or_default(ToString::to_string);
            return Err(
                Code::Invalid.with_message(format!("nothing was changed: {first_diagnostic}"))
            );
        };
        print_change(&daemon.call(&PutPolicy { edit: self.target.into_edit()?, body })?, format)
    }
}

impl Rollback {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<()> {
        let Self { target, revision, digest } = self;
        print_change(
            &daemon.call(&RollBackPolicy { edit: target.into_edit()?, revision, digest })?,
            format,
        )
    }
}

impl History {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<()> {
        let (agent, page) =
            (build_agent_selector(self.agent)?, PageRequest { limit: None, before: self.before });
        let request = ListRevisions { agent, id: None, operation: None, actor_kind: None, page };
        let revisions = daemon.list(request, self.list_limit.limit)?;
        format.print_list(
            &revisions,
            "Midwatch has never changed this policy",
            view::render_revision_table,
        )
    }
}

fn print_change(changed: &PolicyChangeResult, format: Format) -> Result<()> {
    format.print_result(changed, view::render_change)
}
