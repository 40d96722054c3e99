// One task: its status and reason, its check result, its diff and its actions.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import { renderInboxCard } from "../inbox.js";
import { renderMarkdown, parseMarkdown } from "../markdown.js";
import {
  renderActionButton,
  renderBadge,
  capitalize,
  formatCount,
  renderDiff,
  renderFacts,
  renderHeader,
  renderOutput,
  renderError,
  renderRunLink,
  renderSection,
  renderTaskBadge,
  renderTextBox,
  renderRelativeTime,
  formatName,
} from "../widgets.js";

/** @typedef {import("../api.js").Schemas} Schemas */

const MAX_DIFF_LINES = 5000;

/**
 * Returns the actions that the task's status allows, in button order.
 * @param {Schemas["Task"]} task
 * @returns {Schemas["InputTaskAction"][]}
 */
function getAvailableActions({ status, gates }) {
  if (status === "completed") return [];
  if (status === "failed" || status === "canceled") return ["retry"];
  if (status === "needs_attention") return ["retry", "cancel"];
  if (gates.includes("approval")) return ["approve", "cancel"];
  if (gates.includes("preflight")) return ["retry", "start", "cancel"];
  return [gates.length > 0 ? "start" : "pause", "cancel"];
}

/** @param {Schemas["TaskRun"]} run */
function renderRun({ id, status, stage, session, error, output: runOutput, claimed_at, ended_at }) {
  const tone = status === "completed" ? "good" : status === "failed" ? "bad" : "plain";
  const at = ended_at ?? claimed_at;
  const facts = renderFacts([
    id,
    stage && formatName(stage),
    session && ["transcript ", renderRunLink(session)],
    error?.message,
  ]);
  return [
    h(
      "div.row",
      {},
      h("span", {}, renderBadge(tone, formatName(status))),
      facts,
      at && renderRelativeTime(at),
    ),
    runOutput && renderOutput(runOutput),
  ];
}

/** @param {Schemas["Task"]} task */
function renderResultFacts({ result, rules, worktree, merged_into, pull_request, saved }) {
  const url = pull_request?.url;
  return renderFacts([
    rules.verify && result?.proof !== "unchecked" && [h("code", {}, rules.verify), " passed"],
    result?.commit && `commit ${result.commit.slice(0, 10)}`,
    worktree?.branch,
    merged_into && `merged into ${merged_into}`,
    url?.startsWith("https://") && h("a", { href: url, rel: "noreferrer" }, "pull request"),
    ...(result?.edited_tests.map((file) => renderBadge("alert", `edited the test ${file}`)) ?? []),
    ...(result?.evidence?.findings ?? []).map(({ path, message }) =>
      renderBadge("alert", `finding: ${path ? `${path}: ` : ""}${message}`),
    ),
    result?.is_unchanged && renderBadge("alert", "the follow-up changed nothing"),
    ...(saved?.map(({ location }) => `saved in ${location}`) ?? []),
    ...(result?.denied.map((action) => `denied: ${action}`) ?? []),
  ]);
}

/** @param {Schemas["TaskDiff"]} changes */
function renderChanges({ patch, is_cut }) {
  const lines = patch.split("\n");
  const isTruncated = is_cut || lines.length > MAX_DIFF_LINES;
  const rest =
    isTruncated && h("p.aside", {}, "The rest is too long for a page: see `midwatch task diff`.");
  return patch && [renderDiff(lines.slice(0, MAX_DIFF_LINES).join("\n")), rest];
}

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  /** @type {{ seq: number, texts: import("../markdown.js").Prose[], changes: import("../dom.js").Content } | undefined} */
  let details;

  /** @param {Schemas["Task"]} task */
  async function loadDetails(task) {
    const texts = [{ text: task.description }, { text: task.result?.summary ?? "" }];
    const hasWork = task.worktree ?? task.result?.commit;
    const patch =
      hasWork && callOperation("task.diff", { task: task.id }).then(renderChanges, renderError);
    await parseMarkdown(texts);
    return { seq: task.seq, texts, changes: await patch };
  }

  return async () => {
    const task = await callOperation("task.show", { task: view.id });
    if (details?.seq !== task.seq) details = await loadDetails(task);
    const {
      texts: [description, summary],
      changes,
    } = details;
    const buttons = getAvailableActions(task).map((action) =>
      renderActionButton(view, capitalize(action), () =>
        callOperation("task.steer", { task: task.id, action }),
      ),
    );
    const canMerge = task.status === "completed" && task.result?.commit && !task.merged_into;
    const merge =
      canMerge &&
      renderActionButton(view, "Merge", () => callOperation("task.merge", { task: task.id }), {
        class: "primary",
      });
    const spent = task.spent.turns > 0 && formatCount(task.spent.turns, "turn");
    const after = task.after.map((id) => ["after ", renderRunLink(id)]);
    const facts = [
      renderTaskBadge(task),
      task.status !== "completed" && task.reason,
      task.workspace,
      spent,
      ...after,
    ];
    /** @param {string} text */
    const send = (text) =>
      view.runAction(() => callOperation("task.send", { task: task.id, text }));
    /** @param {Schemas["OpenItem"]} item */
    const belongsToTask = (item) =>
      item.kind === "task" ? item.task === task.id : item.session && item.session === task.session;

    return ({ inbox }) => [
      renderHeader(task.title, facts, merge, buttons),
      h(
        "div.cards",
        {},
        inbox.filter(belongsToTask).map((item) => renderInboxCard(item, view)),
      ),
      description?.text && renderSection("To do", renderMarkdown(description)),
      task.result &&
        renderSection("Result", renderResultFacts(task), summary && renderMarkdown(summary)),
      changes && renderSection("Changes", h("div.panel.changes", {}, changes)),
      task.runs.length > 0 &&
        renderSection("Runs", h("div.list", {}, task.runs.flatMap(renderRun))),
      h("footer", {}, renderTextBox({ label: "Ask for a revision", button: "Send" }, send)),
    ];
  };
};
