//! Judges the store's history. It reads lock records as JSON and shares no code with the locks.

use std::collections::{BTreeSet, HashMap};

use lockstead::lock::Mode;
use lockstead_testkit::model::Event;
use serde::Deserialize;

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
        token: u64,
    },
    TokenDidNotRise {
        lock: String,
        token: u64,
    },
    /// A fenced write committed when its holder had been removed, and so could have had a successor.
    LateWrite {
        lock: String,
        token: u64,
    },
    LeftBehind {
        keys: BTreeSet<String>,
    },
}

#[derive(Default)]
pub struct Verdict {
    pub violations: Vec<Violation>,
    pub grants: usize,
    pub writes: usize,
    pub refusals: usize,
    /// Each exclusive guard's lock and token, and how many fenced writes had committed by then.
    pub guards: Vec<(&'static str, u64, usize)>,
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
}

#[derive(Default)]
struct Lock {
    /// The tickets that wait, by when each first appeared.
    queue: Vec<u64>,
    holders: BTreeSet<u64>,
    reserved: BTreeSet<u64>,
    last_token: u64,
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
    for event in history {
        match event {
            Event::Document(change) => {
                let lock = change.key.as_str().unwrap();
                let token =
                    change.body.as_ref().unwrap().json().unwrap()["token"].as_u64().unwrap();
                let Lock { holders, reserved, .. } = &locks[lock];
                let has_successor = verdict.guards.iter().any(|(name, later, writes)| {
                    *name == lock && *later > token && *writes <= verdict.writes
                });
                verdict.writes += 1;
                if has_successor || !holders.contains(&token) && !reserved.contains(&token) {
                    verdict.violations.push(Violation::LateWrite { lock: lock.into(), token });
                }
            }
            Event::Record(key, value) => {
                if value.is_some() {
                    keys.insert(key.clone())
                } else {
                    keys.remove(key)
                };
                if let Some(name) = key.strip_prefix("lock/named/") {
                    let record = value
                        .as_ref()
                        .map(|json| serde_json::from_str(json).unwrap())
                        .unwrap_or_default();
                    locks.entry(name.into()).or_default().follow(name, record, &mut verdict);
                }
            }
        }
    }
    keys.retain(|key| key.starts_with("lock/named/") || key.starts_with("fence/"));
    verdict.violations.extend((!keys.is_empty()).then_some(Violation::LeftBehind { keys }));
    verdict
}

impl Lock {
    fn follow(&mut self, name: &str, Record { entries }: Record, verdict: &mut Verdict) {
        let is_new =
            |entry: &&Entry| entry.token.is_none_or(|token| !self.holders.contains(&token));
        let candidates: Vec<_> = entries.iter().filter(is_new).collect();
        self.queue.retain(|ticket| candidates.iter().any(|entry| entry.ticket == *ticket));
        let arrivals: Vec<_> = candidates
            .iter()
            .map(|entry| entry.ticket)
            .filter(|ticket| !self.queue.contains(ticket))
            .collect();
        self.queue.extend(arrivals);

        let mut grants: Vec<_> =
            candidates.iter().filter_map(|entry| Some((entry.token?, entry.ticket))).collect();
        grants.sort_unstable();
        for (token, ticket) in grants {
            verdict.grants += 1;
            if self.queue.first() != Some(&ticket) {
                verdict.violations.push(Violation::Overtaken { lock: name.into(), token });
            }
            if token <= self.last_token {
                verdict.violations.push(Violation::TokenDidNotRise { lock: name.into(), token });
            }
            self.queue.retain(|waiting| *waiting != ticket);
            self.last_token = token;
        }

        self.holders = entries.iter().filter_map(|entry| entry.token).collect();
        self.reserved = entries.iter().filter_map(|entry| entry.reserved).collect();
        let modes: Vec<_> =
            entries.iter().filter(|entry| entry.token.is_some()).map(|entry| entry.mode).collect();
        if !may_coexist(&modes) {
            verdict.violations.push(Violation::Overlap { lock: name.into(), modes });
        }
    }
}
