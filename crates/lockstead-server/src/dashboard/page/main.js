// Signing in, asking the server again and again, and all that stands above a view.

import { byId, html, patch } from "./dom.js";
import { address, changed, counted, duration, isolated, selection } from "./parts.js";
import { drawEdges, runs } from "./runs.js";
import { VIEW_OF, alarms, environments, leaders, locks, replication, schedules, storage } from "./views.js";

/** @type {Record<string, (reply: Reply<never>) => Content[]>} */
const VIEWS = { alarms, locks, leaders, runs, schedules, storage, replication, environments };
const PARAMETERS = ["view", "env", "service", "name", "q", "page", "state", "cursor"];
const RUN_STATES = ["running", "succeeded", "failed", "parked", "cancelled"];

const REFRESH_MS = 1000;
const TYPING_MS = 200;
const TIMEOUT_MS = 20000;

/** How long past its time a reply may be before the page stops vouching for the last one. */
const GRACE_MS = 4000;

/** @type {?{reply: Reply, query: string, receivedAt: number}} */
let shown = null;

/** @type {?string} Why the last request gave nothing to show. */
let failure = null;

let dueAt = 0;
let request = new AbortController();
let timer = 0;

const field = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (byId(id));
const currentView = () => Object.keys(VIEWS).find((view) => view === selection().get("view")) ?? "alarms";

function query() {
  const known = [...selection()].filter(([name, value]) => value && PARAMETERS.includes(name));
  return `${new URLSearchParams({ ...Object.fromEntries(known), view: currentView() })}`;
}

/**
 * Green only if the server has just looked at everything and found nothing.
 * @param {Summary} summary
 * @param {?string} doubt Why the summary may be out of date.
 */
function banner({ severities: { critical = 0, unknown = 0, warning = 0 }, services, environments }, doubt) {
  const counts = [critical && `${critical} critical`, unknown && `${unknown} unknown`, warning && counted(warning, "warning")];
  const all = critical + unknown + warning;
  const found = `${counted(all, "alarm")}: ${counts.filter(Boolean).join(", ")}.`;
  if (doubt) return { kind: "unknown", text: `Unknown: ${doubt}.`, note: all > 0 ? `Before that, ${found}` : "" };
  if (all > 0) return { kind: critical ? "critical" : unknown ? "unknown" : "warning", text: found, note: "" };
  const covered = `${counted(services.length, "service")} in ${counted(environments.length, "environment")}`;
  return { kind: "good", text: "Nothing needs attention.", note: `Looked at ${covered}.` };
}

function drawStatus() {
  const doubt = failure ?? (Date.now() > dueAt + GRACE_MS ? "the server does not answer" : null);
  if (!shown) {
    patch(byId("pulse"), html("span", "bad", failure ?? ""));
    return;
  }
  const { reply, receivedAt } = shown;
  const { kind, text, note } = banner(reply.summary, doubt);
  patch(byId("banner"), html("a", { href: address({}), class: kind }, html("strong", "", text), " ", note));
  document.title = `${kind === "good" ? "" : `(${kind}) `}Lockstead`;

  const { now_ms, surveyed_ms } = reply.summary;
  const oldest = Math.min(surveyed_ms ?? now_ms, ...reply.gaps.map((gap) => gap.as_of_ms ?? now_ms));
  const age = duration(now_ms - oldest + Date.now() - receivedAt);
  const isLive = !doubt && reply.gaps.length === 0;
  const stale = doubt || reply.gaps.some((gap) => gap.as_of_ms) ? `Out of date, from ${age} ago` : "Incomplete";
  patch(byId("pulse"), html("span", isLive ? "live" : "bad", isLive ? "Live" : stale));
  byId("view").classList.toggle("stale", !isLive);
}

/** @param {Summary} summary */
function drawTabs({ subjects }) {
  const { env, service } = Object.fromEntries(selection());
  const tabs = Object.keys(VIEWS).map((view) => {
    const own = Object.entries(subjects).filter(([subject]) => view === "alarms" || VIEW_OF[subject] === view);
    const count = own.reduce((sum, [, some]) => sum + some, 0);
    const attributes = { href: address({ view, env, service }), "aria-current": view === currentView() ? "page" : undefined };
    return html("a", attributes, view, count > 0 ? html("span", { class: "count", title: counted(count, "alarm") }, `${count}`) : "");
  });
  patch(byId("tabs"), ...tabs);
}

/** @param {Summary} summary */
function drawFilters({ environments, services }) {
  /** @type {[string, string, string[]][]} */
  const lists = [["env", "All environments", environments], ["service", "All services", services], ["state", "All states", RUN_STATES]];
  for (const [id, all, values] of lists) {
    const chosen = selection().get(id) ?? "";
    const options = [...new Set(["", ...values, chosen])].map((value) => html("option", { value, "data-key": value }, value || all));
    patch(byId(id), ...options);
    if (field(id).value !== chosen) field(id).value = chosen;
  }
  byId("state").hidden = currentView() !== "runs" || selection().has("name");
  byId("env").hidden = byId("service").hidden = currentView() === "replication";
  if (document.activeElement !== byId("q")) field("q").value = selection().get("q") ?? "";
}

