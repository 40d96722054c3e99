// A session's transcript. It loads the newest events, and older ones on request.

import { callOperation, streamOperation, retryUntilAborted } from "../api.js";
import { h } from "../dom.js";
import { renderInboxCard } from "../inbox.js";
import { parseMarkdown } from "../markdown.js";
import { appendEvent, renderBlock } from "../transcript.js";
import {
  renderActionButton,
  renderHeader,
  renderStatusBadge,
  renderTextBox,
  formatName,
} from "../widgets.js";

/** @typedef {import("../transcript.js").Block} Block */

const PAGE_SIZE = 200;
/** The number of blocks that are retained while the page is scrolled to the end. */
const MAX_BLOCKS = 1000;
const PARSE_DELAY_MS = 120;

const isAtEnd = () => innerHeight + scrollY >= document.body.scrollHeight - 80;
const scrollToEnd = () => scrollTo(0, document.body.scrollHeight);

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default (view) => {
  const session = view.id;
  /** @type {Block[]} */
  const blocks = [];
  let newestSeq = 0;
  let isFollowing = false;
  let isParsing = false;
  let wasRendered = false;
  /** @type {Promise<void> | undefined} */
  let initialLoad;

  /** @param {number | null} before */
  async function loadEventsBefore(before) {
    const events = await callOperation("session.events", { session, before, limit: PAGE_SIZE });
    /** @type {Block[]} */
    const older = [];
    for (const event of events) appendEvent(older, event);
    await parseMarkdown(older);
    blocks.unshift(...older);
    newestSeq = Math.max(newestSeq, events.at(-1)?.seq ?? 0);
  }

  function renderAndKeepScroll() {
    const wasAtEnd = isAtEnd();
    if (wasAtEnd) blocks.splice(0, blocks.length - MAX_BLOCKS);
    view.renderPage();
    if (wasAtEnd) scrollToEnd();
  }

  async function scheduleParse() {
    if (isParsing) return;
    isParsing = true;
    await new Promise((resolve) => setTimeout(resolve, PARSE_DELAY_MS));
    isParsing = false;
    await parseMarkdown(blocks).then(renderAndKeepScroll, () => {});
  }

  async function followEvents() {
    for await (const events of streamOperation(
      "session.watch",
      { session, after: newestSeq },
      view.signal,
    )) {
      for (const event of events) appendEvent(blocks, event);
      newestSeq = events.at(-1)?.seq ?? newestSeq;
      renderAndKeepScroll();
      void scheduleParse();
    }
  }

  return async () => {
    initialLoad ??= loadEventsBefore(null).catch((/** @type {unknown} */ error) => {
      initialLoad = undefined;
      throw error;
    });
    const [status] = await Promise.all([callOperation("session.status", { session }), initialLoad]);
    // `session.watch` makes the daemon read the full log, so skip it for an idle session.
    if (!isFollowing && (status.presence === "live" || status.seq > newestSeq)) {
      isFollowing = true;
      void retryUntilAborted(view.signal, followEvents);
    }
    const isStopped = status.presence === "stopped";
    const cancel = () =>
      callOperation("session.cancel", { session, turn: status.behind ?? status.turn });
    const stop = async () =>
      confirm("Stop this session for good?") && callOperation("session.stop", { session });
    /** @param {string} prompt */
    const send = (prompt) =>
      view.runAction(() => callOperation("session.send", { session, prompt }));

    return ({ inbox }) => {
      if (!wasRendered) queueMicrotask(scrollToEnd);
      wasRendered = true;
      const first = blocks[0]?.seq ?? 1;
      const mark = renderStatusBadge(status, status.result?.proof);
      const facts = [
        mark,
        status.agent,
        status.permissions,
        formatName(status.presence),
        status.folder,
      ];
      return [
        renderHeader(
          status.name ?? status.id,
          facts,
          status.turn > 0 && !status.result && renderActionButton(view, "Cancel the turn", cancel),
          !isStopped && renderActionButton(view, "Stop", stop),
        ),
        first > 1 &&
          h(
            "div.actions.pager",
            {},
            renderActionButton(view, "Show earlier", () => loadEventsBefore(first)),
          ),
        h("div.transcript", { role: "log" }, blocks.map(renderBlock)),
        h(
          "div.cards",
          {},
          inbox
            .filter((item) => item.session === session)
            .map((item) => renderInboxCard(item, view)),
        ),
        !isStopped &&
          h("footer", {}, renderTextBox({ label: "Reply to the agent", button: "Send" }, send)),
      ];
    };
  };
};
