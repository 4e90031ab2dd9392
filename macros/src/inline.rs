//! `model!`: the tokens become the text of a model, and places in that text become tokens again.

use std::mem;
use std::ops::Range;
use std::path::Path;

use proc_macro2::{Delimiter, Ident, Spacing, Span, TokenStream, TokenTree};
use quote::quote;
use shardwright_dsl::{Diagnostic, Sources};
use syn::parse::{Parse, ParseStream};
use syn::{Error, Token, bracketed};

use crate::expansion::{Options, dependencies, excerpt, rust_file};

pub struct Input {
    options: Options,
    tokens: TokenStream,
}

impl Parse for Input {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let mut options = Options::default();
        while input.peek(Token![#]) && input.peek2(Token![!]) {
            let attribute;
            input.parse::<Token![#]>()?;
            input.parse::<Token![!]>()?;
            bracketed!(attribute in input);
            match attribute.fork().parse::<Ident>() {
                Ok(name) if name == "doc" => _ = attribute.parse::<TokenStream>()?,
                _ => options.read(&attribute)?,
            }
        }
        let tokens = input.parse()?;
        Ok(Self { options, tokens })
    }
}

pub fn expand(Input { options, tokens }: Input) -> TokenStream {
    let mut source = Source::default();
    source.write(tokens);
    let (own, text) = (rust_file(Span::call_site()), &source.text);
    let read = |path: &Path| match path == own {
        true => Ok(text.clone()),
        false => shardwright_dsl::read_file(path),
    };
    let expanded = shardwright_dsl::check(&own, read).and_then(|model| {
        let imports = model.sources.paths().filter(|&path| path != own);
        let (items, files) = (options.items(&model)?, dependencies(imports));
        Ok(quote!(#files #items))
    });
    expanded.unwrap_or_else(|errors| {
        let report = |(error, text): (_, String)| source.report(error, &text, errors.sources());
        errors
            .iter()
            .zip(errors.render(false))
            .map(report)
            .collect()
    })
}

/// Each token is on the line that it has in the Rust file, so that generated code cites it there.
#[derive(Default)]
struct Source {
    text: String,
    line_breaks: usize,
    /// The line and column in the Rust file where the last token ends.
    end: (usize, usize),
    /// Whether the last token is punctuation that the next continues, as in `->`.
    is_joint: bool,
    tokens: Vec<(Range<usize>, Span)>,
}

impl Source {
    fn write(&mut self, tokens: TokenStream) {
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.next() {
            match token {
                TokenTree::Punct(hash)
                    if hash.as_char() == '#' && tokens.next_if(is_doc_comment).is_some() => {}
                TokenTree::Group(group) => {
                    let (open, close) = match group.delimiter() {
                        Delimiter::Brace => ("{", "}"),
                        Delimiter::Bracket => ("[", "]"),
                        // An argument of a `macro_rules!` macro, which is one operand.
                        Delimiter::None if group.stream().into_iter().count() < 2 => ("", ""),
                        Delimiter::Parenthesis | Delimiter::None => ("(", ")"),
                    };
                    self.push(open, group.span_open());
                    self.write(group.stream());
                    self.push(close, group.span_close());
                }
                TokenTree::Punct(punct) => {
                    self.push(&punct.to_string(), punct.span());
                    self.is_joint = punct.spacing() == Spacing::Joint;
                }
                word => self.push(&word.to_string(), word.span()),
            }
        }
    }

    fn push(&mut self, token: &str, span: Span) {
        let place = |edge: proc_macro::Span| (edge.line(), edge.column());
        let (from, to) = (place(span.unwrap().start()), place(span.unwrap().end()));
        // Where tokens have no places, as in some editors, each gets a space.
        let touches = mem::replace(&mut self.end, to) == from && from != to;
        if !mem::take(&mut self.is_joint) && !touches {
            let breaks = from.0.saturating_sub(self.line_breaks + 1);
            let spaces = if breaks > 0 {
                from.1.saturating_sub(1)
            } else {
                1
            };
            self.text += &("\n".repeat(breaks) + &" ".repeat(spaces));
            self.line_breaks += breaks;
        }
        let start = self.text.len();
        self.text += token;
        self.tokens.push((start..self.text.len(), span));
    }

    /// The first and the last token of some text. Past the end, that is the last of all.
    fn tokens_at(&self, bytes: Range<usize>) -> [Span; 2] {
        let first = (self.tokens).partition_point(|(token, _)| token.end <= bytes.start);
        let end = (self.tokens).partition_point(|(token, _)| token.start < bytes.end);
        [first, end.saturating_sub(1).max(first)].map(|index| {
            let token = self.tokens.get(index).or(self.tokens.last());
            token.map_or_else(Span::call_site, |&(_, span)| span)
        })
    }

    fn report(&self, error: &Diagnostic, rendered: &str, sources: &Sources) -> TokenStream {
        let related = error.related.iter().map(|&(place, _)| place);
        let mut places = error.span.into_iter().chain(related);
        let Some(place) = places.find(|place| place.is_in_own_file()) else {
            return excerpt(Span::call_site(), rendered);
        };
        let ends = self.tokens_at(sources.locate(place).2);
        if error.span != Some(place) {
            return excerpt(ends[0], rendered);
        }
        let [first, last] = ends.map(|span| Ident::new("_", span));
        Error::new_spanned(quote!(#first #last), message(error, sources)).into_compile_error()
    }
}

/// On stable Rust a macro's error has one place and no labels, so the labels become notes.
fn message(error: &Diagnostic, sources: &Sources) -> String {
    let mut message = error.message.clone();
    let own = error.span.map(|place| (place, error.label.clone()));
    let labels = own.iter().chain(&error.related);
    for &(place, ref label) in labels.filter(|(_, label)| !label.is_empty()) {
        let (_, text, bytes) = sources.locate(place);
        let words = text[bytes].lines().next().unwrap_or_default();
        message += &format!("\nnote: at `{words}` ({}): {label}", sources.cite(place));
    }
    message.extend(error.help.iter().map(|help| format!("\nhelp: {help}")));
    message
}

/// Rust hands a macro `/// words` as `#[doc = "words"]`.
fn is_doc_comment(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group)
        if matches!(group.stream().into_iter().next(), Some(TokenTree::Ident(name)) if name == "doc"))
}
