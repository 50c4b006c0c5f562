//! The keywords that may follow a field in a method's name, and the SQL++ of each.

use super::statement::Form;
use crate::fields::Kind;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operator {
    /// The operator between the field and one argument.
    Binary(&'static str),
    /// What follows the field, where there is no argument.
    Test(&'static str),
    Between,
    In {
        negated: bool,
    },
    /// `LIKE`, with wildcards before and after the argument's own text.
    Affix([&'static str; 2]),
    /// A substring of text, or an element of an array.
    Containing {
        negated: bool,
    },
    Regex,
}

use Operator::{Affix, Between, Binary, Containing, In, Regex, Test};

/// Each may also have `is_` in front.
pub(super) const KEYWORDS: &[(&[&str], Operator)] = &[
    (&["", "is", "equals"], Binary("=")),
    (&["not"], Binary("!=")),
    (&["less_than", "before"], Binary("<")),
    (&["less_than_equal"], Binary("<=")),
    (&["greater_than", "after"], Binary(">")),
    (&["greater_than_equal"], Binary(">=")),
    (&["between"], Between),
    // An `Option` reads a missing field as `None` too.
    (&["null"], Test("IS NOT VALUED")),
    (&["not_null"], Test("IS VALUED")),
    (&["exists"], Test("IS NOT MISSING")),
    (&["missing"], Test("IS MISSING")),
    (&["true"], Test("= TRUE")),
    (&["false"], Test("= FALSE")),
    (&["empty"], Test("IN [[], '']")),
    (&["not_empty"], Test("NOT IN [[], '']")),
    (&["like"], Binary("LIKE")),
    (&["not_like"], Binary("NOT LIKE")),
    (&["starting_with", "starts_with"], Affix(["", "%"])),
    (&["ending_with", "ends_with"], Affix(["%", ""])),
    (&["containing", "contains"], Containing { negated: false }),
    (&["not_containing"], Containing { negated: true }),
    (&["in"], In { negated: false }),
    (&["not_in"], In { negated: true }),
    (&["regex", "matches"], Regex),
];

impl Operator {
    pub(super) fn arguments(self) -> usize {
        match self {
            Test(_) => 0,
            Between => 2,
            _ => 1,
        }
    }

    /// The condition on `field`. `parameter` names a form of this operator's nth argument.
    pub(super) fn condition(
        self,
        field: &str,
        kind: Kind,
        ignores_case: bool,
        mut parameter: impl FnMut(usize, Form) -> String,
    ) -> String {
        let fold =
            |text: &str| if ignores_case { format!("LOWER({text})") } else { text.to_owned() };
        let not = |negated| if negated { "NOT " } else { "" };
        let any = |array: &str, wanted: &str| {
            format!("ANY `#` IN {array} SATISFIES {} = {} END", fold("`#`"), fold(wanted))
        };
        let subject = fold(field);
        match self {
            Test(test) => format!("{field} {test}"),
            Binary(operator) => {
                format!("{subject} {operator} {}", fold(&parameter(0, Form::Value)))
            }
            Between => {
                let [low, high] = [0, 1].map(|nth| fold(&parameter(nth, Form::Value)));
                format!("{subject} BETWEEN {low} AND {high}")
            }
            In { negated: false } if ignores_case => any(&parameter(0, Form::Value), field),
            In { negated: true } if ignores_case => {
                format!("{field} IS VALUED AND NOT {}", any(&parameter(0, Form::Value), field))
            }
            In { negated } => format!("{field} {}IN {}", not(negated), parameter(0, Form::Value)),
            Affix(around) => {
                format!("{subject} LIKE {}", fold(&parameter(0, Form::Pattern(around))))
            }
            Containing { negated } => {
                // Where the field's type does not show, the test that does not apply gives NULL.
                let not = not(negated);
                let mut tests = Vec::new();
                if kind != Kind::Text {
                    tests.push(format!("{not}{}", any(field, &parameter(0, Form::Value))));
                }
                if kind != Kind::Array {
                    let form = if kind == Kind::Text { Form::Pattern } else { Form::PatternIfText };
                    tests.push(format!(
                        "{subject} {not}LIKE {}",
                        fold(&parameter(0, form(["%"; 2])))
                    ));
                }
                format!("({})", tests.join(" OR "))
            }
            Regex => {
                let flags = if ignores_case { "'(?i)' || " } else { "" };
                format!("REGEXP_LIKE({field}, {flags}{})", parameter(0, Form::Value))
            }
        }
    }
}
