// Each view but that of runs: from a reply to what is shown.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import { address, badge, counted, duration, faint, isolated, moment, name, place, selection, table } from "./parts.js";

/** The view that has each kind of alarm's subject. */
export const VIEW_OF = /** @type {Record<string, string>} */ ({
  lock: "locks",
  election: "leaders",
  run: "runs",
  schedule: "schedules",
  storage: "storage",
  replication: "replication",
});

/** @param {Alarm} alarm */
function subjectAddress({ subject, service, environment, name }) {
  const way = ["lock", "election", "run"].includes(subject) ? "name" : "q";
  return address({ view: VIEW_OF[subject], env: environment, service, [way]: name });
}

/** @param {Reply<Alarm>} reply */
export const alarms = (reply) =>
  table(reply, {
    columns: ["Severity:narrow", "What", "Where:medium", "Since:medium"],
    key: (alarm) => [alarm.subject, alarm.service, alarm.environment, alarm.name, alarm.message],
    cells: (alarm) => [
      badge(alarm.severity),
      html(
        "div",
        "",
        alarm.name ? html("p", "", name(alarm.name, subjectAddress(alarm))) : "",
        html("p", "", isolated(alarm.message)),
        alarm.cause ? faint(isolated(alarm.cause)) : "",
      ),
      place(alarm),
      moment(alarm.since_ms, reply.summary),
    ],
    empty: "There is no alarm here.",
  });

/** @param {Participant} one */
function participant(one) {
  const details = [one.mode === "exclusive" ? "" : one.mode, one.token ? `token ${one.token}` : ""].filter(Boolean);
  return html(
    "li",
    { "data-key": one.identity },
    one.is_named ? html("p", "", name(one.identity)) : "",
    html("p", "", isolated(one.host), `, pid ${one.pid} `, one.state ? badge(one.state) : ""),
    faint(...details.flatMap((detail) => [html("span", "", detail), " · "]), html("span", "time", `for ${duration(one.age_ms)}`)),
  );
}

/**
 * @param {Reply<HeldLock>} reply
 * @param {string} view
 * @param {string[]} headings
 * @param {string} empty
 */
function queues(reply, view, [subject, holders, waiters], empty) {
  /** @param {HeldLock} lock */
  const cells = (lock) => {
    const href = address({ view, env: lock.environment, service: lock.service, name: lock.name });
    const list = (/** @type {Participant[]} */ some, /** @type {number} */ count) => {
      const more = count > some.length ? html("li", "", html("a", { href }, `All ${count}`)) : "";
      return count === 0 ? "" : html("ol", "", ...some.map(participant), more);
    };
    const kind = ["named", "election"].includes(lock.kind) ? "" : faint(lock.kind);
    return [html("div", "", name(lock.name, href), kind), place(lock), list(lock.holders, lock.holding), list(lock.waiters, lock.waiting)];
  };
  return table(reply, {
    columns: [subject, "Where:medium", holders, waiters],
    key: (lock) => [lock.service, lock.environment, lock.kind, lock.name],
    cells,
    empty: selection().has("name") ? "Nobody holds it or waits for it." : empty,
  });
}

/** @param {Reply<HeldLock>} reply */
export const locks = (reply) => queues(reply, "locks", ["Lock", "Held by", "Waiting, in order"], "No lock is held.");

/** @param {Reply<HeldLock>} reply */
export const leaders = (reply) => queues(reply, "leaders", ["Election", "Leader", "Standing by"], "Nobody leads.");

/** @param {Reply<Schedule>} reply */
export const schedules = (reply) =>
  table(reply, {
    columns: ["Schedule", "Where:medium", "Last run", "Next:medium"],
    key: (schedule) => [schedule.service, schedule.environment, schedule.name],
    cells: (schedule) => {
      const { service, environment, last_run, last_state } = schedule;
      const href = address({ view: "runs", env: environment, service, name: last_run });
      return [
        html("div", "", name(schedule.name), faint(`${schedule.cron}, ${schedule.zone}`)),
        place(schedule),
        last_run ? html("p", "", last_state ? badge(last_state) : "", " ", name(last_run, href)) : "",
        schedule.paused ? badge("paused") : moment(schedule.next_ms, reply.summary),
      ];
    },
    empty: "There is no schedule.",
  });

