// The cluster's health, its traffic and its nodes.

import { get } from "../api.js";
import { bar, chart } from "../chart.js";
import { badge, card, el, heading, href, stats, update } from "../dom.js";
import { counted, rate, short, size, sum, whole } from "../format.js";

/** @param {import("../dom.js").Visit} visit */
export function overview({ root, signal, poll }) {
  poll(1000, async () => {
    const { id, problems, warnings, nodes, history } = await get("cluster", {}, signal);
    const [, records = 0, written = 0, read = 0] = history.at(-1) ?? [];
    const series = (/** @type {string} */ name, /** @type {1 | 2 | 3} */ column) => ({
      name,
      points: history.map((it) => /** @type {[number, number]} */ ([it[0], it[column]])),
    });
    const health = problems.length ? badge("bad", counted(problems.length, "problem")) : badge("good", "Healthy");
    update(
      root,
      heading(["Cluster", health], el("small", {}, id)),
      el("div", {}, list("problems", problems), list("warnings", warnings)),
      stats([
        ["Nodes up", `${nodes.filter((it) => it.up).length} of ${nodes.length}`],
        ["Partitions led", el("a", { href: href("partitions") }, whole(sum(nodes.map((it) => it.leaders))))],
        ["Records a second", whole(records)],
        ["Written", rate(written)],
        ["Read", rate(read)],
      ]),
      el(
        "div",
        { class: "pair" },
        card("Throughput", chart([series("Written", 2), series("Read", 3)], rate)),
        card("Records", chart([series("Written a second", 1)], short)),
      ),
      el("div", { class: "nodes" }, nodes.map(nodeCard)),
    );
  });
}

/**
 * @param {string} kind
 * @param {string[]} lines
 */
function list(kind, lines) {
  const items = lines.map((words) => el("li", {}, words));
  return lines.length > 0 && el("ul", { class: kind }, items);
}

/** @param {import("../api.js").NodeStatus} node */
function nodeCard({ id, address, version, rack, up, full, leaving, leaders, replicas, load }) {
  const facts = [
    ["Leads", whole(leaders)],
    ["Replicas", whole(replicas)],
    ["Written", load ? rate(load.written) : "–"],
    ["Read", load ? rate(load.read) : "–"],
  ];
  return el(
    "section",
    { class: `card node ${up ? "" : "down"}`, "aria-label": `Node ${id}` },
    el(
      "div",
      { class: "tools" },
      el("h2", {}, `Node ${id}`),
      up ? badge("good", "Up") : badge("bad", "Down"),
      full && badge("warn", "Disk full"),
      leaving && badge("idle", "Leaving"),
    ),
    el("small", {}, [address, rack, version && `v${version}`].filter(Boolean).join(" · ")),
    el(
      "dl",
      {},
      facts.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
    ),
    bar(load ? load.size - load.free : 0, load?.size ?? 0, "Disk used"),
    el(
      "small",
      {},
      load ? `${size(load.stored)} stored · ${size(load.free)} free of ${size(load.size)}` : "No news of its disk",
    ),
  );
}
