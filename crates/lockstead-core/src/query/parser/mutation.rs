//! The clauses of `UPDATE` and `DELETE`.

use super::{MAX_NESTING, Parser, select::name_projection};
use crate::{
    Result,
    query::{Action, Assignment, Binding, Expr, Mutation, Query, resolve::Scope},
};

impl Parser<'_> {
    /// What follows `UPDATE`.
    pub(super) fn update(&mut self) -> Result<Mutation> {
        let mut query = Query::default();
        let alias = self.source(&mut query)?;
        let set = self.after("SET", |parser| parser.separated(Self::set_term))?;
        let unset = self.after("UNSET", |parser| parser.separated(Self::unset_term))?;
        let assignments: Vec<_> = set.into_iter().chain(unset).flatten().collect();
        if assignments.is_empty() {
            return Err(self.unexpected("SET or UNSET"));
        }
        self.mutation(query, &alias, Action::Update(assignments))
    }

    /// What follows `DELETE`.
    pub(super) fn delete(&mut self) -> Result<Mutation> {
        self.expect("FROM")?;
        let mut query = Query::default();
        let alias = self.source(&mut query)?;
        self.mutation(query, &alias, Action::Delete)
    }

    fn mutation(&mut self, query: Query, alias: &String, mut action: Action) -> Result<Mutation> {
        let mut query = self.filtered(query)?;
        if ["ORDER", "OFFSET", "GROUP", "UNNEST"].iter().any(|word| self.at(word)) {
            let word = self.peek().text.to_ascii_uppercase();
            return Err(self.error(&format!("UPDATE and DELETE go by key, and take no {word}")));
        }
        query.limit = self.after("LIMIT", Self::sum)?;
        let results = self.after("RETURNING", Self::results)?;
        query.projection = name_projection(results.unwrap_or_default(), &[alias])?;
        self.finish()?;
        Scope::new(Some(alias), true).mutation(&mut query, action.assignments())?;
        Ok(Mutation { query, action })
    }

    fn set_term(&mut self) -> Result<Assignment> {
        let target = self.operand()?;
        self.expect("=")?;
        let value = self.expression()?;
        self.assignment(target, value)
    }

    fn unset_term(&mut self) -> Result<Assignment> {
        let target = self.operand()?;
        self.assignment(target, Expr::Missing)
    }

    /// The `FOR … END` that may follow an assignment.
    fn assignment(&mut self, target: Expr, value: Expr) -> Result<Assignment> {
        let mut loops = Vec::new();
        while loops.len() < MAX_NESTING && self.eat("FOR") {
            loops.push(self.bindings()?);
        }
        // In Couchbase the last `FOR` is the outermost. The other order shows in what the later ones read.
        if !reads_earlier_variable(&mut loops) {
            loops.reverse();
        }
        let condition = if loops.is_empty() { true.into() } else { self.when_and_end()? };
        Ok(Assignment { target, value, loops, condition })
    }
}

/// Whether the source of some `FOR` names a variable of one that is written before it.
fn reads_earlier_variable(loops: &mut [Vec<Binding>]) -> bool {
    let mut earlier = Vec::new();
    for bindings in loops {
        let is_earlier = |expr: &Expr| match expr {
            Expr::Variable(name) => earlier.contains(name),
            Expr::Field(parent, name) => **parent == Expr::Document && earlier.contains(name),
            _ => false,
        };
        if bindings.iter_mut().any(|binding| binding.source.contains(is_earlier)) {
            return true;
        }
        earlier.extend(bindings.iter().flat_map(Binding::variables).cloned());
    }
    false
}
