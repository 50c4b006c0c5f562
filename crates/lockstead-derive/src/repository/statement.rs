//! A method's query as text, and the checking of one that is written in `#[query]`.

use std::collections::BTreeSet;

use lockstead_core::{
    query::{self, Binding, Expr, Function, Parameters, Query},
    suggestion,
};
use syn::{Attribute, Error, Ident, LitStr, Result, Token, parse::ParseStream};

use crate::{declaration::Declaration, fields::Kind};

pub(super) struct Statement {
    /// What to do with the matches, unless that is left to the return type.
    pub verb: Option<Verb>,
    /// A whole statement, or what would follow `WHERE`. No argument is ever part of it.
    pub text: String,
    pub is_whole: bool,
    pub parameters: Vec<Parameter>,
    /// Whether it has a `LIMIT` or an `OFFSET`.
    pub has_window: bool,
    /// The paths that are still to be checked against nested structs.
    pub paths: Vec<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Find,
    Count,
    Exists,
    Delete,
    /// A `SELECT` whose rows are not whole documents.
    Project,
    /// An `UPDATE` or a `DELETE`.
    Mutate {
        has_returning: bool,
    },
}

pub(super) struct Parameter {
    /// Without the `$`.
    pub name: String,
    /// The place of the argument that gives its value.
    pub argument: usize,
    pub form: Form,
}

