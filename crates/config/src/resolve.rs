//! Resolves command-line options, the config and the agent file into a session's spec.

mod confinement;

use std::path::Path;

use midwatch_api::ops::{Environment, Open, SessionOptions, TurnOptions};
use midwatch_api::session::{SessionSpec, TurnRules};
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Result, SessionId, limits};

use self::confinement::format_fallback_warning;
use crate::{AgentCatalog, Config, Home, SCRIPTED, find_workspace_root, resolve_working_directory};

const MAX_NAME_LENGTH: usize = 100;

/// The parameters of a request to open a session, without its prompt text.
#[derive(Debug, Clone, Copy)]
pub struct SessionRequest<'a> {
    /// The session's working directory, which need not be canonical.
    pub directory: &'a Path,
    /// The options that apply to the entire session.
    pub options: &'a SessionOptions,
    /// The options that become the session's default turn rules.
    pub rules: &'a TurnOptions,
    /// The caller's environment, whose `PATH` determines the installed agents.
    pub environment: &'a Environment,
}

impl<'a> From<&'a Open> for SessionRequest<'a> {
    fn from(Open { directory, options, prompt }: &'a Open) -> Self {
        Self { directory, options, rules: &prompt.rules, environment: &prompt.environment }
    }
}

/// A session whose settings are resolved, and that is ready to be opened.
#[derive(Debug)]
pub struct ResolvedSession {
    /// The effective settings.
    pub spec: SessionSpec,
    /// Warnings about the agent file, to show to the user.
    pub warnings: Vec<String>,
}

impl ResolvedSession {
    /// Resolves `request`. In order of precedence, settings come from the command line, the agent,
    /// the workspace and the top level of the config.
    pub fn new(home: &Home, config: &Config, request: SessionRequest<'_>) -> Result<Self> {
        let SessionRequest { directory, options, rules, environment } = request;
        let (config, requested_directory) = (&*config.apply_confinement(options), directory);
        let directory = resolve_working_directory(directory)?;
        let workspace = &find_workspace_root(&directory);
        let catalog = AgentCatalog { home, config, workspace, environment };
        let name = options.agent.clone().map_or_else(|| catalog.resolve_default_name(), Ok)?;
        let agent = catalog.find_agent(&name)?;
        if options.script.is_some() && agent.provider.name != SCRIPTED {
            return Err(Code::Usage.with_message("--script is for `--agent scripted` alone"));
        }
        options.name.as_deref().map_or(Ok(()), validate_name)?;

        let needs_confinement = catalog.needs_confinement(&agent, options);
        let obstacle = needs_confinement
            .then(|| catalog.find_confinement_obstacle(options, [&agent.provider]))
            .flatten();
        if let Some(obstacle) = obstacle.as_ref().filter(|_| options.confined) {
            let message = format!("the agent `{name}` cannot do confined work: {obstacle}");
            return Err(Code::Usage.with_message(message));
        }
        let confined = needs_confinement && obstacle.is_none();
        let sandbox = options.sandbox || confined;
        sandbox.then(|| home.require_no_symlinks(requested_directory)).transpose()?;
        let level = options.permissions.unwrap_or(agent.permissions);

        let permissions_warning =
            agent.permissions_warning.filter(|_| options.permissions.is_none());
        let backend = options.backend.as_ref().or(config.default_backend.as_ref());
        let spec = SessionSpec {
            id: SessionId::random(),
            name: options.name.clone(),
            agent: agent.name,
            provider: agent.provider.name,
            model: options.model.clone().or(agent.model),
            instructions: agent.instructions,
            script: options.script.as_ref().map(|script| directory.join(script)),
            backend: backend.map_or(LOCAL_BACKEND, String::as_str).to_owned(),
            sandbox,
            confined,
            checkout: Some(crate::find_checkout_root(&directory).to_owned())
                .filter(|root| sandbox && root.join(".git").exists()),
            task: None,
            permissions: if confined { level } else { level.to_unconfined() },
            allow: options.allow.clone(),
            rules: resolve_turn_rules(&build_default_rules(config, workspace), rules)?,
            workspace: workspace.to_owned(),
            directory: directory.clone(),
            lineage: None,
        };
        let fallback_warning = obstacle.as_deref().map(format_fallback_warning);
        let warnings = [agent.ignored_keys_warning, permissions_warning, fallback_warning];
        Ok(Self { spec, warnings: warnings.into_iter().flatten().collect() })
    }
}

fn build_default_rules(config: &Config, workspace: &Path) -> TurnRules {
    TurnRules {
        verify: config.get_workspace_settings(workspace).verify,
        protect: Vec::new(),
        attempts: config.limits.attempts.get(),
        timeout: config.limits.turn,
        unattended: false,
        task_check: None,
        read_only: false,
        retry_until: None,
        max_permissions: None,
        origin: None,
    }
}

/// Returns `defaults` with one turn's `options` applied. Fails if an option is invalid.
pub fn resolve_turn_rules(defaults: &TurnRules, options: &TurnOptions) -> Result<TurnRules> {
    validate_verify_command(options.verify.as_deref())?;
    if options.attempts == Some(0) {
        return Err(Code::Usage.with_message("--attempts must be at least 1"));
    }
    limits::PROTECTED_GLOBS.check("--protect", options.protect.len())?;
    let added = options.protect.iter().filter(|glob| !defaults.protect.contains(glob));
    Ok(TurnRules {
        verify: options.verify.clone().or(defaults.verify.clone()).filter(|_| !options.no_verify),
        protect: defaults.protect.iter().chain(added).cloned().collect(),
        attempts: options.attempts.unwrap_or(defaults.attempts),
        timeout: options.timeout.unwrap_or(defaults.timeout),
        unattended: options.unattended,
        task_check: options.task_check.clone(),
        read_only: options.read_only,
        retry_until: options.retry_until,
        max_permissions: None,
        origin: None,
    })
}

/// Rejects a blank `--verify` command, such as an unset shell variable, which would always pass.
pub fn validate_verify_command(command: Option<&str>) -> Result<()> {
    if command.is_some_and(|command| command.trim().is_empty()) {
        return Err(Code::Usage
            .with_message("--verify is empty")
            .hint("For no check, use --no-verify."));
    }
    Ok(())
}

/// Fails unless `name` is non-blank, at most 100 characters long and without control characters.
pub fn validate_name(name: &str) -> Result<()> {
    if name.trim().is_empty()
        || name.chars().count() > MAX_NAME_LENGTH
        || name.contains(char::is_control)
    {
        return Err(Code::Usage
            .with_message(format!("a name is one line of 1 to {MAX_NAME_LENGTH} characters")));
    }
    Ok(())
}
