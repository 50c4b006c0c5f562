//! Expressions that no operator can split: values, names, calls, and those that run to an `END`.

use serde_json::Value;

use super::{Kind, Parser};
use crate::{
    Result,
    query::{
        Aggregate, AggregateKind, Binding, Builtin, Case, Expr, Function, Loop, LoopResult,
        Quantifier, lexer,
    },
    suggestion,
};

impl Parser<'_> {
    pub(super) fn primary(&mut self) -> Result<Expr> {
        let token = self.peek().clone();
        match token.kind {
            Kind::Text => Ok(Expr::Literal(self.take_text()?.into())),
            Kind::Number => self.number(""),
            Kind::Parameter => {
                self.position += 1;
                Ok(Expr::Parameter(token.text[1..].to_owned()))
            }
            Kind::Word if self.at_comprehension() => self.comprehension(),
            Kind::Word if self.ahead(1).text == "(" && self.at_name() => self.call(),
            _ if self.at_name() => Ok(Expr::Variable(self.take_text()?)),
            _ if self.eat("TRUE") => Ok(Expr::Literal(true.into())),
            _ if self.eat("FALSE") => Ok(Expr::Literal(false.into())),
            _ if self.eat("NULL") => Ok(Expr::Literal(Value::Null)),
            _ if self.eat("MISSING") => Ok(Expr::Missing),
            _ if self.eat("[") => self.enclosed("]", Self::expression).map(Expr::Array),
            _ if self.eat("{") => self.enclosed("}", Self::object_field).map(Expr::Object),
            _ if self.eat("(") => {
                let inner = self.expression()?;
                self.expect(")").map(|()| inner)
            }
            _ if (self.starts_expression(1) || self.at_all(&["CASE", "WHEN"]))
                && self.eat("CASE") =>
            {
                self.case()
            }
            _ if self.eat("EVERY") => self.quantified(Quantifier::Every),
            _ if self.eat("ANY") || self.eat("SOME") => {
                let every = self.eat_all(&["AND", "EVERY"]);
                self.quantified(if every { Quantifier::AnyAndEvery } else { Quantifier::Any })
            }
            _ => Err(self.unexpected("an expression")),
        }
    }

    /// Whether an expression can begin so many tokens ahead.
    pub(super) fn starts_expression(&self, tokens: usize) -> bool {
        const OPENING: [&str; 11] = [
            "ANY", "ARRAY", "CASE", "EVERY", "EXISTS", "FALSE", "MISSING", "NOT", "NULL", "SOME",
            "TRUE",
        ];
        let token = self.ahead(tokens);
        match token.kind {
            Kind::End => false,
            Kind::Symbol => matches!(token.text, "(" | "[" | "{" | "-"),
            Kind::Word if lexer::is_reserved(token.text) => {
                OPENING.iter().any(|word| word.eq_ignore_ascii_case(token.text))
            }
            Kind::Word => !["FOR", "WHEN", "THEN", "ELSE"]
                .iter()
                .any(|word| word.eq_ignore_ascii_case(token.text)),
            _ => true,
        }
    }

    pub(super) fn number(&mut self, sign: &str) -> Result<Expr> {
        let text = format!("{sign}{}", self.peek().text);
        let double = text.parse().ok().and_then(serde_json::Number::from_f64);
        let number = text.parse::<i64>().ok().map(Into::into).or(double);
        let number = number.ok_or_else(|| self.error("the number is out of range"))?;
        self.position += 1;
        Ok(Expr::Literal(Value::Number(number)))
    }

    /// `name: value`, or a path alone, which gives its last name.
    fn object_field(&mut self) -> Result<(Expr, Expr)> {
        let first = self.expression()?;
        match &first {
            _ if self.eat(":") => Ok((first, self.expression()?)),
            Expr::Variable(name) | Expr::Field(_, name) => Ok((name.as_str().into(), first)),
            _ => Err(self.unexpected("`:`")),
        }
    }

    fn call(&mut self) -> Result<Expr> {
        if self.eat_all(&["META", "("]) {
            return self.meta();
        }
        if let Some(&(_, kind)) = AggregateKind::NAMED.iter().find(|(name, _)| self.at(name)) {
            self.position += 2;
            return self.aggregate(kind);
        }
        let start = self.position;
        let name = self.peek().text.to_ascii_uppercase();
        let Some(builtin) = Builtin::named(&name) else {
            let known =
                Builtin::all().map(Builtin::name).chain(AggregateKind::NAMED.map(|(name, _)| name));
            let nearest =
                suggestion(&name, known.filter(|known| strsim::levenshtein(known, &name) <= 2));
            return Err(self.error(&format!("the function {name:.40} is not supported{nearest}")));
        };
        self.position += 2;
        let mut arguments = self.enclosed(")", Self::expression)?;
        if let Some(fault) = builtin.arity_fault(arguments.len()) {
            self.position = start;
            return Err(self.error(&fault));
        }
        Ok(match builtin.name() {
            "NOW_MILLIS" => Expr::Now,
            "NOW_STR" => {
                arguments.insert(0, Expr::Now);
                Expr::call("MILLIS_TO_UTC", arguments)
            }
            _ => Expr::Call(Function::Named(builtin), arguments),
        })
    }

    fn meta(&mut self) -> Result<Expr> {
        // The optional alias can only name the one collection.
        self.position += usize::from(self.at_name());
        self.expect(")")?;
        if self.at_all(&[".", "*"]) || !self.eat(".") {
            return Ok(Expr::Object(vec![
                ("id".into(), Expr::Key),
                ("cas".into(), Expr::Revision),
            ]));
        }
        let start = self.position;
        match self.name("`id` or `cas`")?.to_ascii_lowercase().as_str() {
            "id" => Ok(Expr::Key),
            "cas" => Ok(Expr::Revision),
            other => {
                self.position = start;
                Err(self.error(&format!(
                    "META().{other:.40} is not supported; there are `id` and `cas`"
                )))
            }
        }
    }

    fn aggregate(&mut self, kind: AggregateKind) -> Result<Expr> {
        let is_distinct = !self.eat("ALL") && self.eat("DISTINCT");
        let counts_rows = kind == AggregateKind::Count && !is_distinct && self.eat("*");
        let argument = if counts_rows { true.into() } else { self.expression()? };
        self.expect(")")?;
        if self.at_all(&["FILTER", "("]) || self.at_all(&["OVER", "("]) {
            let word = self.peek().text.to_ascii_uppercase();
            return Err(self.error(&format!("{word} after an aggregate is not supported")));
        }
        Ok(Expr::Aggregate(Aggregate { kind, is_distinct }, argument.into()))
    }

    fn case(&mut self) -> Result<Expr> {
        let subject = (!self.at("WHEN")).then(|| self.expression()).transpose()?;
        let mut arms = Vec::new();
        while arms.is_empty() || self.at("WHEN") {
            self.expect("WHEN")?;
            let when = self.expression()?;
            self.expect("THEN")?;
            arms.push((when, self.expression()?));
        }
        let otherwise = self.after("ELSE", Self::expression)?.unwrap_or(Value::Null.into());
        self.expect("END")?;
        Ok(Expr::Case(Case { subject, arms, otherwise }.into()))
    }

    fn quantified(&mut self, quantifier: Quantifier) -> Result<Expr> {
        let bindings = self.bindings()?;
        self.expect("SATISFIES")?;
        let condition = self.expression()?;
        self.expect("END")?;
        Ok(Expr::Loop(
            Loop { bindings, condition, result: LoopResult::Quantified(quantifier) }.into(),
        ))
    }

    fn at_comprehension(&self) -> bool {
        let may_be_field = self.at("FIRST") || self.at("OBJECT");
        (self.at("ARRAY") || may_be_field && self.position < self.last_for)
            && self.starts_expression(1)
    }

    fn comprehension(&mut self) -> Result<Expr> {
        let result = if self.eat("ARRAY") {
            LoopResult::Array(self.expression()?)
        } else if self.eat("FIRST") {
            LoopResult::First(self.expression()?)
        } else {
            self.expect("OBJECT")?;
            let name = self.expression()?;
            self.expect(":")?;
            LoopResult::Object(name, self.expression()?)
        };
        self.expect("FOR")?;
        let bindings = self.bindings()?;
        let condition = self.when_and_end()?;
        Ok(Expr::Loop(Loop { bindings, condition, result }.into()))
    }

    /// The condition that ends a `FOR`.
    pub(super) fn when_and_end(&mut self) -> Result<Expr> {
        let condition = self.after("WHEN", Self::expression)?.unwrap_or(true.into());
        self.expect("END").map(|()| condition)
    }

    pub(super) fn bindings(&mut self) -> Result<Vec<Binding>> {
        self.separated(|parser| {
            let first = parser.name("a variable")?;
            let (name_variable, variable) = match parser.eat(":") {
                true => (Some(first), parser.name("a variable")?),
                false => (None, first),
            };
            let descends = parser.eat("WITHIN");
            if !descends {
                parser.expect("IN")?;
            }
            Ok(Binding { name_variable, variable, source: parser.expression()?, descends })
        })
    }
}
