//! Instances of blocks, and the function that each becomes for the types it is called on.

use std::collections::HashSet;
use std::mem;

use super::hints::{FUSION, find};
use super::item::{Item, Operand};
use super::joins::Nesting;
use super::{Checker, Draft, Frame, Outcome, Reported, every};
use crate::ast::{Annotation, Definition, KindForm, Parameter, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind, Term};
use crate::graph::{Body, Element, Fusion, Loop, Math, Op, Type, ValueId};
use crate::load::Module;
use crate::model::{
    AxisId, Block, BlockId, Contents, Dimension, Field, Function, FunctionId, Place, Step,
};
use crate::presets::Batching;
use crate::source::Span;

const PARAMETER_LISTS: &str =
    "settings come first, in their own parentheses: `block Name(eps: float)(x: [tokens, hidden])`";

#[derive(Clone, PartialEq)]
pub struct Instance {
    pub definition: usize,
    pub axes: Vec<Dimension>,
    /// Its settings of type `fn`.
    pub functions: Vec<Item>,
    /// The `@replicated` that covers its layer.
    pub replicated: Option<Span>,
}

impl Instance {
    pub fn without_arguments(definition: usize) -> Self {
        Self {
            definition,
            axes: Vec::new(),
            functions: Vec::new(),
            replicated: None,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Signature {
    block: BlockId,
    /// The type of each part of each input.
    inputs: Vec<Type>,
    nestings: Vec<Nesting>,
    may_fuse: bool,
}

#[derive(Clone)]
pub struct Checked {
    function: FunctionId,
    results: Vec<Nesting>,
    /// Expressions in it, with every call expanded.
    cost: usize,
}

/// A call's inputs, apart from the values of their parts.
struct Inputs {
    nestings: Vec<Nesting>,
    spans: Vec<Span>,
}

impl Inputs {
    fn plain(parameters: &[Parameter]) -> Self {
        Self {
            nestings: vec![Nesting::Plain; parameters.len()],
            spans: parameters.iter().map(|input| input.name.span).collect(),
        }
    }

    fn holding(&self, parts: &[ValueId]) -> Vec<Operand> {
        let mut parts = parts.iter().copied().map(Item::Tensor);
        let inputs = self.nestings.iter().zip(&self.spans);
        inputs
            .map(|(nesting, &span)| nesting.fill(&mut parts).at(span))
            .collect()
    }
}

impl Checker<'_> {
    /// What can be said of a definition before it is used.
    pub(super) fn check_definition(&mut self, definition: &Definition) -> Outcome<()> {
        if definition.external.is_some() {
            self.check_hints(&definition.hints, &["passes", "sums"]);
        } else if definition.is_block {
            self.check_hints(
                &definition.hints,
                &[FUSION, ["replicated", "collectives"]].concat(),
            );
        } else {
            self.check_hints(&definition.hints, &FUSION);
        }
        let parameters = definition
            .settings
            .iter()
            .chain(&definition.inputs)
            .map(|p| &p.name);
        let mut seen = HashSet::new();
        for name in definition.generics.iter().chain(parameters) {
            if !seen.insert(&name.text) {
                self.report(Diagnostic::new(
                    name.span,
                    format!("two parameters are named `{}`", name.text),
                ));
            }
        }
        for list in [&definition.settings, &definition.inputs] {
            let is_lacking =
                |pair: &&[Parameter]| pair[0].default.is_some() && pair[1].default.is_none();
            if let Some([_, Parameter { name, .. }]) = list.windows(2).find(is_lacking) {
                self.report(Diagnostic::new(
                    name.span,
                    format!(
                        "`{}` needs a default, since one before it has one",
                        name.text
                    ),
                ));
            }
        }
        if let Some(default) = definition
            .inputs
            .iter()
            .find_map(|it| it.default.as_ref().filter(|_| definition.is_block))
        {
            self.report(
                Diagnostic::new(
                    default.span,
                    "a block's inputs are tensors, so they have no defaults",
                )
                .help(PARAMETER_LISTS),
            );
        }
        let settings = every(
            definition
                .settings
                .iter()
                .map(|setting| self.setting_kind(setting)),
        );
        every(
            definition
                .inputs
                .iter()
                .map(|input| match &input.annotation {
                    Some(Annotation::Kind(kind)) if definition.is_block => {
                        let error = Diagnostic::new(
                            kind.span,
                            "a block's inputs are tensors, so this must be a shape",
                        );
                        self.fail(error.help(PARAMETER_LISTS))
                    }
                    _ => Ok(()),
                }),
        )?;
        settings.map(drop)
    }

    /// `None` for `fn`.
    pub(super) fn setting_kind(&mut self, setting: &Parameter) -> Outcome<Option<Kind>> {
        match &setting.annotation {
            Some(Annotation::Kind(kind)) => match &kind.form {
                KindForm::Named(name) if name.text == "fn" => Ok(None),
                KindForm::Choices(_) | KindForm::Only(_) => {
                    self.error(kind.span, "only a config key can list its values")
                }
                _ => self.kind(kind).map(Some),
            },
            _ => {
                let message = "a block's setting needs a type, such as `int`, `float` or `fn`";
                self.fail(Diagnostic::new(setting.name.span, message).help(PARAMETER_LISTS))
            }
        }
    }

    pub(super) fn instantiate(&mut self, instance: Instance) -> Outcome<BlockId> {
        if let Some(known) = self.instances.iter().position(|other| *other == instance) {
            return Ok(BlockId(known));
        }
        let definition = self.definitions[instance.definition];
        let mut fields = Vec::new();
        for setting in &definition.settings {
            fields.extend(self.setting_kind(setting)?.map(|kind| Field {
                name: setting.name.text.clone(),
                at: Vec::new(),
                when: None,
                each: None,
                contents: Contents::Setting(kind),
                hint: None,
                used: true,
                routed: false,
                span: setting.name.span,
            }));
        }
        let axes = instance
            .axes
            .iter()
            .flat_map(Dimension::axes)
            .map(|axis| self.model[axis].name.clone());
        let functions = instance.functions.iter().map(|function| match function {
            Item::Definition(n, _) => self.definitions[*n].name.text.clone(),
            Item::Fixed(key) => key.show(&self.model),
            _ => "builtin".to_owned(),
        });
        let replicated = instance.replicated.map(|_| "replicated".to_owned());
        let (name, arguments) = (
            definition.name.text.clone(),
            axes.chain(functions).chain(replicated).collect(),
        );
        let pin = self.pin(&definition.hints);
        self.model.blocks.push(Block {
            name,
            arguments,
            fields,
            pin,
            span: definition.name.span,
        });
        self.instances.push(instance);
        Ok(BlockId(self.instances.len() - 1))
    }

    pub(super) fn call_block(
        &mut self,
        block: BlockId,
        place: &Place,
        inputs: &[Operand],
        span: Span,
    ) -> Outcome<Item> {
        let parts = inputs.iter().flat_map(Operand::parts);
        let mut values = every(parts.map(|part| self.tensor(&part)))?;
        let inputs = Inputs {
            nestings: inputs
                .iter()
                .map(|input| Nesting::of(&input.item))
                .collect(),
            spans: inputs.iter().map(|input| input.span).collect(),
        };
        let types =
            |this: &Self, values: &[ValueId]| values.iter().map(|&value| this.ty(value)).collect();
        let function = self
            .function(block, types(self, &values), &inputs, span)?
            .function;
        let body = &self.model.functions[function.0].body;

        // A pipeline is inlined so that its cuts are in the entry function, and pointwise and row
        // maths so that it fuses with its neighbours.
        if has_pipeline(body) {
            return self.run_block(block, place, &inputs.holding(&values), span);
        }
        if body.walk().iter().all(|statement| statement.op.is_maths()) {
            let name = self.model[block].name.clone();
            let result = self.inline(span, &name, |this| {
                this.run_block(block, place, &inputs.holding(&values), span)
            })?;
            if let (Item::Tensor(value), Some(last)) = (&result, self.draft.statements.last_mut())
                && last.outputs == [*value]
                && !values.contains(value)
            {
                last.origin.ends = Some(place.clone());
            }
            return Ok(result);
        }

        // If all that the block does with an input is narrow it, the kernel that makes it can.
        let narrowed: Vec<_> = body
            .parameters
            .iter()
            .map(|&input| is_only_cast(body, input))
            .collect();
        for (value, _) in values
            .iter_mut()
            .zip(narrowed)
            .filter(|&(_, narrowed)| narrowed)
        {
            *value = self.cast(*value, Element::Narrow, span)?;
        }
        let Checked {
            function,
            results,
            cost,
        } = self.function(block, types(self, &values), &inputs, span)?;
        let body = &self.model.functions[function.0].body;
        let outputs: Vec<_> = body
            .results
            .clone()
            .into_iter()
            .map(|result| self.value(self.ty(result)))
            .collect();
        self.spend(cost, span)?;
        self.append(
            Op::Call(place.clone(), function),
            values,
            outputs.clone(),
            Vec::new(),
            span,
        )?;
        let mut parts = outputs.into_iter().map(Item::Tensor);
        let results = Vec::from_iter(results.iter().map(|nesting| nesting.fill(&mut parts)));
        Ok(<[Item; 1]>::try_from(results).map_or_else(Item::Tuple, |[only]| only))
    }

    /// The function of a block that takes one tensor, which is not joined.
    pub fn plain_function(
        &mut self,
        block: BlockId,
        input: Type,
        span: Span,
    ) -> Outcome<FunctionId> {
        let inputs = Inputs::plain(&self.definitions[self.instances[block.0].definition].inputs);
        Ok(self.function(block, vec![input], &inputs, span)?.function)
    }

    fn function(
        &mut self,
        block: BlockId,
        types: Vec<Type>,
        inputs: &Inputs,
        span: Span,
    ) -> Outcome<Checked> {
        let fusion = Some(self.draft.fusion)
            .filter(|fusion| !fusion.is_allowed())
            .unwrap_or(Fusion::Automatic);
        let signature = Signature {
            block,
            inputs: types.clone(),
            nestings: inputs.nestings.clone(),
            may_fuse: fusion.is_allowed(),
        };
        if let Some(known) = self.checked.get(&signature) {
            return known.clone();
        }
        let caller = mem::replace(
            &mut self.draft,
            Draft {
                fusion,
                ..Draft::default()
            },
        );
        let spent = self.expressions;
        let parameters = Vec::from_iter(types.into_iter().map(|ty| self.value(ty)));
        let results = self
            .run_block(block, &Place::default(), &inputs.holding(&parameters), span)
            .and_then(|result| self.results(result, self.result_span(block)));
        let statements = mem::replace(&mut self.draft, caller).statements;
        let checked = results.map(|(results, nestings)| {
            self.model.functions.push(Function {
                block,
                body: Body {
                    parameters,
                    statements,
                    results,
                },
            });
            Checked {
                function: FunctionId(self.model.functions.len() - 1),
                results: nestings,
                cost: self.expressions - spent,
            }
        });
        self.checked.insert(signature, checked.clone());
        checked
    }

    /// The parts of what a block ends in, and how they make up each result.
    pub(super) fn results(
        &mut self,
        last: Item,
        span: Span,
    ) -> Outcome<(Vec<ValueId>, Vec<Nesting>)> {
        let items = match last {
            Item::Nothing => {
                let help = "end it with an expression; one that starts with `(` or `-` needs `;` before it";
                return self
                    .fail(Diagnostic::new(span, "this block ends without a result").help(help));
            }
            Item::Tuple(items) => items,
            item => vec![item],
        };
        let nestings = items.iter().map(Nesting::of).collect();
        let parts = items.into_iter().flat_map(|item| item.at(span).parts());
        Ok((every(parts.map(|part| self.floats(&part)))?, nestings))
    }

    pub fn result_span(&self, block: BlockId) -> Span {
        let body = &self.definitions[self.instances[block.0].definition].body;
        body.statements.last().map_or(body.span, |last| last.span)
    }

    pub(super) fn run_block(
        &mut self,
        block: BlockId,
        place: &Place,
        inputs: &[Operand],
        span: Span,
    ) -> Outcome<Item> {
        let Instance {
            definition,
            axes,
            functions,
            replicated,
        } = self.instances[block.0].clone();
        let own = find(&self.definitions[definition].hints, &["replicated"]);
        let (mut functions, mut field) = (functions.into_iter(), 0);
        let mut frame = Frame {
            owner: Some((block, place.clone())),
            replicated: own.map(|hint| hint.span).or(replicated),
            ..Frame::default()
        };
        for setting in &self.definitions[definition].settings {
            let item = match self.setting_kind(setting)? {
                Some(kind) => {
                    field += 1;
                    Item::Fixed(Fixed::new(
                        kind,
                        Term::Setting(place.then(Step::Field(block, field - 1))),
                        [],
                    ))
                }
                None => functions.next().ok_or(Reported)?,
            };
            frame.bindings.push((setting.name.text.clone(), item));
        }
        self.run(definition, frame, axes, inputs, span)
    }

    /// Checks the file's blocks that nothing calls, where their signatures say enough to do so.
    pub(super) fn uncalled_blocks(&mut self, main: &Module) {
        let first = self.definitions.len() - main.syntax.definitions.len();
        for (n, definition) in (first..).zip(&main.syntax.definitions) {
            let is_called = definition.inputs.is_empty() && self.reached.contains(&n)
                || self
                    .checked
                    .keys()
                    .any(|called| self.instances[called.block.0].definition == n);
            if !self.exhausted
                && !is_called
                && definition.is_block
                && definition.generics.is_empty()
            {
                self.uncalled_block(n, definition);
            }
        }
    }

    /// Finds the mistakes that others have hidden, in bodies that no call got as far as. Nothing is
    /// known of their parameters, so what this adds to the model is of no use.
    pub(super) fn unreached_definitions(&mut self, main: &Module) {
        let first = self.definitions.len() - main.syntax.definitions.len();
        for (n, definition) in (first..).zip(&main.syntax.definitions) {
            if self.exhausted || self.reached.contains(&n) || definition.external.is_some() {
                continue;
            }
            let parameters = definition.settings.iter().chain(&definition.inputs);
            let names = parameters
                .map(|parameter| &parameter.name)
                .chain(&definition.generics);
            let mut frame = Frame {
                bindings: names
                    .map(|name| (name.text.clone(), Item::Failed))
                    .collect(),
                ..Frame::default()
            };
            if definition.is_block {
                let Ok(block) = self.instantiate(Instance::without_arguments(n)) else {
                    continue;
                };
                frame.owner = Some((block, Place::default()));
            }
            self.draft = Draft::default();
            self.run(n, frame, Vec::new(), &[], definition.name.span)
                .ok();
        }
    }

    fn uncalled_block(&mut self, n: usize, definition: &Definition) -> Option<()> {
        if definition.external.is_some() {
            return self
                .external(n, Vec::new(), Vec::new(), definition.name.span)
                .ok()
                .map(drop);
        }
        for setting in &definition.settings {
            self.setting_kind(setting).ok()??;
        }
        let (mut types, mut inputs) = (Vec::new(), Inputs::plain(&definition.inputs));
        for (input, nesting) in definition.inputs.iter().zip(&mut inputs.nestings) {
            let Some(Annotation::Shape(shape @ Shape { open: false, .. })) = &input.annotation
            else {
                return None;
            };
            let axes = self.product(&shape.axes).ok()?;
            let axes = self.distinct(axes, shape.span).ok()?;
            *nesting = Nesting::of_axes(&axes);
            types.extend(axes.parts().into_iter().map(|axes| {
                let element = if axes == [AxisId::TOKENS]
                    && self.model.preset.batching == Batching::Packed
                    && !shape.wide
                {
                    Element::TokenId
                } else {
                    Element::Narrow
                };
                Type { element, axes }
            }));
        }
        let block = self.instantiate(Instance::without_arguments(n)).ok()?;
        self.function(block, types, &inputs, definition.name.span)
            .ok()
            .map(drop)
    }
}

pub fn has_pipeline(body: &Body) -> bool {
    body.walk().iter().any(|statement| {
        matches!(
            statement.op,
            Op::For(Loop {
                pipeline: Some(_),
                ..
            })
        )
    })
}

/// Whether casts read the value, and nothing else does.
fn is_only_cast(body: &Body, value: ValueId) -> bool {
    let statements = body.walk();
    let mut bodies = statements
        .iter()
        .flat_map(|statement| &statement.bodies)
        .chain([body]);
    let mut readers = statements
        .iter()
        .filter(|statement| statement.inputs.contains(&value))
        .peekable();
    readers.peek().is_some()
        && readers.all(|reader| reader.op == Op::Math(Math::Cast))
        && bodies.all(|body| !body.results.contains(&value))
}
