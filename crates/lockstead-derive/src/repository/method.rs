//! The body of one repository method.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    Attribute, Error, FnArg, Ident, Pat, Path, ReceiverKind, Result, ReturnType, Signature, Type,
    ext::IdentExt, spanned::Spanned,
};

use super::{
    arguments, name,
    statement::{self, Form, Parameter, Statement, Verb},
};
use crate::{
    declaration::Declaration,
    fields::{check_path, last_segment},
};

/// `Repository`'s own methods, which a call would reach instead of a trait's of the same name.
const TAKEN: &str = "collection delete delete_at entry fenced find get get_and_lock \
    get_or_create_and_lock insert overwrite query replace save select try_update update upsert";

/// What a method returns inside its `Result`.
#[derive(Clone, Copy, PartialEq)]
enum Output {
    All,
    One,
    Page,
    Stream,
    Matches,
    Number,
    Flag,
    Nothing,
    /// Any other type, which is the one row of a projection.
    Other,
}

pub(super) fn body(
    declaration: &Declaration,
    document: &Path,
    signature: &Signature,
    query: Option<&Attribute>,
) -> Result<TokenStream> {
    let name = signature.ident.unraw().to_string();
    let refuse = |fault: &str| Error::new(signature.ident.span(), fault);
    if TAKEN.split_whitespace().any(|taken| taken == name) {
        return Err(refuse(&format!("`Repository` has its own `{name}`; choose another name")));
    }
    let receiver = match (signature.asyncness, signature.inputs.first()) {
        (Some(_), Some(FnArg::Receiver(receiver)))
            if matches!(receiver.kind, ReceiverKind::Reference(_, _, None)) =>
        {
            receiver.self_token
        }
        _ => return Err(refuse("a query is an `async fn` that takes `&self`")),
    };
    let (output, row) = output(signature)?;
    let mut arguments =
        signature.inputs.iter().skip(1).map(argument).collect::<Result<Vec<_>>>()?;
    let paging = if output == Output::Page {
        page_arguments(signature, &mut arguments)?
    } else {
        Vec::new()
    };

    let names: Vec<_> = arguments.iter().map(|ident| ident.unraw().to_string()).collect();
    let statement = match query {
        Some(query) => statement::parse(query, declaration, &names)?,
        None => name::parse(&name, declaration, names.len()).map_err(|fault| refuse(&fault))?,
    };
    if statement.verb.is_none() && (name.starts_with("delete_") || name.starts_with("remove_")) {
        return Err(refuse("this query would only read; to delete, write #[query(\"…\", delete)]"));
    }
    // Hygienic, so that it cannot hide an argument.
    let matches = Ident::new("matches", Span::mixed_site());
    let result = result(&statement, output, &matches, &paging).map_err(refuse)?;

    let generated = quote!(::lockstead::repository::generated);
    let values = statement.parameters.iter().map(|Parameter { name, argument, form }| {
        let ident = arguments[*argument];
        let label = &names[*argument];
        let (function, around) = match form {
            Form::Value => (quote!(value), None),
            Form::Pattern([a, b]) => (quote!(pattern), Some(quote!([#a, #b]))),
            Form::PatternIfText([a, b]) => (quote!(pattern_if_text), Some(quote!([#a, #b]))),
        };
        quote_spanned!(ident.span()=> (#name, #generated::#function(#label, &#ident, #around)))
    });
    let span = query.map_or(signature.ident.span(), Spanned::span);
    let checks = statement.paths.iter().map(|path| check_path(document, path, span));
    let checks = checks.chain(arguments::checks(declaration, document, signature, &statement));
    let text = &statement.text;
    let is_whole = statement.is_whole;
    let bind = match (statement.verb, output) {
        (Some(Verb::Mutate { .. }), _) => quote!(mutator),
        (Some(Verb::Project), _) => quote!(projected::<#row, _>),
        (_, Output::Number | Output::Flag | Output::Nothing) => quote!(matches::<#document, _>),
        _ => quote!(matches::<#row, _>),
    };
    // The arguments become values before the future exists, so that it is `Send` whatever they are.
    Ok(quote! {
        #(#checks)*
        static QUERY: #generated::Prepared = #generated::Prepared::new(#text, #is_whole);
        let #matches = QUERY.#bind(#receiver, [#(#values),*]);
        async move {
            let result = #result;
            ::core::result::Result::Ok(result)
        }
    })
}

/// The expression that runs the query.
fn result(
    statement: &Statement,
    output: Output,
    matches: &Ident,
    paging: &[&Ident],
) -> std::result::Result<TokenStream, &'static str> {
    use Verb::{Count, Delete, Exists, Find, Mutate, Project};
    Ok(match (statement.verb, output) {
        (None | Some(Find | Project), Output::Page) | (None | Some(Count), Output::Number)
            if statement.has_window =>
        {
            return Err("a query with a limit or an offset cannot be paged or counted");
        }
        (None | Some(Find | Project), Output::All) => quote!(#matches?.all().await?),
        (None | Some(Find | Project), Output::One) => quote!(#matches?.one().await?),
        (None | Some(Find | Project), Output::Page) => quote!(#matches?.page(#(#paging),*).await?),
        (None | Some(Find | Project), Output::Stream) => quote!(#matches?.stream().await?),
        (None | Some(Find), Output::Matches) => quote!(#matches?),
        (None | Some(Count), Output::Number) => quote!(#matches?.count().await?),
        (None | Some(Exists), Output::Flag) => quote!(#matches?.exists().await?),
        (Some(Delete), Output::Number) => quote!(#matches?.delete().await?),
        (Some(Delete), Output::Flag) => quote!(#matches?.delete().await? > 0),
        (Some(Delete), Output::Nothing) => quote!(#matches?.delete().await.map(|_| ())?),
        (Some(Project), Output::Number | Output::Flag | Output::Other) => {
            quote!(#matches?.single().await?)
        }
        (Some(Project), _) => {
            return Err("a projection returns its one row, or a Vec, Option, Page or Rows");
        }
        (Some(Mutate { .. }), Output::Number) => quote!(#matches?.run().await?.changed),
        (Some(Mutate { .. }), Output::Flag) => quote!(#matches?.run().await?.changed > 0),
        (Some(Mutate { .. }), Output::Nothing) => quote!(#matches?.run().await.map(|_| ())?),
        (Some(Mutate { has_returning: true }), Output::All) => {
            quote!(::lockstead::repository::generated::returned(#matches?).await?)
        }
        (Some(Mutate { .. }), _) => {
            return Err(
                "an UPDATE or a DELETE returns a `Result` of u64, bool or (), or with RETURNING of a Vec",
            );
        }
        (None, Output::Other) => return Err(RETURN_TYPES),
        (Some(Find), _) => return Err("a find returns a Vec, Option, Page, Rows or Matches"),
        (Some(Count), _) => return Err("a count returns `Result<u64>`"),
        (Some(Exists), _) => return Err("an exists returns `Result<bool>`"),
        (Some(Delete), _) => {
            return Err("a delete returns `Result<u64>`, `Result<bool>` or `Result<()>`");
        }
        (None, Output::Nothing) => return Err("only an update or a delete returns `Result<()>`"),
    })
}

const RETURN_TYPES: &str = "a query returns a `Result` of Vec<T>, Option<T>, Page<T>, Rows<T>, Matches<T>, u64, bool or ()";

/// What the method returns, and the type of its rows.
fn output(signature: &Signature) -> Result<(Output, &Type)> {
    let unknown = || Error::new(signature.ident.span(), RETURN_TYPES);
    let ReturnType::Type(_, result) = &signature.output else { return Err(unknown()) };
    let inner = last_segment(result).filter(|(name, _)| name.ends_with("Result"));
    let inner = inner.and_then(|(_, inner)| inner).ok_or_else(unknown)?;
    if matches!(inner, Type::Tuple(tuple) if tuple.elems.is_empty()) {
        return Ok((Output::Nothing, inner));
    }
    let (name, row) = last_segment(inner).unwrap_or_default();
    let output = match name.as_str() {
        "Vec" => Output::All,
        "Option" => Output::One,
        "Page" => Output::Page,
        "Rows" => Output::Stream,
        "Matches" => Output::Matches,
        "u64" => Output::Number,
        "bool" => Output::Flag,
        _ => return Ok((Output::Other, inner)),
    };
    Ok((output, row.unwrap_or(inner)))
}

fn argument(input: &FnArg) -> Result<&Ident> {
    if let FnArg::Typed(typed) = input
        && let Pat::Ident(pattern) = &*typed.pat
    {
        return Ok(&pattern.ident);
    }
    Err(Error::new_spanned(input, "an argument needs a plain name"))
}

/// Takes the size and the cursor off the end of the arguments.
fn page_arguments<'a>(
    signature: &Signature,
    arguments: &mut Vec<&'a Ident>,
) -> Result<Vec<&'a Ident>> {
    let types = signature.inputs.iter().rev().take(2).filter_map(|input| match input {
        FnArg::Typed(typed) => last_segment(&typed.ty).map(|(name, _)| name),
        FnArg::Receiver(_) => None,
    });
    if !types.eq(["Option", "usize"]) {
        let fault = "a method that returns a Page ends with `size: usize, cursor: Option<&str>`";
        return Err(Error::new(signature.ident.span(), fault));
    }
    Ok(arguments.split_off(arguments.len() - 2))
}
