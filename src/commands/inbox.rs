//! `inbox` and `answer`.

use clap::Args;
use midwatch_api::Result;
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::ops::ListInbox;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{
    self, DIM, Format, WARNING_STYLE, apply_style, escape_control_chars, escape_single_line,
    summary,
};

#[derive(Args)]
pub struct Answer {
    /// The item's id, or a unique prefix of it
    item: String,
    /// allow or deny for a permission or a policy change, retry for a provider backoff, dismiss for a notice
    #[arg(allow_hyphen_values = true)]
    value: String,
    /// Also allow this very command in its workspace from now on
    #[arg(long)]
    always: bool,
}

impl Answer {
    pub fn run(self, format: Format) -> Result<Exit> {
        let Self { item, value, always } = self;
        let answered = Connection::open()?.answer_item(&item, &value, always)?;
        if let Some(pattern) = &answered.saved {
            ui::print_note(&format!("the config now allows `{pattern}` in this workspace"));
        }
        format.print_result(&answered, |answered| {
            format!("{}: {}", answered.answer, escape_single_line(&answered.item.summary))
        })?;
        Ok(Exit::Done)
    }
}

#[derive(Args)]
pub struct Inbox {
    /// How many to list at most, oldest first
    #[arg(long, short = 'n', default_value_t = 500)]
    limit: u32,
}

impl Inbox {
    pub fn run(self, format: Format) -> Result<Exit> {
        format.print_result(
            &Connection::open()?.list(ListInbox::default(), self.limit)?,
            |items| {
                if items.is_empty() {
                    ui::print_note("nothing needs you");
                }
                describe_items(items)
            },
        )?;
        Ok(Exit::Done)
    }
}

pub fn describe_items<'a>(items: impl IntoIterator<Item = &'a Item>) -> String {
    items.into_iter().map(describe_item).collect::<Vec<_>>().join("\n\n")
}

fn describe_item(item: &Item) -> String {
    let Item { id, subject, summary: text, session, added_at } = item;
    let until = match subject {
        Subject::ProviderBackoff { backoff, .. } => {
            format!(" until {}", midwatch_api::clock::format_local_date_time(backoff.until))
        }
        _ => String::new(),
    };
    let heading = format!("{id} {subject}{until}");
    let session = match subject {
        Subject::Question { run, .. } | Subject::Stopped { run } => format!("{run}, "),
        _ => session.map_or_default(|session| format!("{session}, ")),
    };
    let origin = format!("{session}{} ago", summary::format_age(*added_at));
    let reply = escape_single_line(&item.format_answer_command());
    let mut text = escape_control_chars(text).replace('\n', "\n    ");
    if let Subject::Permission { action } = subject {
        text += &summary::render_action_diff(action);
    }
    format!(
        "{} {}\n  {text}\n  {}",
        apply_style(WARNING_STYLE, heading),
        apply_style(DIM, origin),
        apply_style(DIM, reply)
    )
}
