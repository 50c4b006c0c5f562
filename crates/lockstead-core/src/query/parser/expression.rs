//! Expressions, from the loosest binding to the tightest.

use serde_json::Value;

use super::{Kind, MAX_NESTING, Parser};
use crate::{
    Result,
    query::{Comparison, Expr, Function, Quantifier, Test},
};

const COMPARISONS: [(&str, Comparison); 8] = [
    ("=", Comparison::Equal),
    ("==", Comparison::Equal),
    ("!=", Comparison::NotEqual),
    ("<>", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
];

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Expr> {
        let depth = self.depth;
        self.deepen()?;
        let expr = self.chain("OR", Expr::Or, |p| p.chain("AND", Expr::And, Self::negation));
        self.depth = depth;
        expr
    }

    /// Counts one more level, which bounds the recursion of everything that walks the tree.
    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        self.reach(self.depth)
    }

    fn reach(&mut self, level: usize) -> Result<()> {
        self.deepest = self.deepest.max(level);
        if level > MAX_NESTING {
            return Err(
                self.error(&format!("nested deeper than the limit of {MAX_NESTING} levels"))
            );
        }
        Ok(())
    }

    fn chain(
        &mut self,
        keyword: &str,
        join: fn(Vec<Expr>) -> Expr,
        operand: fn(&mut Self) -> Result<Expr>,
    ) -> Result<Expr> {
        let mut operands = vec![operand(self)?];
        while self.eat(keyword) {
            operands.push(operand(self)?);
        }
        Ok(if operands.len() == 1 { operands.remove(0) } else { join(operands) })
    }

    fn negation(&mut self) -> Result<Expr> {
        if !self.eat("NOT") {
            return self.comparison();
        }
        self.deepen()?;
        let inner = self.negation()?;
        self.depth -= 1;
        Ok(!inner)
    }

    fn comparison(&mut self) -> Result<Expr> {
        let left = self.membership()?;
        match COMPARISONS.iter().find(|(symbol, _)| self.eat(symbol)) {
            Some(&(_, op)) => Ok(Expr::Compare(op, left.into(), self.membership()?.into())),
            None => Ok(left),
        }
    }

    fn membership(&mut self) -> Result<Expr> {
        let left = self.tested()?;
        let negated = self.eat("NOT");
        let call = if self.eat("IN") {
            if self.at("(") && self.tokens.get(self.position + 2).is_some_and(|t| t.text != ".") {
                return Err(self.error("IN takes an array in square brackets, as in IN [1, 2]"));
            }
            Expr::Call(Function::In, vec![left, self.tested()?])
        } else if self.eat("LIKE") {
            Expr::Call(Function::Like, vec![left, self.tested()?])
        } else if self.eat("BETWEEN") {
            let low = self.tested()?;
            self.expect("AND")?;
            Expr::Call(Function::Between, vec![left, low, self.tested()?])
        } else if negated {
            return Err(self.unexpected("IN, LIKE or BETWEEN"));
        } else {
            return Ok(left);
        };
        Ok(if negated { !call } else { call })
    }

    fn tested(&mut self) -> Result<Expr> {
        let operand = self.operand()?;
        if !self.eat("IS") {
            return Ok(operand);
        }
        let negated = self.eat("NOT");
        let tests = [("NULL", Test::Null), ("MISSING", Test::Missing), ("VALUED", Test::Valued)];
        let Some(&(_, test)) = tests.iter().find(|(word, _)| self.eat(word)) else {
            return Err(self.unexpected("NULL, MISSING or VALUED"));
        };
        let expr = Expr::Is(test, operand.into());
        Ok(if negated { !expr } else { expr })
    }

    /// A primary expression with its `.field` and `[index]` steps.
    pub(super) fn operand(&mut self) -> Result<Expr> {
        let elsewhere = std::mem::replace(&mut self.deepest, self.depth);
        let mut expr = self.primary()?;
        loop {
            if !self.at_all(&[".", "*"]) && self.eat(".") {
                if !matches!(self.peek().kind, Kind::Word | Kind::QuotedName) {
                    return Err(self.unexpected("a field name"));
                }
                expr = Expr::Field(expr.into(), self.take_text()?);
            } else if self.at_all(&["[", "*"]) {
                return Err(self.error("[*] is not supported; use ANY … SATISFIES … END"));
            } else if self.eat("[") {
                expr = Expr::Call(Function::Element, vec![expr, self.expression()?]);
                if self.at(":") {
                    return Err(self.error("array slices are not supported"));
                }
                self.expect("]")?;
            } else {
                self.deepest = self.deepest.max(elsewhere);
                return Ok(expr);
            }
            // A step goes on top of the tree, and so pushes all of it down.
            self.reach(self.deepest + 1)?;
        }
    }

    fn primary(&mut self) -> Result<Expr> {
        let token = self.peek().clone();
        let is_call = self.tokens.get(self.position + 1).is_some_and(|next| next.text == "(");
        match token.kind {
            Kind::Text => Ok(Expr::Literal(self.take_text()?.into())),
            Kind::Number => self.number(""),
            Kind::Parameter => {
                self.position += 1;
                Ok(Expr::Parameter(token.text[1..].to_owned()))
            }
            Kind::Word if is_call && self.at_name() => self.call(),
            _ if self.at_name() => Ok(Expr::Variable(self.take_text()?)),
            _ if self.eat("TRUE") => Ok(Expr::Literal(true.into())),
            _ if self.eat("FALSE") => Ok(Expr::Literal(false.into())),
            _ if self.eat("NULL") => Ok(Expr::Literal(Value::Null)),
            _ if self.eat("MISSING") => Ok(Expr::Missing),
            _ if self.eat("-") => self.number("-"),
            _ if self.eat("[") => self.enclosed("]", Self::expression).map(Expr::Array),
            _ if self.eat("{") => self.enclosed("}", Self::object_field).map(Expr::Object),
            _ if self.at_all(&["(", "SELECT"]) => Err(self.error("subqueries are not supported")),
            _ if self.eat("(") => {
                let inner = self.expression()?;
                self.expect(")").map(|()| inner)
            }
            _ if self.eat("EVERY") => self.quantified(Quantifier::Every),
            _ if self.eat("ANY") || self.eat("SOME") => {
                let every = self.eat_all(&["AND", "EVERY"]);
                self.quantified(if every { Quantifier::AnyAndEvery } else { Quantifier::Any })
            }
            _ => Err(self.unexpected("an expression")),
        }
    }

    fn number(&mut self, sign: &str) -> Result<Expr> {
        if self.peek().kind != Kind::Number {
            return Err(self.error("arithmetic (-) is not supported"));
        }
        let text = format!("{sign}{}", self.peek().text);
        let double = text.parse().ok().and_then(serde_json::Number::from_f64);
        let number = text.parse::<i64>().ok().map(Into::into).or(double);
        let number = number.ok_or_else(|| self.error("the number is out of range"))?;
        self.position += 1;
        Ok(Expr::Literal(Value::Number(number)))
    }

    fn call(&mut self) -> Result<Expr> {
        if self.eat_all(&["META", "("]) {
            // The optional alias can only name the one collection.
            self.position += usize::from(self.at_name());
            self.expect(")")?;
            if !self.eat_all(&[".", "id"]) {
                return Err(self.error("of META(), only META().id is supported"));
            }
            return Ok(Expr::Key);
        }
        let start = self.position;
        let Some(&(name, function, arity)) = Function::NAMED.iter().find(|(n, ..)| self.at(n))
        else {
            return Err(self.unknown_function());
        };
        self.position += 2;
        let arguments = self.enclosed(")", Self::expression)?;
        if arguments.len() != arity {
            self.position = start;
            let plural = if arity == 1 { "" } else { "s" };
            return Err(self.error(&format!("{name} takes {arity} argument{plural}")));
        }
        Ok(Expr::Call(function, arguments))
    }

    fn quantified(&mut self, quantifier: Quantifier) -> Result<Expr> {
        let variable = self.name("a variable")?;
        self.expect("IN")?;
        let array = self.expression()?.into();
        if self.at(",") {
            return Err(self.error("several variables in one ANY or EVERY are not supported"));
        }
        self.expect("SATISFIES")?;
        let condition = self.expression()?.into();
        self.expect("END")?;
        Ok(Expr::Quantified { quantifier, variable, array, condition })
    }

    fn object_field(&mut self) -> Result<(String, Expr)> {
        if self.peek().kind != Kind::Text {
            return Err(self.unexpected("a field name in quotes"));
        }
        let name = self.take_text()?;
        self.expect(":")?;
        Ok((name, self.expression()?))
    }

    fn enclosed<T>(&mut self, close: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let items = if self.at(close) { Vec::new() } else { self.separated(item)? };
        self.expect(close).map(|()| items)
    }
}
