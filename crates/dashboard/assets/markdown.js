// Renders an agent's Markdown. The daemon parses it; unparsed text is shown as plain text.

import { callOperation } from "./api.js";
import { h } from "./dom.js";

/**
 * @typedef {import("./dom.js").Child} Child
 * @typedef {{ text: string, parsed?: { length: number, nodes: Child[] } }} Prose
 */

/** Longer text stays plain, because the full text is parsed again whenever it grows. */
const MAX_LENGTH = 100_000;
const BATCH_SIZE = 15;

/** @param {Prose} prose */
export const isUnparsed = ({ text, parsed }) =>
  text.length <= MAX_LENGTH && text.length !== (parsed?.length ?? 0);

/** @param {Prose[]} texts */
export async function parseMarkdown(texts) {
  const unparsed = texts.filter(isUnparsed);
  const batches = [];
  while (unparsed.length > 0) batches.push(unparsed.splice(0, BATCH_SIZE));
  await Promise.all(batches.map(parseBatch));
}

/** @param {Prose[]} batch */
async function parseBatch(batch) {
  const texts = batch.map((prose) => prose.text);
  const trees = await callOperation("dashboard.markdown", { texts });
  batch.forEach((prose, index) => {
    prose.parsed = {
      length: texts[index]?.length ?? 0,
      nodes: trees[index]?.map(toVirtualNode) ?? [],
    };
  });
}

/** @param {Prose} prose */
export function renderMarkdown({ text, parsed }) {
  const rest = text.slice(parsed?.length);
  return h("div.prose", {}, parsed?.nodes, rest && h("p.unparsed", {}, rest));
}

/**
 * @param {import("./api.js").Schemas["MarkdownNode"]} node
 * @returns {Child}
 */
function toVirtualNode(node) {
  if (typeof node === "string") return node;
  const { tag, href, start, children } = node;
  const link = href && { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return h(tag, { start, ...link }, children.map(toVirtualNode));
}
