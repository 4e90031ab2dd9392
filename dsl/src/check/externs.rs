//! `extern` blocks: a signature and a sharding rule, whose implementation is the user's.

use std::collections::BTreeSet;
use std::mem;

use super::hints::find;
use super::item::{Item, Operand};
use super::{Checker, Frame, Outcome, Reported, every};
use crate::ast::{Annotation, AxisExpr, Definition, Name, Parameter, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::Fixed;
use crate::graph::{Element, Op, Type};
use crate::model::{AxisId, Dimension, Extern, Place};
use crate::source::Span;

impl Checker<'_> {
    /// The layer that is declared at `span`, of the `n`th definition.
    pub(super) fn external(
        &mut self,
        n: usize,
        axes: Vec<Dimension>,
        settings: Vec<Fixed>,
        span: Span,
    ) -> Outcome<Extern> {
        let definition = self.definitions[n];
        for product in &axes {
            let product = self.stored(product.clone(), span)?;
            self.plain(product, span)?;
        }
        let generics = definition.generics.iter().map(|name| name.text.clone());
        let frame = Frame {
            file: definition.name.span.file,
            bindings: generics.zip(axes.iter().cloned().map(Item::Axes)).collect(),
            ..Frame::default()
        };
        let caller = mem::replace(&mut self.frame, frame);
        self.calls.push((n, span));
        let layer = self.signature(definition, axes, settings);
        self.calls.pop();
        self.frame = caller;
        layer
    }

    fn signature(
        &mut self,
        definition: &Definition,
        axes: Vec<Dimension>,
        settings: Vec<Fixed>,
    ) -> Outcome<Extern> {
        let shapes = definition.external.as_ref().ok_or(Reported)?;
        let fixed =
            every(
                definition
                    .settings
                    .iter()
                    .map(|setting| match self.setting_kind(setting)? {
                        Some(_) => Ok(()),
                        None => self.error(
                            setting.name.span,
                            "an `extern` block cannot take a function",
                        ),
                    }),
            );
        let inputs = every(definition.inputs.iter().map(|input| self.input(input)));
        let results = every(shapes.iter().map(|shape| self.result_type(shape)));
        let [passes, sums] = ["passes", "sums"].map(|hint| self.hinted_axes(definition, hint));
        let (inputs, results, mut passes, mut sums) = (inputs?, results?, passes?, sums?);
        fixed?;
        let types = inputs.iter().map(|(_, ty)| ty).chain(&results);
        let mut all = BTreeSet::from_iter(types.flat_map(|ty| ty.axes.clone()));
        all.extend(axes.iter().flat_map(Dimension::axes));
        // One axis may be given for two parameters, and is whole unless the hints name both.
        let hinted = || passes.iter().chain(&sums);
        let mut whole = all.clone();
        whole.retain(|&axis| axis != AxisId::TOKENS && hinted().all(|&(other, _)| other != axis));
        for (generic, given) in definition.generics.iter().zip(&axes) {
            if hinted().all(|(_, name)| name.text != generic.text) {
                whole.extend(given.axes());
            }
        }
        passes.retain(|(axis, _)| !whole.contains(axis));
        sums.retain(|(axis, _)| !whole.contains(axis));

        let rules = passes
            .iter()
            .map(|one| (one, true))
            .chain(sums.iter().map(|one| (one, false)));
        every(rules.map(|(&(axis, name), stays)| {
            let error = |problem| Diagnostic::new(name.span, format!("`{}` {problem}", name.text));
            let is_odd = results
                .iter()
                .any(|result| result.axes.contains(&axis) != stays);
            let error = match is_odd != stays {
                _ if axis == AxisId::TOKENS => error("is never split over tensor-parallel ranks"),
                _ if !all.contains(&axis) => error("is not an axis of this block"),
                found if found == stays => return Ok(()),
                true => error("cannot be summed over, since the result has it")
                    .help("an axis that the result keeps goes in `@passes`"),
                false => error("cannot pass through, since the result lacks it")
                    .help("an axis that the block sums over goes in `@sums`"),
            };
            self.fail(error)
        }))?;
        let [passes, sums] = [passes, sums].map(|named| {
            Vec::from_iter(BTreeSet::from_iter(named.into_iter().map(|(axis, _)| axis)))
        });
        Ok(Extern {
            name: definition.name.text.clone(),
            axes,
            settings,
            inputs,
            results,
            passes,
            sums,
            needs_whole: whole.into_iter().collect(),
            span: definition.name.span,
        })
    }

    fn input(&mut self, input: &Parameter) -> Outcome<(String, Type)> {
        let Name { text, span } = &input.name;
        let Some(Annotation::Shape(shape)) = &input.annotation else {
            let error = Diagnostic::new(*span, "an `extern` block's input needs a shape");
            return self.fail(error.help(format!("write `{text}: [tokens, width]`")));
        };
        Ok((text.clone(), self.exact_type(shape)?))
    }

    fn result_type(&mut self, shape: &Shape) -> Outcome<Type> {
        let result = self.exact_type(shape)?;
        if !matches!(result.axes[..], [AxisId::TOKENS, _, ..]) {
            return self.error(
                shape.span,
                "an `extern` block gives `[tokens, ..]`, with at least one more axis",
            );
        }
        Ok(result)
    }

    fn exact_type(&mut self, shape: &Shape) -> Outcome<Type> {
        if shape.open {
            let error = Diagnostic::new(shape.span, "an `extern` block's shapes name every axis");
            return self.fail(
                error.help("write `tokens` for `..`; an axis parameter can stand for several axes"),
            );
        }
        let axes = self.product(&shape.axes)?;
        let axes = self.distinct(axes, shape.span)?;
        Ok(Type {
            element: Element::of_floats(shape.wide),
            axes: self.plain(axes, shape.span)?,
        })
    }

    /// Each axis that a hint names, with the name that stands for it.
    fn hinted_axes<'d>(
        &mut self,
        definition: &'d Definition,
        hint: &str,
    ) -> Outcome<Vec<(AxisId, &'d Name)>> {
        let hint = find(&definition.hints, &[hint]);
        let names = hint
            .iter()
            .flat_map(|hint| &hint.arguments)
            .map(|argument| &argument.name);
        let named = every(names.map(|name| {
            let axes = self.axis_expression(&AxisExpr::Named(name.clone()))?.axes();
            Ok(axes.into_iter().map(move |axis| (axis, name)))
        }))?;
        Ok(named.into_iter().flatten().collect())
    }

    pub(super) fn call_external(
        &mut self,
        layer: &Extern,
        place: Place,
        inputs: &[Operand],
        span: Span,
    ) -> Outcome<Item> {
        let values = every(
            inputs
                .iter()
                .zip(&layer.inputs)
                .map(|(input, (_, wanted))| {
                    let value = self.floats(input)?;
                    let found = self.ty(value).axes;
                    if found != wanted.axes {
                        let shown = self.model.show_axes(&wanted.axes);
                        let error = self.mismatch(input.span, &shown, &wanted.axes, &found);
                        return self.fail(error.related(layer.span, "the block is declared here"));
                    }
                    self.cast(value, wanted.element, input.span)
                }),
        )?;
        let outputs = Vec::from_iter(layer.results.iter().map(|ty| self.value(ty.clone())));
        self.append(Op::Extern(place), values, outputs.clone(), Vec::new(), span)?;
        Ok(match outputs[..] {
            [only] => Item::Tensor(only),
            _ => Item::Tuple(outputs.into_iter().map(Item::Tensor).collect()),
        })
    }
}