/** @param {Resource} resource */
function resourceState({ state, progress, cause, notes = [] }) {
  const bar = progress && [
    html("progress", { max: progress.total, value: progress.done }),
    ` ${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")}`,
  ];
  const remarks = [...(cause ? [cause] : []), ...notes].map((remark) => faint(isolated(remark)));
  return html("div", "", html("p", "", badge(state), " ", ...(bar ?? [])), ...remarks);
}

/** @param {Reply<Resource>} reply */
export function storage(reply) {
  const { now_ms, has_management_api } = reply.summary;
  const resources = table(reply, {
    columns: ["Collection", "Where:medium", "State", "Looked at:narrow"],
    key: (resource) => [resource.service, resource.environment, resource.collection, resource.what],
    cells: (resource) => [
      html("div", "", resource.collection ? name(resource.collection) : "", faint(isolated(resource.what))),
      place(resource),
      resourceState(resource),
      html("span", "faint time", `${duration(now_ms - resource.looked_ms)} ago`),
    ],
    empty: "No collection is declared or stored.",
  });
  const budgets = (has_management_api && reply.budgets) || [];
  const charts = budgets.map((budget) =>
    html("figure", { "data-key": budget.control }, html("figcaption", "faint", `Management calls a second, counted in ${budget.control}`), chart(budget, now_ms)),
  );
  return [html("div", "charts", ...charts), ...resources];
}

/** @param {Downstream} downstream */
function lag({ is_continuous, lag, delay_ms, position, trouble }) {
  if (!is_continuous && !trouble) return faint(`It caught up once, at position ${position.toLocaleString("en")}.`);
  return lag === 0 ? "None" : `${counted(lag, "commit")}, ${duration(delay_ms)}`;
}

/** @param {Reply<Downstream>} reply */
export function replication(reply) {
  const { standing } = reply;
  if (!standing && reply.gaps.length === 0) return [html("p", "empty", "This database replicates by itself.")];
  const role = standing && [
    html("h2", "", badge(standing.role), ` at position ${standing.position.toLocaleString("en")}`),
    standing.lag === null ? "" : html("p", "", `${counted(standing.lag, "commit")} behind `, name(standing.source ?? "its source")),
    standing.trouble ? html("p", "bad", standing.trouble) : "",
  ];
  const downstreams = table(reply, {
    columns: ["Replica or archive", "State", "Lag", "Last heard:narrow"],
    key: (one) => [one.kind, one.name],
    cells: (one) => [
      html("div", "", name(one.name), faint(one.kind)),
      one.trouble ? html("div", "", badge("unhealthy"), faint(one.trouble)) : badge(one.is_continuous ? "healthy" : "once"),
      lag(one),
      `${duration(one.silence_ms)} ago`,
    ],
    empty: "It has no replica and no archive.",
  });
  return [html("div", "heading", ...(role ?? [])), ...downstreams];
}

/** @param {Reply<EnvironmentRow>} reply */
export const environments = (reply) =>
  table(reply, {
    columns: ["Environment", "Services", "Use:medium", "Locks:narrow", "Alarms:narrow"],
    key: (row) => [row.environment],
    cells: ({ environment: env, services, is_in_use, idle_ms, locks, alarms }) => [
      name(env, address({ view: "storage", env })),
      services.join(", "),
      is_in_use ? "In use" : idle_ms === null ? "" : `Idle for ${duration(idle_ms)}`,
      html("a", { href: address({ view: "locks", env }) }, `${locks}`),
      html("a", { href: address({ env }), class: alarms > 0 ? "bad" : undefined }, `${alarms}`),
    ],
    empty: "Nothing is declared or stored.",
  });
