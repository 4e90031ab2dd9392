//! Entries that declare their ports: the tensors that a caller gives and gets, by name and shape.

use super::blocks::Instance;
use super::item::Item;
use super::{Checker, Outcome, every};
use crate::ast::{Annotation, Argument, Entry, Name, Parameter, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind};
use crate::graph::{Element, Op, Port, Type};
use crate::model::{AxisId, Dimension, Makeup, Place};
use crate::presets::{Batching, Given, Preset};
use crate::source::Span;

impl Checker<'_> {
    /// Checks the block that the header names, which holds only layers and entries.
    pub(super) fn block_of_entries(&mut self, n: usize) -> Outcome<()> {
        let (
            definition,
            Preset {
                name: kind,
                entries,
                help,
                ..
            },
        ) = (self.definitions[n], self.model.preset);
        let (Name { text, span }, first) = (&definition.name, entries[0].name);
        if definition.generics.len() + definition.settings.len() + definition.inputs.len() > 0 {
            let error = Diagnostic::new(
                *span,
                format!("the block of this `{kind}` model takes nothing"),
            );
            return self.fail(error.help(format!(
                "write `block {text} {{ .. }}`, with an `entry {first}` in it"
            )));
        }
        let block = self.instantiate(Instance::without_arguments(n))?;
        let message = match self.run_block(block, &Place::default(), &[], *span)? {
            Item::Nothing if self.entry_named(first).is_some() => return Ok(()),
            Item::Nothing => format!("this model has no `entry {first}`"),
            _ => format!("only the entries of a `{kind}` model give values"),
        };
        self.fail(Diagnostic::new(*span, message).help(*help))
    }

    /// `result` names the result's port.
    pub(super) fn declared_entry(
        &mut self,
        entry: &Entry,
        result: &str,
        given: &[Given],
    ) -> Outcome<()> {
        let inputs = Vec::from_iter(entry.inputs.iter().enumerate().map(|(n, input)| {
            let found = self.entry_input(input, &entry.inputs[..n]);
            self.bind(&input.name, found.clone().unwrap_or(Item::Failed));
            found
        }));
        let span = (entry.body.statements.last()).map_or(entry.body.span, |last| last.span);
        let last = self.descend(span, |this| this.body(&entry.body));
        let Some(shape) = &entry.result else {
            let error = Diagnostic::new(
                entry.name.span,
                "this entry does not say how its result is stored",
            );
            return self.fail(error.help("write `-> [batch, image, channel]` before its body"));
        };
        let (port, mut wanted) = self.port(result, shape, None)?;
        if wanted.first() != Some(&AxisId::TOKENS) {
            return self.error(shape.span, "a result starts with `batch`");
        }
        let result = self.floats(&last?.at(span))?;
        let mut found = self.ty(result).axes;
        let error = self.mismatch(span, &self.model.show_axes(&wanted), &wanted, &found);
        wanted.sort();
        found.sort();
        if found != wanted {
            return self.fail(error.related(shape.span, "these, in any order"));
        }
        self.append(Op::Output(port), vec![result], Vec::new(), Vec::new(), span)?;
        self.check_given(entry, given, &every(inputs)?, &wanted)
    }

    /// `output(name: tensor, ..)` gives further results, each laid out by its axes.
    pub(super) fn output(&mut self, arguments: &[Argument], span: Span) -> Outcome<Item> {
        if !self.is_dense() || self.draft.entry.is_none() || self.draft.loops > 0 {
            return self.error(
                span,
                "`output` stands in an entry that declares its result, outside any loop",
            );
        }
        every(arguments.iter().map(|Argument { label, value }| {
            let Some(Name { text, .. }) = label else {
                let error = Diagnostic::new(value.span, "this needs a name");
                return self.fail(error.help("write `output(pooler_output: ..)`"));
            };
            let tensor = self.operand(value).and_then(|it| self.floats(&it))?;
            let axes = self.ty(tensor).axes;
            if axes.first() != Some(&AxisId::TOKENS) {
                return self.error(value.span, "a result starts with `batch`");
            }
            let stored = axes.into_iter().map(|axis| vec![axis]).collect();
            let port = Port::Tensor {
                name: text.clone(),
                stored,
                default: None,
            };
            self.append(Op::Output(port), vec![tensor], Vec::new(), Vec::new(), span)
        }))
        .map(|_| Item::Nothing)
    }

    fn check_given(
        &mut self,
        entry: &Entry,
        given: &[Given],
        inputs: &[Item],
        result: &[AxisId],
    ) -> Outcome<()> {
        let text = (0..self.model.axes.len()).map(AxisId);
        let ids = [AxisId::TOKENS]
            .into_iter()
            .chain(text.filter(|&axis| self.makeup(axis).is_some()));
        let ids = Vec::from_iter(ids);
        every(given.iter().map(|given| {
            let (name, wanted, how, is_required) = match *given {
                Given::LikeResult(name) => (name, result, "with the axes of the result", true),
                Given::TokenIds(name) => (
                    name,
                    &ids[..],
                    "as `[batch, text]`, where that is the only token axis",
                    true,
                ),
                Given::Scalar { name, is_required } => {
                    (name, &[AxisId::TOKENS][..], "as `f32[batch]`", is_required)
                }
            };
            let place = entry
                .inputs
                .iter()
                .position(|input| input.name.text == name);
            let fits = match place.map(|n| &inputs[n]) {
                Some(&Item::Tensor(value)) => {
                    let Type { element, mut axes } = self.ty(value);
                    axes.sort();
                    axes == wanted
                        && (matches!(given, Given::LikeResult(_)) || element == Element::Wide)
                }
                _ => !is_required,
            };
            let span = place.map_or(entry.name.span, |n| entry.inputs[n].name.span);
            let (entry, choice) = (
                &entry.name.text,
                if is_required { "" } else { ", if at all" },
            );
            match fits {
                true => Ok(()),
                false => self.error(span, format!("`{entry}` takes `{name}` {how}{choice}")),
            }
        }))
        .map(drop)
    }

    fn entry_input(&mut self, input: &Parameter, earlier: &[Parameter]) -> Outcome<Item> {
        let Name { text, span } = &input.name;
        if earlier.iter().any(|other| other.name.text == *text) {
            return self.error(*span, format!("two parameters are named `{text}`"));
        }
        let Some(Annotation::Shape(shape)) = &input.annotation else {
            let error = Diagnostic::new(*span, "an entry's input needs a shape");
            return self.fail(error.help(format!("write `{text}: [batch, image, channel]`")));
        };
        let default = input
            .default
            .as_ref()
            .map(|it| self.evaluate_fixed(it, &Kind::Float));
        let (port, axes) = self.port(text, shape, default.transpose()?)?;
        let is_ragged = self.batching == Some(Batching::Ragged);
        if is_ragged && axes.first() != Some(&AxisId::TOKENS) {
            return self.error(shape.span, "an encoder's inputs start with `batch`");
        }
        // A narrower type could not hold an id.
        let are_ids = is_ragged && self.model.rows_and_columns(&axes).1.is_empty();
        let element = Element::of_floats(shape.wide || are_ids);
        self.operation(Op::Input(port), &[], Type { element, axes }, *span)
            .map(Item::Tensor)
    }

    /// How a tensor is stored, and its axes inside the model, where its rows come first.
    fn port(
        &mut self,
        name: &str,
        shape: &Shape,
        default: Option<Fixed>,
    ) -> Outcome<(Port, Vec<AxisId>)> {
        if shape.open {
            return self.error(shape.span, "an entry's shapes name every axis");
        }
        let all = self.product(&shape.axes)?;
        let all = self.distinct(all, shape.span)?;
        let all = self.plain(all, shape.span)?;
        let dimensions = self.axis_expressions(&shape.axes)?;
        let stored = Vec::from_iter(dimensions.iter().map(|dimension| dimension.axes()));
        let (batch, rest) = all.split_at(usize::from(
            stored
                .first()
                .is_some_and(|first| *first == [AxisId::TOKENS]),
        ));
        if rest.contains(&AxisId::TOKENS) {
            return self.error(shape.span, "`batch` comes first, and by itself");
        }
        let (mut tokens, columns): (Vec<_>, Vec<_>) = rest
            .iter()
            .partition(|&&axis| self.model[axis].tokens.is_some());
        if tokens.len() > 1 {
            tokens = vec![self.grid_of(&tokens, shape.span)?];
        }
        if tokens
            .iter()
            .any(|&axis| matches!(self.makeup(axis), Some(Makeup::Joined(_))))
        {
            return self.error(shape.span, "an entry's tensors have no joined token axis");
        }
        let port = Port::Tensor {
            name: name.to_owned(),
            stored,
            default,
        };
        if self.batching == Some(Batching::Ragged)
            && !tokens.is_empty()
            && dimensions.get(1) != Some(&Dimension::of(&tokens))
        {
            return self.error(
                shape.span,
                "an encoder's token axis follows `batch`, by itself",
            );
        }
        Ok((port, [batch, &tokens, &columns].concat()))
    }

    fn grid_of(&mut self, found: &[AxisId], span: Span) -> Outcome<AxisId> {
        let has_them = |&axis: &AxisId| matches!(self.makeup(axis), Some(Makeup::Grid(sides)) if sides.len() == found.len() && sides.iter().all(|side| found.contains(side)));
        if let Some(grid) = (0..self.model.axes.len()).map(AxisId).find(has_them) {
            return Ok(grid);
        }
        let sides = self
            .model
            .show_axes(found)
            .replace('[', "(")
            .replace(']', ")");
        let error = Diagnostic::new(span, "several token axes in one tensor must make a grid");
        self.fail(error.help(format!("declare `axis name = {sides}`")))
    }
}
