// The start page: inbox items, active runs, and runs that finished since the last visit.

import { h } from "../dom.js";
import { renderInboxCard } from "../inbox.js";
import {
  renderActionButton,
  formatCount,
  renderEmptyState,
  renderHeader,
  getRunKind,
  renderRunRow,
  renderSection,
  renderStatusBadge,
} from "../widgets.js";

/** The time at which the dashboard was last visible, in Unix milliseconds. */
let leftAt = Number(localStorage.getItem("leftAt"));
document.addEventListener("visibilitychange", () => {
  if (document.hidden) localStorage.setItem("leftAt", String((leftAt = Date.now())));
});

/** @param {import("../api.js").Schemas["RunSummary"][]} runs */
function renderRunList(runs) {
  const rows = runs.map((run) => {
    const kind = getRunKind(run.id);
    const facts = [kind, run.agent, run.detail];
    const mark = renderStatusBadge(
      run,
      kind === "workflow" && run.proof !== "passed" ? undefined : run.proof,
    );
    return renderRunRow(run.id, { mark, title: run.title, facts, at: run.at });
  });
  return h("div.list", {}, rows);
}

/** @param {import("../app.js").View} view */
function renderNotificationButton(view) {
  const canAsk = "Notification" in window && Notification.permission === "default";
  return canAsk && renderActionButton(view, "Notify me", () => Notification.requestPermission());
}

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => async () => (overview) => {
  const { inbox, inbox_count, running, finished } = overview;
  const newlyFinished = finished.filter((run) => Date.parse(run.at) > leftAt);
  const earlier = finished.slice(newlyFinished.length, Math.max(newlyFinished.length, 8));
  const heading = `${formatCount(inbox_count, "thing")} need${inbox_count === 1 ? "s" : ""} you`;
  const hiddenCount = inbox_count - inbox.length;
  const example = 'midwatch run "fix the build" --verify "make test"';
  return [
    renderHeader(inbox_count ? heading : "Nothing needs you", [], renderNotificationButton(view)),
    h(
      "div.cards",
      {},
      inbox.map((item) => renderInboxCard(item, view)),
    ),
    hiddenCount > 0 && h("p.dim", {}, `And ${hiddenCount} more, which show as you answer these.`),
    renderSection(
      "Running",
      running.length ? renderRunList(running) : renderEmptyState("No agent is at work.", example),
    ),
    newlyFinished.length > 0 &&
      renderSection("Finished since you left", renderRunList(newlyFinished)),
    earlier.length > 0 && renderSection("Finished earlier", renderRunList(earlier)),
  ];
};
