// A week of each agent's wake policy: the hours that it allows, and the wakes that it sent.

import { callOperation } from "../api.js";
import { h } from "../dom.js";
import {
  renderBadge,
  renderEmptyState,
  renderFacts,
  renderHeader,
  renderRunLink,
  renderRelativeTime,
  formatName,
} from "../widgets.js";

/** @typedef {import("../api.js").Reply<"heartbeat.list">[number]} Heartbeat */

/** The days that are shown, as offsets from today. */
const DAYS = [-5, -4, -3, -2, -1, 0, 1];
const HOURS = ["0:00", "6:00", "12:00", "18:00"];

/** @param {number} offset */
function getMidnight(offset) {
  const now = new Date();
  return new Date(now.getFullYear(), now.getMonth(), now.getDate() + offset).getTime();
}

/** @param {Heartbeat["wakes"][number]} wake */
function getWakeTone({ result, reply }) {
  if (result === "failed") return "bad";
  if (result !== "sent") return "plain";
  return reply && reply !== "quiet" ? "alert" : "good";
}

/**
 * @param {Heartbeat} heartbeat
 * @param {number} offset
 */
function renderDay({ allowed, wakes, next_wake_at }, offset) {
  const [start, end] = [getMidnight(offset), getMidnight(offset + 1)];
  /** @param {string} time */
  const getDayFraction = (time) =>
    Math.min(1, Math.max(0, (Date.parse(time) - start) / (end - start)));
  /**
   * @param {string} selector
   * @param {string | null} time
   * @param {string} title
   */
  const renderMarker = (selector, time, title) => {
    if (!time || Date.parse(time) < start || Date.parse(time) >= end) return null;
    return h(selector, {
      title: `${new Date(time).toLocaleTimeString()} ${title}`,
      vars: { from: getDayFraction(time) },
    });
  };
  const ranges = allowed.map((range) => ({
    from: getDayFraction(range.from),
    until: getDayFraction(range.until),
  }));
  const track = h(
    "div.track",
    {},
    ranges.filter((range) => range.from < range.until).map((vars) => h("i.allowed", { vars })),
    wakes.map((wake) =>
      renderMarker(`i.wake.${getWakeTone(wake)}`, wake.at, formatName(wake.reason)),
    ),
    renderMarker("i.wake.busy", next_wake_at, "next wake"),
    renderMarker("i.now", new Date().toISOString(), "now"),
  );
  const name = offset
    ? new Date(start).toLocaleDateString(undefined, { weekday: "short" })
    : "Today";
  return [h("span", {}, name), track];
}

/** @param {Heartbeat} heartbeat */
function renderWeek(heartbeat) {
  const {
    agent,
    summary,
    workspace,
    preferences,
    next_wake_at,
    blocked_by,
    session_health,
    wakes_today,
  } = heartbeat;
  const next = next_wake_at
    ? ["next ", renderRelativeTime(next_wake_at)]
    : renderBadge("plain", formatName(blocked_by?.replace("heartbeat_", "") ?? "no wake is due"));
  const session = session_health && renderRunLink(session_health.session_id);
  const facts = [
    `every ${preferences.min_interval}`,
    `${wakes_today} in the last day`,
    workspace,
    session,
  ];
  const hours = h(
    "div.hours",
    {},
    HOURS.map((hour) => h("span", {}, hour)),
  );
  return h(
    "article.panel",
    { key: `${agent} ${workspace}` },
    h(
      "div.top",
      {},
      h("p.title", {}, agent, summary && h("span.dim", {}, ` ${summary}`)),
      h("span.dim", {}, next),
    ),
    renderFacts(facts),
    h(
      "div.week",
      {},
      h("span"),
      hours,
      DAYS.flatMap((offset) => renderDay(heartbeat, offset)),
    ),
  );
}

const LEGEND = [
  renderBadge("good", "quiet"),
  renderBadge("alert", "had news"),
  renderBadge("plain", "skipped"),
  renderBadge("bad", "failed"),
  renderBadge("busy", "next"),
];

/** @type {(view: import("../app.js").View) => import("../app.js").Page} */
export default () => async () => {
  const listed = await callOperation("heartbeat.list", { days: 6, limit: 20 });
  const hasRun = new Set(
    listed.filter((heartbeat) => heartbeat.session_health).map((heartbeat) => heartbeat.agent),
  );
  const all = listed.filter(
    (heartbeat) => heartbeat.session_health ?? !hasRun.has(heartbeat.agent),
  );
  const description = "A HEARTBEAT.md beside an agent's file says when to wake it, and what for.";
  const weeks = all.length
    ? h("div.cards", {}, all.map(renderWeek))
    : renderEmptyState(description, "midwatch agents new watcher");
  return () => [
    renderHeader(
      "Wakes",
      ["Shaded hours are allowed, in your time zone"],
      all.length > 0 && LEGEND,
    ),
    weeks,
  ];
};
