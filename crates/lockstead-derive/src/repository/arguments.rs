//! Checking each argument's type against the field that the query compares it with.

use lockstead_core::query::{Expr, Function, Query};
use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{FnArg, Path, Signature, Type, spanned::Spanned};

use super::statement::{Form, Scope, Statement};
use crate::{
    declaration::Declaration,
    fields::{peel, probe_type},
};

/// A parameter that is compared with a field.
struct Use {
    parameter: String,
    path: Vec<String>,
    /// The variant of `Role` that says how.
    role: TokenStream,
}

/// Items that fail to compile if an argument's type is known not to suit its field.
pub(super) fn checks(
    declaration: &Declaration,
    document: &Path,
    signature: &Signature,
    statement: &Statement,
) -> Vec<TokenStream> {
    let Ok(mut query) = Query::parse_condition(declaration.collection.clone(), &statement.text)
    else {
        return Vec::new();
    };
    let mut uses = Vec::new();
    let _ = query.filter.as_mut().map(|filter| collect(filter, &mut Scope::default(), &mut uses));

    let generated = quote!(::lockstead::repository::generated);
    let check = |Use { parameter, path, role }: Use| {
        let parameter = statement.parameters.iter().find(|own| own.name == parameter)?;
        let FnArg::Typed(argument) = signature.inputs.get(parameter.argument + 1)? else {
            return None;
        };
        let inner = peel(&argument.ty).1;
        if matches!(parameter.form, Form::PatternIfText(_)) || !can_be_named(inner, signature) {
            return None;
        }
        // A macro sees only the struct's own fields.
        let own = declaration.structure.fields.iter().position(|field| path == [&*field.stored]);
        let is_same = own.map_or(
            quote!(true),
            |number| quote!(#generated::FieldProbe::<#document, #number, #inner>::IS_SAME),
        );
        let fault = format!(
            "the type of the argument `{}` does not suit the field `{}`",
            argument.pat.to_token_stream(),
            path.join(".")
        );
        let given = probe_type(&argument.ty);
        let field = quote!(<#document as ::lockstead::Fields>::SHAPE.type_at(&[#(#path),*]));
        let suits = quote!(#field.admits(#given, #generated::Role::#role, #is_same));
        Some(quote_spanned! {argument.ty.span()=>
            const _: () = {
                #[allow(unused_imports)]
                use #generated::{Different as _, Opaque as _};
                ::core::assert!(#suits, "{}", #fault);
            };
        })
    };
    uses.into_iter().filter_map(check).collect()
}

/// Whether a type means anything outside its method. One that does not is left unchecked.
fn can_be_named(ty: &Type, signature: &Signature) -> bool {
    fn is_plain(tokens: TokenStream) -> bool {
        tokens.into_iter().all(|token| match token {
            TokenTree::Group(group) => is_plain(group.stream()),
            TokenTree::Ident(word) => !["impl", "dyn", "Self"].iter().any(|own| word == own),
            TokenTree::Punct(mark) => mark.as_char() != '\'',
            TokenTree::Literal(_) => true,
        })
    }
    signature.generics.type_params().next().is_none() && is_plain(ty.to_token_stream())
}

fn collect(expr: &mut Expr, scope: &mut Scope, uses: &mut Vec<Use>) -> lockstead_core::Result<()> {
    let mut note = |subject: &Expr, operand: &Expr, role: TokenStream| {
        if let (Some(path), Expr::Parameter(name)) =
            (scope.path(unfolded(subject)), unfolded(operand))
            && !path.is_empty()
        {
            uses.push(Use { parameter: name.clone(), path, role });
        }
    };
    let is_element = |subject: &Expr| {
        matches!(unfolded(subject), Expr::Variable(_) | Expr::Call(Function::Element, _))
    };
    let value = |subject: &Expr| if is_element(subject) { quote!(Element) } else { quote!(Value) };
    match &*expr {
        Expr::Compare(_, left, right) => {
            note(left, right, value(left));
            note(right, left, value(right));
        }
        Expr::Call(function, arguments) => match (function, arguments.as_slice()) {
            (Function::Between, [subject, ends @ ..]) => {
                ends.iter().for_each(|end| note(subject, end, value(subject)));
            }
            (Function::In, [left, right]) => {
                note(left, right, quote!(Values));
                note(right, left, quote!(Element));
            }
            (Function::ArrayContains, [array, wanted]) => note(array, wanted, quote!(Element)),
            (Function::Like, [subject, pattern]) => note(subject, pattern, quote!(Pattern)),
            _ => {}
        },
        _ => {}
    }
    scope.for_each_child(expr, |child, scope| collect(child, scope, uses))
}

/// What is inside `LOWER` or `UPPER`.
fn unfolded(expr: &Expr) -> &Expr {
    match expr {
        Expr::Call(Function::Lower | Function::Upper, arguments) => {
            arguments.first().unwrap_or(expr)
        }
        _ => expr,
    }
}
