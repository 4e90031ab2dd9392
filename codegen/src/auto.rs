//! Infers the hints that `@shard(auto)` stands for, from the primitives' rules alone.
//!
//! A matmul that sums over some axes closes a region. Splitting those axes makes it row-parallel,
//! and the matmuls that opened the region column-parallel, with nothing to exchange in between.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use shardwright_dsl::Span;
use shardwright_dsl::graph::{Loop, Op as Written, Port, Sequence, ValueId};
use shardwright_dsl::model::{AxisId, FieldId, LayerHint, NESTED_AXES, Side, Split};
use shardwright_dsl::primitive::Rule;
use shardwright_dsl::primitives::EMBED;

use crate::ir::{self, Op, Program};
use crate::rules;

/// A primitive that has no hint of its own.
struct Use {
    rule: Rule,
    weight: Option<FieldId>,
    /// The axes with sizes that it reads or sums over, and those that it gives.
    from: Vec<AxisId>,
    to: Vec<AxisId>,
}

pub fn run(program: &mut Program) {
    let Some(span) = program.model.auto else {
        return;
    };
    let uses = uses(program);
    for axes in regions(program, &uses) {
        if uses.iter().all(|one| one.allows(program, &axes)) {
            let declaration = program.model[axes[0]].span;
            let hint = format!("@shard(tp) axis {}", names(program, &axes));
            program.inferred.insert((declaration, hint));
            program.splits.hint_axes(Split { axes, span });
        }
    }
    for weight in uses
        .iter()
        .filter_map(|one| one.weight.filter(|_| one.rule.weight_has_sides))
    {
        split_by_column(program, weight, span);
    }
}

fn statements<'a>(program: &'a Program) -> impl Iterator<Item = &'a ir::Statement> {
    (program.functions.values()).flat_map(|function| function.body.walk())
}

fn axes_of(program: &Program, values: &[ValueId]) -> Vec<AxisId> {
    let axes = values.iter().flat_map(|&value| &program[value].ty.axes);
    axes.copied()
        .filter(|&axis| program.model[axis].size.is_some())
        .collect()
}

fn uses(program: &Program) -> Vec<Use> {
    let primitives = statements(program).filter(|statement| {
        matches!(&statement.op, Op::Written(op) if !ir::is_packed_port(op))
            && statement.bodies.is_empty()
            && ir::callee(statement).is_none()
    });
    let uses = primitives.map(|statement| {
        let rule = rules::rule(program, statement);
        Use {
            from: [axes_of(program, &statement.inputs), rule.sums_over.clone()].concat(),
            to: axes_of(program, &statement.outputs),
            rule,
            weight: rules::weight(program, statement),
        }
    });
    let has_hint = |field| program.splits.has_hint(field);
    uses.filter(|one| !one.weight.is_some_and(has_hint))
        .collect()
}

/// The axes that each region could be split along, best first.
fn regions(program: &Program, uses: &[Use]) -> Vec<Vec<AxisId>> {
    // The residual stream, which every region reads whole and adds to.
    let (mut stream, mut logits) = (Vec::new(), Vec::new());
    for statement in statements(program) {
        match statement.op {
            Op::Written(Written::For(Loop {
                over: Sequence::Layers(_),
                ..
            })) => stream.extend(axes_of(program, &statement.outputs)),
            Op::Written(ref op) if op.as_call(&EMBED).is_some() => {
                stream.extend(axes_of(program, &statement.outputs))
            }
            Op::Written(Written::Output(Port::Logits)) => {
                logits = axes_of(program, &statement.inputs)
            }
            _ => {}
        }
    }
    let needed = uses.iter().flat_map(|one| &one.rule.needs_whole);
    let whole = BTreeSet::from_iter(needed.chain(&stream));

    let closers = uses
        .iter()
        .filter(|one| one.weight.is_some())
        .map(|closer| {
            let ends_branch = closer.to.iter().all(|axis| stream.contains(axis));
            (ends_branch, &closer.rule.sums_over)
        });
    // The sampler closes the head's region.
    let mut closers = Vec::from_iter(closers.chain([(true, &logits)]));
    closers.sort_by_key(|&(ends_branch, axes)| Reverse((ends_branch, axes.len())));
    let units = closers.into_iter().map(|(_, axes)| {
        // The last of several axes is the width of a head, which is dealt out whole.
        let units = &axes[..axes.len() - usize::from(axes.len() > 1)];
        let free = units.iter().filter(|axis| !whole.contains(axis));
        Vec::from_iter(free.take(NESTED_AXES).copied())
    });
    units.filter(|axes| !axes.is_empty()).collect()
}

impl Use {
    /// Whether it could still run if these axes were split too.
    fn allows(&self, program: &Program, axes: &[AxisId]) -> bool {
        let [from, to] =
            [&self.from, &self.to].map(|side| side.iter().any(|axis| axes.contains(axis)));
        let is_split = |side| program.splits.of_axes(side).is_some();
        let has_sides = self.rule.weight_has_sides;
        let clashes = is_split(&self.from) || is_split(&self.to) || from && to && has_sides;
        !((from || to) && clashes)
    }
}

/// Has a layer that no region splits give a run of each part of its result, which is then gathered.
fn split_by_column(program: &mut Program, id: FieldId, span: Span) {
    let field = &program.model[id];
    let [from, to] = [Side::From, Side::To].map(|side| field.contents.side(side));
    let parts = to.parts();
    let axes = Vec::from_iter(BTreeSet::from_iter(parts.iter().map(|part| part[0])));
    let is_cut_twice = |part: &Vec<AxisId>| part[1..].iter().any(|axis| axes.contains(axis));
    if program
        .splits
        .of_axes(&[from.axes(), to.axes()].concat())
        .is_none()
        && !parts.iter().any(is_cut_twice)
    {
        let mut hint = format!("@shard(tp, {}) layer {}", names(program, &axes), field.name);
        if from.axes().iter().any(|axis| axes.contains(axis)) {
            hint += " // on the side of its result";
        }
        program.inferred.insert((field.span, hint));
        let side = Side::To;
        program
            .splits
            .hint_layer(id, LayerHint { side, axes, span });
    }
}

fn names(program: &Program, axes: &[AxisId]) -> String {
    Vec::from_iter(axes.iter().map(|&axis| program.model[axis].name.as_str())).join(", ")
}
