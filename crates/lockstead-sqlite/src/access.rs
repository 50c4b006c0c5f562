//! Choosing how to answer a scan: which index, and which ranges of it. Pure.

use std::ops::Bound;

use lockstead_core::{
    IndexField, Key,
    seam::{Band, Scan, SortField, Sorted, Span, Subject},
    value::{self, Kind},
};
use serde_json::Value;

use crate::{catalog::Index, entries::beyond};

/// Lists of values on several columns multiply; past this the later column is left to the evaluator.
const MAX_RANGES: usize = 4096;
const MAX_PREFIX_BYTES: usize = 16 << 20;

/// From the first bytes up to, but without, the second.
pub(crate) type Range = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy)]
pub(crate) enum Route<'a> {
    /// Walk the collection's keys.
    Keys,
    /// Walk an index.
    Walk(&'a Index),
    /// Collect documents from an index, then sort them by key. Finds each only once.
    Gather(&'a Index),
}

pub(crate) struct Access<'a> {
    pub route: Route<'a>,
    /// Disjoint and ascending.
    pub ranges: Vec<Range>,
    pub backwards: bool,
    pub exact: bool,
    pub sorted: Sorted,
    /// Higher is better: whether at most one row can match, columns fixed, columns used, order.
    merit: (bool, usize, usize, Sorted),
}

pub(crate) fn choose<'a>(indexes: &'a [Index], scan: &Scan) -> Access<'a> {
    let ready = indexes.iter().filter(|index| index.built_through.is_none());
    let better =
        |best: Access<'a>, next: Access<'a>| if next.merit > best.merit { next } else { best };
    ready.filter_map(|index| by_index(index, scan)).fold(by_key(scan), better)
}

fn are_points(spans: &[Span]) -> bool {
    !spans.iter().any(|span| matches!(span, Span::Range(..)))
}

fn by_key(scan: &Scan) -> Access<'static> {
    let spans = scan.spans_of(&Subject::Key);
    let bytes = |value: &Value| value::key_bytes(value);
    let ranges = match spans {
        None => vec![(Vec::new(), beyond(&[]))],
        Some(spans) => {
            // No key is MISSING, whose bytes would be those of the key `null`.
            let spans = spans.iter().filter(|span| **span != Span::Missing);
            spans.flat_map(|span| span_ranges(span, bytes, value::key_prefix)).collect()
        }
    };
    let ordered = scan.order.is_some() && scan.deciding_terms().is_empty();
    let sorted = if ordered { Sorted::Fully } else { Sorted::Leading(0) };
    let resume = scan.after.as_ref().filter(|_| ordered).map(|after| after.key.as_bytes().to_vec());
    let used = usize::from(spans.is_some());
    Access {
        route: Route::Keys,
        ranges: tidy(ranges, resume, scan.descending_keys),
        backwards: scan.descending_keys,
        exact: scan.filter.conjuncts().len() == used,
        sorted,
        merit: (spans.is_some_and(are_points), 0, used, sorted),
    }
}

