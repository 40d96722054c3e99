// The workflow runs that the daemon runs, newest first.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import { createPager } from "../pager.js";
import {
  formatCount,
  renderEmptyState,
  renderHeader,
  renderRunRow,
  renderStatusBadge,
} from "../widgets.js";

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  const pages = createPager(view);
  return async () => {
    const runs = await callOperation("workflow.list", { before: pages.after(), limit: pages.size });
    const rows = runs.map((run) =>
      renderRunRow(run.id, {
        mark: renderStatusBadge(run, run.is_proven ? "passed" : undefined),
        title: run.name ?? run.workflow,
        facts: [
          formatCount(run.steps, "step"),
          run.fault?.message ?? run.ending?.reason ?? run.open[0]?.title,
        ],
        at: run.ended_at ?? run.started_at,
      }),
    );
    const description =
      "A workflow is a program whose steps are commands, agents' turns and questions.";
    const list = rows.length
      ? h("div.list", {}, rows)
      : renderEmptyState(description, "midwatch workflow run DIR --agent claude");
    return () => [renderHeader("Workflows"), list, pages.render(runs)];
  };
};