/** @param {Reply} reply */
function drawView(reply) {
  const { store, environment, now_ms } = reply.summary;
  patch(byId("place"), isolated(store), html("span", "faint", " serving "), isolated(environment));
  drawTabs(reply.summary);
  drawFilters(reply.summary);
  const gaps = reply.gaps.map(({ cause, as_of_ms }) => {
    const consequence = as_of_ms === null ? "Something may be missing here" : `This is from ${duration(now_ms - as_of_ms)} ago`;
    return html("p", "gap", `${consequence}: `, isolated(cause));
  });
  const content = VIEWS[currentView()](/** @type {Reply<never>} */ (reply)).filter(Boolean);
  patch(byId("view"), html("div", "", ...gaps), html("div", { "data-key": currentView() }, ...content));
  drawEdges();
}

/**
 * Runs are read for each reply. If that fails, the last ones stay, with their age.
 * @param {Reply} reply
 * @param {string} asked
 * @returns {Reply}
 */
function orLastRuns(reply, asked) {
  const last = shown?.query === asked ? shown.reply : null;
  if (!last?.rows.length || reply.rows.length > 0 || reply.gaps.length === 0 || currentView() !== "runs") return reply;
  const as_of_ms = last.gaps[0]?.as_of_ms ?? last.summary.now_ms;
  return { ...last, summary: reply.summary, gaps: reply.gaps.map((gap) => ({ ...gap, as_of_ms })) };
}

/**
 * @param {string} token
 * @param {AbortSignal} signal
 */
async function load(token, signal) {
  const asked = query();
  const response = await fetch(`operator/overview?${asked}`, {
    headers: { authorization: `Bearer ${token}` },
    cache: "no-store",
    signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
  });
  const body = await response.json();
  if (response.status === 401 || response.status === 403) return signOut("That is not the operator's token.");
  failure = response.ok ? null : body.detail;
  if (response.ok) shown = { reply: orLastRuns(body, asked), query: asked, receivedAt: Date.now() };
}

async function refresh() {
  clearTimeout(timer);
  request.abort();
  request = new AbortController();
  const { signal } = request;
  const token = sessionStorage.getItem("token");
  byId("login").hidden = token !== null;
  byId("sign-out").hidden = token === null;
  if (token === null || document.hidden) return;

  const began = Date.now();
  await load(token, signal).catch(() => {
    if (!signal.aborted) failure = "the server does not answer";
  });
  if (signal.aborted) return;
  // A costly view is asked for less often. A store that hangs is no cost.
  const isCostly = !failure && shown?.reply.gaps.length === 0;
  const pause = Math.max(REFRESH_MS, isCostly ? 5 * (Date.now() - began) : 0);
  dueAt = Date.now() + pause;
  timer = setTimeout(refresh, pause);
  byId("app").hidden = false;
  if (shown?.query === query()) drawView(shown.reply);
  else patch(byId("view"), html("p", "empty", `Not known: ${failure}. `, html("a", { href: address({}) }, "Back to the alarms")));
  drawStatus();
}

/** @param {?string} reason */
function signOut(reason) {
  sessionStorage.removeItem("token");
  shown = null;
  failure = reason;
  byId("app").hidden = true;
  ["place", "banner", "tabs", "env", "service", "view"].forEach((id) => patch(byId(id)));
  document.title = "Lockstead";
  refresh();
  drawStatus();
  byId("token").focus();
}

byId("sign-out").addEventListener("click", () => signOut(null));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", field("token").value.trim());
  field("token").value = "";
  refresh();
});

byId("filters").addEventListener("submit", (event) => event.preventDefault());
for (const id of ["env", "service", "state"]) {
  byId(id).addEventListener("change", () => {
    location.hash = changed({ [id]: field(id).value, name: null, page: null, cursor: null });
  });
}
byId("q").addEventListener("input", () => {
  history.replaceState(null, "", changed({ q: field("q").value, page: null, cursor: null }));
  request.abort();
  clearTimeout(timer);
  dueAt = Math.max(dueAt, Date.now() - GRACE_MS / 2);
  timer = setTimeout(refresh, TYPING_MS);
});

byId("view").addEventListener("click", ({ target }) => {
  const text = target instanceof HTMLElement && target.matches(".copy") && target.parentElement?.querySelector("bdi");
  if (!text) return;
  // The selection shows what was copied, and serves where the clipboard is refused.
  getSelection()?.selectAllChildren(text);
  navigator.clipboard?.writeText(text.textContent ?? "").catch(() => {});
});

addEventListener("hashchange", () => {
  field("q").value = selection().get("q") ?? "";
  scrollTo(0, 0);
  refresh();
});
addEventListener("resize", drawEdges);
document.addEventListener("visibilitychange", refresh);
setInterval(drawStatus, REFRESH_MS);
refresh();
