//! What `SET` and `UNSET` make of a document.
//!
//! As in Couchbase, every value is worked out from the document as it was. The assignments are then
//! made in order, and one whose parent is not there does nothing.

use std::{borrow::Cow, collections::HashMap, ops::ControlFlow};

use serde_json::Value;

use super::{Bindings, Row, from_start};
use crate::{
    Error, KEY_FIELD, Result,
    query::{Assignment, Binding, Expr, Function},
    value,
};

#[derive(Clone)]
enum Step {
    Field(String),
    Index(i64),
}

/// One value to write.
struct Write {
    /// The address of the part of the document that a variable of `FOR` stood for.
    start: Option<usize>,
    steps: Vec<Step>,
    value: Option<Value>,
}

fn address(value: &Value) -> usize {
    std::ptr::from_ref(value).addr()
}

impl Row<'_> {
    /// The document's fields after some assignments. A 64-bit integer stays one when it changes.
    pub fn assigned(self, assignments: &[Assignment], has_bson_types: bool) -> Result<Value> {
        let mut writes = Vec::new();
        let copy = self.within_limit(|scope| {
            for assignment in assignments {
                scope.plan(assignment, &assignment.loops, &mut writes);
            }
            scope.meter.copy_of(self.body)
        })?;
        let mut body = copy.unwrap_or_default();

        let mut paths = writes.iter().filter_map(|write| Some((write.start?, None))).collect();
        find_paths(self.body, &mut Vec::new(), &mut paths);
        for Write { start, steps, value } in writes {
            let path = match start.and_then(|start| paths.get(&start)) {
                None => steps,
                Some(Some(start)) => [start.as_slice(), &steps].concat(),
                // The variable stood for something that was computed.
                Some(None) => continue,
            };
            if matches!(path.first(), Some(Step::Field(name)) if name == KEY_FIELD) {
                return Err(Error::invalid("a document's key cannot be changed"));
            }
            write(&mut body, &path, value, has_bson_types);
        }
        Ok(body)
    }
}

impl<'a> Bindings<'a> {
    fn plan(self, assignment: &'a Assignment, loops: &'a [Vec<Binding>], writes: &mut Vec<Write>) {
        if let Some((outer, inner)) = loops.split_first() {
            self.for_each(outer, &mut |scope| {
                scope.plan(assignment, inner, writes);
                ControlFlow::Continue(())
            });
        } else if self.satisfies(&assignment.condition)
            && let Some(place) = self.place(&assignment.target)
        {
            writes.push(Write { value: self.copy(&assignment.value), ..place });
        }
    }

    /// Where a target is, without a value yet.
    fn place(self, target: &'a Expr) -> Option<Write> {
        self.meter.copy(2 * size_of::<Write>())?;
        let (parent, step) = match target {
            Expr::Field(parent, name) => (&**parent, Step::Field(name.clone())),
            Expr::Call(Function::Element, parts) => {
                (parts.first()?, Step::Index(value::whole(&*self.evaluate(parts.get(1)?)?)?))
            }
            Expr::Call(Function::Member, parts) => {
                let name = self.evaluate(parts.get(1)?)?;
                (parts.first()?, Step::Field(value::text(&name)?.to_owned()))
            }
            _ => {
                let Cow::Borrowed(part) = self.evaluate(target)? else { return None };
                let start = (*target != Expr::Document).then(|| address(part));
                return Some(Write { start, steps: Vec::new(), value: None });
            }
        };
        if let Step::Field(name) = &step {
            self.meter.copy(name.len())?;
        }
        let mut place = self.place(parent)?;
        place.steps.push(step);
        Some(place)
    }
}

/// Fills in the path to each part of a document whose address is wanted.
fn find_paths(part: &Value, path: &mut Vec<Step>, wanted: &mut HashMap<usize, Option<Vec<Step>>>) {
    if wanted.is_empty() {
        return;
    }
    if let Some(found) = wanted.get_mut(&address(part)) {
        *found = Some(path.clone());
    }
    let items = (0..).map(Step::Index).zip(part.as_array().into_iter().flatten());
    let fields = value::object(part).into_iter().flatten();
    for (step, child) in items.chain(fields.map(|(name, field)| (Step::Field(name.clone()), field)))
    {
        path.push(step);
        find_paths(child, path, wanted);
        path.pop();
    }
}

fn child<'v>(parent: &'v mut Value, step: &Step) -> Option<&'v mut Value> {
    match (step, value::object(parent).is_some(), parent) {
        (Step::Field(name), true, parent) => parent.get_mut(name),
        (Step::Index(index), _, Value::Array(items)) => {
            let place = from_start(*index, items.len())?;
            items.get_mut(place)
        }
        _ => None,
    }
}

fn write(body: &mut Value, path: &[Step], new: Option<Value>, has_bson_types: bool) -> Option<()> {
    let (last, parents) = path.split_last()?;
    let parent = parents.iter().try_fold(body, child)?;
    let was_long = child(parent, last).is_some_and(|old| value::is_long(old, has_bson_types));
    let new = new.map(|new| value::widened(new, was_long));
    let Step::Field(name) = last else {
        *child(parent, last)? = new.unwrap_or_default();
        return Some(());
    };
    value::object(parent)?;
    let fields = parent.as_object_mut()?;
    match new {
        Some(new) => fields.insert(name.clone(), new),
        None => fields.shift_remove(name),
    };
    Some(())
}
