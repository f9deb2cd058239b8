// One group: its lag over time, why it is behind, and who reads what.

import { get } from "../api.js";
import { bar, chart } from "../chart.js";
import { card, el, heading, href, note, nothing, stats, table, update } from "../dom.js";
import { counted, short, sum, whole } from "../format.js";
import { stateOf } from "./groups.js";

/** @typedef {import("../api.js").Progress & {owner: string | undefined}} Row */

const MAX_SHOWN = 500;
const MAX_WAITS = 5;
/** Five seconds apart, so about a minute. */
const TREND_SAMPLES = 12;

/** @param {import("../api.js").Member} member */
function label({ id, client_id }) {
  return client_id || id;
}

/** @param {import("../dom.js").Visit} visit */
export function group({ root, query, signal, poll }) {
  const name = query.get("name") ?? "";
  poll(3000, async () => {
    const { summary, coordinator, members, offsets } = await get("group", { name }, signal);
    const owners = new Map(members.flatMap((it) => it.partitions.map((own) => [own.join(), it])));
    const lags = new Map(members.map((it) => [it, 0]));
    const rows = offsets.map((it) => {
      const owner = owners.get([it.topic, it.partition].join());
      if (owner) lags.set(owner, (lags.get(owner) ?? 0) + (it.lag ?? 0));
      return { ...it, owner: owner && label(owner) };
    });
    rows.sort((a, b) => (b.lag ?? -1) - (a.lag ?? -1));
    const total = sum(rows.map((it) => it.lag ?? 0));
    const memberRows = [...lags]
      .sort((a, b) => b[1] - a[1])
      .map(([it, lag]) => [el("span", { title: it.id }, label(it)), whole(it.partitions.length), whole(lag)]);
    const partitionRows = rows
      .slice(0, MAX_SHOWN)
      .map(({ topic, partition, committed, end, lag, owner }) => [
        el(
          "a",
          { href: href("records", { name: topic, partition, offset: committed ?? 0 }), title: "Show its next record" },
          `${topic}-${partition}`,
        ),
        owner ?? "–",
        whole(committed),
        whole(end),
        whole(lag),
        bar(lag ?? 0, rows[0]?.lag ?? 0, "Its lag, beside the greatest"),
      ]);
    update(
      root,
      heading([name, stateOf(summary)], el("small", {}, `Coordinated by node ${coordinator}`)),
      el(
        "ul",
        { class: `problems ${total || rows.some((it) => it.removed_unread) ? "mild" : "none"}` },
        findings(summary, rows, total).map((words) => el("li", {}, words)),
      ),
      stats([
        ["Lag", whole(total)],
        ["Members", whole(members.length)],
        ["Partitions", whole(rows.length)],
      ]),
      el(
        "div",
        { class: "pair uneven" },
        card("Lag over time", chart([{ name: "Records behind", points: summary.history }], short)),
        card(
          "",
          members.length
            ? table(["Member", "#Partitions", "#Lag"], memberRows)
            : nothing("No members", "Its offsets are kept for the next one."),
        ),
      ),
      card(
        "",
        table(["Partition", "Member", "#Committed", "#End", "#Lag", ""], partitionRows),
        note(rows.length > MAX_SHOWN && `The ${MAX_SHOWN} furthest behind are shown.`),
      ),
    );
  });
}

/**
 * Says in words what the figures show.
 * @param {import("../api.js").Group} summary
 * @param {Row[]} rows furthest behind first
 * @param {number} total
 */
function findings({ state, member_count, history }, rows, total) {
  const unled = rows.filter((it) => it.end === null).length;
  const [removed, worst] = [sum(rows.map((it) => it.removed_unread)), rows[0]];
  const [then, now] = [history.at(-TREND_SAMPLES) ?? history[0], history.at(-1)];
  const slope = then && now && now[0] > then[0] ? ((now[1] - then[1]) * 1000) / (now[0] - then[0]) : 0;
  const isRead = total > 0 && member_count > 0;
  const waits = rows.filter((it) => it.waiting_for !== null);
  const found = [
    total > 0 && !member_count && "No consumer is running, so nothing is being read. Start one.",
    state === "rebalancing" && "Partitions are moving between members, and are not read meanwhile.",
    ...waits
      .slice(0, MAX_WAITS)
      .map(
        ({ topic, partition, waiting_for }) =>
          `Partition ${topic}-${partition} is waiting for ${topic}-${waiting_for}, which has its keys' records from before a resize.`,
      ),
    waits.length > MAX_WAITS && `${whole(waits.length)} partitions are waiting in all.`,
    unled > 0 && `There is no leader for ${counted(unled, "partition")}. See the overview.`,
    removed > 0 && `Retention or a trim removed up to ${counted(removed, "record")} before the group read them.`,
    isRead &&
      slope >= 1 &&
      `The lag grows by ${counted(Math.round(slope), "record")} a second: the members commit less than is written.`,
    isRead && slope <= -1 && `It is catching up by ${counted(Math.round(-slope), "record")} a second.`,
    isRead &&
      rows.length > 2 &&
      !waits.length &&
      worst?.lag &&
      worst.lag > total * 0.75 &&
      `Most of the lag is in ${worst.topic}-${worst.partition}. Look for a busy key, or a record that its member cannot get past.`,
    member_count > rows.length && "There are more members than partitions, so some have nothing to read.",
  ].filter(Boolean);
  const behind = history.length > 1 ? "It is behind, and the lag is steady." : "It is behind.";
  return found.length ? found : [total ? behind : "It has read everything."];
}
