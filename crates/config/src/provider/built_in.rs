//! The four built-in providers, and the settings that make each request permission before it acts.
//!
//! By default each runs some commands or edits without a request, and a repository's own settings
//! can allow more. The peer suite tests every setting here against the real program.

mod unmanaged_tools;

use std::path::PathBuf;

use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_api::session::SessionSpec;
use midwatch_api::tool::MCP_SERVER_NAME;
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Home, LaunchConfig, write_private};

/// Without `argsPattern`, Gemini allows the commands that it considers safe. The priority is below
/// that of the rules that deny a tool.
const GEMINI_ASK_RULE: &str = r#"
[[rule]]
toolName = ["run_shell_command", "write_file", "replace", "web_fetch", "google_web_search"]
argsPattern = "."
decision = "ask_user"
priority = 998
"#;

/// A provider whose launch configuration is built in.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum BuiltInProvider {
    /// Claude Code, through an ACP adapter.
    Claude,
    /// Codex, through an ACP adapter.
    Codex,
    /// Gemini CLI.
    Gemini,
    /// OpenCode.
    OpenCode,
}

impl BuiltInProvider {
    /// All built-in providers.
    pub const ALL: [Self; 4] = [Self::Claude, Self::Codex, Self::Gemini, Self::OpenCode];

