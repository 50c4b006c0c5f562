//! Checking each argument's type against the field that the query compares it with.

use lockstead_core::query::{Expr, Function};
use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{FnArg, Path, Signature, Type, spanned::Spanned};

use super::statement::{self, Form, Scope, Statement};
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
    let Ok(mut parsed) = statement::parsed(&statement.text, statement.is_whole, declaration) else {
        return Vec::new();
    };
    let mut uses = Vec::new();
    Scope::visit(&mut parsed, &mut |expr, scope| collect(expr, scope, &mut uses));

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

fn collect(expr: &Expr, scope: &Scope, uses: &mut Vec<Use>) {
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
    match expr {
        Expr::Compare(_, left, right) => {
            note(left, right, value(left));
            note(right, left, value(right));
        }
        _ if let Some([array, wanted]) = expr.arguments_of("ARRAY_CONTAINS") => {
            note(array, wanted, quote!(Element))
        }
        _ if let Some([text, pattern]) = expr.arguments_of("REGEXP_LIKE") => {
            note(text, pattern, quote!(Pattern))
        }
        Expr::Call(function, arguments) => match (function, arguments.as_slice()) {
            (Function::Between, [subject, ends @ ..]) => {
                ends.iter().for_each(|end| note(subject, end, value(subject)));
            }
            (Function::In, [left, right]) => {
                note(left, right, quote!(Values));
                note(right, left, quote!(Element));
            }
            (Function::Like, [subject, pattern]) => note(subject, pattern, quote!(Pattern)),
            _ => {}
        },
        _ => {}
    }
}

/// What is inside `LOWER` or `UPPER`.
fn unfolded(expr: &Expr) -> &Expr {
    expr.arguments_of("LOWER").or(expr.arguments_of("UPPER")).and_then(<[_]>::first).unwrap_or(expr)
}
