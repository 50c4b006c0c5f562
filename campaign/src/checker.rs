//! Judges a history against the promises. Pure, and it shares no code with Lockstead.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    client::{ACCOUNTS, ONCE, OPENING_BALANCE},
    history::{Event, Grant, Time},
    reads::WRITES,
    survey::{SCHEDULE, Survey, TICK_MILLIS},
};

pub const SKEW: &str = "seconds between the furthest wall clocks";
pub const LOST: &str = "locks lost by holders that never let go";

#[derive(Default)]
pub struct Verdict {
    /// Each starts with the promise that it breaks.
    pub violations: Vec<String>,
    /// How much there was to judge.
    pub counts: BTreeMap<&'static str, usize>,
}

/// When a holder relied on its grant.
struct Tenure {
    from: Time,
    until: Time,
    is_let_go: bool,
}

/// Whether grants of these two kinds are never held together.
fn excludes(room: usize, other_room: usize) -> bool {
    room == 1 || room != other_room
}

fn tenures(history: &[Event]) -> BTreeMap<&Grant, Tenure> {
    let mut tenures = BTreeMap::new();
    for event in history {
        if let &Event::Holds { ref grant, at, until } = event {
            let tenure =
                tenures.entry(grant).or_insert(Tenure { from: at, until, is_let_go: false });
            tenure.from = tenure.from.min(at);
            tenure.until = tenure.until.max(until);
        }
    }
    for event in history {
        if let Event::LetsGo { grant, at } = event
            && let Some(tenure) = tenures.get_mut(grant).filter(|tenure| *at < tenure.until)
        {
            tenure.until = *at;
            tenure.is_let_go = true;
        }
    }
    tenures
}

/// For each register, when each write was acknowledged and the highest value by then, in order.
fn acknowledged(history: &[Event]) -> BTreeMap<&str, Vec<(Time, u64)>> {
    let mut registers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut inserts = Vec::new();
    for event in history {
        match event {
            Event::Wrote { register, value, at } => {
                registers.entry(register.as_str()).or_default().push((*at, *value));
            }
            Event::Acknowledged { at, .. } => inserts.push(*at),
            _ => {}
        }
    }
    inserts.sort_unstable();
    registers.insert(WRITES, inserts.into_iter().zip(1..).collect());
    for writes in registers.values_mut() {
        writes.sort_unstable();
        let mut highest = 0;
        for (_, value) in writes {
            highest = highest.max(*value);
            *value = highest;
        }
    }
    registers
}

pub fn judge(history: &[Event], store: &Survey) -> Verdict {
    let mut verdict = Verdict::default();
    let tenures = tenures(history);
    verdict.judge_grants(&tenures);
    verdict.judge_writes(history, &tenures, store);
    verdict.judge_reads(history);
    verdict.judge_runs(history, store);
    if store.total_balance != ACCOUNTS * OPENING_BALANCE {
        verdict
            .violations
            .push(format!("balances are not conserved: they add up to {}", store.total_balance));
    }
    let offsets = || {
        history.iter().filter_map(|event| {
            if let Event::Clock { offset } = event { Some(*offset) } else { None }
        })
    };
    let skew = offsets().max().zip(offsets().min()).map_or(0, |(most, least)| most - least);
    verdict.counts.insert(SKEW, skew as usize);
    verdict
}

