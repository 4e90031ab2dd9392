//! Syntax trees to a checked model.
//!
//! The checker runs the model on types: each expression evaluates to an [`Item`], and an operation
//! on tensors appends a statement to the function being drafted. So a generic block is checked
//! once for each way in which it is used.

mod advice;
mod blocks;
mod builtins;
mod calls;
mod causal_conv;
mod chosen;
mod control;
mod conv2d;
mod entries;
mod experts;
mod expressions;
mod externs;
mod fixed_functions;
mod globals;
mod hints;
mod item;
mod joins;
mod layer_calls;
mod layers;
mod maths;
mod names;
pub mod part;
mod ports;
mod reshapes;
mod schedule;
mod scores;
mod shards;
mod statements;
mod token_axes;

use std::collections::{HashMap, HashSet};

use self::blocks::{Checked, Instance, Signature};
pub use self::builtins::{Arguments, Function};
pub use self::experts::ONLY_ROUTED;
pub use self::item::{Item, Layer, Operand};
pub use self::layer_calls::EMBED;
pub use self::scores::LOOKUP;
use crate::ast::{Definition, Name};
use crate::diagnostic::Diagnostic;
use crate::fixed::Fixed;
use crate::graph::{Body, Fusion, Op, Origin, Statement, Type, Value, ValueId};
use crate::limits;
use crate::load::Module;
use crate::model::{BlockId, Model, Place, VariableId};
use crate::presets::{Batching, EntryPreset, Preset};
use crate::source::Span;

/// An error has been recorded. Whatever depends on the failed part stays silent.
#[derive(Clone, Copy, Debug)]
pub struct Reported;

pub type Outcome<T> = Result<T, Reported>;

pub fn check(
    modules: &[Module],
    primitives: &'static [Function],
) -> Result<Model, Vec<Diagnostic>> {
    let main = modules.last().expect("the model's own file is loaded");
    let mut checker = Checker {
        primitives,
        ..Checker::default()
    };
    let named = (main.syntax.headers.iter()).find_map(|header| Preset::named(&header.task.text));
    checker.model.preset = named.unwrap_or_default();
    checker.batching = Some(checker.model.preset.batching);
    for module in modules {
        let is_import = module.file != main.file;
        checker.module(module, main.syntax.section.as_ref().filter(|_| is_import));
    }
    checker.entry(main).ok();
    checker.finish(main)
}

#[derive(Default)]
pub struct Checker<'a> {
    pub model: Model,
    primitives: &'static [Function],
    /// `None` in a file that models of any kind may import.
    pub batching: Option<Batching>,
    errors: Vec<Diagnostic>,
    /// The top-level names of each file.
    globals: HashMap<usize, HashMap<String, (Item, Span)>>,
    /// The keys and axes of the file whose top level is being checked.
    upcoming: Vec<&'a Name>,
    pub definitions: Vec<&'a Definition>,
    /// The definitions whose bodies have been run.
    reached: HashSet<usize>,
    /// What each of the model's blocks is an instance of.
    pub instances: Vec<Instance>,
    checked: HashMap<Signature, Outcome<Checked>>,
    frame: Frame,
    draft: Draft,
    /// The definitions being run, outermost first, each with the place that called it.
    calls: Vec<(usize, Span)>,
    depth: usize,
    expressions: usize,
    /// A limit on the model's size was passed, so nothing more is checked.
    exhausted: bool,
}

/// The scope of the block or `fn` being run.
#[derive(Default)]
struct Frame {
    file: usize,
    bindings: Vec<(String, Item)>,
    /// The places among the bindings that have been assigned to, in order.
    assigned: Vec<usize>,
    /// Where layers may be declared: the block, and the way to it from the function being drafted.
    owner: Option<(BlockId, Place)>,
    /// From the enclosing `in "prefix"` statements.
    prefix: Vec<Vec<String>>,
    /// From the enclosing `if`s.
    guards: Vec<Fixed>,
    /// The `@replicated` that covers what is being declared.
    replicated: Option<Span>,
}

/// The function being built. Inlined calls add to their caller's.
#[derive(Default)]
struct Draft {
    statements: Vec<Statement>,
    operations: usize,
    loops: usize,
    /// The outermost call that is being inlined.
    inlining: Option<(Span, String)>,
    fusion: Fusion,
    overlaps: bool,
    strategy: Option<&'static str>,
    /// If it is an `entry` inside the model's own block.
    entry: Option<&'static EntryPreset>,
}

