//! `#[derive(Layer)]`

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{DeriveInput, Error, Expr, Field, Ident, LitStr, PatType, Path, Type, parse_quote};

use crate::{default_runtime, inner_type, list, named_fields, shard};

pub fn expand(input: &DeriveInput) -> syn::Result<TokenStream> {
    let at = Ident::new("at", Span::mixed_site());
    let (mut runtime, mut parameters) = (default_runtime(), Vec::<PatType>::new());
    for attribute in input
        .attrs
        .iter()
        .filter(|attribute| attribute.path().is_ident("layer"))
    {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("runtime") {
                runtime = meta.value()?.parse()?;
            } else if meta.path.is_ident("args") {
                parameters = list(&meta)?;
            } else {
                return Err(meta.error("expected `args` or `runtime`"));
            }
            Ok(())
        })?;
    }
    let fields = named_fields(input, "Layer")?;
    let shards = shard::bindings(&input.attrs, &at)?;
    let (mut values, mut loaded) = (Vec::new(), Vec::new());
    for &field in &fields {
        let options = Options::parse(field)?;
        loaded.extend(options.value.is_none().then_some(field));
        let value = options.value(field, &at)?;
        let shards = shard::bindings(&field.attrs, &at)?;
        values.push(match shards.is_empty() {
            true => value,
            false => quote!({ #shards #value }),
        });
    }
    let listing = listing(input, &loaded, &runtime);
    let (name, names) = (
        &input.ident,
        Vec::from_iter(fields.iter().map(|field| &field.ident)),
    );
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #generics #name #arguments #bounds {
            /// Names this layer's weights below a place in the checkpoint.
            // `inner | inner` joins two axes, and a condition follows the branches of its model.
            #[allow(unused_variables, clippy::eq_op, clippy::nonminimal_bool, clippy::too_many_arguments)]
            pub fn load(#at: &#runtime::generated::Loader, #(#parameters),*) -> #runtime::generated::Result<Self> {
                #shards
                #(let #names = #values;)*
                ::core::result::Result::Ok(Self { #(#names),* })
            }
        }
        #listing
    })
}

