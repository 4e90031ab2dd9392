//! The procedural macros of shardwright.

mod config;
mod expansion;
mod include;
mod inline;
mod layer;
mod shard;

use proc_macro::TokenStream;
use syn::{Data, DeriveInput, Error, Field, Fields, Path, parse_macro_input, parse_quote};

/// Compiles a `.model` file into the items of the module that it stands in, among them
/// `pub static ARCHITECTURE`.
///
/// The path is relative to the Rust file, as that of `include_str!` is. The crate is rebuilt when
/// the file or one of its imports changes. Options follow the path:
///
/// | Option | Meaning |
/// | --- | --- |
/// | `unfused` | Adds `pub mod unfused`: the same items with no fusion, to test against. |
/// | `runtime = path` | The crate that the code calls in place of `::shardwright`. |
#[proc_macro]
pub fn include_model(input: TokenStream) -> TokenStream {
    include::expand(&parse_macro_input!(input)).into()
}

/// Like [`include_model!`], with the model's text in place of its path. Errors point at its tokens.
///
/// Imports are relative to the Rust file. Options come first, as in `#![unfused]`.
#[proc_macro]
pub fn model(input: TokenStream) -> TokenStream {
    inline::expand(parse_macro_input!(input)).into()
}

/// Adds `load(&ConfigFile)`, which reads each field from the key of its name in `config.json`.
///
/// | Where | `#[config(..)]` | Meaning |
/// | --- | --- | --- |
/// | field | `key = "name"` | Reads another key. `a.b` is a nested one. |
/// | field | `alias = "name"` | A further key to try. The first that is present wins. |
/// | field | `default = value` | For an absent or null key. It may use earlier fields by name. |
/// | field | `null = value` | For a null key, in place of the default. |
/// | field | `base = value` | For a `Rope`: its base, unless `rope_parameters` has one. |
/// | field | `one_of("a", "b")` | Refuses any other string, also in a `Vec`. |
/// | struct | `require(condition, "text")` | Refuses a config for which it does not hold. |
/// | struct | `runtime = path` | As for `include_model!`. |
///
/// A field of type `Option` may be absent. A null makes it `None`, whatever its default.
#[proc_macro_derive(Config, attributes(config))]
pub fn derive_config(input: TokenStream) -> TokenStream {
    config::expand(&parse_macro_input!(input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Adds `load(&Loader, ..)`, which calls each field's own `load` at the field's name.
///
/// | Where | `#[layer(..)]` | Meaning |
/// | --- | --- | --- |
/// | struct | `args(name: Type, ..)` | Further parameters of `load`. |
/// | struct | `runtime = path` | As for `include_model!`. |
/// | field | `at = "a.b"` | Its name in the checkpoint. |
/// | field | `alias = "c"` | A further name to try. |
/// | field | `args(value, ..)` | Further arguments for its `load`. |
/// | field | `when = condition` | For an `Option`: whether it is there. |
/// | field | `each = range`, `index = i` | For a `Vec`: an item for each number, under that name. |
/// | field | `tied = embedding` | For a `Linear`: an `Option<&Embedding>` whose table it reads. |
/// | field | `wide` | For a `Weight`: keeps it in f32. |
/// | field | `transposed` | For a `Linear`: its weight is stored `[from, to]`. |
/// | field | `value = value` | Stores this, and loads nothing. |
///
/// Expressions may use the parameters and the earlier fields by name, and `?`.
///
/// `#[shard(..)]` names parameters or earlier fields of type `Axis`. On the struct it applies to
/// every field, and on a field to that one alone.
///
/// | `#[shard(..)]` | Meaning |
/// | --- | --- |
/// | `tp(a)`, `tp(outer, inner)` | Each tensor-parallel rank holds a run of this axis, or of these nested ones. |
/// | `replicated(a, ..)` | Every rank holds these axes whole. |
///
/// It also implements the trait `Layer`, which lists the weights.
#[proc_macro_derive(Layer, attributes(layer, shard))]
pub fn derive_layer(input: TokenStream) -> TokenStream {
    layer::expand(&parse_macro_input!(input))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn default_runtime() -> Path {
    parse_quote!(::shardwright)
}

fn named_fields<'a>(input: &'a DeriveInput, derive: &str) -> syn::Result<Vec<&'a Field>> {
    match &input.data {
        Data::Struct(data) if let Fields::Named(fields) = &data.fields => {
            Ok(fields.named.iter().collect())
        }
        _ => Err(Error::new_spanned(
            &input.ident,
            format!("`{derive}` needs a struct with named fields"),
        )),
    }
}

/// The `T` in `wrapper<T>`.
fn inner_type<'a>(ty: &'a syn::Type, wrapper: &str) -> Option<&'a syn::Type> {
    if let syn::Type::Path(path) = ty
        && let Some(last) = path
            .path
            .segments
            .last()
            .filter(|last| last.ident == wrapper)
        && let syn::PathArguments::AngleBracketed(generics) = &last.arguments
        && let Some(syn::GenericArgument::Type(inner)) = generics.args.first()
    {
        return Some(inner);
    }
    None
}

/// The items of `name(a, b, ..)` in an attribute.
fn list<T: syn::parse::Parse>(meta: &syn::meta::ParseNestedMeta) -> syn::Result<Vec<T>> {
    let content;
    syn::parenthesized!(content in meta.input);
    Ok(content
        .parse_terminated(T::parse, syn::Token![,])?
        .into_iter()
        .collect())
}
