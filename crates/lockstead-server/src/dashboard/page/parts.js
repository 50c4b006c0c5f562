// What the views are made of, and the address that says which is shown.

import { html } from "./dom.js";

/** @typedef {Record<string, string | number | null | undefined>} Changes */

/** The selection, which the address has after its `#` so that it can be shared. */
export const selection = () => new URLSearchParams(location.hash.slice(1));

/**
 * The address of a selection. Empty values are left out.
 * @param {Changes} values
 */
export function address(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return `#${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`;
}

/** @param {Changes} changes */
export const changed = (changes) => address({ ...Object.fromEntries(selection()), ...changes });

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {Content[]} content */
export const faint = (...content) => html("p", "faint", ...content);

/**
 * A time, and how far from now it is.
 * @param {?number} ms
 * @param {Summary} summary
 */
export function moment(ms, { now_ms }) {
  if (ms === null) return "";
  const distance = ms > now_ms + 1000 ? `in ${duration(ms - now_ms)}` : `${duration(now_ms - ms)} ago`;
  const clock = new Date(ms).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  return html("div", "time", html("p", "", distance), faint(clock));
}

/**
 * A user's text. Its direction and its length disturb nothing around it.
 * @param {string} text
 */
export const isolated = (text) => html("bdi", "", text);

/**
 * A name, whole, with a button that copies it.
 * @param {string} text
 * @param {string} [href]
 */
export function name(text, href) {
  const shown = href ? html("a", { href, draggable: "false" }, isolated(text)) : isolated(text);
  return html("span", "name", shown, html("button", { class: "copy", type: "button", "aria-label": "Copy the name" }));
}

/** @param {string} state */
export const badge = (state) => html("span", `badge ${state}`, state);

/** @param {{service: ?string, environment: ?string}} row */
export function place({ service, environment }) {
  if (service === null) return faint("The store");
  return html("div", "", html("p", "", service), faint(isolated(environment ?? "")));
}

/**
 * The page of rows that a reply has, with links to the others.
 * @template Row
 * @param {Reply<Row>} reply
 * @param {{columns: string[], key: (row: Row) => unknown[], cells: (row: Row) => Content[], empty: string}} layout
 *   A column is its heading, a colon and its class.
 */
export function table(reply, { columns, key, cells, empty }) {
  if (reply.rows.length === 0) {
    if (reply.gaps.length > 0) return [html("p", "empty", "Not known.")];
    if (reply.is_nowhere) return [html("p", "empty", "The store has no such service or environment.")];
    return [html("p", "empty", selection().get("q") ? "Nothing matches the search." : empty)];
  }
  const parts = columns.map((column) => column.split(":"));
  const head = parts.map(([heading, kind]) => html("th", { class: kind, scope: "col" }, heading));
  const rows = reply.rows.map((row) => {
    const own = cells(row).map((cell, column) => html("td", { "data-heading": parts[column][0] }, cell));
    return html("tr", { "data-key": JSON.stringify(key(row)) }, ...own);
  });
  return [html("table", "", html("thead", "", html("tr", "", ...head)), html("tbody", "", ...rows)), pager(reply)];
}

/** @param {Reply} reply */
function pager({ total, page = 1, pages = 1, cursor }) {
  const link = (/** @type {string} */ text, /** @type {unknown} */ exists, /** @type {Changes} */ changes) =>
    exists ? html("a", { href: changed(changes), "data-key": text }, text) : "";
  return html(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    total === undefined ? "" : faint(pages > 1 ? `Page ${page} of ${pages}, ${counted(total, "row")}` : counted(total, "row")),
    link("Previous", page > 1, { page: page - 1 }),
    link("Next", page < pages, { page: page + 1 }),
    link("Newest", selection().has("cursor"), { cursor: null }),
    link("Older", cursor, { cursor }),
  );
}
