// The list of topics, and the making of one.

import { get, post } from "../api.js";
import { ask, badge, button, card, el, field, heading, href, note, nothing, search, table, update } from "../dom.js";
import { whole } from "../format.js";
import { isTroubled } from "./map.js";

const MAX_SHOWN = 1000;
const USUAL_RETENTION = "7d, or -1 for ever";

/** @param {import("../api.js").Partition[]} partitions */
export function health(partitions) {
  const [unled, troubled] = [
    partitions.filter((it) => it.leader === null).length,
    partitions.filter(isTroubled).length,
  ];
  if (unled) return badge("bad", `${whole(unled)} without a leader`);
  return troubled ? badge("warn", `${whole(troubled)} out of sync`) : badge("good", "In sync");
}

/**
 * @param {number} writable
 * @param {number} all
 */
export function breadth(writable, all) {
  return all > writable ? `${whole(writable)} + ${whole(all - writable)} draining` : whole(all);
}

/** @param {import("../dom.js").Visit} visit */
export function topics({ root, signal, poll }) {
  /** @type {import("../api.js").Topic[]} */
  let all = [];
  const body = el("div");
  const draw = () => {
    const wanted = all.filter((it) => matches(it.name));
    const rows = wanted
      .slice(0, MAX_SHOWN)
      .map(({ name, replicas, partition_count, partitions }) => [
        el("a", { href: href("topic", { name }) }, name),
        health(partitions),
        breadth(partition_count, partitions.length),
        replicas,
        el("a", { href: href("records", { name }) }, "Browse records"),
      ]);
    const empty = all.length
      ? nothing("Nothing to show", "No topic matches.")
      : nothing("No topics yet", "Make one with New topic, or with ", el("code", {}, "millrace topic create"), ".");
    update(
      body,
      card(
        "",
        rows.length ? table(["Topic", "Health", "#Partitions", "#Replicas", "#"], rows) : empty,
        note(
          wanted.length > MAX_SHOWN &&
            `The first ${whole(MAX_SHOWN)} of ${whole(wanted.length)} are shown. Filter to see the others.`,
        ),
      ),
    );
  };
  const { box, matches } = search("Filter topics", draw);
  root.append(
    heading(
      "Topics",
      box,
      button("New topic", () => create(root), { class: "primary" }),
    ),
    body,
  );
  poll(2000, async () => {
    all = await get("topics", {}, signal);
    draw();
  });
}

/** @param {HTMLElement} root */
function create(root) {
  const name = el("input", { required: true, placeholder: "email.send", autocapitalize: "none" });
  const partitions = el("input", { type: "number", min: 1, max: 1_000_000, placeholder: "3" });
  const replicas = el("input", { type: "number", min: 1, max: 256, placeholder: "3, or one on each node" });
  const retention = el("input", { placeholder: USUAL_RETENTION });
  const policy = el(
    "select",
    {},
    el("option", { value: "" }, "Delete old records"),
    el("option", { value: "compact" }, "Keep each key's latest record"),
  );
  policy.addEventListener("change", () => {
    retention.placeholder = policy.value ? "For ever, or a time such as 7d" : USUAL_RETENTION;
  });
  const fields = [
    field("Name", name),
    field("Partitions", partitions),
    field("Replicas", replicas),
    field("Retention", retention),
    field("Cleanup", policy),
  ];
  ask(root, "New topic", fields, "Create", async () => {
    const made = await post("topics", {
      name: name.value.trim(),
      partitions: partitions.valueAsNumber || null,
      replicas: replicas.valueAsNumber || null,
      config: { "retention.ms": retention.value.trim() || undefined, "cleanup.policy": policy.value || undefined },
    });
    location.hash = href("topic", made);
  });
}
