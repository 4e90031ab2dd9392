//! The `Axes` struct, and the expressions that name an axis as a value or a weight holds it.

use proc_macro2::TokenStream;
use quote::quote;
use shardwright_dsl::model::{AxisId, Dimension, Factor, FieldId, Side};

use super::fixed::{Scope, Site};
use super::{Emitter, parameter};
use crate::splits::SplitId;

impl Emitter<'_> {
    pub(super) fn axes(&self) -> [TokenStream; 2] {
        let scope = Scope::new(self, Site::Axes);
        let mut body = TokenStream::new();
        let sized =
            || (self.axes.iter().enumerate()).filter(|&(n, _)| self.model.axes[n].size.is_some());
        for (n, name) in sized() {
            let label = self.label(AxisId(n));
            let size = self.model.axes[n].size.iter().map(|size| scope.value(size));
            body.extend(quote!(let #name = Axis::new(#label, #(#size)*)?;));
        }
        let splits = || self.program.splits.iter();
        let hinted = splits()
            .flat_map(|(_, split)| &split.axes)
            .map(|&axis| self.label(axis));
        body.extend(quote!(at.check_replicable(&[#(#hinted),*])?;));
        for (id, split) in splits() {
            let nested = Vec::from_iter(split.axes.iter().map(|axis| &self.axes[axis.0]));
            body.extend(match self.layer_axes.get(&id) {
                Some(name) => quote!(let #name = at.split_if_long_enough(#(#nested)*);),
                None => quote!(let [#(#nested),*] = at.split([#(#nested),*])?;),
            });
        }
        let names = Vec::from_iter(
            sized()
                .map(|(_, name)| name)
                .chain(self.layer_axes.values()),
        );
        let config = parameter("config", &body);
        [
            quote! {
                /// The model's axes, each with the run of it that this rank holds.
                #[allow(dead_code)]
                pub struct Axes { #(pub #names: Axis),* }
            },
            quote! {
                impl Axes {
                    pub fn load(at: &Loader, #config: &Config) -> Result<Self> {
                        #body
                        Ok(Self { #(#names),* })
                    }
                }
            },
        ]
    }

    /// The runtime tells axes apart by name, and two files may use the same one.
    pub(super) fn label(&self, axis: AxisId) -> String {
        let name = &self.model[axis].name;
        let earlier = self.model.axes[..axis.0]
            .iter()
            .filter(|other| other.name == *name);
        format!("{name}{}", "'".repeat(earlier.count()))
    }

    /// Axes of which only the names matter.
    pub(super) fn axis_slice(&self, axes: &[AxisId]) -> TokenStream {
        let axes = axes
            .iter()
            .map(|&axis| self.axis(axis, self.program.splits.of_axis(axis)));
        quote!(&[#(#axes),*])
    }

    /// The axes of a value in this split.
    pub(super) fn held_axes(&self, axes: &[AxisId], split: Option<SplitId>) -> TokenStream {
        let axes = axes
            .iter()
            .map(|&axis| self.axis(axis, self.program.splits.among(split, &[axis])));
        quote!(&[#(#axes),*])
    }

    pub(super) fn field_axis(&self, field: FieldId, side: Side, axis: AxisId) -> TokenStream {
        self.axis(axis, self.program.splits.in_field(field, side, axis))
    }

    /// A stored dimension: a slice of axes, or a `Dimension` if the field has a join anywhere.
    pub(super) fn dimension(
        &self,
        field: FieldId,
        side: Side,
        dimension: &Dimension,
    ) -> TokenStream {
        if !self.model[field].contents.is_joined() {
            let axes = dimension
                .axes()
                .into_iter()
                .map(|axis| self.field_axis(field, side, axis));
            return quote!(&[#(#axes),*]);
        }
        match &dimension.0[..] {
            &[Factor::Axis(axis)] => {
                let axis = self.field_axis(field, side, axis);
                quote!(#axis.into())
            }
            _ => self.arithmetic(field, side, dimension),
        }
    }

    /// `a, (b | c)` as `a * (b | c)`.
    fn arithmetic(&self, field: FieldId, side: Side, dimension: &Dimension) -> TokenStream {
        let factors = dimension.0.iter().map(|factor| match factor {
            Factor::Axis(axis) => self.field_axis(field, side, *axis),
            Factor::Join(parts) => {
                let parts = parts.iter().map(|part| {
                    let inner = self.arithmetic(field, side, part);
                    if part.0.len() > 1 {
                        quote!((#inner))
                    } else {
                        inner
                    }
                });
                if dimension.0.len() > 1 {
                    quote!((#(#parts)|*))
                } else {
                    quote!(#(#parts)|*)
                }
            }
        });
        let product = factors.reduce(|outer, inner| quote!(#outer * #inner));
        product.unwrap_or_default()
    }

    pub(super) fn axis(&self, axis: AxisId, split: Option<SplitId>) -> TokenStream {
        let name = &self.axes[axis.0];
        match split {
            _ if axis == AxisId::TOKENS => quote!(cx.tokens()),
            _ if self.model[axis].tokens.is_some() => {
                let label = self.label(axis);
                quote!(cx.axis(#label))
            }
            Some(split) if let Some(name) = self.layer_axes.get(&split) => quote!(axes.#name),
            None if self.program.splits.of_axis(axis).is_some() => quote!(axes.#name.replicated()),
            _ => quote!(axes.#name),
        }
    }
}
