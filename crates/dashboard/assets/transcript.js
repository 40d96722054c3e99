// Renders a session's events as a conversation.

import { h } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import {
  renderBadge,
  formatCount,
  describeAction,
  renderDiff,
  renderFacts,
  renderOutput,
  formatUsage,
  renderStatusBadge,
  renderRelativeTime,
  formatName,
} from "./widgets.js";

/**
 * @typedef {import("./api.js").Schemas["Record"]} Event
 * @typedef {import("./dom.js").Content} Content
 * @typedef {import("./markdown.js").Prose & { event: Event, seq: number, node?: import("./dom.js").OptionalChild }} Block
 *   One rendered unit: adjacent text chunks, or the newest event of a tool call or a check.
 */

/**
 * @param {Block[]} blocks
 * @param {Event} event
 */
export function appendEvent(blocks, event) {
  const last = blocks.at(-1);
  const isText = event.type === "text" || event.type === "thought";
  const startBlock = blocks.slice(-50).findLast((block) => isEndOf(block.event, event));
  if (isText && last && last.event.type === event.type) {
    last.text += event.text;
  } else if (startBlock) {
    Object.assign(startBlock, { event, node: undefined });
  } else {
    blocks.push({ event, seq: event.seq, text: isText ? event.text : "" });
  }
}

/**
 * @param {Event} start
 * @param {Event} event
 */
function isEndOf(start, event) {
  if (start.type === "tool.started")
    return event.type === "tool.ended" && event.call === start.call;
  return start.type === "check.started" && event.type === "check.ended";
}

/** @param {Block} block */
export function renderBlock(block) {
  const { event, seq } = block;
  if (event.type === "text") return h("div", { key: seq }, renderMarkdown(block));
  if (event.type === "thought")
    return h("div", { key: seq }, renderCollapsible("Thinking", renderMarkdown(block)));
  if (block.node === undefined) {
    const content = renderEvent(event);
    block.node = content ? h("div", { key: seq }, content) : null;
  }
  return block.node;
}

/**
 * @param {Content} summary
 * @param {Content} body
 */
function renderCollapsible(summary, body, open = false) {
  return h("details", { open }, h("summary", { "data-stop": true }, summary), body);
}

/** @param {...Content} content */
const renderAside = (...content) => h("p.aside", {}, ...content);

/** @param {string} text */
const renderCode = (text) => h("code", {}, text);

/**
 * @param {Event} event
 * @returns {Content}
 */
function renderEvent(event) {
  switch (event.type) {
    case "turn.queued":
      return h(
        "div.prompt",
        {},
        renderFacts([`Turn ${event.turn}`, renderRelativeTime(event.at)]),
        h("p", {}, event.prompt),
      );
    case "prompt":
      return (
        event.text &&
        renderCollapsible(
          `Attempt ${event.attempt}: what the agent was told`,
          renderOutput(event.text),
        )
      );
    case "tool.started":
      return renderAside(renderBadge("busy", "running"), renderCode(describeAction(event.action)));
    case "tool.ended": {
      const { action } = event;
      const body = [
        action.command && renderOutput(action.command),
        action.diff && renderDiff(action.diff),
      ];
      const outputNode = event.output
        ? renderOutput(event.output)
        : !action.diff && renderAside("No output.");
      return renderCollapsible(
        [!event.ok && renderBadge("bad", "failed"), renderCode(describeAction(action))],
        [...body, outputNode],
      );
    }
    case "check.started":
      return renderAside(
        renderBadge("busy", "checking"),
        renderCode(event.command ?? "protected files"),
      );
    case "check.ended": {
      const verdict = event.passed
        ? renderBadge("good", "check passed")
        : renderBadge("bad", "check failed");
      const exit = event.exit_code === null ? "no exit code" : `exit code ${event.exit_code}`;
      const violations = event.breached.map((file) => `${file} is protected, and changed`);
      const facts = renderFacts([
        exit,
        event.tree && `tree ${event.tree.slice(0, 12)}`,
        ...violations,
      ]);
      const summary = [verdict, renderCode(event.command ?? "protected files")];
      return renderCollapsible(
        summary,
        [event.output && renderOutput(event.output), facts],
        !event.passed,
      );
    }
    case "permission.decided":
      return (
        event.verdict === "deny" &&
        renderAside(renderBadge("alert", "denied"), renderCode(describeAction(event.action)))
      );
    case "permission.requested":
      return renderAside("Asked to", renderCode(describeAction(event.action)));
    case "permission.answered":
      return renderAside(event.verdict ? `Answered: ${event.verdict}.` : "The request lapsed.");
    case "permission.expired":
      return renderAside("Denied, as nobody answered.");
    case "turn.held":
      return renderAside(
        renderBadge("alert", formatName(event.cause)),
        "Continues",
        renderRelativeTime(event.until),
        event.hit,
      );
    case "warning":
      return renderAside(renderBadge("alert", "warning"), event.message);
    case "turn.ended":
      return renderTurnResult(event);
    case "session.stopped":
      return renderAside("The session was stopped.");
    default:
      return null;
  }
}

/** @param {Extract<Event, { type: "turn.ended" }>} result */
function renderTurnResult({ outcome, proof, error, changes, usage, denied, findings = [] }) {
  const files =
    changes && (changes.count > 3 ? formatCount(changes.count, "file") : changes.files.join(", "));
  return h(
    "div.ending",
    {},
    renderStatusBadge({ status: outcome, pending_permission: false }, proof),
    renderFacts([
      error?.message,
      error?.hint,
      changes && `changed ${files || "nothing"}`,
      ...formatUsage(usage),
      ...denied.map((action) => `denied: ${action}`),
      ...findings.map(({ path, message }) => `finding: ${path ? `${path}: ` : ""}${message}`),
    ]),
  );
}
