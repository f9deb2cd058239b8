// Every replica, by topic and node.

import { get } from "../api.js";
import { card, el, heading, href, note, nothing, search, table, update } from "../dom.js";
import { counted, sum, whole } from "../format.js";

/** @typedef {import("../api.js").Partition} Partition */

const MAX_SHOWN = 3000;
const ROLES = { leader: "Leader", follower: "In sync", lagging: "Lagging or down", unled: "No leader" };

/** @param {Partition} partition */
export function isTroubled({ leader, replicas, in_sync }) {
  return leader === null || replicas.some((node) => !in_sync.includes(node));
}

/**
 * @param {Partition} partition
 * @param {number} node
 * @returns {keyof typeof ROLES}
 */
export function role({ leader, in_sync }, node) {
  if (leader === null) return "unled";
  if (leader === node) return "leader";
  return in_sync.includes(node) ? "follower" : "lagging";
}

export function legend() {
  return el(
    "div",
    { class: "legend" },
    Object.entries(ROLES).map(([kind, words]) => el("span", {}, el("i", { class: `replica ${kind}` }), words)),
  );
}

/** @param {import("../dom.js").Visit} visit */
export function map({ root, signal, poll }) {
  /** @type {import("../api.js").Topic[]} */
  let topics = [];
  const [body, troubledOnly] = [el("div"), el("input", { type: "checkbox" })];
  const draw = () =>
    update(
      body,
      card(
        "",
        picture(
          topics.filter((it) => matches(it.name)),
          troubledOnly.checked,
        ) ?? empty(),
      ),
    );
  const empty = () =>
    topics.length
      ? nothing("Nothing to show", "No partition matches.")
      : nothing(
          "No partitions yet",
          el("a", { href: href("topics") }, "Create a topic"),
          ", and its replicas appear here.",
        );
  const { box, matches } = search("Filter topics", draw);
  troubledOnly.addEventListener("change", draw);
  root.append(heading("Partitions", el("label", { class: "check" }, troubledOnly, "Only those in trouble"), box), body);
  poll(2000, async () => {
    topics = await get("topics", {}, signal);
    draw();
  });
}

/**
 * @param {import("../api.js").Topic[]} topics
 * @param {boolean} troubledOnly
 */
function picture(topics, troubledOnly) {
  const nodes = [...new Set(topics.flatMap((it) => it.partitions.flatMap((it) => it.replicas)))].sort((a, b) => a - b);
  const wanted = topics.map(({ name, partitions }) => ({
    name,
    partitions: [...partitions.entries()].filter(([, it]) => !troubledOnly || isTroubled(it)),
  }));
  const total = sum(wanted.map((it) => it.partitions.length));
  const rows = [];
  let room = MAX_SHOWN;
  for (const { name, partitions } of wanted) {
    const shown = partitions.slice(0, room);
    room -= shown.length;
    const square = (/** @type {number} */ node, /** @type {[number, Partition]} */ [partition, it]) =>
      it.replicas.includes(node)
        ? el("a", {
            class: `replica ${role(it, node)}`,
            href: href("records", { name, partition }),
            title: `${name}-${partition}: ${ROLES[role(it, node)]}`,
            tabindex: -1,
          })
        : null;
    const squares = nodes.map((node) =>
      el(
        "div",
        { class: `replicas ${shown.length > 200 ? "dense" : ""}` },
        shown.map((it) => square(node, it)),
      ),
    );
    const label = [
      el("a", { href: href("topic", { name }) }, name),
      el("small", {}, counted(partitions.length, "partition")),
    ];
    if (shown.length) rows.push([label, ...squares]);
  }
  if (!total) return null;
  const led = (/** @type {number} */ node) =>
    sum(topics.map((it) => it.partitions.filter((it) => it.leader === node).length));
  return el(
    "div",
    { class: "map" },
    legend(),
    table(["Topic", ...nodes.map((node) => `Node ${node} · leads ${whole(led(node))}`)], rows),
    note(
      total > MAX_SHOWN &&
        `The first ${whole(MAX_SHOWN)} of ${whole(total)} partitions are shown. Filter to see the others.`,
    ),
  );
}
