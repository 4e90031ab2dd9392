//! Calls: matching arguments to parameters, and running a definition's body.

use std::mem;

use super::builtins::Builtin;
use super::item::{Item, Layer, Operand};
use super::joins::Nesting;
use super::names::{Sought, suggest};
use super::{Checker, Frame, Outcome, Reported, count, every};
use crate::ast::{self, Annotation, Definition, Expr, ExprForm, Name, Parameter};
use crate::diagnostic::Diagnostic;
use crate::graph::Element;
use crate::model::{Contents, Dimension};
use crate::source::Span;

#[derive(Clone)]
pub struct Argument {
    pub label: Option<Name>,
    pub value: Operand,
}

impl Checker<'_> {
    pub(super) fn arguments(&mut self, arguments: &[ast::Argument]) -> Outcome<Vec<Argument>> {
        every(arguments.iter().map(|argument| {
            Ok(Argument {
                label: argument.label.clone(),
                value: self.operand(&argument.value)?,
            })
        }))
    }

    /// An argument for each parameter. Only those after the first `required` can be `None`.
    pub(super) fn match_arguments(
        &mut self,
        callee: &Name,
        parameters: &[&str],
        required: usize,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Vec<Option<Operand>>> {
        let mut matched: Vec<Option<Operand>> = vec![None; parameters.len()];
        let name = &callee.text;
        let takes = match parameters {
            [] => format!("`{name}` takes no arguments"),
            _ => format!("`{name}` takes `({})`", parameters.join(", ")),
        };
        let given = arguments.len();
        every(
            arguments
                .into_iter()
                .enumerate()
                .map(|(position, Argument { label, value })| {
                    let slot = match &label {
                        Some(label) => parameters
                            .iter()
                            .position(|parameter| *parameter == label.text),
                        None => Some(position).filter(|&n| n < parameters.len()),
                    };
                    match (slot, label) {
                        (Some(n), _) if let Some(first) = &matched[n] => {
                            let error = Diagnostic::new(
                                value.span,
                                format!("`{}` is given twice", parameters[n]),
                            );
                            return self.fail(error.related(first.span, "the first"));
                        }
                        (Some(n), _) => matched[n] = Some(value),
                        (None, Some(Name { text, span })) => {
                            let error = Diagnostic::new(
                                span,
                                format!("`{name}` has no parameter `{text}`"),
                            );
                            return self.fail(suggest(error.help(&takes), &text, parameters));
                        }
                        // Further axes multiply the last, as in `mean(x, heads, dim)`.
                        (None, None) => match (matched.last_mut(), &value.item) {
                            (
                                Some(Some(Operand {
                                    item: Item::Axes(axes),
                                    span,
                                })),
                                Item::Axes(more),
                            ) => {
                                *span = span.to(value.span);
                                *axes = self.distinct(
                                    Dimension::product([axes.clone(), more.clone()]),
                                    *span,
                                )?;
                            }
                            _ => {
                                let message = format!(
                                    "`{name}` is given {}, which is too many",
                                    count(given, "argument", "arguments")
                                );
                                return self
                                    .fail(Diagnostic::new(value.span, message).help(&takes));
                            }
                        },
                    }
                    Ok(())
                }),
        )?;
        let missing = Vec::from_iter(
            (0..required)
                .filter(|&n| matched[n].is_none())
                .map(|n| parameters[n]),
        );
        if missing.is_empty() {
            return Ok(matched);
        }
        let message = format!(
            "`{name}` needs an argument for `{}`",
            missing.join("` and for `")
        );
        self.fail(Diagnostic::new(span, message).help(takes))
    }

    fn match_all(
        &mut self,
        callee: &Name,
        parameters: &[&str],
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Vec<Operand>> {
        let matched =
            self.match_arguments(callee, parameters, parameters.len(), arguments, span)?;
        Ok(matched.into_iter().flatten().collect())
    }

    /// An argument for each of a definition's parameters. A default sees the names of that definition's file.
    pub(super) fn match_or_default(
        &mut self,
        callee: &Name,
        parameters: &[Parameter],
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Vec<Operand>> {
        let names = Vec::from_iter(parameters.iter().map(|it| it.name.text.as_str()));
        let required = parameters
            .iter()
            .rposition(|it| it.default.is_none())
            .map_or(0, |last| last + 1);
        let given = self.match_arguments(callee, &names, required, arguments, span)?;
        every(given.into_iter().zip(parameters).map(|pair| match pair {
            (Some(operand), _) => Ok(operand),
            (None, Parameter { name, default, .. }) => {
                let caller = mem::replace(
                    &mut self.frame,
                    Frame {
                        file: name.span.file,
                        ..Frame::default()
                    },
                );
                let operand =
                    self.descend(span, |this| this.operand(default.as_ref().ok_or(Reported)?));
                self.frame = caller;
                operand
            }
        }))
    }

    /// A definition with one axis parameter takes several axes as their product.
    pub(super) fn generic_arguments(
        &mut self,
        definition: &Definition,
        axes: Vec<Dimension>,
        span: Span,
    ) -> Outcome<Vec<Dimension>> {
        let axes = if definition.generics.len() == 1 && !axes.is_empty() {
            vec![Dimension::product(axes)]
        } else {
            axes
        };
        if axes.len() != definition.generics.len() {
            let takes = count(definition.generics.len(), "axis", "axes");
            let name = &definition.name.text;
            let error = Diagnostic::new(
                span,
                format!("`{name}` takes {takes} in `[]`, not {}", axes.len()),
            );
            let generics =
                Vec::from_iter(definition.generics.iter().map(|axis| axis.text.as_str()));
            return self.fail(match generics[..] {
                [] => error,
                _ => error.help(format!(
                    "it is declared as `{name}[{}]`",
                    generics.join(", ")
                )),
            });
        }
        every(axes.into_iter().map(|product| self.distinct(product, span)))
    }

    pub(super) fn call(
        &mut self,
        callee: &Expr,
        arguments: &[ast::Argument],
        span: Span,
    ) -> Outcome<Item> {
        let item = match &callee.form {
            ExprForm::Name(name) => self
                .spend(1, span)
                .and_then(|()| self.lookup(name, Sought::Callee)),
            _ => self.evaluate(callee),
        };
        match item {
            Ok(Item::Builtin(Builtin::Schedule)) => return self.schedule(arguments, span),
            Ok(Item::Builtin(Builtin::Output)) => return self.output(arguments, span),
            _ => {}
        }
        let arguments = self.arguments(arguments);
        self.apply(
            item?.at(callee.span),
            &callee_name(callee),
            arguments?,
            span,
        )
    }

    pub(super) fn apply(
        &mut self,
        callee: Operand,
        name: &Name,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Item> {
        match callee.item.clone() {
            Item::Fixed(key) if self.choosing_key(&key).is_some() => {
                self.call_chosen(&key, name, &arguments, span)
            }
            Item::Builtin(Builtin::Function(function)) => {
                self.call_function(function, name, arguments, span)
            }
            Item::Builtin(Builtin::Math(math)) => {
                let operands = self.match_all(name, math.parameters(), arguments, span)?;
                self.call_math(math, &operands, span)
            }
            Item::Builtin(Builtin::Schedule | Builtin::Output) => self.error(
                span,
                "`schedule` and `output` cannot be passed as functions",
            ),
            Item::Definition(n, axes) if !self.definitions[n].is_block => {
                let definition = self.definitions[n];
                let axes = self.generic_arguments(definition, axes, callee.span)?;
                let inputs = self.match_or_default(name, &definition.inputs, arguments, span)?;
                // What a function of layers does is cited by its own lines, as a block's is.
                let has_layers = inputs
                    .iter()
                    .any(|input| matches!(input.item, Item::Layer(_) | Item::Either(..)));
                let run = |this: &mut Self| this.run(n, Frame::default(), axes, &inputs, span);
                if has_layers {
                    run(self)
                } else {
                    self.inline(span, &definition.name.text, run)
                }
            }
            Item::Layer(layer) => self.call_layer(name, &layer, arguments, span),
            Item::Either(condition, layers) => self.branch(condition, span, |this, n| {
                this.call_layer(name, &layers[n], arguments.clone(), span)
            }),
            _ => self.fail(self.uncallable(&callee, name)),
        }
    }

    fn call_layer(
        &mut self,
        name: &Name,
        layer: &Layer,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Item> {
        self.refuse_experts(layer, span)?;
        self.mark_used(layer);
        let field = self.model[layer.owner].fields[layer.field].clone();
        if let Contents::Block { block, .. } = field.contents {
            let definition = self.definitions[self.instances[block.0].definition];
            let inputs = self.match_or_default(name, &definition.inputs, arguments, span)?;
            return self.call_block(block, &layer.place, &inputs, span);
        }
        if let Contents::Extern(external) = &field.contents {
            let names = Vec::from_iter(external.inputs.iter().map(|(name, _)| name.as_str()));
            let inputs = self.match_all(name, &names, arguments, span)?;
            return self.call_external(external, layer.place.clone(), &inputs, span);
        }
        let input = self.match_all(name, &["x"], arguments, span)?.remove(0);
        self.primitive_layer(&field, layer.place.clone(), &input, span)
    }

    /// Attributes the statements that `inner` adds to this call, unless an outer one is inlined.
    pub(super) fn inline<T>(
        &mut self,
        span: Span,
        name: &str,
        inner: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = self.draft.inlining.clone();
        self.draft
            .inlining
            .get_or_insert_with(|| (span, name.to_owned()));
        let outcome = inner(self);
        self.draft.inlining = outer;
        outcome
    }

    /// Runs a definition's body in `frame`.
    pub(super) fn run(
        &mut self,
        n: usize,
        mut frame: Frame,
        axes: Vec<Dimension>,
        inputs: &[Operand],
        span: Span,
    ) -> Outcome<Item> {
        let definition = self.definitions[n];
        if self.calls.iter().any(|&(active, _)| active == n) {
            let error = Diagnostic::new(span, format!("`{}` calls itself", definition.name.text));
            return self.fail(error.help("recursion is not allowed; use a loop"));
        }
        frame.file = definition.name.span.file;
        let generics = definition.generics.iter().map(|name| name.text.clone());
        frame
            .bindings
            .extend(generics.zip(axes.into_iter().map(Item::Axes)));
        let caller = mem::replace(&mut self.frame, frame);
        self.calls.push((n, span));
        self.reached.insert(n);
        let result = self.descend(span, |this| {
            let pairs = definition.inputs.iter().zip(inputs);
            let items =
                Vec::from_iter(pairs.map(|(parameter, input)| this.accept(parameter, input)));
            // The body is checked even if an input is wrong.
            for (parameter, item) in definition.inputs.iter().zip(&items) {
                let item = item.clone().unwrap_or(Item::Failed);
                // An inlined parameter's name says less than the argument's origin does.
                match this.draft.inlining {
                    Some(_) => this
                        .frame
                        .bindings
                        .push((parameter.name.text.clone(), item)),
                    None => this.bind(&parameter.name, item),
                }
            }
            let result = this.with_fusion(&definition.hints, |this| this.body(&definition.body));
            every(items).and(result)
        });
        self.calls.pop();
        self.frame = caller;
        result
    }

    fn accept(&mut self, parameter: &Parameter, input: &Operand) -> Outcome<Item> {
        match &parameter.annotation {
            None => Ok(input.item.clone()),
            Some(Annotation::Shape(shape)) => {
                let axes = self.product(&shape.axes)?;
                let axes = self.distinct(axes, shape.span)?;
                let parts = self.parts_for(input, &axes)?;
                let parts = every(parts.iter().zip(axes.parts()).map(|(part, wanted)| {
                    let mut value = if shape.wide {
                        self.floats(part)?
                    } else {
                        self.tensor(part)?
                    };
                    self.check_shape(value, wanted, shape, input.span)?;
                    if shape.wide {
                        value = self.cast(value, Element::Wide, input.span)?;
                    }
                    Ok(Item::Tensor(value))
                }))?;
                Ok(Nesting::of_axes(&axes).fill(&mut parts.into_iter()))
            }
            Some(Annotation::Kind(_)) => match self.setting_kind(parameter)? {
                Some(kind) => self.fixed(input, &kind).map(Item::Fixed),
                None if self.is_function(&input.item) => Ok(input.item.clone()),
                None => self.expected("a function", input),
            },
        }
    }
}

fn callee_name(callee: &Expr) -> Name {
    match &callee.form {
        ExprForm::Name(name) => name.clone(),
        ExprForm::Subscript(list, _) => callee_name(list),
        _ => unreachable!("the grammar calls only names and their items"),
    }
}
