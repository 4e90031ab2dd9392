//! The config, and a struct for each block. The derives turn them into loading code.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use shardwright_dsl::fixed::{Kind, Term};
use shardwright_dsl::model::{BlockId, Contents, Field, FieldId, Side, Tie};

use super::DEFAULT_RUNTIME;
use super::fixed::{Scope, Site, rust_type, tokens};
use super::{Emitter, Struct, ident, layout};
use crate::names::Namer;

impl Emitter<'_> {
    /// The argument that tells a derive where the runtime is, if it has to be told.
    fn runtime_argument(&self) -> Option<String> {
        (self.runtime != DEFAULT_RUNTIME).then(|| format!("runtime = {}", self.runtime))
    }

    pub(super) fn config(&self) -> TokenStream {
        let scope = Scope::new(self, Site::Config);
        let runtime = self
            .runtime_argument()
            .map(|argument| layout::verbatim(&format!("#[config({argument})]")));
        let requirements = self.model.requirements.iter().map(|holds| {
            let (test, shown) = (scope.value(holds), holds.show(self.model));
            layout::attribute("config", &[quote!(require(#test, #shown))])
        });
        let fields = self.model.keys.iter().zip(&self.keys).map(|(key, name)| {
            let (stored, choices) = (&key.at[0], &key.choices);
            let aliases = &key.at[1..];
            let default = key.default.as_ref().map(|default| {
                let value = match default.term {
                    // It is stored, not borrowed.
                    Term::Present => {
                        let inner = scope.owned(&default.operands[0]);
                        quote!(Some(#inner))
                    }
                    _ => scope.owned(default),
                };
                match key.kind {
                    Kind::Rope => quote!(base = #value),
                    _ => quote!(default = #value),
                }
            });
            let arguments = [
                (name != stored).then(|| quote!(key = #stored)),
                (!aliases.is_empty()).then(|| quote!(#(alias = #aliases),*)),
                default,
                key.null_is_false.then(|| quote!(null = false)),
                (!choices.is_empty()).then(|| quote!(one_of(#(#choices),*))),
            ];
            let attribute =
                layout::attribute("config", &Vec::from_iter(arguments.into_iter().flatten()));
            let ty = tokens(&rust_type(&key.kind));
            quote!(#attribute pub #name: #ty)
        });
        quote! {
            /// The keys of `config.json` that the model reads.
            #[allow(dead_code)]
            #[derive(Config)]
            #runtime
            #(#requirements)*
            pub struct Config { #(#fields),* }
        }
    }

    pub(super) fn block(&self, id: BlockId) -> TokenStream {
        let (
            block,
            Struct {
                name,
                fields: names,
                ..
            },
        ) = (&self.model[id], &self.blocks[&id]);
        let mut parameters = "config: &Config, axes: &Axes".to_owned();
        for (field, name) in block.fields.iter().zip(names) {
            if let Contents::Setting(kind) = &field.contents {
                parameters += &format!(", {name}: {}", rust_type(kind));
            }
        }
        let runtime = self
            .runtime_argument()
            .map(|argument| argument + ", ")
            .unwrap_or_default();
        let attribute = layout::verbatim(&format!("#[layer({runtime}args({parameters}))]"));
        let fields = (0..names.len())
            .filter(|&n| block.fields[n].used)
            .map(|n| self.field(id, n));
        let in_place = layout::attribute("layer", &[quote!(at = "")]);
        let path = quote!(#in_place layer_path: LayerPath);
        let doc = layout::doc(&format!(
            "`{}`, from `{}`.",
            block.name,
            self.model.sources.cite(block.span)
        ));
        quote! {
            #doc
            #[allow(dead_code)]
            #[derive(Layer)]
            #attribute
            pub struct #name { #(#fields,)* #path }
        }
    }

    fn field(&self, block: BlockId, index: usize) -> TokenStream {
        let Field {
            at,
            when,
            each,
            contents,
            routed,
            ..
        } = &self.model[block].fields[index];
        let id = FieldId(block, index);
        let Struct { fields, namer, .. } = &self.blocks[&block];
        let name = &fields[index];
        let mut scope = Scope::new(self, Site::Load);
        let mut arguments = Vec::new();
        if !matches!(contents, Contents::Setting(_)) {
            let (at, aliases) = (&at[0], &at[1..]);
            arguments.extend((name != at).then(|| quote!(at = #at)));
            arguments.extend(aliases.iter().map(|alias| quote!(alias = #alias)));
        }
        if let Some(when) = when {
            let when = scope.value(when);
            arguments.push(quote!(when = #when));
        }
        if let Some(each) = each.as_ref().filter(|_| !routed) {
            let (start, end) = (scope.value(&each.start), scope.value(&each.end));
            arguments.push(quote!(each = indices(#start, #end)?));
            let wish = &self.model.variables[each.index.0];
            if !wish.is_empty() {
                let index = ident(&namer.clone().name(wish));
                arguments.push(quote!(index = #index));
                scope.variables.insert(each.index, index);
            }
        }
        let mut ty = match contents {
            Contents::Setting(kind) => {
                arguments.push(quote!(value = #name));
                tokens(&rust_type(kind))
            }
            Contents::Weight { shape, wide } => {
                let shape = shape.iter().map(|axes| self.dimension(id, Side::To, axes));
                arguments.push(quote!(args(&[#(#shape),*])));
                arguments.extend(wide.then(|| quote!(wide)));
                quote!(Weight)
            }
            Contents::Linear {
                from,
                to,
                bias,
                transposed,
                stacked,
                tie,
            } => {
                let (from, to, bias) = (
                    self.dimension(id, Side::From, from),
                    self.dimension(id, Side::To, to),
                    scope.value(bias),
                );
                arguments.push(quote!(args(#from, #to, #bias)));
                arguments.extend(transposed.then(|| quote!(transposed)));
                arguments.extend(stacked.as_ref().map(|name| self.stacked(id, name)));
                arguments.extend(tie.as_deref().map(|Tie { embedding, when }| {
                    let embedding = &fields[*embedding];
                    match when.as_ref().map(|when| scope.receiver(when)) {
                        Some(when) => quote!(tied = #when.then_some(&#embedding)),
                        None => quote!(tied = Some(&#embedding)),
                    }
                }));
                quote!(Linear)
            }
            Contents::Embedding { vocab, .. } => {
                let vocab = self.field_axis(id, Side::From, *vocab);
                let width = self.dimension(id, Side::To, &contents.side(Side::To));
                arguments.push(quote!(args(#vocab, #width)));
                quote!(Embedding)
            }
            Contents::CausalConv {
                channels,
                taps,
                bias,
            } => {
                let channels = self.dimension(id, Side::To, channels);
                let (taps, bias) = (scope.value(taps), scope.value(bias));
                arguments.push(quote!(args(#channels, #taps, #bias)));
                quote!(CausalConv)
            }
            Contents::Conv2d { size, bias, .. } => {
                let [from, to] = [Side::From, Side::To]
                    .map(|side| self.dimension(id, side, &contents.side(side)));
                let (size, bias) = (scope.value(size), scope.value(bias));
                arguments.push(quote!(args(#from, #to, #size, #bias)));
                quote!(Conv2d)
            }
            Contents::Block { block, settings } => {
                let (name, settings) = (
                    &self.blocks[block].name,
                    settings.iter().map(|setting| scope.owned(setting)),
                );
                let given = quote!(config, axes, #(#settings),*);
                match each.as_ref().filter(|_| *routed) {
                    Some(each) => {
                        let count = scope.value(&each.end);
                        arguments.push(quote!(args(
                            #count,
                            |at| Axes::load(at, config),
                            |at, axes| #name::load(at, #given)
                        )));
                        quote!(Experts<#name, Axes>)
                    }
                    None => {
                        arguments.push(quote!(args(#given)));
                        quote!(#name)
                    }
                }
            }
            Contents::Extern(layer) => {
                let axes = layer
                    .axes
                    .iter()
                    .map(|axes| self.dimension(id, Side::To, axes));
                let settings = layer.settings.iter().map(|setting| scope.owned(setting));
                let given = axes.chain(settings);
                arguments.push(quote!(args(#(#given),*)));
                let name = ident(&Namer::outer_types().name(&layer.name));
                quote!(super::#name)
            }
        };
        if contents.is_joined() {
            ty = quote!(Joined<#ty>);
        }
        if each.is_some() && !routed {
            ty = quote!(Vec<#ty>);
        }
        if when.is_some() {
            ty = quote!(Option<#ty>);
        }
        let attribute = layout::attribute("layer", &arguments);
        quote!(#attribute pub #name: #ty)
    }

    /// The layers of a block that name the same stack lie in it in the order of their declarations.
    fn stacked(&self, FieldId(block, index): FieldId, stack: &str) -> TokenStream {
        let is_part = |field: &&Field| matches!(&field.contents, Contents::Linear { stacked: Some(name), .. } if name == stack);
        let fields = &self.model[block].fields;
        // The two arms of a choice are one part.
        let mut names = Vec::from_iter(fields.iter().filter(is_part).map(|it| &it.name));
        names.dedup();
        let part = names
            .iter()
            .take_while(|&&it| *it != fields[index].name)
            .count();
        let [part, parts] = [part, names.len()].map(Literal::usize_unsuffixed);
        quote!(stacked(#stack, #part, #parts))
    }
}
