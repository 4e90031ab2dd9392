//! Calls: matching arguments to parameters, and running a definition's body.

use std::mem;

use super::item::{Item, Layer, Operand};
use super::joins::Nesting;
use super::{Checker, Frame, Outcome, count, every};
use crate::ast::{self, Annotation, Definition, Expr, ExprForm, Name, Parameter};
use crate::diagnostic::Diagnostic;
use crate::graph::Element;
use crate::model::{Contents, Dimension};
use crate::source::Span;

#[derive(Clone)]
pub struct Argument {
    label: Option<Name>,
    value: Operand,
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
        for (position, Argument { label, value }) in arguments.into_iter().enumerate() {
            let slot = match &label {
                Some(label) => parameters
                    .iter()
                    .position(|parameter| *parameter == label.text),
                None => Some(position).filter(|&n| n < parameters.len()),
            };
            match (slot, label) {
                (Some(n), _) if matched[n].is_none() => matched[n] = Some(value),
                (Some(n), _) => {
                    return self.error(value.span, format!("`{}` is given twice", parameters[n]));
                }
                (None, Some(Name { text, span })) => {
                    let error =
                        Diagnostic::new(span, format!("`{name}` has no parameter `{text}`"));
                    return self.fail(error.suggest(&text, parameters.iter().copied()));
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
                        *axes =
                            self.distinct(Dimension::product([axes.clone(), more.clone()]), *span)?;
                    }
                    _ => {
                        let takes = count(parameters.len(), "argument", "arguments");
                        return self.error(value.span, format!("`{name}` takes {takes}"));
                    }
                },
            }
        }
        match matched[..required].iter().position(Option::is_none) {
            Some(n) => self.error(
                span,
                format!("`{name}` needs an argument for `{}`", parameters[n]),
            ),
            None => Ok(matched),
        }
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
            return self.error(
                span,
                format!(
                    "`{}` takes {takes} in `[]`, not {}",
                    definition.name.text,
                    axes.len()
                ),
            );
        }
        every(axes.into_iter().map(|product| self.distinct(product, span)))
    }

    pub(super) fn call(
        &mut self,
        callee: &Expr,
        arguments: &[ast::Argument],
        span: Span,
    ) -> Outcome<Item> {
        let (item, arguments) = (self.operand(callee), self.arguments(arguments));
        self.apply(item?, &callee_name(callee), arguments?, span)
    }

    pub(super) fn apply(
        &mut self,
        callee: Operand,
        name: &Name,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Item> {
        match callee.item {
            Item::Fixed(key) if self.choosing_key(&key).is_some() => {
                self.call_chosen(&key, name, &arguments, span)
            }
            Item::Builtin(builtin) if let Some((parameters, required)) = builtin.parameters() => {
                let matched = self.match_arguments(name, parameters, required, arguments, span)?;
                self.builtin(builtin, matched, span)
            }
            Item::Definition(n, axes) if !self.definitions[n].is_block => {
                let definition = self.definitions[n];
                let axes = self.generic_arguments(definition, axes, callee.span)?;
                let inputs = self.match_all(name, &input_names(definition), arguments, span)?;
                self.inline(span, &definition.name.text, |this| {
                    this.run(n, Frame::default(), axes, &inputs, span)
                })
            }
            Item::Layer(layer) => self.call_layer(name, &layer, arguments, span),
            Item::Either(condition, layers) => self.branch(condition, span, |this, n| {
                this.call_layer(name, &layers[n], arguments.clone(), span)
            }),
            other => {
                let message = format!(
                    "cannot call `{}`, which is {}",
                    name.text,
                    self.describe(&other)
                );
                self.fail(Diagnostic::new(callee.span, message).help(match other {
                    Item::Definition(..) | Item::Builtin(_) => {
                        "declare a `layer` of it, and call that"
                    }
                    Item::Layers(_) => "loop over it with `for`",
                    _ => "if the parenthesis starts a new statement, put `;` before it",
                }))
            }
        }
    }

    fn call_layer(
        &mut self,
        name: &Name,
        layer: &Layer,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Item> {
        self.mark_used(layer);
        let field = self.model[layer.owner].fields[layer.field].clone();
        if let Contents::Block { block, .. } = field.contents {
            let definition = self.definitions[self.instances[block.0].definition];
            let inputs = self.match_all(name, &input_names(definition), arguments, span)?;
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
        let result = self.descend(span, |this| {
            let items = every(
                definition
                    .inputs
                    .iter()
                    .zip(inputs)
                    .map(|(parameter, input)| this.accept(parameter, input)),
            )?;
            for (parameter, item) in definition.inputs.iter().zip(items) {
                // An inlined parameter's name says less than the argument's origin does.
                match this.draft.inlining {
                    Some(_) => this
                        .frame
                        .bindings
                        .push((parameter.name.text.clone(), item)),
                    None => this.bind(&parameter.name, item),
                }
            }
            this.with_fusion(&definition.hints, |this| this.body(&definition.body))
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

fn input_names(definition: &Definition) -> Vec<&str> {
    definition
        .inputs
        .iter()
        .map(|input| input.name.text.as_str())
        .collect()
}

fn callee_name(callee: &Expr) -> Name {
    match &callee.form {
        ExprForm::Name(name) => name.clone(),
        ExprForm::Subscript(list, _) => callee_name(list),
        _ => unreachable!("the grammar calls only names and their items"),
    }
}
