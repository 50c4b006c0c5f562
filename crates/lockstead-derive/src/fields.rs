//! A struct's fields as serde stores them.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use serde_derive_internals::{
    Ctxt, Derive,
    ast::{self, Container, Data, Style},
    attr::TagType,
};
use syn::{DeriveInput, Error, GenericArgument, Ident, PathArguments, Result, Type, ext::IdentExt};

pub(crate) struct Struct {
    pub ident: Ident,
    pub fields: Vec<Field>,
    /// The field that `#[serde(tag = "…")]` adds.
    pub serde_tag: Option<String>,
    pub denies_unknown: bool,
}

pub(crate) struct Field {
    pub ident: Ident,
    pub stored: String,
    pub aliases: Vec<String>,
    pub storage: Storage,
    pub kind: Kind,
    /// Whether serde writes it exactly as its type does, and always reads and writes it.
    pub is_plain: bool,
    /// The type whose fields it or its elements have, unless serde is told to write it otherwise.
    inner: Option<Type>,
    pub original: syn::Field,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    Named,
    Flattened,
    Skipped,
}

/// What a type looks like from its spelling alone.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Text,
    Array,
    Unknown,
}

impl Struct {
    pub(crate) fn parse(input: &DeriveInput) -> Result<Self> {
        let refuse = |fault: &str| Err(Error::new(input.ident.span(), fault));
        let context = Ctxt::new();
        let container =
            Container::from_ast(&context, input, Derive::Serialize, &format_ident!("__private"));
        context.check()?;
        let Some(Container { attrs, data: Data::Struct(Style::Struct, fields), .. }) = container
        else {
            return refuse("this must be a struct with named fields");
        };
        if !input.generics.params.is_empty() {
            return refuse("a stored struct cannot be generic");
        }
        if attrs.transparent() || attrs.type_into().is_some() {
            return refuse(
                "with serde's `transparent` or `into`, the stored fields are not this struct's",
            );
        }
        Ok(Self {
            ident: input.ident.clone(),
            fields: fields.iter().map(|f| Field::parse(f, &input.ident)).collect::<Result<_>>()?,
            serde_tag: match attrs.tag() {
                TagType::Internal { tag } => Some(tag.clone()),
                _ => None,
            },
            denies_unknown: attrs.deny_unknown_fields(),
        })
    }

    pub(crate) fn with(&self, storage: Storage) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(move |field| field.storage == storage)
    }

    /// Tells `#[repository]` the type of each field, which may be out of its scope.
    pub(crate) fn implement_holds(&self) -> TokenStream {
        let ident = &self.ident;
        let holds = self.fields.iter().enumerate().filter_map(|(number, field)| {
            let inner = field.inner.as_ref()?;
            Some(quote! {
                #[automatically_derived]
                #[allow(private_bounds)]
                impl<__A: ?::core::marker::Sized> ::lockstead::repository::generated::Holds<#number, __A> for #ident
                where #inner: ::core::borrow::Borrow<__A> {}
            })
        });
        holds.collect()
    }

    /// The implementation of `lockstead::Fields`.
    pub(crate) fn implement(&self) -> TokenStream {
        let ident = &self.ident;
        let name = self.ident.to_string();
        let generated = quote!(::lockstead::repository::generated);
        let shape = |field: &Field| match &field.inner {
            Some(inner) => quote!(#generated::Probe::<#inner>::SHAPE),
            None => quote!(::core::option::Option::None),
        };
        let fields = self.with(Storage::Named).map(|field| {
            let Field { stored, aliases, .. } = field;
            let shape = shape(field);
            let rust_name = field.name();
            let stored_as = match field.inner {
                Some(_) => probe_type(&field.original.ty),
                None => quote!(#generated::Type::ANY),
            };
            quote!(#generated::Field {
                name: #stored, rust_name: #rust_name, stored_as: #stored_as, aliases: &[#(#aliases),*], shape: #shape
            })
        });
        let tag = self.serde_tag.iter().map(|tag| {
            quote!(#generated::Field {
                name: #tag, rust_name: #tag, stored_as: #generated::Type::ANY, aliases: &[], shape: ::core::option::Option::None
            })
        });
        let fields = fields.chain(tag);
        let flattened = self.with(Storage::Flattened).map(shape);
        quote! {
            #[automatically_derived]
            impl ::lockstead::Fields for #ident {
                const SHAPE: &'static #generated::Shape = {
                    #[allow(unused_imports)]
                    use #generated::Opaque as _;
                    &#generated::Shape { name: #name, fields: &[#(#fields),*], flattened: &[#(#flattened),*] }
                };
            }
        }
    }
}

