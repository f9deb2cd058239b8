// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];

/** @param {number | null | undefined} value */
export function whole(value) {
  return typeof value === "number" ? WHOLE.format(value) : "–";
}

/** @param {number} value */
export function short(value) {
  return SHORT.format(value);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} bytes */
export function size(bytes) {
  const rounded = Number(bytes.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), UNITS.length - 1);
  return `${short(rounded / 1000 ** power)} ${UNITS[power]}`;
}

/** @param {number} bytes */
export function rate(bytes) {
  return `${size(bytes)}/s`;
}

/**
 * In the viewer's zone. A record's timestamp can be any number.
 * @param {number} ms
 */
export function moment(ms) {
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * 60_000);
  return Number.isNaN(local.getTime()) ? String(ms) : local.toISOString().replace("T", " ").slice(0, -1);
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
