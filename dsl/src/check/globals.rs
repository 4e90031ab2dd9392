//! The top level of a file: imports, config keys, axes and definitions.

use super::item::Item;
use super::names::suggest;
use super::{Checker, Frame, Outcome, Reported, every};
use crate::ast::{self, AxisItem, ConfigItem, Expr, ExprForm, KindForm, Name};
use crate::diagnostic::Diagnostic;
use crate::fixed::Literal;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::limits;
use crate::load::Module;
use crate::model::{Axis, AxisId, Dimension, Key, Split};
use crate::presets::Batching;
use crate::source::{Sources, Span};

impl<'a> Checker<'a> {
    /// `inherited` is the section of the config that the model's own file reads.
    pub(super) fn module(&mut self, module: &'a Module, inherited: Option<&Name>) {
        self.frame = Frame {
            file: module.file,
            ..Frame::default()
        };
        if module.file == Sources::LIBRARY {
            self.model.axes.push(Axis {
                name: self.model.preset.batching.axis().into(),
                size: None,
                tokens: None,
                span: Span::default(),
            });
        }
        for (import, &file) in module.syntax.imports.iter().zip(&module.imports) {
            for name in &import.names {
                let item = self.import(file, name);
                self.define(name, item);
            }
        }
        for definition in &module.syntax.definitions {
            let item = Item::Definition(self.definitions.len(), Vec::new());
            self.definitions.push(definition);
            let sound = self.check_definition(definition);
            self.define(&definition.name, sound.map(|()| item));
        }
        let keys = module.syntax.config.iter().flat_map(|item| match item {
            ConfigItem::Keys { keys, .. } => &keys[..],
            ConfigItem::Require(_) => &[],
        });
        let axes = module.syntax.axes.iter().flat_map(|item| &item.axes);
        self.upcoming = keys
            .map(|key| &key.name)
            .chain(axes.map(|(name, _)| name))
            .collect();
        for item in &module.syntax.config {
            if let ConfigItem::Keys {
                keys,
                kind,
                default,
                section,
            } = item
            {
                for key in keys {
                    let value =
                        self.key(key, kind, default.as_ref(), section.as_ref().or(inherited));
                    self.define(&key.name, value);
                }
            }
        }
        for item in &module.syntax.axes {
            self.axis_item(item);
        }
        self.upcoming.clear();
        for item in &module.syntax.config {
            if let ConfigItem::Require(condition) = item {
                self.requirement(condition).ok();
            }
        }
    }

    pub(super) fn define(&mut self, name: &Name, item: Outcome<Item>) {
        let names = self.globals.entry(self.frame.file).or_default();
        if let Some(&(_, other)) = names.get(&name.text) {
            let error = Diagnostic::new(
                other.max(name.span),
                format!("`{}` is defined twice", name.text),
            );
            self.report(error.related(other.min(name.span), "first here"));
        } else if names.len() == limits::NAMES {
            let message = format!("a file defines at most {} names", limits::NAMES);
            self.exhaust::<()>(name.span, message).ok();
        } else if name.text == "tokens" || name.text == self.model[AxisId::TOKENS].name {
            self.report(Diagnostic::new(
                name.span,
                format!("`{}` is built in", name.text),
            ));
        } else {
            names.insert(name.text.clone(), (item.unwrap_or(Item::Failed), name.span));
        }
    }

    fn import(&mut self, file: usize, name: &Name) -> Outcome<Item> {
        let names = self.globals.entry(file).or_default();
        if let Some((item, _)) = names.get(&name.text) {
            return Ok(item.clone());
        }
        let error = Diagnostic::new(
            name.span,
            format!("the imported file has no `{}`", name.text),
        );
        let error = suggest(
            error,
            &name.text,
            &Vec::from_iter(names.keys().map(String::as_str)),
        );
        self.fail(error)
    }

    pub(super) fn kind(&mut self, kind: &ast::Kind) -> Outcome<Kind> {
        let plain = match &kind.form {
            KindForm::Named(name) => match name.text.as_str() {
                "int" => Kind::Int,
                "float" => Kind::Float,
                "bool" => Kind::Bool,
                "string" => Kind::Text,
                "Rope" => Kind::Rope,
                other => {
                    let error = Diagnostic::new(name.span, format!("unknown type `{other}`"));
                    let error =
                        error.help("the types are `int`, `float`, `bool`, `string` and `Rope`; `[int]` is a list, and `int?` optional");
                    return self
                        .fail(error.suggest(other, ["int", "float", "bool", "string", "Rope"]));
                }
            },
            KindForm::Choices(_) => Kind::Text,
            KindForm::Only(literal) => Fixed::from(literal.clone()).kind,
            KindForm::List(item) => match self.kind(item)? {
                plain @ (Kind::Int | Kind::Float | Kind::Bool | Kind::Text)
                    if !matches!(item.form, KindForm::Only(_)) =>
                {
                    Kind::List(Box::new(plain))
                }
                _ => {
                    return self.error(item.span, "a list holds `int`, `float`, `bool` or strings");
                }
            },
        };
        let refusal = Diagnostic::new(kind.span, "this type cannot be optional");
        match (&plain, &kind.form) {
            _ if !kind.optional => Ok(plain),
            (Kind::Rope, _) => self.fail(refusal.help("every config has a `Rope`; remove the `?`")),
            (Kind::Bool, KindForm::Named(_)) => self.fail(refusal.help(
                "a config's `bool?` needs a default after `=`, and then reads a null as false",
            )),
            (_, KindForm::Only(_)) => {
                self.fail(refusal.help("remove the `?`, and give a default after `=`"))
            }
            _ => Ok(Kind::Optional(Box::new(plain))),
        }
    }

