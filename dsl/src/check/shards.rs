//! What the hints about splitting say: `@shard`, `@replicated` and `@collectives`.

use super::hints::find;
use super::{Checker, Outcome, every};
use crate::ast::{AxisExpr, Hint, HintArgument, Name};
use crate::diagnostic::Diagnostic;
use crate::model::{AxisId, Contents, Dimension, LayerHint, Pin, Side};
use crate::source::Span;

/// A labelled part of a declaration, such as `out: hidden`.
struct Label<'a> {
    name: &'a str,
    side: Side,
    axes: Dimension,
}

impl Checker<'_> {
    /// The place of the `@shard(mesh)` among the hints of an axis or of the model.
    pub(super) fn shard_hint(&mut self, hints: &[Hint], mesh: &str) -> Option<Span> {
        self.check_hints(hints, &["shard"]);
        let hint = find(hints, &["shard"])?;
        let rest = self.after_mesh(hint, mesh).ok()?;
        if let Some(extra) = rest.first() {
            let error = Diagnostic::new(extra.name.span, "only a layer's `@shard` names an axis");
            self.report(error);
        }
        Some(hint.span)
    }

    /// The arguments of a `@shard` that follow the first, which must be `mesh`.
    fn after_mesh<'h>(&mut self, hint: &'h Hint, mesh: &str) -> Outcome<&'h [HintArgument]> {
        let Some((first, rest)) = hint.arguments.split_first() else {
            return self.error(hint.span, format!("expected `@shard({mesh})`"));
        };
        let error = |message: String| Diagnostic::new(hint.span, message);
        self.fail_unless(first.name.text == mesh, || match first.name.text.as_str() {
            "sp" => error("`@shard(sp)` does not belong here".into())
                .help("it goes before a token axis of a `diffusion` model"),
            "ep" => error("experts need no hint".into())
                .help("`--ep` deals out every list that `route` is given"),
            "auto" => {
                error("`@shard(auto)` does not belong here".into()).help("it goes before `model`")
            }
            _ => error(format!("expected `@shard({mesh})`")),
        })?;
        Ok(rest)
    }

    fn fail_unless(&mut self, holds: bool, error: impl FnOnce() -> Diagnostic) -> Outcome<()> {
        if holds { Ok(()) } else { self.fail(error()) }
    }

    /// Runs `declare` under any `@replicated` among a declaration's hints, and gives it any `@shard`.
    pub(super) fn with_layer_hints(
        &mut self,
        hints: &[Hint],
        declare: impl FnOnce(&mut Self, Option<&Hint>),
    ) {
        self.check_hints(hints, &["replicated", "shard"]);
        let (outer, hint) = (self.frame.replicated, find(hints, &["replicated", "shard"]));
        let replicated = hint.filter(|hint| hint.name.text == "replicated");
        self.frame.replicated = outer.or(replicated.map(|hint| hint.span));
        declare(self, hint.filter(|_| replicated.is_none()));
        self.frame.replicated = outer;
    }

    /// The hint of a field with these contents, whose sides are `written` thus.
    pub(super) fn layer_hint(
        &mut self,
        shard: Option<&Hint>,
        contents: &Contents,
        written: &[(Side, &[AxisExpr])],
    ) -> Outcome<Option<LayerHint>> {
        let Some(hint) = shard else {
            return Ok(self.frame.replicated.map(|span| LayerHint {
                side: Side::To,
                axes: Vec::new(),
                span,
            }));
        };
        let span = hint.span;
        if let Some(replicated) = self.frame.replicated {
            let error = Diagnostic::new(span, "`@shard` and `@replicated` contradict each other");
            return self.fail(error.related(replicated, "this one covers it"));
        }
        self.fail_unless(!matches!(contents, Contents::Block { .. }), || {
            Diagnostic::new(span, "`@shard` cannot split a block")
                .help("put it on a `Linear`, an `Embedding` or a weight inside, or on an axis")
        })?;
        let names = self.after_mesh(hint, "tp")?;
        let mut labels = Vec::new();
        for &(side, axes) in written {
            self.labels(side, axes, &mut labels)?;
        }
        let named = every(
            names
                .iter()
                .map(|argument| self.named_axes(&argument.name, contents, &labels)),
        )?;
        let Some(&(side, _)) = named.first() else {
            return self.error(span, "expected `@shard(tp, axis)`");
        };
        if let Some(odd) = named.iter().position(|&(other, _)| other != side) {
            let error = Diagnostic::new(
                names[odd].name.span,
                "a layer cannot be split on both sides",
            );
            return self.fail(error.related(names[0].name.span, "this is on the other side"));
        }
        let axes = named.into_iter().flat_map(|(_, axes)| axes).collect();
        Ok(Some(LayerHint { side, axes, span }))
    }

    fn labels<'a>(
        &mut self,
        side: Side,
        written: &'a [AxisExpr],
        labels: &mut Vec<Label<'a>>,
    ) -> Outcome<()> {
        for axes in written {
            match axes {
                AxisExpr::Named(_) => {}
                AxisExpr::Product(inner) | AxisExpr::Join(inner) => {
                    self.labels(side, inner, labels)?
                }
                AxisExpr::Labelled(name, inner) => labels.push(Label {
                    name: &name.text,
                    side,
                    axes: self.axis_expression(inner)?,
                }),
            }
        }
        Ok(())
    }

    /// What a name in `@shard(tp, name)` splits: the outermost axis of each part that it stands for.
    fn named_axes(
        &mut self,
        name: &Name,
        contents: &Contents,
        labels: &[Label],
    ) -> Outcome<(Side, Vec<AxisId>)> {
        let label = labels.iter().find(|label| label.name == name.text);
        let named = match label {
            Some(label) => label.axes.clone(),
            None => self.axis_expression(&AxisExpr::Named(name.clone()))?,
        };
        let axes = Vec::from_iter(named.parts().iter().map(|part| part[0]));
        let has_them = |side: &Dimension| axes.iter().all(|axis| side.axes().contains(axis));
        let mut sides = vec![Side::From, Side::To];
        sides.retain(|&side| has_them(&contents.side(side)));
        // Where both sides have the axis, a label means its own side, and the bare name the other.
        if sides.len() == 2 {
            sides.retain(|&side| match label {
                Some(label) => label.side == side,
                None => !labels
                    .iter()
                    .any(|label| label.side == side && has_them(&label.axes)),
            });
            self.fail_unless(sides.len() == 1, || {
                Diagnostic::new(
                    name.span,
                    format!("`{}` is on both sides of this layer", name.text),
                )
                .help(format!(
                    "label one, as in `out: {}`, and name either the label or the axis",
                    name.text
                ))
            })?;
        }
        match sides[..] {
            [side] => Ok((side, axes)),
            _ if matches!(contents, Contents::Extern(_)) => self.error(
                name.span,
                format!(
                    "the block's `@passes` and `@sums` do not name `{}`",
                    name.text
                ),
            ),
            _ => self.error(
                name.span,
                format!("this declaration has no axis `{}`", name.text),
            ),
        }
    }

    /// The `@collectives` among a block's hints.
    pub(super) fn pin(&mut self, hints: &[Hint]) -> Option<Pin> {
        let hint = find(hints, &["collectives"])?;
        let mut counts = [("all_reduce", None), ("all_gather", None)];
        for HintArgument { name, number } in &hint.arguments {
            let slot = counts
                .iter_mut()
                .find(|(kind, count)| *kind == name.text && count.is_none());
            match slot.zip(number.as_ref().and_then(|number| number.text.parse().ok())) {
                Some(((_, count), number)) => *count = Some(number),
                None => {
                    let message = "expected `all_reduce: N` or `all_gather: N`, each at most once";
                    let mut error = Diagnostic::new(name.span, message);
                    let kinds = counts.map(|(kind, _)| kind);
                    if !kinds.contains(&name.text.as_str()) {
                        error = error.suggest(&name.text, kinds);
                    }
                    self.report(error);
                }
            }
        }
        let [all_reduces, all_gathers] = counts.map(|(_, count)| count.unwrap_or(0));
        Some(Pin {
            all_reduces,
            all_gathers,
            span: hint.span,
        })
    }
}
