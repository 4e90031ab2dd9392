//! Recording what crosses between stages.
//!
//! Generated code sends and receives whole values. For [`Boundary::ReduceScatter`], [`scatter`]
//! then rewrites the record so that each rank finishes and sends one piece of each.

use std::ops::Range;

use crate::core::mapping::{Among, Boundary, Rank};
use crate::core::{Dtype, Result};
use crate::graph::model::Axis;
use crate::graph::ops::{Arrange, Exchange, Op, Operand, Region, Storage};
use crate::graph::record::{BufferId, Matrix, Record};
use crate::graph::recorder::{Recorder, Tensor};

/// A piece is whole rows of this many elements, so that one kernel serves pieces of any length.
const PIECE_ROW: usize = 64;

/// This rank's part of one `@pipeline` loop.
pub struct Stage {
    /// Whether it runs what precedes the loop.
    pub first: bool,
    pub last: bool,
    pub layers: Range<usize>,
}

/// Whether the rank's stage starts, and whether it ends, at a cut in the latest loop.
#[derive(Clone, Copy, Default)]
pub(crate) struct Crossing {
    receives: bool,
    sends: bool,
}

impl Recorder {
    /// For one of the loops, which have so many iterations.
    #[doc(hidden)]
    pub fn stage(&self, loops: &[usize], index: usize) -> Result<Stage> {
        let own = self.rank.layers(loops.iter().sum())?;
        self.record.borrow_mut().layers = Some(own.clone());
        let start: usize = loops[..index].iter().sum();
        let (this, is_first) = (start..start + loops[index], self.rank.stage == 0);
        self.crossing.set(Crossing {
            receives: !is_first && this.contains(&own.start),
            sends: this.contains(&own.end),
        });
        let within = |layer: usize| layer.clamp(this.start, this.end) - start;
        Ok(Stage {
            first: (is_first || own.start < start) && start <= own.end,
            last: self.rank.is_in_last_stage(),
            layers: within(own.start)..within(own.end),
        })
    }

    /// Does nothing unless the stage ends in this loop.
    #[doc(hidden)]
    pub fn send(&self, live: &[Tensor]) -> Result<()> {
        for &tensor in live {
            let axes = self.view(tensor).axes;
            if self.crossing.get().sends && Axis::held(&axes) > 0 {
                self.cross(Exchange::Send(self.flat_matrix(tensor)?), &axes);
            }
        }
        Ok(())
    }

    /// Gives zeros unless the stage starts in this loop.
    #[doc(hidden)]
    pub fn receive<const N: usize>(&self, shapes: [&[Axis]; N]) -> Result<[Tensor; N]> {
        Ok(shapes.map(|axes| {
            if !self.crossing.get().receives || Axis::held(axes) == 0 {
                return self.zero_view(axes);
            }
            let (tensor, out) = self.allocate(axes, self.dtype);
            self.cross(Exchange::Receive(out), axes);
            tensor
        }))
    }

    /// Notes that a tensor is written in f32, by a product without a bias or by the stage before.
    #[doc(hidden)]
    pub fn widened(&self, tensor: Tensor) -> Tensor {
        if let Storage::Buffer(buffer) = self.view(tensor).storage {
            self.record.borrow_mut().buffers[buffer].dtype = Dtype::F32;
        }
        tensor
    }

    fn cross(&self, exchange: Exchange, axes: &[Axis]) {
        let mapping = &self.rank.mapping;
        let is_replicated = mapping.sharers() > 1 && !axes.iter().any(|axis| axis.dealt);
        if is_replicated && mapping.pp_boundary == Boundary::ReduceScatter {
            self.scattered
                .borrow_mut()
                .push(self.record.borrow().ops.len());
        }
        self.push(Op::Exchange(exchange));
    }
}

/// Rewrites the sends and receives at these places among the record's operations.
pub(crate) fn scatter(record: &mut Record, rank: &Rank, places: &[usize]) {
    if places.is_empty() {
        return;
    }
    let mut rewrite = Rewrite {
        readers: record.readers(),
        ops: record.ops.drain(..).map(|op| vec![op]).collect(),
        record,
        rank,
    };
    for &place in places {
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
        let out = flat(whole.buffer, 0..self.rank.mapping.sharers() * x.width);
        self.record.buffers[out.buffer].len = out.width;
        let among = Among::Shares;
        let exchanges = [Exchange::Receive(x), Exchange::AllGather { among, x, out }];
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
                    0..self.rank.mapping.sharers() * out.width,
                    &mut replacement,
                );
                let among = Among::Shares;
                replacement.push(Op::Exchange(Exchange::ReduceScatter { among, x, out }));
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
                let (share, len) = (self.rank.share, self.piece_len(whole));
                self.run(whole, share * len..(share + 1) * len, ops)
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
        let even = whole.elements().div_ceil(self.rank.mapping.sharers());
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
        Storage::Slab(_) | Storage::Ids | Storage::Positions => false,
    };
    !region.reduces && region.mix.is_none() && region.inputs.iter().all(lines_up)
}
