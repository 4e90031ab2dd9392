//! Tokens as text, through prettyplease.
//!
//! Prettyplease cannot know that an attribute holds expressions, and spaces them badly. So such an
//! attribute is laid out as a call first, and passes through it as marked doc comments.

use proc_macro2::TokenStream;
use quote::quote;

/// No other doc comment starts with this, and string literals escape it.
const VERBATIM: &str = "\u{1}";

pub fn item(tokens: TokenStream) -> String {
    let file = syn::parse2(tokens).expect("generated items are Rust");
    let text = prettyplease::unparse(&file).replace(&format!("///{VERBATIM}"), "");
    text.lines()
        .flat_map(|line| [line.trim_end(), "\n"])
        .collect()
}

pub fn blank_line() -> TokenStream {
    verbatim("\n")
}

/// Lines that go before an item or a field just as they are.
pub fn verbatim(text: &str) -> TokenStream {
    let lines = text.lines().map(|line| format!("{VERBATIM}{line}"));
    quote!(#(#[doc = #lines])*)
}

/// `#[name(arguments)]`, or nothing if there are no arguments.
pub fn attribute(name: &str, arguments: &[TokenStream]) -> TokenStream {
    if arguments.is_empty() {
        return TokenStream::new();
    }
    let name = super::ident(name);
    let function = item(quote!(fn f() { #name(#(#arguments),*) }));
    let lines: Vec<_> = function
        .lines()
        .filter_map(|line| line.strip_prefix("    "))
        .collect();
    verbatim(&format!("#[{}]", lines.join("\n")))
}

pub fn doc(text: &str) -> TokenStream {
    let text = format!(" {text}");
    quote!(#[doc = #text])
}
