//! A method's query as text, and the checking of one that is written in `#[query]`.

use std::collections::BTreeSet;

use lockstead_core::{
    query::{Expr, Function, Parameters, Query},
    suggestion,
};
use syn::{Attribute, Error, Ident, LitStr, Result, Token, parse::ParseStream};

use crate::{declaration::Declaration, fields::Kind};

pub(super) struct Statement {
    /// What to do with the matches, unless that is left to the return type.
    pub verb: Option<Verb>,
    /// What would follow `WHERE`. No argument is ever part of it.
    pub text: String,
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
    if ["SELECT", "WHERE"].contains(&first_word.as_str()) {
        return Err(Error::new(span, "write only what would follow WHERE"));
    }
    let at_text = |error| Error::new(span, error);
    let mut query = Query::parse_condition(document.collection.clone(), &text).map_err(at_text)?;
    let mut uses = Uses::default();
    query
        .expressions()
        .try_for_each(|expr| uses.collect(expr, &mut Scope::default()))
        .map_err(at_text)?;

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
    let window = query.clone().bind(&samples).and_then(|bound| bound.window());
    window.map_err(at_text)?;

    let paths: BTreeSet<_> = uses.paths.into_iter().map(|(path, _)| path).collect();
    let paths = paths.into_iter().filter(|path| !document.is_tag(&path[0])).collect();
    let has_window = query.limit.is_some() || query.offset.is_some();
    Ok(Statement { verb, text, parameters, has_window, paths })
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
    fn collect(&mut self, expr: &mut Expr, scope: &mut Scope) -> lockstead_core::Result<()> {
        let path = scope.path(expr).filter(|path| !path.is_empty());
        self.paths.extend(path.map(|path| (path, expr.as_path().is_some())));
        if let Expr::Parameter(name) = expr {
            self.parameters.insert(name.clone());
        }
        scope.for_each_child(expr, |child, scope| self.collect(child, scope))
    }
}

/// The variables that an expression can read, each with the path of its array.
#[derive(Default)]
pub(super) struct Scope {
    variables: Vec<(String, Option<Vec<String>>)>,
}

impl Scope {
    /// Visits each direct subexpression with its own scope.
    pub(super) fn for_each_child(
        &mut self,
        expr: &mut Expr,
        mut visit: impl FnMut(&mut Expr, &mut Self) -> lockstead_core::Result<()>,
    ) -> lockstead_core::Result<()> {
        let Expr::Quantified { variable, array, condition, .. } = expr else {
            return expr.for_each_child(|child| visit(child, self));
        };
        visit(array, self)?;
        self.variables.push((variable.clone(), self.path(array)));
        visit(condition, self)?;
        self.variables.pop();
        Ok(())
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
