use jiff::{Timestamp, ZonedDateTime};
use midwatch_api::Code::{
    AccountError, AgentError, AgentGaveUp, AgentRefused, ContextFull, LoginRequired,
    ProviderUnavailable, UsageLimit,
};
use midwatch_api::HumanDuration;
use midwatch_api::quota::Quota;
use serde_json::{Value, json};

use super::*;
use crate::quota::parse_quota;

const PROMPT: SentPrompt<'_> =
    SentPrompt { text: "Fix it.", is_unattended: true, allows_empty_reply: false };

fn classify_response(
    prompt: SentPrompt<'_>,
    stop_reason: StopReason,
    stream_updates: impl FnOnce(&mut PromptHints),
) -> Option<Code> {
    let mut hints = PromptHints::default();
    stream_updates(&mut hints);
    let response = Ok(PromptResponse { stop_reason, usage: Some(schema::Usage::new(1)) });
    match PromptOutcome::from_response(prompt, &response, &hints) {
        PromptOutcome::Finished => None,
        PromptOutcome::StoppedEarly(error) => Some(error.code),
        PromptOutcome::Failed(failure) => Some(failure.code),
    }
}

fn classify_reply(prompt: SentPrompt<'_>, reply: &str) -> Option<Code> {
    classify_response(prompt, StopReason::EndTurn, |hints| hints.record_text(reply, None))
}

#[test]
fn errors_are_classified_by_their_code_and_data() {
    let claude = |kind| json!({ "errorKind": kind });
    let codex = |info: Value| json!({ "codexErrorInfo": info });
    let codex_status = |status| codex(json!({"httpConnectionFailed": {"httpStatusCode": status}}));
    let reset = json!({"resetsAt": "2027-01-10T00:00:00Z"});
    let quota_text = "You exceeded your current quota, please check your plan and billing details.";
    for (code, data, message, expected) in [
        (-32603, claude("overloaded"), "", ProviderUnavailable),
        (-32603, claude("server_error"), "", ProviderUnavailable),
        (-32603, claude("rate_limit"), "", UsageLimit),
        (-32603, claude("billing_error"), "", AccountError),
        (-32603, claude("account_on_hold"), "", AccountError),
        (-32603, claude("oauth_org_not_allowed"), "", AccountError),
        (-32603, claude("authentication_failed"), "", LoginRequired),
        (-32603, claude("invalid_request"), "Prompt is too long", ContextFull),
        (-32603, claude("model_not_found"), "There's an issue with the model", AgentError),
        (-32603, codex(json!("serverOverloaded")), "", ProviderUnavailable),
        (-32603, codex(json!("contextWindowExceeded")), "", ContextFull),
        (-32603, codex(json!("cyberPolicy")), "", AgentRefused),
        (-32603, codex_status(502), "", ProviderUnavailable),
        (-32603, codex_status(429), "", UsageLimit),
        (-32603, json!({"errorName": "ContextOverflowError"}), "", ContextFull),
        (-32603, Value::Null, "Internal error", AgentError),
        (-32000, Value::Null, "", LoginRequired),
        (-32003, Value::Null, "", UsageLimit),
        (-32003, Value::Null, "Quota exceeded. Check your plan and billing details.", AccountError),
        (-32003, reset, "You're out of extra usage", UsageLimit),
        (-32603, Value::Null, quota_text, AccountError),
        (429, Value::Null, quota_text, UsageLimit),
        (400, Value::Null, "API key not valid. Please pass a valid API key.", LoginRequired),
        (400, Value::Null, "Unknown field `quota` in tools[0]", AgentError),
        (403, Value::Null, "The caller does not have permission", AccountError),
        (503, Value::Null, "", ProviderUnavailable),
    ] {
        let error = schema::Error::new(code, message).data(data);
        assert_eq!(AgentFailure::from_rpc_error(&error).code, expected, "{error:?}");
    }
}

