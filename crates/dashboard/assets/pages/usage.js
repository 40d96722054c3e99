// Agent usage in the last 30 days: by day, by agent and by task.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import {
  getRunUrl,
  formatCount,
  renderEmptyState,
  renderHeader,
  renderSection,
  renderTabs,
} from "../widgets.js";

/**
 * @typedef {import("../api.js").Schemas["UsageRow"]} Row
 * @typedef {keyof typeof MEASURES} Measure
 */

const DAYS = 30;
const MAX_RANKING_ROWS = 12;
const MEASURES = {
  turns: (/** @type {number} */ amount) => formatCount(amount, "turn"),
  tokens: (/** @type {number} */ amount) => formatCount(amount, "token"),
  cost: (/** @type {number} */ amount) => `$${amount.toFixed(2)}`,
};
const NAMES = /** @type {Measure[]} */ (Object.keys(MEASURES));

/**
 * @param {Row[]} rows
 * @param {Measure} measure
 */
function renderChart(rows, measure) {
  const maximum = Math.max(...rows.map((row) => row[measure]));
  // The daemon's current date may be later than the browser's.
  const last = Math.max(
    Date.parse(new Date().toLocaleDateString("sv")),
    Date.parse(rows[0]?.group ?? ""),
  );
  const bars = Array.from({ length: DAYS }, (_, index) => {
    const date = new Date(last - (DAYS - 1 - index) * 86_400_000).toISOString().slice(0, 10);
    const amount = rows.find((row) => row.group === date)?.[measure] ?? 0;
    const title = `${date}: ${MEASURES[measure](amount)}`;
    const props = {
      title,
      role: "img",
      "aria-label": title,
      vars: { share: amount && amount / maximum },
    };
    return h("div", props, h("i"), h("small", {}, index % 5 === 4 && date.slice(5)));
  });
  return h(
    "div.panel",
    {},
    h("small.dim", {}, `The busiest day: ${MEASURES[measure](maximum)}`),
    h("div.chart", {}, bars),
  );
}

/**
 * @param {Row[]} rows
 * @param {Measure} measure
 */
function renderRanking(rows, measure) {
  const ranked = rows.toSorted((a, b) => b[measure] - a[measure]).slice(0, MAX_RANKING_ROWS);
  const lines = ranked.map((row) => {
    const name = row.title
      ? h("a", { href: getRunUrl(row.group) }, row.title)
      : h("span", {}, row.group);
    const bar = h("i", { vars: { share: row[measure] / (ranked[0]?.[measure] || 1) } });
    return [h("span.what", {}, name), bar, h("span.dim", {}, MEASURES[measure](row[measure]))];
  });
  return h("div.panel.ranking", {}, lines.flat());
}

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => async () => {
  const measure = NAMES.find((name) => name === view.id) ?? "turns";
  /** @param {"day" | "agent" | "task"} by */
  const load = (by) => callOperation("usage", { by, days: DAYS });
  const [days, agents, tasks] = await Promise.all([load("day"), load("agent"), load("task")]);
  const totals = NAMES.map((name) => MEASURES[name](days.reduce((sum, row) => sum + row[name], 0)));
  return () => [
    renderHeader("Usage", [`Last ${DAYS} days`, ...totals], renderTabs("usage", NAMES, measure)),
    days.length
      ? renderChart(days, measure)
      : renderEmptyState("Turns, tokens and cost show here as agents report them."),
    agents.length > 0 && renderSection("By agent", renderRanking(agents, measure)),
    tasks.length > 0 && renderSection("By task", renderRanking(tasks, measure)),
  ];
};
