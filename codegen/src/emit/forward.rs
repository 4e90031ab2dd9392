//! A function as a `forward` method: its signature, its variables and its control flow.

use std::collections::{BTreeSet, HashMap};

use heck::ToUpperCamelCase;
use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use shardwright_dsl::graph::{Element, Loop, Op as Written, Origin, Sequence, ValueId};

use super::fixed::{Scope, Site};
use super::{Emitter, Method, ident, layout, mentions, parameter};
use crate::ir::{self, Body, End, Function, Op, Statement};
use crate::names::Namer;

/// What a statement's outputs are bound to.
pub struct Call {
    pub expression: TokenStream,
    /// Whether it is a `Result`.
    pub can_fail: bool,
    /// Whether it gives an array, rather than one value or a tuple.
    pub is_array: bool,
}

pub struct Writer<'a> {
    pub scope: Scope<'a>,
    namer: Namer,
    /// The variable or expression that each value is.
    values: HashMap<ValueId, TokenStream>,
    read: BTreeSet<ValueId>,
    /// How many statements have yet to read each value that no body returns. After the last, its
    /// name may be shadowed, as an author would.
    readers_left: HashMap<ValueId, usize>,
    /// Values in a `mut` variable, which a second `let mut` should not shadow.
    mutable: BTreeSet<ValueId>,
}