#[test]
fn errors_are_classified_by_their_text() {
    let cases: [(Code, &[&str]); 7] = [
        (
            ProviderUnavailable,
            &[
                "API Error: 529 Overloaded. This is a server-side issue, usually temporary.",
                "API Error: 500 {\"type\":\"error\"}",
                "API Error: Unable to connect to API (ECONNREFUSED)",
                "API Error: Connection error.",
                "Repeated 529 Overloaded errors",
                "unexpected status 502 Bad Gateway",
                "stream disconnected before completion: error sending request",
                "Selected model is at capacity. Please try a different model.",
                "We’re currently experiencing high demand, which may cause temporary errors.",
                "Internal Server Error",
            ],
        ),
        (
            UsageLimit,
            &[
                "You've hit your weekly limit · resets 3pm (UTC)",
                "You’ve hit your usage limit. Purchase more credits or try again at 3:45 PM.",
                "You're out of extra usage · resets 3pm",
                "exceeded retry limit, last status: 429 Too Many Requests",
                "You have exhausted your daily quota on this model.",
                "5-hour limit reached",
            ],
        ),
        (
            AccountError,
            &[
                "Credit balance is too low",
                "API Error: 400 Your credit balance is too low to access the Anthropic API.",
                "API Error: 400 This organization has been disabled.",
                "Your workspace is out of credits. Add credits to continue.",
                "You hit your spend cap set in your workspace.",
                "Your group's usage limit is set to $0",
                "unexpected status 402 Payment Required",
                "Insufficient Balance",
            ],
        ),
        (
            LoginRequired,
            &[
                "Failed to authenticate: OAuth session expired and could not be refreshed",
                "Your access token could not be refreshed. Please log out and sign in again.",
                "API Error: 403 OAuth token revoked. Please log in again.",
                "Login expired · Run /login to sign in again",
                "Incorrect API key provided",
            ],
        ),
        (
            ContextFull,
            &[
                "API Error: 400 prompt is too long: 214000 tokens > 200000 maximum",
                "API Error: The model has reached its context window limit.",
                "Codex ran out of room in the model's context window.",
                "This model's maximum context length is 128000 tokens.",
                "The input token count (1200000) exceeds the maximum number of tokens allowed",
            ],
        ),
        (AgentRefused, &["stream disconnected before completion: reason: content_filter"]),
        (
            AgentError,
            &[
                "bad input at line 429",
                "cannot parse 503 files",
                "Disk quota exceeded",
                "API Error: 400 tools.3: `authentication` is not a valid name",
            ],
        ),
    ];
    for (expected, messages) in cases {
        for message in messages {
            assert_eq!(AgentFailure::from_text(message).code, expected, "{message}");
        }
    }
}

