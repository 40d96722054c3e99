//! Processes the guidance, which is the Markdown body of a policy.

use midwatch_api::heartbeat::DiagnosticCode;

use super::{DiagnosticCollector, Location, keys};

/// Keys that schedule work in other tools' files.
const SCHEDULE_KEYS: [&str; 2] = ["tasks", "cron"];
/// Front matter keys that end up in the body if the `---` fence is mistyped or is not at the top.
const MISPLACED_KEYS: [&str; 5] =
    ["enabled", "min_interval", "active_hours", "quiet_windows", "interval"];

/// Whether `guidance` has no instructions: it contains only headings, comments and bare markup.
pub(super) fn is_empty(guidance: &str) -> bool {
    let text = strip_comments(guidance);
    let lines: Vec<_> = text.lines().map(str::trim).chain([""]).collect();
    let is_underline =
        |line: &str| !line.is_empty() && line.chars().all(|character| character == '=');
    // Dashes under a sentence or a list item are taken as a horizontal rule, not a heading
    // underline.
    let is_title = |line: &str, next: &str| {
        let is_dashes = next.len() > 2 && next.chars().all(|character| character == '-');
        is_underline(next)
            || (is_dashes && line.chars().all(|character| character.is_ascii_alphabetic()))
    };
    lines.array_windows().all(|[line, next]| is_title(line, next) || is_markup_only(line))
}

fn is_markup_only(line: &str) -> bool {
    // Not headings: `#12 is flaky` refers to an issue, and `#alerts: any red?` to a channel.
    let is_heading =
        |rest: &str| rest.starts_with([' ', '\t', '#']) || rest.chars().all(char::is_alphabetic);
    let is_heading = line.strip_prefix('#').is_some_and(is_heading) || line.starts_with("[//]: #");
    let fence = ["```", "~~~"].iter().find_map(|fence| line.strip_prefix(fence));
    let is_fence = fence.is_some_and(|language| !language.trim().contains(' '));
    let item = line.trim_start_matches(char::is_numeric).strip_prefix(['.', ')']).unwrap_or(line);
    let is_markup = |character: char| {
        character.is_whitespace() || "-*+_=>[]\u{200b}\u{feff}".contains(character)
    };
    is_heading || is_fence || item.to_ascii_lowercase().replace("[x]", "").chars().all(is_markup)
}

/// Returns the guidance as it is sent to the agent: without HTML comments, which would cost tokens
/// and could be acted on.
pub(super) fn strip_comments(guidance: &str) -> String {
    replace_comments(guidance, |_| "").trim().to_owned()
}

/// Replaces each HTML comment with the result of `replacement`. A comment in a code span is kept.
fn replace_comments<T: AsRef<str>>(mut text: &str, replacement: impl Fn(&str) -> T) -> String {
    let (mut output, mut is_code) = (String::new(), false);
    while let Some((before, rest)) = text.split_once("<!--")
        && let Some((comment, after)) = rest.split_once("-->")
    {
        is_code ^= before.matches('`').count() % 2 == 1;
        output.push_str(before);
        if is_code {
            output.extend(["<!--", comment, "-->"]);
        } else {
            output.push_str(replacement(comment).as_ref());
        }
        text = after;
    }
    output + text
}

/// Warns about body lines that look like settings. The agent reads them, but Midwatch ignores them.
pub(super) fn warn_about_body_settings(
    body: &str,
    first_line: u64,
    report: &mut DiagnosticCollector,
) {
    let text = replace_comments(body, |comment| comment.matches('\n').collect::<String>());
    for (line_number, line) in (first_line..).zip(text.lines()) {
        let setting = line.trim_start_matches([' ', '\t', '-', '*']);
        let Some((raw_key, _)) = setting.split_once(':') else { continue };
        let key = keys::normalize_key(raw_key);
        // `Tasks:` is a heading in prose.
        let message = if SCHEDULE_KEYS.contains(&raw_key.trim_end()) || key == "cron" {
            format!("`{key}:` in the body schedules nothing; every wake carries all of the text")
        } else if MISPLACED_KEYS.contains(&key.as_str()) {
            format!("`{key}:` in the body sets nothing; settings go between `---` lines at the top")
        } else {
            continue;
        };
        let column = (line.len() - setting.len()) as u64 + 1;
        let location = Location { line_and_column: Some((line_number, column)), ..Location::BODY };
        report.push(DiagnosticCode::HeartbeatBodySettingIgnored, &location, message);
    }
}
