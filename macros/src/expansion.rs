//! What `include_model!` and `model!` share: their options, and the way from a model to items.

use std::path::{Path, PathBuf};

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use shardwright_dsl::{Diagnostics, Model};
use syn::parse::ParseStream;
use syn::{Ident, Token};

#[derive(Default)]
pub struct Options {
    runtime: Option<syn::Path>,
    unfused: bool,
}

impl Options {
    /// Reads options that commas separate, up to the end of `input`.
    pub fn read(&mut self, input: ParseStream) -> syn::Result<()> {
        while !input.is_empty() {
            let place = input.span();
            match input.parse::<Ident>() {
                Ok(name) if name == "unfused" => self.unfused = true,
                Ok(name) if name == "runtime" => {
                    input.parse::<Token![=]>()?;
                    self.runtime = Some(syn::Path::parse_mod_style(input)?);
                }
                _ => return Err(syn::Error::new(place, "expected `unfused` or `runtime`")),
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(())
    }

    pub fn items(&self, model: &Model) -> Result<TokenStream, Diagnostics> {
        let runtime = self.runtime.clone().unwrap_or_else(crate::default_runtime);
        let runtime = runtime.to_token_stream().to_string().replace(' ', "");
        let mut rust = shardwright_codegen::rust(model, &runtime)?;
        if self.unfused {
            rust += &shardwright_codegen::unfused(model, &runtime)?;
        }
        Ok(rust.parse().expect("generated code is Rust"))
    }
}

/// The Rust file that a token stands in.
pub fn rust_file(token: Span) -> PathBuf {
    // An editor may not say which file it is expanding, and then the crate's root is the guess.
    token.unwrap().local_file().unwrap_or_else(|| {
        PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("src/lib.rs")
    })
}

/// Including a file is the stable way to tell cargo that the crate depends on it.
pub fn dependencies<'a>(files: impl Iterator<Item = &'a Path>) -> TokenStream {
    let absolute = |file| {
        std::path::absolute(file)
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    };
    let files = files.filter_map(absolute);
    quote!(#(const _: &[u8] = include_bytes!(#files);)*)
}

/// An error that shows a diagnostic's own excerpts, since rustc cannot point into a `.model` file.
pub fn excerpt(place: Span, rendered: &str) -> TokenStream {
    syn::Error::new(place, rendered.trim_start_matches("error: ")).into_compile_error()
}
