// Draws /operator/overview. Text only ever becomes text nodes, and never markup.

/**
 * @typedef {{name: string, state: string, done: ?number, total: ?number, heals: number, cause: ?string}} Resource
 * @typedef {{resources: Resource[], control: {service: string, environment: string}, calls_per_second: number,
 *   calls: Record<string, number>}} Storage
 * @typedef {{holder: string, host: string, mode: string, token: ?string, age_ms: number, revoked: boolean,
 *   silent: boolean, min_hold_left_ms: ?number}} Claimant
 * @typedef {{kind: string, name: string, holders: Claimant[], holding: number, waiters: Claimant[],
 *   waiting: number}} Lock
 * @typedef {{id: string, after: string[], state: string, attempts: number, progress: ?{percent: number},
 *   error: ?string}} Task
 * @typedef {{id: string, state: string, submitted_ms: ?number, ended_ms: ?number, damage: ?string,
 *   tasks: Task[]}} Run
 * @typedef {{name: string, error?: string, storage?: Storage, locks?: Lock[], held?: number, runs?: Run[]}} Service
 * @typedef {{peer: string, lag: number, silence: number, trouble?: ?string}} Link
 * @typedef {{now: number, services: Service[], replication: ?{role: string, position: number, links: Link[]}}} Overview
 * @typedef {Node | string} Content
 */

const REFRESH_MS = 1000;
const CHART_SECONDS = 180;
const MAX_DRAWN_TASKS = 120;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string} className
 * @param {Content[]} children
 */
function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return element;
}

/**
 * @param {string[]} headings
 * @param {Content[][]} rows
 * @param {string} ifEmpty
 */
