//! Expressions as SQL++ text, for people to read.

use std::fmt::{self, Display, Formatter};

use super::{
    AggregateKind, Arithmetic, Binding, Case, Comparison, Expr, Function, Loop, LoopResult,
    OrderTerm, Quantifier, Test, lexer,
};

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
            | Expr::Call(
                Function::Between
                | Function::In
                | Function::Within
                | Function::Like
                | Function::Exists
                | Function::Arithmetic(_)
                | Function::Negate
                | Function::Concatenate,
                _,
            ) => {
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
            Self::Revision => f.write_str("META().cas"),
            Self::Now => f.write_str("NOW_MILLIS()"),
            Self::Variable(name) => Name(name).fmt(f),
            Self::Field(parent, name) if **parent == Self::Document => Name(name).fmt(f),
            Self::Field(parent, name) => write!(f, "{}.{}", Operand(parent), Name(name)),
            Self::Array(items) => write!(f, "[{}]", joined(items, ", ")),
            Self::Object(fields) => {
                let field = |(name, value): &(Self, Self)| format!("{name}: {value}");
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
            Self::Case(case) => case.fmt(f),
            Self::Loop(each) => each.fmt(f),
            Self::Aggregate(aggregate, argument) => {
                let named = AggregateKind::NAMED.iter().find(|(_, kind)| *kind == aggregate.kind);
                let distinct = if aggregate.is_distinct { "DISTINCT " } else { "" };
                write!(f, "{}({distinct}{argument})", named.map_or("", |(name, _)| name))
            }
            Self::Call(function, arguments) => write_call(*function, arguments, f),
        }
    }
}

fn write_call(function: Function, arguments: &[Expr], f: &mut Formatter<'_>) -> fmt::Result {
    let infix = match (function, arguments) {
        (Function::Named(builtin), _) => {
            return write!(f, "{}({})", builtin.name(), joined(arguments, ", "));
        }
        (Function::Element, [array, index]) => return write!(f, "{}[{index}]", Operand(array)),
        (Function::Member, [object, name]) => return write!(f, "{}.[{name}]", Operand(object)),
        (Function::Slice, [array, start, end @ ..]) => {
            return write!(f, "{}[{start}:{}]", Operand(array), joined(end, ""));
        }
        (Function::Between, [a, b, c]) => {
            return write!(f, "{} BETWEEN {} AND {}", Operand(a), Operand(b), Operand(c));
        }
        (Function::Exists, [array]) => return write!(f, "EXISTS {}", Operand(array)),
        (Function::Negate, [number]) => return write!(f, "- {}", Operand(number)),
        (Function::In, _) => " IN ",
        (Function::Within, _) => " WITHIN ",
        (Function::Like, _) => " LIKE ",
        (Function::Concatenate, _) => " || ",
        (Function::Arithmetic(Arithmetic::Add), _) => " + ",
        (Function::Arithmetic(Arithmetic::Subtract), _) => " - ",
        (Function::Arithmetic(Arithmetic::Multiply), _) => " * ",
        (Function::Arithmetic(Arithmetic::Divide), _) => " / ",
        (Function::Arithmetic(Arithmetic::Remainder), _) => " % ",
        _ => " ",
    };
    f.write_str(&joined(arguments.iter().map(Operand), infix))
}

impl Display for Case {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("CASE")?;
        self.subject.iter().try_for_each(|subject| write!(f, " {subject}"))?;
        self.arms.iter().try_for_each(|(when, then)| write!(f, " WHEN {when} THEN {then}"))?;
        write!(f, " ELSE {} END", self.otherwise)
    }
}

impl Display for Loop {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { bindings, condition, result } = self;
        let bindings = joined(bindings, ", ");
        match result {
            LoopResult::Quantified(quantifier) => {
                let keyword = match quantifier {
                    Quantifier::Any => "ANY",
                    Quantifier::Every => "EVERY",
                    Quantifier::AnyAndEvery => "ANY AND EVERY",
                };
                return write!(f, "{keyword} {bindings} SATISFIES {condition} END");
            }
            LoopResult::Array(element) => write!(f, "ARRAY {element}"),
            LoopResult::First(element) => write!(f, "FIRST ({element})"),
            LoopResult::Object(name, value) => write!(f, "OBJECT ({name}): {value}"),
        }?;
        write!(f, " FOR {bindings} WHEN {condition} END")
    }
}

impl Display for Binding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.name_variable.iter().try_for_each(|name| write!(f, "{}:", Name(name)))?;
        let keyword = if self.descends { "WITHIN" } else { "IN" };
        write!(f, "{} {keyword} {}", Name(&self.variable), self.source)
    }
}

impl Display for OrderTerm {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.expr, if self.descending { " DESC" } else { "" })
    }
}