fn by_index<'a>(index: &'a Index, scan: &Scan) -> Option<Access<'a>> {
    let fields = &index.spec.shape.fields;
    let mut ranges = vec![(Vec::new(), beyond(&[]))];
    // `fixed` leading columns have one value each; `used` have a condition.
    let mut fixed = 0;
    let mut used = 0;
    for field in fields {
        let Some(spans) = scan.spans_of(&Subject::Field(field.clone())) else { break };
        // Every new range repeats one of these.
        let repeated = ranges.iter().map(|(prefix, _)| prefix.len()).sum::<usize>() * spans.len();
        if ranges.len() > 1 && ranges.len() * spans.len() > MAX_RANGES
            || repeated > MAX_PREFIX_BYTES
        {
            break;
        }
        let parts: Vec<_> = spans
            .iter()
            .flat_map(|span| span_ranges(span, sort_bytes, value::sort_prefix))
            .collect();
        let extend = |(prefix, _): &Range| -> Vec<Range> {
            parts
                .iter()
                .map(|(low, high)| ([&prefix[..], low].concat(), [&prefix[..], high].concat()))
                .collect()
        };
        ranges = ranges.iter().flat_map(extend).collect();
        fixed += usize::from(fixed == used && spans.len() == 1 && are_points(spans));
        used += 1;
        if !are_points(spans) {
            break;
        }
    }

    let (fixed_fields, free_fields) = fields.split_at(fixed);
    let repeats = free_fields.iter().any(IndexField::is_array);
    let free_terms = scan.deciding_terms();
    let follows = |((_, term), field): &(&(usize, &SortField), &IndexField)| {
        term.descending == scan.descending_keys && **field == IndexField::Value(term.path.clone())
    };
    let followed = free_terms.iter().zip(free_fields).take_while(follows).count();
    let in_order =
        scan.order.is_some() && followed == free_terms.len() && followed == free_fields.len();
    let walk_order = match followed.checked_sub(1).and_then(|last| free_terms.get(last)) {
        _ if in_order => Sorted::Fully,
        Some((place, _)) if !repeats => Sorted::Leading(place + 1),
        _ => Sorted::Leading(0),
    };
    if used == 0 && walk_order == Sorted::Leading(0) {
        return None;
    }

    let wants_key_order = scan.order.is_some() && free_terms.is_empty();
    let gathers = repeats || wants_key_order && !in_order;
    let resume = scan.after.as_ref().filter(|_| in_order).and_then(|after| {
        let mut place = Vec::new();
        for field in fixed_fields {
            let [span] = scan.spans_of(&Subject::Field(field.clone()))? else { return None };
            place.extend(span_ranges(span, sort_bytes, value::sort_prefix).pop()?.0);
        }
        for (term, _) in &free_terms {
            value::append_sort_bytes(after.values.get(*term)?.as_ref(), &mut place);
        }
        place.extend(Key::as_bytes(&after.key));
        Some(place)
    });
    Some(Access {
        route: if gathers { Route::Gather(index) } else { Route::Walk(index) },
        ranges: tidy(ranges, resume, scan.descending_keys),
        backwards: scan.descending_keys,
        exact: scan.filter.conjuncts().len() == used,
        sorted: if wants_key_order { Sorted::Fully } else { walk_order },
        merit: (index.spec.shape.unique && fixed == fields.len(), fixed, used, walk_order),
    })
}

fn sort_bytes(value: &Value) -> Vec<u8> {
    value::sort_bytes(Some(value))
}

/// The byte ranges of a span, under an encoding that keeps each kind's values together.
fn span_ranges(span: &Span, bytes: fn(&Value) -> Vec<u8>, prefix: fn(Kind) -> u8) -> Vec<Range> {
    let point = |bytes: Vec<u8>| {
        let end = beyond(&bytes);
        vec![(bytes, end)]
    };
    match span {
        Span::Missing => point(value::sort_bytes(None)),
        Span::Point(value) => point(bytes(value)),
        Span::Range(low, high) => Band::split(low, high)
            .map(|band| {
                let edge = |bound, unbounded, past_included| match bound {
                    Bound::Unbounded => vec![unbounded],
                    Bound::Included(value) if past_included => beyond(&bytes(value)),
                    Bound::Excluded(value) if !past_included => beyond(&bytes(value)),
                    Bound::Included(value) | Bound::Excluded(value) => bytes(value),
                };
                (
                    edge(band.low, prefix(band.kind), false),
                    edge(band.high, prefix(band.kind) + 1, true),
                )
            })
            .collect(),
    }
}

/// Sorts and merges ranges, and cuts off what lies at or before `resume` in the walk's direction.
fn tidy(mut ranges: Vec<Range>, resume: Option<Vec<u8>>, backwards: bool) -> Vec<Range> {
    if let Some(resume) = resume {
        for (low, high) in &mut ranges {
            if backwards {
                *high = resume.clone().min(std::mem::take(high));
            } else {
                *low = beyond(&resume).max(std::mem::take(low));
            }
        }
    }
    ranges.retain(|(low, high)| low < high);
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| {
        let overlaps = next.0 <= last.1;
        if overlaps && next.1 > last.1 {
            last.1 = std::mem::take(&mut next.1);
        }
        overlaps
    });
    ranges
}
