// The list of runs, and one run with its graph.

import { html, patch, svg } from "./dom.js";
import { address, badge, duration, faint, isolated, moment, name, place, selection, table } from "./parts.js";

const MAX_CURVES = 6;
const TOP_LANE = 6;

/**
 * @param {Place} place
 * @param {string} id
 */
const runAddress = ({ service, environment }, id) => address({ view: "runs", env: environment, service, name: id });

/** @param {Run} run */
const counts = (run) => Object.entries(run.counts).map(([state, count]) => `${count} ${state}`).join(", ");

/** @param {Reply} reply */
export const runs = (reply) =>
  selection().has("name") ? oneRun(/** @type {Reply<Task>} */ (reply)) : runList(/** @type {Reply<Run>} */ (reply));

/** @param {Reply<Run>} reply */
function runList(reply) {
  return table(reply, {
    columns: ["Run", "Where:medium", "State", "Started:medium", "Ended:medium"],
    key: (run) => [run.service, run.environment, run.id],
    cells: (run) => [
      name(run.id, runAddress(run, run.id)),
      place(run),
      html("div", "", badge(run.state), faint(counts(run)), run.culprit ? html("p", "bad", isolated(run.culprit.id)) : ""),
      moment(run.submitted_ms, reply.summary),
      moment(run.ended_ms, reply.summary),
    ],
    empty: "There is no such run.",
  });
}

/** @param {string} text */
const errorText = (text) => html("pre", { dir: "auto" }, text);

/** @param {Reply<Task>} reply */
function oneRun(reply) {
  const { run, graph, summary } = reply;
  if (!run) return [html("p", "empty", reply.gaps.length > 0 ? "Not known." : "There is no such run. It may have been removed.")];
  /** @type {[string, Content][]} */
  const facts = [
    ["Where", place(run)],
    ["Started", moment(run.submitted_ms, summary)],
    ["Ended", moment(run.ended_ms, summary)],
    ["Tasks", counts(run)],
    ["Schedule", run.schedule ? name(run.schedule) : ""],
    ["Part of", run.parent ? name(run.parent, runAddress(run, run.parent)) : ""],
  ];
  const known = facts.filter(([, value]) => value);
  const { culprit } = run;
  const verdict = culprit?.stopped_run ? "Stopped by " : "Parked at ";
  const tasks = table(reply, {
    columns: ["Task", "State:medium", "Time:narrow", "Notes"],
    key: (task) => [task.id],
    cells: (task) => [
      html("div", "", name(task.id), faint(isolated(task.type))),
      html("div", "", badge(task.state), task.attempts > 1 ? faint(`${task.attempts} attempts`) : ""),
      task.took_ms === null ? "" : task.took_ms < 1000 ? `${task.took_ms} ms` : duration(task.took_ms),
      notes(task, run),
    ],
    empty: "It has no tasks.",
  });
  return [
    html("h2", "", badge(run.state), " ", name(run.id)),
    html("dl", "", ...known.map(([term, value]) => html("div", { "data-key": term }, html("dt", "", term), html("dd", "", value)))),
    run.damage ? html("section", "fatal", errorText(run.damage)) : "",
    culprit ? html("section", "fatal", html("h3", "", verdict, name(culprit.id)), errorText(culprit.error ?? "")) : "",
    graph && graph.length > 1 ? picture(graph) : "",
    ...tasks,
  ];
}

/**
 * @param {Task} task
 * @param {Run} run
 */
function notes(task, run) {
  const lines = [
    task.worker ? html("p", "", "On ", isolated(task.worker)) : "",
    task.progress ? html("p", "", `${task.progress.percent}% `, isolated(task.progress.note ?? "")) : "",
    task.error ? errorText(task.error) : "",
    task.state === "failed" && !task.stopped_run ? faint("The run went on.") : "",
    ...task.sub_runs.map((id) => html("p", "", "Started ", name(id, runAddress(run, id)))),
  ];
  return lines.some(Boolean) ? html("div", "", ...lines) : "";
}

/**
 * Each task stands one column right of its furthest parent. The browser sizes the boxes to their
 * names, so the edges are drawn afterwards.
 * @param {NonNullable<Reply["graph"]>} tasks Each after its parents.
 */
function picture(tasks) {
  /** @type {Map<string, number>} */
  const columnOf = new Map();
  /** @type {Element[][]} */
  const columns = [];
  for (const { id, after, state } of tasks) {
    const column = Math.max(-1, ...after.map((parent) => columnOf.get(parent) ?? -1)) + 1;
    columnOf.set(id, column);
    const attributes = { class: `task ${state}`, "data-key": id, "data-after": JSON.stringify(after) };
    (columns[column] ??= []).push(html("div", attributes, isolated(id), html("small", "", state)));
  }
  const graph = html("div", "graph", svg("svg", {}), ...columns.map((boxes) => html("div", "column", ...boxes)));
  return html("div", { class: "scroll", "data-key": "graph", tabindex: 0, role: "img", "aria-label": "The run's graph" }, graph);
}

/** Draws the edges of the graph on the page, if there is one. */
export function drawEdges() {
  const layer = document.querySelector(".graph svg");
  if (!layer) return;
  const boxes = /** @type {HTMLElement[]} */ ([...document.querySelectorAll(".graph .task")]);
  const byKey = new Map(boxes.map((box) => [box.dataset.key, box]));
  const middle = (/** @type {HTMLElement} */ box) => box.offsetTop + box.offsetHeight / 2;
  const gap = parseFloat(getComputedStyle(/** @type {Element} */ (layer.parentElement)).columnGap);
  const parentsOf = (/** @type {HTMLElement} */ box) => /** @type {string[]} */ (JSON.parse(box.dataset.after ?? "[]"));
  const children = Map.groupBy(boxes.flatMap(parentsOf), (id) => id);
  const edges = boxes.flatMap((box) =>
    parentsOf(box).flatMap((id) => {
      const parent = byKey.get(id);
      if (!parent) return [];
      const [fromX, toX] = [parent.offsetLeft + parent.offsetWidth, box.offsetLeft];
      // Curves tell edges apart, but a wide fan of them is a blot, so those share one upright line.
      const isFan = Math.max(parentsOf(box).length, children.get(id)?.length ?? 0) > MAX_CURVES;
      const turn = (/** @type {number} */ drop) =>
        isFan ? `h${gap / 2}v${drop}h${gap / 2}` : `c${gap / 2} 0 ${gap / 2} ${drop} ${gap} ${drop}`;
      // An edge that skips a column runs above all boxes, so that it seems to touch no other task.
      const way =
        toX - fromX > 2 * gap
          ? `${turn(TOP_LANE - middle(parent))}H${toX - gap}${turn(middle(box) - TOP_LANE)}`
          : turn(middle(box) - middle(parent));
      return [svg("path", { d: `M${fromX} ${middle(parent)}${way}` })];
    }),
  );
  patch(layer, ...edges);
}
