//! Decides what each bare name stands for. The parser leaves them all as variables.

use std::collections::HashMap;

use super::{Expr, Projection, Query};
use crate::{Error, KEY_FIELD, Result};

/// Each use of an alias copies its expression, so their number is bounded.
const MAX_ALIAS_USES: usize = 64;

pub(super) fn resolve(query: &mut Query, collection_alias: Option<&str>) -> Result<()> {
    let mut order = std::mem::take(&mut query.order);
    let mut scope =
        Scope { collection_alias, results: HashMap::new(), bound: Vec::new(), alias_uses: 0 };
    query.expressions().try_for_each(|expr| scope.resolve(expr))?;

    // Only ORDER BY sees the results' names, and there they win over fields.
    for item in &query.projection {
        if let Projection::Named(name, expr) = item {
            scope.results.insert(name, expr);
        }
    }
    order.iter_mut().try_for_each(|term| scope.resolve(&mut term.expr))?;
    query.order = order;
    Ok(())
}

struct Scope<'a> {
    collection_alias: Option<&'a str>,
    results: HashMap<&'a str, &'a Expr>,
    bound: Vec<String>,
    alias_uses: usize,
}

impl Scope<'_> {
    fn resolve(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Variable(name) if !self.bound.contains(name) => *expr = self.meaning(name)?,
            Expr::Quantified { variable, array, condition, .. } => {
                self.resolve(array)?;
                self.bound.push(variable.clone());
                self.resolve(condition)?;
                self.bound.pop();
            }
            _ => expr.for_each_child(|child| self.resolve(child))?,
        }
        if matches!(expr, Expr::Field(parent, name) if **parent == Expr::Document && name == KEY_FIELD)
        {
            *expr = Expr::Key;
        }
        Ok(())
    }

    fn meaning(&mut self, name: &str) -> Result<Expr> {
        if let Some(&result) = self.results.get(name) {
            self.alias_uses += 1;
            if self.alias_uses > MAX_ALIAS_USES {
                let fault = format!("query: ORDER BY uses more than {MAX_ALIAS_USES} aliases");
                return Err(Error::invalid(fault));
            }
            Ok(result.clone())
        } else if self.collection_alias == Some(name) {
            Ok(Expr::Document)
        } else {
            Ok(Expr::Field(Expr::Document.into(), name.to_owned()))
        }
    }
}
