//! The ways into a model: its own block, and an `entry draft` inside that.

use std::mem;

use super::blocks::{Instance, has_pipeline};
use super::item::Item;
use super::names::Sought;
use super::{Checker, Outcome, count, every};
use crate::ast::{Annotation, Definition, Entry, Name, Parameter};
use crate::diagnostic::Diagnostic;
use crate::graph::{Body, Element, Statement, Type, ValueId};
use crate::load::Module;
use crate::model::{AxisId, BlockId, Function, FunctionId, Task};
use crate::source::Span;

const DRAFT: &str = "write `entry draft(next_ids: [tokens], state: [tokens, hidden]) { .. }`";

fn ids() -> Type {
    Type {
        element: Element::TokenId,
        axes: vec![AxisId::TOKENS],
    }
}

impl Checker<'_> {
    /// Checks the block that the header names, from token ids to logits.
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
        if !["causal_lm", "diffusion"].contains(&header.task.text.as_str()) {
            let error = Diagnostic::new(
                header.task.span,
                format!("`{}` models are not implemented", header.task.text),
            );
            self.report(error.help("the kinds are `causal_lm` and `diffusion`"));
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
        if self.model.task == Task::Diffusion {
            return self.diffusion_model(definition);
        }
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
        self.model.entry = self.plain_function(block, ids(), name.span)?;
        let results = self.model.functions[self.model.entry.0]
            .body
            .results
            .clone();
        let state = (self.model.draft)
            .map(|draft| self.ty(self.model.functions[draft.0].body.parameters[1]));
        self.model.result = Some(self.result_span(block));
        self.check_results(&results, state.as_ref(), self.result_span(block))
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
    pub(super) fn by_itself<T>(
        &mut self,
        inner: impl FnOnce(&mut Self) -> T,
    ) -> (T, Vec<Statement>) {
        let mut bindings = self.frame.bindings.clone();
        bindings.retain(|(_, item)| !is_computed(item));
        let outer = mem::replace(&mut self.frame.bindings, bindings);
        let caller = mem::take(&mut self.draft);
        self.draft.is_entry = true;
        let outcome = inner(self);
        self.frame.bindings = outer;
        (outcome, mem::replace(&mut self.draft, caller).statements)
    }

    /// The model's own block, if an `entry` may stand here.
    pub(super) fn entry_owner(&mut self, span: Span) -> Outcome<BlockId> {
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

    pub(super) fn draft_entry(&mut self, entry: &Entry) -> Outcome<()> {
        let (block, [next_ids, state]) = self.draft_head(entry)?;
        let state_type = self.state_type(state)?;
        let parameters = vec![self.value(ids()), self.value(state_type.clone())];
        let span = (entry.body.statements.last()).map_or(entry.body.span, |last| last.span);
        let (results, statements) = self.by_itself(|this| {
            this.bind(&next_ids.name, Item::Tensor(parameters[0]));
            this.bind(&state.name, Item::Tensor(parameters[1]));
            let last = this.descend(span, |this| this.body(&entry.body))?;
            this.results(last, span)
        });

        // It stands even if it is wrong, so that the block is still expected to give a state.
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
        self.model.draft = Some(FunctionId(self.model.functions.len()));
        self.model.functions.push(Function { block, body });
        let fits = self.check_results(&results?.0, Some(&state_type), span);
        every([placed, fits]).map(drop)
    }

    fn draft_head<'e>(&mut self, entry: &'e Entry) -> Outcome<(BlockId, &'e [Parameter; 2])> {
        let Name { text, span } = &entry.name;
        let block = self.entry_owner(*span)?;
        let message = match entry.inputs[..].try_into() {
            _ if text != "draft" => format!("the engine runs no entry `{text}`"),
            _ if self.model.draft.is_some() => {
                return self.error(*span, "a model has one `entry draft`");
            }
            _ if entry.result.is_some() => "a draft does not state its result".to_owned(),
            Ok(inputs) => return Ok((block, inputs)),
            _ => "a draft takes the next token ids and a state".to_owned(),
        };
        self.fail(Diagnostic::new(*span, message).help(DRAFT))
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
        self.fail(Diagnostic::new(state.name.span, message).help(DRAFT))
    }
}

fn is_computed(item: &Item) -> bool {
    match item {
        Item::Tensor(_) => true,
        Item::Joined(items) | Item::Tuple(items) => items.iter().any(is_computed),
        _ => false,
    }
}