impl Checker<'_> {
    /// Checks what the model's own block did not reach.
    fn finish(mut self, main: &Module) -> Result<Model, Vec<Diagnostic>> {
        self.uncalled_blocks(main);
        if self.errors.is_empty() {
            return Ok(self.model);
        }
        self.unreached_definitions(main);
        Err(self.errors)
    }

    fn report(&mut self, mut error: Diagnostic) -> Reported {
        // A mistake that surfaces in the standard library was made by its caller.
        let mut callers = self
            .calls
            .iter()
            .rev()
            .filter(|(_, call)| !call.is_in_library());
        if let (Some(span), Some(&(definition, call))) = (error.span, callers.next()) {
            let definition = self.definitions[definition];
            if span.is_in_library() {
                error.span = Some(call);
                error.related.retain(|(span, _)| !span.is_in_library());
            } else if call != definition.name.span
                && (!definition.is_block || !definition.generics.is_empty())
            {
                error = error.related(call, format!("in this call of `{}`", definition.name.text));
            }
        }
        if !self.exhausted {
            self.errors.push(error);
        }
        Reported
    }

    pub fn fail<T>(&mut self, error: Diagnostic) -> Outcome<T> {
        Err(self.report(error))
    }

    pub fn error<T>(&mut self, span: Span, message: impl Into<String>) -> Outcome<T> {
        self.fail(Diagnostic::new(span, message))
    }

    /// Gives up on the whole model.
    fn exhaust<T>(&mut self, span: Span, message: String) -> Outcome<T> {
        let failure = self.error(span, message);
        self.exhausted = true;
        failure
    }

    fn spend(&mut self, expressions: usize, span: Span) -> Outcome<()> {
        self.expressions += expressions;
        if self.exhausted || self.expressions > limits::EXPRESSIONS {
            let limit = limits::EXPRESSIONS;
            return self.exhaust(
                span,
                format!("the model expands to more than {limit} expressions"),
            );
        }
        if self.errors.len() > limits::ERRORS * 10 {
            return self.exhaust(span, "too many errors".to_owned());
        }
        Ok(())
    }

    /// Runs `inner` one level deeper in calls, branches and loops.
    fn descend<T>(
        &mut self,
        span: Span,
        inner: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        if self.depth == limits::DEPTH {
            let limit = limits::DEPTH;
            return self.exhaust(
                span,
                format!("calls, branches and loops are nested more than {limit} deep"),
            );
        }
        self.depth += 1;
        let outcome = inner(self);
        self.depth -= 1;
        outcome
    }

    fn bind(&mut self, name: &Name, item: Item) {
        if let Item::Tensor(value) = item {
            self.name_value(value, name);
        }
        if self.frame.bindings.len() == limits::NAMES {
            self.exhaust::<()>(
                name.span,
                format!("more than {} names are in scope", limits::NAMES),
            )
            .ok();
        }
        self.frame.bindings.push((name.text.clone(), item));
    }

    /// A value keeps its first name, unless that came from inside an inlined call.
    fn name_value(&mut self, value: ValueId, name: &Name) {
        let slot = &mut self.model.values[value.0].name;
        let is_bound = self
            .frame
            .bindings
            .iter()
            .any(|(_, item)| *item == Item::Tensor(value));
        if slot.is_none() || self.draft.inlining.is_none() && !is_bound {
            *slot = Some(name.text.clone());
        }
    }

    pub fn ty(&self, value: ValueId) -> Type {
        self.model.values[value.0].ty.clone()
    }

    pub fn shape(&self, value: ValueId) -> String {
        self.model.show_axes(&self.model.values[value.0].ty.axes)
    }

    fn value(&mut self, ty: Type) -> ValueId {
        self.model.values.push(Value { name: None, ty });
        ValueId(self.model.values.len() - 1)
    }

    fn variable(&mut self, name: &str) -> VariableId {
        self.model.variables.push(name.to_owned());
        VariableId(self.model.variables.len() - 1)
    }

    /// Appends a statement with one result.
    pub fn operation(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        ty: Type,
        span: Span,
    ) -> Outcome<ValueId> {
        let output = self.value(ty);
        self.append(op, inputs.to_vec(), vec![output], Vec::new(), span)?;
        Ok(output)
    }

    fn append(
        &mut self,
        op: Op,
        inputs: Vec<ValueId>,
        outputs: Vec<ValueId>,
        bodies: Vec<Body>,
        span: Span,
    ) -> Outcome<()> {
        self.draft.operations += 1;
        if self.draft.operations > limits::OPERATIONS {
            return self.exhaust(
                span,
                format!("a block has at most {} operations", limits::OPERATIONS),
            );
        }
        let (call, inlined) = self.draft.inlining.clone().unzip();
        let origin = Origin {
            span: call.unwrap_or(span),
            inlined,
            ends: None,
            fusion: self.draft.fusion,
            overlaps: self.draft.overlaps,
            strategy: self.draft.strategy,
        };
        self.draft.statements.push(Statement {
            op,
            inputs,
            outputs,
            bodies,
            origin,
        });
        Ok(())
    }

    /// Runs `inner` with its statements going to `statements`.
    fn within<T>(
        &mut self,
        statements: &mut Vec<Statement>,
        inner: impl FnOnce(&mut Self) -> T,
    ) -> T {
        std::mem::swap(&mut self.draft.statements, statements);
        let outcome = inner(self);
        std::mem::swap(&mut self.draft.statements, statements);
        outcome
    }
}

/// Like `collect`, but it does not stop at a failure, so that every error is reported.
pub fn every<T>(outcomes: impl IntoIterator<Item = Outcome<T>>) -> Outcome<Vec<T>> {
    outcomes
        .into_iter()
        .collect::<Vec<_>>()
        .into_iter()
        .collect()
}

/// `1 axis`, `2 axes`.
fn count(n: usize, one: &str, many: &str) -> String {
    format!("{n} {}", if n == 1 { one } else { many })
}
