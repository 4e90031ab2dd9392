//! The ways into a model: its own block, and the entries inside that which its preset has.

use std::mem;

use super::blocks::{Instance, has_pipeline};
use super::item::Item;
use super::names::Sought;
use super::{Checker, Outcome, count, every};
use crate::ast::{Annotation, Definition, Entry, Name, Parameter};
use crate::diagnostic::Diagnostic;
use crate::graph::{Body, Element, Statement, Type, ValueId};
use crate::load::Module;
use crate::model::{self, AxisId, BlockId, Function, FunctionId};
use crate::presets::{Batching, EntryPreset, PRESETS, Ports, Preset};
use crate::primitive::Reads;
use crate::source::Span;

fn ids() -> Type {
    Type {
        element: Element::TokenId,
        axes: vec![AxisId::TOKENS],
    }
}

impl Checker<'_> {
    /// Checks the block that the header names.
    pub(super) fn entry(&mut self, main: &Module) -> Outcome<()> {
        let header = match main.syntax.headers.as_slice() {
            [header] => header,
            [] => {
                let error = Diagnostic::new(
                    Span {
                        file: main.file,
                        start: 0,
                        end: 0,
                    },
                    "this file names no model",
                );
                return self
                    .fail(error.help("start it with `model Name: causal_lm for \"model_type\"`"));
            }
            [first, second, ..] => {
                let error = Diagnostic::new(second.name.span, "a file has one `model`");
                return self.fail(error.related(first.name.span, "the first"));
            }
        };
        if Preset::named(&header.task.text).is_none() {
            let error = Diagnostic::new(
                header.task.span,
                format!("`{}` models are not implemented", header.task.text),
            );
            let kinds = PRESETS
                .each_ref()
                .map(|preset| format!("`{}`", preset.name));
            self.report(error.help(format!("the kinds are {}", kinds.join(", "))));
        }
        self.model.auto = self.shard_hint(&header.hints, "auto");
        self.model.name = header.name.text.clone();
        self.model.model_types =
            Vec::from_iter(header.model_types.iter().map(|it| it.text.clone()));
        let Name { text, span } = &header.name;
        if self.global(main.file, text).is_none() {
            let error = Diagnostic::new(
                *span,
                format!("there is no block `{text}` for this model to run"),
            );
            let error = error.help(format!("define `block {text}(ids: [tokens]) {{ .. }}`"));
            let blocks = main
                .syntax
                .definitions
                .iter()
                .map(|block| block.name.text.as_str());
            return self.fail(error.suggest(text, blocks));
        }
        let definition = match self.lookup(&header.name, Sought::Block)? {
            Item::Definition(n, _) if self.definitions[n].external.is_some() => {
                return self.error(header.name.span, "a model's own block cannot be `extern`");
            }
            Item::Definition(n, _) if self.definitions[n].is_block => n,
            other => return self.expected("a block", &other.at(header.name.span)),
        };
        match self.model.preset.entries[0].ports {
            Ports::Fixed { .. } => self.block_as_entry(definition)?,
            Ports::Declared { .. } => self.block_of_entries(definition)?,
        }
        let order = self.model.preset.entries;
        (self.model.entries)
            .sort_by_key(|entry| order.iter().position(|it| it.name == entry.preset.name));
        self.check_batching()
    }

    pub(super) fn is_dense(&self) -> bool {
        matches!(self.batching, Some(Batching::Dense | Batching::Ragged))
    }

    fn check_batching(&mut self) -> Outcome<()> {
        let statements = self
            .model
            .functions
            .iter()
            .flat_map(|function| function.body.walk());
        let unfit = statements.filter(|it| it.op.reads() == Reads::Sequence && self.is_dense());
        let spans = Vec::from_iter(unfit.map(|it| it.origin.span));
        every(
            spans
                .into_iter()
                .map(|span| self.error::<()>(span, "only a `causal_lm` model can run this")),
        )
        .map(drop)
    }

    pub(super) fn entry_named(&self, name: &str) -> Option<FunctionId> {
        let found = self
            .model
            .entries
            .iter()
            .find(|entry| entry.preset.name == name);
        found.map(|entry| entry.function)
    }

    /// The block itself goes from token ids to logits.
    fn block_as_entry(&mut self, definition: usize) -> Outcome<()> {
        let Definition {
            name,
            generics,
            settings,
            inputs,
            ..
        } = self.definitions[definition];
        if !generics.is_empty() || !settings.is_empty() || inputs.len() != 1 {
            let error = Diagnostic::new(name.span, "a model's own block takes only the token ids");
            return self.fail(error.help(format!("write `block {}(ids: [tokens])`", name.text)));
        }
        let block = self.instantiate(Instance::without_arguments(definition))?;
        let (function, result) = (
            self.plain_function(block, ids(), name.span)?,
            self.result_span(block),
        );
        let body = |function: FunctionId| &self.model.functions[function.0].body;
        let state =
            (self.model.entries.first()).map(|draft| self.ty(body(draft.function).parameters[1]));
        let (results, preset) = (
            body(function).results.clone(),
            &self.model.preset.entries[0],
        );
        self.model.entries.push(model::Entry {
            preset,
            function,
            result,
        });
        self.check_results(&results, state.as_ref(), result)
    }

    /// Logits, and then a state where there is a draft.
    fn check_results(
        &mut self,
        results: &[ValueId],
        state: Option<&Type>,
        span: Span,
    ) -> Outcome<()> {
        let found = match (results, state) {
            (&[logits], None) | (&[logits, _], Some(_))
                if !matches!(self.ty(logits).axes[..], [AxisId::TOKENS, _]) =>
            {
                format!("`{}`", self.shape(logits))
            }
            (&[_, next], Some(state)) if self.ty(next).axes != state.axes => {
                format!("the state `{}`", self.shape(next))
            }
            ([_], None) | ([_, _], Some(_)) => return Ok(()),
            _ => count(results.len(), "value", "values"),
        };
        let state = state.map(|state| self.model.show_axes(&state.axes));
        let state = state.map(|axes| format!("and the draft's state, `{axes}`, "));
        let state = state.unwrap_or_default();
        self.error(
            span,
            format!("expected logits, `[tokens, vocab]`, {state}found {found}"),
        )
    }

    /// Runs `inner` as a function of its own, which sees the block's layers but no tensor.
    fn by_itself<T>(
        &mut self,
        preset: &'static EntryPreset,
        inner: impl FnOnce(&mut Self) -> T,
    ) -> (T, Vec<Statement>) {
        let mut bindings = self.frame.bindings.clone();
        bindings.retain(|(_, item)| !is_computed(item));
        let outer = mem::replace(&mut self.frame.bindings, bindings);
        let caller = mem::take(&mut self.draft);
        self.draft.entry = Some(preset);
        let outcome = inner(self);
        self.frame.bindings = outer;
        (outcome, mem::replace(&mut self.draft, caller).statements)
    }

    /// The model's own block, if an `entry` may stand here.
    fn entry_owner(&mut self, span: Span) -> Outcome<BlockId> {
        match self.frame.owner {
            Some((block, _)) if self.depth == 1 && self.model[block].name == self.model.name => {
                Ok(block)
            }
            _ => self.error(
                span,
                "an `entry` stands in the model's own block, outside any `if` or loop",
            ),
        }
    }

    /// An `entry` inside the model's own block.
    pub(super) fn inner_entry(&mut self, entry: &Entry) -> Outcome<()> {
        let (Name { text, span }, Preset { entries, help, .. }) = (&entry.name, self.model.preset);
        let block = self.entry_owner(*span)?;
        let is_block = matches!(entries[0].ports, Ports::Fixed { .. });
        let Some(preset) = entries[usize::from(is_block)..]
            .iter()
            .find(|it| it.name == text)
        else {
            let error = Diagnostic::new(*span, format!("the engine runs no entry `{text}`"));
            return self.fail(error.help(*help));
        };
        if self.entry_named(text).is_some() {
            return self.error(*span, format!("a model has one `entry {text}`"));
        }
        let result = (entry.body.statements.last()).map_or(entry.body.span, |last| last.span);
        let (outcome, body) = match preset.ports {
            Ports::Fixed { .. } => self.draft_entry(entry, preset, result)?,
            Ports::Declared { result, given, .. } => {
                let (outcome, statements) =
                    self.by_itself(preset, |this| this.declared_entry(entry, result, given));
                (
                    outcome,
                    Body {
                        parameters: Vec::new(),
                        statements,
                        results: Vec::new(),
                    },
                )
            }
        };
        // It stands even if it is wrong, so that it is not also reported as missing.
        let function = FunctionId(self.model.functions.len());
        self.model.functions.push(Function { block, body });
        self.model.entries.push(model::Entry {
            preset,
            function,
            result,
        });
        outcome
    }

    fn draft_entry(
        &mut self,
        entry: &Entry,
        preset: &'static EntryPreset,
        span: Span,
    ) -> Outcome<(Outcome<()>, Body)> {
        let ([next_ids, state], None) = (&entry.inputs[..], &entry.result) else {
            let message = match entry.result {
                Some(_) => "a draft does not state its result",
                None => "a draft takes the next token ids and a state",
            };
            return self
                .fail(Diagnostic::new(entry.name.span, message).help(self.model.preset.help));
        };
        let state_type = self.state_type(state)?;
        let parameters = vec![self.value(ids()), self.value(state_type.clone())];
        let (results, statements) = self.by_itself(preset, |this| {
            this.bind(&next_ids.name, Item::Tensor(parameters[0]));
            this.bind(&state.name, Item::Tensor(parameters[1]));
            let last = this.descend(span, |this| this.body(&entry.body))?;
            this.results(last, span)
        });

        let body = Body {
            parameters,
            statements,
            results: results.clone().map_or(Vec::new(), |(results, _)| results),
        };
        let placed = match has_pipeline(&body) {
            true => self.error(
                entry.name.span,
                "a draft runs on the last stage, so it has no `@pipeline` loop",
            ),
            false => Ok(()),
        };
        let fits =
            results.and_then(|(results, _)| self.check_results(&results, Some(&state_type), span));
        Ok((every([placed, fits]).map(drop), body))
    }

    fn state_type(&mut self, state: &Parameter) -> Outcome<Type> {
        if let Some(Annotation::Shape(shape)) = &state.annotation
            && !shape.open
            && !shape.wide
        {
            let axes = self.product(&shape.axes)?;
            let axes = self.distinct(axes, shape.span)?;
            let axes = self.plain(axes, shape.span)?;
            if let [AxisId::TOKENS, _, ..] = axes[..] {
                let element = Element::Narrow;
                return Ok(Type { element, axes });
            }
        }
        let message = "a state is a row of the model's own floats for each token";
        self.fail(Diagnostic::new(state.name.span, message).help(self.model.preset.help))
    }
}

fn is_computed(item: &Item) -> bool {
    match item {
        Item::Tensor(_) => true,
        Item::Joined(items) | Item::Tuple(items) => items.iter().any(is_computed),
        _ => false,
    }
}