function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return html("p", "faint", ifEmpty);
  const row = (/** @type {string} */ tag, /** @type {Content[]} */ cells) =>
    html("tr", "", ...cells.map((cell) => html(tag, "", cell)));
  return html("table", "", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

/** @param {number} ms */
function age(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

/**
 * @param {string} text
 * @param {number} most
 */
const cut = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);

/** @param {Overview} overview */
function alarms({ services, replication }) {
  const found = services.flatMap(({ name, error, storage, locks = [], runs = [] }) => [
    ...(error ? [`${name}: ${error}`] : []),
    ...(storage?.resources ?? []).filter((resource) => resource.cause).map((resource) => `${name}/${resource.name} has failed`),
    ...locks
      .filter((lock) => lock.holders.some((holder) => holder.silent))
      .map((lock) => `${name}/${cut(lock.name, 80)} is held by somebody who has stopped renewing`),
    ...runs
      .filter((run) => ["failed", "parked", "damaged"].includes(run.state))
      .map((run) => `The run ${name}/${cut(run.id, 80)} is ${run.state}`),
    ...runs
      .filter((run) => run.state === "running" && run.tasks.some((task) => task.state === "failed"))
      .map((run) => `The run ${name}/${cut(run.id, 80)} has a failed task`),
  ]);
  for (const { peer, trouble } of replication?.links ?? []) {
    if (trouble) found.push(`Replication, ${peer}: ${trouble}`);
  }
  return found;
}

/** @param {Service[]} services */
function storageTable(services) {
  const rows = services.flatMap(({ name, storage }) => {
    const resources = storage?.resources ?? [];
    const open = resources.filter((resource) => resource.state !== "ready" || resource.heals > 0);
    const ready = resources.filter((resource) => resource.state === "ready").length;
    const summary = html("span", ready === resources.length ? "good" : "warn", `${ready} of ${resources.length} ready`);
    const details = open.map((resource) => {
      const state = html("span", resource.state === "ready" ? "good" : resource.state, resource.cause ?? resource.state);
      if (resource.total) {
        const bar = Object.assign(document.createElement("progress"), { max: resource.total, value: resource.done ?? 0 });
        state.replaceChildren(bar, `${(resource.done ?? 0).toLocaleString()} of ${resource.total.toLocaleString()}`);
      }
      if (resource.heals > 0) state.append(`, restarted ${resource.heals}×`);
      return [html("span", "faint", `↳ ${resource.name}`), state];
    });
    return resources.length === 0 ? [] : [[name, summary], ...details];
  });
  return table(["Service", "Collections, indexes and views"], rows, "Nothing is declared.");
}

/**
 * @param {Storage} storage
 * @param {number} now
 */
function chart({ calls, calls_per_second: limit }, now) {
  const [left, top, width, height] = [28, 14, 540, 110];
  const recent = Object.entries(calls).filter(([second]) => now - Number(second) < CHART_SECONDS);
  const most = Math.max(limit, ...recent.map(([, count]) => count));
  const y = (/** @type {number} */ count) => top + height * (1 - count / most);
  const step = width / CHART_SECONDS;
  const bars = recent.map(([second, count]) => {
    const x = left + width - (Math.max(0, now - Number(second)) + 1) * step;
    return svg("rect", { x, y: y(count), width: step * 0.8, height: y(0) - y(count) }, svg("title", {}, `${count}`));
  });
  const line = (/** @type {number} */ count, /** @type {string} */ kind) => [
    svg("line", { x1: left, x2: left + width, y1: y(count), y2: y(count), class: kind }),
    svg("text", { x: left - 6, y: y(count) + 4, "text-anchor": "end" }, `${count}`),
  ];
  const ticks = ["3 min ago", "2 min", "1 min", "now"].map((label, place) => {
    const anchor = ["start", "middle", "middle", "end"][place];
    return svg("text", { x: left + (width * place) / 3, y: y(0) + 16, "text-anchor": anchor }, label);
  });
  const budget = svg("text", { x: left + 4, y: y(limit) - 4, class: "bad" }, "budget");
  const size = { class: "chart", viewBox: `0 0 ${left + width + 2} ${top + height + 20}`, role: "img" };
  return svg("svg", size, ...line(0, ""), ...bars, ...line(limit, "limit"), budget, ...ticks);
}

/** @param {Overview} overview */
function charts({ services, now, replication }) {
  if (replication) return [html("p", "faint", "The embedded store has no management interface to protect.")];
  const shared = services.filter(({ storage }) => storage);
  const budgets = Map.groupBy(shared, ({ storage }) => JSON.stringify(storage?.control));
  return [...budgets.values()].flatMap((sharers) => [
    chart(/** @type {Storage} */ (sharers[0].storage), now),
    html("p", "faint", `All processes of ${cut(sharers.map(({ name }) => name).join(", "), 200)}`),
  ]);
}

/**
 * @param {Claimant[]} claimants
 * @param {number} count
 * @param {(claimant: Claimant) => string} describe
 */
function names(claimants, count, describe) {
  const list = claimants.map((one) => {
    const trouble = (one.revoked && " (revoked)") || (one.silent && " (silent)") || "";
    return html("p", trouble ? "bad" : "", describe(one) + (one.min_hold_left_ms ? " (minimum hold)" : trouble));
  });
  const more = count > claimants.length ? [html("p", "faint", `and ${count - claimants.length} more`)] : [];
  return html("div", "", ...list, ...more);
}

/** @param {Service[]} services */
function lockTable(services) {
  const rows = services.flatMap(({ name, locks = [], held = 0 }) => [
    ...locks
      .filter((lock) => lock.kind !== "election")
      .map(({ name: lock, kind, holders, holding, waiters, waiting }) => [
        `${name}/${cut(lock, 120)}${kind === "named" ? "" : ` (${kind})`}`,
        holders[0]?.mode ?? "",
        names(holders, holding, (one) => `${cut(one.holder, 40)} on ${one.host}, ${age(one.age_ms)}`),
        holders.at(-1)?.token ?? "",
        waiting ? names(waiters, waiting, (one) => `${cut(one.holder, 40)}, ${age(one.age_ms)}`) : "",
      ]),
    ...(held > locks.length ? [[html("span", "faint", `${name}: ${held - locks.length} more`), "", "", "", ""]] : []),
  ]);
  return table(["Lock", "Mode", "Held by", "Token", "Queue"], rows, "No lock is held.");
}

/** @param {Service[]} services */
function leaderTable(services) {
  const rows = services.flatMap(({ name, locks = [] }) =>
    locks
      .filter((lock) => lock.kind === "election")
      .map((election) => [
        `${name}/${cut(election.name, 80)}`,
        names(election.holders, election.holding, (one) => `${cut(one.holder, 40)}, ${age(one.age_ms)}`),
        `${election.waiting}`,
      ]),
  );
  return table(["Election", "Leader", "Standing by"], rows, "Nobody leads.");
}

/** @param {Overview} overview */
function replicas({ replication }) {
  if (!replication) return [html("p", "faint", "This database replicates by itself.")];
  const rows = replication.links.map(({ peer, lag, silence, trouble }) => [
    peer,
    html("span", trouble ? "bad" : "good", `${lag} commits`),
    `${age(silence * 1000)} ago`,
  ]);
  return [
    html("p", "", `Role: ${replication.role}, at position ${replication.position.toLocaleString()}.`),
    table(["", "Lag", "Last heard"], rows, "It has no replica and no archive."),
  ];
}

/**
 * Each task stands one column right of its furthest parent.
 * @param {Task[]} tasks
 */
function graph(tasks) {
  const [width, height, gapX, gapY] = [116, 38, 30, 10];
  /** @type {Map<string, {column: number, x: number, y: number}>} */
  const places = new Map();
  /** @type {number[]} */
  const filled = [];
  const edges = [];
  const nodes = [];
  for (const { id, after, state, attempts, progress, error } of tasks) {
    const parents = after.flatMap((parent) => places.get(parent) ?? []);
    const column = Math.max(-1, ...parents.map((parent) => parent.column)) + 1;
    filled[column] = (filled[column] ?? 0) + 1;
    const [x, y] = [1 + column * (width + gapX), 1 + (filled[column] - 1) * (height + gapY)];
    places.set(id, { column, x, y });
    for (const parent of parents) {
      const [fromX, fromY, toY] = [parent.x + width, parent.y + height / 2, y + height / 2];
      // An edge that skips a column runs between the rows, so that it seems to touch no other task.
      const lane = fromY + (column > parent.column + 1 ? (height + gapY) / 2 : 0);
      const bend = (/** @type {number} */ drop) => `c${gapX / 2} 0 ${gapX / 2} ${drop} ${gapX} ${drop}`;
      const detour = lane === fromY ? "" : `${bend(lane - fromY)}H${x - gapX}`;
      edges.push(svg("path", { d: `M${fromX} ${fromY}${detour}${bend(toY - lane)}` }));
    }
    const detail = `${state}${progress ? ` ${progress.percent}%` : ""}${attempts > 1 ? ` ×${attempts}` : ""}`;
    const box = svg("rect", { x, y, width, height, rx: 5 });
    const title = svg("text", { x: x + 8, y: y + 16, class: "id" }, cut(id, 14));
    const tip = svg("title", {}, error ? `${id}: ${error}` : id);
    nodes.push(svg("g", { class: state }, tip, box, title, svg("text", { x: x + 8, y: y + 31 }, detail)));
  }
  const size = { width: filled.length * (width + gapX) - gapX + 2, height: Math.max(...filled) * (height + gapY) };
  return svg("svg", { class: "graph", role: "img", ...size }, ...edges, ...nodes);
}

/** @param {Overview} overview */
function runs({ services, now }) {
  const cards = services.flatMap(({ name, runs = [] }) =>
    runs.map(({ id, state, submitted_ms, ended_ms, damage, tasks }) => {
      const time = submitted_ms ? `, ${age((ended_ms ?? now * 1000) - submitted_ms)}` : "";
      const card = html("article", "", html("h3", "", `${name}/${id} `, html("span", state, state + time)));
      if (tasks.length > MAX_DRAWN_TASKS) {
        const groups = [...Map.groupBy(tasks, (task) => task.state)];
        card.append(html("p", "", groups.map(([stage, some]) => `${some.length} ${stage}`).join(", ")));
      } else if (tasks.length > 0) {
        card.append(html("div", "scroll", graph(tasks)));
      }
      const errors = tasks.filter((task) => task.error).map((task) => `${task.id}: ${task.error}`);
      card.append(...(damage ? [damage] : errors).slice(0, 3).map((error) => html("p", "bad", cut(error, 200))));
      return card;
    }),
  );
  return cards.length > 0 ? cards : [html("p", "faint", "There are no runs.")];
}

/**
 * Replaces a panel's content if that has changed, and keeps the reader's place and selection.
 * @param {string} id
 * @param {Node[]} content
 */
function show(id, ...content) {
  const panel = byId(id);
  const selection = getSelection();
  if (selection && !selection.isCollapsed && panel.contains(selection.anchorNode)) return;
  if (content.length === panel.childNodes.length && content.every((node, i) => node.isEqualNode(panel.childNodes[i]))) return;
  const scrolled = [...panel.querySelectorAll(".scroll")].map((old) => [old.scrollLeft, old.scrollTop]);
  panel.replaceChildren(...content);
  panel.querySelectorAll(".scroll").forEach((fresh, i) => fresh.scrollTo(scrolled[i]?.[0] ?? 0, scrolled[i]?.[1] ?? 0));
}

/** @param {Overview} overview */
function draw(overview) {
  const found = alarms(overview);
  byId("alarms").classList.toggle("bad", found.length > 0);
  show("alarms", ...(found.length > 0 ? found : ["Nothing needs attention."]).slice(0, 12).map((text) => html("p", "", text)));
  show("storage", storageTable(overview.services));
  show("calls", ...charts(overview));
  show("locks", lockTable(overview.services));
  show("leaders", leaderTable(overview.services));
  show("replication", ...replicas(overview));
  show("runs", ...runs(overview));
}

/**
 * @param {string} text
 * @param {boolean} isTrouble
 */
function pulse(text, isTrouble) {
  Object.assign(byId("pulse"), { textContent: text, className: isTrouble ? "bad" : "faint" });
  byId("panels").classList.toggle("stale", isTrouble);
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  byId("login").hidden = token !== null;
  if (token === null || document.hidden) return;
  const response = await fetch("operator/overview", {
    headers: { authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(15000),
  });
  const reply = await response.json();
  if (response.status === 401 || response.status === 403) {
    sessionStorage.removeItem("token");
    byId("panels").hidden = true;
    pulse("That is not the operator's token.", true);
  } else if (response.ok) {
    draw(reply);
    byId("panels").hidden = false;
    pulse(`Live, ${new Date().toLocaleTimeString()}`, false);
  } else {
    pulse(`Out of date: ${reply.detail}`, true);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (byId("token"));
  sessionStorage.setItem("token", field.value.trim());
  field.value = "";
});

for (;;) {
  await refresh().catch(() => pulse("Out of date: the server does not answer.", true));
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
