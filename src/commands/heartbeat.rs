//! The `heartbeat` command.

mod authoring;
mod diagnostics;
mod view;

use std::io;
use std::path::Path;

use clap::{Args, Subcommand};
use midwatch_api::heartbeat::{
    AgentSelector, GetWakeStatus, ListHealth, ListHeartbeats, ListWakeEvents, ShowPolicy, Wake,
    WakeReason, WakeResult, WakeSource,
};
use midwatch_api::ops::Environment;
use midwatch_api::page::PageRequest;
use midwatch_api::{Code, IdempotencyKey, Result, WakeId};
use midwatch_config::{Config, Home};
use midwatch_heartbeat::{Content, FILE_NAME, Source, resolve};

use super::agents;
use super::sessions::LimitArgs;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{Format, enum_value_parser};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Heartbeat {
    /// Report all the problems of a policy; exits 1 if it is invalid
    Validate {
        /// A file, - for standard input, or an agent's name
        #[arg(value_name = "FILE|AGENT")]
        target: String,
    },
    /// Print an agent's policy as it takes effect
    Show {
        /// The agent whose policy it is
        agent: String,
    },
    /// Say when the next wake is, and why the last one was or was not sent
    Status {
        /// Without one, list every policy that has a session, and this workspace's others
        agent: Option<String>,
        /// A session other than the one that scheduled wakes go to
        #[arg(long, value_name = "ID", requires = "agent")]
        session: Option<String>,
    },
    /// Replace an agent's policy with a file
    Put(authoring::Put),
    /// Remove an agent's policy
    Delete(authoring::PolicyTarget),
    /// List the revisions of an agent's policy, newest first
    History(authoring::History),
    /// Put an agent's policy back as it was
    Rollback(authoring::Rollback),
    /// Wake an agent now, if its policy allows that; exits 1 only if the delivery fails
    Wake {
        /// The agent to wake
        agent: String,
        /// A session other than the one that scheduled wakes go to
        #[arg(long, value_name = "ID")]
        session: Option<String>,
        /// Only say what would happen
        #[arg(long)]
        dry_run: bool,
    },
    /// List the decisions on wakes, newest first
    Events(Events),
    /// List whether each session could take a wake, newest first
    Health {
        /// Only this agent's sessions
        agent: Option<String>,
        #[command(flatten)]
        list_limit: LimitArgs,
    },
}

#[derive(Args)]
pub struct Events {
    /// Only those about this agent
    agent: Option<String>,
    /// Only those about this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only those with this cause
    #[arg(long, value_parser = enum_value_parser::<WakeSource>())]
    source: Option<WakeSource>,
    /// Only those with this result
    #[arg(long, value_parser = enum_value_parser::<WakeResult>())]
    result: Option<WakeResult>,
    /// Only those with this reason
    #[arg(long, value_parser = enum_value_parser::<WakeReason>())]
    reason: Option<WakeReason>,
    #[command(flatten)]
    list_limit: LimitArgs,
    /// List those that are older than this event
    #[arg(long, value_name = "EVENT")]
    before: Option<WakeId>,
}

impl Heartbeat {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut daemon = Connection::open()?;
        match self {
            Self::Validate { target } => return validate_policy(&daemon.home, &target, format),
            Self::Show { agent } => {
                let snapshot = daemon.call(&ShowPolicy { agent: build_agent_selector(agent)? })?;
                format.print_result(&snapshot, view::render_policy)?;
                diagnostics::print_diagnostics(&snapshot.policy.diagnostics, None, format);
            }
            Self::Status { agent: Some(agent), session } => {
                let status =
                    daemon.call(&GetWakeStatus { agent: build_agent_selector(agent)?, session })?;
                format.print_result(&status, view::render_status)?;
                diagnostics::print_diagnostics(&status.policy.diagnostics, None, format);
            }
            Self::Status { agent: None, .. } => {
                let (directory, page) =
                    (Some(agents::find_current_workspace()?), PageRequest::default());
                let overviews =
                    daemon.list_all(ListHeartbeats { directory, days: Some(0), page })?;
                let statuses: Vec<_> =
                    overviews.into_iter().map(|overview| overview.status).collect();
                let empty_message = "no agent has a policy; `midwatch agents new NAME` writes one";
                format.print_list(&statuses, empty_message, view::render_status_table)?;
            }
            Self::Put(command) => command.run(&mut daemon, format)?,
            Self::Delete(target) => target.delete_policy(&mut daemon, format)?,
            Self::History(command) => command.run(&mut daemon, format)?,
            Self::Rollback(command) => command.run(&mut daemon, format)?,
            Self::Wake { agent, session, dry_run } => {
                let (key, environment) =
                    (Some(IdempotencyKey::random()), Some(Environment::from_process()));
                let response = daemon.call(&Wake {
                    agent: build_agent_selector(agent)?,
                    session,
                    dry_run,
                    key,
                    environment,
                })?;
                format.print_result(&response, view::render_wake_result)?;
                if response.event.result == WakeResult::Failed {
                    return Ok(Exit::Error);
                }
            }
            Self::Events(command) => command.run(&mut daemon, format)?,
            Self::Health { agent, list_limit: LimitArgs { limit } } => {
                let sessions = daemon.list(ListHealth { agent, ..ListHealth::default() }, limit)?;
                format.print_list(
                    &sessions,
                    "there are no such sessions",
                    view::render_health_table,
                )?;
            }
        }
        Ok(Exit::Done)
    }
}

impl Events {
    fn run(self, daemon: &mut Connection, format: Format) -> Result<()> {
        let Self { agent, session, source, result, reason, list_limit, before } = self;
        let session = session.map(|target| daemon.resolve_session(&target)).transpose()?;
        let page = PageRequest { limit: None, before };
        let request = ListWakeEvents {
            agent,
            session,
            source,
            result,
            reason,
            page,
            ..ListWakeEvents::default()
        };
        format.print_list(
            &daemon.list(request, list_limit.limit)?,
            "there are no such decisions",
            view::render_event_table,
        )
    }
}

/// Validates the policy without the daemon, so that it is fast enough for an editor or a commit
/// hook.
fn validate_policy(home: &Home, target: &str, format: Format) -> Result<Exit> {
    let config = Config::load(home)?;
    let is_file = target == "-" || target.contains('/') || Path::new(target).is_file();
    let agent_source =
        (!is_file).then(|| Source::find(home, &config, &agents::find_current_workspace()?, target));
    let (source, content) = match agent_source {
        Some(Ok(source)) => (source.clone(), source.read()),
        Some(Err(error)) if error.code != Code::AgentNotFound || !target.contains('.') => {
            return Err(error);
        }
        _ => read_policy_file(target),
    };
    let policy = resolve(&source, &content, config.heartbeat);
    diagnostics::print_diagnostics(&policy.diagnostics, content.bytes(), format);
    format.print_result(&policy, view::render_validation_result)?;
    Ok(if policy.valid { Exit::Done } else { Exit::Error })
}

/// Reads the policy at path `file`, or from standard input if `file` is `-`.
fn read_policy_file(file: &str) -> (Source, Content) {
    if file == "-" {
        (Source::for_file(FILE_NAME.as_ref()), Content::from_reader(io::stdin()))
    } else {
        (Source::for_file(file.as_ref()), Content::from_file(file.as_ref()))
    }
}

fn build_agent_selector(agent: String) -> Result<AgentSelector> {
    let directory = paths::get_current_directory()?;
    Ok(AgentSelector { agent: Some(agent), directory: Some(directory) })
}