/// An item that fails to compile, at `span`, if `path` is known to lead nowhere in `document`.
pub(crate) fn check_path(
    document: &impl quote::ToTokens,
    path: &[String],
    span: Span,
) -> TokenStream {
    let fault = quote!(<#document as ::lockstead::Fields>::SHAPE.fault(&[#(#path),*]));
    quote_spanned! {span=>
        #[allow(clippy::panic)]
        const _: () = if let ::core::option::Option::Some(fault) = #fault {
            ::core::panic!("{}", fault.as_str())
        };
    }
}

impl Field {
    fn parse(field: &ast::Field<'_>, owner: &Ident) -> Result<Self> {
        let attrs = &field.attrs;
        let original = field.original;
        let refuse = |fault: &str| Error::new_spanned(&original.ident, fault);
        let stored = attrs.name().serialize_name().value.clone();
        let read_as = &attrs.name().deserialize_name().value;
        let mut aliases: Vec<_> = attrs.aliases().iter().map(|name| name.value.clone()).collect();
        let is_two_way = !attrs.skip_serializing() && !attrs.skip_deserializing();
        if is_two_way && stored != *read_as && !aliases.contains(&stored) {
            return Err(refuse(&format!(
                "serde would write this field as `{stored}` and look for it as `{read_as}`"
            )));
        }
        aliases.retain(|alias| *alias != stored);
        let is_converted = attrs.serialize_with().is_some() || attrs.deserialize_with().is_some();
        let (kind, inner) = peel(field.ty);
        // A constant cannot contain itself.
        let is_recursive =
            last_segment(inner).is_some_and(|(name, _)| *owner == name || name == "Self");
        Ok(Self {
            ident: original.ident.clone().ok_or_else(|| refuse("this field needs a name"))?,
            stored,
            aliases,
            storage: match (attrs.skip_serializing() && attrs.skip_deserializing(), attrs.flatten())
            {
                (true, _) => Storage::Skipped,
                (_, true) => Storage::Flattened,
                _ => Storage::Named,
            },
            kind: if is_converted { Kind::Unknown } else { kind },
            is_plain: is_two_way && !is_converted && !attrs.flatten(),
            inner: (!is_converted && !is_recursive).then(|| inner.clone()),
            original: original.clone(),
        })
    }

    /// Its name in Rust, without `r#`.
    pub(crate) fn name(&self) -> String {
        self.ident.unraw().to_string()
    }
}

/// A constant for what a type is stored as. It needs the trait `Opaque` in scope.
pub(crate) fn probe_type(ty: &Type) -> TokenStream {
    let (kind, inner) = peel(ty);
    let list = (kind == Kind::Array).then(|| quote!(.list()));
    quote!(::lockstead::repository::generated::Probe::<#inner>::TYPE #list)
}

/// The kind of a type, and the type inside its options, pointers and arrays.
pub(crate) fn peel(ty: &Type) -> (Kind, &Type) {
    if let Type::Reference(syn::TypeReference { elem, .. })
    | Type::Group(syn::TypeGroup { elem, .. }) = ty
    {
        return peel(elem);
    }
    if let Type::Array(syn::TypeArray { elem, .. }) | Type::Slice(syn::TypeSlice { elem, .. }) = ty
    {
        return (Kind::Array, peel(elem).1);
    }
    let Some((name, argument)) = last_segment(ty) else { return (Kind::Unknown, ty) };
    match (name.as_str(), argument) {
        ("String" | "str", _) => (Kind::Text, ty),
        ("Option" | "Box" | "Arc" | "Rc" | "Cow", Some(inner)) => peel(inner),
        ("Vec" | "VecDeque" | "BTreeSet" | "HashSet", Some(inner)) => (Kind::Array, peel(inner).1),
        _ => (Kind::Unknown, ty),
    }
}

/// `Vec` and `T`, of `std::vec::Vec<T>`.
pub(crate) fn last_segment(ty: &Type) -> Option<(String, Option<&Type>)> {
    let segment = match ty {
        Type::Group(group) => return last_segment(&group.elem),
        Type::Path(path) => path.path.segments.last()?,
        _ => return None,
    };
    let argument = match &segment.arguments {
        PathArguments::AngleBracketed(list) => {
            list.args.iter().find_map(|argument| match argument {
                GenericArgument::Type(ty) => Some(ty),
                _ => None,
            })
        }
        _ => None,
    };
    Some((segment.ident.to_string(), argument))
}