/// What is made of an argument.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Value,
    /// Its text, escaped, between two wildcards.
    Pattern([&'static str; 2]),
    /// The same, for an argument that need not be text.
    PatternIfText([&'static str; 2]),
}

/// Reads `#[query("…")]` or `#[query("…", delete)]`.
pub(super) fn parse(
    attribute: &Attribute,
    document: &Declaration,
    arguments: &[String],
) -> Result<Statement> {
    let (literal, verb) = attribute.parse_args_with(|input: ParseStream<'_>| {
        let literal: LitStr = input.parse()?;
        input.parse::<Option<Token![,]>>()?;
        match input.parse::<Option<Ident>>()? {
            Some(flag) if flag != "delete" => Err(Error::new(flag.span(), "expected `delete`")),
            flag => Ok((literal, flag.map(|_| Verb::Delete))),
        }
    })?;
    let text = literal.value();
    let span = literal.span();
    let first_word = text.split_whitespace().next().unwrap_or_default().to_ascii_uppercase();
    if first_word == "WHERE" {
        return Err(Error::new(span, "write a whole statement, or only what would follow WHERE"));
    }
    let is_whole = ["SELECT", "UPDATE", "DELETE"].contains(&first_word.as_str());
    let at_text = |error| Error::new(span, error);
    let mut parsed = parsed(&text, is_whole, document).map_err(at_text)?;
    let collection = &document.collection;
    if parsed.query().collection.as_ref() != Some(collection) {
        return Err(Error::new(span, format!("this repository's collection is `{collection}`")));
    }
    let verb = match &parsed {
        _ if is_whole && verb.is_some() => {
            return Err(Error::new(span, "`delete` goes with a condition; or write DELETE FROM"));
        }
        query::Statement::Mutation(mutation) => {
            Some(Verb::Mutate { has_returning: !mutation.query.projection.is_empty() })
        }
        query::Statement::Query(query) if !query.selects_documents() => Some(Verb::Project),
        query::Statement::Query(_) => verb,
    };
    let mut uses = Uses::default();
    Scope::visit(&mut parsed, &mut |expr, scope| uses.note(expr, scope));
    for assignment in parsed.parts().1 {
        if assignment.target.as_path().is_some_and(|path| document.is_key(&path.names()[0])) {
            return Err(Error::new(span, "a document's key cannot be changed"));
        }
    }

    for (path, is_direct) in &uses.paths {
        let kind = document.stored_field(&path[0], span)?.map(|field| field.kind);
        if let ([array, inner, ..], Some(Kind::Array), true) = (path.as_slice(), kind, is_direct) {
            return Err(Error::new(
                span,
                format!("`{array}` is an array; write ANY v IN {array} SATISFIES v.{inner} … END"),
            ));
        }
    }
    let parameters = parameters(&uses.parameters, arguments).map_err(|e| Error::new(span, e))?;
    // Binding finds what parsing does not, such as a bad date or pattern.
    let samples = parameters.iter().fold(Parameters::new(), |all, p| all.with(&p.name, 0));
    let window = parsed.clone().bind(&samples).and_then(|bound| bound.query().window());
    window.map_err(at_text)?;

    let paths: BTreeSet<_> = uses.paths.into_iter().map(|(path, _)| path).collect();
    let paths = paths.into_iter().filter(|path| !document.is_tag(&path[0])).collect();
    let has_window = parsed.query().limit.is_some() || parsed.query().offset.is_some();
    Ok(Statement { verb, text, is_whole, parameters, has_window, paths })
}

pub(super) fn parsed(
    text: &str,
    is_whole: bool,
    document: &Declaration,
) -> lockstead_core::Result<query::Statement> {
    match is_whole {
        true => text.parse(),
        false => {
            Query::parse_condition(document.collection.clone(), text).map(query::Statement::Query)
        }
    }
}

/// Gives each parameter its argument, and checks that every argument is used.
fn parameters(
    names: &BTreeSet<String>,
    arguments: &[String],
) -> std::result::Result<Vec<Parameter>, String> {
    let parameter = |name: &String| {
        let argument = match name.parse::<usize>() {
            Ok(number) => {
                number.checked_sub(1).filter(|place| *place < arguments.len()).ok_or_else(|| {
                    format!(
                        "there is no argument for ${name}: the method has {}, counted from $1",
                        arguments.len()
                    )
                })
            }
            Err(_) => arguments.iter().position(|argument| argument == name).ok_or_else(|| {
                let nearest = suggestion(name, arguments.iter().map(String::as_str));
                format!("there is no argument for ${name}{nearest}")
            }),
        };
        Ok(Parameter { name: name.clone(), argument: argument?, form: Form::Value })
    };
    let parameters =
        names.iter().map(parameter).collect::<std::result::Result<Vec<_>, String>>()?;
    match (0..arguments.len()).find(|&place| parameters.iter().all(|p| p.argument != place)) {
        Some(unused) => Err(format!("the query does not use the argument `{}`", arguments[unused])),
        None => Ok(parameters),
    }
}

/// The parameters and fields that a query mentions.
#[derive(Default)]
struct Uses {
    parameters: BTreeSet<String>,
    /// Each path, and whether it was written with dots alone and so passes through no array.
    paths: BTreeSet<(Vec<String>, bool)>,
}

impl Uses {
    fn note(&mut self, expr: &Expr, scope: &Scope) {
        let path = scope.path(expr).filter(|path| !path.is_empty());
        self.paths.extend(path.map(|path| (path, expr.as_path().is_some())));
        if let Expr::Parameter(name) = expr {
            self.parameters.insert(name.clone());
        }
    }
}

/// The variables that an expression can read, each with the path of its array.
#[derive(Default)]
pub(super) struct Scope {
    variables: Vec<(String, Option<Vec<String>>)>,
}

type Visitor<'a> = dyn FnMut(&Expr, &Scope) + 'a;

impl Scope {
    /// Visits every expression of a statement, and all inside them. An assignment is visited as
    /// `target = value`.
    pub(super) fn visit(statement: &mut query::Statement, visitor: &mut Visitor<'_>) {
        let mut scope = Self::default();
        let (query, assignments) = statement.parts();
        for unnest in &query.unnests {
            scope.variables.push((unnest.alias.clone(), scope.path(&unnest.array)));
        }
        query.expressions().for_each(|expr| scope.descend(expr, visitor));
        for assignment in assignments {
            let (loops, [target, value, condition]) = assignment.parts();
            let body = [&mut target.clone().eq(value.clone()), condition];
            scope.descend_in(loops.iter_mut().flatten(), body, visitor);
        }
    }

    fn descend(&mut self, expr: &mut Expr, visitor: &mut Visitor<'_>) {
        visitor(expr, self);
        if let Expr::Loop(each) = expr {
            let (bindings, body) = each.parts();
            return self.descend_in(bindings, body, visitor);
        }
        let _never_fails = expr.for_each_child(|child| {
            self.descend(child, visitor);
            Ok(())
        });
    }

    fn descend_in<'b, 'e>(
        &mut self,
        bindings: impl IntoIterator<Item = &'b mut Binding>,
        body: impl IntoIterator<Item = &'e mut Expr>,
        visitor: &mut Visitor<'_>,
    ) {
        let outer = self.variables.len();
        for binding in bindings {
            self.descend(&mut binding.source, visitor);
            let path = self.path(&binding.source).filter(|_| binding.is_plain());
            self.variables.extend(binding.variables().map(|name| (name.clone(), path.clone())));
        }
        body.into_iter().for_each(|expr| self.descend(expr, visitor));
        self.variables.truncate(outer);
    }

    /// The names that lead to what an expression reads. An element has its array's path.
    pub(super) fn path(&self, expr: &Expr) -> Option<Vec<String>> {
        match expr {
            Expr::Document => Some(Vec::new()),
            Expr::Variable(name) => {
                self.variables.iter().rfind(|(bound, _)| bound == name)?.1.clone()
            }
            Expr::Field(parent, name) => Some([self.path(parent)?, vec![name.clone()]].concat()),
            Expr::Call(Function::Element, arguments) => self.path(arguments.first()?),
            _ => None,
        }
    }
}
