// The current workers, as reported by each backend.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import {
  renderActionButton,
  renderBadge,
  renderEmptyState,
  renderFacts,
  renderHeader,
  renderRunLink,
} from "../widgets.js";

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => async () => {
  const { workers } = await callOperation("worker.list", {});
  const rows = workers.map(({ worker_id, task, backend, state, a2a_url }) => {
    const stop = async () =>
      confirm("Stop this worker and its session?") && callOperation("worker.stop", { worker_id });
    const title = h("span.title", {}, renderRunLink(worker_id), task !== worker_id && ` ${task}`);
    return h(
      "div.row",
      { key: worker_id },
      h("span", {}, renderBadge(state === "running" ? "good" : "alert", state)),
      h("span.what", {}, title, renderFacts([backend, a2a_url])),
      renderActionButton(view, "Stop", stop),
    );
  });
  const description = "A worker runs one live session, in a process, a container or a pod.";
  const list = rows.length
    ? h("div.list", {}, rows)
    : renderEmptyState(description, 'midwatch worker create "triage"');
  return () => [renderHeader("Workers"), list];
};
