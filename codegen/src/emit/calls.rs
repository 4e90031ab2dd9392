//! The call to the runtime that each operation becomes.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use shardwright_dsl::graph::{Attention, Element, Op as Written, Rotation};
use shardwright_dsl::model::{AxisId, Place, Side};

use super::forward::{Call, Writer};
use super::{Method, ident, parameter};
use crate::ir::{Fused, Op, Statement};
use crate::primitives;

impl Writer<'_> {
    pub fn call(&self, statement: &Statement) -> Call {
        let (scope, emitter) = (&self.scope, self.scope.emitter);
        let inputs = self.read(&statement.inputs);
        let output = |n: usize| &emitter.program[statement.outputs[n]];
        let one = |expression| Call {
            expression,
            can_fail: true,
            is_array: false,
        };
        let sure = |expression| Call {
            can_fail: false,
            ..one(expression)
        };
        let array = |expression| Call {
            expression,
            can_fail: true,
            is_array: true,
        };
        match &statement.op {
            Op::Input => one(quote!(cx.input("ids"))),
            Op::Output => one(quote!(cx.output("logits", #(#inputs)*))),
            Op::KeepState => one(quote!(cx.keep_state(#(#inputs)*))),
            Op::Resume => {
                let axes = emitter.held_axes(&output(0).ty.axes, output(0).split());
                sure(quote!(cx.resume(#axes)))
            }
            Op::Wanted => one(quote!(cx.wanted(#(#inputs)*))),
            Op::Send => one(quote!(cx.send(&[#(#inputs),*]))),
            Op::Receive => {
                let shapes = (0..statement.outputs.len())
                    .map(|n| emitter.held_axes(&output(n).ty.axes, output(n).split()));
                array(quote!(cx.receive([#(#shapes),*])))
            }
            Op::ZerosLike => sure(quote!(cx.zeros_like(#(#inputs)*))),
            Op::AllReduce => one(quote!(cx.all_reduce(#(#inputs)*))),
            Op::AllMax => one(quote!(cx.all_max(#(#inputs)*))),
            Op::AllGather => one(quote!(cx.all_gather(#(#inputs)*))),
            Op::Slice => {
                let axes = emitter.held_axes(&output(0).ty.axes, output(0).split());
                sure(quote!(cx.slice(#(#inputs)*, #axes)))
            }
            Op::Fused(fused) => array(self.fused(fused, inputs)),
            Op::Linears(layers) => {
                let layers = layers.iter().map(|layer| scope.reference(layer));
                array(quote!(cx.linear(#(#inputs)*, [#(#layers),*])))
            }
            Op::Written(Written::Linear(layer)) => {
                let layer = scope.reference(layer);
                match output(0).ty.element {
                    Element::Wide => one(quote!(cx.wide_linear(#(#inputs)*, #layer))),
                    _ => array(quote!(cx.linear(#(#inputs)*, [#layer]))),
                }
            }
            Op::Written(Written::Product(weight, over)) => {
                let (weight, over) = (scope.reference(weight), emitter.axis_slice(over));
                one(quote!(cx.product(#(#inputs)*, #weight, #over)))
            }
            Op::Written(Written::Embed(table, _)) => {
                let table = scope.reference(table);
                one(quote!(cx.embed(#(#inputs)*, #table)))
            }
            Op::Written(Written::Positions(offset)) => {
                let offset = scope.value(offset);
                one(quote!(cx.positions(#offset)))
            }
            Op::Written(Written::Extern(layer)) => one(self.external(layer, &inputs)),
            Op::Written(op @ (Written::Relabel | Written::Merge)) => {
                let (_, columns) = emitter.model.rows_and_columns(&output(0).ty.axes);
                let axes = emitter.held_axes(columns, output(0).split());
                one(match op {
                    Written::Relabel => quote!(cx.relabel(#(#inputs)*, #axes)),
                    _ => quote!(cx.merge(&[#(#inputs),*], #axes)),
                })
            }
            Op::Written(Written::Input(port)) => {
                let (name, stored) = (&port.name, emitter.stored(port));
                let axes = emitter.held_axes(&output(0).ty.axes, None);
                let wide = output(0).ty.element == Element::Wide;
                sure(quote!(cx.given(#name, #stored, #axes, #wide)))
            }
            Op::Written(Written::Output(port)) => {
                let stored = emitter.stored(port);
                one(quote!(cx.result(#(#inputs)*, #stored)))
            }
            Op::Written(Written::Position(side)) => {
                let [side, along] =
                    [*side, output(0).ty.axes[0]].map(|axis| emitter.axis(axis, None));
                one(quote!(cx.position(#side, #along)))
            }
            Op::Written(Written::Zeros) => {
                let axes = emitter.held_axes(&output(0).ty.axes, None);
                sure(quote!(cx.zeros(#axes)))
            }
            Op::Written(Written::Pick(axis, index)) => {
                let (axis, index) = (emitter.axis(*axis, None), Literal::usize_unsuffixed(*index));
                sure(quote!(cx.pick(#(#inputs)*, #axis, #index)))
            }
            Op::Written(Written::JoinTokens) => {
                let joined = emitter
                    .model
                    .token_axis(&output(0).ty.axes)
                    .map(|axis| emitter.axis(axis, None));
                one(quote!(cx.join_tokens(&[#(#inputs),*], #joined)))
            }
            Op::Written(Written::RotateAt(turning)) => {
                let widths = scope.borrowed(&turning.widths);
                let [theta, interleaved] =
                    [&turning.theta, &turning.interleaved].map(|it| scope.value(it));
                one(quote!(cx.rotate_at(#(#inputs),*, #widths, #theta, #interleaved)))
            }
            Op::Written(Written::AttendAll(scale)) => {
                let scale = scale
                    .as_ref()
                    .map_or(quote!(None), |scale| scope.value(scale));
                one(quote!(cx.attend_all([#(#inputs),*], #scale)))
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
            Op::Written(Written::AttendLatent(expand, scale)) => {
                let expand = scope.reference(expand);
                let scale = scale
                    .as_ref()
                    .map_or(quote!(None), |scale| scope.value(scale));
                one(quote!(cx.attend_latent(#(#inputs),*, #expand, #scale)))
            }
            Op::Written(Written::Route(list, expert, picks)) => {
                let (list, picks) = (scope.reference(list), scope.value(picks));
                let expert = expert_closure(&emitter.methods[expert]);
                one(quote!(cx.route(#list, [#(#inputs),*], #picks, #expert)))
            }
            Op::Written(Written::Convolve(layer)) => {
                let layer = scope.reference(layer);
                one(quote!(cx.convolve(#(#inputs)*, #layer)))
            }
            Op::Written(Written::Scan) => one(quote!(cx.scan([#(#inputs),*]))),
            Op::Mix => match &inputs[..] {
                [routed, plus] => one(quote!(cx.mix(#routed, Some(#plus)))),
                routed => one(quote!(cx.mix(#(#routed)*, None))),
            },
            Op::Written(Written::Call(layer, function)) => {
                let ((layer, _), Method { name, context }) =
                    (scope.place(layer), &emitter.methods[function]);
                one(quote!(#layer.#name(cx, #(#context,)* #(#inputs),*)))
            }
            Op::Written(Written::Scalar(_) | Written::Math(_) | Written::Reduce(..)) => {
                unreachable!("maths is in kernels by now")
            }
            Op::Written(Written::Weight(_) | Written::If(_) | Written::For(_))
            | Op::Stage(..)
            | Op::IfStage(_) => {
                unreachable!("{:?} is not a call", statement.op)
            }
        }
    }

    fn fused(&self, fused: &Fused, mut inputs: Vec<TokenStream>) -> TokenStream {
        let emitter = self.scope.emitter;
        let kernel = ident(&emitter.kernels[fused.kernel].to_uppercase());
        let over = emitter.axis_slice(&fused.over);
        let scalars = fused.scalars.iter().map(|scalar| self.scope.as_f32(scalar));
        let (method, terms) = if fused.terms.iter().all(Vec::is_empty) {
            (
                if fused.reduces_first {
                    "reduce_fused"
                } else {
                    "fused"
                },
                None,
            )
        } else {
            if fused.reduces_first {
                let first = &inputs[0];
                inputs[0] = quote!(cx.all_reduce(#first)?);
            }
            let terms = fused.terms.iter().map(|places| {
                let places = places.iter().copied().map(Literal::usize_unsuffixed);
                quote!(&[#(#places),*])
            });
            ("fused_sums", Some(quote!([#(#terms),*])))
        };
        let method = ident(method);
        quote!(cx.#method(&kernels::#kernel, #over, &[#(#inputs),*], &[#(#scalars),*], #terms))
    }

    /// The user's `forward`, and then the runtime's check that it kept to its declaration.
    fn external(&self, place: &Place, inputs: &[TokenStream]) -> TokenStream {
        let emitter = self.scope.emitter;
        let (field, layer) = (
            emitter.model.field_at(place),
            primitives::external(emitter.model, place),
        );
        let held = |axes: &[AxisId]| {
            let axes = axes
                .iter()
                .map(|&axis| emitter.field_axis(field, Side::To, axis));
            quote!(&[#(#axes),*])
        };
        let (name, axes, sums) = (
            &layer.name,
            held(&layer.result.axes[1..]),
            held(&layer.sums),
        );
        let ((place, _), wide) = (
            self.scope.place(place),
            layer.result.element == Element::Wide,
        );
        quote!(cx.extern_result(#name, #place.forward(cx, #(#inputs),*)?, #axes, #sums, #wide))
    }

    fn rotation(
        &self,
        Rotation {
            rope,
            interleaved,
            width,
        }: &Rotation,
    ) -> TokenStream {
        let interleaved = self.scope.value(interleaved);
        let rope = match width {
            Some(width) => {
                let (rope, width) = (self.scope.receiver(rope), self.scope.value(width));
                quote!(&#rope.over(#width))
            }
            None => self.scope.borrowed(rope),
        };
        quote!(#rope, #interleaved)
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

/// Runs one expert, whose axes are split among other ranks than the model's.
fn expert_closure(Method { name, context }: &Method) -> TokenStream {
    let context = context.iter().map(|given| match given == "axes" {
        true => ident("own_axes"),
        false => given.clone(),
    });
    let call = quote!(expert.#name(cx, #(#context,)* x));
    let axes = parameter("own_axes", &call);
    quote!(|cx, expert, #axes, x| #call)
}
