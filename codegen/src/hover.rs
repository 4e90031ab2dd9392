//! What an editor shows for a name: its declaration, its axes and its sharding.

use std::collections::BTreeMap;

use shardwright_dsl::editor::{Document, Name};
use shardwright_dsl::graph::{Element, ValueId};
use shardwright_dsl::model::{Contents, FieldId, Side};
use shardwright_dsl::{Model, Sources, Span};

use crate::driver::{Pass, compile};
use crate::ir::{Op, Program, Sharding};

const PARTIAL: &str = "partial on each rank";

/// Markdown about a name in the document, or nothing.
pub fn hover(document: Document, name: &Name) -> String {
    let declaration = name
        .declaration
        .map(|span| excerpt(document.sources(), span));
    let mut paragraphs = Vec::from_iter(declaration);
    if let Ok(mut model) = document.checked {
        // The passes copy a value's name to each version of it, so its number finds those.
        for (n, value) in model.values.iter_mut().enumerate() {
            value.name = Some(n.to_string());
        }
        let program = model.has_entry().then(|| compile(&model, Pass::Shard));
        let program = program.and_then(Result::ok);
        let weights = program.iter().flat_map(|program| {
            (name.fields.iter()).filter_map(move |&field| weight(program, field))
        });
        for paragraph in weights.chain(values(&model, program.as_ref(), name)) {
            if !paragraphs.contains(&paragraph) {
                paragraphs.push(paragraph);
            }
        }
    }
    paragraphs.join("\n\n")
}

/// The line that holds a declaration, with the comments and hints just above it.
fn excerpt(sources: &Sources, declaration: Span) -> String {
    let (_, text, name) = sources.locate(declaration);
    let start = text[..name.start].rfind('\n').map_or(0, |end| end + 1);
    let is_hint = |line: &str| line.starts_with('@') && !line.contains(['=', '{', '[']);
    let above = text[..start].lines().rev().map(str::trim);
    let mut lines =
        Vec::from_iter(above.take_while(|line| line.starts_with("//") || is_hint(line)));
    lines.reverse();
    let own = text[start..].lines().next().unwrap_or_default();
    lines.push(own.trim_end().trim_end_matches('{').trim());
    format!("```model\n{}\n```", lines.join("\n"))
}

fn weight(program: &Program, field: FieldId) -> Option<String> {
    let model = program.model;
    if let Contents::Setting(_) | Contents::Block { .. } = model[field].contents {
        return None;
    }
    let mut split = Vec::new();
    for side in [Side::From, Side::To] {
        for axis in model[field].contents.side(side).axes() {
            if program.splits.in_field(field, side, axis).is_some() && !split.contains(&axis) {
                split.push(axis);
            }
        }
    }
    Some(match split.is_empty() {
        true => "The weight is replicated.".to_owned(),
        false => format!("The weight is split along `{}`.", model.show_axes(&split)),
    })
}

/// A paragraph for each way in which the name's block is used.
fn values(model: &Model, program: Option<&Program>, name: &Name) -> Vec<String> {
    let shardings = program.map(shardings).unwrap_or_default();
    let describe = |value: &ValueId| {
        let ty = &model.values[value.0].ty;
        let element = if ty.element == Element::Wide {
            "f32"
        } else {
            ""
        };
        let axes = format!("`{element}{}`", model.show_axes(&ty.axes));
        match shardings.get(value) {
            Some(ways) => format!("{axes}, {}", ways.join(", or ")),
            None => axes,
        }
    };
    // A block is also checked by itself where it is inlined, and that copy is never sharded.
    let is_sharded = |parts: &&Vec<ValueId>| parts.iter().any(|part| shardings.contains_key(part));
    let any_sharded = name.values.iter().any(|parts| is_sharded(&parts));
    let lead = if name.is_called { "Gives" } else { "Holds" };
    let uses = name
        .values
        .iter()
        .filter(|parts| !any_sharded || is_sharded(parts));
    uses.map(|parts| {
        format!(
            "{lead} {}.",
            Vec::from_iter(parts.iter().map(describe)).join("; ")
        )
    })
    .collect()
}

/// How each of the model's values is sharded, in each version of its function.
fn shardings(program: &Program) -> BTreeMap<ValueId, Vec<String>> {
    let mut all: BTreeMap<ValueId, Vec<String>> = BTreeMap::new();
    for function in program.functions.values() {
        let statements = function.body.walk().into_iter();
        let made = statements.map(|statement| (&statement.outputs, Some(&statement.op)));
        let mut versions = BTreeMap::new();
        for (values, op) in made.chain([(&function.body.parameters, None)]) {
            versions.extend((0..values.len()).map(|n| (values[n], (op, values.get(n + 1)))));
        }
        let number = |version: ValueId| program[version].name.parse::<usize>().ok();
        let mut stories: BTreeMap<usize, String> = BTreeMap::new();
        for (version, (op, beside)) in versions {
            let Some(value) = number(version) else {
                continue;
            };
            let story = stories
                .entry(value)
                .or_insert_with(|| sharding(program, version));
            // A sum that is put off travels as its residual, and a branch that the pass names.
            let is_branch = |&next: &ValueId| number(next).is_none() && program[next].is_partial();
            let next = match op {
                Some(Op::AllReduce) => ", then all-reduced",
                Some(Op::AllGather | Op::AllMax) => ", then all-gathered",
                _ if *story != PARTIAL && beside.is_some_and(is_branch) => {
                    ", with a partial sum still to be added"
                }
                _ => "",
            };
            if !story.contains(next) {
                *story += next;
            }
        }
        for (value, story) in stories {
            let ways = all.entry(ValueId(value)).or_default();
            if !ways.contains(&story) {
                ways.push(story);
            }
        }
    }
    all
}

fn sharding(program: &Program, value: ValueId) -> String {
    let value = &program[value];
    match value.sharding {
        Some(Sharding::Split(split)) => {
            let mut axes = program.splits[split].axes.clone();
            axes.retain(|axis| value.ty.axes.contains(axis));
            format!("split along `{}`", program.model.show_axes(&axes))
        }
        Some(Sharding::Partial) => PARTIAL.to_owned(),
        _ => "replicated".to_owned(),
    }
}
