//! `include_model!`

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{LitStr, Token};

use crate::expansion::{Options, dependencies, excerpt, rust_file};

pub struct Input {
    file: LitStr,
    options: Options,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let (file, mut options) = (input.parse()?, Options::default());
        if input.parse::<Option<Token![,]>>()?.is_some() {
            options.read(input)?;
        }
        Ok(Self { file, options })
    }
}

pub fn expand(Input { file, options }: &Input) -> TokenStream {
    let path = rust_file(file.span()).with_file_name("").join(file.value());
    let expanded = shardwright_dsl::check_file(path).and_then(|model| {
        let (items, files) = (options.items(&model)?, dependencies(model.sources.paths()));
        Ok(quote!(#files #items))
    });
    expanded.unwrap_or_else(|errors| {
        let rendered = errors.render(false).into_iter();
        rendered.map(|text| excerpt(file.span(), &text)).collect()
    })
}
