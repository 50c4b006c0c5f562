//! Expressions as SQL++ text, for people to read.

use std::fmt::{self, Display, Formatter};

use super::{Comparison, Expr, Function, OrderTerm, Quantifier, Test, lexer};

struct Name<'a>(&'a str);

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_plain = self.0.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && self.0.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !lexer::is_reserved(self.0);
        if is_plain {
            f.write_str(self.0)
        } else {
            write!(f, "`{}`", self.0.replace('\\', "\\\\").replace('`', "``"))
        }
    }
}

/// An expression in parentheses, if an operator around it could otherwise split it.
struct Operand<'a>(&'a Expr);

impl Display for Operand<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            Expr::Compare(..)
            | Expr::Is(..)
            | Expr::Not(_)
            | Expr::And(_)
            | Expr::Or(_)
            | Expr::Call(Function::Between | Function::In | Function::Like, _) => {
                write!(f, "({})", self.0)
            }
            tight => tight.fmt(f),
        }
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("MISSING"),
            Self::Literal(value) => value.fmt(f),
            Self::Parameter(name) => write!(f, "${name}"),
            Self::Document => f.write_str("self"),
            Self::Key => f.write_str("META().id"),
            Self::Variable(name) => Name(name).fmt(f),
            Self::Field(parent, name) if **parent == Self::Document => Name(name).fmt(f),
            Self::Field(parent, name) => write!(f, "{}.{}", Operand(parent), Name(name)),
            Self::Array(items) => write!(f, "[{}]", joined(items, ", ")),
            Self::Object(fields) => {
                let field = |(name, e): &(String, Self)| format!("{}: {e}", Self::from(&**name));
                write!(f, "{{{}}}", joined(fields.iter().map(field), ", "))
            }
            Self::Compare(op, left, right) => {
                let symbol = match op {
                    Comparison::Equal => "=",
                    Comparison::NotEqual => "!=",
                    Comparison::Less => "<",
                    Comparison::LessOrEqual => "<=",
                    Comparison::Greater => ">",
                    Comparison::GreaterOrEqual => ">=",
                };
                write!(f, "{} {symbol} {}", Operand(left), Operand(right))
            }
            Self::Is(Test::Null, operand) => write!(f, "{} IS NULL", Operand(operand)),
            Self::Is(Test::Missing, operand) => write!(f, "{} IS MISSING", Operand(operand)),
            Self::Is(Test::Valued, operand) => write!(f, "{} IS VALUED", Operand(operand)),
            Self::Not(operand) => write!(f, "NOT {}", Operand(operand)),
            Self::And(operands) => {
                let operand = |e: &Self| match e {
                    Self::Or(_) => format!("({e})"),
                    _ => e.to_string(),
                };
                f.write_str(&joined(operands.iter().map(operand), " AND "))
            }
            Self::Or(operands) => f.write_str(&joined(operands, " OR ")),
            Self::Quantified { quantifier, variable, array, condition } => {
                let keyword = match quantifier {
                    Quantifier::Any => "ANY",
                    Quantifier::Every => "EVERY",
                    Quantifier::AnyAndEvery => "ANY AND EVERY",
                };
                write!(f, "{keyword} {} IN {array} SATISFIES {condition} END", Name(variable))
            }
            Self::Call(function, arguments) => match (function, arguments.as_slice()) {
                (Function::Element, [array, index]) => write!(f, "{}[{index}]", Operand(array)),
                (Function::In, [a, b]) => write!(f, "{} IN {}", Operand(a), Operand(b)),
                (Function::Like, [a, b]) => write!(f, "{} LIKE {}", Operand(a), Operand(b)),
                (Function::Between, [a, b, c]) => {
                    write!(f, "{} BETWEEN {} AND {}", Operand(a), Operand(b), Operand(c))
                }
                _ => {
                    let named = Function::NAMED.iter().find(|(_, named, _)| named == function);
                    write!(
                        f,
                        "{}({})",
                        named.map_or("", |(name, ..)| name),
                        joined(arguments, ", ")
                    )
                }
            },
        }
    }
}

impl Display for OrderTerm {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.expr, if self.descending { " DESC" } else { "" })
    }
}
