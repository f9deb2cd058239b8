// A key or a value as text, as JSON and as hex.

import { button, el, note } from "./dom.js";
import { size } from "./format.js";

/** @typedef {import("./api.js").Field} Field */
/** @typedef {import("./dom.js").Child} Child */

const PREVIEW_CHARACTERS = 200;
const ROW_BYTES = 16;
const DEEPEST_INDENT = 24;
const TOKEN = /"(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[[\]{}:,]|[^\s[\]{}:,]+/g;

/** @param {NonNullable<Field>} field */
function decode(field) {
  const bytes = Uint8Array.from(atob(field.base64), (it) => it.charCodeAt(0));
  const text = new TextDecoder().decode(bytes, { stream: bytes.length < field.size });
  // What is not UTF-8 becomes U+FFFD.
  return { bytes, text, isText: !/[^\P{Cc}\t\n\r]|\ufffd/u.test(text) };
}

/** @param {Uint8Array} bytes */
function hex(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");
}

/** @param {Uint8Array} bytes */
function dump(bytes) {
  const rows = [];
  for (let at = 0; at < bytes.length; at += ROW_BYTES) {
    const row = bytes.subarray(at, at + ROW_BYTES);
    const letters = String.fromCharCode(...row).replace(/[^ -~]/g, "·");
    rows.push(`${at.toString(16).padStart(4, "0")}  ${hex(row).padEnd(ROW_BYTES * 3)} ${letters}`);
  }
  return rows.join("\n");
}

/** @param {string} text */
function isJson(text) {
  try {
    return JSON.parse(text) instanceof Object;
  } catch {
    return false;
  }
}

/**
 * Lays the tokens out as they are. Parsing would round long numbers and drop repeated keys.
 * @param {string} json
 */
function indented(json) {
  const tokens = json.match(TOKEN) ?? [];
  let depth = 0;
  const line = (/** @type {number} */ step) => {
    depth += step;
    return `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  };
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") return token + line(1);
    if (token === "}" || token === "]") return line(-1) + token;
    if (token === ",") return token + line(0);
    if (token === ":") return ": ";
    const kind = token.startsWith('"') ? "string" : "literal";
    return el("span", { class: tokens[index + 1] === ":" ? "name" : kind }, token);
  });
}

/** @param {Field} field */
export function textOf(field) {
  return field ? decode(field).text : "";
}

/**
 * For a row of a list.
 * @param {Field} field
 */
export function preview(field) {
  if (!field?.size) return el("i", {}, field ? "empty" : "null");
  const { bytes, text, isText } = decode(field);
  return el(
    "code",
    { class: !isText && "binary" },
    isText ? text.slice(0, PREVIEW_CHARACTERS) : hex(bytes.subarray(0, 48)),
  );
}

/**
 * All of it, with a choice of views.
 * @param {string} title
 * @param {Field} field
 */
export function viewer(title, field) {
  if (!field) return null;
  const [{ bytes, text, isText }, content] = [decode(field), el("div")];
  /** @type {[string, () => Child[]][]} */
  const views = [
    ["Text", () => [text]],
    ["Hex", () => [dump(bytes)]],
  ];
  if (!isText) views.reverse();
  else if (isJson(text)) views.unshift(["JSON", () => indented(text)]);
  const choices = views.map(([name, view]) => {
    const choice = button(name, () => {
      for (const other of choices) other.ariaPressed = String(other === choice);
      content.replaceChildren(el("pre", {}, view()));
    });
    return choice;
  });
  choices[0]?.click();
  const top = el(
    "div",
    { class: "tools" },
    el("h3", {}, title),
    el("small", {}, size(field.size)),
    el("span", { class: "choices" }, choices),
  );
  return el(
    "div",
    { class: "viewer" },
    top,
    content,
    note(bytes.length < field.size && `The first ${size(bytes.length)} are shown.`),
  );
}
