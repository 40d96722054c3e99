// A minimal virtual DOM. Strings always become text nodes, so an agent's output cannot become
// markup.

/**
 * @typedef {{ tag: string, props: Props, children: Child[] }} VirtualNode
 * @typedef {VirtualNode | string} Child
 * @typedef {Child | number | false | null | undefined} OptionalChild
 * @typedef {OptionalChild | readonly (OptionalChild | readonly OptionalChild[])[]} Content
 * @typedef {{ [name: string]: unknown }} Props
 *   Attributes; `on…` handlers; `key`, which identifies a sibling; and `vars`, for CSS variables.
 */

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "text", "title", "circle"]);

/** @type {WeakMap<Node, Child>} */
const renderedChildren = new WeakMap();

/**
 * @param {string} selector A tag, and any classes: `p.dim.small`.
 * @param {Props} props
 * @param {...Content} content
 * @returns {VirtualNode}
 */
export function h(selector, props = {}, ...content) {
  const [tag = "div", ...classes] = selector.split(".");
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || undefined }, children: flatten(content) };
}

/** @param {Content[]} content */
function flatten(content) {
  const present = content.flat(2).filter((child) => child || child === 0);
  return present.map((child) => (typeof child === "object" && child ? child : String(child)));
}

/**
 * Updates the children of `parent`. Reused nodes keep their focus, selection and input.
 * @param {Node} parent
 * @param {...Content} content
 */
export function render(parent, ...content) {
  /** @type {Map<string, ChildNode[]>} */
  const reusableNodes = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const kind = getReuseKey(renderedChildren.get(node));
    if (!reusableNodes.get(kind)?.push(node)) reusableNodes.set(kind, [node]);
  }
  const nodes = flatten(content).map((child) =>
    updateNode(reusableNodes.get(getReuseKey(child))?.pop(), child),
  );
  for (const node of [...reusableNodes.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Child | undefined} child */
function getReuseKey(child) {
  return typeof child === "object" ? `${child.tag} ${String(child.props.key)}` : typeof child;
}

/**
 * @param {ChildNode | undefined} old
 * @param {Child} child
 */
function updateNode(old, child) {
  const node = old ?? createNode(child);
  const before = renderedChildren.get(node);
  if (before === child) return node;
  renderedChildren.set(node, child);
  if (typeof child === "string") {
    node.textContent = child;
  } else if (node instanceof HTMLElement || node instanceof SVGElement) {
    const oldProps = typeof before === "object" ? before.props : {};
    for (const name in { ...oldProps, ...child.props }) {
      if (oldProps[name] !== child.props[name]) setProperty(node, name, child.props[name]);
    }
    render(node, child.children);
  }
  return node;
}

/**
 * @param {Child} child
 * @returns {ChildNode}
 */
function createNode(child) {
  if (typeof child === "string") return document.createTextNode("");
  if (SVG_TAGS.has(child.tag))
    return document.createElementNS("http://www.w3.org/2000/svg", child.tag);
  return document.createElement(child.tag);
}

/**
 * @param {HTMLElement | SVGElement} node
 * @param {string} name
 * @param {unknown} value
 */
function setProperty(node, name, value) {
  if (name === "vars") {
    for (const [variable, variableValue] of Object.entries(value ?? {})) {
      node.style.setProperty(`--${variable}`, String(variableValue));
    }
  } else if (name.startsWith("on")) {
    Reflect.set(node, name, value);
  } else if (value === undefined || value === null || value === false) {
    node.removeAttribute(name);
  } else if (name !== "key") {
    node.setAttribute(name, value === true ? "" : String(value));
  }
}
