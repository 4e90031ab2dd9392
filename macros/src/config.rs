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
    let mut aliases = Vec::<LitStr>::new();
    let (mut default, mut choices) = (None::<Expr>, None::<Vec<LitStr>>);
    let (mut null, mut base) = (None::<Expr>, None::<Expr>);
    for attribute in field
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("config"))
    {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("key") {
                key = meta.value()?.parse::<LitStr>()?.into_token_stream();
            } else if meta.path.is_ident("alias") {
                aliases.push(meta.value()?.parse()?);
            } else if meta.path.is_ident("default") {
                default = Some(meta.value()?.parse()?);
            } else if meta.path.is_ident("null") {
                null = Some(meta.value()?.parse()?);
            } else if meta.path.is_ident("base") {
                base = Some(meta.value()?.parse()?);
            } else if meta.path.is_ident("one_of") {
                choices = Some(list(&meta)?);
            } else {
                return Err(
                    meta.error("expected `key`, `alias`, `default`, `null`, `base` or `one_of`")
                );
            }
            Ok(())
        })?;
    }
    let [found, name_found] = ["found", "key"].map(|name| Ident::new(name, Span::mixed_site()));
    let optional = inner_type(ty, "Option");
    let stored = optional.unwrap_or(ty);
    let check = choices.map(|choices| {
        let values = match inner_type(stored, "Vec") {
            Some(_) => quote!(&#found),
            None => quote!([&#found]),
        };
        quote!(for #found in #values { #file.one_of(#name_found, #found, &[#(#choices),*])?; })
    });
    let none = quote!(::core::option::Option::None);
    let present = match (optional, base) {
        (Some(_), _) => quote!(::core::option::Option::Some(#found)),
        (None, Some(base)) => quote!(#found.with_base(#base)?),
        (None, None) => quote!(#found),
    };
    let null = match (null, optional.and(default.as_ref())) {
        (Some(null), _) => Some(null.into_token_stream()),
        (None, default) => default.map(|_| none.clone()),
    };
    let null = null.map(|null| quote!(#none if #file.is_null(&[#key, #(#aliases),*]) => #null,));
    let absent = match (default, optional) {
        (Some(default), _) => quote!(#default),
        (None, Some(_)) => none.clone(),
        (None, None) => {
            quote!(return ::core::result::Result::Err(#file.missing(#key, &[#(#aliases),*])))
        }
    };
    Ok(quote! {
        let #name: #ty = match #file.first::<#stored>(&[#key, #(#aliases),*])? {
            ::core::option::Option::Some((#name_found, #found)) => { #check #present }
            #null
            #none => #absent,
        };
    })
}
