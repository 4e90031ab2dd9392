//! What only a model of dense batches tells the runtime: its token axes, its tensors' layouts, its schedule.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use shardwright_dsl::fixed::Fixed;
use shardwright_dsl::model::{AxisId, Makeup, Schedule};
use shardwright_dsl::presets::Batching;

use super::fixed::{Scope, Site};
use super::{Emitter, ident};

impl Emitter<'_> {
    pub(super) fn token_axes(&self) -> TokenStream {
        if self.model.preset.batching == Batching::Packed {
            return quote!(None);
        }
        let axes = self.model.axes.iter().enumerate().filter_map(|(n, axis)| {
            let (name, tokens) = (self.label(AxisId(n)), axis.tokens.as_ref()?);
            let labels =
                |axes: &[AxisId]| Vec::from_iter(axes.iter().map(|&axis| self.label(axis)));
            let axis = match &tokens.makeup {
                Makeup::Plain if self.model.preset.batching == Batching::Ragged => {
                    quote!(ragged(#name))
                }
                Makeup::Plain => quote!(plain(#name)),
                &Makeup::Scaled(base, factor) => {
                    let (base, factor) = (self.label(base), Literal::usize_unsuffixed(factor));
                    quote!(scaled(#name, #base, #factor))
                }
                Makeup::Grid(sides) => {
                    let sides = labels(sides);
                    quote!(grid(#name, &[#(#sides),*]))
                }
                Makeup::Joined(parts) => {
                    let parts = labels(parts);
                    quote!(joined(#name, &[#(#parts),*]))
                }
            };
            let split = tokens.is_split.then(|| quote!(.split()));
            Some(quote!(TokenAxis::#axis #split))
        });
        quote!(Some(&[#(#axes),*]))
    }

    pub(super) fn stored(&self, stored: &[Vec<AxisId>]) -> TokenStream {
        let dimensions = stored.iter().map(|axes| self.held_axes(axes, None));
        quote!(&[#(#dimensions),*])
    }

    pub(super) fn schedule(&self) -> Option<TokenStream> {
        let schedule = self.model.schedule.as_ref()?;
        let mut scope = Scope::new(self, Site::Forward);
        let names = Schedule::ARGUMENTS.map(ident);
        scope
            .variables
            .extend(schedule.variables.into_iter().zip(names.clone()));
        let lengths = schedule.lengths.iter().map(|(axis, length)| {
            let (label, length) = (self.label(*axis), scope.value(length));
            quote!((#label, #length))
        });
        let optional = |value: &Option<Fixed>| match value.as_ref().map(|value| scope.value(value))
        {
            Some(value) => quote!(Some(#value)),
            None => quote!(None),
        };
        let (last_sigma, mu) = (optional(&schedule.last_sigma), optional(&schedule.mu));
        Some(quote! {
            #[allow(unused_variables)]
            fn schedule(&self, arguments: Arguments) -> Result<Schedule> {
                let (Self { config, axes, .. }, Arguments { #(#names),* }) = (self, arguments);
                Ok(Schedule { lengths: Vec::from([#(#lengths),*]), last_sigma: #last_sigma, mu: #mu })
            }
        })
    }
}
