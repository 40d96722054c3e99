// The daemon's API client. The types are generated from its OpenAPI document.

/**
 * @typedef {import("../types/api.js").components["schemas"]} Schemas
 * @typedef {import("../types/api.js").operations} Operations
 */
/**
 * @template {keyof Operations} Name
 * @typedef {Operations[Name] extends { requestBody: { content: { "application/json": infer T } } }
 *   ? T : never} Request
 */
/**
 * @template {keyof Operations} Name
 * @typedef {Operations[Name]["responses"][200]["content"] extends infer Content
 *   ? Content[keyof Content] : never} Reply
 */

const RETRY_DELAY_MS = 400;

export class ApiError extends Error {
  /** @param {Schemas["Error"]} error */
  constructor({ code, message, hint }) {
    super(message);
    this.code = code;
    this.hint = hint;
  }
}

/** Moves the page's token into `localStorage`, and removes the login query from the URL. */
export function storeToken() {
  const meta = document.querySelector("meta[name=token]");
  const token = meta?.getAttribute("content");
  if (token) localStorage.setItem("token", token);
  meta?.remove();
  history.replaceState(null, "", location.pathname + location.hash);
}

/**
 * @param {string} name
 * @param {unknown} request
 * @param {AbortSignal | null} signal
 */
async function post(name, request, signal) {
  const headers = {
    authorization: `Bearer ${localStorage.getItem("token") ?? ""}`,
    "content-type": "application/json",
  };
  const body = JSON.stringify(request);
  const response = await fetch(`v1/${name}`, { method: "POST", headers, body, signal });
  if (!response.ok) throw new ApiError(await response.json());
  return response;
}

/**
 * @template {keyof Operations} Name
 * @param {Name} name
 * @param {Request<Name>} request
 * @returns {Promise<Reply<Name>>}
 */
export async function callOperation(name, request) {
  return (await post(name, request, null)).json();
}

/**
 * Yields the JSON lines of a streamed response, in the batches in which they arrive.
 * @template {keyof Operations} Name
 * @param {Name} name
 * @param {Request<Name>} request
 * @param {AbortSignal | null} signal
 * @returns {AsyncGenerator<Reply<Name>[]>}
 */
export async function* streamOperation(name, request, signal = null) {
  const { body } = await post(name, request, signal);
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    const completeLines = (partialLine + chunk.value).split("\n");
    partialLine = completeLines.pop() ?? "";
    yield completeLines.map((line) => JSON.parse(line));
  }
}

/**
 * Reruns `attempt` until `signal` aborts. A stream ends whenever the daemon restarts.
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} attempt
 * @param {(error: unknown) => void} onDisconnect
 */
export async function retryUntilAborted(signal, attempt, onDisconnect = () => {}) {
  while (!signal.aborted) {
    const error = await attempt().catch((/** @type {unknown} */ error) => error);
    if (!signal.aborted) onDisconnect(error);
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  }
}
