// Inbox items, with controls to answer them.

import { callOperation } from "./api.js";
import { h } from "./dom.js";
import {
  renderActionButton,
  renderBadge,
  capitalize,
  renderDiff,
  renderFacts,
  sanitizeText,
  renderOutput,
  renderRunLink,
  renderTextBox,
  renderRelativeTime,
  formatName,
} from "./widgets.js";

/**
 * @typedef {import("./api.js").Schemas["OpenItem"]} Item
 * @typedef {import("./app.js").View} View
 */

/** @type {Record<string, string>} */
const SHORTCUTS = { allow: "a", deny: "d" };

/**
 * @param {Item} item
 * @param {View} view
 */
function renderAnswerControls(item, view) {
  /** @param {string} value */
  const answer = (value, always = false) =>
    callOperation("inbox.answer", { item: item.id, value, always });
  if (item.answers.length === 0) {
    return renderTextBox({ label: "Your answer", button: "Answer" }, (text) =>
      view.runAction(() => answer(text)),
    );
  }
  const buttons = item.answers.map((value, index) => {
    const isDefault = index === 0 && item.answers.length > 1 && item.kind !== "question";
    const props = { class: isDefault && "primary", "aria-keyshortcuts": SHORTCUTS[value] };
    return renderActionButton(view, capitalize(sanitizeText(value)), () => answer(value), props);
  });
  const isCommand = item.kind === "permission" && item.action.command;
  return [
    ...buttons,
    isCommand && renderActionButton(view, "Always allow", () => answer("allow", true)),
  ];
}

/**
 * @param {Item} item
 * @param {View} view
 */
export function renderInboxCard(item, view) {
  const action = item.kind === "permission" ? item.action : undefined;
  const run = "run" in item ? item.run : "task" in item ? item.task : item.session;
  // Omit the command from the summary, because it is shown in full below.
  const [summary = ""] = action?.command
    ? item.summary.split(` ${action.command}`)
    : [item.summary];
  return h(
    "article.card",
    { key: item.id, tabindex: 0, "data-stop": true, "aria-label": formatName(item.kind) },
    h(
      "div.top",
      {},
      renderBadge("alert", formatName(item.kind)),
      renderFacts([run && renderRunLink(run), renderRelativeTime(item.added_at)]),
    ),
    h("p.summary", {}, sanitizeText(summary)),
    action?.command && renderOutput(action.command),
    action?.command &&
      action.paths &&
      h("p.dim", {}, `in ${sanitizeText(action.paths.join(", "))}`),
    action?.diff && renderDiff(action.diff),
    item.kind === "policy_change" &&
      renderOutput(item.proposal.change.body ?? "(the file is removed)"),
    h("div.actions", {}, renderAnswerControls(item, view)),
  );
}

/** Returns a function that shows a desktop notification for each new inbox item. */
export function createNotifier() {
  /** @type {Set<string> | undefined} */
  let known;
  return (/** @type {Item[]} */ items) => {
    const isAllowed = "Notification" in window && Notification.permission === "granted";
    for (const { id, summary } of items) {
      if (isAllowed && known && !known.has(id) && !document.hasFocus()) {
        new Notification("Midwatch", { body: summary, tag: id }).onclick = () => window.focus();
      }
    }
    known = new Set(items.map((item) => item.id));
  };
}
