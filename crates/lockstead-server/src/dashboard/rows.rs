//! The views that a survey has all the data for.

use std::{cmp::Reverse, collections::BTreeMap};

use lockstead::{
    Environment, Value, json,
    lock::{LockStatus, Participant},
    monitor::{ServiceSurvey, Survey},
    replica::Downstream,
    schema::{Item, State},
};

use super::overview::{Gaps, Selection};

/// How many of a lock's holders, and of its waiters, a list shows.
const LISTED_PARTICIPANTS: usize = 5;

/// A row, with whose it is.
fn at(place: &ServiceSurvey, mut row: Value) -> Value {
    row["service"] = json!(place.service.name());
    row["environment"] = json!(place.service.environment());
    row
}

/// Those in trouble first, and then those with the longest queues.
pub(super) fn locks(
    selection: &Selection,
    services: &[&ServiceSurvey],
    kinds: &[&str],
    gaps: &mut Gaps,
) -> Value {
    let mut locks = Vec::new();
    for place in services {
        gaps.note(&place.locks);
        let is_wanted = |lock: &&LockStatus| {
            kinds.contains(&lock.kind)
                && selection.name.as_ref().is_none_or(|name| *name == lock.name)
        };
        locks.extend(place.locks.items().iter().filter(is_wanted).map(|lock| (*place, lock)));
    }
    locks.sort_by_cached_key(|(_, lock)| {
        (lock.dead_holders().next().is_none(), Reverse(lock.waiters.len()))
    });

    let is_whole = selection.name.is_some() || !selection.q.is_empty();
    let some = |all: &[Participant]| {
        // One that is dead must be among those shown.
        let mut all: Vec<_> = all.iter().collect();
        all.sort_by_key(|one| !(one.looks_dead && one.token.is_some()));
        let shown = if is_whole { all.len() } else { LISTED_PARTICIPANTS };
        all.into_iter().take(shown).map(participant).collect::<Value>()
    };
    selection.page(locks, |(place, lock)| {
        let row = json!({
            "kind": lock.kind, "name": lock.name,
            "holders": some(&lock.holders), "holding": lock.holders.len(),
            "waiters": some(&lock.waiters), "waiting": lock.waiters.len(),
        });
        at(place, row)
    })
}

/// Its pid and token are text, so that a search finds them.
fn participant(one: &Participant) -> Value {
    let state = match one {
        Participant { min_hold_left: Some(_), .. } => Some("minimum hold"),
        Participant { is_revoked: true, .. } => Some("revoked"),
        Participant { looks_dead: true, .. } => Some("silent"),
        _ => None,
    };
    json!({
        "identity": one.identity, "is_named": one.is_named, "host": one.host, "pid": one.pid.to_string(),
        "mode": one.mode.to_string(), "token": one.token.map(|token| token.to_string()),
        "age_ms": one.age.as_millis() as u64, "state": state,
    })
}

pub(super) fn schedules(
    selection: &Selection,
    services: &[&ServiceSurvey],
    gaps: &mut Gaps,
) -> Value {
    services.iter().for_each(|place| gaps.note(&place.schedules));
    let all = services
        .iter()
        .flat_map(|place| place.schedules.items().iter().map(move |one| (place, one)));
    selection.page(all, |(place, schedule)| at(place, json!(schedule)))
}

/// What has failed first, then what is missing or under way, and the budgets that it is made under.
pub(super) fn storage(
    selection: &Selection,
    services: &[&ServiceSurvey],
    gaps: &mut Gaps,
) -> Value {
    let mut items = Vec::new();
    let mut budgets = BTreeMap::new();
    for place in services {
        gaps.note(&place.report);
        gaps.note(&place.storage);
        items.extend(place.storage.items().iter().map(|item| (*place, item)));
        if let Some(report) = &place.report.value {
            budgets.entry(&report.control).or_insert(report);
        }
    }
    items.sort_by_key(|(_, item)| match item.state {
        State::Failed => 0,
        State::Missing => 1,
        State::Building { .. } => 2,
        _ => 3,
    });
    let describe = |(place, item): &(&ServiceSurvey, &Item)| {
        let mut row = json!(item);
        row["what"] = json!(item.resource.to_string());
        row["looked_ms"] = json!(place.storage.time_ms);
        if item.state == State::Undeclared && !place.is_declared() {
            row["state"] = json!("present");
        }
        at(place, row)
    };
    let mut reply = selection.page(items, describe);
    let budgets = budgets.into_iter().map(|(control, report)| {
        json!({ "control": control.to_string(), "limit": report.calls_per_second, "calls": report.calls })
    });
    reply["budgets"] = budgets.collect();
    reply
}

pub(super) fn replication(selection: &Selection, survey: &Survey, gaps: &mut Gaps) -> Value {
    survey.replication.iter().for_each(|reading| gaps.note(reading));
    let own = survey.replication.as_ref().and_then(|reading| reading.value.as_deref());
    let mut downstreams: Vec<_> = own.iter().flat_map(|own| &own.downstreams).collect();
    downstreams.sort_by_key(|one| one.complaint().is_none());
    let mut reply = selection.page(downstreams, |one: &&Downstream| {
        let mut row = json!(one.progress);
        row["lag"] = json!(one.lag);
        row["delay_ms"] = json!(one.delay.as_millis() as u64);
        row["silence_ms"] = json!(one.silence.as_millis() as u64);
        row["trouble"] = json!(one.complaint());
        row
    });
    reply["standing"] = json!(own.map(|own| {
        json!({
            "role": own.standing.role.name(), "position": own.standing.position, "lag": own.standing.lag(),
            "source": own.standing.following().map(|following| &following.source), "trouble": own.complaint,
        })
    }));
    reply
}

/// One row for each environment: `main`, and then the most recently used.
pub(super) fn environments(
    selection: &Selection,
    services: &[&ServiceSurvey],
    survey: &Survey,
    gaps: &mut Gaps,
) -> Value {
    let mut all = BTreeMap::<&Environment, Vec<_>>::new();
    for place in services {
        gaps.note(&place.locks);
        all.entry(place.service.environment()).or_default().push(*place);
    }
    let idle = |places: &[&ServiceSurvey]| {
        places.iter().filter_map(|place| Some(place.usage.as_ref()?.idle)).min()
    };
    let mut all: Vec<_> = all.into_iter().collect();
    all.sort_by_key(|(_, places)| idle(places).map(|idle| idle.as_secs() / 3600));
    selection.page(all, |(name, places)| {
        let alarms = survey.alarms.iter().filter(|alarm| alarm.environment.as_ref() == Some(name));
        json!({
            "environment": name,
            "services": places.iter().map(|place| json!(place.service.name())).collect::<Value>(),
            "is_in_use": places.iter().flat_map(|place| &place.usage).any(|usage| usage.is_in_use),
            "idle_ms": idle(places).map(|idle| idle.as_millis() as u64),
            "locks": places.iter().map(|place| place.locks.items().len()).sum::<usize>(),
            "alarms": alarms.count(),
        })
    })
}