impl Verdict {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn judge_grants(&mut self, tenures: &BTreeMap<&Grant, Tenure>) {
        let mut in_order: Vec<_> = tenures.iter().collect();
        in_order.sort_by_key(|(grant, tenure)| (&grant.lock, tenure.from));
        for of_one_lock in in_order.chunk_by(|a, b| a.0.lock == b.0.lock) {
            let mut current: Vec<(&Grant, Time)> = Vec::new();
            // The highest token so far, for each kind of grant.
            let mut highest = BTreeMap::<usize, u64>::new();
            for (later, after) in of_one_lock {
                current
                    .retain(|(earlier, until)| after.from < *until && earlier.epoch == later.epoch);
                if current.len() >= later.room
                    || current.iter().any(|(one, _)| one.room != later.room)
                {
                    self.violations
                        .push(format!("valid guards overlap: {current:?} and {later:?}"));
                }
                let mut excluded = highest.iter().filter(|(room, _)| excludes(**room, later.room));
                if let Some((_, token)) = excluded.find(|(_, token)| **token >= later.token) {
                    self.violations.push(format!("a token did not rise: {later:?} after {token}"));
                }
                if !current.is_empty() {
                    self.count("grants beside another");
                }
                current.push((later, after.until));
                let token = highest.entry(later.room).or_default();
                *token = later.token.max(*token);
            }
        }
        for tenure in tenures.values() {
            self.count("grants");
            if !tenure.is_let_go {
                self.count("grants that ran out");
            }
        }
    }

    fn judge_writes(
        &mut self,
        history: &[Event],
        tenures: &BTreeMap<&Grant, Tenure>,
        store: &Survey,
    ) {
        for event in history {
            match event {
                Event::Sends { id, grant, at } => {
                    let mut later = tenures
                        .range::<&Grant, _>(&grant..)
                        .take_while(|(other, _)| other.lock == grant.lock);
                    if later
                        .find(|(other, _)| {
                            other.token > grant.token && excludes(grant.room, other.room)
                        })
                        .is_some_and(|(_, successor)| successor.from < *at)
                    {
                        self.count("fenced writes sent after a successor's grant");
                        if store.writes.contains(id) {
                            self.violations.push(format!(
                                "a fenced write committed after a successor: {id} under {grant:?}"
                            ));
                        }
                    }
                }
                Event::Acknowledged { id, .. } => {
                    self.count("acknowledged writes");
                    if !store.writes.contains(id) {
                        self.violations.push(format!("an acknowledged write is lost: {id}"));
                    }
                }
                Event::Erased { mark } => {
                    self.count("commits that followed another holder's");
                    if store.marks.contains(mark) {
                        self.violations.push(format!(
                            "a fenced write landed after a successor's: under {mark}"
                        ));
                    }
                }
                Event::Refused { id } if store.writes.contains(id) => {
                    self.violations.push(format!("a refused write committed: {id}"));
                }
                Event::Kept => self.count("grants that were kept"),
                Event::Lost { .. } => self.count(LOST),
                Event::Applied { collection } => {
                    self.count("applies");
                    if !store.indexed.contains(collection) {
                        self.violations.push(format!("applied storage is lost: {collection}"));
                    }
                }
                _ => {}
            }
        }
    }

    fn judge_reads(&mut self, history: &[Event]) {
        let registers = acknowledged(history);
        for event in history {
            let Event::Read { how, register, value, began } = event else { continue };
            self.count("values read");
            let writes = registers.get(register.as_str()).map_or(&[][..], Vec::as_slice);
            let earlier = &writes[..writes.partition_point(|(at, _)| at < began)];
            if let Some((_, least)) = earlier.last().filter(|(_, least)| value < least) {
                self.violations.push(format!(
                    "a read missed an acknowledged write: {how} of {register} gave {value} after {least}"
                ));
            }
        }
    }

