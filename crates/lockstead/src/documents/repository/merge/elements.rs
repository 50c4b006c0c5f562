//! Which element of one array is which of another. Elements have no identity, so this goes by
//! content first and by place last.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
};

use lockstead_core::value::{self, Kind};
use serde_json::Value;

use super::object;

/// The names of fields that tell one element from another.
const IDENTIFIERS: [&str; 2] = ["id", "_id"];

/// For each element of `base`, the element of `stored` that it was read from. A list keeps its
/// order when it is read, but a set does not.
pub(super) fn sources(stored: &[Value], base: &[Value]) -> Vec<Option<usize>> {
    /// Keeps the search from being quadratic.
    const MAX_CANDIDATES: usize = 1000;
    let mut pairs = Pairs::new(stored, base);
    pairs.in_place(agree);
    pairs.equal();
    let mut free: BTreeSet<_> = (0..stored.len()).filter(|&old| !pairs.taken[old]).collect();
    for new in pairs.unpaired() {
        let mut candidates = free.iter().copied().take(MAX_CANDIDATES);
        if let Some(old) = candidates.find(|&old| agree(&stored[old], &base[new])) {
            free.remove(&old);
            pairs.join(old, new);
        }
    }
    // What is left was changed by being read, as a rounded number is.
    if pairs.partners.iter().enumerate().all(|(new, old)| old.is_none_or(|old| old == new)) {
        pairs.in_place(|_, _| true);
    }
    pairs.partners
}

/// For each element of `mine`, the element of `base` that it is, or is an edit of.
pub(super) fn origins(base: &[Value], mine: &[Value]) -> Vec<Option<usize>> {
    let mut pairs = Pairs::new(base, mine);
    pairs.in_place(|old, new| old == new);
    pairs.equal();
    pairs.similar();
    pairs.between_neighbours();
    pairs.partners
}

/// Whether two values are equal in every field that both have.
fn agree(a: &Value, b: &Value) -> bool {
    match (a, b, object(a).zip(object(b))) {
        (.., Some((a, b))) => a.iter().all(|(name, a)| b.get(name).is_none_or(|b| agree(a, b))),
        (Value::Array(a), Value::Array(b), _) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| agree(a, b))
        }
        _ => value::compare(a, b).is_eq(),
    }
}

/// Bytes that are the same for equal values.
fn content(value: &Value) -> Vec<u8> {
    value::sort_bytes(Some(value))
}

/// The scalars inside an object, each with its path.
fn leaves(value: &Value) -> Vec<(Vec<&str>, &Value)> {
    let mut all = Vec::new();
    for (name, field) in object(value).into_iter().flatten() {
        let inner = if object(field).is_some() { leaves(field) } else { vec![(vec![], field)] };
        all.extend(
            inner.into_iter().map(|(path, leaf)| ([vec![name.as_str()], path].concat(), leaf)),
        );
    }
    all
}

struct Pairs<'a> {
    old: &'a [Value],
    new: &'a [Value],
    /// For each new element, its old one.
    partners: Vec<Option<usize>>,
    taken: Vec<bool>,
}

impl<'a> Pairs<'a> {
    fn new(old: &'a [Value], new: &'a [Value]) -> Self {
        Self { old, new, partners: vec![None; new.len()], taken: vec![false; old.len()] }
    }

    fn unpaired(&self) -> Vec<usize> {
        (0..self.new.len()).filter(|&new| self.partners[new].is_none()).collect()
    }

    fn free(&self) -> impl Iterator<Item = (usize, &'a Value)> {
        self.old.iter().enumerate().filter(|&(old, _)| !self.taken[old])
    }

    /// Pairs two elements, unless either has a partner.
    fn join(&mut self, old: usize, new: usize) {
        if !self.taken[old] && self.partners[new].is_none() {
            self.partners[new] = Some(old);
            self.taken[old] = true;
        }
    }

    /// As `join`, unless their identifiers say that they are different things.
    fn join_as_edit(&mut self, old: usize, new: usize) {
        let differs = |name: &&str| {
            let both = self.old[old].get(name).zip(self.new[new].get(name));
            both.is_some_and(|(old, new)| !old.is_null() && old != new)
        };
        if !IDENTIFIERS.iter().any(differs) {
            self.join(old, new);
        }
    }

    fn in_place(&mut self, is_match: impl Fn(&Value, &Value) -> bool) {
        if self.old.len() == self.new.len() {
            for place in self.unpaired() {
                if is_match(&self.old[place], &self.new[place]) {
                    self.join(place, place);
                }
            }
        }
    }

    fn equal(&mut self) {
        let mut places = HashMap::<_, VecDeque<_>>::new();
        for (old, value) in self.free() {
            places.entry(content(value)).or_default().push_back(old);
        }
        for new in self.unpaired() {
            if let Some(old) =
                places.get_mut(&content(&self.new[new])).and_then(VecDeque::pop_front)
            {
                self.join(old, new);
            }
        }
    }

    /// Pairs objects by the field values that only one old element has.
    fn similar(&mut self) {
        let mut owners = HashMap::new();
        for (old, value) in self.free() {
            for (path, leaf) in leaves(value) {
                owners.entry((path, content(leaf))).and_modify(|o| *o = None).or_insert(Some(old));
            }
        }
        let mut scores = BTreeMap::<_, usize>::new();
        for new in self.unpaired() {
            for (path, leaf) in leaves(&self.new[new]) {
                // Counts and flags coincide far more often than names do.
                let weight = match (path.as_slice(), Kind::of(leaf)) {
                    (_, Kind::Null) => continue,
                    ([name], _) if IDENTIFIERS.contains(name) => 1000,
                    (_, Kind::String | Kind::ObjectId) => 10,
                    _ => 1,
                };
                if let Some(&Some(old)) = owners.get(&(path, content(leaf))) {
                    *scores.entry((old, new)).or_default() += weight;
                }
            }
        }
        let mut ranked: Vec<_> = scores.into_iter().collect();
        ranked.sort_by_key(|&((old, new), score)| (Reverse(score), old.abs_diff(new)));
        ranked.into_iter().for_each(|((old, new), _)| self.join_as_edit(old, new));
    }

    /// Takes what stands in an old element's place for an edit of it. If a stretch has shrunk,
    /// there is no telling which of its elements went.
    fn between_neighbours(&mut self) {
        let mut old = 0;
        let mut new = 0;
        while new < self.new.len() {
            if let Some(partner) = self.partners[new] {
                old = partner + 1;
                new += 1;
                continue;
            }
            let new_run = self.partners[new..].iter().take_while(|p| p.is_none()).count();
            let old_run = self.taken[old..].iter().take_while(|taken| !**taken).count();
            if old_run <= new_run {
                (0..old_run).for_each(|step| self.join_as_edit(old + step, new + step));
            }
            new += new_run;
        }
    }
}
