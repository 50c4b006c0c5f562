//! Operators, from the loosest binding to the tightest.

use super::{Kind, MAX_NESTING, Parser};
use crate::{
    Result,
    query::{Arithmetic, Builtin, Comparison, Expr, Function, Test},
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
            Expr::Call(Function::In, vec![left, self.list()?])
        } else if self.eat("WITHIN") {
            Expr::Call(Function::Within, vec![left, self.tested()?])
        } else if self.eat("LIKE") {
            Expr::Call(Function::Like, vec![left, self.tested()?])
        } else if self.eat("BETWEEN") {
            let low = self.tested()?;
            self.expect("AND")?;
            Expr::Call(Function::Between, vec![left, low, self.tested()?])
        } else if negated {
            return Err(self.unexpected("IN, WITHIN, LIKE or BETWEEN"));
        } else {
            return Ok(left);
        };
        Ok(if negated { !call } else { call })
    }

    /// What follows `IN`: an array, or values in parentheses as SQL has them.
    fn list(&mut self) -> Result<Expr> {
        if !self.eat("(") {
            return self.tested();
        }
        let items = self.enclosed(")", Self::expression)?;
        Ok(match items.len() {
            1 => Expr::call("TO_ARRAY", items),
            _ => Expr::Array(items),
        })
    }

    fn tested(&mut self) -> Result<Expr> {
        if self.eat("EXISTS") {
            return Ok(Expr::Call(Function::Exists, vec![self.operand()?]));
        }
        let operand =
            self.chain("||", |parts| Expr::Call(Function::Concatenate, parts), Self::sum)?;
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

    pub(super) fn sum(&mut self) -> Result<Expr> {
        self.left_to_right(Self::product, |symbol| match symbol {
            "+" => Some(Function::Arithmetic(Arithmetic::Add)),
            "-" => Some(Function::Arithmetic(Arithmetic::Subtract)),
            _ => None,
        })
    }

    fn product(&mut self) -> Result<Expr> {
        self.left_to_right(Self::signed, |symbol| match symbol {
            "*" => Some(Function::Arithmetic(Arithmetic::Multiply)),
            "/" => Some(Function::Arithmetic(Arithmetic::Divide)),
            "%" => Some(Function::Arithmetic(Arithmetic::Remainder)),
            "^" => Builtin::named("POWER").map(Function::Named),
            _ => None,
        })
    }

    fn left_to_right(
        &mut self,
        operand: fn(&mut Self) -> Result<Expr>,
        operator: fn(&str) -> Option<Function>,
    ) -> Result<Expr> {
        let elsewhere = std::mem::replace(&mut self.deepest, self.depth);
        let mut expr = operand(self)?;
        while let Some(function) = operator(self.peek().text) {
            self.position += 1;
            expr = Expr::Call(function, vec![expr, operand(self)?]);
            // An operator goes on top of the tree, and so pushes all of it down.
            self.reach(self.deepest + 1)?;
        }
        self.deepest = self.deepest.max(elsewhere);
        Ok(expr)
    }

    fn signed(&mut self) -> Result<Expr> {
        if !self.eat("-") {
            return self.operand();
        }
        if self.peek().kind == Kind::Number {
            return self.number("-");
        }
        self.deepen()?;
        let operand = self.signed()?;
        self.depth -= 1;
        Ok(Expr::Call(Function::Negate, vec![operand]))
    }

    /// A primary expression with its `.field` and `[index]` steps.
    pub(super) fn operand(&mut self) -> Result<Expr> {
        let elsewhere = std::mem::replace(&mut self.deepest, self.depth);
        let mut expr = self.primary()?;
        loop {
            if self.eat_all(&[".", "["]) {
                expr = Expr::Call(Function::Member, vec![expr, self.expression()?]);
                self.expect("]")?;
            } else if !self.at_all(&[".", "*"]) && self.eat(".") {
                if !matches!(self.peek().kind, Kind::Word | Kind::QuotedName) {
                    return Err(self.unexpected("a field name"));
                }
                expr = Expr::Field(expr.into(), self.take_text()?);
            } else if self.at_all(&["[", "*"]) {
                return Err(self.error("[*] is not supported; use ARRAY … FOR … END"));
            } else if self.eat("[") {
                expr = self.subscript(expr)?;
            } else {
                self.deepest = self.deepest.max(elsewhere);
                return Ok(expr);
            }
            self.reach(self.deepest + 1)?;
        }
    }

    /// An index or a slice, after its `[`.
    fn subscript(&mut self, array: Expr) -> Result<Expr> {
        let start = if self.at(":") { 0.into() } else { self.expression()? };
        let mut arguments = vec![array, start];
        let function = if self.eat(":") { Function::Slice } else { Function::Element };
        if function == Function::Slice && !self.at("]") {
            arguments.push(self.expression()?);
        }
        self.expect("]").map(|()| Expr::Call(function, arguments))
    }
}