    fn judge_runs(&mut self, history: &[Event], store: &Survey) {
        store.ticks.iter().for_each(|_| self.count("ticks of a schedule"));
        for pair in store.ticks.windows(2).filter(|pair| pair[0] + TICK_MILLIS != pair[1]) {
            self.violations.push(format!("a tick has no run, or two: after {}", pair[0]));
        }
        let mut started = BTreeSet::new();
        let result_of =
            |run: &str, task: &str| store.runs.get(run).and_then(|results| results.get(task));
        for event in history {
            match event {
                Event::Submitted { run } => {
                    self.count("runs");
                    if ["a", "b", "c"].iter().any(|task| result_of(run, task).is_none()) {
                        self.violations.push(format!("a run is lost or stranded: {run}"));
                    }
                }
                Event::Starts { run, task, saw } => {
                    if !started.insert((run, task)) {
                        self.count("tasks started again");
                        if task == ONCE || task == SCHEDULE {
                            self.violations
                                .push(format!("a non-idempotent task started twice: in {run}"));
                        }
                    }
                    let parents: &[&str] = if task == "c" {
                        &["a", "b"]
                    } else if task == ONCE {
                        &["a"]
                    } else {
                        &[]
                    };
                    if parents.iter().any(|parent| {
                        saw.get(parent).is_none() || saw.get(parent) != result_of(run, parent)
                    }) {
                        self.violations.push(format!(
                            "a task did not see its parents' one result: {task} of {run}"
                        ));
                    }
                }
                Event::Completed { run, task, result } => {
                    self.count("results");
                    if result_of(run, task) != Some(result) {
                        self.violations.push(format!("a task has two results: {task} of {run}"));
                    }
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstead::json;

    use super::*;

    #[test]
    fn each_kind_of_violation_is_reported() {
        let grant = |token| Grant { lock: "l".into(), token, epoch: 0, room: 1 };
        let permit = |token, at| Event::Holds {
            grant: Grant { lock: "pool".into(), room: 2, ..grant(token) },
            at,
            until: 50,
        };
        let holds = |token, at, until| Event::Holds { grant: grant(token), at, until };
        let id = String::from("w");
        let run = String::from("r");
        let task = String::from(ONCE);
        let starts = |saw| Event::Starts { run: run.clone(), task: task.clone(), saw };
        let read = |register: &str, value, began| Event::Read {
            how: "get".into(),
            register: register.into(),
            value,
            began,
        };
        let results = ["a", "b", "c", ONCE].map(|task| (task.to_owned(), json!(1)));
        let store = Survey {
            total_balance: ACCOUNTS * OPENING_BALANCE,
            writes: [id.clone()].into(),
            marks: ["l 1".into()].into(),
            runs: [(run.clone(), results.into())].into(),
            ..Survey::default()
        };
        let sound = [
            holds(1, 0, 50),
            Event::LetsGo { grant: grant(1), at: 10 },
            holds(2, 20, 70),
            permit(2, 0),
            permit(1, 5),
            Event::Sends { id: id.clone(), grant: grant(1), at: 5 },
            Event::Submitted { run: run.clone() },
            starts(json!({ "a": 1 })),
            Event::Acknowledged { id: id.clone(), at: 6 },
            Event::Wrote { register: "n".into(), value: 2, at: 10 },
            Event::Wrote { register: "n".into(), value: 1, at: 11 },
            read("n", 0, 10),
            read("n", 2, 12),
            read(WRITES, 0, 6),
        ];
        assert_eq!(judge(&sound, &store).violations, [""; 0]);
        assert!(
            judge(&sound, &Survey::default())
                .violations
                .iter()
                .any(|found| found.starts_with("balances"))
        );
        for (event, violation) in [
            (holds(3, 60, 99), "valid guards overlap"),
            (permit(3, 9), "valid guards overlap"),
            (holds(0, 80, 99), "a token did not rise"),
            (
                Event::Sends { id: id.clone(), grant: grant(1), at: 21 },
                "a fenced write committed after",
            ),
            (Event::Acknowledged { id: "other".into(), at: 99 }, "an acknowledged write is lost"),
            (read("n", 1, 12), "a read missed an acknowledged write"),
            (read(WRITES, 0, 7), "a read missed an acknowledged write"),
            (Event::Erased { mark: "l 1".into() }, "a fenced write landed after"),
            (Event::Refused { id }, "a refused write committed"),
            (Event::Applied { collection: "c".into() }, "applied storage is lost"),
            (Event::Submitted { run: "other".into() }, "a run is lost"),
            (starts(json!({ "a": 1 })), "a non-idempotent task started twice"),
            (starts(json!({ "a": 2 })), "a task did not see"),
            (
                Event::Completed { run: run.clone(), task: task.clone(), result: json!(2) },
                "a task has two results",
            ),
        ] {
            let found = judge(&[&sound[..], &[event]].concat(), &store).violations;
            assert!(
                found.iter().any(|found| found.starts_with(violation)),
                "{violation}: {found:?}"
            );
        }
    }
}
