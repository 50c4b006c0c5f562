//! The output of `#[repository(T)]`: the trait, and its implementation for `Repository<T>`.

mod arguments;
mod keywords;
mod method;
mod name;
mod statement;

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{
    DeriveInput, Error, ItemTrait, Path, Result, ReturnType, TraitItem, TraitItemFn,
    parse::{ParseStream, Parser},
    parse_quote,
};

use crate::declaration::Declaration;

/// Hands the trait to the macro that the document's derive defined.
pub(crate) fn forward(document: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let document: Path = syn::parse2(document).map_err(|_| {
        Error::new(Span::call_site(), "name the type of the documents: #[repository(Dataset)]")
    })?;
    let item: ItemTrait = syn::parse2(item)?;
    Ok(quote!(#document! { #item #document }))
}

/// Takes the struct, the trait, and the path to the struct from where the trait is.
pub(crate) fn expand(tokens: TokenStream) -> Result<TokenStream> {
    let parts = |input: ParseStream<'_>| Ok((input.parse()?, input.parse()?, input.parse()?));
    let (input, mut item, document): (DeriveInput, ItemTrait, Path) = parts.parse2(tokens)?;
    let declaration = Declaration::parse(&input)?;
    if !item.generics.params.is_empty() {
        return Err(Error::new_spanned(&item.generics, "a repository trait cannot be generic"));
    }
    let mut methods = Vec::new();
    for member in &mut item.items {
        let TraitItem::Fn(function) = member else {
            return Err(Error::new_spanned(member, "a repository trait has only methods"));
        };
        let mut queries = function.attrs.extract_if(.., |a| a.path().is_ident("query"));
        let query = queries.next();
        if let Some(second) = queries.last() {
            return Err(Error::new_spanned(second, "a method has one query"));
        }
        let body = match (&function.default, &query) {
            (None, _) => Some(method::body(&declaration, &document, &function.sig, query.as_ref())),
            (Some(_), None) => None,
            (Some(_), Some(query)) => {
                return Err(Error::new_spanned(query, "a method has a query or a body, not both"));
            }
        };
        make_send(function);
        // A faulty method is still implemented, so that its error is the only one.
        let body = body.map(|body| body.unwrap_or_else(failing_body));
        let conditions = function.attrs.iter().filter(|a| a.path().is_ident("cfg"));
        let signature = &function.sig;
        methods.extend(body.map(|body| quote!(#(#conditions)* #signature { #body })));
    }
    item.supertraits.push(parse_quote!(::core::marker::Sync));
    let name = &item.ident;
    Ok(quote! {
        #[allow(clippy::manual_async_fn)]
        #item
        #[automatically_derived]
        #[allow(clippy::manual_async_fn)]
        impl #name for ::lockstead::Repository<#document> {
            #(#methods)*
        }
    })
}

fn failing_body(error: Error) -> TokenStream {
    let error = error.into_compile_error();
    quote!(async { #error })
}

/// Spells out an `async fn`, so that generic callers too know that its future is `Send`.
fn make_send(function: &mut TraitItemFn) {
    if function.sig.asyncness.take().is_none() {
        return;
    }
    let output = match &function.sig.output {
        ReturnType::Default => quote!(()),
        ReturnType::Type(_, output) => quote!(#output),
    };
    function.sig.output =
        parse_quote!(-> impl ::core::future::Future<Output = #output> + ::core::marker::Send);
    if let Some(body) = &mut function.default {
        *body = parse_quote!({ async move #body });
    }
}
