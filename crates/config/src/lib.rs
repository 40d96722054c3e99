//! The user's files: the [`Home`], its [`Config`], providers and agent files, and how they combine
//! with a command line into a session.

mod agent_file;
mod agents;
mod backends;
mod coordinator;
mod disk;
mod edit;
mod file;
mod front_matter;
mod home;
mod package;
mod provider;
mod resolve;
mod retention;
mod sandbox;
mod scope;
mod settings;
mod syntax_hints;
mod tasks;
mod workspace;

pub use agents::{Agent, AgentCatalog, is_plain_name};
pub use backends::ContainerSettings;
pub use coordinator::{CoordinatorConfig, McpSettings};
pub use disk::{check_writable, replace_file, write_private};
pub use edit::ConfigEditor;
pub use file::{TextFile, open_file};
pub use front_matter::{FrontMatter, UnclosedFrontMatter};
pub use home::Home;
pub use package::AgentPackage;
pub use provider::{
    BuiltInProvider, LaunchConfig, ProgramLookup, Provider, SCRIPTED, SCRIPTED_ROLE,
};
pub use resolve::{
    ResolvedSession, SessionRequest, resolve_turn_rules, validate_name, validate_verify_command,
};
pub use retention::Retention;
pub use scope::AgentScope;
pub use settings::{Config, Hook, HookEvent, Limits, Workspace};
pub use tasks::{Budget, TaskSettings};
pub use workspace::{find_checkout_root, find_workspace_root, resolve_working_directory};
