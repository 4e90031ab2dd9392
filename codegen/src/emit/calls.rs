//! The call to the runtime that each operation becomes.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use shardwright_dsl::graph::{Element, Op as Written, Port};
use shardwright_dsl::model::{AxisId, Place, Side};
use shardwright_dsl::primitive::{self, Operands, Setting};

use super::forward::{Call, Writer};
use super::{Method, ident, parameter};
use crate::ir::{Fused, Op, Statement};
use crate::rules;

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
            Op::Written(Written::Primitive(call)) => one(self.primitive(call, statement)),
            Op::Written(Written::Input(Port::TokenIds)) => one(quote!(cx.input("ids"))),
            Op::Written(Written::Output(Port::Logits)) => {
                one(quote!(cx.output("logits", #(#inputs)*)))
            }
            Op::Written(Written::Output(Port::DraftState)) => {
                one(quote!(cx.keep_state(#(#inputs)*)))
            }
            Op::Written(Written::Input(Port::DraftState)) => {
                let axes = emitter.held_axes(&output(0).ty.axes, output(0).split());
                sure(quote!(cx.resume(#axes)))
            }
            Op::Written(Written::Input(Port::Tensor {
                name,
                stored,
                default,
            })) => {
                let (stored, axes) = (
                    emitter.stored(stored),
                    emitter.held_axes(&output(0).ty.axes, None),
                );
                let wide = output(0).ty.element == Element::Wide;
                let default = default.as_ref().map(|it| scope.as_f32(it));
                let default = default.map_or(quote!(None), |it| quote!(Some(#it)));
                sure(quote!(cx.input_tensor(#name, #stored, #axes, #wide, #default)))
            }
            Op::Written(Written::Output(Port::Tensor { name, stored, .. })) => {
                let stored = emitter.stored(stored);
                one(quote!(cx.output_tensor(#name, #(#inputs)*, #stored)))
            }
            Op::Written(Written::Input(Port::Logits) | Written::Output(Port::TokenIds)) => {
                unreachable!("no preset has such a port")
            }
            Op::LogitRows => one(quote!(cx.logit_rows(#(#inputs)*))),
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
            Op::Written(Written::Extern(layer)) => match statement.outputs.len() {
                1 => one(self.external(layer, &inputs)),
                _ => array(self.external(layer, &inputs)),
            },
            Op::RotateAndCache(settings) => {
                let settings = settings.iter().map(|it| self.setting(it, statement));
                one(quote!(cx.rotate_and_cache(#(#inputs,)* #(#settings),*)))
            }
            Op::Written(Written::Route(list, expert, picks)) => {
                let (list, picks) = (scope.reference(list), scope.value(picks));
                let expert = expert_closure(&emitter.methods[expert]);
                one(quote!(cx.route(#list, [#(#inputs),*], #picks, #expert)))
            }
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
            rules::external(emitter.model, place),
        );
        let held = |axes: &[AxisId]| {
            let axes = axes
                .iter()
                .map(|&axis| emitter.field_axis(field, Side::To, axis));
            quote!(&[#(#axes),*])
        };
        let (name, sums, (place, _)) = (&layer.name, held(&layer.sums), self.scope.place(place));
        let call = quote!(#place.forward(cx, #(#inputs),*)?);
        let declared = layer
            .results
            .iter()
            .map(|result| (held(&result.axes[1..]), result.element == Element::Wide));
        let (axes, wide): (Vec<_>, Vec<_>) = declared.unzip();
        match layer.results.len() {
            1 => quote!(cx.extern_result(#name, #call, #(#axes)*, #sums, #(#wide)*)),
            _ => quote!(cx.extern_results(#name, #call, [#((#axes, #wide)),*], #sums)),
        }
    }

    fn primitive(&self, call: &primitive::Call, statement: &Statement) -> TokenStream {
        let (method, mut arguments) = (ident(call.primitive.name), self.read(&statement.inputs));
        match call.primitive.operands {
            Operands::List => arguments = vec![quote!(&[#(#arguments),*])],
            Operands::Named(names) => arguments.truncate(names.len()),
        }
        arguments.extend(call.settings.iter().map(|it| self.setting(it, statement)));
        quote!(cx.#method(#(#arguments),*))
    }

    fn setting(&self, setting: &Setting, statement: &Statement) -> TokenStream {
        let (scope, emitter) = (&self.scope, self.scope.emitter);
        match setting {
            Setting::Layer(place) => scope.reference(place),
            Setting::Value(_, None) | Setting::Tensor(_, None) => quote!(None),
            &Setting::Tensor(_, Some(index)) => {
                let tensor = self.read(&statement.inputs[index..=index]);
                quote!(Some(#(#tensor)*))
            }
            Setting::Value(_, Some(value)) | Setting::Rope(value, None) => scope.borrowed(value),
            Setting::Rope(rope, Some(width)) => {
                let (rope, width) = (scope.receiver(rope), scope.value(width));
                quote!(&#rope.over(#width))
            }
            Setting::Over(axes) => emitter.axis_slice(axes),
            Setting::Axis(axis) => emitter.axis(*axis, None),
            Setting::Held(axes) => {
                emitter.held_axes(axes, emitter.program[statement.outputs[0]].split())
            }
        }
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
