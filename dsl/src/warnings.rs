//! What compiles, but is probably a mistake.
//!
//! Any file may be imported, so nothing is said of a top-level name that the model does not use.
//! For the same reason a hint is judged only in the model's own file, and not in generic code.

use std::collections::{HashMap, HashSet};

use crate::diagnostic::Diagnostic;
use crate::graph::{Fusion, Op, Statement};
use crate::model::{AxisId, Block, Field, Model, Side, Split};
use crate::parse::outline::{Hint, Local, Outline};
use crate::source::{Sources, Span};

pub fn warnings(model: &Model) -> Vec<Diagnostic> {
    crate::with_stack(|| {
        let mut warnings = Vec::new();
        for file in Sources::OWN..model.sources.files.len() {
            let outline = model.sources.outline(file).expect("the model was parsed");
            warnings.extend(outline.locals.iter().filter_map(unused));
            if file == Sources::OWN && model.has_entry() {
                warnings.extend(idle_splits(model, &outline));
                warnings.extend(idle_hints(model, &outline.hints));
            }
        }
        warnings
    })
}

fn unused(local: &Local) -> Option<Diagnostic> {
    let Local { name, keyword, .. } = *local;
    if local.is_read || name.starts_with('_') {
        return None;
    }
    let warn = |message| Diagnostic::warning(local.span, message);
    match keyword {
        "layer" | "weight" => Some(warn(format!("the {keyword} `{name}` is never used"))),
        "let" => Some(
            warn(format!("the value `{name}` is never used"))
                .help(format!("if that is meant, call it `_{name}`")),
        ),
        _ => None,
    }
}

fn fields(model: &Model) -> impl Iterator<Item = &Field> {
    let fields = model.blocks.iter().flat_map(|block| &block.fields);
    fields.filter(|field| field.used)
}

fn sides(field: &Field) -> impl Iterator<Item = (Side, AxisId)> {
    [Side::From, Side::To].into_iter().flat_map(|side| {
        let axes = field.contents.side(side).axes();
        axes.into_iter().map(move |axis| (side, axis))
    })
}

/// Whether a field's own hint, if it has one, lets this side be split thus.
fn follows(field: &Field, side: Side, split: &Split) -> bool {
    field.hint.as_ref().is_none_or(|hint| {
        hint.side == side && hint.axes.iter().any(|axis| split.axes.contains(axis))
    })
}

/// The instances of the block that an item defines, once for each way in which they are called.
fn checked_blocks(model: &Model, item: Span) -> impl Iterator<Item = &Block> {
    let blocks = model
        .functions
        .iter()
        .map(|function| &model[function.block]);
    blocks.filter(move |block| item.contains(block.span))
}

/// The top-level names in blocks that have weights, but that only an importer can use.
fn left_to_importers<'a>(model: &Model, outline: &Outline<'a>) -> HashSet<&'a str> {
    let locals = outline.locals.iter();
    let fields = locals.filter(|local| matches!(local.keyword, "layer" | "weight"));
    let mut items: HashSet<Span> = fields.map(|field| field.item).collect();
    items.retain(|&item| checked_blocks(model, item).next().is_none());
    let mentions = outline.mentions.iter();
    let inside =
        mentions.filter(|mention| mention.local.is_none() && items.contains(&mention.item));
    inside.map(|mention| mention.name).collect()
}

/// Each `@shard(tp)` on axes along which no weight is split.
fn idle_splits(model: &Model, outline: &Outline) -> Vec<Diagnostic> {
    let exported = left_to_importers(model, outline);
    let idle = |split: &Split| {
        let names = Vec::from_iter(split.axes.iter().map(|&axis| model[axis].name.as_str()));
        let divides = |field: &Field| {
            sides(field)
                .any(|(side, axis)| split.axes.contains(&axis) && follows(field, side, split))
        };
        if fields(model).any(divides) || names.iter().any(|name| exported.contains(name)) {
            return None;
        }
        let why = format!("no weight is split along `{}`", names.join("` or `"));
        Some(no_effect("shard", split.span, why))
    };
    let own = model
        .splits
        .iter()
        .filter(|split| split.span.is_in_own_file());
    own.filter_map(idle).collect()
}

/// The hints in and before blocks that change nothing.
fn idle_hints(model: &Model, hints: &[Hint]) -> Vec<Diagnostic> {
    // For each hint: how many operations it covers, or whether it changes a split.
    let (mut operations, mut changes) = (HashMap::new(), HashMap::new());
    let bodies = model.functions.iter().map(|function| &function.body);
    for Statement { op, origin, .. } in bodies.flat_map(|body| body.walk()) {
        let hint = match (origin.fusion, op) {
            (Fusion::Required(hint, _), Op::Math(_) | Op::Reduce(..)) => hint,
            (Fusion::Forbidden(hint), _) if !matches!(op, Op::Scalar(_) | Op::Weight(_)) => hint,
            _ => continue,
        };
        *operations.entry(hint).or_insert(0) += 1;
    }
    for field in fields(model) {
        if let Some(hint) = &field.hint {
            *changes.entry(hint.span).or_insert(false) |= overrides(model, field, &hint.axes);
        }
    }
    let why = |hint: &Hint| match (
        hint.name,
        operations.get(&hint.span),
        changes.get(&hint.span),
    ) {
        ("fuse", None, _) => Some("another `@fuse` covers it"),
        ("fuse", Some(1), _) => Some("it covers only one operation"),
        ("nofuse", None, _) => Some("nothing here would be fused without it"),
        // With `@shard(auto)`, a layer's hint keeps the compiler from choosing.
        _ if model.auto.is_some() => None,
        ("replicated", _, None | Some(false)) => Some("nothing here would be split without it"),
        ("shard", _, Some(false)) => Some("the hints on the axes already say so"),
        _ => None,
    };
    let idle = hints.iter().filter_map(|hint| Some((hint, why(hint)?)));
    idle.filter(|(hint, _)| {
        checked_blocks(model, hint.item).any(|block| block.arguments.is_empty())
    })
    .map(|(hint, why)| no_effect(hint.name, hint.span, why))
    .collect()
}

/// Whether a field whose hint names these axes is split otherwise than its axes' hints say.
fn overrides(model: &Model, field: &Field, named: &[AxisId]) -> bool {
    let split_of = |axis| model.splits.iter().find(|split| split.axes.contains(&axis));
    named.iter().any(|&axis| split_of(axis).is_none())
        || sides(field)
            .any(|(side, axis)| split_of(axis).is_some_and(|split| !follows(field, side, split)))
}

fn no_effect(hint: &str, span: Span, why: impl Into<String>) -> Diagnostic {
    Diagnostic::warning(span, format!("this `@{hint}` has no effect")).label(why)
}
