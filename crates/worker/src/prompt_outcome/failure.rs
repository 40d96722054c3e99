//! Classifies an agent's error by what resolves it: waiting, the user, or a new conversation.

use std::sync::LazyLock;

use jiff::Timestamp;
use midwatch_acp::schema;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Error};
use regex_lite::Regex;
use serde_json::Value;

use super::compile_regex;

const MAX_MESSAGE_CHARS: usize = 1000;

/// A classified error of the agent or of its provider.
#[derive(Debug, PartialEq)]
pub(crate) struct AgentFailure {
    /// The kind of failure. [`Code::AgentError`] if it is not recognized.
    pub code: Code,
    message: String,
    /// When the limit resets, according to the error's structured data.
    pub resets_at: Option<Timestamp>,
}

impl AgentFailure {
    pub fn new(code: Code, message: &str) -> Self {
        Self { code, message: to_single_line(message), resets_at: None }
    }

    pub fn from_rpc_error(error: &schema::Error) -> Self {
        Self::from_described_rpc_error(error, &format_rpc_error(error))
    }

    /// Classifies `error`, with `description` in place of its own message.
    pub(super) fn from_described_rpc_error(error: &schema::Error, description: &str) -> Self {
        let (data, message) =
            (error.data.as_ref().unwrap_or(&Value::Null), to_single_line(description));
        let code = classify_error(Some(error.code.into()), data, &message);
        Self { code, message, resets_at: find_reset_time(data) }
    }

    /// Classifies `text`, which is known to be an error message.
    pub(super) fn from_text(text: &str) -> Self {
        let message = to_single_line(text);
        Self { code: classify_error(None, &Value::Null, &message), message, resets_at: None }
    }

    pub fn into_error(self, login_hint: Option<&str>) -> Error {
        let (summary, hint) = match self.code {
            Code::UsageLimit => ("the agent hit a limit", None),
            Code::ProviderUnavailable => ("the provider is unavailable", None),
            Code::LoginRequired => (
                "the agent is not logged in",
                login_hint.or(Some("Log in with the agent's own program.")),
            ),
            Code::AccountError => (
                "the provider rejects the account",
                Some("Check the account's credit, spending limit and access with the provider."),
            ),
            Code::ContextFull => (
                "the model's context is full",
                Some("Shorten the prompt, or choose a model with a larger context."),
            ),
            Code::AgentRefused => ("the model did not answer", None),
            _ => ("the agent failed", None),
        };
        let message = format!("{summary}: {}", self.message);
        Error { code: self.code, message, hint: hint.map(Into::into) }
    }
}

/// Returns the code for an error with the JSON-RPC code `rpc_code`, `data` and `message`.
///
/// Specific wording takes precedence over tags and statuses, which are coarse: providers report
/// spent credit with 400, 402 or 429, and a full context as a bad request. Generic wording is the
/// last resort, because a bad request's message may quote any part of the request.
fn classify_error(rpc_code: Option<i32>, data: &Value, message: &str) -> Code {
    static SPECIFIC_WORDING: LazyLock<[(Regex, Code); 4]> = LazyLock::new(|| {
        [
            (
                r"(prompt|input) is too long|request.too.large|context.length.exceeded|maximum (context|prompt) length|(exceed|reached|out of room)[^.]{0,40}context (window|length|limit|size)|input token count.{0,40}exceeds",
                Code::ContextFull,
            ),
            (
                r"content.?(filter|policy)|violat\w+ (our|the) usage polic|safety (settings|system)",
                Code::AgentRefused,
            ),
            (
                r"run /login|(oauth|access|refresh) (token|session)[^.]{0,30}(expired|revoked|refreshed)|(login|api.?key) (has )?expired|(invalid|incorrect).{0,4}api.?key|key not valid|invalid_grant",
                Code::LoginRequired,
            ),
            (
                r"credit balance|insufficient.(quota|credit|balance|funds)|out of (usage )?credits|out of (extra )?usage|payment required|(spend|spending) (cap|limit)|billing (hard limit|account|is not)|plan and billing details|(account|organization|allocation)[^.]{0,30}(disabled|suspended|deactivated|on hold)|seat type doesn|usage limit is set to|upgrade to plus:|specified api usage limits",
                Code::AccountError,
            ),
        ]
        .map(|(pattern, code)| (compile_regex(pattern), code))
    });
    static GENERIC_WORDING: LazyLock<[(Regex, Code); 3]> = LazyLock::new(|| {
        [
            (
                r"(rate|usage).?limit|too many requests|(^|[^k] |_)quota|resource.{0,10}exhausted|(hit|reached) your .{0,30}limit|(hour|daily|weekly|session) limit reached",
                Code::UsageLimit,
            ),
            (
                r"unauthori[sz]ed|authenticat(e|ion)|not logged in|(log|sign) ?in again",
                Code::LoginRequired,
            ),
            (
                r"overloaded|at capacity|high (demand|load)|server (had an )?error|(service|temporarily|capacity is) unavailable|bad gateway|gateway time-?out|stream disconnected|connection (error|reset|refused|closed)|(unable to|cannot) connect to api|error sending request|fetch failed|request timed out|socket hang up|\be(connreset|connrefused|timedout|notfound|ai_again)\b",
                Code::ProviderUnavailable,
            ),
        ]
        .map(|(pattern, code)| (compile_regex(pattern), code))
    });
    static RESET_WORDING: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r"\bresets?\b|(retry|try again) (in|at|after)\b"));
    let match_wording = |patterns: &[(Regex, Code)]| {
        patterns.iter().find(|(pattern, _)| pattern.is_match(message)).map(|&(_, code)| code)
    };
    // Gemini words its rate limits like spent credit, and uses the HTTP status as the error code.
    let is_temporary = || {
        rpc_code == Some(429) || find_reset_time(data).is_some() || RESET_WORDING.is_match(message)
    };
    match match_wording(&*SPECIFIC_WORDING) {
        Some(Code::AccountError) if is_temporary() => Code::UsageLimit,
        Some(code) => code,
        None => classify_tag(data)
            .or_else(|| rpc_code.and_then(classify_status))
            .or_else(|| find_http_status(data, message).and_then(classify_status))
            .or_else(|| match_wording(&*GENERIC_WORDING))
            .unwrap_or(Code::AgentError),
    }
}

