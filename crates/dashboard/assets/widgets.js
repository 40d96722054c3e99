// UI components and formatters that several pages share.

import { ApiError } from "./api.js";
import { h } from "./dom.js";

/**
 * @typedef {import("./api.js").Schemas} Schemas
 * @typedef {import("./dom.js").Content} Content
 * @typedef {"good" | "bad" | "alert" | "busy" | "plain"} Tone
 */

/** @type {Record<string, string>} */
const PAGES = { s: "session", t: "task" };
/** Characters that would reorder or hide text that the user is asked to approve. */
const UNSAFE_CHARACTERS = /[\u202a-\u202e\u2066-\u2069]|(?![\n\t])\p{Cc}/gu;

/** @param {string} text */
export const sanitizeText = (text) =>
  text.replaceAll("\r\n", "\n").replace(UNSAFE_CHARACTERS, "\ufffd");

/** @param {string} id */
export const getRunKind = (id) => PAGES[id.charAt(0)] ?? "workflow";

/** @param {string} id */
export const getRunUrl = (id) => `#/${getRunKind(id)}/${encodeURIComponent(id)}`;

/** @param {string} word */
export const capitalize = (word) => word.charAt(0).toUpperCase() + word.slice(1);

/** @param {string} id */
export const renderRunLink = (id) => h("a.id", { href: getRunUrl(id) }, id);

/** @param {string} name A name from the API, such as `needs_attention`. */
export const formatName = (name) => name.replace(/[_.]/g, " ");

/**
 * @param {number} number
 * @param {string} noun
 */
export const formatCount = (number, noun) =>
  `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} milliseconds */
export function formatDuration(milliseconds) {
  const seconds = Math.abs(milliseconds) / 1000;
  if (seconds < 10) return `${seconds.toFixed(1)}s`;
  if (seconds < 60) return `${Math.floor(seconds)}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)}h` : `${Math.floor(seconds / 86_400)}d`;
}

/** @param {string} time */
export function renderRelativeTime(time) {
  const since = Date.now() - Date.parse(time);
  const text = since < -1000 ? `in ${formatDuration(since)}` : `${formatDuration(since)} ago`;
  const isNow = since >= -1000 && since < 60_000;
  return h("time", { datetime: time, title: time }, isNow ? "just now" : text);
}

/**
 * @param {Tone} tone
 * @param {string} text
 */
export const renderBadge = (tone, text) => h("span.badge", { class: tone }, text);

/**
 * @param {{ status: Schemas["Status"], pending_permission: boolean }} progress
 * @param {Schemas["CheckStatus"]} [checkStatus] The check status. Omitted for a workflow without a check.
 */
export function renderStatusBadge({ status, pending_permission }, checkStatus) {
  if (pending_permission) return renderBadge("alert", "needs you");
  if (status === "done" && !checkStatus) return renderBadge("good", status);
  if (status === "done")
    return checkStatus === "passed"
      ? renderBadge("good", "proven")
      : renderBadge("plain", "unchecked");
  if (status === "running") return renderBadge("busy", status);
  if (status === "waiting") return renderBadge("plain", status);
  return status === "killed" ? renderBadge("plain", "cancelled") : renderBadge("bad", status);
}

/** @type {Partial<Record<Schemas["Task"]["status"], Tone>>} */
const TASK_TONES = {
  in_progress: "busy",
  needs_attention: "alert",
  completed: "good",
  failed: "bad",
};

/** @param {Schemas["Task"]} task */
export function getTaskTone({ status, result }) {
  if (status === "completed" && result?.proof === "flagged") return "alert";
  if (status === "completed" && result?.proof === "unchecked") return "plain";
  return TASK_TONES[status] ?? "plain";
}

/** @param {Schemas["Task"]} task */
export function renderTaskBadge(task) {
  const checkStatus = task.status === "completed" ? task.result?.proof : undefined;
  return renderBadge(getTaskTone(task), formatName(checkStatus ?? task.status));
}

/**
 * A button that ignores clicks while `action` is pending. The page shows any error.
 * @param {import("./app.js").View} view
 * @param {string} label
 * @param {() => Promise<unknown>} action
 * @param {import("./dom.js").Props} props
 */
export function renderActionButton(view, label, action, props = {}) {
  /** @param {{ currentTarget: HTMLElement }} event */
  const onclick = ({ currentTarget }) =>
    runExclusively(currentTarget, () => view.runAction(action));
  return h("button", { key: label, onclick, ...props }, label);
}

/**
 * @param {HTMLElement} control
 * @param {() => Promise<unknown>} work Skipped while the previous call for `control` is pending.
 */
async function runExclusively(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  await work();
  control.ariaBusy = null;
}

/**
 * @param {string} page
 * @param {string[]} names
 * @param {string} current
 */
export function renderTabs(page, names, current) {
  return names.map((name) => {
    const onclick = () => (location.hash = `#/${page}/${name}`);
    return h("button", { onclick, "aria-pressed": String(name === current) }, capitalize(name));
  });
}

