// The application shell: routing, live updates and keyboard shortcuts.

import { ApiError, callOperation, streamOperation, retryUntilAborted, storeToken } from "./api.js";
import { render, h } from "./dom.js";
import { createNotifier } from "./inbox.js";
import { renderError } from "./widgets.js";

/**
 * @typedef {import("./api.js").Schemas} Schemas
 * @typedef {import("./dom.js").Content} Content
 *
 * @typedef {object} View The context that is passed to a page.
 * @property {string} id The URL segment after the page's name.
 * @property {AbortSignal} signal Aborts when the user leaves the page.
 * @property {() => void} renderPage Renders the page again.
 * @property {() => Promise<void>} refresh Reloads the page's data and renders it.
 * @property {(action: () => Promise<unknown>) => Promise<boolean>} runAction Shows any error.
 *
 * @typedef {(overview: Schemas["Overview"]) => Content} Renderer
 * @typedef {() => Promise<Renderer>} Page Loads the page's data. It is called after every change.
 */

/** Each section's name, label and icon, and the name of the page that shows one of its items. */
const SECTIONS = /** @type {const} */ ([
  ["overview", "Overview", "M3 13h5l1.5 3h5l1.5-3h5M3 13l3-8h12l3 8v6H3z", ""],
  ["sessions", "Sessions", "M4 5h16v11H10l-4 4v-4H4z", "session"],
  ["tasks", "Tasks", "M4 5h4v14H4zM10 5h4v8h-4zM16 5h4v11h-4z", "task"],
  ["workflows", "Workflows", "M4 4h6v6H4zM14 14h6v6h-6zM7 10v7h7", "workflow"],
  ["wakes", "Wakes", "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zM12 8v4l3 2", ""],
  ["workers", "Workers", "M4 5h16v6H4zM4 13h16v6H4zM8 8h.01M8 16h.01", ""],
  ["usage", "Usage", "M5 20v-7M12 20V5M19 20v-11", ""],
]);
/** The minimum interval between two loads. */
const MIN_LOAD_INTERVAL_MS = 150;
/** Relative times have a resolution of one minute. */
const RENDER_INTERVAL_MS = 30_000;

const state = {
  section: "overview",
  /** The URL hash of the rendered page. */
  renderedHash: "",
  /** @type {Page | undefined} */ page: undefined,
  /** @type {Renderer | undefined} */ renderer: undefined,
  /** @type {Schemas["Overview"] | undefined} */ overview: undefined,
  /** @type {unknown} The error of the last page load. */ loadError: undefined,
  /** @type {unknown} The error of the user's last action. */ actionError: undefined,
  /** @type {unknown} The error that ended the change stream. */ connectionError: undefined,
  navigationController: new AbortController(),
  isLoading: false,
  isStale: false,
};
const notify = createNotifier();

async function loadRoute() {
  const [, name = "", id = ""] = location.hash.split("/");
  const [section] = SECTIONS.find((entry) => entry[0] === name || entry[3] === name) ?? SECTIONS[0];
  state.navigationController.abort();
  const { signal } = (state.navigationController = new AbortController());
  const file = id && name !== section ? name : section;
  /** @type {{ default: (view: View) => Page }} */
  const module = await import(`./pages/${file}.js`);
  if (signal.aborted) return;
  const page = module.default({
    id: decodeURIComponent(id),
    signal,
    renderPage,
    refresh,
    runAction,
  });
  Object.assign(state, { section, page, actionError: undefined });
  await loadPage();
}

async function loadPage() {
  const { page } = state;
  try {
    const [overview, renderer] = await Promise.all([
      callOperation("overview", { limit: 50 }),
      page?.(),
    ]);
    if (page !== state.page) return;
    if (state.renderedHash !== location.hash) scrollTo(0, 0);
    Object.assign(state, { overview, renderer, renderedHash: location.hash, loadError: undefined });
    notify(overview.inbox);
  } catch (loadError) {
    // While the daemon is unreachable, keep showing the last loaded data.
    if (page === state.page && loadError instanceof ApiError) state.loadError = loadError;
  }
  renderPage();
}

