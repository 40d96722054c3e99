// A workflow run's timeline. It loads the newest entries, and older ones on request.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import { renderInboxCard } from "../inbox.js";
import {
  renderActionButton,
  renderBadge,
  formatCount,
  renderFacts,
  renderHeader,
  sanitizeText,
  renderOutput,
  renderRunLink,
  formatDuration,
  renderStatusBadge,
  renderRelativeTime,
  formatName,
} from "../widgets.js";

/** @typedef {import("../api.js").Reply<"workflow.timeline">[number]} TimelineEntry */

const PAGE_SIZE = 200;

/** @param {TimelineEntry} entry */
function getEntryTone({ type }) {
  if (/rejected|refused|failed|blocked|diverged/.test(type)) return "bad";
  return /completed|passed/.test(type) ? "good" : "plain";
}

/**
 * @param {TimelineEntry} entry
 * @param {string} start
 */
function renderEntry(entry, start) {
  const offset = h(
    "time",
    { title: entry.at },
    `+${formatDuration(Date.parse(entry.at) - Date.parse(start))}`,
  );
  const summary = h("summary", { "data-stop": true }, h("span", {}, sanitizeText(entry.text)));
  const details = h("details", {}, summary, renderOutput(JSON.stringify(entry.data, null, 2)));
  return h("li", { key: entry.seq, class: getEntryTone(entry) }, offset, details);
}

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  const run = view.id;
  let visibleCount = PAGE_SIZE;
  /** @type {Map<number, TimelineEntry>} */
  const entries = new Map();

  return async () => {
    const status = await callOperation("workflow.status", { run });
    const first = Math.max(1, status.seq - visibleCount + 1);
    const seqs = Array.from({ length: status.seq - first + 1 }, (_, index) => first + index);
    for (const seq of seqs) {
      const page = entries.has(seq)
        ? []
        : await callOperation("workflow.timeline", { run, after: seq - 1, limit: PAGE_SIZE });
      for (const entry of page) entries.set(entry.seq, entry);
    }
    const past = seqs
      .flatMap((seq) => entries.get(seq) ?? [])
      .map((entry) => renderEntry(entry, status.started_at));
    const open = status.open.map(({ id, kind, title, due, session }) => {
      const facts = renderFacts([
        id,
        sanitizeText(title),
        session && renderRunLink(session),
        due && renderRelativeTime(due),
      ]);
      return h(
        "li.busy",
        { key: id },
        h("time", {}, "now"),
        h("p.aside", {}, renderBadge("busy", formatName(kind)), facts),
      );
    });
    const facts = [
      renderStatusBadge(status, status.is_proven ? "passed" : undefined),
      formatCount(status.steps, "step"),
      renderRelativeTime(status.started_at),
      status.folder,
    ];
    const cancel =
      !status.ending &&
      renderActionButton(view, "Cancel", () => callOperation("workflow.cancel", { run }));
    const earlier =
      first > 1 &&
      renderActionButton(view, "Show earlier", async () => (visibleCount += PAGE_SIZE));
    const requestIds = new Set(status.requests.map((item) => item.id));

    return ({ inbox }) => [
      renderHeader(status.name ?? status.workflow, facts, cancel),
      h(
        "div.cards",
        {},
        inbox.filter((item) => requestIds.has(item.id)).map((item) => renderInboxCard(item, view)),
      ),
      h("div.actions.pager", {}, earlier),
      h("ol.timeline", {}, past, open),
    ];
  };
};
