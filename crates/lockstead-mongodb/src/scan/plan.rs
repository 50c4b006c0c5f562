//! Which `find` commands answer a scan. Pure.

use std::ops::Bound::{Excluded, Unbounded};

use bson::{Document, doc};
use lockstead_core::{
    FieldPath, IndexField, KEY_FIELD, Result,
    seam::{Filter, Scan, SortField, Sorted, Span, Subject},
};
use serde_json::Value;

use crate::filter::{self, Arms, Class};

/// One `find`, which yields one run.
pub(super) struct Find {
    pub filter: Document,
    pub sort: Option<Document>,
    /// Whether it goes by a field, in whose order a write can move a document.
    pub is_by_field: bool,
    /// Whether it may end at the number of documents wanted.
    pub may_stop: bool,
    pub sorted: Sorted,
}

/// The term that the server could usefully sort by: to stop early, or to stream the whole result.
pub(super) fn sort_term(scan: &Scan) -> Option<(usize, &SortField)> {
    scan.deciding_terms()
        .first()
        .copied()
        .filter(|(_, term)| scan.wanted.is_some() || is_only(scan, term))
}

/// Whether sorting by this term and the key gives the whole order.
fn is_only(scan: &Scan, term: &SortField) -> bool {
    scan.deciding_terms().len() == 1 && term.descending == scan.descending_keys
}

/// `all_regular` says that no document has an odd value in the [sort term](sort_term).
pub(super) fn finds(scan: &Scan, all_regular: bool) -> Result<Vec<Find>> {
    let direction = |descending| if descending { -1 } else { 1 };
    let by_key = doc! { KEY_FIELD: direction(scan.descending_keys) };
    let is_whole = scan.keeps_all && filter::is_exact(&scan.filter);
    // Several runs without a limit would all be read and sorted again anyway.
    let Some((place, term)) = sort_term(scan).filter(|_| all_regular || scan.wanted.is_some())
    else {
        let mut parts = vec![filter::arms(&scan.filter)?];
        let in_key_order = scan.order.is_some() && scan.deciding_terms().is_empty();
        if let Some(after) = scan.after.as_ref().filter(|_| in_key_order) {
            parts.push(filter::keys_after(&after.key, scan.descending_keys)?);
        }
        return Ok(vec![Find {
            filter: filter::any_of(filter::all_of(parts)),
            sort: in_key_order.then_some(by_key),
            is_by_field: false,
            may_stop: is_whole && in_key_order,
            sorted: if in_key_order { Sorted::Fully } else { Sorted::Leading(0) },
        }]);
    };

    // Later terms could hold odd values too, so the server sorts by the first alone.
    let is_only = is_only(scan, term);
    let mut sort = doc! { term.path.to_string(): direction(term.descending) };
    if is_only {
        sort.extend(by_key);
    }
    let (spans, others) = split_off(scan, &term.path);
    let resume = scan
        .after
        .as_ref()
        .and_then(|after| Some((around(after.values.get(place)?, term.descending)?, &after.key)));
    let classes: &[Class] =
        if all_regular { &[Class::Regular] } else { &[Class::Regular, Class::Flag, Class::Stray] };

    let mut finds = Vec::new();
    for &class in classes {
        let within = |limits: &[Span]| {
            let spans = spans.unwrap_or(&EVERYTHING).iter();
            let both: Vec<_> =
                spans.flat_map(|span| limits.iter().filter_map(|l| l.intersect(span))).collect();
            filter::value_arms(&term.path, &both, Some(class))
        };
        let own = match &resume {
            None if all_regular && spans.is_none() => vec![doc! {}],
            None => within(&EVERYTHING)?,
            Some(((tie, beyond), key)) => {
                let mut ties = vec![within(std::slice::from_ref(tie))?];
                if is_only {
                    ties.push(filter::keys_after(key, scan.descending_keys)?);
                }
                [within(beyond)?, filter::all_of(ties)].concat()
            }
        };
        let arms: Arms = filter::all_of(vec![own, filter::arms(&others)?]);
        let is_sortable = class != Class::Stray;
        if !arms.is_empty() || class == Class::Regular {
            finds.push(Find {
                filter: filter::any_of(arms),
                sort: is_sortable.then(|| sort.clone()),
                is_by_field: true,
                may_stop: is_whole
                    && is_only
                    && is_sortable
                    && resume.is_some() == scan.after.is_some(),
                sorted: match (is_sortable, is_only) {
                    (true, true) => Sorted::Fully,
                    (true, false) => Sorted::Leading(place + 1),
                    (false, _) => Sorted::Leading(0),
                },
            });
        }
    }
    Ok(finds)
}

static EVERYTHING: [Span; 3] =
    [Span::Missing, Span::Point(Value::Null), Span::Range(Unbounded, Unbounded)];

/// The condition on one field, and the rest of the filter.
fn split_off<'a>(scan: &'a Scan, path: &FieldPath) -> (Option<&'a [Span]>, Filter) {
    let subject = Subject::Field(IndexField::Value(path.clone()));
    let mut others = scan.filter.conjuncts().to_vec();
    if let Some(own) =
        others.iter().position(|f| matches!(f, Filter::Within(s, _) if *s == subject))
    {
        others.remove(own);
    }
    (scan.spans_of(&subject), Filter::All(others))
}

/// The span that ties with a sort value and those that come after it, if spans can say so.
fn around(value: &Option<Value>, descending: bool) -> Option<(Span, Vec<Span>)> {
    let [missing, null, valued] = EVERYTHING.clone();
    let (tie, below, above) = match value {
        None => (missing, vec![], vec![null, valued]),
        Some(Value::Null) => (null, vec![missing], vec![valued]),
        Some(value) if Span::can_bound(value) => (
            Span::Point(value.clone()),
            vec![missing, null, Span::Range(Unbounded, Excluded(value.clone()))],
            vec![Span::Range(Excluded(value.clone()), Unbounded)],
        ),
        Some(_) => return None,
    };
    Some((tie, if descending { below } else { above }))
}
