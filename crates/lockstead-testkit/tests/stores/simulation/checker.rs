//! Judges the store's history. It reads lock records as JSON and shares no code with the locks.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
};

use lockstead::lock::Mode;
use lockstead_testkit::model::Event;
use serde::Deserialize;

/// The collection that transactions write to.
pub const LEDGER: &str = "ledger";

#[derive(Debug)]
#[allow(dead_code, reason = "the fields are there to be printed")]
pub enum Violation {
    /// Guards that were all held at one instant, or holders in one record, that may not coexist.
    Overlap {
        lock: String,
        modes: Vec<Mode>,
    },
    /// A grant went past somebody who had queued earlier.
    Overtaken {
        lock: String,
        ticket: u64,
    },
    TokenDidNotRise {
        lock: String,
        token: u64,
    },
    /// A fenced write committed when its holder had been removed, or had a successor.
    LateWrite {
        lock: String,
        token: Option<u64>,
    },
    LeftBehind {
        keys: BTreeSet<String>,
    },
}

/// A guard that a worker got.
#[derive(PartialEq)]
pub struct Seen {
    pub lock: String,
    pub mode: Mode,
    pub token: u64,
    /// How many documents had been written by then.
    pub writes: usize,
}

#[derive(Default)]
pub struct Verdict {
    pub violations: Vec<Violation>,
    /// How much of each kind there was to judge.
    pub counts: BTreeMap<&'static str, usize>,
    pub guards: Vec<Seen>,
}

impl Verdict {
    pub fn count(&mut self, what: &'static str, count: impl Into<usize>) {
        *self.counts.entry(what).or_default() += count.into();
    }
}

#[derive(Default, Deserialize)]
struct Record {
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    ticket: u64,
    #[serde(default)]
    mode: Mode,
    token: Option<u64>,
    reserved: Option<u64>,
    kept_through: Option<u64>,
}

#[derive(Default)]
struct Lock {
    /// The tickets that wait, by when each first appeared.
    queue: Vec<u64>,
    holders: BTreeSet<u64>,
    /// For each ticket in the record, the tokens that it has had there.
    tokens: HashMap<u64, Vec<RangeInclusive<u64>>>,
}

pub fn may_coexist(modes: &[Mode]) -> bool {
    modes.iter().all(|mode| match mode {
        Mode::Exclusive => modes.len() == 1,
        Mode::Shared => modes.iter().all(|other| other == mode),
        Mode::Permits(permits) => modes.len() <= *permits as usize,
    })
}

pub fn judge(history: &[Event], mut verdict: Verdict) -> Verdict {
    let mut locks = HashMap::<String, Lock>::new();
    let mut keys = BTreeSet::new();
    let mut writes = 0;
    for event in history {
        match event {
            Event::Document(change) if change.collection.as_str() == LEDGER => {
                let lock = format!("document/{LEDGER}/{}", change.key.as_str().unwrap());
                if locks.get(&lock).is_none_or(|lock| lock.tokens.is_empty()) {
                    verdict.violations.push(Violation::LateWrite { lock, token: None });
                }
                verdict.count("transactions", true);
                writes += 1;
            }
            Event::Document(change) => {
                let name = change.key.as_str().unwrap();
                let token =
                    change.body.as_ref().unwrap().json().unwrap()["token"].as_u64().unwrap();
                if verdict.has_successor(name, token, writes)
                    || !locks[&format!("named/{name}")].has(token)
                {
                    let violation = Violation::LateWrite { lock: name.into(), token: Some(token) };
                    verdict.violations.push(violation);
                }
                verdict.count("fenced writes", true);
                writes += 1;
            }
            Event::Record(key, value) => {
                match value {
                    Some(_) => keys.insert(key.clone()),
                    None => keys.remove(key),
                };
                if let Some(name) = key.strip_prefix("lock/") {
                    let record = value.as_ref().map(|json| serde_json::from_str(json).unwrap());
                    let lock = locks.entry(name.into()).or_default();
                    let is_released = value.is_none() && !lock.holders.is_empty();
                    verdict.count(
                        "records deleted at release",
                        is_released && name.starts_with("named"),
                    );
                    lock.follow(name, record.unwrap_or_default(), &mut verdict);
                }
            }
        }
    }
    keys.retain(|key| {
        key.starts_with("lock/") && !key.starts_with("lock/turn") || key.starts_with("fence/")
    });
    verdict.violations.extend((!keys.is_empty()).then_some(Violation::LeftBehind { keys }));
    verdict
}

impl Verdict {
    /// Whether a guard that excludes the one with `token` came after it, and before this many writes.
    fn has_successor(&self, lock: &str, token: u64, writes: usize) -> bool {
        let of_lock = || self.guards.iter().filter(|seen| seen.lock == lock);
        let own = of_lock().find(|seen| seen.token == token).unwrap();
        of_lock().any(|later| {
            later.token > token && later.writes <= writes && !may_coexist(&[own.mode, later.mode])
        })
    }
}

impl Lock {
    fn has(&self, token: u64) -> bool {
        self.tokens.values().flatten().any(|tokens| tokens.contains(&token))
    }

    fn follow(&mut self, name: &str, Record { entries }: Record, verdict: &mut Verdict) {
        let is_new =
            |entry: &&Entry| entry.token.is_none() || !self.holders.contains(&entry.ticket);
        let candidates: Vec<_> = entries.iter().filter(is_new).collect();
        self.queue.retain(|ticket| candidates.iter().any(|entry| entry.ticket == *ticket));
        let arrivals: Vec<_> = candidates
            .iter()
            .map(|entry| entry.ticket)
            .filter(|ticket| !self.queue.contains(ticket))
            .collect();
        self.queue.extend(arrivals);

        for &&Entry { ticket, kept_through, .. } in
            candidates.iter().filter(|one| one.token.is_some())
        {
            verdict.count("kept entries", kept_through.is_some());
            if self.queue.first() != Some(&ticket) {
                verdict.violations.push(Violation::Overtaken { lock: name.into(), ticket });
            }
            self.queue.retain(|waiting| *waiting != ticket);
        }

        self.tokens.retain(|ticket, _| entries.iter().any(|entry| entry.ticket == *ticket));
        for entry in &entries {
            let tokens = entry
                .token
                .or(entry.reserved)
                .map(|first| first..=entry.kept_through.unwrap_or(first));
            self.tokens.entry(entry.ticket).or_default().extend(tokens);
        }
        let holders = || entries.iter().filter(|entry| entry.token.is_some());
        self.holders = holders().map(|entry| entry.ticket).collect();
        let modes: Vec<_> = holders().map(|entry| entry.mode).collect();
        if !may_coexist(&modes) {
            verdict.violations.push(Violation::Overlap { lock: name.into(), modes });
        }
    }
}
