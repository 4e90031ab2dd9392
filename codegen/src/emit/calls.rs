//! The call to the runtime that each operation becomes.

use proc_macro2::TokenStream;
use quote::quote;
use shardwright_dsl::graph::{Attention, Op as Written, Rotation};

use super::forward::{Call, Writer};
use super::{Method, ident};
use crate::ir::{Fused, Op, Statement};

impl Writer<'_> {
    pub fn call(&self, statement: &Statement) -> Call {
        let (scope, emitter) = (&self.scope, self.scope.emitter);
        let inputs = self.read(&statement.inputs);
        let output_axes = |n: usize| &emitter.program[statement.outputs[n]].ty.axes;
        let one = |expression| Call {
            expression,
            can_fail: true,
            is_array: false,
        };
        let array = |expression| Call {
            expression,
            can_fail: true,
            is_array: true,
        };
        match &statement.op {
            Op::Input => one(quote!(cx.input("ids"))),
            Op::Output => one(quote!(cx.output("logits", #(#inputs)*))),
            Op::Wanted => one(quote!(cx.wanted(#(#inputs)*))),
            Op::Send => one(quote!(cx.send(&[#(#inputs),*]))),
            Op::Receive => {
                let shapes =
                    (0..statement.outputs.len()).map(|n| emitter.axis_slice(output_axes(n)));
                array(quote!(cx.receive([#(#shapes),*])))
            }
            Op::ZerosLike => Call {
                can_fail: false,
                ..one(quote!(cx.zeros_like(#(#inputs)*)))
            },
            Op::AllReduce => one(quote!(cx.all_reduce(#(#inputs)*))),
            Op::AllGather(axis) => {
                let axis = emitter.axis(*axis);
                one(quote!(cx.all_gather(#(#inputs)*, #axis)))
            }
            Op::Fused(Fused {
                kernel,
                over,
                scalars,
                reduces_first,
            }) => {
                let method = ident(if *reduces_first {
                    "reduce_fused"
                } else {
                    "fused"
                });
                let (kernel, over) = (
                    ident(&emitter.kernels[*kernel].to_uppercase()),
                    emitter.axis_slice(over),
                );
                let scalars = scalars.iter().map(|scalar| scope.as_f32(scalar));
                array(
                    quote!(cx.#method(&kernels::#kernel, #over, &[#(#inputs),*], &[#(#scalars),*])),
                )
            }
            Op::Linears(layers) => {
                let layers = layers.iter().map(|layer| scope.reference(layer));
                array(quote!(cx.linear(#(#inputs)*, [#(#layers),*])))
            }
            Op::Written(Written::Linear(layer)) => {
                let layer = scope.reference(layer);
                array(quote!(cx.linear(#(#inputs)*, [#layer])))
            }
            Op::Written(Written::Embed(table, _)) => {
                let table = scope.reference(table);
                one(quote!(cx.embed(#(#inputs)*, #table)))
            }
            Op::Written(Written::Relabel) => {
                let axes = emitter.axis_slice(&output_axes(0)[1..]);
                one(quote!(cx.relabel(#(#inputs)*, #axes)))
            }
            Op::Written(Written::Rotate(rotation)) => {
                let rotation = self.rotation(rotation);
                one(quote!(cx.rotate(#(#inputs)*, #rotation)))
            }
            Op::RotateAndCache(rotation) => {
                let rotation = self.rotation(rotation);
                one(quote!(cx.rotate_and_cache(#(#inputs),*, #rotation)))
            }
            Op::Written(Written::Cache) => one(quote!(cx.cache(#(#inputs),*))),
            Op::Written(Written::Attend(options)) => {
                let options = self.attention(options);
                one(quote!(cx.attend(#(#inputs),*, #options)))
            }
            Op::Written(Written::Call(layer, function)) => {
                let ((layer, _), Method { name, context }) =
                    (scope.place(layer), &emitter.methods[function]);
                one(quote!(#layer.#name(cx, #(#context,)* #(#inputs),*)))
            }
            Op::Written(Written::Scalar(_) | Written::Math(_) | Written::Reduce(..)) => {
                unreachable!("maths is in kernels by now")
            }
            Op::Written(Written::Weight(_) | Written::If(_) | Written::For(_))
            | Op::Stage(_)
            | Op::IfStage(_) => {
                unreachable!("{:?} is not a call", statement.op)
            }
        }
    }

    fn rotation(&self, rotation: &Rotation) -> TokenStream {
        let (rope, interleaved) = (
            self.scope.value(&rotation.rope),
            self.scope.value(&rotation.interleaved),
        );
        quote!(&#rope, #interleaved)
    }

    fn attention(
        &self,
        Attention {
            scale,
            window,
            soft_cap,
        }: &Attention,
    ) -> TokenStream {
        let options = [scale, window, soft_cap];
        if options.iter().all(|option| option.is_none()) {
            return quote!(AttentionOptions::default());
        }
        let [scale, window, soft_cap] = options.map(|option| {
            option
                .as_ref()
                .map_or(quote!(None), |given| self.scope.value(given))
        });
        quote!(AttentionOptions { scale: #scale, window: #window, soft_cap: #soft_cap })
    }
}
