// Lines over time, and bars.

import { el, svg } from "./dom.js";

/** @typedef {import("./api.js").Point} Point */

const WIDTH = 600;
const HEIGHT = 100;
const LEAST_SPAN_MS = 60_000;

/**
 * The top of an axis whose half is a round number too.
 * @param {number} highest
 */
function ceiling(highest) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(highest, 10)));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= highest) ?? 10);
}

/** @param {Point[][]} series */
function plot(series) {
  const all = series.flat();
  const end = Math.max(0, ...all.map(([time]) => time));
  const span = Math.max(LEAST_SPAN_MS, ...all.map(([time]) => end - time));
  const top = ceiling(Math.max(0, ...all.map(([, value]) => value)));
  const x = (/** @type {number} */ time) => (WIDTH * (1 - (end - time) / span)).toFixed(1);
  const shapes = series.map((points, index) => {
    const places = points.map(([time, value]) => `${x(time)},${(HEIGHT * (1 - value / top)).toFixed(1)}`);
    const [line, last] = [places.join(" "), places.at(-1)];
    const dot = last && svg("polyline", { class: "latest", points: `${last} ${last}` });
    const area = `${x(points[0]?.[0] ?? end)},${HEIGHT} ${line} ${x(points.at(-1)?.[0] ?? end)},${HEIGHT}`;
    return svg(
      "g",
      { class: `series-${index}` },
      svg("polygon", { points: area }),
      svg("polyline", { points: line }),
      dot,
    );
  });
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return { top, span, picture: svg("svg", frame, shapes.reverse()) };
}

/**
 * @param {{name: string, points: Point[]}[]} series
 * @param {(value: number) => string} format
 */
export function chart(series, format) {
  const { top, span, picture } = plot(series.map((it) => it.points));
  const ago = (/** @type {number} */ ms) =>
    ms < 100_000 ? `${Math.round(ms / 1000)} s ago` : `${Number((ms / 60_000).toFixed(1))} min ago`;
  const legend = series.map(({ name, points }, index) => {
    const last = points.at(-1);
    return el("span", { class: `series-${index}` }, name, el("b", {}, last ? format(last[1]) : "–"));
  });
  return el(
    "figure",
    { class: "chart" },
    el("figcaption", {}, legend),
    el(
      "div",
      { class: "heights" },
      [top, top / 2, 0].map((value) => el("span", {}, format(value))),
    ),
    picture,
    el(
      "div",
      { class: "times" },
      [ago(span), ago(span / 2), "now"].map((words) => el("span", {}, words)),
    ),
  );
}

/** @param {Point[]} points */
export function sparkline(points) {
  return el("span", { class: "sparkline" }, plot([points]).picture);
}

/**
 * @param {number} part
 * @param {number} all
 * @param {string} label
 */
export function bar(part, all, label) {
  return el("progress", { value: part, max: Math.max(all, 1), "aria-label": label });
}