    fn key(
        &mut self,
        ast::Key { name, at }: &ast::Key,
        written: &ast::Kind,
        default: Option<&Expr>,
        section: Option<&Name>,
    ) -> Outcome<Item> {
        at.iter()
            .chain(section)
            .for_each(|path| self.check_path(path));
        // As in Python, a null is false, so this needs no third value.
        let null_is_false = written.optional
            && default.is_some()
            && matches!(&written.form, KindForm::Named(name) if name.text == "bool");
        let is_stored = matches!(&written.form, KindForm::Named(name) if name.text == "stored");
        if is_stored && (at.is_empty() || written.optional || default.is_some()) {
            let error = Diagnostic::new(
                written.span,
                "`stored` names a tensor, and takes no `?` or default",
            );
            return self.fail(error.help("write `has_head at \"head.weight\": stored`"));
        }
        let kind = match null_is_false || is_stored {
            true => Kind::Bool,
            false => self.kind(written)?,
        };
        let default = default.map(|default| {
            self.default(default, &kind)
                .map(|fixed| (fixed, default.span))
        });
        let default = default.transpose()?;
        let item_form = if let KindForm::List(item) = &written.form {
            &item.form
        } else {
            &written.form
        };
        let choices = if let KindForm::Choices(choices) = item_form {
            choices.clone()
        } else {
            Vec::new()
        };
        if let Some((default, span)) = &default {
            let default = match default.term {
                Term::Present => &default.operands[0],
                _ => default,
            };
            let values = match default.term {
                Term::List => &default.operands,
                _ => std::slice::from_ref(default),
            };
            for value in values {
                if let Term::Literal(Literal::Text(text)) = &value.term {
                    self.check_choice(text, &choices, *span)?;
                }
            }
        }
        let default = default.map(|(fixed, _)| fixed);
        let default = default.or(is_stored.then(|| Literal::Bool(false).into()));
        let section = section.filter(|_| !is_stored);
        let at = match (&at[..], &kind) {
            _ if is_stored => at.iter().map(|it| format!("tensor:{}", it.text)).collect(),
            ([], _) => vec![name.text.clone()],
            (_, Kind::Rope) => every(at.iter().map(|section| self.rope_in(section)))?,
            _ => at.iter().map(|path| path.text.clone()).collect(),
        };
        let within = |path: String| {
            section.map_or(path.clone(), |section| format!("{}.{path}", section.text))
        };
        let declared = Key {
            name: name.text.clone(),
            at: at.into_iter().map(within).collect(),
            kind,
            choices,
            default,
            null_is_false,
            span: name.span,
        };
        let kind = declared.kind.clone();
        let index = self.give_default(&declared).unwrap_or_else(|| {
            self.model.keys.push(declared);
            self.model.keys.len() - 1
        });
        let key = Fixed::new(kind, Term::Key(index), []);
        if let KindForm::Only(literal) = &written.form {
            let operands = [key.clone(), literal.clone().into()];
            self.model.requirements.push(match literal {
                Literal::Bool(true) => key.clone(),
                Literal::Bool(false) => key.clone().not(),
                _ => Fixed::new(Kind::Bool, Term::Binary(Operator::Equal), operands),
            });
        }
        Ok(Item::Fixed(key))
    }

    /// Models that share a file differ in their defaults, so each may restate a key with its own.
    fn give_default(&mut self, restated: &Key) -> Option<usize> {
        let is_constant = |default: &&Fixed| !default.mentions(|term| matches!(term, Term::Key(_)));
        let default = restated.default.as_ref().filter(is_constant)?;
        let imported = self.model.keys.iter().position(|key| {
            key.span.file != restated.span.file
                && key.default.is_none()
                && (&key.at, &key.kind, &key.choices)
                    == (&restated.at, &restated.kind, &restated.choices)
        })?;
        let key = &mut self.model.keys[imported];
        (key.default, key.null_is_false) = (Some(default.clone()), restated.null_is_false);
        Some(imported)
    }