/**
 * A list row that links to the run `id`.
 * @param {string} id
 * @param {{ mark: Content, title: string, facts: Content[], at: string }} parts
 */
export function renderRunRow(id, { mark, title, facts, at }) {
  return h(
    "a.row",
    { key: id, href: getRunUrl(id), "data-stop": true },
    h("span.mark", {}, mark),
    h("span.what", {}, h("span.title", {}, title), renderFacts(facts)),
    renderRelativeTime(at),
  );
}

/** @param {Content[]} facts */
export function renderFacts(facts) {
  return h(
    "span.facts",
    {},
    facts.filter(Boolean).map((fact) => h("span", {}, fact)),
  );
}

/**
 * @param {Content} title
 * @param {Content[]} facts
 * @param {...Content} actions
 */
export function renderHeader(title, facts = [], ...actions) {
  const heading = h("div", {}, h("h1", {}, title), renderFacts(facts));
  return h("header", {}, heading, h("div.actions", {}, ...actions));
}

/**
 * @param {string} title
 * @param {...Content} content
 */
export const renderSection = (title, ...content) =>
  h("section", { key: title }, h("h2", {}, title), ...content);

/**
 * @param {string} text
 * @param {string} [command] An example command that creates the first item.
 */
export function renderEmptyState(text, command) {
  return h("div.empty", {}, h("p", {}, text), command && h("code", {}, command));
}

/** @param {unknown} error */
export function renderError(error) {
  const text = error instanceof ApiError ? error.message : "The daemon could not be reached.";
  return h(
    "div.problem",
    {},
    h("p", {}, text),
    error instanceof ApiError && h("p.dim", {}, error.hint),
  );
}

/** @param {string} text */
export const renderOutput = (text) => h("pre", { tabindex: 0 }, sanitizeText(text.trimEnd()));

/** @param {string} text A unified diff. */
export function renderDiff(text) {
  /** @param {string} line */
  const getLineClass = (line) => {
    if (/^(diff |index |@@|--- |\+\+\+ )/.test(line)) return "meta";
    return { "+": "added", "-": "removed" }[line.charAt(0)];
  };
  const lines = sanitizeText(text.trimEnd()).split("\n");
  return h(
    "pre.diff",
    { tabindex: 0 },
    lines.map((line) => h("span", { class: getLineClass(line) }, `${line}\n`)),
  );
}

/** @param {Schemas["Action"]} action */
export function describeAction({ kind, title, command, paths = [] }) {
  if (command) return sanitizeText(`run ${command}`);
  const isOnFiles = paths.length > 0 && (kind === "read" || kind === "edit");
  return sanitizeText(isOnFiles ? `${kind} ${paths.join(", ")}` : title);
}

/** @param {Schemas["Usage"]} usage */
export function formatUsage({ tokens, cost }) {
  const digits = cost && cost.amount < 0.1 ? 4 : 2;
  return [
    tokens && formatCount(tokens.total, "token"),
    cost && `${cost.amount.toFixed(digits)} ${cost.currency}`,
  ];
}

/**
 * A text input that passes its value to `submit`, and is cleared if that resolves to true.
 * @param {{ label: string, button: string }} names
 * @param {(text: string) => Promise<boolean>} submit
 */
export function renderTextBox({ label, button }, submit) {
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    const form = event.currentTarget;
    const text = form.querySelector("textarea")?.value ?? "";
    await runExclusively(form, async () => (await submit(text)) && form.reset());
  };
  /** @param {KeyboardEvent & { currentTarget: HTMLTextAreaElement }} event */
  const onkeydown = (event) => {
    if (event.key === "Escape") event.currentTarget.blur();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.currentTarget.form?.requestSubmit();
  };
  const props = { placeholder: label, "aria-label": label, rows: 1, required: true, onkeydown };
  return h("form.box", { onsubmit }, h("textarea", props), h("button.primary", {}, button));
}
