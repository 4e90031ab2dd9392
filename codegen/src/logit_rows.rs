//! Drops the rows whose logits nobody reads, as early as that is safe: in a prefill, the final norm
//! and the head then run on one row for each sequence.

use std::collections::BTreeSet;

use shardwright_dsl::graph::Element;
use shardwright_dsl::model::FunctionId;
use shardwright_dsl::presets::Batching;
use shardwright_dsl::primitive::Reads;

use crate::ir::{self, Op, Program, Statement};
use crate::pipeline;

pub fn run(program: &mut Program) {
    if program.model.preset.batching != Batching::Packed {
        return;
    }
    let mut mixers = BTreeSet::new();
    for (&id, function) in &program.functions {
        if function
            .body
            .statements
            .iter()
            .any(|statement| needs_every_token(&mixers, statement))
        {
            mixers.insert(id);
        }
    }
    for entry in program.entries.clone() {
        drop_rows(program, entry, &mixers);
    }
}

fn drop_rows(program: &mut Program, entry: FunctionId, mixers: &BTreeSet<FunctionId>) {
    let mut before = std::mem::take(&mut program.body_of(entry).statements);
    // Later stages take every row, and token ids are no rows to choose from.
    let is_id = |value| program[value].ty.element == Element::TokenId;
    let last = before.iter().rposition(|statement| {
        needs_every_token(mixers, statement)
            || pipeline::pipeline(statement).is_some()
            || ir::reads(std::slice::from_ref(statement))
                .into_iter()
                .any(is_id)
    });
    let mut after = before.split_off(last.unwrap_or(0) + 1);

    let mut live = ir::live_between(&before, &after);
    live.retain(|&value| program[value].ty.has_tokens());
    let kept: Vec<_> = live
        .iter()
        .map(|&value| program.value_like(value))
        .collect();
    ir::replace(&mut after, &live, &kept);
    let span = after[0].origin.span;
    before.extend(
        live.iter()
            .zip(kept)
            .map(|(&all, kept)| ir::statement(Op::LogitRows, &[all], &[kept], span)),
    );
    before.append(&mut after);
    program.body_of(entry).statements = before;
}

fn needs_every_token(mixers: &BTreeSet<FunctionId>, statement: &Statement) -> bool {
    statement.walk().into_iter().any(|inner| {
        matches!(&inner.op, Op::Written(op) if op.reads() >= Reads::EveryRow)
            || ir::callee(inner).is_some_and(|callee| mixers.contains(&callee))
    })
}
