// One topic's partitions and settings.

import { get } from "../api.js";
import { bar } from "../chart.js";
import { badge, card, el, heading, href, note, stats, table, update } from "../dom.js";
import { sum, whole } from "../format.js";
import { isTroubled, legend, role } from "./map.js";
import { breadth, health } from "./topics.js";

const MAX_SHOWN = 1000;

/**
 * A topic that is only compacted has no retention, whatever those settings say.
 * @param {Record<string, string>} config
 */
function settings(config) {
  const applies = (/** @type {string} */ name) => config["cleanup.policy"] !== "compact" || !/^retention/.test(name);
  return Object.entries(config).map(([name, value]) => [name, applies(name) ? value : "Not applied"]);
}

/** @param {import("../dom.js").Visit} visit */
export function topic({ root, query, signal, poll }) {
  const name = query.get("name") ?? "";
  poll(2000, async () => {
    const { config, partitions, partition_count, undone } = await get("topic", { name }, signal);
    const spans = partitions.map(({ offsets }) => (offsets ? offsets[1] - offsets[0] : 0));
    const longest = spans.reduce((a, b) => Math.max(a, b), 0);
    const shown = [...partitions.entries()].sort(([, a], [, b]) => Number(isTroubled(b)) - Number(isTroubled(a)));
    const rows = shown
      .slice(0, MAX_SHOWN)
      .map(([partition, it]) => [
        [
          el("a", { href: href("records", { name, partition }) }, `Partition ${partition}`),
          ...(partition < partition_count ? [] : [" ", badge("warn", "Draining")]),
        ],
        it.replicas.map((node) => el("span", { class: `replica numbered ${role(it, node)}` }, node)),
        whole(it.offsets?.[0]),
        whole(it.offsets?.[1]),
        bar(spans[partition] ?? 0, longest, "Its offsets, beside the longest partition's"),
      ]);
    update(
      root,
      heading(
        [name, health(partitions)],
        el("a", { class: "button primary", href: href("records", { name }) }, "Browse records"),
      ),
      undone && el("ul", { class: "problems mild" }, el("li", {}, `Its last resize was undone: ${undone}`)),
      stats([
        ["Partitions", breadth(partition_count, partitions.length)],
        ["Replicas of each", whole(partitions[0]?.replicas.length)],
        ["Offsets held", whole(sum(spans))],
      ]),
      el(
        "div",
        { class: "pair uneven" },
        card(
          "",
          legend(),
          table(["Partition", "Nodes", "#Start", "#End", "Size"], rows),
          note(
            partitions.length > partition_count &&
              "A draining partition is removed once retention has emptied it and no Kafka client writes to the topic.",
          ),
          note(shown.length > MAX_SHOWN && `The first ${whole(MAX_SHOWN)} are shown, those in trouble first.`),
        ),
        card("", table(["Setting", "#Value"], settings(config))),
      ),
    );
  });
}
