//! `include_model!`

use std::path::PathBuf;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use shardwright_dsl::{Diagnostics, Sources};
use syn::parse::{Parse, ParseStream};
use syn::{Error, LitStr, Path, Token};

syn::custom_keyword!(runtime);

pub struct Input {
    file: LitStr,
    runtime: Path,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let mut parsed = Input {
            file: input.parse()?,
            runtime: crate::default_runtime(),
        };
        if input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            input.parse::<runtime>()?;
            input.parse::<Token![=]>()?;
            parsed.runtime = Path::parse_mod_style(input)?;
            input.parse::<Option<Token![,]>>()?;
        }
        Ok(parsed)
    }
}

pub fn expand(input: &Input) -> TokenStream {
    let runtime = input.runtime.to_token_stream().to_string().replace(' ', "");
    let compiled = shardwright_dsl::check_file(path(&input.file))
        .and_then(|model| Ok((shardwright_codegen::rust(&model, &runtime)?, model.sources)));
    match compiled {
        Ok((rust, sources)) => {
            let items: TokenStream = rust.parse().expect("generated code is Rust");
            let dependencies = dependencies(&sources);
            quote!(#dependencies #items)
        }
        Err(errors) => report(&input.file, &errors),
    }
}

fn path(file: &LitStr) -> PathBuf {
    // An editor may not say which file it is expanding, and then the crate's sources are the guess.
    let folder = match file.span().unwrap().local_file() {
        Some(rust) => rust.with_file_name(""),
        None => {
            PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("src")
        }
    };
    folder.join(file.value())
}

/// Including a file is the stable way to tell cargo that the crate depends on it.
fn dependencies(sources: &Sources) -> TokenStream {
    let paths = sources.paths().filter_map(|path| {
        std::path::absolute(path)
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    });
    quote!(#(const _: &[u8] = include_bytes!(#paths);)*)
}

fn report(file: &LitStr, errors: &Diagnostics) -> TokenStream {
    let error = |text: &String| {
        Error::new(file.span(), text.trim_start_matches("error: ")).into_compile_error()
    };
    errors.render(false).iter().map(error).collect()
}
