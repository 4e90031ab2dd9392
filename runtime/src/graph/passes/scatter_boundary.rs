//! For [`Boundary::ReduceScatter`](crate::Boundary): each rank finishes and sends one piece of every value
//! that crosses to the next stage, where generated code sends it whole.

use std::ops::Range;

use super::Context;
use crate::core::mapping::{CommGroup, Rank};
use crate::graph::ops::{Arrange, Exchange, Op, Operand, Region, Storage};
use crate::graph::{BufferId, Matrix, Record};

/// A piece is whole rows of this many elements, so that one kernel serves pieces of any length.
const PIECE_ROW: usize = 64;

pub(super) fn run(
    record: &mut Record,
    Context {
        rank,
        scattered: places,
        ..
    }: &Context,
) {
    if places.is_empty() {
        return;
    }
    let mut rewrite = Rewrite {
        readers: record.readers(),
        ops: record.ops.drain(..).map(|op| vec![op]).collect(),
        record,
        rank,
    };
    for &place in *places {
        match rewrite.ops[place][..] {
            [Op::Exchange(Exchange::Send(x))] => rewrite.send(place, x),
            [Op::Exchange(Exchange::Receive(out))] => rewrite.receive(place, out),
            _ => unreachable!("only sends and receives cross a cut"),
        }
    }
    record.ops = rewrite.ops.concat();
}

struct Rewrite<'a> {
    record: &'a mut Record,
    rank: &'a Rank,
    readers: Vec<usize>,
    /// What each of the record's operations has become.
    ops: Vec<Vec<Op>>,
}

impl Rewrite<'_> {
    fn receive(&mut self, place: usize, whole: Matrix) {
        let x = self.new_piece(whole);
        let out = flat(whole.buffer, 0..self.rank.mapping.tp_size() * x.width);
        self.record.buffers[out.buffer].len = out.width;
        let comm_group = CommGroup::Tp;
        let exchanges = [
            Exchange::Receive(x),
            Exchange::AllGather { comm_group, x, out },
        ];
        self.ops[place] = exchanges.map(Op::Exchange).to_vec();
    }

    fn send(&mut self, place: usize, whole: Matrix) {
        let mut ops = Vec::new();
        let piece = self.piece(whole, &mut ops);
        ops.push(Op::Exchange(Exchange::Send(piece)));
        self.ops[place] = ops;
    }

    /// This rank's piece of a value, for a reader that `ops` will precede. If nothing else reads
    /// the value, the sum or the pointwise region that gives it is made to give only the piece.
    fn piece(&mut self, whole: Matrix, ops: &mut Vec<Op>) -> Matrix {
        let writes_it = |ops: &Vec<Op>| matches!(&ops[..], [op] if op.writes() == [whole.buffer]);
        let writer = (self.ops.iter().position(writes_it))
            .filter(|_| self.record.is_whole(whole) && self.readers[whole.buffer] == 1);
        let mut replacement = Vec::new();
        match writer.map(|place| (place, self.ops[place][0].clone())) {
            Some((place, Op::Exchange(Exchange::AllReduce { x, .. }))) => {
                let out = self.new_piece(whole);
                let x = self.run(
                    x,
                    0..self.rank.mapping.tp_size() * out.width,
                    &mut replacement,
                );
                let comm_group = CommGroup::Tp;
                replacement.push(Op::Exchange(Exchange::ReduceScatter { comm_group, x, out }));
                self.ops[place] = replacement;
                out
            }
            Some((place, Op::Fused(region))) if is_elementwise(&region) => {
                let out = self.new_piece(whole);
                let region = self.on_pieces(region, out, &mut replacement);
                replacement.push(Op::Fused(region));
                self.ops[place] = replacement;
                out
            }
            _ => {
                let (tp_rank, len) = (self.rank.tp_rank, self.piece_len(whole));
                self.run(whole, tp_rank * len..(tp_rank + 1) * len, ops)
            }
        }
    }

    fn on_pieces(&mut self, region: Region, out: Matrix, ops: &mut Vec<Op>) -> Region {
        let elements = region.rows() * region.width();
        let operand = |storage, offset, stride| Operand {
            storage,
            offset,
            outer_strides: vec![stride * PIECE_ROW],
            inner_strides: vec![stride],
        };
        let mut piece_of = |input: &Operand| match input.buffer() {
            Some(buffer) => {
                let piece = self.piece(flat(buffer, input.offset..input.offset + elements), ops);
                operand(Storage::Buffer(piece.buffer), piece.offset, 1)
            }
            None => operand(Storage::Zeros, 0, 0),
        };
        Region {
            outer: vec![out.width / PIECE_ROW],
            inner: vec![PIECE_ROW],
            inputs: region.inputs.iter().map(&mut piece_of).collect(),
            outputs: vec![operand(Storage::Buffer(out.buffer), 0, 1)],
            ..region
        }
    }

    /// These elements of a flattened value, copied if zeros must stand for some past its end.
    fn run(&mut self, whole: Matrix, run: Range<usize>, ops: &mut Vec<Op>) -> Matrix {
        let [start, end] = [run.start, run.end].map(|at| whole.offset + at.min(whole.elements()));
        let present = flat(whole.buffer, start..end);
        if present.width == run.len() {
            return present;
        }
        let out = self.record.allocate(1, run.len(), self.record.dtype(whole));
        let pieces = vec![(0, present)];
        ops.push(Op::Arrange(Arrange { pieces, out }));
        out
    }

    fn piece_len(&self, whole: Matrix) -> usize {
        let even = whole.elements().div_ceil(self.rank.mapping.tp_size());
        even.next_multiple_of(PIECE_ROW)
    }

    fn new_piece(&mut self, whole: Matrix) -> Matrix {
        let (len, dtype) = (self.piece_len(whole), self.record.dtype(whole));
        self.record.allocate(1, len, dtype)
    }
}

fn flat(buffer: BufferId, elements: Range<usize>) -> Matrix {
    Matrix {
        buffer,
        offset: elements.start,
        rows: 1,
        width: elements.len(),
        pitch: elements.len(),
    }
}

/// Whether each element of the one output depends only on the same element of distinct buffers.
fn is_elementwise(region: &Region) -> bool {
    let [output] = &region.outputs[..] else {
        return false;
    };
    let lines_up = |input: &Operand| match input.storage {
        Storage::Zeros => true,
        Storage::Buffer(_) => {
            let uses = region
                .inputs
                .iter()
                .filter(|other| other.storage == input.storage);
            (&input.outer_strides, &input.inner_strides)
                == (&output.outer_strides, &output.inner_strides)
                && uses.count() == 1
        }
        Storage::Weight(_) | Storage::Ids | Storage::Positions | Storage::Score(_) => false,
    };
    !region.reduces && region.combine.is_none() && region.inputs.iter().all(lines_up)
}
