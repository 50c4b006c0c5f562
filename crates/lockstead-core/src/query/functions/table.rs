//! Every function, with its entry in the manual. A test writes `docs/functions.md` from this.

use std::{
    cmp::Ordering::{Greater, Less},
    ops::RangeInclusive,
};

use serde_json::Value;

use super::{
    Body::{self, Clock, Lenient, Strict},
    Builtin, Manual, arrays, choices, dates,
    regex::{self, Extent},
    text, types,
};
use crate::{
    query::evaluate::known,
    value::{
        self, Kind,
        arithmetic::{self, Rounding},
    },
};

const MANY: usize = usize::MAX;

const fn entry(
    signature: &'static str,
    aliases: &'static str,
    arity: RangeInclusive<usize>,
    body: Body,
    manual: Manual,
) -> Builtin {
    Builtin { signature, aliases, arity, body, manual }
}

/// Each heading of the manual, with its functions.
#[rustfmt::skip]
pub(super) static SECTIONS: &[(&str, &[Builtin])] = &[
    ("Text", &[
        entry("LENGTH(text)", "", 1..=1,
            Strict(|a| Some(a.text(0)?.len().into())),
            ["Its length in bytes.", r#""né""#, "3"]),
        entry("LOWER(text)", "", 1..=1,
            Strict(text::lower),
            ["In small letters.", r#""Ale""#, r#""ale""#]),
        entry("UPPER(text)", "", 1..=1,
            Strict(text::upper),
            ["In capitals.", r#""Ale""#, r#""ALE""#]),
        entry("CONTAINS(text, part)", "", 2..=2,
            Strict(text::contains),
            ["Whether the part occurs in it.", r#""pale ale", "ale""#, "true"]),
        entry("POSITION(text, part)", "POS POSITION0 POS0", 2..=2,
            Strict(text::position),
            ["Where the part first occurs, from 0, or -1.", r#""pale ale", "ale""#, "1"]),
        entry("SUBSTR(text, start [, length])", "SUBSTR0", 2..=3,
            Strict(text::substring),
            ["A part of it. A negative start counts from the end, and one outside the text gives null.", r#""pale ale", -3, 2"#, r#""al""#]),
        entry("TRIM(text [, characters])", "", 1..=2,
            Strict(text::trim::<true, true>),
            ["Without those characters, or white space, at either end.", r#"" ale ""#, r#""ale""#]),
        entry("LTRIM(text [, characters])", "", 1..=2,
            Strict(text::trim::<true, false>),
            ["The same at the start.", r#""0070", "0""#, r#""70""#]),
        entry("RTRIM(text [, characters])", "", 1..=2,
            Strict(text::trim::<false, true>),
            ["The same at the end.", r#""0070", "0""#, r#""007""#]),
        entry("REPLACE(text, old, new [, count])", "", 3..=4,
            Strict(text::replace),
            ["With every occurrence replaced, or the first few.", r#""a-b-c", "-", "+", 1"#, r#""a+b-c""#]),
        entry("SPLIT(text [, separator])", "", 1..=2,
            Strict(text::split),
            ["The pieces between separators, or its words.", r#""a,,b", ",""#, r#"["a","","b"]"#]),
        entry("CONCAT(text, text, …)", "", 2..=MANY,
            Strict(text::concatenate),
            ["All of them joined.", r#""pale", " ", "ale""#, r#""pale ale""#]),
        entry("REGEXP_LIKE(text, pattern)", "REGEX_LIKE", 2..=2,
            Strict(|a| regex::matches(a, Extent::Whole)),
            ["Whether all of it matches.", r#""pale ale", "ale""#, "false"]),
        entry("REGEXP_CONTAINS(text, pattern)", "REGEX_CONTAINS CONTAINS_REGEXP CONTAINS_REGEX", 2..=2,
            Strict(|a| regex::matches(a, Extent::Part)),
            ["Whether some part of it matches.", r#""pale ale", "(?i)ALE$""#, "true"]),
    ]),
    ("Numbers", &[
        entry("ABS(number)", "", 1..=1,
            Strict(|a| arithmetic::absolute(a.number(0)?)),
            ["Without its sign.", "-2.5", "2.5"]),
        entry("CEIL(number)", "", 1..=1,
            Strict(|a| arithmetic::round(a.number(0)?, a.whole_or(1, 0)?, Rounding::Ceiling)),
            ["Rounded up.", "2.1", "3"]),
        entry("FLOOR(number)", "", 1..=1,
            Strict(|a| arithmetic::round(a.number(0)?, a.whole_or(1, 0)?, Rounding::Floor)),
            ["Rounded down.", "-2.1", "-3"]),
        entry("ROUND(number [, places])", "", 1..=2,
            Strict(|a| arithmetic::round(a.number(0)?, a.whole_or(1, 0)?, Rounding::HalfEven)),
            ["Rounded to the nearest. A half goes to the even neighbour.", "2.5", "2"]),
        entry("TRUNC(number [, places])", "", 1..=2,
            Strict(|a| arithmetic::round(a.number(0)?, a.whole_or(1, 0)?, Rounding::TowardZero)),
            ["Rounded towards zero.", "2.789, 2", "2.78"]),
        entry("POWER(base, exponent)", "", 2..=2,
            Strict(|a| arithmetic::power(a.value(0)?, a.value(1)?)),
            ["The base to that power.", "2, 10", "1024"]),
        entry("SQRT(number)", "", 1..=1,
            Strict(|a| arithmetic::square_root(a.value(0)?)),
            ["Its square root.", "2.25", "1.5"]),
    ]),
    ("Choosing a value", &[
        entry("GREATEST(value, value, …)", "", 2..=MANY,
            Lenient(|all, meter| choices::extreme(all, Greater, meter)),
            ["The one that sorts last, leaving out null and MISSING.", "1, 7, NULL", "7"]),
        entry("LEAST(value, value, …)", "", 2..=MANY,
            Lenient(|all, meter| choices::extreme(all, Less, meter)),
            ["The one that sorts first, leaving out null and MISSING.", "1, 7, NULL", "1"]),
        entry("IFMISSING(value, value, …)", "IF_MISSING", 2..=MANY,
            Lenient(|all, _| choices::first(all, |one| one.is_some())),
            ["The first that is not MISSING.", "MISSING, NULL, 1", "null"]),
        entry("IFNULL(value, value, …)", "IF_NULL", 2..=MANY,
            Lenient(|all, _| choices::first(all, |one| one != Some(&Value::Null))),
            ["The first that is not null, which may be MISSING.", "NULL, 1", "1"]),
        entry("IFMISSINGORNULL(value, value, …)", "COALESCE IF_MISSING_OR_NULL", 2..=MANY,
            Lenient(|all, _| choices::first(all, |one| one.is_some_and(|one| !one.is_null()))),
            ["The first that is neither.", "MISSING, NULL, 1", "1"]),
        entry("NULLIF(value, other)", "NULL_IF", 2..=2,
            Lenient(|all, meter| choices::unless_equal(all, known(None::<bool>), meter)),
            ["The value, or null if they are equal.", "0, 0", "null"]),
        entry("MISSINGIF(value, other)", "MISSING_IF", 2..=2,
            Lenient(|all, meter| choices::unless_equal(all, None, meter)),
            ["The value, or MISSING if they are equal.", "1, 0", "1"]),
    ]),
    ("Arrays", &[
        entry("ARRAY_LENGTH(array)", "", 1..=1,
            Strict(|a| Some(a.array(0)?.len().into())),
            ["How many elements it has.", "[1, NULL]", "2"]),
        entry("ARRAY_CONTAINS(array, value)", "", 2..=2,
            Strict(arrays::contains),
            ["Whether it has the value.", "[1, 2], 2", "true"]),
        entry("ARRAY_POSITION(array, value)", "ARRAY_POS", 2..=2,
            Strict(arrays::position),
            ["Where the value first is, from 0, or -1.", "[1, 2], 2", "1"]),
        entry("ARRAY_APPEND(array, value, …)", "", 2..=MANY,
            Strict(arrays::append),
            ["With the values at its end.", "[1], 1, 2", "[1,1,2]"]),
        entry("ARRAY_PREPEND(value, …, array)", "", 2..=MANY,
            Strict(arrays::prepend),
            ["With the values at its start.", "0, [1]", "[0,1]"]),
        entry("ARRAY_PUT(array, value, …)", "ARRAY_ADD", 2..=MANY,
            Strict(arrays::put),
            ["With those of the values at its end that it lacks.", "[1], 1, 2", "[1,2]"]),
        entry("ARRAY_REMOVE(array, value, …)", "", 2..=MANY,
            Strict(arrays::remove),
            ["Without any occurrence of the values.", "[1, 2, 1], 1", "[2]"]),
        entry("ARRAY_CONCAT(array, array, …)", "", 2..=MANY,
            Strict(arrays::concatenate),
            ["All of them joined.", "[1], [2, 3]", "[1,2,3]"]),
        entry("ARRAY_DISTINCT(array)", "", 1..=1,
            Strict(arrays::distinct),
            ["With the first of each value.", "[2, 1, 2.0]", "[2,1]"]),
        entry("ARRAY_SORT(array)", "", 1..=1,
            Strict(arrays::sort),
            ["In ascending order.", r#"["a", 2, NULL]"#, r#"[null,2,"a"]"#]),
        entry("ARRAY_REVERSE(array)", "", 1..=1,
            Strict(|a| a.copies(a.array(0)?.iter().rev())),
            ["Last element first.", "[1, 2]", "[2,1]"]),
        entry("ARRAY_COUNT(array)", "", 1..=1,
            Strict(arrays::count),
            ["How many elements are not null.", "[1, NULL]", "1"]),
        entry("ARRAY_SUM(array)", "", 1..=1,
            Strict(arrays::sum),
            ["The sum of its numbers, or 0.", r#"[1, 2, "a"]"#, "3"]),
        entry("ARRAY_AVG(array)", "", 1..=1,
            Strict(arrays::mean),
            ["The mean of its numbers, or null.", r#"[1, 2, "a"]"#, "1.5"]),
        entry("ARRAY_MIN(array)", "", 1..=1,
            Strict(|a| arrays::extreme(a, Less)),
            ["The element that sorts first, leaving out null.", "[2, 1, NULL]", "1"]),
        entry("ARRAY_MAX(array)", "", 1..=1,
            Strict(|a| arrays::extreme(a, Greater)),
            ["The element that sorts last.", r#"[2, "a"]"#, r#""a""#]),
    ]),
    ("Objects", &[
        entry("OBJECT_NAMES(object)", "", 1..=1,
            Strict(arrays::object_names),
            ["The names of its fields, sorted.", r#"{"b": 1, "a": 2}"#, r#"["a","b"]"#]),
        entry("OBJECT_VALUES(object)", "OBJECT_OUTER_VALUES OBJECT_OUTERVALUES", 1..=1,
            Strict(arrays::object_values),
            ["Their values, in that order.", r#"{"b": 1, "a": 2}"#, "[2,1]"]),
        entry("OBJECT_LENGTH(object)", "", 1..=1,
            Strict(|a| Some(value::object(a.value(0)?)?.len().into())),
            ["How many fields it has.", r#"{"a": NULL}"#, "1"]),
    ]),
    ("Types", &[
        entry("TYPE(value)", "TYPE_NAME TYPENAME", 1..=1,
            Lenient(|all, _| known(Some(types::name(all.first()?.as_deref())))),
            ["`missing`, `null`, `boolean`, `number`, `string`, `array` or `object`. For BSON: `binary`, `objectid`, `date`, `timestamp` or `other`.", "MISSING", r#""missing""#]),
        entry("IS_ARRAY(value)", "ISARRAY", 1..=1,
            Strict(|a| types::is(a, Kind::Array)),
            ["Whether it is an array. Null gives null, here and below.", "[]", "true"]),
        entry("IS_BOOLEAN(value)", "ISBOOLEAN IS_BOOL ISBOOL", 1..=1,
            Strict(|a| types::is(a, Kind::Boolean)),
            ["Whether it is true or false.", "1", "false"]),
        entry("IS_NUMBER(value)", "ISNUMBER IS_NUM ISNUM", 1..=1,
            Strict(|a| types::is(a, Kind::Number)),
            ["Whether it is a number.", r#""1""#, "false"]),
        entry("IS_STRING(value)", "ISSTRING IS_STR ISSTR", 1..=1,
            Strict(|a| types::is(a, Kind::String)),
            ["Whether it is text.", r#""1""#, "true"]),
        entry("IS_OBJECT(value)", "ISOBJECT IS_OBJ ISOBJ", 1..=1,
            Strict(|a| types::is(a, Kind::Object)),
            ["Whether it is an object, which a date is not.", "{}", "true"]),
        entry("TO_ARRAY(value)", "TOARRAY", 1..=1,
            Strict(types::to_array),
            ["An array as it is, and anything else inside one.", "1", "[1]"]),
        entry("TO_BOOLEAN(value)", "TOBOOLEAN TO_BOOL TOBOOL", 1..=1,
            Strict(types::to_boolean),
            ["False for false, 0, NaN and what is empty.", r#""false""#, "true"]),
        entry("TO_NUMBER(value)", "TONUMBER TO_NUM TONUM", 1..=1,
            Strict(types::to_number),
            ["The number that text spells, or 1 or 0 for true or false.", r#""1.5""#, "1.5"]),
        entry("TO_STRING(value)", "TOSTRING TO_STR TOSTR", 1..=1,
            Strict(types::to_string),
            ["A number, boolean, date or ObjectId as text.", "2.0", r#""2""#]),
    ]),
    ("Time", &[
        entry("NOW_MILLIS()", "", 0..=0,
            Clock,
            ["When the statement started, in milliseconds since 1970, by the clock of the process that runs it.", "", "1580472000000"]),
        entry("NOW_STR([format])", "NOW_LOCAL", 0..=1,
            Clock,
            ["The same as text, in UTC.", "", r#""2020-01-31T12:00:00Z""#]),
        entry("STR_TO_MILLIS(time)", "MILLIS", 1..=1,
            Strict(dates::to_millis),
            ["A BSON date or ISO 8601 text, in milliseconds since 1970. Text without a zone is in UTC.", r#""1970-01-02""#, "86400000"]),
        entry("MILLIS_TO_UTC(millis [, format])", "", 1..=2,
            Strict(dates::to_text),
            ["As RFC 3339 text. A format is an example: a date, a time or both, with or without a zone.", r#"86400000, "1111-11-11""#, r#""1970-01-02""#]),
    ]),
];

#[cfg(test)]
mod tests {
    use std::{fmt::Write, fs, path::Path};

    use super::*;
    use crate::query::{Parameters, Query, Row};

    const HEADING: &str = "## Text\n";

    #[test]
    fn every_example_gives_its_result_under_every_name() {
        for function in Builtin::all() {
            let [_, arguments, result] = function.manual;
            for name in function.aliases.split_whitespace().chain([function.name()]) {
                let query: Query = format!("SELECT RAW {name}({arguments})").parse().unwrap();
                let query =
                    query.bind(&Parameters::new()).unwrap().started_at(1_580_472_000_000).unwrap();
                let row = Row::of_fields(&Value::Null).project(&query.projection).unwrap();
                assert_eq!(row.to_string(), result, "{name}");
            }
        }
    }

    /// With `LOCKSTEAD_WRITE_MANUAL` set, this brings the page up to date.
    #[test]
    fn the_manual_lists_the_table() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/functions.md");
        let old = fs::read_to_string(&path).unwrap();
        let mut page = old.split(HEADING).next().unwrap().trim_end().to_owned() + "\n";
        for (heading, functions) in SECTIONS {
            write!(page, "\n## {heading}\n\n| Function | Gives | Example |\n|---|---|---|\n")
                .unwrap();
            for function @ Builtin { signature, aliases, manual, .. } in *functions {
                let [gives, arguments, result] = manual;
                let names: Vec<_> =
                    aliases.split_whitespace().map(|alias| format!("`{alias}`")).collect();
                let also = if names.is_empty() {
                    String::new()
                } else {
                    format!(" Also {}.", names.join(", "))
                };
                let example = format!("`{}({arguments})` is `{result}`", function.name());
                writeln!(page, "| `{signature}` | {gives}{also} | {example} |").unwrap();
            }
        }
        if std::env::var_os("LOCKSTEAD_WRITE_MANUAL").is_some() {
            fs::write(&path, &page).unwrap();
        } else {
            assert!(
                old == page,
                "docs/functions.md is out of date; run this test with LOCKSTEAD_WRITE_MANUAL=1"
            );
        }
    }
}
