//! The built-in names, and the axes that each primitive takes and gives.

use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported, every};
use crate::ast::{Literal, Shape};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::{Attention, Element, Math, Op, Reduction, Rotation, Type, ValueId};
use crate::model::{AxisId, Dimension};
use crate::source::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Builtin {
    Linear,
    Embedding,
    CausalConv,
    Math(Math),
    Product,
    Sum,
    Top,
    Size,
    Length,
    Contains,
    Int,
    Float,
    Positions,
    Rotate,
    CausalAttention,
    LatentAttention,
    Route,
    SelectiveScan,
    Attention,
    RotateAt,
    Position,
    Zeros,
    Unstack,
    Schedule,
}

impl Builtin {
    pub fn is_layer(self) -> bool {
        self.parameters().is_none()
    }

    /// Their names, and how many are required. `None` if it is a kind of layer.
    pub fn parameters(self) -> Option<(&'static [&'static str], usize)> {
        Some(match self {
            Builtin::Linear | Builtin::Embedding | Builtin::CausalConv => return None,
            Builtin::Math(math) => (math.parameters(), math.parameters().len()),
            Builtin::Product => (&["x", "weight", "over"], 2),
            Builtin::Sum => (&["x", "over"], 2),
            Builtin::Top => (&["x", "over", "count"], 3),
            Builtin::Size => (&["axis"], 1),
            Builtin::Length => (&["list"], 1),
            Builtin::Contains => (&["list", "item"], 2),
            Builtin::Int | Builtin::Float => (&["number"], 1),
            Builtin::Positions => (&["ids", "offset"], 1),
            Builtin::Rotate => (&["x", "rope", "interleaved", "width"], 2),
            Builtin::CausalAttention => (&["q", "k", "v", "scale", "window", "soft_cap"], 3),
            Builtin::LatentAttention => (&["q", "kv", "expand", "scale"], 3),
            Builtin::SelectiveScan => (&["x", "dt", "a_log", "b", "c", "d"], 6),
            Builtin::Route => (&["experts", "x", "gates", "picks"], 4),
            Builtin::Attention => (&["q", "k", "v", "scale"], 3),
            Builtin::RotateAt => (&["x", "places", "widths", "theta", "interleaved"], 4),
            Builtin::Position => (&["axis", "grid"], 1),
            Builtin::Zeros => (&["axes"], 1),
            Builtin::Unstack => (&["x", "axis"], 2),
            Builtin::Schedule => (&[], 0),
        })
    }
}

pub fn builtins() -> Vec<(String, Item)> {
    let named = [
        ("Linear", Item::Builtin(Builtin::Linear)),
        ("Embedding", Item::Builtin(Builtin::Embedding)),
        ("CausalConv", Item::Builtin(Builtin::CausalConv)),
        ("linear", Item::Builtin(Builtin::Product)),
        ("sum", Item::Builtin(Builtin::Sum)),
        ("top", Item::Builtin(Builtin::Top)),
        ("size", Item::Builtin(Builtin::Size)),
        ("len", Item::Builtin(Builtin::Length)),
        ("contains", Item::Builtin(Builtin::Contains)),
        ("int", Item::Builtin(Builtin::Int)),
        ("float", Item::Builtin(Builtin::Float)),
        ("positions", Item::Builtin(Builtin::Positions)),
        ("rotate", Item::Builtin(Builtin::Rotate)),
        ("causal_attention", Item::Builtin(Builtin::CausalAttention)),
        ("latent_attention", Item::Builtin(Builtin::LatentAttention)),
        ("route", Item::Builtin(Builtin::Route)),
        ("selective_scan", Item::Builtin(Builtin::SelectiveScan)),
        ("attention", Item::Builtin(Builtin::Attention)),
        ("rotate_at", Item::Builtin(Builtin::RotateAt)),
        ("position", Item::Builtin(Builtin::Position)),
        ("zeros", Item::Builtin(Builtin::Zeros)),
        ("unstack", Item::Builtin(Builtin::Unstack)),
        ("schedule", Item::Builtin(Builtin::Schedule)),
        ("tokens", Item::Axes(Dimension::of(&[AxisId::TOKENS]))),
        ("inf", Item::Fixed(Literal::Float(f64::INFINITY).into())),
        (
            "none",
            Item::Fixed(Fixed::new(
                Kind::Optional(Box::new(Kind::Int)),
                Term::Absent,
                [],
            )),
        ),
    ];
    let maths = Math::FUNCTIONS.map(|math| (math.name(), Item::Builtin(Builtin::Math(math))));
    named
        .into_iter()
        .map(|(name, item)| (name.to_owned(), item))
        .chain(maths)
        .collect()
}