#[test]
fn reply_fails_only_if_all_of_it_is_an_error_message() {
    let api_response = r#"{"type":"error","error":{"type":"overloaded_error","message":"Busy"}}"#;
    for (reply, expected) in [
        (r#"API Error: 401 {"error":{"message":"OAuth token has expired."}}"#, Some(LoginRequired)),
        ("API Error: 529 Overloaded\n", Some(ProviderUnavailable)),
        ("[API Error: Bad request]", Some(AgentError)),
        (api_response, Some(ProviderUnavailable)),
        ("You've hit your limit · resets 3pm (UTC)", Some(UsageLimit)),
        ("Claude AI usage limit reached|1800000000", Some(UsageLimit)),
        ("Credit balance is too low", Some(AccountError)),
        ("Prompt is too long", Some(ContextFull)),
        ("I now retry on API Error: 529 Overloaded.", None),
        ("API Error: 529 is now retried with a backoff.", None),
        ("API Error: 529 Overloaded is handled in `client.rs`.", None),
        ("API Error: 529 Overloaded\n\nThat came from the mock, which I have fixed.", None),
        ("Prompt is too long for one line, so I wrapped it.", None),
        ("You've hit your limit of open files because the loop leaks one.", None),
        ("Added a rate limit, a quota and authentication.", None),
        (r#"{"error":{"message":"no such user"}}"#, None),
    ] {
        assert_eq!(classify_reply(PROMPT, reply), expected, "{reply}");
    }
}

#[test]
fn error_message_that_is_quoted_or_followed_by_work_does_not_fail() {
    let error = "API Error: 529 Overloaded";
    let echoed = SentPrompt { text: "Say: API Error: 529 Overloaded", ..PROMPT };
    assert_eq!(classify_reply(echoed, error), None);
    let quote_tool_output = |hints: &mut PromptHints| {
        hints.last_tool_output = format!("12:00 {error}\n");
        hints.record_text(error, None);
    };
    assert_eq!(classify_response(PROMPT, StopReason::EndTurn, quote_tool_output), None);
    let continue_work = |hints: &mut PromptHints| {
        hints.record_text(error, None);
        hints.record_tool_call();
    };
    assert_eq!(classify_response(PROMPT, StopReason::EndTurn, continue_work), None);
}

#[test]
fn error_reply_fails_an_attended_turn_instead_of_starting_a_backoff() {
    let attended = SentPrompt { is_unattended: false, ..PROMPT };
    assert_eq!(classify_reply(attended, "API Error: 529 Overloaded"), Some(AgentError));
}

#[test]
fn stop_reason_is_read_with_what_the_agent_has_streamed() {
    use StopReason::{Cancelled, EndTurn, MaxTokens, Refusal};
    type Update = fn(&mut PromptHints);
    let say: Update = |hints| hints.record_text("Done.", None);
    let say_blank: Update = |hints| hints.record_text(" \n", None);
    let say_status: Update = |hints| hints.record_text("last status: 429", None);
    let call: Update = PromptHints::record_tool_call;
    let retry: Update = PromptHints::record_retry;
    let flag_error: Update = PromptHints::record_model_error;
    let cases: [(StopReason, &[Update], Option<Code>); 12] = [
        (EndTurn, &[say], None),
        (EndTurn, &[call], None),
        (EndTurn, &[], Some(AgentRefused)),
        (EndTurn, &[say_blank], Some(AgentRefused)),
        (EndTurn, &[call, retry], Some(AgentRefused)),
        (EndTurn, &[retry, say], None),
        (EndTurn, &[say, flag_error], Some(AgentError)),
        (EndTurn, &[flag_error, say_status], Some(UsageLimit)),
        (Refusal, &[call], Some(AgentRefused)),
        (Cancelled, &[say], Some(AgentGaveUp)),
        (MaxTokens, &[say], Some(AgentGaveUp)),
        (MaxTokens, &[say, call], Some(ContextFull)),
    ];
    for (index, (reason, updates, expected)) in cases.into_iter().enumerate() {
        let stream = |hints: &mut _| updates.iter().for_each(|update| update(hints));
        assert_eq!(classify_response(PROMPT, reason, stream), expected, "case {index}");
    }
    assert_eq!(classify_reply(SentPrompt { allows_empty_reply: true, ..PROMPT }, ""), None);
}

/// 12:00 UTC, in a zone that is five hours behind.
fn get_now() -> ZonedDateTime {
    "2027-01-09T07:00:00[America/New_York]".parse().unwrap()
}

fn compute_retry_time(
    error: &Error,
    resets_at: Option<&str>,
    quota: &Quota,
    count: u32,
) -> Timestamp {
    let input = RetryInput {
        error,
        resets_at: resets_at.map(|time| time.parse().unwrap()),
        quota,
        base_delay: HumanDuration::from_minutes(1),
        backoff_count: count,
    };
    input.compute_retry_time(&get_now())
}

#[test]
fn reset_time_is_read_from_the_message() {
    let no_reset = "01-09T12:01:00";
    for (message, expected) in [
        ("Please retry in 12s.", "01-09T12:00:12"),
        ("Your quota will reset after 1h2m3s.", "01-09T13:02:03"),
        ("Try again in 4 days 2 hours 5 minutes.", "01-13T14:05:00"),
        ("try again in 20 seconds or upgrade", "01-09T12:00:20"),
        ("Resets in 3hr 5min", "01-09T15:05:00"),
        ("or try again at Jan 12th, 2027 3:05 PM.", "01-12T20:05:00"),
        ("Try again at 3:45 PM.", "01-09T20:45:00"),
        ("resets 3pm (Europe/Berlin)", "01-09T14:00:00"),
        ("resets 12am (UTC)", "01-10T00:00:00"),
        ("resets 6am", "01-10T11:00:00"),
        ("resets Jan 14, 3:30pm (UTC)", "01-14T15:30:00"),
        ("resets Feb 1 at 9am (Asia/Tokyo)", "02-01T00:00:00"),
        ("Your limit will reset at 2027-01-10 08:30:00", "01-10T13:30:00"),
        ("resets at 2027-01-11T01:02:03Z", "01-11T01:02:03"),
        ("Claude AI usage limit reached|1799539200", "01-10T00:00:00"),
        ("resets 7am", no_reset),
        ("resets Jan 2, 3pm", no_reset),
        ("try again at Feb 30th, 2027 3:05 PM", no_reset),
        ("retry 3 of 5", no_reset),
        ("retry in 400 days", no_reset),
    ] {
        let actual =
            compute_retry_time(&UsageLimit.with_message(message), None, &<_>::default(), 0);
        assert_eq!(actual.to_string(), format!("2027-{expected}Z"), "{message}");
    }
}

#[test]
fn retry_time_is_the_earliest_reset_that_frees_the_work() {
    let (hours, week, month) =
        ("2027-01-09T15:00:00Z", "2027-01-14T00:00:00Z", "2027-01-31T00:00:00Z");
    let (past, no_reset) = ("2027-01-09T11:00:00Z", "2027-01-09T12:01:00Z");
    let cases: [(_, &[&str], &[&str], _); 7] = [
        (None, &[hours], &[month], hours),
        (Some(month), &[hours], &[month], hours),
        (Some(hours), &[], &[month], hours),
        (None, &[hours, week], &[month], week),
        (None, &[], &[month], no_reset),
        (None, &[past], &[], no_reset),
        (Some(past), &[], &[], no_reset),
    ];
    for (stated, plan_resets, credit_resets, expected) in cases {
        let build_pool = |id, resets: &[&str]| {
            let meters = resets.iter().map(|time| json!({"status": "exceeded", "resetsAt": time}));
            json!({"poolId": id, "meters": meters.collect::<Vec<_>>()})
        };
        let pools = [build_pool("plan", plan_resets), build_pool("extra_usage", credit_resets)];
        let quota = parse_quota(&json!({ "pools": pools }));
        let actual = compute_retry_time(&UsageLimit.with_message(""), stated, &quota, 0);
        assert_eq!(actual.to_string(), expected, "{stated:?} {quota:?}");
    }
}

#[test]
fn backoff_doubles_up_to_the_maximum_of_its_cause() {
    for (code, backoff_count, expected_minutes) in
        [(UsageLimit, 2, 4), (AccountError, 500, 60), (ProviderUnavailable, 500, 10)]
    {
        let actual =
            compute_retry_time(&code.with_message(""), None, &<_>::default(), backoff_count);
        assert_eq!(
            actual,
            HumanDuration::from_minutes(expected_minutes).add_to(get_now().timestamp())
        );
    }
}

#[test]
fn fuzzed_usage_limit_messages_yield_a_future_retry_time() {
    let seeds = [
        "Rate limit reached. Try again in 1h2m3.5s.",
        "Quota spent; reset after 20 min",
        "You've hit your usage limit. Try again at Jan 12th, 2027 3:05 PM (Europe/Berlin).",
    ];
    let dictionary = "retry in ¦.¦ms¦ days¦y¦ago¦9¦unauthorized¦resets ¦am¦:¦9999";
    midwatch_fuzz::Fuzzer::new(&seeds, dictionary).fuzz_text(|text| {
        let error = AgentFailure::from_text(text).into_error(None);
        let until = compute_retry_time(&error, None, &Quota::default(), 0);
        assert!(get_now().timestamp() < until && until < Timestamp::MAX);
        assert!(!error.message.contains('\n') && error.message.chars().count() < 1100);
        error.code == UsageLimit
    });
}
