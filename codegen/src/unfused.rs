//! A model's twin in which each operation runs by itself, for testing fusion against.

use std::mem;

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use shardwright_dsl::graph::Fusion;
use shardwright_dsl::{Diagnostics, Model};

use crate::ir::Body;
use crate::{Pass, compile, emit, fuse};

/// The items of [`crate::rust`] with no fusion, as `pub mod unfused`, which stands beside them. Only
/// the last pass differs, so each block takes and returns what its fused twin does.
pub fn unfused(model: &Model, runtime: &str) -> Result<String, Diagnostics> {
    let mut program = compile(model, Pass::Shard)?;
    for function in program.functions.values_mut() {
        forbid_fusion(&mut function.body);
    }
    // No `@fuse` is left to break.
    fuse::run(&mut program, &mut Vec::new());
    let items = emit::emit(&program, runtime).parse();
    let items = one_module_down(items.expect("generated code is Rust"));
    Ok(prettyplease::unparse(&syn::parse_quote! {
        /// The same model, with each operation by itself.
        #[allow(dead_code)]
        pub mod unfused { #items }
    }))
}

/// Turns `super::Name`, the type of an `extern` block, into `super::super::Name`. The items of
/// an inner module stay as they are.
fn one_module_down(items: TokenStream) -> TokenStream {
    let mut is_module = false;
    let moved = items.into_iter().map(|token| match token {
        TokenTree::Ident(ident) if ident == "super" => quote!(super::super),
        TokenTree::Ident(ident) => {
            is_module |= ident == "mod";
            quote!(#ident)
        }
        TokenTree::Group(group) if !mem::take(&mut is_module) => {
            Group::new(group.delimiter(), one_module_down(group.stream())).into_token_stream()
        }
        other => other.into(),
    });
    moved.collect()
}

fn forbid_fusion(body: &mut Body) {
    for statement in &mut body.statements {
        statement.origin.fusion = Fusion::Forbidden(statement.origin.span);
        statement.bodies.iter_mut().for_each(forbid_fusion);
    }
}