async function refresh() {
  state.isStale = true;
  if (state.isLoading) return;
  state.isLoading = true;
  while (state.isStale) {
    state.isStale = false;
    await loadPage();
    await new Promise((resolve) => setTimeout(resolve, MIN_LOAD_INTERVAL_MS));
  }
  state.isLoading = false;
}

/** @type {View["runAction"]} */
async function runAction(action) {
  state.actionError = await action().then(
    () => undefined,
    (/** @type {unknown} */ error) => error,
  );
  await loadPage();
  return !state.actionError;
}

function renderPage() {
  const { overview, renderer, loadError, actionError, connectionError } = state;
  const count = overview?.inbox_count;
  document.title = count ? `(${count}) Midwatch` : "Midwatch";
  const dismiss = () => void runAction(async () => {});
  render(
    document.body,
    renderNavigation(count),
    h(
      "main",
      { key: state.renderedHash },
      loadError ? renderError(loadError) : overview && renderer?.(overview),
    ),
    h(
      "div.toasts",
      { role: "status" },
      Boolean(connectionError) && h("p.toast", {}, describeOutage(connectionError)),
      Boolean(actionError) &&
        h("div.toast", {}, renderError(actionError), h("button", { onclick: dismiss }, "Dismiss")),
    ),
  );
}

/** @param {unknown} connectionError */
function describeOutage(connectionError) {
  return connectionError instanceof ApiError
    ? "This page's token no longer opens the daemon. Run `midwatch ui` again."
    : "The daemon is unreachable. Work continues, and this page will catch up.";
}

/** @param {number | undefined} count */
function renderNavigation(count) {
  const links = SECTIONS.map(([name, label, icon]) =>
    h(
      "a",
      { href: `#/${name}`, "aria-current": name === state.section && "page" },
      h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: icon })),
      h("span", {}, label),
      name === "overview" && Boolean(count) && h("b.count", {}, count),
    ),
  );
  const keys = [
    [`1–${SECTIONS.length}`, "pages"],
    ["j k", "move"],
    ["a d", "allow, deny"],
  ].map(([key, meaning]) => h("p", {}, h("kbd", {}, key), ` ${meaning}`));
  const brand = h("p.brand", {}, h("img", { src: "assets/icon.svg", alt: "" }), "Midwatch");
  return h("nav", { "aria-label": "Pages" }, brand, links, h("div.keys", {}, keys));
}

/** @param {KeyboardEvent} event */
function onKey({ key, target, altKey, ctrlKey, metaKey, repeat }) {
  if (altKey || ctrlKey || metaKey || !(target instanceof Element)) return;
  if (target.matches("input, textarea, select")) return;
  const section = SECTIONS[Number(key) - 1];
  const focusedItem = target.closest("[data-stop]");
  if (section) {
    location.hash = `#/${section[0]}`;
  } else if (key === "j" || key === "k") {
    const focusableItems = [...document.querySelectorAll("[data-stop]")];
    const next =
      focusableItems[
        focusedItem ? focusableItems.indexOf(focusedItem) + (key === "j" ? 1 : -1) : 0
      ];
    if (next instanceof HTMLElement) next.focus();
  } else if (!repeat) {
    const button = focusedItem?.querySelector(`[aria-keyshortcuts="${CSS.escape(key)}"]`);
    if (button instanceof HTMLElement) button.click();
  }
}

async function followChanges() {
  for await (const changes of streamOperation("changes", {})) {
    state.connectionError = undefined;
    if (changes.length > 0) void refresh();
  }
}

storeToken();
addEventListener("hashchange", () => void loadRoute());
addEventListener("keydown", onKey);
setInterval(renderPage, RENDER_INTERVAL_MS);
await loadRoute();
await retryUntilAborted(new AbortController().signal, followChanges, (error) => {
  state.connectionError = error ?? true;
  renderPage();
});
