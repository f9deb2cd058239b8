// Builds the page. Strings only ever become text nodes and attribute values, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */
/**
 * What a page is given. `signal` aborts when it is left. `poll` runs `work` again and again, and shows its failures.
 * @typedef {{root: HTMLElement, query: URLSearchParams, signal: AbortSignal,
 *   poll: (pauseMs: number, work: () => Promise<void>, until?: AbortSignal) => void}} Visit
 */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) {
    if (child || child === 0) element.append(child instanceof Node ? child : String(child));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Gives `target` these children, changing only what differs, so that focus and selections last. Listeners on the
 * children are not carried over.
 * @param {Element} target
 * @param {(Child | Child[])[]} children
 */
export function update(target, ...children) {
  patch(target, el("div", {}, ...children));
}

/**
 * @param {Node} present
 * @param {Node} wanted
 */
function patch(present, wanted) {
  const [old, fresh] = [[...present.childNodes], [...wanted.childNodes]];
  for (const extra of old.slice(fresh.length)) extra.remove();
  for (const [index, node] of fresh.entries()) {
    const was = old[index];
    if (!was) present.appendChild(node);
    else if (was instanceof Element && node instanceof Element && was.tagName === node.tagName) {
      for (const name of was.getAttributeNames()) if (!node.hasAttribute(name)) was.removeAttribute(name);
      for (const { name, value } of node.attributes)
        if (was.getAttribute(name) !== value) was.setAttribute(name, value);
      patch(was, node);
    } else if (!was.isEqualNode(node)) was.replaceWith(node);
  }
}

/**
 * @param {string} page
 * @param {Record<string, string | number>} query
 */
export function href(page, query = {}) {
  const pairs = Object.entries(query).map(([name, value]) => [name, String(value)]);
  return `#/${page}${pairs.length ? "?" : ""}${new URLSearchParams(pairs)}`;
}

/**
 * @param {Child | Child[]} title
 * @param {(Child | Child[])[]} tools
 */
export function heading(title, ...tools) {
  return el("div", { class: "heading" }, el("h1", {}, title), el("div", { class: "tools" }, ...tools));
}

/**
 * @param {string} title
 * @param {(Child | Child[])[]} children
 */
export function card(title, ...children) {
  return el("section", { class: "card" }, title && el("h2", {}, title), ...children);
}

/**
 * @param {"good" | "warn" | "bad" | "idle"} tone
 * @param {string} words
 */
export function badge(tone, words) {
  return el("span", { class: `badge ${tone}` }, words);
}

/** @param {[label: string, value: Child][]} figures */
export function stats(figures) {
  const tile = (/** @type {[string, Child]} */ [label, value]) =>
    el("div", { class: "card" }, el("dt", {}, label), el("dd", {}, value));
  return el("dl", { class: "stats" }, figures.map(tile));
}

/**
 * A heading that begins with `#` is of a column of numbers.
 * @param {string[]} headings
 * @param {(Child | Child[])[][]} rows
 */
export function table(headings, rows) {
  const kind = (/** @type {number} */ column) => ({ class: headings[column]?.startsWith("#") && "number" });
  const head = el(
    "tr",
    {},
    headings.map((text, column) => el("th", kind(column), text.replace(/^#/, ""))),
  );
  const body = rows.map((row) =>
    el(
      "tr",
      {},
      row.map((cell, column) => el("td", kind(column), cell)),
    ),
  );
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

/**
 * @param {string} title
 * @param {(Child | Child[])[]} advice
 */
export function nothing(title, ...advice) {
  return el("div", { class: "nothing" }, el("strong", {}, title), el("p", {}, ...advice));
}

/** @param {Child} words */
export function note(words) {
  return words ? el("p", { class: "note" }, words) : null;
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function field(label, control) {
  return el("label", {}, el("span", {}, label), control);
}

/**
 * @param {string} words
 * @param {() => void} act
 * @param {Attributes} attributes
 */
export function button(words, act, attributes = {}) {
  const made = el("button", { type: "button", ...attributes }, words);
  made.addEventListener("click", act);
  return made;
}

/**
 * A form that shows why `submit` failed.
 * @param {Child[]} fields
 * @param {string} verb
 * @param {() => Promise<void>} submit
 * @param {Child} other another button
 */
export function form(fields, verb, submit, other = null) {
  const [fault, go] = [el("p", { class: "fault", role: "alert" }), el("button", { class: "primary" }, verb)];
  const made = el("form", { class: "stack" }, fields, fault, el("div", { class: "tools" }, other, go));
  made.addEventListener("submit", async (event) => {
    event.preventDefault();
    [go.disabled, fault.textContent] = [true, ""];
    await submit().catch((/** @type {Error} */ error) => fault.append(error.message));
    go.disabled = false;
  });
  return made;
}

/**
 * Such a form over the page, until it succeeds or is called off.
 * @param {HTMLElement} root
 * @param {string} title
 * @param {Child[]} fields
 * @param {string} verb
 * @param {() => Promise<void>} submit
 */
export function ask(root, title, fields, verb, submit) {
  const dialog = el("dialog", { "aria-label": title }, el("h2", {}, title));
  const close = () => dialog.close();
  dialog.append(form(fields, verb, () => submit().then(close), button("Cancel", close)));
  dialog.addEventListener("close", () => dialog.remove());
  root.append(dialog);
  dialog.showModal();
}

/**
 * A box that narrows a list by name.
 * @param {string} label
 * @param {() => void} changed
 */
export function search(label, changed) {
  const box = el("input", { type: "search", placeholder: label, "aria-label": label });
  box.addEventListener("input", changed);
  return { box, matches: (/** @type {string} */ name) => name.toLowerCase().includes(box.value.trim().toLowerCase()) };
}
