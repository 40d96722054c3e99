// All sessions, newest first.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import { createPager } from "../pager.js";
import {
  renderEmptyState,
  renderHeader,
  renderRunRow,
  renderStatusBadge,
  formatName,
} from "../widgets.js";

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  const pages = createPager(view);
  return async () => {
    const sessions = await callOperation("session.list", {
      before: pages.after(),
      limit: pages.size,
    });
    const rows = sessions.map((session) =>
      renderRunRow(session.id, {
        mark: renderStatusBadge(session, session.result?.proof ?? "unchecked"),
        title: session.title,
        facts: [session.name, session.agent, formatName(session.presence), session.folder],
        at: session.ended_at ?? session.queued_at,
      }),
    );
    const emptyState = renderEmptyState(
      "A session is one conversation with an agent.",
      'midwatch run "…"',
    );
    return () => [
      renderHeader("Sessions"),
      rows.length ? h("div.list", {}, rows) : emptyState,
      pages.render(sessions),
    ];
  };
};
