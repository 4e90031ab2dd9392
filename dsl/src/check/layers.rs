//! `layer` and `weight` statements, which add fields to the block being run.
//!
//! A block runs again for each shape that it is called on, so a field is known by its place in
//! the source and added only once.

use super::blocks::Instance;
use super::builtins::Builtin;
use super::item::{Item, Layer, Operand};
use super::joins::Nesting;
use super::names::Sought;
use super::{Checker, Outcome, Reported, every};
use crate::ast::{self, Expr, Hint, LayerType, Name, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::Literal;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::{Element, Type};
use crate::limits;
use crate::model::{Contents, Dimension, Each, Field, LayerHint, Side, Step, Tie};
use crate::source::Span;

/// What a declaration says that a field holds, and how that is split.
struct Declared {
    contents: Contents,
    hint: Option<LayerHint>,
}

impl Checker<'_> {
    pub(super) fn declare(
        &mut self,
        fields: &[ast::Field],
        mut declare: impl FnMut(&mut Self, &ast::Field) -> Outcome<Item>,
    ) {
        for field in fields {
            let name = &field.name;
            let is_field = |item: &Item| {
                matches!(
                    item.clone().at(name.span).parts()[0].item,
                    Item::Layer(_) | Item::Layers(_) | Item::Either(..) | Item::Weight(..)
                )
            };
            let item = if self.frame.owner.is_none() {
                self.error(
                    name.span,
                    "layers and weights are declared in a block, outside any loop",
                )
            } else if self
                .frame
                .bindings
                .iter()
                .any(|(bound, item)| *bound == name.text && is_field(item))
            {
                self.error(name.span, format!("`{}` is declared twice", name.text))
            } else {
                declare(self, field)
            };
            self.bind(name, item.unwrap_or(Item::Failed));
        }
    }

    pub(super) fn weight(
        &mut self,
        field: &ast::Field,
        shape: &Shape,
        guard: Option<&Expr>,
        shard: Option<&Hint>,
    ) -> Outcome<Item> {
        let guard = guard.map(|guard| self.condition(guard)).transpose();
        if shape.open {
            return self.error(shape.span, "a weight's shape names every axis");
        }
        let dimensions = self.axis_expressions(&shape.axes)?;
        let axes = self.stored(Dimension::product(dimensions.clone()), shape.span)?;
        let contents = Contents::Weight {
            shape: dimensions,
            wide: shape.wide,
        };
        let hint = self.layer_hint(shard, &contents, &[(Side::To, &shape.axes)])?;
        let layer = self.field(
            field,
            field.name.span,
            guard?,
            None,
            Declared { contents, hint },
        )?;
        self.mark_used(&layer);
        let element = Element::of_floats(shape.wide);
        let mut parts = axes.parts().into_iter().enumerate().map(|(n, part)| {
            let place = match axes.is_joined() {
                true => layer.place.then(Step::Part(n)),
                false => layer.place.clone(),
            };
            Item::Weight(
                place,
                Type {
                    element,
                    axes: part,
                },
            )
        });
        Ok(Nesting::of_axes(&axes).fill(&mut parts))
    }

    pub(super) fn layer(
        &mut self,
        field: &ast::Field,
        layer: &LayerType,
        tie: Option<&Name>,
        guard: Option<&Expr>,
        shard: Option<&Hint>,
    ) -> Outcome<Item> {
        let guard = guard.map(|guard| self.condition(guard)).transpose();
        let span = field.name.span;
        match (layer, tie) {
            (LayerType::One(instance), None) => {
                let declared = self.declared(instance, shard)?;
                self.field(field, span, guard?, None, declared)
                    .map(Item::Layer)
            }
            // Here the guard is about the tie, and the layer exists either way.
            (LayerType::One(instance), Some(embedding)) => {
                let Declared { contents, hint } = self.declared(instance, shard)?;
                let contents = self.tie(contents, embedding, guard?)?;
                self.field(field, span, None, None, Declared { contents, hint })
                    .map(Item::Layer)
            }
            (_, Some(embedding)) => self.error(embedding.span, "only a `Linear` can be tied"),
            (
                LayerType::List {
                    item,
                    index,
                    start,
                    end,
                },
                None,
            ) => {
                let start = start.as_ref().map_or(Ok(Literal::Int(0).into()), |start| {
                    self.evaluate_fixed(start, &Kind::Int)
                });
                let end = self.evaluate_fixed(end, &Kind::Int);
                let variable = self.variable(index.as_ref().map_or("", |index| &index.text));
                let scope = self.frame.bindings.len();
                if let Some(index) = index {
                    self.bind(
                        index,
                        Item::Fixed(Fixed::new(Kind::Int, Term::Variable(variable), [])),
                    );
                }
                // What the arguments declared would have no place in a list.
                let owner = self.frame.owner.take();
                let declared = self.declared(item, shard);
                self.frame.owner = owner;
                self.frame.bindings.truncate(scope);
                let each = Each {
                    index: variable,
                    start: start?,
                    end: end?,
                };
                self.field(field, span, guard?, Some(each), declared?)
                    .map(Item::Layers)
            }
            (LayerType::Choice(condition, arms), None) => {
                let (condition, guard) = (self.condition(condition)?, guard?);
                let [a, b] =
                    [(0, condition.clone()), (1, condition.clone().not())].map(|(n, holds)| {
                        let declared = self.declared(&arms[n], shard)?;
                        let when = all_of(guard.iter().cloned().chain([holds]));
                        self.field(field, span.to(arms[n].span), when, None, declared)
                    });
                Ok(Item::Either(condition, Box::new([a?, b?])))
            }
        }
    }

    /// The choices of an `at` or an `in`. An empty one adds nothing to a path.
    pub(super) fn paths(&mut self, choices: &[Name]) -> Vec<String> {
        for path in choices.iter().filter(|path| !path.text.is_empty()) {
            self.check_path(path);
        }
        choices.iter().map(|path| path.text.clone()).collect()
    }

    /// Each of a field's names, behind each choice of prefixes.
    fn spellings(&mut self, field: &ast::Field) -> Outcome<Vec<String>> {
        let own = match &field.at[..] {
            [] => vec![field.name.text.clone()],
            choices => self.paths(choices),
        };
        let mut paths = vec![String::new()];
        for choices in self.frame.prefix.clone().iter().chain([&own]) {
            if paths.len() * choices.len() > limits::SPELLINGS {
                let message = format!("a layer has at most {} names", limits::SPELLINGS);
                return self.error(field.name.span, message);
            }
            let extend = |path: &String| {
                let join = |choice: &String| match choice.starts_with('/') {
                    true => choice.clone(),
                    false => format!("{path}.{choice}").trim_matches('.').to_owned(),
                };
                Vec::from_iter(choices.iter().map(join))
            };
            paths = paths.iter().flat_map(extend).collect();
        }
        Ok(paths)
    }

    fn field(
        &mut self,
        field: &ast::Field,
        span: Span,
        guard: Option<Fixed>,
        each: Option<Each>,
        Declared { contents, hint }: Declared,
    ) -> Outcome<Layer> {
        let (owner, this) = self.frame.owner.clone().ok_or(Reported)?;
        let at = self.spellings(field)?;
        let when = all_of(self.frame.guards.iter().cloned().chain(guard));
        let fields = &mut self.model.blocks[owner.0].fields;
        let index = fields
            .iter()
            .position(|other| other.span == span)
            .unwrap_or_else(|| {
                fields.push(Field {
                    name: field.name.text.clone(),
                    at,
                    when,
                    each,
                    contents,
                    hint,
                    used: false,
                    routed: false,
                    span,
                });
                fields.len() - 1
            });
        Ok(Layer {
            place: this.then(Step::Field(owner, index)),
            owner,
            field: index,
        })
    }

    pub fn mark_used(&mut self, layer: &Layer) {
        self.model.blocks[layer.owner.0].fields[layer.field].used = true;
    }

    fn declared(&mut self, instance: &ast::Instance, shard: Option<&Hint>) -> Outcome<Declared> {
        let contents = self.contents(instance)?;
        let to = instance.to.as_deref().unwrap_or_default();
        let first = match contents {
            Contents::CausalConv { .. } => Side::To,
            _ => Side::From,
        };
        let written = [(first, &instance.axes[..]), (Side::To, to)];
        let hint = self.layer_hint(shard, &contents, &written)?;
        Ok(Declared { contents, hint })
    }

    fn contents(&mut self, instance: &ast::Instance) -> Outcome<Contents> {
        let (name, span) = (&instance.name, instance.span);
        let (item, arguments) = (
            self.lookup(name, Sought::Block),
            self.arguments(&instance.arguments),
        );
        match (item?, &instance.to) {
            (Item::Builtin(Builtin::Linear), Some(to)) => {
                let [from, to] = [&instance.axes, to]
                    .map(|side| self.product(side).and_then(|axes| self.stored(axes, span)));
                let options = ["bias", "transposed", "stacked"];
                let given = self.match_arguments(name, &options, 0, arguments?, span)?;
                let bias = match &given[0] {
                    Some(bias) => self.fixed(bias, &Kind::Bool),
                    None => Ok(Literal::Bool(false).into()),
                };
                let transposed = given[1].as_ref().map_or(Ok(false), |flag| self.flag(flag));
                let stacked = given[2].as_ref().map(|name| self.stack_name(name));
                Ok(Contents::Linear {
                    from: from?,
                    to: to?,
                    bias: bias?,
                    transposed: transposed?,
                    stacked: stacked.transpose()?,
                    tie: None,
                })
            }
            (Item::Builtin(Builtin::Linear), None) => {
                let error = Diagnostic::new(span, "expected `Linear[from -> to]`");
                self.fail(error.help("an arrow parts the input's axes from the result's, as in `Linear[hidden -> heads, dim]`"))
            }
            (Item::Builtin(Builtin::Conv2d), _) => self.conv2d_layer(instance, arguments?),
            (_, Some(_)) => self.fail(
                Diagnostic::new(span, "only `Linear` and `Conv2d` take `->`").help("write a comma"),
            ),
            (Item::Builtin(Builtin::Embedding), None) if instance.axes.is_empty() => {
                self.error(span, "expected `Embedding[vocab, width]`")
            }
            (Item::Builtin(Builtin::Embedding), None) => {
                self.match_arguments(name, &[], 0, arguments?, span)?;
                let axes = self.product(&instance.axes)?;
                let axes = self.stored(axes, span)?;
                match self.plain(axes, span)?.as_slice() {
                    [vocab, width @ ..] if !width.is_empty() => Ok(Contents::Embedding {
                        vocab: *vocab,
                        width: width.to_vec(),
                    }),
                    _ => self.error(span, "expected `Embedding[vocab, width]`"),
                }
            }
            (Item::Builtin(Builtin::CausalConv), None) => self.convolution(instance, arguments?),
            (Item::Definition(n, _), None) if self.calls.iter().any(|&(active, _)| active == n) => {
                self.error(name.span, format!("`{}` contains itself", name.text))
            }
            (Item::Definition(n, _), None) if self.definitions[n].is_block => {
                let definition = self.definitions[n];
                let axes = self.axis_expressions(&instance.axes);
                let axes = axes.and_then(|axes| self.generic_arguments(definition, axes, span));
                let given = self.match_or_default(name, &definition.settings, arguments?, span)?;
                let (mut settings, mut functions) = (Vec::new(), Vec::new());
                let pairs = definition.settings.iter().zip(&given);
                every(pairs.map(|(setting, operand)| {
                    match (self.setting_kind(setting)?, &operand.item) {
                        (Some(kind), _) => settings.push(self.fixed(operand, &kind)?),
                        (None, item) if self.is_function(item) => functions.push(item.clone()),
                        (None, _) => return self.expected("a function", operand),
                    }
                    Ok(())
                }))?;
                let axes = axes?;
                if definition.external.is_some() {
                    let layer = self.external(n, axes, settings, span)?;
                    return Ok(Contents::Extern(Box::new(layer)));
                }
                let block = self.instantiate(Instance {
                    definition: n,
                    axes,
                    functions,
                    replicated: self.frame.replicated,
                })?;
                Ok(Contents::Block { block, settings })
            }
            (item, None) => self.expected_block(&item.at(name.span)),
        }
    }

    /// A choice that the author makes, and not the config.
    fn flag(&mut self, operand: &Operand) -> Outcome<bool> {
        match self.fixed(operand, &Kind::Bool)?.as_bool() {
            Some(flag) => Ok(flag),
            None => {
                let error = Diagnostic::new(operand.span, "expected `true` or `false`");
                self.fail(error.help(
                    "to let the config choose, write `layer a: if condition { .. } else { .. }`",
                ))
            }
        }
    }

    pub(super) fn is_function(&self, item: &Item) -> bool {
        match item {
            Item::Definition(n, _) => !self.definitions[*n].is_block,
            Item::Builtin(builtin) => !builtin.is_layer(),
            Item::Fixed(fixed) => self.choosing_key(fixed).is_some(),
            _ => false,
        }
    }

    fn tie(&mut self, contents: Contents, name: &Name, when: Option<Fixed>) -> Outcome<Contents> {
        let Contents::Linear {
            from,
            to,
            bias,
            transposed,
            stacked,
            ..
        } = contents
        else {
            return self.error(name.span, "only a `Linear` can be tied");
        };
        if transposed {
            return self.error(name.span, "a transposed layer cannot be tied");
        }
        let item = self.lookup(name, Sought::Value)?;
        let target = match &item {
            Item::Layer(layer) => {
                Some((layer, self.model[layer.owner].fields[layer.field].clone()))
            }
            _ => None,
        };
        let Some((
            layer,
            Field {
                contents: Contents::Embedding { vocab, width },
                when: None,
                each: None,
                ..
            },
        )) = target
        else {
            return self.error(
                name.span,
                format!("`{}` is not an `Embedding` that always exists", name.text),
            );
        };
        if from != Dimension::of(&width) || to != Dimension::of(&[vocab]) {
            let [from, to, width, vocab] = [from.axes(), to.axes(), width, vec![vocab]]
                .map(|axes| self.model.show_axes(&axes));
            let error = Diagnostic::new(
                name.span,
                format!("cannot tie a layer from `{from}` to `{to}` to this embedding"),
            );
            return self.fail(error.label(format!("it fits a layer from `{width}` to `{vocab}`")));
        }
        self.mark_used(layer);
        Ok(Contents::Linear {
            from,
            to,
            bias,
            transposed,
            stacked,
            tie: Some(Box::new(Tie {
                embedding: layer.field,
                when,
            })),
        })
    }
}

fn all_of(conditions: impl Iterator<Item = Fixed>) -> Option<Fixed> {
    conditions.reduce(|a, b| Fixed::new(Kind::Bool, Term::Binary(Operator::And), [a, b]))
}
