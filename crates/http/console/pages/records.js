// Browses one partition's records, follows its end, and sends a test record.
//
// The address holds the place: `partition`, and `offset`, `time`, `before` or `tail`. Without one it is the first partition that
// has records.

import { get, post } from "../api.js";
import { preview, textOf, viewer } from "../bytes.js";
import { ask, button, card, el, field, heading, href, note, nothing, search, table, update } from "../dom.js";
import { moment, whole } from "../format.js";

/** @typedef {import("../api.js").StoredRecord} StoredRecord */

const PAGE_RECORDS = 50;
const MAX_TAILED = 200;

/** @param {import("../dom.js").Visit} visit */
export function records(visit) {
  if (visit.query.has("partition")) return browse(visit);
  const name = visit.query.get("name") ?? "";
  visit.poll(1000, async () => {
    const { partitions } = await get("topic", { name }, visit.signal);
    const first = partitions.findIndex(({ offsets }) => offsets && offsets[0] < offsets[1]);
    location.replace(href("records", { name, partition: Math.max(first, 0) }));
  });
}

/** @param {import("../dom.js").Visit} visit */
function browse({ root, query, signal, poll }) {
  const [name, partition, isTail] = [query.get("name") ?? "", query.get("partition") ?? "0", query.has("tail")];
  const at = (/** @type {Record<string, string | number>} */ place) => href("records", { name, partition, ...place });
  const [list, foot, done] = [el("div", { class: "records" }), el("div"), new AbortController()];
  /** @type {WeakMap<Element, string>} */
  const texts = new WeakMap();
  const narrow = () => {
    for (const it of list.children) it.toggleAttribute("hidden", !matches(texts.get(it) ?? ""));
  };
  const { box, matches } = search("Filter these records", narrow);
  const tail = el(
    "a",
    { class: `button ${isTail ? "live" : ""}`, href: at(isTail ? {} : { tail: 1 }) },
    isTail ? "Stop the tail" : "Live tail",
  );
  root.append(
    heading(
      [el("a", { href: href("topic", { name }) }, name), el("span", { class: "crumb" }, "Records")],
      tail,
      button("Send a record", () => send(root, name), { class: "primary" }),
    ),
    el("div", { class: "controls" }, seeker(query, at), box),
    card(
      "",
      el(
        "div",
        { class: "record head" },
        ["Offset", "Time", "Key", "Value"].map((it) => el("span", {}, it)),
      ),
      list,
      foot,
    ),
  );
  /** @type {Record<string, string>} */
  let place = Object.fromEntries([...query].filter(([key]) => ["offset", "time", "before"].includes(key)));
  let isSkipping = false;
  poll(
    250,
    async () => {
      const page = await get("records", { topic: name, partition, ...place }, signal);
      const { start, end, next } = page;
      for (const record of page.records) {
        const made = row(record);
        texts.set(made, `${textOf(record.key)}\n${textOf(record.value)}`);
        list.insertBefore(made, isTail ? list.firstChild : null);
      }
      for (const old of [...list.children].slice(MAX_TAILED)) old.remove();
      narrow();
      isSkipping ||= "tail" in place && end - Number(place.offset) > PAGE_RECORDS;
      const first = page.records[0]?.offset ?? next;
      const step = (/** @type {string} */ words, /** @type {Record<string, number> | false} */ to) =>
        el("a", { class: "button", href: to && at(to) }, words);
      update(
        foot,
        !list.children.length &&
          nothing(
            isTail ? "Waiting for records" : "No records here",
            start === end ? "This partition is empty." : "Try an earlier offset or time.",
          ),
        note(isSkipping && "Records come faster than they can be shown, so the tail skips some."),
        el(
          "div",
          { class: "tools pager" },
          el("small", {}, `Partition ${partition} starts at ${whole(start)} and ends at ${whole(end)}`),
          !isTail && [
            step("Earlier", first > start && { before: first }),
            step("Later", next < end && { offset: next }),
          ],
        ),
      );
      place = { offset: String(next), tail: "true" };
      if (!isTail) done.abort();
    },
    done.signal,
  );
}

/** @param {string} hash */
function go(hash) {
  if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
  location.hash = hash;
}

/**
 * @param {URLSearchParams} query
 * @param {(place: Record<string, string | number>) => string} at
 */
function seeker(query, at) {
  const partition = el("input", { type: "number", min: 0, required: true, value: query.get("partition") ?? 0 });
  const offset = el("input", { type: "number", min: 0, required: true, value: query.get("offset") ?? 0 });
  const time = el("input", {
    type: "datetime-local",
    step: 1,
    required: true,
    value: moment(Number(query.get("time") ?? Date.now() - 600_000)).slice(0, 19),
  });
  const kinds = { latest: "The latest", offset: "An offset", time: "A time" };
  const from = el(
    "select",
    {},
    Object.entries(kinds).map(([value, words]) => el("option", { value, selected: query.has(value) }, words)),
  );
  const extra = el("span");
  const choose = () =>
    extra.replaceChildren({ offset: field("Offset", offset), time: field("Time", time) }[from.value] ?? "");
  from.addEventListener("change", choose);
  choose();
  const made = el(
    "form",
    { class: "tools" },
    field("Partition", partition),
    field("From", from),
    extra,
    el("button", {}, "Seek"),
  );
  made.addEventListener("submit", (event) => {
    event.preventDefault();
    /** @type {Record<string, Record<string, string | number>>} */
    const places = { offset: { offset: offset.valueAsNumber }, time: { time: new Date(time.value).getTime() } };
    go(at({ partition: partition.valueAsNumber, ...places[from.value] }));
  });
  return made;
}

/** @param {StoredRecord} record */
function row({ offset, timestamp, key, value, headers, header_count }) {
  const cells = [whole(offset), moment(timestamp), preview(key), preview(value)];
  const made = el(
    "details",
    {},
    el(
      "summary",
      { class: "record" },
      cells.map((it) => el("span", {}, it)),
    ),
  );
  const open = () =>
    made.append(
      el(
        "div",
        { class: "opened" },
        viewer("Key", key),
        viewer("Value", value) ?? note("It has no value."),
        headers.length > 0 &&
          table(
            ["Header", "Value"],
            headers.map(([name, it]) => [name, preview(it)]),
          ),
        note(
          header_count > headers.length && `The first ${headers.length} of ${whole(header_count)} headers are shown.`,
        ),
      ),
    );
  made.addEventListener("toggle", open, { once: true });
  return made;
}

/**
 * @param {HTMLElement} root
 * @param {string} name
 */
function send(root, name) {
  const [key, value] = [
    el("input", { placeholder: "None" }),
    el("textarea", { rows: 6, placeholder: '{"hello": "world"}' }),
  ];
  const partition = el("input", { type: "number", min: 0, max: 1_000_000, placeholder: "By the key" });
  ask(
    root,
    `Send a record to ${name}`,
    [field("Key", key), field("Value", value), field("To partition", partition)],
    "Send",
    async () => {
      const stored = await post("records", {
        topic: name,
        key: key.value || null,
        value: value.value,
        partition: partition.value ? partition.valueAsNumber : null,
      });
      go(href("records", { name, ...stored }));
    },
  );
}
