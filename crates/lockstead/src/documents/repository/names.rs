//! Making a typed query name its fields as they are stored.

use lockstead_core::{
    Error, Result,
    query::{Binding, Expr, Function, Projection, Query, Statement},
};

use super::{Document, shape::Shape};

/// What to do about a name that the struct does not have.
#[derive(Clone, Copy)]
pub(super) enum Unknown<'a> {
    /// Refuse it, unless it is the field of the type tag.
    Refuse { tag: Option<&'a str> },
    /// Leave it, since a reader's struct need not have every public field.
    Leave,
}

/// Checks that a query returns whole documents. Then [resolves](resolve) its names.
pub(super) fn typed<T: Document>(query: Query, unknown: Unknown<'_>) -> Result<Query> {
    if !matches!(query.projection.as_slice(), [Projection::Fields(Expr::Document)]) {
        return Err(Error::invalid(
            "this query must return whole documents; for fields or aggregates, use `project`",
        ));
    }
    let mut statement = Statement::Query(query);
    resolve::<T>(&mut statement, unknown)?;
    statement.try_into()
}

/// Turns Rust's names for `T`'s fields into the stored ones, and its key's field into the key.
pub(super) fn resolve<T: Document>(statement: &mut Statement, unknown: Unknown<'_>) -> Result<()> {
    let mut resolver =
        Resolver { document: T::SHAPE, key_field: T::KEY_FIELD, unknown, variables: Vec::new() };
    let (query, assignments) = statement.parts();
    for unnest in &mut query.unnests {
        let elements = resolver.resolve(&mut unnest.array)?;
        resolver.variables.push((unnest.alias.clone(), elements));
    }
    query.expressions().try_for_each(|expr| resolver.resolve(expr).map(drop))?;
    for assignment in assignments {
        let (loops, body) = assignment.parts();
        resolver.resolve_in(loops.iter_mut().flatten(), body)?;
        if assignment.target == Expr::Key {
            return Err(Error::invalid("query: a document's key cannot be changed"));
        }
    }
    Ok(())
}

struct Resolver<'a> {
    document: &'static Shape,
    key_field: &'static str,
    unknown: Unknown<'a>,
    /// The variables in scope, each with the shape of its array's elements.
    variables: Vec<(String, Option<&'static Shape>)>,
}

impl Resolver<'_> {
    /// Returns the shape of the expression's value or of its elements, if that is known.
    fn resolve(&mut self, expr: &mut Expr) -> Result<Option<&'static Shape>> {
        match expr {
            Expr::Document => Ok(Some(self.document)),
            Expr::Variable(name) => Ok(self
                .variables
                .iter()
                .rfind(|(bound, _)| bound == name)
                .and_then(|(_, shape)| *shape)),
            Expr::Field(parent, name) => {
                let is_top = **parent == Expr::Document;
                let Some(shape) = self.resolve(parent)? else { return Ok(None) };
                let inner = self.resolve_field(shape, name, is_top)?;
                if is_top && name == self.key_field {
                    *expr = Expr::Key;
                }
                Ok(inner)
            }
            Expr::Call(Function::Element, arguments) => {
                let shapes = arguments.iter_mut().map(|argument| self.resolve(argument));
                Ok(shapes.collect::<Result<Vec<_>>>()?.first().copied().flatten())
            }
            Expr::Loop(each) => {
                let (bindings, body) = each.parts();
                self.resolve_in(bindings, body).map(|()| None)
            }
            _ => expr.for_each_child(|child| self.resolve(child).map(drop)).map(|()| None),
        }
    }

    /// Resolves expressions that can read the variables of some bindings.
    fn resolve_in<'e>(
        &mut self,
        bindings: impl IntoIterator<Item = &'e mut Binding>,
        body: impl IntoIterator<Item = &'e mut Expr>,
    ) -> Result<()> {
        let outer = self.variables.len();
        for binding in bindings {
            let elements = self.resolve(&mut binding.source)?.filter(|_| binding.is_plain());
            self.variables.extend(binding.variables().map(|name| (name.clone(), elements)));
        }
        body.into_iter().try_for_each(|expr| self.resolve(expr).map(drop))?;
        self.variables.truncate(outer);
        Ok(())
    }

    fn resolve_field(
        &self,
        shape: &Shape,
        name: &mut String,
        is_top: bool,
    ) -> Result<Option<&'static Shape>> {
        if let Some(field) = shape.field(name) {
            return Ok(field.shape);
        }
        if let Some(field) = shape.find(&|field| field.rust_name == name) {
            *name = field.name.to_owned();
            return Ok(field.shape);
        }
        if let Some(field) = shape.find(&|field| field.aliases.contains(&name.as_str())) {
            return Ok(field.shape);
        }
        match (self.unknown, shape.fault(&[name])) {
            (Unknown::Refuse { tag }, Some(fault)) if !is_top || tag != Some(name) => {
                let advice = "The untyped `collection()` reaches fields that the struct lacks";
                Err(Error::invalid(format!("query: {} {advice}", fault.as_str())))
            }
            _ => Ok(None),
        }
    }
}
