// Making elements, and changing the page in place. Text only ever becomes text nodes, and never markup.

/** @typedef {Record<string, string | number | undefined>} Attributes */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {Element} element
 * @param {Attributes} attributes
 * @param {Content[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...children.filter((child) => child !== ""));
  return element;
}

/**
 * @param {string} tag
 * @param {Attributes | string} attributes Or only its class.
 * @param {Content[]} children
 */
export function html(tag, attributes, ...children) {
  const all = typeof attributes === "string" ? { class: attributes || undefined } : attributes;
  return filled(document.createElement(tag), all, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Content[]} children
 */
export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * What makes each of some siblings the same node in the next drawing: its `data-key`, or else its kind,
 * and how many like it come before.
 * @param {Node[]} nodes
 */
function identities(nodes) {
  /** @type {Map<string, number>} */
  const seen = new Map();
  return nodes.map((node) => {
    const key = `${node.nodeName} ${node instanceof Element ? (node.getAttribute("data-key") ?? "") : ""}`;
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return `${seen.get(key)} ${key}`;
  });
}

/**
 * Makes a node's children like `content`, and touches only what differs. That keeps the reader's focus,
 * selection and scroll position.
 * @param {Node} parent
 * @param {Content[]} content
 */
export function patch(parent, ...content) {
  const wanted = content.map((one) => (typeof one === "string" ? document.createTextNode(one) : one));
  const keys = identities(wanted);
  const present = [...parent.childNodes];
  const old = new Map(identities(present).map((key, place) => [key, present[place]]));
  const kept = new Set(keys);
  for (const [key, node] of old) {
    if (!kept.has(key)) node.remove();
  }
  let next = parent.firstChild;
  wanted.forEach((fresh, place) => {
    const node = old.get(keys[place]);
    if (node) update(node, fresh);
    // Moving a node takes the reader out of it, so the others move around it.
    if (node && (node === next || holdsReader(node))) next = node.nextSibling;
    else parent.insertBefore(node ?? fresh, next);
  });
}

/** @param {Node} node */
function holdsReader(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (selection?.type === "Range" && node.contains(selection.anchorNode));
}

/**
 * @param {Node} node
 * @param {Node} fresh
 */
function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (!(node instanceof Element && fresh instanceof Element)) {
    node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patch(node, ...fresh.childNodes);
}
