// Cursor pagination: each page starts after the last id of the previous page.

import { h } from "./dom.js";
import { renderActionButton } from "./widgets.js";

/** @param {import("./app.js").View} view */
export function createPager(view, size = 50) {
  /** @type {string[]} */
  const cursors = [];
  return {
    size,
    after: () => cursors.at(-1) ?? null,
    /** @param {{ id: string }[]} page */
    render(page) {
      const last = page[size - 1];
      const newer =
        cursors.length > 0 && renderActionButton(view, "Newer", async () => cursors.pop());
      const older = last && renderActionButton(view, "Older", async () => cursors.push(last.id));
      return h("div.actions.pager", {}, newer, older);
    },
  };
}
