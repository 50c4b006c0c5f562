//! The macros behind Lockstead's typed repositories. Use them through `lockstead`.
//!
//! A macro sees only the item that it is on, yet `#[repository(T)]` needs the fields of `T`. So the
//! derive also defines a macro named `T`, which is imported wherever the type is. The attribute
//! hands its trait to that, which hands both the struct and the trait to `implement_repository!`.

mod declaration;
mod document;
mod fields;
mod repository;
#[cfg(test)]
mod tests;

use proc_macro::{Span, TokenStream};

/// Makes a struct a document.
///
/// | On the struct, in `#[document(…)]` | Meaning |
/// |---|---|
/// | `collection = "beers"` | the name of its collection; required |
/// | `index(style, brewery.city, tags[])` | an index; `name = "…"` inside names it |
/// | `unique(sku)` | an index that allows each combination of values once |
/// | `public(name, brewery.city)` | what other services may read, besides the key |
/// | `lockable` | every writer takes a document's lock |
/// | `source = "_default"` | the physical collection, where types share one |
/// | `type = "com.example.Beer"` | the tag in `_class` that marks this type there |
/// | `type(value = "…", field = "…", aliases = ["…"], untagged)` | the same in full |
///
/// On a field, `#[document(key)]` marks the key and `#[document(public)]` a public field.
#[proc_macro_derive(Document, attributes(document))]
pub fn derive_document(input: TokenStream) -> TokenStream {
    let site = Span::call_site();
    let place = format!("{}:{}:{}", site.file(), site.line(), site.column());
    finish(document::expand(input.into(), &place))
}

/// Lets paths into a nested or flattened struct be checked at compile time, and tells a save of its
/// serde aliases.
#[proc_macro_derive(Fields)]
pub fn derive_fields(input: TokenStream) -> TokenStream {
    finish(syn::parse(input).and_then(|input| Ok(fields::Struct::parse(&input)?.implement())))
}

/// Implements a trait of queries for `Repository<T>`: `#[repository(T)]`.
///
/// A method's query comes from its name, such as `find_by_status_order_by_created_desc`, or from
/// `#[query("status = $1")]`. `docs/repositories.md` lists the keywords and return types.
#[proc_macro_attribute]
pub fn repository(document: TokenStream, item: TokenStream) -> TokenStream {
    finish(repository::forward(document.into(), item.into()))
}

#[doc(hidden)]
#[proc_macro]
pub fn implement_repository(input: TokenStream) -> TokenStream {
    finish(repository::expand(input.into()))
}

fn finish(expansion: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    expansion.unwrap_or_else(syn::Error::into_compile_error).into()
}
