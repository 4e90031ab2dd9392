//! `#[shard(..)]`, on a struct with `#[derive(Layer)]` or on one of its fields.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Attribute, Error, Ident};

use crate::list;

/// Statements that rebind each named axis to the run of it that the rank holds.
pub fn bindings(attributes: &[Attribute], at: &Ident) -> syn::Result<TokenStream> {
    let (mut bindings, mut named) = (TokenStream::new(), Vec::new());
    for attribute in attributes.iter().filter(|it| it.path().is_ident("shard")) {
        attribute.parse_nested_meta(|meta| {
            let splits = meta.path.is_ident("tp");
            let is_known = splits || meta.path.is_ident("replicated");
            if !is_known || !meta.input.peek(syn::token::Paren) {
                return Err(meta.error("expected `tp(axis, ..)` or `replicated(axis, ..)`"));
            }
            let axes = list::<Ident>(&meta)?;
            if axes.is_empty() {
                return Err(meta.error("expected at least one axis"));
            }
            for axis in &axes {
                if named.contains(axis) {
                    let cause = format!("the axis `{axis}` is named twice");
                    return Err(Error::new_spanned(axis, cause));
                }
                named.push(axis.clone());
            }
            bindings.extend(quote!(#(let #axes = #axes.replicated();)*));
            bindings.extend(splits.then(|| quote!(let [#(#axes),*] = #at.split([#(#axes),*])?;)));
            Ok(())
        })?;
    }
    Ok(bindings)
}