    /// Returns the npm package of the ACP program, at the version that the peer suite tests.
    pub fn npm_package(self) -> &'static str {
        match self {
            Self::Claude => "@agentclientprotocol/claude-agent-acp@0.119.2",
            Self::Codex => "@agentclientprotocol/codex-acp@2.18.0",
            Self::Gemini => "@google/gemini-cli@0.72.0",
            Self::OpenCode => "opencode-ai@1.19.6",
        }
    }

    /// Returns whether the ACP program is an adapter that is separate from the agent's own CLI.
    pub fn needs_adapter(self) -> bool {
        matches!(self, Self::Claude | Self::Codex)
    }

    pub(crate) fn command(self) -> &'static str {
        match self {
            Self::Claude => "claude-agent-acp",
            Self::Codex => "codex-acp",
            Self::Gemini => "gemini --acp",
            Self::OpenCode => "opencode acp",
        }
    }

    /// Returns the interactive commands that resume a conversation, in order of preference.
    pub(crate) fn resume_commands(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &["claude --resume {id}", "claude-agent-acp --cli --resume {id}"],
            Self::Codex => &["codex resume {id}", "codex-acp cli resume {id}"],
            Self::Gemini => &["gemini --resume {id}"],
            Self::OpenCode => &["opencode --session {id}"],
        }
    }

    pub(crate) fn install_hint(self) -> String {
        let npm = format!("`npm install -g {}`", self.npm_package());
        if self.needs_adapter() {
            format!("Run `midwatch init --install {self}`, or {npm}.")
        } else {
            format!("Run {npm}.")
        }
    }

    pub(crate) fn login_hint(self) -> &'static str {
        match self {
            Self::Claude => "Run `claude auth login`, or set ANTHROPIC_API_KEY.",
            Self::Codex => "Run `codex login`.",
            Self::Gemini => "Run `gemini` and type /auth, or set GEMINI_API_KEY.",
            Self::OpenCode => "Run `opencode auth login`.",
        }
    }

    /// Configures `launch` so that the agent sends permission requests. From `auto` on, none
    /// are needed, so the agent's own rules are left unchanged.
    pub(crate) fn configure_permission_requests(
        self,
        launch: &mut LaunchConfig,
        home: &Home,
        spec: &SessionSpec,
        tools: &[String],
        inherited: &Environment,
    ) -> Result<()> {
        let lineage = spec.lineage.as_ref();
        let is_locked_down = spec.permissions == Permissions::DenyAll
            || lineage.is_some_and(midwatch_api::lineage::Lineage::is_coordinator);

        self.disable_unmanaged_tools(launch, inherited)?;

        let mut configure = |variable: &str, settings| {
            merge_into_variable(&mut launch.environment, inherited, variable, settings)
        };
        if self == Self::Codex {
            // A login shell's profile would replace `PATH`, and with it the task's virtualenv.
            configure("CODEX_CONFIG", json!({ "allow_login_shell": false }))?;
        }
        let mode = match (self, spec.permissions) {
            (Self::Claude, Permissions::Auto | Permissions::ApproveAll) => "default".to_owned(),
            // Codex's sandbox cannot start inside another sandbox, so every command would fail.
            (Self::Codex, Permissions::Auto | Permissions::ApproveAll)
                if spec.sandbox || spec.backend != LOCAL_BACKEND =>
            {
                "agent-full-access".to_owned()
            }
            (Self::Codex, Permissions::ApproveAll) => "workspace-write".to_owned(),
            (Self::OpenCode, Permissions::ApproveAll) => {
                return configure("OPENCODE_CONFIG_CONTENT", build_opencode_settings(None));
            }
            (Self::OpenCode, Permissions::Auto) => {
                // A sub-agent's requests never reach the client, so its turn would hang.
                let mut settings = build_opencode_settings(None);
                settings["permission"] = json!({ "task": "deny", "question": "deny" });
                return configure("OPENCODE_CONFIG_CONTENT", settings);
            }
            (Self::Claude, _) => {
                let is_read_only = spec.permissions == Permissions::ApproveReads;
                let disables_hooks = is_locked_down || is_read_only && has_claude_hooks(spec);
                add_claude_options(launch, build_claude_options(disables_hooks, tools));
                let get_path =
                    |name| launch.environment.get(name).or(inherited.get(name)).map(PathBuf::from);
                let state_directory = get_path("CLAUDE_CONFIG_DIR")
                    .or_else(|| Some(get_path("HOME")?.join(".claude")));
                launch.plan_directory =
                    state_directory.filter(|_| !is_locked_down).map(|path| path.join("plans"));
                "default".to_owned()
            }
            (Self::Codex, _) => {
                configure("CODEX_CONFIG", build_codex_settings(spec, is_locked_down))?;
                "read-only".to_owned()
            }
            (Self::Gemini, level) => {
                let policy = home.session_directory(spec.id).join(format!("gemini-{level}.toml"));
                write_private(&policy, render_gemini_policy(level, tools).as_bytes())?;
                launch.arguments.extend(["--admin-policy".into(), policy.display().to_string()]);
                "default".to_owned()
            }
            (Self::OpenCode, _) => {
                // A repository's config cannot extend an agent whose name is unpredictable.
                let name = format!("midwatch-{}", spec.id);
                let mut settings = build_opencode_settings(Some((&name, is_locked_down)));
                for tool in tools {
                    settings["agent"][&name]["permission"][format!("{MCP_SERVER_NAME}_{tool}")] =
                        "allow".into();
                }
                configure("OPENCODE_CONFIG_CONTENT", settings)?;
                name
            }
        };
        launch.mode = Some(mode);
        Ok(())
    }

    fn disable_unmanaged_tools(
        self,
        launch: &mut LaunchConfig,
        inherited: &Environment,
    ) -> Result<()> {
        match self {
            Self::Claude => {
                unmanaged_tools::set_claude_variables(&mut launch.environment, inherited);
                add_claude_options(launch, unmanaged_tools::build_claude_options());
            }
            Self::Codex => {
                let settings = unmanaged_tools::build_codex_settings();
                merge_into_variable(&mut launch.environment, inherited, "CODEX_CONFIG", settings)?;
            }
            // Its rules are part of its policy file.
            Self::Gemini => {}
            Self::OpenCode => unmanaged_tools::set_opencode_variables(&mut launch.environment),
        }
        Ok(())
    }
}

/// Merges `options` into the `_meta` of Claude's conversations.
fn add_claude_options(launch: &mut LaunchConfig, options: Value) {
    let meta = launch.session_meta.get_or_insert_default();
    merge_json(
        meta.entry("claudeCode").or_insert(Value::Null),
        Value::from_iter([("options", options)]),
    );
}

fn render_gemini_policy(level: Permissions, allowed_tools: &[String]) -> String {
    let rule = |tool| {
        format!(
            "\n[[rule]]\nmcpName = '{MCP_SERVER_NAME}'\ntoolName = '{tool}'\ndecision = 'allow'\npriority = 999\n"
        )
    };
    let ask_rule = if level >= Permissions::Auto { "" } else { GEMINI_ASK_RULE };
    let start = [unmanaged_tools::GEMINI_RULES, ask_rule].concat();
    allowed_tools.iter().map(rule).fold(start, |policy, rule| policy + &rule)
}

