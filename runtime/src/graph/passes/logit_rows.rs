//! Runs the end of the last layer only on the rows whose logits are wanted.
//!
//! The compiler drops the other rows after the loop over layers, whose iterations it cannot tell
//! apart. A record has no loops, so here the selection moves back to the last mixing of tokens.

use std::collections::{HashMap, HashSet};

use super::Context;
use crate::graph::ops::{Op, Operand, Region, SelectRows, Storage};
use crate::graph::{Buffer, BufferId, Matrix, Record};

/// Which rows of a buffer are read, or which an operation runs on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Nothing,
    LogitRows,
    All,
}

pub(super) fn run(record: &mut Record, Context { bucket, .. }: &Context) {
    // Selecting most of the rows would cost more than it spares.
    let tokens = bucket.tokens;
    let Some(logit_rows) = bucket.logit_rows.filter(|rows| 2 * rows < tokens) else {
        return;
    };
    let needs = needs(record, tokens);
    let ops = std::mem::take(&mut record.ops);
    let twins = ops.iter().filter_map(|op| match *op {
        Op::SelectRows(SelectRows { x, out }) if record.is_whole(x) => Some((x.buffer, out.buffer)),
        _ => None,
    });
    let mut narrower = Narrower {
        twins: twins.collect(),
        written: HashSet::new(),
        record,
        tokens,
        logit_rows,
    };
    for (op, need) in ops.into_iter().zip(needs) {
        match (need, op) {
            (Need::Nothing, _) => {}
            (_, Op::SelectRows(SelectRows { x, out })) => narrower.select(x, out),
            (Need::LogitRows, op) => narrower.push(op),
            (Need::All, op) => narrower.record.ops.push(op),
        }
    }
}

/// For each operation. Ranks decide apart, so an exchange keeps its rows, and so does what may
/// share its launch.
fn needs(record: &Record, tokens: usize) -> Vec<Need> {
    let exchanges = record.ops.iter().filter(|op| matches!(op, Op::Exchange(_)));
    let exchanged: HashSet<BufferId> = exchanges.flat_map(Op::writes).collect();
    let mut of_buffer = vec![Need::Nothing; record.buffers.len()];
    for result in record.results() {
        of_buffer[result.buffer] = Need::All;
    }
    let mut selected = HashSet::new();
    let mut needs = vec![Need::All; record.ops.len()];
    for (op, need) in record.ops.iter().zip(&mut needs).rev() {
        let reads = op.reads();
        let follows_exchange = reads.iter().any(|buffer| exchanged.contains(buffer));
        let asked = op.writes().iter().map(|&buffer| of_buffer[buffer]).max();
        *need = match (op, asked) {
            // A buffer has one twin, so a second selection from it takes all its rows.
            (&Op::SelectRows(SelectRows { x, .. }), _)
                if record.is_whole(x) && selected.insert(x.buffer) =>
            {
                Need::LogitRows
            }
            _ if follows_exchange => Need::All,
            (_, Some(Need::Nothing)) if op.effect().is_removable() => Need::Nothing,
            (_, Some(Need::LogitRows)) if keeps_tokens_apart(op, record, tokens) => Need::LogitRows,
            _ => Need::All,
        };
        for buffer in reads {
            of_buffer[buffer] = of_buffer[buffer].max(*need);
        }
    }
    needs
}

/// Whether each buffer of the operation has a row for each token, and no row meets another.
fn keeps_tokens_apart(op: &Op, record: &Record, tokens: usize) -> bool {
    let stays_in_row = |buffer: BufferId, pitch: usize, last: usize| {
        record.buffers[buffer].len == tokens * pitch && last < pitch
    };
    match op {
        Op::Matmul(matmul) => [matmul.x, matmul.out].iter().all(|rows| {
            let last = rows.offset + rows.width.saturating_sub(1);
            rows.rows == tokens && stays_in_row(rows.buffer, rows.pitch, last)
        }),
        Op::Fused(region) if region.combine.is_none() && region.outer.first() == Some(&tokens) => {
            let mut operands = region.inputs.iter().chain(&region.outputs);
            operands.all(
                |operand| match (operand.storage, operand.outer_strides[0]) {
                    (Storage::Buffer(buffer), pitch) => {
                        stays_in_row(buffer, pitch, last_of_first_token(region, operand))
                    }
                    (storage, pitch) => storage == Storage::Zeros || pitch == 0,
                },
            )
        }
        _ => false,
    }
}

fn last_of_first_token(region: &Region, operand: &Operand) -> usize {
    let sizes = region.outer.iter().chain(&region.inner);
    let strides = operand.outer_strides.iter().chain(&operand.inner_strides);
    let steps = sizes.zip(strides).skip(1);
    let reach = steps.map(|(size, stride)| size.saturating_sub(1) * stride);
    operand.offset + reach.sum::<usize>()
}

struct Narrower<'a> {
    record: &'a mut Record,
    tokens: usize,
    logit_rows: usize,
    /// For a buffer with a row for each token, the one with only the logit rows.
    twins: HashMap<BufferId, BufferId>,
    /// The twins that an operation writes so far.
    written: HashSet<BufferId>,
}

impl Narrower<'_> {
    /// Adds an operation that keeps tokens apart, on the twins of its buffers.
    fn push(&mut self, mut op: Op) {
        for buffer in op.reads() {
            let twin = self.twin(buffer);
            self.select(
                self.rows(buffer, self.tokens),
                self.rows(twin, self.logit_rows),
            );
        }
        for buffer in op.writes() {
            let (twin, buffers) = (self.twin(buffer), &mut self.record.buffers);
            buffers[twin] = Buffer {
                len: buffers[twin].len,
                ..buffers[buffer]
            };
            self.written.insert(twin);
        }
        match &mut op {
            Op::Matmul(matmul) => {
                for rows in [&mut matmul.x, &mut matmul.out] {
                    (rows.buffer, rows.rows) = (self.twins[&rows.buffer], self.logit_rows);
                }
            }
            Op::Fused(region) => {
                region.outer[0] = self.logit_rows;
                for operand in region.inputs.iter_mut().chain(&mut region.outputs) {
                    if let Storage::Buffer(buffer) = &mut operand.storage {
                        *buffer = self.twins[buffer];
                    }
                }
            }
            _ => unreachable!("only products and regions keep tokens apart"),
        }
        self.record.ops.push(op);
    }

    fn select(&mut self, x: Matrix, out: Matrix) {
        if self.written.insert(out.buffer) {
            self.record.ops.push(Op::SelectRows(SelectRows { x, out }));
        }
    }

    fn twin(&mut self, buffer: BufferId) -> BufferId {
        let all = self.rows(buffer, self.tokens);
        let dtype = self.record.dtype(all);
        let allocate = || {
            self.record
                .allocate(self.logit_rows, all.width, dtype)
                .buffer
        };
        *self.twins.entry(buffer).or_insert_with(allocate)
    }

    /// A whole buffer, as so many rows.
    fn rows(&self, buffer: BufferId, rows: usize) -> Matrix {
        let width = self.record.buffers[buffer].len / rows;
        Matrix {
            buffer,
            offset: 0,
            rows,
            width,
            pitch: width,
        }
    }
}
