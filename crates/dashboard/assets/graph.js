// The task dependency graph. Each task is placed to the right of its dependencies.

import { h } from "./dom.js";
import { getRunUrl, getTaskTone, formatName } from "./widgets.js";

/** @typedef {import("./api.js").Schemas["Task"]} Task */

const [WIDTH, HEIGHT, COLUMN_PITCH, ROW_PITCH] = [210, 50, 265, 64];

/**
 * Each task takes the first free row in its column, no higher than its first dependency.
 * @param {Task[]} tasks Oldest first, so each task follows its dependencies.
 */
function computeLayout(tasks) {
  /** @type {Map<string, { column: number, line: number }>} */
  const positions = new Map();
  /** @type {number[]} */
  const rowCounts = [];
  for (const { id, after } of tasks) {
    const dependencyPositions = after.flatMap((dependency) => positions.get(dependency) ?? []);
    const column = Math.max(0, ...dependencyPositions.map((position) => position.column + 1));
    const line = Math.max(rowCounts[column] ?? 0, dependencyPositions[0]?.line ?? 0);
    rowCounts[column] = line + 1;
    positions.set(id, { column, line });
  }
  return { positions, columns: rowCounts.length, lines: Math.max(...rowCounts) };
}

/** @param {Task[]} tasks Oldest first. */
export function renderGraph(tasks) {
  const { positions, columns, lines } = computeLayout(tasks);
  /** @param {string} id */
  const getTopLeft = (id) => {
    const position = positions.get(id);
    return position && { x: position.column * COLUMN_PITCH + 1, y: position.line * ROW_PITCH + 1 };
  };
  const edges = tasks.flatMap(({ id, after }) =>
    after.map((dependency) => {
      const [from, to] = [getTopLeft(dependency), getTopLeft(id)];
      if (!from || !to) return null;
      const [left, bend] = [from.x + WIDTH, (from.x + WIDTH + to.x) / 2];
      const [start, end] = [from.y + HEIGHT / 2, to.y + HEIGHT / 2];
      return h("path.edge", {
        d: `M${left} ${start}C${bend} ${start} ${bend} ${end} ${to.x} ${end}`,
      });
    }),
  );
  const nodes = tasks.map((task) => {
    const vars = { ...getTopLeft(task.id), width: WIDTH, height: HEIGHT };
    const props = { key: task.id, href: getRunUrl(task.id), class: getTaskTone(task), vars };
    const title = h("span.title", { title: task.title }, task.title);
    return h(
      "a.node",
      { ...props, "data-stop": true },
      h("span.what", {}, title, h("small", {}, formatName(task.status))),
    );
  });
  const size = {
    width: (columns - 1) * COLUMN_PITCH + WIDTH + 2,
    height: (lines - 1) * ROW_PITCH + HEIGHT + 2,
  };
  return h(
    "div.panel",
    {},
    h("div.graph", {}, h("svg", { ...size, "aria-hidden": "true" }, edges), nodes),
  );
}
