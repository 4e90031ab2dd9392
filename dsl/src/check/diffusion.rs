//! The entries of a diffusion model: their inputs and results, and the `schedule`.

use super::blocks::Instance;
use super::item::Item;
use super::{Checker, Outcome, every};
use crate::ast::{Annotation, Argument, AxisExpr, Entry, Name, Parameter, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind, Term};
use crate::graph::{Body, Element, Op, Port, Type};
use crate::model::{AxisId, Function, FunctionId, Makeup, Place, Schedule};
use crate::source::Span;

const ENTRIES: &str =
    "a `diffusion` model has an `entry forward`, and for `denoise` an `entry velocity`";
const SCHEDULE: &str = "write `schedule(row: height / 16, ..)` at the start of `entry velocity`";

impl Checker<'_> {
    /// Checks the block that the header names, which holds only layers and entries.
    pub(super) fn diffusion_model(&mut self, n: usize) -> Outcome<()> {
        let definition = self.definitions[n];
        let Name { text, span } = &definition.name;
        if definition.generics.len() + definition.settings.len() + definition.inputs.len() > 0 {
            let error = Diagnostic::new(*span, "a `diffusion` model's own block takes nothing");
            return self.fail(error.help(format!(
                "write `block {text} {{ .. }}`, with an `entry forward` in it"
            )));
        }
        let block = self.instantiate(Instance::without_arguments(n))?;
        let result = self.run_block(block, &Place::default(), &[], *span)?;
        if result != Item::Nothing || !self.entries.contains(&"forward") {
            let message = match result {
                Item::Nothing => "this model has no `entry forward`",
                _ => "only the entries of a `diffusion` model give values",
            };
            return self.fail(Diagnostic::new(*span, message).help(ENTRIES));
        }
        let statements = self
            .model
            .functions
            .iter()
            .flat_map(|function| function.body.walk());
        let foreign = Vec::from_iter(
            statements
                .filter(|it| needs_sequences(&it.op))
                .map(|it| it.origin.span),
        );
        every(
            foreign
                .into_iter()
                .map(|span| self.error::<()>(span, "only a `causal_lm` model can run this")),
        )
        .map(drop)
    }

    pub(super) fn diffusion_entry(&mut self, entry: &Entry) -> Outcome<()> {
        let Name { text, span } = &entry.name;
        let block = self.entry_owner(*span)?;
        let Some(name) = ["forward", "velocity"]
            .into_iter()
            .find(|name| name == text)
        else {
            let error = Diagnostic::new(*span, format!("the engine runs no entry `{text}`"));
            return self.fail(error.help(ENTRIES));
        };
        if self.entries.contains(&name) {
            return self.error(*span, format!("a model has one `entry {name}`"));
        }
        self.entries.push(name);
        let (outcome, statements) = self.by_itself(|this| this.entry_body(entry));
        let (id, body) = (
            FunctionId(self.model.functions.len()),
            Body {
                parameters: Vec::new(),
                statements,
                results: Vec::new(),
            },
        );
        self.model.functions.push(Function { block, body });
        match name {
            "forward" => self.model.entry = id,
            _ => self.model.velocity = Some(id),
        }
        outcome
    }

    fn entry_body(&mut self, entry: &Entry) -> Outcome<()> {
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
        let (port, mut wanted) = self.port("sample", shape)?;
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
        let inputs = every(inputs)?;
        if entry.name.text == "velocity" {
            self.check_velocity(entry, &inputs, &wanted)?;
        }
        Ok(())
    }

    /// The sampling loop gives these inputs, and adds the result to the first.
    fn check_velocity(&mut self, entry: &Entry, inputs: &[Item], result: &[AxisId]) -> Outcome<()> {
        let per_sample = [AxisId::TOKENS];
        let needed = [
            ("latents", result, "with the axes of the result"),
            ("timestep", &per_sample, "as `f32[batch]`"),
            ("guidance", &per_sample, "as `f32[batch]`, if at all"),
        ];
        every(needed.map(|(name, wanted, how)| {
            let place = entry
                .inputs
                .iter()
                .position(|input| input.name.text == name);
            let fits = match place.map(|n| &inputs[n]) {
                Some(&Item::Tensor(value)) => {
                    let Type { element, mut axes } = self.ty(value);
                    axes.sort();
                    axes == wanted && (name == "latents" || element == Element::Wide)
                }
                _ => name == "guidance",
            };
            let span = place.map_or(entry.name.span, |n| entry.inputs[n].name.span);
            match fits {
                true => Ok(()),
                false => self.error(span, format!("`velocity` takes `{name}` {how}")),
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
        let (port, axes) = self.port(text, shape)?;
        let element = Element::of_floats(shape.wide);
        self.operation(Op::Input(port), &[], Type { element, axes }, *span)
            .map(Item::Tensor)
    }

    /// How a tensor is stored, and its axes inside the model, where its rows come first.
    fn port(&mut self, name: &str, shape: &Shape) -> Outcome<(Port, Vec<AxisId>)> {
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
        let port = Port {
            name: name.to_owned(),
            stored,
        };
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

    /// Its arguments alone can see those of the sampling loop.
    pub(super) fn schedule(&mut self, arguments: &[Argument], span: Span) -> Outcome<Item> {
        let is_placed =
            self.draft.is_entry && self.entries.last() == Some(&"velocity") && self.depth == 2;
        if !is_placed || self.model.schedule.is_some() {
            return self
                .fail(Diagnostic::new(span, "a `schedule` cannot stand here").help(SCHEDULE));
        }
        let scope = self.frame.bindings.len();
        let variables = Schedule::ARGUMENTS.map(|name| {
            let variable = self.variable(name);
            let value = Fixed::new(Kind::Int, Term::Variable(variable), []);
            self.frame
                .bindings
                .push((name.to_owned(), Item::Fixed(value)));
            variable
        });
        let mut schedule = Schedule {
            variables,
            lengths: Vec::new(),
            last_sigma: None,
            mu: None,
        };
        let outcome = every(
            arguments
                .iter()
                .map(|argument| self.schedule_entry(argument, &mut schedule)),
        );
        self.frame.bindings.truncate(scope);
        self.model.schedule = Some(schedule);
        outcome.map(|_| Item::Nothing)
    }

    fn schedule_entry(
        &mut self,
        Argument { label, value }: &Argument,
        schedule: &mut Schedule,
    ) -> Outcome<()> {
        let Some(label) = label else {
            return self.fail(Diagnostic::new(value.span, "this needs a name").help(SCHEDULE));
        };
        let is_repeated = match label.text.as_str() {
            "last_sigma" => schedule
                .last_sigma
                .replace(self.evaluate_fixed(value, &Kind::Float)?)
                .is_some(),
            "mu" => schedule
                .mu
                .replace(self.evaluate_fixed(value, &Kind::Float)?)
                .is_some(),
            _ => {
                let axis = match self
                    .axis_expression(&AxisExpr::Named(label.clone()))?
                    .axes()[..]
                {
                    [axis]
                        if matches!(self.makeup(axis), Some(Makeup::Plain | Makeup::Grid(_))) =>
                    {
                        axis
                    }
                    _ => {
                        return self
                            .error(label.span, "expected a token axis, `last_sigma` or `mu`");
                    }
                };
                let is_repeated = schedule.lengths.iter().any(|(other, _)| *other == axis);
                schedule
                    .lengths
                    .push((axis, self.evaluate_fixed(value, &Kind::Int)?));
                is_repeated
            }
        };
        match is_repeated {
            true => self.error(label.span, format!("`{}` is given twice", label.text)),
            false => Ok(()),
        }
    }
}

/// Whether it reads the engine's sequences, or takes each row for a token of one.
fn needs_sequences(op: &Op) -> bool {
    matches!(
        op,
        Op::Rotate(_) | Op::Cache | Op::Convolve(_) | Op::Scan | Op::Route(..) | Op::Extern(_)
    )
}
