// Tasks, as a board or as a dependency graph.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import { renderGraph } from "../graph.js";
import { createPager } from "../pager.js";
import {
  getRunUrl,
  renderEmptyState,
  renderFacts,
  renderHeader,
  renderTabs,
  renderTaskBadge,
} from "../widgets.js";

/** @typedef {import("../api.js").Schemas["Task"]} Task */

const MAX_TASKS_PER_STATUS = 30;
const GRAPH_PAGE_SIZE = 200;

/** @type {[string, Task["status"][]][]} */
const COLUMNS = [
  ["Waiting", ["ready", "blocked", "draft"]],
  ["In progress", ["in_progress"]],
  ["Needs a look", ["needs_attention", "failed"]],
  ["Ended", ["completed", "canceled"]],
];

/** @param {Task} task */
function renderCard(task) {
  const facts = [
    task.priority !== "medium" && task.priority,
    task.merged_into && `merged into ${task.merged_into}`,
    task.status !== "completed" && task.reason,
  ];
  const props = { key: task.id, href: getRunUrl(task.id), "data-stop": true };
  return h(
    "a.tile",
    props,
    h("span.title", {}, task.title),
    h("span", {}, renderTaskBadge(task)),
    renderFacts(facts),
  );
}

/** @param {[string, Task["status"][]]} column */
async function loadColumn([heading, statuses]) {
  const pages = await Promise.all(
    statuses.map((status) =>
      callOperation("task.list", { status, limit: MAX_TASKS_PER_STATUS + 1 }),
    ),
  );
  const tasks = pages.flatMap((page) => page.slice(0, MAX_TASKS_PER_STATUS));
  const isTruncated = pages.some((page) => page.length > MAX_TASKS_PER_STATUS);
  const more = isTruncated && h("p.dim", {}, "Older ones are in the graph.");
  const node = h(
    "div.column",
    {},
    h("h2", {}, `${heading} · ${tasks.length}${isTruncated ? "+" : ""}`),
    tasks.map(renderCard),
    more,
  );
  return { node, isEmpty: tasks.length === 0 };
}

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  const pages = createPager(view, GRAPH_PAGE_SIZE);
  const isGraph = view.id === "graph";

  async function loadContent() {
    if (isGraph) {
      const tasks = await callOperation("task.list", {
        before: pages.after(),
        limit: GRAPH_PAGE_SIZE,
      });
      return tasks.length > 0 && [renderGraph(tasks.toReversed()), pages.render(tasks)];
    }
    const columns = await Promise.all(COLUMNS.map(loadColumn));
    return (
      columns.some((column) => !column.isEmpty) &&
      h(
        "div.board",
        {},
        columns.map((column) => column.node),
      )
    );
  }

  return async () => {
    const example = 'midwatch task add "…" --verify "make test"';
    const content =
      (await loadContent()) ||
      renderEmptyState(
        "A task gets a branch of its own, and is done when its check passes.",
        example,
      );
    return () => [
      renderHeader(
        "Tasks",
        [],
        renderTabs("tasks", ["board", "graph"], isGraph ? "graph" : "board"),
      ),
      content,
    ];
  };
};
