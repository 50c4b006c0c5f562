//! Making a typed query name its fields as they are stored.

use lockstead_core::{
    Error, Result,
    query::{Expr, Function, Projection, Query},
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

/// Checks that a query returns whole documents. Turns Rust's names for `T`'s fields into the stored
/// ones, and its key's field into the key.
pub(super) fn typed<T: Document>(mut query: Query, unknown: Unknown<'_>) -> Result<Query> {
    if !matches!(query.projection.as_slice(), [Projection::Fields(Expr::Document)]) {
        return Err(Error::invalid(
            "a typed query returns whole documents; select fields through the untyped collection",
        ));
    }
    let mut resolver =
        Resolver { document: T::SHAPE, key_field: T::KEY_FIELD, unknown, variables: Vec::new() };
    query.expressions().try_for_each(|expr| resolver.resolve(expr).map(drop))?;
    Ok(query)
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
            Expr::Quantified { variable, array, condition, .. } => {
                let elements = self.resolve(array)?;
                self.variables.push((variable.clone(), elements));
                self.resolve(condition)?;
                self.variables.pop();
                Ok(None)
            }
            _ => expr.for_each_child(|child| self.resolve(child).map(drop)).map(|()| None),
        }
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