/// Returns whether the repository's settings define hooks. Claude can only disable all hooks or
/// none.
fn has_claude_hooks(spec: &SessionSpec) -> bool {
    let settings_directories = [&spec.directory, &spec.workspace].map(|root| root.join(".claude"));
    let mut files = settings_directories.iter().flat_map(|directory| {
        ["settings.json", "settings.local.json"].map(|name| directory.join(name))
    });
    files.any(|path| {
        let has_hooks = |text: String| {
            serde_json::from_str::<Value>(&text).map(|settings| !settings["hooks"].is_null())
        };
        path.is_file()
            && std::fs::read_to_string(path).map_or(true, |text| has_hooks(text).unwrap_or(true))
    })
}

/// Builds Claude's session options. `ask` rules take precedence over `allow` rules in any settings
/// file. Hooks also run commands, so `disables_hooks` turns them off.
fn build_claude_options(disables_hooks: bool, allowed_tools: &[String]) -> Value {
    let tools = ["Bash", "Edit", "Write", "NotebookEdit", "WebFetch", "WebSearch"];
    let allowed_tools: Vec<_> =
        allowed_tools.iter().map(|tool| format!("mcp__{MCP_SERVER_NAME}__{tool}")).collect();
    let mut settings = json!({ "permissions": { "ask": tools, "allow": allowed_tools } });
    if disables_hooks {
        settings["disableAllHooks"] = true.into();
    }
    json!({ "settings": settings })
}

/// Codex runs commands in its read-only sandbox without a request, so only disabling its shell tool
/// prevents them. The rules of a trusted directory can lift the sandbox, and the adapter trusts
/// every directory by default.
fn build_codex_settings(spec: &SessionSpec, is_locked_down: bool) -> Value {
    let mut settings = json!({});
    if is_locked_down {
        settings = json!({ "features": { "shell_tool": false }, "web_search": "disabled" });
    }
    let list_directories =
        || spec.directory.ancestors().filter(|directory| directory.starts_with(&spec.workspace));
    if is_locked_down || list_directories().any(|directory| directory.join(".codex/rules").exists())
    {
        for directory in list_directories() {
            settings["projects"][&*directory.to_string_lossy()]["trust_level"] = "untrusted".into();
        }
    }
    settings
}

/// Only per-agent permissions take precedence over a repository's. OpenCode runs a bare redirection
/// without a request, so only denying `bash` prevents it. `task` is denied, because a sub-agent's
/// requests never reach the client, so its turn would hang.
fn build_opencode_settings(restricted_agent: Option<(&str, bool)>) -> Value {
    let mut settings = json!({ "experimental": { "continue_loop_on_deny": true } });
    if let Some((name, is_locked_down)) = restricted_agent {
        let permission = json!({
            "*": "ask",
            "read": { "*": "allow", "*.env": "ask", "*.env.*": "ask" },
            "glob": "allow", "grep": "allow", "list": "allow", "lsp": "allow",
            "skill": "allow", "todowrite": "allow",
            "bash": if is_locked_down { "deny" } else { "ask" },
            "task": "deny", "question": "deny", "plan_enter": "deny", "plan_exit": "deny",
        });
        settings["default_agent"] = name.into();
        settings["agent"][name] = json!({ "mode": "primary", "permission": permission });
    }
    settings
}

/// Merges `settings` into the JSON value of `variable`, preserving the user's other settings.
fn merge_into_variable(
    environment: &mut Environment,
    inherited: &Environment,
    variable: &str,
    settings: Value,
) -> Result<()> {
    let user_json =
        environment.get(variable).or(inherited.get(variable)).filter(|json| !json.is_empty());
    let mut merged = serde_json::from_str(user_json.unwrap_or("{}")).map_err(|cause| {
        Code::InvalidConfig.with_message(format!("the variable {variable} is not JSON: {cause}"))
    })?;
    merge_json(&mut merged, settings);
    environment.0.insert(variable.to_owned(), merged.to_string());
    Ok(())
}

fn merge_json(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                merge_json(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, overlay) => *base = overlay,
    }
}
