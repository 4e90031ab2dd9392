//! `#[derive(Config)]`

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{DeriveInput, Expr, Field, Ident, LitStr};

use crate::{default_runtime, inner_type, list, named_fields};

pub fn expand(input: &DeriveInput) -> syn::Result<TokenStream> {
    let file = Ident::new("file", Span::mixed_site());
    let (mut runtime, mut requirements) = (default_runtime(), Vec::new());
    for attribute in input
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("config"))
    {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("runtime") {
                runtime = meta.value()?.parse()?;
            } else if meta.path.is_ident("require") {
                let [holds, text] = &list::<Expr>(&meta)?[..] else {
                    return Err(meta.error("expected `require(condition, \"text\")`"));
                };
                requirements.push(quote!(#file.ensure(#holds, #text)?;));
            } else {
                return Err(meta.error("expected `require` or `runtime`"));
            }
            Ok(())
        })?;
    }
    let fields = named_fields(input, "Config")?;
    let reads = fields
        .iter()
        .map(|field| read(field, &file))
        .collect::<syn::Result<Vec<_>>>()?;
    let (name, names) = (&input.ident, fields.iter().map(|field| &field.ident));
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #generics #name #arguments #bounds {
            /// Reads and checks the keys.
            #[allow(unused_variables)]
            pub fn load(#file: &#runtime::generated::ConfigFile) -> #runtime::generated::Result<Self> {
                #(#reads)*
                #(#requirements)*
                ::core::result::Result::Ok(Self { #(#names),* })
            }
        }
    })
}

/// Binds a variable of the field's name.
fn read(field: &Field, file: &Ident) -> syn::Result<TokenStream> {
    let (name, ty) = (
        field.ident.as_ref().expect("the fields are named"),
        &field.ty,
    );
    let mut key = name.unraw().to_string().into_token_stream();
    let (mut default, mut choices) = (None::<Expr>, None::<Vec<LitStr>>);
    for attribute in field
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("config"))
    {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("key") {
                key = meta.value()?.parse::<LitStr>()?.into_token_stream();
            } else if meta.path.is_ident("default") {
                default = Some(meta.value()?.parse()?);
            } else if meta.path.is_ident("one_of") {
                choices = Some(list(&meta)?);
            } else {
                return Err(meta.error("expected `key`, `default` or `one_of`"));
            }
            Ok(())
        })?;
    }
    let found = Ident::new("found", Span::mixed_site());
    let value = match (inner_type(ty, "Option"), default) {
        (Some(_), Some(default)) => {
            return Err(syn::Error::new_spanned(
                default,
                "an `Option` has no default",
            ));
        }
        (Some(_), None) => quote!(#file.get(#key)?),
        (None, None) => quote!(#file.require(#key)?),
        (None, Some(default)) => quote! {
            match #file.get(#key)? {
                ::core::option::Option::Some(#found) => #found,
                ::core::option::Option::None => #default,
            }
        },
    };
    let check = choices.map(|choices| {
        let is_many = inner_type(ty, "Vec").or(inner_type(ty, "Option")).is_some();
        let values = if is_many {
            quote!(#name.iter())
        } else {
            quote!([&#name])
        };
        quote!(for #found in #values { #file.one_of(#key, #found, &[#(#choices),*])?; })
    });
    Ok(quote!(let #name: #ty = #value; #check))
}