    /// A rope has many keys, so its `at` names the object that holds them all, or a type of layer.
    fn rope_in(&mut self, section: &Name) -> Outcome<String> {
        if let Some((outer, layer_type)) = section.text.rsplit_once("rope_parameters.")
            && !layer_type.contains('.')
            && !layer_type.starts_with("rope_")
        {
            return Ok(format!("{outer}rope:{layer_type}"));
        }
        if section
            .text
            .split('.')
            .any(|part| part.starts_with("rope_"))
        {
            let error = Diagnostic::new(section.span, "a `Rope` finds its own `rope_` keys");
            return self
                .fail(error.help("its `at` names a nested config, or a type of layer, as in \"rope_parameters.sliding_attention\""));
        }
        Ok(format!("{}.rope", section.text))
    }

    /// A path in the config or in the checkpoint.
    pub(super) fn check_path(&mut self, path: &Name) {
        let below = path.text.strip_prefix('/').unwrap_or(&path.text);
        if below.split('.').any(|part| matches!(part, "" | "?")) {
            let error = Diagnostic::new(path.span, "this path has an empty part");
            self.report(error.help("dots go only between names, as in \"a.b\""));
        }
    }

    fn default(&mut self, default: &Expr, kind: &Kind) -> Outcome<Fixed> {
        let fixed = match (&default.form, kind) {
            (_, Kind::Rope) => self.evaluate_fixed(default, &Kind::Float)?,
            (ExprForm::List(_), Kind::Optional(list)) => {
                Fixed::new(kind.clone(), Term::Present, [self.default(default, list)?])
            }
            (ExprForm::List(items), Kind::List(item)) => {
                let items = every(items.iter().map(|value| self.evaluate_fixed(value, item)))?;
                Fixed::new(kind.clone(), Term::List, items)
            }
            _ => self.evaluate_fixed(default, kind)?,
        };
        self.without_sizes(fixed, default.span)
    }

    /// The config is read before any axis exists.
    fn without_sizes(&mut self, fixed: Fixed, span: Span) -> Outcome<Fixed> {
        if fixed.mentions(|term| matches!(term, Term::Size(_))) {
            return self.error(span, "the config cannot use the size of an axis");
        }
        Ok(fixed)
    }

    pub(super) fn check_choice(
        &mut self,
        text: &str,
        choices: &[String],
        span: Span,
    ) -> Outcome<()> {
        if choices.is_empty() || choices.iter().any(|choice| choice == text) {
            return Ok(());
        }
        let message = format!("{text:?} is not one of this key's values, {choices:?}");
        self.fail(Diagnostic::new(span, message).suggest(text, choices.iter().map(String::as_str)))
    }

    fn requirement(&mut self, condition: &Expr) -> Outcome<()> {
        let holds = self.condition(condition)?;
        let holds = self.without_sizes(holds, condition.span)?;
        self.model.requirements.push(holds);
        Ok(())
    }

    fn axis_item(&mut self, item: &AxisItem) {
        if self.declares_tokens(item) {
            return self.token_axes(item);
        }
        let shard = self.shard_hint(&item.hints, "tp");
        let first = self.model.axes.len();
        for (name, size) in &item.axes {
            if size.is_none() && self.global(self.frame.file, &name.text).is_some() {
                let error = Diagnostic::new(name.span, "a comma here starts another declaration");
                self.report(error.help("put a product in parentheses: `axis all = (heads, dim)`"));
                continue;
            }
            let axis = self.axis(name, size.as_ref(), shard.is_some());
            self.define(name, axis);
        }
        if let Some(span) = shard {
            let axes = Vec::from_iter((first..self.model.axes.len()).map(AxisId));
            if axes.len() > limits::NESTED_AXES {
                let message = format!("a hint splits at most {} nested axes", limits::NESTED_AXES);
                self.report(Diagnostic::new(span, message));
            }
            self.model.splits.push(Split { axes, span });
        }
    }

    fn axis(&mut self, name: &Name, size: Option<&Expr>, split: bool) -> Outcome<Item> {
        let Some(size) = size else {
            let error = Diagnostic::new(name.span, format!("`{}` needs a size", name.text));
            return self.fail(error.help(match self.model.preset.batching {
                Batching::Packed => "give one after `=`; only `tokens` is sized by the inputs",
                Batching::Dense | Batching::Ragged => {
                    "give one after `=`, or declare this token axis by itself"
                }
            }));
        };
        let size = self.operand(size)?;
        match size.item {
            Item::Axes(_) if split => {
                let error = Diagnostic::new(
                    name.span,
                    "`@shard` cannot split another name for other axes",
                );
                self.fail(error.help("put the hint where those axes are declared"))
            }
            Item::Axes(_) => Ok(size.item),
            Item::Failed => Err(Reported),
            _ => {
                let size = Some(self.fixed(&size, &Kind::Int)?);
                self.model.axes.push(Axis {
                    name: name.text.clone(),
                    size,
                    tokens: None,
                    span: name.span,
                });
                Ok(Item::Axes(Dimension::of(&[AxisId(
                    self.model.axes.len() - 1,
                )])))
            }
        }
    }
}
