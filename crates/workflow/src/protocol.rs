//! Steps in the `yield.v1` format. Native workflows add sleeps, and some payload fields.

use midwatch_api::limits::{VALUE, check_argument, check_value};
use midwatch_api::text::truncate_first_line;
use midwatch_api::workflow::{
    StepAnswer, StepKind, StepResponse, WorkflowCompletion, WorkflowRunId,
};
use midwatch_api::{Code, Error, HumanDuration, RawJson, Result, Sequence};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::Schema;

/// The protocol name in every [`Envelope`].
pub const PROTOCOL: &str = "yield.v1";

/// The source that a run is bound to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skill {
    /// The workflow's name.
    pub name: String,
    /// The `skill_version` in a skill's manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The digest of the workflow's source files.
    pub digest: String,
}

/// A request, with the run and the position that it belongs to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Envelope {
    /// Always [`PROTOCOL`].
    pub protocol: String,
    /// The run that the step belongs to.
    pub run_id: WorkflowRunId,
    /// The source that the run was bound to when the step was requested.
    pub skill: Skill,
    /// The step's position in the run, starting at 1.
    pub sequence: Sequence,
    /// The requested step.
    pub request: Request,
}

/// A program's request for one step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The id that the program gives the step. Concurrent steps need different ids.
    pub id: String,
    /// Determines the type of `payload`.
    pub kind: StepKind,
    /// The step's parameters; [`Request::parse_payload`] parses them.
    pub payload: RawJson,
    /// The JSON Schema that the step's result must match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<RawJson>,
}

/// The parsed payload of a [`Request`].
#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum StepPayload {
    /// Runs a shell command.
    Command(CommandPayload),
    /// Gives an instruction to an agent.
    Agent(AgentPayload),
    /// Asks the user.
    Question(Question),
    /// Waits for a duration.
    Sleep(Sleep),
}

/// The payload of a command step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CommandPayload {
    /// The script that `/bin/sh -c` runs.
    pub command: String,
    /// The timeout in seconds. If it is absent or not positive, it is 10 minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<f64>,
    /// Whether the command may be rerun after an interruption without the user's confirmation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retry_safe: bool,
}

/// The payload of an agent step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentPayload {
    /// The task for the agent.
    pub instruction: String,
    /// JSON data that accompanies the instruction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<RawJson>,
    /// The name of the agent to use instead of the run's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// Steps with the same session name share a conversation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// A shell command that must pass before the result is accepted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
}

/// The payload of a question step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    /// The text that is shown to the user.
    pub question: String,
    /// The allowed answers. If it is empty, any text is allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<Choice>,
}

/// One allowed answer to a [`Question`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Choice {
    /// The value that the program receives.
    pub value: String,
    /// The display text of the answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// The payload of a sleep step.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sleep {
    /// Measured from the time at which the step was recorded.
    pub duration: HumanDuration,
}

/// The result of a command step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CommandResult {
    /// The exit code, or -1 if the command was killed by a signal or timed out.
    pub exit_code: i32,
    /// The standard output. Beyond 1 MiB, only its head and tail are kept.
    pub stdout: String,
    /// The standard error, truncated like `stdout`.
    pub stderr: String,
    /// Whether the command was killed at its timeout.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
}

/// The result of a question.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuestionResult {
    /// The user's answer.
    pub value: String,
}

/// A claim that must be true for the run to complete.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Requirement {
    /// The text of the claim.
    pub claim: String,
    /// Whether the claim was true.
    pub passed: bool,
    /// The digest of the evidence, or of the test's command line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence_digest: Option<String>,
}

/// A response in the format of a response file or a skill's journal.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResponseEnvelope {
    /// The run that the response is for.
    pub run_id: String,
    /// The position of the step that the response is for.
    pub sequence: Sequence,
    /// The id of the step that the response is for.
    pub request_id: String,
    /// Whether the step succeeded.
    pub status: ResponseStatus,
    /// The step's result, or a description of its failure.
    #[serde(default)]
    pub result: RawJson,
}

/// The outcome that a [`ResponseEnvelope`] reports.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResponseStatus {
    /// The step succeeded.
    Completed,
    /// The step failed. The response is rejected, and the step stays open.
    Failed,
}

impl From<ResponseEnvelope> for StepResponse {
    fn from(envelope: ResponseEnvelope) -> Self {
        let ResponseEnvelope { run_id, sequence, request_id, status, result } = envelope;
        let answer = match status {
            ResponseStatus::Completed => StepAnswer::Result(result),
            ResponseStatus::Failed => StepAnswer::Failed(result),
        };
        Self {
            sequence,
            answer,
            run_id: Some(run_id),
            request_id: Some(request_id),
            is_sequence_inferred: false,
        }
    }
}

impl Request {
    /// Builds a request in the canonical form to which all native SDKs' requests are normalized.
    pub fn new(id: String, payload: &StepPayload, schema: Option<RawJson>) -> Self {
        let (kind, output_schema) = match payload {
            StepPayload::Command(_) => (StepKind::RunCommand, None),
            StepPayload::Agent(_) => (StepKind::AgentTask, schema),
            StepPayload::Question(question) => (StepKind::AskUser, Some(question.build_schema())),
            StepPayload::Sleep(_) => (StepKind::Sleep, None),
        };
        Self { id, kind, payload: RawJson::from_value(payload), output_schema }
    }

