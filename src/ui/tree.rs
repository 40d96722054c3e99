//! Renders trees of tasks and sessions.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use midwatch_api::channel::ChannelMessage;
use midwatch_api::coordinator::{
    Contribution, CoordinatorDecision, DecisionReason, TaskSummary, TaskTree,
};
use midwatch_api::text::truncate_first_line;
use midwatch_api::usage::UsageTotals;

use super::{DIM, apply_style, escape_single_line, summary};

/// Returns `items` in depth-first order, each with its tree-drawing prefix. An item whose parent is
/// not in `items` is a root. Siblings keep their order.
pub fn flatten_tree<T, K: Eq + Hash>(
    items: &[T],
    id: impl Fn(&T) -> K,
    parent: impl Fn(&T) -> Option<K>,
) -> Vec<(String, &T)> {
    let ids: HashSet<_> = items.iter().map(&id).collect();
    let mut children = HashMap::<_, Vec<_>>::new();
    for item in items {
        children
            .entry(parent(item).filter(|parent_id| ids.contains(parent_id)))
            .or_default()
            .push(item);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut stack: Vec<_> =
        roots.into_iter().rev().map(|root| (String::new(), String::new(), root)).collect();
    let mut arranged = Vec::new();
    while let Some((prefix, indent, item)) = stack.pop() {
        arranged.push((prefix, item));
        let child_items = children.remove(&Some(id(item))).unwrap_or_default();
        stack.extend(child_items.into_iter().rev().enumerate().map(|(from_end, child)| {
            let (prefix, continuation) =
                if from_end == 0 { ("└ ", "  ") } else { ("├ ", "│ ") };
            (format!("{indent}{prefix}"), format!("{indent}{continuation}"), child)
        }));
    }
    arranged
}

/// Renders the sections that `task show` adds for a task with subtasks, delegated sessions,
/// messages or coordinator decisions. Returns an empty string for any other task.
pub fn describe_tree(tree: &TaskTree) -> String {
    let TaskTree { tasks, sessions, messages, decisions } = tree;
    let is_shared = tasks.len() > 1 || sessions.iter().any(|session| session.role.is_some());
    let decisions = decisions.iter().filter(|entry| entry.reason != DecisionReason::Disabled);
    let sections = [
        ("decisions on a coordinator", decisions.map(describe_decision).collect()),
        ("tree", if is_shared { render_work_tree(tree) } else { Vec::new() }),
        ("messages", messages.iter().map(describe_message).collect::<Vec<_>>()),
    ];
    let section = |(heading, lines): (&str, Vec<String>)| {
        let lines: Vec<_> =
            lines.iter().map(|line| format!("  {}", escape_single_line(line))).collect();
        (!lines.is_empty()).then(|| format!("{}\n{}", apply_style(DIM, heading), lines.join("\n")))
    };
    sections.into_iter().filter_map(section).collect::<Vec<_>>().join("\n\n")
}

fn render_work_tree(TaskTree { tasks, sessions, .. }: &TaskTree) -> Vec<String> {
    let sessions =
        sessions.iter().map(|session| (None, Some(session.task), describe_contribution(session)));
    let nodes: Vec<_> = sessions
        .chain(tasks.iter().map(|task| (Some(task.task), task.parent, describe_task_node(task))))
        .collect();
    let arranged = flatten_tree(&nodes, |node| node.0, |node| node.1.map(Some));
    let mut total = UsageTotals::default();
    for task in tasks {
        total += task.spent;
    }
    let lines = arranged.into_iter().map(|(prefix, (.., line))| format!("{prefix}{line}"));
    lines.chain([format!("in all: {total}")]).collect()
}

fn describe_task_node(
    TaskSummary { task, title, status, merged_into, parent, .. }: &TaskSummary,
) -> String {
    let merged = if merged_into.is_some() && parent.is_some() { ", merged" } else { "" };
    format!("{task} {} ({status}{merged})", truncate_first_line(title, 60))
}

fn describe_contribution(
    Contribution { session, agent, role, parent, spent: usage, .. }: &Contribution,
) -> String {
    let role = role.as_ref().map_or_default(|role| format!(" as {role}"));
    let parent = parent.map_or_default(|parent| format!(", child of {parent}"));
    format!("{session} {agent}{role}{parent} · {usage}")
}

fn describe_decision(
    CoordinatorDecision { trigger, reason, scope, coordinator, detail, at }: &CoordinatorDecision,
) -> String {
    let run = scope.run.map_or_default(|run| format!(" run {}", run.number));
    let subject = coordinator
        .map(String::from)
        .or(detail.as_ref().map(|text| truncate_first_line(text, 300)));
    let subject = subject.map_or_default(|subject| format!(" ({subject})"));
    format!("{}{run}, on {trigger}: {reason}{subject}", summary::format_local_time(*at))
}

fn describe_message(
    ChannelMessage { channel, kind, from, to, text, sent_at, .. }: &ChannelMessage,
) -> String {
    let from = from.map_or("you".into(), String::from);
    let to = to.map_or_default(|to| format!(" to {to}"));
    format!(
        "{} {channel} {kind} from {from}{to}: {}",
        summary::format_local_time(*sent_at),
        truncate_first_line(text, 200)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_follow_their_parent_and_orphans_are_roots() {
        let items = [("c", "a"), ("a", ""), ("x", "gone"), ("d", "c"), ("e", "a")];
        let arranged = flatten_tree(&items, |item| item.0, |item| Some(item.1));
        let lines: Vec<_> =
            arranged.iter().map(|(prefix, item)| format!("{prefix}{}", item.0)).collect();
        assert_eq!(lines, ["a", "├ c", "│ └ d", "└ e", "x"]);
    }
}