/// Classifies by the name that Claude, Codex or OpenCode gives the error in `data`.
fn classify_tag(data: &Value) -> Option<Code> {
    let tag =
        ["errorKind", "codexErrorInfo", "errorName"].iter().find_map(|key| data[key].as_str());
    Some(match tag? {
        "rate_limit" | "rateLimitExceeded" | "usageLimitExceeded" => Code::UsageLimit,
        "overloaded"
        | "server_error"
        | "serverOverloaded"
        | "internalServerError"
        | "flexUnavailable" => Code::ProviderUnavailable,
        "authentication_failed" | "cloud_credential_error" | "unauthorized" => Code::LoginRequired,
        "billing_error" | "account_on_hold" | "oauth_org_not_allowed" | "verification_required" => {
            Code::AccountError
        }
        "contextWindowExceeded" | "ContextOverflowError" => Code::ContextFull,
        "cyberPolicy" | "misalignmentPolicyViolation" => Code::AgentRefused,
        _ => return None,
    })
}

/// Classifies an HTTP status, or one of ACP's error codes.
fn classify_status(status: i32) -> Option<Code> {
    const AUTHENTICATION_REQUIRED: i32 = -32000;
    const QUOTA_EXCEEDED: i32 = -32003;
    Some(match status {
        401 | AUTHENTICATION_REQUIRED => Code::LoginRequired,
        402 | 403 => Code::AccountError,
        413 => Code::ContextFull,
        429 | QUOTA_EXCEEDED => Code::UsageLimit,
        408 | 500..600 => Code::ProviderUnavailable,
        400..500 => Code::AgentError,
        _ => return None,
    })
}

/// Returns the HTTP status that Codex nests in `data`, or else one that `message` labels as such.
fn find_http_status(data: &Value, message: &str) -> Option<i32> {
    static STATUS: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r"\b(?:error|status|http|code)\W{1,3}([45]\d\d)\b"));
    let mut variants = data["codexErrorInfo"].as_object().into_iter().flat_map(|map| map.values());
    variants
        .find_map(|variant| variant["httpStatusCode"].as_i64()?.try_into().ok())
        .or_else(|| STATUS.captures(message)?[1].parse().ok())
}

fn find_reset_time(data: &Value) -> Option<Timestamp> {
    let parsed = data["resetsAt"].as_str().and_then(|time| time.parse().ok());
    parsed.or_else(|| Timestamp::from_second(data["rateLimit"]["resetsAt"].as_i64()?).ok())
}

/// Whether the whole of `message` is an error that an agent has printed in place of a reply.
///
/// It must begin exactly as such an error does, and be one paragraph without Markdown. A model that
/// writes about an error introduces it, quotes it, or continues the sentence in lower case.
pub(super) fn is_error_message(message: &str) -> bool {
    static ERROR_START: LazyLock<Regex> = LazyLock::new(|| {
        compile_regex(concat!(
            r"(?-i)^(?:",
            r"(?:Failed to authenticate\. )?\[?API Error(?: \([^)]*\))?: (?:\d{3} )?(?:[A-Z{(]|\d{3}$)",
            r"|(?:Error: [45]\d\d|(?:unexpected|exceeded retry limit, last) status:? [45]\d\d)(?: [A-Z{]|$)",
            r"|stream disconnected before completion: ",
            r"|Failed to authenticate: OAuth ",
            r"|Claude AI usage limit reached\|\d+$",
            r"|You['’]ve (?:hit|reached) your (?:\w+ )?limit(?:\. [A-Z]|\.?$| ·)",
            r"|(?:Prompt is too long|Credit balance is too low|Invalid API key|Not logged in|Login expired)(?:$| ·)",
            r")",
        ))
    });
    let is_api_response = || {
        let body: Value = serde_json::from_str(message).unwrap_or_default();
        body["type"] == "error" && body["error"]["message"].is_string()
    };
    !message.contains("\n\n")
        && !message.contains('`')
        && (ERROR_START.is_match(message) || is_api_response())
}

pub(crate) fn format_rpc_error(error: &schema::Error) -> String {
    let message = error.message.trim_start_matches("Internal error: ");
    match error.data.as_ref().and_then(|data| data.as_str().or(data["details"].as_str())) {
        Some(details) => to_single_line(&format!("{message}: {details}")),
        None => to_single_line(message),
    }
}

fn to_single_line(text: &str) -> String {
    truncate_first_line(&text.split_whitespace().collect::<Vec<_>>().join(" "), MAX_MESSAGE_CHARS)
}
