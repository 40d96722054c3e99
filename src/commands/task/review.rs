//! `task review`.

use midwatch_api::Result;
use midwatch_api::ops::Environment;
use midwatch_api::task::Task;
use midwatch_api::task::ops::{ShowTask, TaskAction};
use midwatch_api::task::results::CleanTask;

use super::deliver::{self, colorize_patch};
use super::{build_action_request, build_send_request};
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, BOLD, DIM, Format, apply_style, escape_single_line, task as task_text};

/// The number of patch lines that are shown without a pager, before the user asks for the full diff.
const PATCH_PREVIEW_LINES: usize = 200;

#[derive(PartialEq)]
enum ReviewFlow {
    Continue,
    Quit,
}

/// With `--json`, lists the tasks to review without prompting.
pub fn review_tasks(daemon: &mut Connection, format: Format) -> Result<Exit> {
    let mut tasks =
        super::list::list_retained_tasks(daemon, midwatch_api::task::ops::RetainedWork::Unmerged)?;
    tasks.retain(|task| !task.accepted);
    if format == Format::Json {
        return ui::print_json(&tasks).map(|()| Exit::Done);
    } else if tasks.is_empty() {
        ui::print_note("this workspace has no result to review");
    }
    for (task, number) in tasks.iter().zip(1..) {
        // Reload the task, because an earlier answer can have made it stale.
        let task = daemon.call(&ShowTask { task: task.id })?;
        let heading = format!(
            "[{number}/{}] {} {}",
            tasks.len(),
            escape_single_line(&task.format_label()),
            escape_single_line(&task.spec.title)
        );
        ui::write_stdout(&format!(
            "{}\n{}\n\n",
            apply_style(BOLD, heading),
            task_text::render_status(&task)
        ));
        if task.is_unmerged() && review_task(daemon, &task)? == ReviewFlow::Quit {
            break;
        }
    }
    Ok(Exit::Done)
}

fn review_task(daemon: &mut Connection, task: &Task) -> Result<ReviewFlow> {
    let diff = deliver::fetch_diff(daemon, task.id)?;
    let report = task_text::render_result(task);
    let full_text = format!("{report}\n\n{}", colorize_patch(&diff.patch, usize::MAX));
    if !ui::show_in_pager(&full_text) {
        ui::write_stdout(&format!(
            "{report}\n\n{}",
            colorize_patch(&diff.patch, PATCH_PREVIEW_LINES)
        ));
        if diff.patch.lines().nth(PATCH_PREVIEW_LINES).is_some() {
            ui::write_stdout(&format!(
                "{}\n\n{}\n",
                apply_style(DIM, "… v shows the whole diff"),
                deliver::render_diff_stat(&diff)
            ));
        }
    }
    // A task with a pull request is merged on the forge, not locally.
    let has_pull_request = task.pull_request.as_ref().is_some_and(|request| request.url.is_some());
    let accept = if has_pull_request { "[a]ccept" } else { "[a]ccept and merge" };
    loop {
        let Some(choice) =
            ui::prompt_line(&format!("\n{accept}, [r]evise, [d]iscard, [s]kip or [q]uit?"))?
        else {
            return Ok(ReviewFlow::Quit);
        };
        let action_result = match choice.to_lowercase().as_str() {
            "a" | "accept" if has_pull_request => daemon
                .call(&build_action_request(task.id, TaskAction::Approve))
                .map(|updated| task_text::render_status_line(&updated)),
            "a" | "accept" => {
                deliver::merge_task(daemon, task.id, false, false).map(|(line, ..)| line)
            }
            "r" | "revise" => {
                match ui::prompt_line("What should change?")?.filter(|text| !text.is_empty()) {
                    Some(text) => daemon
                        .call(&build_send_request(task.id, text))
                        .map(|updated| task_text::render_status_line(&updated)),
                    None => continue,
                }
            }
            "d" | "discard" => {
                let discard = CleanTask {
                    task: task.id,
                    force: true,
                    environment: Environment::from_process(),
                };
                let pull_request_note =
                    if has_pull_request { "; its pull request stays open" } else { "" };
                daemon.call(&discard).map(|discarded| {
                    task_text::append_saved_work(
                        format!("{} is discarded{pull_request_note}", discarded.id),
                        &discarded,
                    )
                })
            }
            "v" => {
                if !ui::show_in_pager(&full_text) {
                    ui::write_stdout(&colorize_patch(&diff.patch, usize::MAX));
                }
                continue;
            }
            "s" | "skip" => Ok(String::new()),
            "q" | "quit" => return Ok(ReviewFlow::Quit),
            _ => continue,
        };
        match action_result {
            Ok(line) => {
                ui::write_stdout(&format!("{line}\n\n"));
                return Ok(ReviewFlow::Continue);
            }
            Err(error) => ui::print_error(&error, Format::Text),
        }
    }
}
