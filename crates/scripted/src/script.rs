//! The script file.

use std::path::{Path, PathBuf};

use midwatch_api::{Code, HumanDuration, Result};
use midwatch_config::TextFile;
use serde::Deserialize;

/// The scripted replies. A prompt that matches none is echoed.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Script {
    pub(crate) reload: ReloadBehavior,
    #[serde(rename = "reply")]
    replies: Vec<ScriptedReply>,
}

/// How a new process responds to a request to load a conversation.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReloadBehavior {
    #[default]
    Works,
    Fails,
    Unsupported,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ScriptedReply {
    /// Text that the prompt must contain.
    #[serde(default)]
    when: String,
    /// How many more times this process may use the reply. Unlimited if absent.
    times: Option<u32>,
    steps: Vec<Step>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Step {
    Say(String),
    Think(String),
    Stream {
        chunks: u32,
        text: String,
    },
    Read(PathBuf),
    Write {
        path: PathBuf,
        text: String,
    },
    Run(String),
    Mcp {
        tool: String,
        #[serde(default)]
        with: serde_json::Map<String, serde_json::Value>,
        keep: Option<String>,
    },
    Sleep(HumanDuration),
    WaitFor(PathBuf),
    Spend {
        tokens: u64,
        usd: f64,
    },
    Fail(String),
    Print(String),
    Exit(i32),
    Hang(HumanDuration),
}

impl Script {
    /// Reads the TOML script at `path`. Fails with `InvalidScript` if it is malformed.
    pub fn load(path: &Path) -> Result<Self> {
        TextFile::read(path, Code::InvalidScript)?.parse_toml()
    }

    /// Returns the steps of the first reply that matches `prompt` and has uses left, and consumes
    /// one use.
    pub(crate) fn take_steps(&mut self, prompt: &str) -> Vec<Step> {
        let is_match =
            |reply: &&mut ScriptedReply| reply.times != Some(0) && prompt.contains(&reply.when);
        let Some(reply) = self.replies.iter_mut().find(is_match) else {
            return vec![Step::Say("{prompt}".into())];
        };
        reply.times = reply.times.map(|times| times - 1);
        reply.steps.clone()
    }
}
