//! Parses the output of `gh issue list --json number,title,body,url`. The text of an issue is
//! untrusted, so it is never parsed for settings.

use midwatch_api::Result;
use midwatch_config::TextFile;
use serde::Deserialize;

use super::{Diagnostics, PlanItem};

#[derive(Deserialize)]
struct Issue {
    number: u64,
    title: String,
    body: Option<String>,
    url: String,
}

pub(super) fn parse_items(file: &TextFile, diagnostics: &mut Diagnostics) -> Result<Vec<PlanItem>> {
    let hint = "It takes the output of `gh issue list --json number,title,body,url`.";
    let issues: Vec<Issue> = file.parse_json().map_err(|error| error.hint(hint))?;
    let is_valid_url =
        |url: &str| url.starts_with("http") && url.bytes().all(|byte| byte.is_ascii_graphic());
    for issue in issues.iter().filter(|issue| !is_valid_url(&issue.url)) {
        diagnostics.add_error(1, format!("the `url` of issue {} is not an HTTP URL", issue.number));
    }

    // Issues of several repositories can share a number.
    let mut numbers = std::collections::HashSet::new();
    let build_item = |Issue { number, title, body, url }| PlanItem {
        line: 1,
        title: title.replace(char::is_control, " "),
        description: body.unwrap_or_default().replace("\r\n", "\n"),
        id: numbers.insert(number).then(|| format!("issue-{number}")),
        issue: Some(url),
        ..PlanItem::default()
    };
    Ok(issues.into_iter().map(build_item).collect())
}