/// Implements the trait `Layer`.
fn listing(input: &DeriveInput, loaded: &[&Field], runtime: &Path) -> TokenStream {
    let layer = quote!(#runtime::generated::Layer);
    let mut generics = input.generics.clone();
    for Field { ty, .. } in loaded {
        // Under `for`, a field without the trait is an error only where the listing is used.
        let bound = parse_quote!(for<'listed> #ty: #layer);
        generics.make_where_clause().predicates.push(bound);
    }
    let (generics, arguments, bounds) = generics.split_for_impl();
    let (name, names) = (&input.ident, loaded.iter().map(|field| &field.ident));
    let list = quote!(::std::vec::Vec<&#runtime::generated::Weight>);
    quote! {
        impl #generics #layer for #name #arguments #bounds {
            fn weights(&self) -> #list {
                <[#list]>::concat(&[#(#layer::weights(&self.#names)),*])
            }
        }
    }
}

#[derive(Default)]
struct Options {
    at: Option<LitStr>,
    aliases: Vec<LitStr>,
    args: Vec<Expr>,
    when: Option<Expr>,
    each: Option<Expr>,
    index: Option<Ident>,
    tied: Option<Expr>,
    wide: bool,
    transposed: bool,
    /// For generated code alone.
    stacked: Option<Vec<Expr>>,
    value: Option<Expr>,
}

impl Options {
    fn parse(field: &Field) -> syn::Result<Self> {
        let mut options = Options::default();
        for attribute in field
            .attrs
            .iter()
            .filter(|attribute| attribute.path().is_ident("layer"))
        {
            attribute.parse_nested_meta(|meta| {
                match meta
                    .path
                    .get_ident()
                    .map(Ident::to_string)
                    .unwrap_or_default()
                    .as_str()
                {
                    "at" => options.at = Some(meta.value()?.parse()?),
                    "alias" => options.aliases.push(meta.value()?.parse()?),
                    "args" => options.args = list(&meta)?,
                    "when" => options.when = Some(meta.value()?.parse()?),
                    "each" => options.each = Some(meta.value()?.parse()?),
                    "index" => options.index = Some(meta.value()?.parse()?),
                    "tied" => options.tied = Some(meta.value()?.parse()?),
                    "wide" => options.wide = true,
                    "transposed" => options.transposed = true,
                    "stacked" => options.stacked = Some(list(&meta)?),
                    "value" => options.value = Some(meta.value()?.parse()?),
                    _ => return Err(meta.error(
                        "expected `at`, `alias`, `args`, `when`, `each`, `index`, `tied`, `wide`, `transposed` or `value`",
                    )),
                }
                Ok(())
            })?;
        }
        match (&options.index, &options.each) {
            (Some(index), None) => Err(Error::new_spanned(index, "`index` needs `each`")),
            _ => Ok(options),
        }
    }

    fn value(self, field: &Field, at: &Ident) -> syn::Result<TokenStream> {
        let Options {
            args,
            when,
            each,
            tied,
            wide,
            ..
        } = &self;
        if let Some(value) = &self.value {
            let is_named = self.at.is_some() || !self.aliases.is_empty();
            let loads = is_named || !args.is_empty() || *wide || self.transposed;
            if loads || [when, each, tied].iter().any(|option| option.is_some()) {
                let cause = "a field with a `value` is not loaded, so it takes no other option";
                return Err(Error::new_spanned(value, cause));
            }
            return Ok(quote!(#value));
        }
        let ty = unwrap(&field.ty, when.is_some(), "when", "Option")?;
        let ty = unwrap(ty, each.is_some(), "each", "Vec")?;
        let name = field
            .ident
            .as_ref()
            .expect("the fields are named")
            .unraw()
            .to_string();
        let name = self.at.as_ref().map_or(name, LitStr::value);
        let index = self
            .index
            .clone()
            .unwrap_or_else(|| Ident::new("index", Span::mixed_site()));

        let place = match &self.aliases[..] {
            [] => quote!(child(#name)),
            aliases => quote!(child_among(&[#name, #(#aliases),*])),
        };
        let item = each.as_ref().map(|_| quote!(.child(#index)));
        let (tied, wide) = (tied.iter(), wide.then(|| quote!(.wide())));
        let transposed = self.transposed.then(|| quote!(.transposed()));
        let stacked = self
            .stacked
            .as_ref()
            .map(|place| quote!(.stacked(#(#place),*)));
        let mut value = quote! {
            <#ty>::load(&#at.#place #item, #(#args),*)? #transposed #stacked #(.tied(#tied))* #wide
        };
        if let Some(each) = each {
            let items = Ident::new("items", Span::mixed_site());
            value = quote!({
                let mut #items = ::std::vec::Vec::new();
                for #index in #each {
                    #items.push(#value);
                }
                #items
            });
        }
        if let Some(when) = when {
            value = quote!(if #when { ::core::option::Option::Some(#value) } else { ::core::option::Option::None });
        }
        Ok(value)
    }
}

/// The type inside `wrapper`, which a field has exactly if it has `option`.
fn unwrap<'a>(
    ty: &'a Type,
    has_option: bool,
    option: &str,
    wrapper: &str,
) -> syn::Result<&'a Type> {
    match (inner_type(ty, wrapper), has_option) {
        (Some(inner), true) => Ok(inner),
        (None, false) => Ok(ty),
        (Some(_), false) => Err(Error::new_spanned(
            ty,
            format!("a field of type `{wrapper}` needs `#[layer({option} = ..)]`"),
        )),
        (None, true) => Err(Error::new_spanned(
            ty,
            format!("`{option}` needs a field of type `{wrapper}`"),
        )),
    }
}