impl Emitter<'_> {
    pub(super) fn method(&self, function: &Function, name: Ident) -> (Method, TokenStream) {
        let body = &function.body;
        let mut read = ir::reads(&body.statements);
        read.extend(&body.results);
        let mut writer = Writer {
            scope: Scope::new(self, Site::Forward),
            namer: Namer::values(),
            values: HashMap::new(),
            read,
            readers_left: readers(body),
            mutable: BTreeSet::new(),
        };
        let inputs = writer.define(&body.parameters);
        // With no results to match, the last call gets a name like any other.
        let unbound = if function.is_traced {
            Vec::new()
        } else {
            body.results.clone()
        };
        let (statements, last) = writer.body(&Body {
            results: unbound,
            ..body.clone()
        });
        let result = match last {
            None if function.is_traced => {
                let results = tuple(&writer.read(&body.results));
                quote!(cx.trace(&self.layer_path, #results))
            }
            Some(Call {
                expression,
                can_fail: true,
                ..
            }) => expression,
            Some(Call { expression, .. }) if body.results.is_empty() => quote!(#expression Ok(())),
            Some(Call { expression, .. }) => quote!(Ok(#expression)),
            None => {
                let results = tuple(&writer.read(&body.results));
                quote!(Ok(#results))
            }
        };
        let code = quote!(#statements #result);

        let context = [("config", "Config"), ("axes", "Axes")]
            .into_iter()
            .filter(|(name, _)| mentions(&code, name));
        let (context, types): (Vec<_>, Vec<_>) =
            context.map(|(name, ty)| (ident(name), ident(ty))).unzip();
        let (cx, outputs) = (
            parameter("cx", &code),
            tuple(&vec![quote!(Tensor); body.results.len()]),
        );
        let doc = self.signature_doc(body, &inputs);
        let allow = (context.len() + inputs.len() > 5)
            .then(|| quote!(#[allow(clippy::too_many_arguments)]));
        let tokens = quote! {
            #doc
            #allow
            pub fn #name(&self, #cx: &Recorder, #(#context: &#types,)* #(#inputs: Tensor),*) -> Result<#outputs> {
                #code
            }
        };
        (Method { name, context }, tokens)
    }

    fn signature_doc(&self, body: &Body, inputs: &[Ident]) -> TokenStream {
        let describe = |value: ValueId| {
            let value = &self.program[value];
            let kind = match value.ty.element {
                _ if value.is_partial() => ", a partial sum",
                Element::TokenId => ", token ids",
                _ => "",
            };
            format!("`{}`{kind}", self.model.show_axes(&value.ty.axes))
        };
        let inputs = inputs
            .iter()
            .zip(&body.parameters)
            .map(|(name, &value)| format!("- `{name}`: {}", describe(value)));
        let outputs = body
            .results
            .iter()
            .map(|&value| format!("- returns {}", describe(value)));
        inputs
            .chain(outputs)
            .map(|line| layout::doc(&line))
            .collect()
    }
}

impl Writer<'_> {
    fn define(&mut self, values: &[ValueId]) -> Vec<Ident> {
        let program = self.scope.emitter.program;
        let define = |&value: &ValueId| {
            let unused = if self.read.contains(&value) { "" } else { "_" };
            let name = format_ident!("{unused}{}", self.namer.name(&program[value].name));
            self.values.insert(value, name.to_token_stream());
            name
        };
        values.iter().map(define).collect()
    }

    fn release(&mut self, values: &[ValueId]) {
        for value in values {
            if let Some(left) = self.readers_left.get_mut(value) {
                *left -= 1;
                if *left == 0 {
                    self.namer.release(&self.values[value].to_string());
                }
            }
        }
    }

    pub fn read(&self, values: &[ValueId]) -> Vec<TokenStream> {
        values
            .iter()
            .map(|value| self.values[value].clone())
            .collect()
    }

    /// The statements. If the last one gives just the body's results, it is returned apart, unbound.
    fn body(&mut self, body: &Body) -> (TokenStream, Option<Call>) {
        let (mut code, mut line) = (TokenStream::new(), String::new());
        for (n, statement) in body.statements.iter().enumerate() {
            code.extend(self.cite(statement, &mut line));
            let call = match &statement.op {
                Op::Written(Written::Weight(place)) => {
                    let weight = self.scope.reference(place);
                    self.values
                        .insert(statement.outputs[0], quote!(cx.weight(#weight)));
                    continue;
                }
                Op::Written(Written::For(repeat)) => {
                    code.extend(self.repeat(statement, repeat));
                    continue;
                }
                Op::Stage(lists, index) => {
                    let lists = lists.iter().map(|list| self.scope.place(list).0);
                    let index = proc_macro2::Literal::usize_unsuffixed(*index);
                    code.extend(quote!(let stage = cx.stage(&[#(#lists.len()),*], #index)?;));
                    continue;
                }
                Op::Written(Written::If(condition)) => {
                    self.branch(statement, self.scope.value(condition))
                }
                Op::IfStage(End::First) => self.branch(statement, quote!(stage.first)),
                Op::IfStage(End::Last) => self.branch(statement, quote!(stage.last)),
                _ => self.call(statement).hinted(&statement.origin),
            };
            self.release(&statement.inputs);
            if n + 1 == body.statements.len() && statement.outputs == body.results && !call.is_array
            {
                return (code, Some(call));
            }
            let names = self.define(&statement.outputs);
            let (pattern, value) = (
                if call.is_array {
                    quote!([#(#names),*])
                } else {
                    tuple(&names)
                },
                call.value(),
            );
            code.extend(if names.is_empty() {
                quote!(#value;)
            } else {
                quote!(let #pattern = #value;)
            });
            if let Op::Fused(fused) = &statement.op {
                for (output, layer) in &fused.layers {
                    let ((layer, _), name) = (self.scope.place(layer), &names[*output]);
                    code.extend(quote!(cx.trace(&#layer.layer_path, #name)?;));
                }
            }
            if statement.op == Op::Receive {
                let program = self.scope.emitter.program;
                let wide = names
                    .iter()
                    .zip(&statement.outputs)
                    .filter(|&(_, &value)| program[value].ty.element == Element::Wide);
                code.extend(wide.map(|(name, _)| quote!(cx.widened(#name);)));
            }
        }
        (code, None)
    }

    /// Tells the recorder of the statement's line, unless that is the `current` one. A region has its own.
    fn cite(&self, statement: &Statement, current: &mut String) -> Option<TokenStream> {
        let is_cited = match &statement.op {
            Op::Written(Written::Primitive(call)) => call.primitive.computes,
            Op::Written(op) => matches!(
                op,
                Written::Extern(_) | Written::Linear(_) | Written::Route(..)
            ),
            op => matches!(op, Op::Linears(_) | Op::RotateAndCache(_)),
        };
        let line = self.scope.emitter.model.sources.cite(statement.origin.span);
        let code = (is_cited && line != *current).then(|| quote!(cx.line(#line);));
        if !statement.bodies.is_empty() || ir::callee(statement).is_some() {
            current.clear();
        } else if is_cited {
            *current = line;
        }
        code
    }

    fn branch(&mut self, statement: &Statement, condition: TokenStream) -> Call {
        let [then, otherwise] = [0, 1].map(|n| {
            let arm = &statement.bodies[n];
            let outside = self.namer.clone();
            let (code, last) = self.body(arm);
            self.namer = outside;
            let result = match (last.map(|last| last.value()), arm.results.is_empty()) {
                (Some(last), true) => quote!(#last;),
                (None, true) => quote!(),
                (last, false) => last.unwrap_or_else(|| tuple(&self.read(&arm.results))),
            };
            quote!(#code #result)
        });
        let otherwise = (!otherwise.is_empty()).then(|| quote!(else { #otherwise }));
        Call {
            expression: quote!(if #condition { #then } #otherwise),
            can_fail: false,
            is_array: false,
        }
    }

    /// A carried value is one variable: before, in and after the loop.
    fn repeat(&mut self, statement: &Statement, repeat: &Loop) -> TokenStream {
        let body = &statement.bodies[0];
        let sequence = match &repeat.over {
            Sequence::Layers(layers) if repeat.pipeline.is_some() => {
                let (layers, _) = self.scope.place(layers);
                quote!(&#layers[stage.layers])
            }
            Sequence::Layers(layers) => self.scope.reference(layers),
            Sequence::Range(start, end) => {
                let (start, end) = (self.scope.value(start), self.scope.value(end));
                quote!(indices(#start, #end)?)
            }
        };
        let (mut code, mut changed, mut results) = (TokenStream::new(), Vec::new(), Vec::new());
        for (n, first) in self.read(&statement.inputs).into_iter().enumerate() {
            let (current, next, last) = (body.parameters[n], body.results[n], statement.outputs[n]);
            if self.read.contains(&last) {
                self.read.insert(current);
            }
            let variable = if current == next {
                // The value goes on under the variable that it came in with.
                self.readers_left.remove(&last);
                first
            } else {
                if !self.mutable.contains(&statement.inputs[n]) {
                    self.release(&statement.inputs[n..=n]);
                }
                self.mutable.insert(last);
                let name = self.define(&[current]).remove(0);
                code.extend(quote!(let mut #name = #first;));
                changed.push(name.clone());
                results.push(next);
                name.to_token_stream()
            };
            self.values
                .extend([(current, variable.clone()), (last, variable)]);
        }

        let variable = self
            .namer
            .name(&self.scope.emitter.model.variables[repeat.variable.0]);
        self.scope
            .variables
            .insert(repeat.variable, ident(&variable));
        let (inside, last) = self.body(&Body {
            results: results.clone(),
            ..body.clone()
        });
        let (changed, next) = (
            tuple(&changed),
            last.map_or_else(|| tuple(&self.read(&results)), |last| last.value()),
        );
        let inside = if results.is_empty() {
            inside
        } else {
            quote!(#inside #changed = #next;)
        };
        let variable = parameter(&variable, &inside);
        quote!(#code for #variable in #sequence { #inside })
    }
}

impl Call {
    /// What cannot fail launches nothing.
    fn hinted(mut self, origin: &Origin) -> Self {
        if self.can_fail && origin.overlaps {
            let expression = self.expression;
            self.expression = quote!(cx.overlapping(|| #expression));
        }
        if let Some(name) = origin.strategy.filter(|_| self.can_fail) {
            let (strategy, expression) = (ident(&name.to_upper_camel_case()), self.expression);
            self.expression = quote!(cx.tuned(Strategy::#strategy, || #expression));
        }
        self
    }

    fn value(&self) -> TokenStream {
        let expression = &self.expression;
        if self.can_fail {
            quote!(#expression?)
        } else {
            quote!(#expression)
        }
    }
}

fn readers(body: &Body) -> HashMap<ValueId, usize> {
    let statements = body.walk();
    let mut readers = HashMap::new();
    for &input in statements.iter().flat_map(|statement| &statement.inputs) {
        *readers.entry(input).or_default() += 1;
    }
    // A loop's variables are assigned at its end, and results are read after every statement.
    let inner = || statements.iter().flat_map(|statement| &statement.bodies);
    let results = inner().chain([body]).flat_map(|body| &body.results);
    for kept in inner().flat_map(|body| &body.parameters).chain(results) {
        readers.remove(kept);
    }
    readers
}

fn tuple(items: &[impl ToTokens]) -> TokenStream {
    match items {
        [only] => quote!(#only),
        _ => quote!((#(#items),*)),
    }
}
