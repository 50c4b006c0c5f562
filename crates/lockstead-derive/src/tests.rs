//! What the macros make of their input, and above all their errors.

use proc_macro2::TokenStream;
use quote::quote;

use crate::{document, repository};

fn beer(options: TokenStream) -> TokenStream {
    quote! {
        #[document(collection = "beers", #options)]
        #[serde(rename_all = "camelCase")]
        struct Beer {
            #[document(key, public)] id: String,
            name: String,
            brewed_at: DateTime,
            #[serde(rename = "kind")] r#type: Style,
            #[serde(skip)] cache: u8,
            tags: Vec<String>,
            brewery: Option<Brewery>,
            terms_and_conditions: String,
            logged_in: bool,
            salt: u8,
            pepper: u8,
            salt_and_pepper: u8,
            stock: u8,
            stock_in: u8,
        }
    }
}

fn derived(input: TokenStream) -> String {
    document::expand(input, "").map_or_else(|error| error.to_string(), |output| output.to_string())
}

fn implemented(method: &str) -> String {
    let beer = beer(quote!(index(brewery.zipCode)));
    let method = method.parse::<TokenStream>().unwrap();
    let output = repository::expand(quote!(#beer trait Beers { #method; } Beer)).unwrap();
    output.to_string().replace("\\\"", "\"").replace("\\'", "'")
}

#[track_caller]
fn assert_has(output: &str, phrase: &str) {
    assert!(output.contains(phrase), "expected {phrase:?} in {output}");
}

/// Checks the expansion of a find with this name and this many arguments.
#[track_caller]
fn assert_find(name: &str, arguments: usize, phrase: &str) {
    let arguments: String = (0..arguments).map(|n| format!(", a{n}: u8")).collect();
    assert_has(
        &implemented(&format!("async fn {name}(&self{arguments}) -> Result<Vec<Beer>>")),
        phrase,
    );
}

#[test]
fn a_declaration_uses_stored_names() {
    let output =
        derived(beer(quote!(index(brewed_at, tags[]), unique(name = "one", name, r#type))));
    assert_has(&output, r#"index ("by_brewedAt_tags_each" , & ["brewedAt" , "tags[]"])"#);
    assert_has(&output, r#"unique_index ("one" , & ["name" , "kind"])"#);
    assert!(!output.contains("public . push"), "the key is not a field of the body");
}

#[test]
fn a_faulty_declaration_says_what_to_do() {
    for (options, phrase) in [
        (quote!(index(nmae)), "`Beer` stores no field `nmae`; did you mean `name`?"),
        (quote!(public(brewry.city)), "did you mean `brewery`?"),
        (quote!(index(cache)), "serde skips it"),
        (quote!(index(id)), "the key is always indexed"),
        (quote!(index(name[])), "`name` is text"),
        (quote!(index(tags.x)), "`tags` is an array"),
        (quote!(index("brewery.city")), "without quotes"),
        (quote!(unique(tags[])), "a unique index has no array field"),
        (quote!(index(name), index(name)), "two indexes are named `by_name`"),
        (quote!(public(tags[])), "public whole or not at all"),
        (quote!(lockabel), "did you mean `lockable`?"),
        (quote!(source = "a b"), "not a valid collection name"),
        (quote!(type(untagged)), "needs `value"),
    ] {
        assert_has(&derived(beer(options)), phrase);
    }
}

#[test]
fn a_struct_that_cannot_be_stored_is_refused() {
    let key = quote!(#[document(key)] id: u8);
    for (item, phrase) in [
        (
            quote!(
                struct A {
                    id: u8,
                }
            ),
            "mark one field",
        ),
        (quote!(struct A { #key, #[document(key)] b: u8 }), "one key"),
        (quote!(struct A { #[serde(skip)] #key }), "cannot skip"),
        (quote!(struct A { #key, _id: u8 }), "`_id` is the key"),
        (quote!(struct A<T> { #key, b: T }), "cannot be generic"),
        (
            quote!(
                enum A {
                    B,
                }
            ),
            "named fields",
        ),
        (quote!(struct A { #key, #[serde(rename(serialize = "c"))] b: u8 }), "look for it as `b`"),
        (quote!(struct A { #key, #[serde(flatten)] #[document(public)] b: B }), "flattens it"),
        (
            quote!(#[serde(deny_unknown_fields)] #[document(type = "a")] struct A { #key }),
            "`_class`",
        ),
    ] {
        assert_has(&derived(quote!(#[document(collection = "a")] #item)), phrase);
    }
    assert_has(&derived(quote!(struct A { #key })), "name the collection");
}

#[test]
fn a_name_becomes_a_query() {
    for (name, arguments, text) in [
        (
            "find_by_name_and_type_order_by_brewed_at_desc",
            2,
            "`name` = $1 AND `kind` = $2 ORDER BY `brewedAt` DESC",
        ),
        (
            "find_by_salt_between_or_name_is_not_null",
            2,
            "`salt` BETWEEN $1 AND $2 OR `name` IS VALUED",
        ),
        ("find_top_3_by_brewery_zip_code", 1, "`brewery`.`zipCode` = $1 LIMIT 3"),
        ("find_all_order_by_salt_desc_name", 0, " ORDER BY `salt` DESC, `name`"),
        ("find_by_name_and_salt_all_ignore_case", 2, "LOWER(`name`) = LOWER($1) AND `salt` = $2"),
        (
            "find_by_terms_and_conditions_and_logged_in",
            2,
            "`termsAndConditions` = $1 AND `loggedIn` = $2",
        ),
        ("find_by_logged_in_in", 1, "`loggedIn` IN $1"),
        ("find_by_salt_and_pepper", 1, "`saltAndPepper` = $1"),
        ("find_by_salt_and_pepper", 2, "`salt` = $1 AND `pepper` = $2"),
    ] {
        assert_find(name, arguments, &format!("new (\"{text}\" , false)"));
    }
}

#[test]
fn a_faulty_name_suggests_the_nearest() {
    for (name, arguments, phrase) in [
        ("find_by_nmae_and_salt", 2, "`nmae` names no field of `Beer`; did you mean `name`?"),
        ("find_by_name_and_salt_greater_then", 2, "did you mean `salt_greater_than`?"),
        ("find_by_terms_and_conditons", 1, "did you mean `terms_and_conditions`?"),
        ("find_by_name_order_by_brewd_at_desc", 1, "did you mean `brewed_at_desc`?"),
        ("find_by_brewery_city", 1, "only if an index or `public` names it"),
        ("find_by_cache", 1, "`cache` names no field"),
        ("find_by_name_and", 1, "the name ends where a field"),
        ("fnid_by_name", 1, "did you mean `find`?"),
        ("find_frist_by_name", 1, "expected `_by_`"),
        ("find_by_salt_between", 1, "needs 2 arguments for its conditions, but has 1"),
        (
            "find_by_stock_in",
            1,
            r#"ambiguous: it reads as "`stock` IN $1" and as "`stockIn` = $1""#,
        ),
        ("count_by_name", 1, "a count returns `Result<u64>`"),
        ("find", 0, "has its own `find`"),
    ] {
        assert_find(name, arguments, phrase);
    }
}

#[test]
fn a_faulty_query_says_where_and_what() {
    for (text, phrase) in [
        ("nmae = $1", "`Beer` stores no field `nmae`; did you mean `name`?"),
        ("name = $1 ORDER BY brewed_at", "did you mean `brewedAt`"),
        ("ANY t IN tgas SATISFIES t = $1 END", "did you mean `tags`?"),
        ("tags.x = $1", "`tags` is an array"),
        ("name = = $1", "line 1, column 8"),
        ("name = $1 GROUP BY name", "expected the end of the statement"),
        ("SELECT nmae FROM beers WHERE name = $1", "did you mean `name`?"),
        ("name = $2", "no argument for $2"),
        ("name = $wnated", "did you mean `wanted`?"),
        ("name = 'a'", "does not use the argument `wanted`"),
        ("name = $1 AND brewedAt > {'$date': 'soon'}", "not valid Extended JSON"),
        (
            "ANY b IN brewery.sites SATISFIES b.zip = $1 END",
            r#"fault (& ["brewery" , "sites" , "zip"])"#,
        ),
    ] {
        let method =
            format!("#[query({text:?})] async fn f(&self, wanted: u8) -> Result<Vec<Beer>>");
        assert_has(&implemented(&method), phrase);
    }
}

#[test]
fn a_faulty_signature_says_what_is_expected() {
    for (method, phrase) in [
        ("fn find_all(&self) -> Result<Vec<Beer>>", "`async fn` that takes `&self`"),
        ("async fn find_all(&self) -> Vec<Beer>", "returns a `Result` of"),
        ("async fn find_all(&self) -> Result<Page<Beer>>", "ends with `size: usize"),
        (
            "async fn find_first(&self, n: usize, c: Option<&str>) -> Result<Page<Beer>>",
            "cannot be paged",
        ),
        ("#[query(\"salt > 1\")] async fn delete_salty(&self) -> Result<u64>", "would only read"),
    ] {
        assert_has(&implemented(method), phrase);
    }
}

#[test]
fn what_could_mean_two_things_is_refused() {
    let swapped = quote! {
        #[document(collection = "c", public(name))]
        struct C { #[document(key)] id: String, #[serde(rename = "secret")] name: u8, #[serde(rename = "name")] title: u8 }
    };
    assert_has(&derived(swapped), "another's in the store");
    let beer = beer(quote!());
    let twice = quote!(#beer trait Beers { #[query("a")] #[query("b")] async fn f(&self); } Beer);
    assert_has(&repository::expand(twice).unwrap_err().to_string(), "one query");
}
