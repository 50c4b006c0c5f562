//! The output of `#[derive(Document)]`.

use std::hash::{DefaultHasher, Hash, Hasher};

use lockstead_core::IndexField;
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{DeriveInput, Result, Visibility};

use crate::{
    declaration::{Declaration, Index, Path, Tag},
    fields::check_path,
};

/// `place` is where the struct is in the source, which keeps apart identical ones in one crate.
pub(crate) fn expand(tokens: TokenStream, place: &str) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(tokens)?;
    let declaration = Declaration::parse(&input)?;
    let ident = &input.ident;
    let collection = declaration.collection.as_str();
    let key = declaration.key();
    let key_ident = &key.ident;
    let key_name = &key.stored;
    let key_type = &key.original.ty;
    let paths = declaration.paths().filter(|path| !declaration.is_tag(&path.names[0]));
    let checks = paths.map(|path| check_path(ident, &path.names, path.span));
    let fields = declaration.structure.implement();
    let spec = spec(&declaration);
    let holds = declaration.structure.implement_holds();
    let relay = relay(&input, place);
    Ok(quote! {
        #[automatically_derived]
        impl ::lockstead::Document for #ident {
            type Key = #key_type;
            const COLLECTION: &'static str = #collection;
            const KEY_FIELD: &'static str = #key_name;

            fn key(&self) -> &Self::Key {
                &self.#key_ident
            }

            fn spec() -> ::lockstead::Result<::lockstead::schema::CollectionSpec> {
                #spec
            }
        }
        #fields
        #holds
        #(#checks)*
        #relay
    })
}

fn spec(declaration: &Declaration) -> TokenStream {
    let Declaration { collection, source, tag, lockable, indexes, public, .. } = declaration;
    let collection = collection.as_str();
    let source = source.iter().map(|source| source.as_str());
    let tag = tag.iter().map(|Tag { field, value, aliases, untagged }| {
        quote!(::lockstead::schema::TypeTag {
            field: #field.into(),
            value: #value.into(),
            aliases: ::std::vec![#(#aliases.into()),*],
            untagged: #untagged,
        })
    });
    let indexes = indexes.iter().map(|Index { name, paths, unique }| {
        let method = if *unique { quote!(unique_index) } else { quote!(index) };
        let paths = paths.iter().map(|path| {
            path.text().parse().map_or(path.text(), |field: IndexField| field.to_declaration())
        });
        quote!(.#method(#name, &[#(#paths),*])?)
    });
    let public = public.iter().map(Path::text);
    quote! {
        let mut spec = ::lockstead::schema::CollectionSpec::new(#collection.parse()?) #(#indexes)*;
        #(spec.source = #source.parse()?;)*
        #(spec.tag = ::core::option::Option::Some(#tag);)*
        #(spec.public.push(#public.parse()?);)*
        spec.lockable = #lockable;
        ::core::result::Result::Ok(spec)
    }
}

/// The macro with the struct's own name, through which `#[repository]` learns its fields.
fn relay(input: &DeriveInput, place: &str) -> TokenStream {
    let DeriveInput { vis, ident, .. } = input;
    // An exported macro lands in the crate's root, so its real name must be unique there.
    let mut hasher = DefaultHasher::new();
    (place, quote!(#input).to_string()).hash(&mut hasher);
    let name = format_ident!("__lockstead_document_{:016x}", hasher.finish());
    let export = matches!(vis, Visibility::Public(_)).then(|| quote!(#[macro_export]));
    quote! {
        #[doc(hidden)]
        #[allow(non_local_definitions, unused_macros)]
        #export
        macro_rules! #name {
            ($($repository:tt)*) => {
                ::lockstead::repository::generated::implement_repository! { #input $($repository)* }
            };
        }
        #[doc(hidden)]
        #[allow(unused_imports)]
        #vis use #name as #ident;
    }
}
