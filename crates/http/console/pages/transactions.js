// Unfinished transactions, the oldest first, and what one of them holds up.

import { get } from "../api.js";
import { badge, card, el, heading, href, note, nothing, stats, table, update } from "../dom.js";
import { sum, whole } from "../format.js";

/** @typedef {import("../api.js").Transaction} Transaction */

const MAX_SHOWN = 500;
/** One that is older keeps its readers waiting noticeably. */
const LONG_MS = 5000;

/** @param {Transaction} transaction */
function stateOf({ state, age_ms }) {
  const words = state.charAt(0).toUpperCase() + state.slice(1);
  return age_ms === null ? badge("idle", words) : badge(age_ms > LONG_MS ? "warn" : "good", words);
}

/** @param {number | null} ms */
function seconds(ms) {
  return ms === null ? "–" : `${(ms / 1000).toFixed(1)} s`;
}

/**
 * @param {string} page
 * @param {string[]} names
 */
function links(page, names) {
  return names.flatMap((name, index) => [index > 0 && ", ", el("a", { href: href(page, { name }) }, name)]);
}

/** @param {import("../dom.js").Visit} visit */
export function transactions({ root, signal, poll }) {
  poll(2000, async () => {
    const answer = await get("transactions", {}, signal);
    const rows = answer.transactions
      .sort((a, b) => (b.age_ms ?? 0) - (a.age_ms ?? 0))
      .map((it) => [
        links("transaction", [it.name]),
        stateOf(it),
        seconds(it.age_ms),
        seconds(it.timeout_ms),
        links("topic", it.topics),
        links("group", it.groups),
      ]);
    update(
      root,
      heading("Transactions"),
      card(
        "",
        rows.length
          ? table(["Transactional id", "State", "#Age", "#Timeout", "Holds up topics", "Holds up groups"], rows)
          : nothing("No open transactions", "No reader is waiting for one."),
        note(
          answer.is_cut_short &&
            `The first ${whole(rows.length)} by id are shown. "millrace transaction list" has them all.`,
        ),
      ),
    );
  });
}

/** @param {import("../dom.js").Visit} visit */
export function transaction({ root, query, signal, poll }) {
  const name = query.get("name") ?? "";
  poll(2000, async () => {
    const { summary, partitions } = await get("transaction", { name }, signal);
    const held = partitions
      .map((it) => ({ ...it, count: it.end === null ? null : it.end - (it.first ?? it.end) }))
      .sort((a, b) => (b.count ?? Infinity) - (a.count ?? Infinity));
    const rows = held
      .slice(0, MAX_SHOWN)
      .map(({ topic, partition, first, end, count }) => [
        el("a", { href: href("records", { name: topic, partition }) }, `${topic}-${partition}`),
        whole(first),
        end === null ? badge("bad", "No leader") : whole(end),
        whole(count),
      ]);
    update(
      root,
      heading([name, stateOf(summary)]),
      stats([
        ["Age", seconds(summary.age_ms)],
        ["Timeout", seconds(summary.timeout_ms)],
        ["Offsets held back", whole(sum(held.map((it) => it.count ?? 0)))],
      ]),
      card(
        "",
        rows.length
          ? table(["Partition", "#Readers stop at", "#End", "#Held back"], rows)
          : nothing("No partitions", "It keeps no records from readers."),
        note(held.length > MAX_SHOWN && `The ${MAX_SHOWN} with the most held back are shown.`),
        note(summary.state === "open" && '"millrace transaction abort" ends it before its timeout.'),
      ),
      summary.groups.length > 0 &&
        card("Groups whose offsets wait for it", el("p", {}, links("group", summary.groups))),
    );
  });
}
