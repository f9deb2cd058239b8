// The list of groups, those furthest behind first.

import { get } from "../api.js";
import { sparkline } from "../chart.js";
import { badge, card, el, heading, href, note, nothing, search, table, update } from "../dom.js";
import { whole } from "../format.js";

/** @typedef {import("../api.js").Group} Group */

/** @param {Group} group */
export function stateOf({ state }) {
  if (state === "stable") return badge("good", "Stable");
  return state === "empty" ? badge("idle", "No members") : badge("warn", "Rebalancing");
}

/** @param {import("../dom.js").Visit} visit */
export function groups({ root, signal, poll }) {
  /** @type {import("../api.js").Answers["groups"]} */
  let answer = { groups: [], is_cut_short: false };
  const [body, lag] = [el("div"), (/** @type {Group} */ it) => it.history.at(-1)?.[1]];
  const draw = () => {
    const wanted = answer.groups.filter((it) => matches(it.name)).sort((a, b) => (lag(b) ?? -1) - (lag(a) ?? -1));
    const rows = wanted.map((it) => [
      el("a", { href: href("group", { name: it.name }) }, it.name),
      stateOf(it),
      whole(it.member_count),
      whole(lag(it)),
      sparkline(it.history),
    ]);
    const empty = answer.groups.length
      ? nothing("Nothing to show", "No group matches.")
      : nothing(
          "No groups yet",
          "One appears when a consumer joins it, as with ",
          el("code", {}, "millrace consume TOPIC --group NAME"),
          ".",
        );
    update(
      body,
      card(
        "",
        rows.length ? table(["Group", "State", "#Members", "#Lag", "Lately"], rows) : empty,
        note(
          answer.is_cut_short &&
            `The first ${whole(answer.groups.length)} by name are shown. "millrace group list" has them all.`,
        ),
      ),
    );
  };
  const { box, matches } = search("Filter groups", draw);
  root.append(heading("Groups", box), body);
  poll(2000, async () => {
    answer = await get("groups", {}, signal);
    draw();
  });
}