    /// Parses `payload` according to `kind`. A malformed payload is an `InvalidProgramOutput`
    /// error.
    pub fn parse_payload(&self) -> Result<StepPayload> {
        let payload = match self.kind {
            StepKind::RunCommand => self.payload.decode().map(StepPayload::Command),
            StepKind::AgentTask => self.payload.decode().map(StepPayload::Agent),
            StepKind::AskUser => self.payload.decode().map(StepPayload::Question),
            StepKind::Sleep => self.payload.decode().map(StepPayload::Sleep),
        };
        payload
            .map_err(|cause| self.invalid_step_error(&format!("its payload is malformed: {cause}")))
    }

    /// Rejects a new step that could never be performed or answered.
    pub(crate) fn validate(&self) -> Result<()> {
        let schema = self.output_schema.as_ref();
        let payload = self.parse_payload()?;
        self.check_limits(&payload).map_err(|error| self.invalid_step_error(&error.message))?;
        match payload {
            _ if self.id.trim().is_empty() => Err(self.invalid_step_error("its id is empty")),
            // An unset shell variable must not become a check that always passes.
            StepPayload::Agent(AgentPayload { check: Some(check), .. })
                if check.trim().is_empty() =>
            {
                Err(self.invalid_step_error("its check is empty"))
            }
            _ => match schema.map(Schema::compile) {
                Some(Err(cause)) => Err(self.invalid_step_error(&cause)),
                _ => Ok(()),
            },
        }
    }

    fn check_limits(&self, payload: &StepPayload) -> Result<()> {
        let documents = || [&self.payload].into_iter().chain(&self.output_schema);
        VALUE.check("it", documents().map(|document| document.as_str().len()).sum())?;
        documents().try_for_each(|document| check_value("its request", document))?;
        check_argument("its id", &self.id)?;
        match payload {
            StepPayload::Command(CommandPayload { command, .. })
            | StepPayload::Agent(AgentPayload { check: Some(command), .. }) => {
                check_argument("its command", command)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn digest(&self) -> String {
        let schema = self.output_schema.as_ref().map_or("", RawJson::as_str);
        digest(format!("{}\0{}\0{}\0{schema}", self.kind, self.id, self.payload))
    }

    pub(crate) fn invalid_step_error(&self, cause: &str) -> Error {
        let id = truncate_first_line(&self.id, 100);
        Code::InvalidProgramOutput.with_message(format!("the step `{id}` is refused: {cause}"))
    }
}

impl StepPayload {
    /// Returns a one-line summary: the start of the command, instruction or question, or the
    /// duration.
    pub fn title(&self) -> String {
        match self {
            Self::Command(CommandPayload { command: text, .. })
            | Self::Agent(AgentPayload { instruction: text, .. })
            | Self::Question(Question { question: text, .. }) => truncate_first_line(text, 100),
            Self::Sleep(Sleep { duration }) => duration.to_string(),
        }
    }
}

impl Question {
    /// Returns the value of each option.
    pub fn option_values(&self) -> Vec<String> {
        self.options.iter().map(|choice| choice.value.clone()).collect()
    }

    fn build_schema(&self) -> RawJson {
        let mut value = json!({ "type": "string" });
        if !self.options.is_empty() {
            value["enum"] = json!(self.option_values());
        }
        RawJson::from_value(&json!({
            "type": "object",
            "required": ["value"],
            "additionalProperties": false,
            "properties": { "value": value },
        }))
    }
}

/// Rejects an ending whose result or reason exceeds the size limit.
pub(crate) fn check_ending(
    WorkflowCompletion { result, reason, .. }: &WorkflowCompletion,
) -> Result<()> {
    let result = result.iter().try_for_each(|value| check_value("the program's result", value));
    let reason = VALUE.check("the program's reason", reason.as_ref().map_or(0, String::len));
    result.and(reason).map_err(|error| error.with_code(Code::InvalidProgramOutput))
}

/// Returns the SHA-256 digest of `bytes` as `sha256:` and lowercase hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    finalize_digest(Sha256::new_with_prefix(bytes))
}

pub(crate) fn finalize_digest(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn native_question_digest_matches_yield() {
        let question =
            StepPayload::Question(Question { question: "Go?".into(), options: Vec::new() });
        assert_eq!(
            Request::new("q".into(), &question, None).digest(),
            "sha256:f71a5c92019f857ebf53a8ef7c7a5c35fd0ffecb50c28e5131af11583d2a87c1"
        );
    }

    #[test]
    fn result_digest_matches_yield() {
        let (stdout, stderr) = ("<é>\n".into(), String::new());
        let result =
            RawJson::from_value(&CommandResult { exit_code: 0, stdout, stderr, timed_out: false });
        assert_eq!(
            digest(midwatch_api::add_go_escapes(result.to_string())),
            "sha256:dddbd311e150ecb57cdde5b242b5b34e2fd3b68c9d185c267a1116259810f66b"
        );
    }
}