pub fn builtin(name: &str) -> Option<Item> {
    builtins()
        .into_iter()
        .find(|(builtin, _)| builtin == name)
        .map(|(_, item)| item)
}

impl Checker<'_> {
    pub(super) fn builtin(
        &mut self,
        builtin: Builtin,
        arguments: Vec<Option<Operand>>,
        span: Span,
    ) -> Outcome<Item> {
        let value = match (builtin, arguments.as_slice()) {
            (Builtin::Product, [Some(x), Some(weight), over]) => {
                return self.weight_product(x, weight, over.as_ref(), span);
            }
            (Builtin::Sum, [Some(x), Some(over)]) => {
                return self.reduce_parts(Reduction::Sum, x, over, span);
            }
            (
                Builtin::Math(Math::Max),
                [
                    Some(x),
                    Some(
                        over @ Operand {
                            item: Item::Axes(_),
                            ..
                        },
                    ),
                ],
            ) => return self.reduce_parts(Reduction::Max, x, over, span),
            (Builtin::Math(math), _) => {
                return self.math(math, &Vec::from_iter(arguments.into_iter().flatten()), span);
            }
            (Builtin::Size, [Some(axes)]) => return self.size(axes),
            (Builtin::Length, [Some(list)]) => return self.length(list),
            (Builtin::Contains, [Some(list), Some(item)]) => return self.contains(list, item),
            (Builtin::Int, [Some(number)]) => return self.truncate(number),
            (Builtin::Float, [Some(number)]) => {
                return self.fixed(number, &Kind::Float).map(Item::Fixed);
            }
            (Builtin::Positions, [Some(ids), offset]) => self.positions(ids, offset.as_ref(), span),
            (Builtin::Rotate, [Some(x), Some(rope), interleaved, width]) => {
                self.rotate(x, rope, interleaved.as_ref(), width.as_ref(), span)
            }
            (Builtin::CausalAttention, [Some(q), Some(k), Some(v), scale, window, soft_cap]) => {
                let settings = [
                    (scale, Kind::Float),
                    (window, Kind::Int),
                    (soft_cap, Kind::Float),
                ];
                let [scale, window, soft_cap] = settings.map(|(given, kind)| {
                    given
                        .as_ref()
                        .map(|given| self.fixed(given, &Kind::Optional(Box::new(kind))))
                        .transpose()
                });
                self.attend(
                    [q, k, v],
                    Attention {
                        scale: scale?,
                        window: window?,
                        soft_cap: soft_cap?,
                    },
                    span,
                )
            }
            (Builtin::Top, [Some(x), Some(over), Some(count)]) => self.top(x, over, count, span),
            (Builtin::LatentAttention, [Some(q), Some(kv), Some(expand), scale]) => {
                self.attend_latent([q, kv, expand], scale.as_ref(), span)
            }
            (Builtin::Route, [Some(experts), Some(x), Some(gates), Some(picks)]) => {
                self.route([experts, x, gates, picks], span)
            }
            (
                Builtin::SelectiveScan,
                [Some(x), Some(dt), Some(a_log), Some(b), Some(c), Some(d)],
            ) => self.scan([x, dt, a_log, b, c, d], span),
            (Builtin::Attention, [Some(q), Some(k), Some(v), scale]) => {
                self.attend_all([q, k, v], scale.as_ref(), span)
            }
            (
                Builtin::RotateAt,
                [
                    Some(x),
                    Some(places),
                    Some(widths),
                    Some(theta),
                    interleaved,
                ],
            ) => self.rotate_at([x, places, widths, theta], interleaved.as_ref(), span),
            (Builtin::Position, [Some(axis), grid]) => self.position(axis, grid.as_ref(), span),
            (Builtin::Zeros, [Some(axes)]) => self.zeros(axes, span),
            (Builtin::Unstack, [Some(x), Some(axis)]) => return self.unstack(x, axis, span),
            (Builtin::Schedule, _) => self.error(span, "`schedule` cannot be passed as a function"),
            _ => unreachable!("the arguments of {builtin:?} were matched to its parameters"),
        };
        value.map(Item::Tensor)
    }

    fn size(&mut self, operand: &Operand) -> Outcome<Item> {
        let axes = self.axes(operand)?;
        if let Some(name) = self.unsized_among(&axes.axes()) {
            return self.error(operand.span, format!("`{name}` has no fixed size"));
        }
        let binary = |operator| move |a, b| Fixed::new(Kind::Int, Term::Binary(operator), [a, b]);
        let sizes = axes.parts().into_iter().filter_map(|part| {
            let sizes = part
                .into_iter()
                .map(|axis| Fixed::new(Kind::Int, Term::Size(axis), []));
            sizes.reduce(binary(Operator::Multiply))
        });
        self.bounded(
            sizes.reduce(binary(Operator::Add)).ok_or(Reported)?,
            operand.span,
        )
    }

    fn length(&mut self, list: &Operand) -> Outcome<Item> {
        match &list.item {
            Item::Fixed(fixed) if matches!(fixed.required().kind, Kind::List(_)) => self.bounded(
                Fixed::new(Kind::Int, Term::Length, [fixed.required()]),
                list.span,
            ),
            _ => self.expected("a list from the config", list),
        }
    }

    fn contains(&mut self, list: &Operand, item: &Operand) -> Outcome<Item> {
        match &list.item {
            Item::Fixed(fixed) if let Kind::List(kind) = fixed.required().kind => {
                let operands = [fixed.required(), self.fixed(item, &kind)?];
                self.bounded(Fixed::new(Kind::Bool, Term::Contains, operands), list.span)
            }
            _ => self.expected("a list from the config", list),
        }
    }

    fn truncate(&mut self, number: &Operand) -> Outcome<Item> {
        let int = match &number.item {
            Item::Fixed(fixed) if let Some(int) = fixed.convert(&Kind::Int) => int,
            _ => Fixed::new(Kind::Int, Term::ToInt, [self.fixed(number, &Kind::Float)?]),
        };
        self.bounded(int, number.span)
    }

    fn positions(
        &mut self,
        ids: &Operand,
        offset: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        let offset = offset.map_or(Ok(Literal::Int(0).into()), |given| {
            self.fixed(given, &Kind::Int)
        });
        let ids = self.ids(ids)?;
        self.operation(Op::Positions(offset?), &[], self.ty(ids), span)
    }

    fn scalar(&mut self, number: &Operand, span: Span) -> Outcome<ValueId> {
        let number = self.number(number, &Kind::Float)?;
        let ty = Type {
            element: Element::Narrow,
            axes: Vec::new(),
        };
        self.operation(Op::Scalar(number), &[], ty, span)
    }

    /// One operand has every axis, and the others have some of them, in the same order.
    pub(super) fn pointwise(
        &mut self,
        math: Math,
        operands: &[Operand],
        span: Span,
    ) -> Outcome<ValueId> {
        let inputs = every(operands.iter().map(|operand| {
            if operand.item.is_tensor() {
                return self.floats(operand);
            }
            self.scalar(operand, span)
        }))?;
        let types: Vec<Type> = inputs.iter().map(|&input| self.ty(input)).collect();
        let widest = (0..types.len())
            .rev()
            .max_by_key(|&n| types[n].axes.len())
            .ok_or(Reported)?;
        if let Some(outer) = self.outer_product(&types) {
            return self.operation(Op::Math(math), &inputs, outer, span);
        }
        let axes = types[widest].axes.clone();
        if let Some(odd) = types.iter().position(|ty| !is_subsequence(&ty.axes, &axes)) {
            let [(a, first), (b, second)] = [widest.min(odd), widest.max(odd)]
                .map(|n| (self.shape(inputs[n]), operands[n].span));
            let error = Diagnostic::new(second, format!("cannot combine `{a}` with `{b}`"))
                .label(format!("`{b}`"))
                .related(first, format!("`{a}`"))
                .help("one side must have all the axes of the other, in the same order");
            return self.fail(self.explain_axes(error, &axes, &types[odd].axes));
        }
        // A statistic is wide, but does not widen the rows that it scales.
        let is_wide = types
            .iter()
            .any(|ty| ty.element == Element::Wide && ty.axes == axes);
        let element = Element::of_floats(is_wide);
        self.operation(Op::Math(math), &inputs, Type { element, axes }, span)
    }

    /// A number for each row meets a tensor without rows, such as a timestep and some frequencies.
    fn outer_product(&self, types: &[Type]) -> Option<Type> {
        let [a, b] = types else { return None };
        let axes = match [a, b].map(|ty| self.model.rows_and_columns(&ty.axes)) {
            [(rows @ [_, ..], []), ([], columns @ [_, ..])]
            | [([], columns @ [_, ..]), (rows @ [_, ..], [])] => [rows, columns].concat(),
            _ => return None,
        };
        let element = if a.element == Element::Wide {
            a.element
        } else {
            b.element
        };
        Some(Type { element, axes })
    }

    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        x: &Operand,
        axes: Vec<AxisId>,
        axes_span: Span,
        span: Span,
    ) -> Outcome<ValueId> {
        let value = self.floats(x)?;
        let (over, axes) = self.divide_axes(value, &axes, axes_span)?;
        let ty = Type {
            element: Element::Wide,
            axes,
        };
        self.operation(Op::Reduce(reduction, over), &[value], ty, span)
    }

    fn top(
        &mut self,
        x: &Operand,
        over: &Operand,
        count: &Operand,
        span: Span,
    ) -> Outcome<ValueId> {
        let (value, axes) = (self.floats(x), self.axes(over));
        self.fixed(count, &Kind::Int)?;
        let (value, axes) = (value?, self.plain(axes?, over.span)?);
        let (axes, _) = self.divide_axes(value, &axes, over.span)?;
        let inputs = [value, self.scalar(count, span)?];
        let ty = Type {
            element: Element::Narrow,
            ..self.ty(value)
        };
        self.operation(Op::Reduce(Reduction::Top, axes), &inputs, ty, span)
    }

    /// The value's axes that a row operation runs over, and the others.
    fn divide_axes(
        &mut self,
        value: ValueId,
        axes: &[AxisId],
        axes_span: Span,
    ) -> Outcome<(Vec<AxisId>, Vec<AxisId>)> {
        match self.unsized_among(axes).as_deref() {
            Some("tokens") => {
                return self.error(
                    axes_span,
                    "cannot reduce over `tokens`, which holds many sequences",
                );
            }
            Some(name) => {
                return self.error(
                    axes_span,
                    format!("cannot reduce over `{name}`: only `attention` mixes tokens"),
                );
            }
            None => {}
        }
        let found = self.ty(value).axes;
        if let Some(&absent) = axes.iter().find(|axis| !found.contains(axis)) {
            let message = format!(
                "`{}` has no axis `{}`",
                self.shape(value),
                self.model[absent].name
            );
            return self.fail(self.explain_axes(Diagnostic::new(axes_span, message), axes, &found));
        }
        Ok(found.into_iter().partition(|axis| axes.contains(axis)))
    }

    pub(super) fn relabel(&mut self, x: &Operand, shape: &Shape, span: Span) -> Outcome<ValueId> {
        let parts = every(x.parts().iter().map(|part| self.floats(part)))?;
        let value = parts[0];
        let (from, axes) = (self.ty(value), self.product(&shape.axes)?);
        let mut axes = self.plain(axes, shape.span)?;
        if shape.open {
            axes.splice(
                ..0,
                from.axes[..from.axes.len().saturating_sub(axes.len())]
                    .iter()
                    .copied(),
            );
        }
        let axes = self.distinct(Dimension::of(&axes), shape.span)?.axes();
        let [old, new] = [&from.axes, &axes].map(|axes| self.model.rows_and_columns(axes));
        if old.0 != new.0
            || old.0.is_empty()
            || old.1.len() != new.1.len()
            || self.unsized_among(new.1).is_some()
        {
            let message = format!(
                "cannot rename `{}` to `{}`",
                self.shape(value),
                self.model.show_axes(&axes)
            );
            let rows = old
                .0
                .last()
                .map_or("tokens", |&axis| &self.model[axis].name);
            let help = format!("`as` renames the axes after `{rows}`, one for one");
            return self.fail(Diagnostic::new(span, message).help(help));
        }
        let ty = Type { axes, ..from };
        let value = match parts[..] {
            [_] => self.operation(Op::Relabel, &parts, ty, span)?,
            _ => self.merge(&parts, ty, span)?,
        };
        if shape.wide {
            self.cast(value, Element::Wide, span)
        } else {
            Ok(value)
        }
    }

    /// The input of a product, a rotation or attention: `[tokens, ..]`, in the model's own floats.
    pub(super) fn rows(&mut self, x: &Operand) -> Outcome<ValueId> {
        let value = self.floats(x)?;
        let axes = self.ty(value).axes;
        if !matches!(
            self.model.rows_and_columns(&axes),
            ([AxisId::TOKENS, ..], [_, ..])
        ) {
            let (first, found) = (&self.model[AxisId::TOKENS].name, self.shape(value));
            return self.error(
                x.span,
                format!("expected the axes `[{first}, ..]`, found `{found}`"),
            );
        }
        self.cast(value, Element::Narrow, x.span)
    }

    fn rotate(
        &mut self,
        x: &Operand,
        rope: &Operand,
        interleaved: Option<&Operand>,
        width: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        let (value, rope) = (self.rows(x), self.fixed(rope, &Kind::Rope));
        let width = width.map(|given| self.fixed(given, &Kind::Int));
        let interleaved = interleaved.map_or(Ok(Literal::Bool(false).into()), |given| {
            self.fixed(given, &Kind::Bool)
        })?;
        self.operation(
            Op::Rotate(Rotation {
                rope: rope?,
                interleaved,
                width: width.transpose()?,
            }),
            &[value?],
            self.ty(value?),
            span,
        )
    }

    /// Keys and values are `[tokens, kv.., dim]`, and queries `[tokens, kv.., group.., dim]`.
    fn attend(
        &mut self,
        operands: [&Operand; 3],
        attention: Attention,
        span: Span,
    ) -> Outcome<ValueId> {
        let [q, k, v] = operands.map(|operand| self.rows(operand));
        let (q, k, v) = (q?, k?, v?);
        let [queries, keys, values] = [q, k, v].map(|value| self.ty(value).axes);
        if values != keys {
            let error = self.mismatch(operands[2].span, &self.shape(k), &keys, &values);
            return self
                .fail(error.related(operands[1].span, "values have the axes of their keys"));
        }
        let heads = |axes: &[AxisId]| axes[..axes.len() - 1].to_vec();
        if queries.last() != keys.last() || !heads(&queries).starts_with(&heads(&keys)) {
            let message = format!(
                "queries `{}` do not fit keys `{}`",
                self.shape(q),
                self.shape(k)
            );
            let help = "for keys `[tokens, kv, dim]`, queries are `[tokens, kv, dim]` or `[tokens, kv, group, dim]`";
            let error = Diagnostic::new(operands[0].span, message)
                .label(format!("`{}`", self.shape(q)))
                .related(operands[1].span, format!("`{}`", self.shape(k)));
            return self.fail(error.help(help));
        }
        let cache = self.operation(
            Op::Cache,
            &[k, v],
            Type {
                element: Element::Cache,
                axes: keys,
            },
            span,
        )?;
        self.operation(
            Op::Attend(Box::new(attention)),
            &[q, cache],
            self.ty(q),
            span,
        )
    }
}

fn is_subsequence(part: &[AxisId], whole: &[AxisId]) -> bool {
    let mut whole = whole.iter();
    part.iter().all(|axis| whole.any(|other| other == axis))
}
