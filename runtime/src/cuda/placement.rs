//! Groups a record's operations into launches.

use super::recurrence::{self, Convolution, Recurrence};
use crate::core::Dtype;
use crate::core::mapping::Among;
use crate::cuda::lower::{
    Staging, Target, VECTOR_LANES, has_few_rows, region_lanes, suits_scaled_gemm, suits_tiles,
};
use crate::graph::ops::{
    Attend, Exchange, ExpertProduct, Op, Operand, Product, Region, Store, Turn,
};
use crate::graph::passes::Quantize;
use crate::graph::{BufferId, Matrix, Record};

/// Every block of a product repeats its prologue, token by token. Beyond this many tokens, a
/// kernel of its own is quicker.
pub(crate) const PROLOGUE_TOKENS: usize = 2;

/// Neighbouring operations that run as one launch.
pub(crate) struct Group<'a> {
    pub ops: &'a [Op],
    pub form: Form<'a>,
}

pub(crate) enum Form<'a> {
    Alone(&'a Op),
    /// A product of few tokens, on our own kernel.
    Stream {
        prologue: Option<&'a Region>,
        product: &'a Product,
        epilogue: Option<&'a Region>,
    },
    /// A product of few tokens with a matrix for each head, on our own kernel.
    Batches(&'a Product),
    Experts {
        product: &'a ExpertProduct,
        epilogue: Option<&'a Region>,
        /// Whether the launch before is a product with the same routing.
        follows_experts: bool,
    },
    /// Rotation, cache write and attention for one token of each sequence.
    Decode(&'a Store, &'a Attend),
    /// The parts of a joined convolution, each with the maths that follows it.
    Convolutions(Vec<Convolution<'a>>),
    /// A scan of one token of each sequence, with what feeds it and what it feeds.
    Recurrence(Box<Recurrence<'a>>),
    BetweenPeers(PeerTurn<'a>),
    /// A product of a batch or a prompt that our kernel for Hopper can run, and any epilogue.
    Tiled(&'a Product, Option<&'a Region>),
    /// Any other whose GELU cuBLASLt applies.
    Gelu(&'a Product, &'a Region),
    /// A product by packed weights that neither streams nor suits cuBLASLt, and any epilogue.
    Packed(&'a Product, Option<&'a Region>),
    /// The input of a product is quantised, by the region that gives it if that can.
    Quantized(Option<&'a Region>, &'a Quantize),
    /// A region, such as the norm of queries, whose result is rotated before it is stored.
    Turned(&'a Region, &'a Turn),
}

/// A small collective, on our own kernels.
#[derive(Clone, Copy)]
pub(crate) struct PeerTurn<'a> {
    /// The mix of experts that gives `x`, which runs in the same launch.
    pub first: Option<&'a Region>,
    pub exchange: Exchange,
    pub x: Matrix,
    pub out: Matrix,
    /// The only reader of an all-reduce, which runs in the same launch.
    pub then: Option<&'a Region>,
    /// Of what that gives.
    pub quantize: Option<&'a Quantize>,
    pub slot: usize,
    /// Whether what gives `x` writes it straight into the slot. If not, it is copied there.
    pub is_in_place: bool,
}

impl PeerTurn<'_> {
    /// The buffers that are read at the slot: the input, and a sum that is never stored.
    pub fn in_slot(&self) -> impl Iterator<Item = BufferId> {
        let x = self.is_in_place.then_some(self.x.buffer);
        x.into_iter().chain(self.then.map(|_| self.out.buffer))
    }
}

pub(crate) fn place<'a>(
    record: &'a Record,
    readers: &[usize],
    decodes: bool,
    target: Target,
) -> Vec<Group<'a>> {
    let mut placer = Placer {
        record,
        readers: readers.to_vec(),
        target,
        turns: 0,
        since: 0,
    };
    let (mut groups, mut at) = (Vec::<Group>::new(), 0);
    while let rest @ [first, ..] = &record.ops[at..] {
        let (form, len) = (placer.between_peers(at))
            .or_else(|| placer.product(rest))
            .or_else(|| placer.packed(rest))
            .or_else(|| quantized(rest))
            .or_else(|| placer.tiled(rest))
            .or_else(|| placer.gelu(rest))
            .or_else(|| placer.turned(rest))
            .or_else(|| placer.experts(rest, groups.last()))
            .or_else(|| placer.decode(rest).filter(|_| decodes))
            .or_else(|| recurrence::step(rest, &placer.readers).filter(|_| decodes))
            .or_else(|| recurrence::convolutions(rest, &placer.readers))
            .unwrap_or((Form::Alone(first), 1));
        groups.push(Group {
            ops: &rest[..len],
            form,
        });
        at += len;
    }
    groups
}

/// A launch, and how many operations it takes.
pub(crate) type Placed<'a> = Option<(Form<'a>, usize)>;

struct Placer<'a> {
    record: &'a Record,
    readers: Vec<usize>,
    target: Target,
    /// The turns between peers so far, and where the operations since the last one start.
    turns: usize,
    since: usize,
}

impl<'a> Placer<'a> {
    fn has_one_reader(&self, matrix: Matrix) -> bool {
        self.readers[matrix.buffer] == 1
    }

    fn between_peers(&mut self, start: usize) -> Placed<'a> {
        let record = self.record;
        let (first, at) = match &record.ops[start] {
            Op::Fused(region) if region.only_mixes() => (Some(region), start + 1),
            _ => (None, start),
        };
        let [Op::Exchange(exchange), others @ ..] = &record.ops[at..] else {
            return None;
        };
        let (exchange, x, out) = (*exchange, exchange.input()?, exchange.output()?);
        let is_small = x.elements() * record.dtype(x).size() <= self.target.peer_bytes;
        let then = match (exchange, others) {
            (Exchange::AllReduce { .. }, [next @ Op::Fused(region), ..])
                if self.has_one_reader(out) && next.reads().contains(&out.buffer) =>
            {
                Some(region)
            }
            _ => None,
        };
        // Until the last turn, peers may have been reading the slot.
        let is_fresh =
            (record.ops[self.since..at].iter().rev()).any(|op| op.writes().contains(&x.buffer));
        let is_in_place = is_fresh && record.is_whole(x) && self.has_one_reader(x);
        let feeds_rows = |first: &Region| {
            let reads_rows = |then: &Region| {
                let mut sums = then
                    .inputs
                    .iter()
                    .filter(|input| input.buffer() == Some(out.buffer));
                sums.all(|sum| then.lies_in_rows(sum, out))
            };
            is_in_place
                && first.outputs[0].buffer() == Some(x.buffer)
                && then.is_some_and(reads_rows)
        };
        if exchange.among() != Some(Among::Shares) || !is_small || !first.is_none_or(feeds_rows) {
            return None;
        }
        let quantize = then.and_then(|region| quantizes(region, &others[1..]));
        let turn = PeerTurn {
            first,
            exchange,
            x,
            out,
            then,
            quantize,
            slot: self.turns % 2,
            is_in_place,
        };
        (self.turns, self.since) = (
            self.turns + 1,
            at + 1 + then.iter().len() + quantize.iter().len(),
        );
        Some((Form::BetweenPeers(turn), self.since - start))
    }

    fn product(&self, ops: &'a [Op]) -> Placed<'a> {
        let (prologue, product, next) = match ops {
            [Op::Fused(region), Op::Product(product), next @ ..] => {
                feed(region, product.x)?;
                (Some(region), product, next)
            }
            [Op::Product(product), next @ ..] => (None, product, next),
            _ => return None,
        };
        if product.batches > 1 {
            return (prologue.is_none() && has_few_rows(product))
                .then_some((Form::Batches(product), 1));
        }
        Staging::of(product, &self.record.slabs[product.weight], self.target)?;
        let epilogue = (self.epilogue(product.out, next))
            .filter(|region| !prologue.is_some_and(|first| reads_from(region, first)));
        let len = 1 + prologue.iter().chain(&epilogue).count();
        Some((
            Form::Stream {
                prologue,
                product,
                epilogue,
            },
            len,
        ))
    }

    fn packed(&self, ops: &'a [Op]) -> Placed<'a> {
        let [Op::Product(product), next @ ..] = ops else {
            return None;
        };
        let weights = self.record.slabs[product.weight].packed()?;
        if suits_scaled_gemm(product, weights, self.target) {
            // What follows, even GELU, does best in the launch that quantises its result.
            return Some((Form::Alone(&ops[0]), 1));
        }
        let epilogue = self.epilogue(product.out, next);
        Some((Form::Packed(product, epilogue), 1 + epilogue.iter().len()))
    }

    fn tiled(&self, ops: &'a [Op]) -> Placed<'a> {
        let [Op::Product(product), next @ ..] = ops else {
            return None;
        };
        let suits = |epilogue| suits_tiles(self.record, product, epilogue, self.target);
        let epilogue = (self.epilogue(product.out, next)).filter(|&region| suits(Some(region)));
        suits(epilogue).then_some((Form::Tiled(product, epilogue), 1 + epilogue.iter().len()))
    }

    fn gelu(&self, ops: &'a [Op]) -> Placed<'a> {
        let [Op::Product(product), Op::Fused(region), ..] = ops else {
            return None;
        };
        self.record.gelu_of(product, region)?;
        (self.has_one_reader(product.out)).then_some((Form::Gelu(product, region), 2))
    }

    /// A thread must hold whole pairs, all of which turn or none.
    fn turned(&self, ops: &'a [Op]) -> Placed<'a> {
        let [Op::Fused(region), Op::Turn(turn), ..] = ops else {
            return None;
        };
        let [output] = &region.outputs[..] else {
            return None;
        };
        let gives_all = output.buffer() == Some(turn.x.buffer)
            && region.is_contiguous(output)
            && region.rows() * region.width() == turn.x.elements();
        let in_vectors = region_lanes(region) == VECTOR_LANES
            && [turn.head_width, 2 * turn.cos.width]
                .iter()
                .all(|width| width % VECTOR_LANES == 0);
        (turn.interleaved && gives_all && in_vectors && self.has_one_reader(turn.x))
            .then_some((Form::Turned(region, turn), 2))
    }

    fn experts(&self, ops: &'a [Op], before: Option<&Group>) -> Placed<'a> {
        let [Op::Experts(product), next @ ..] = ops else {
            return None;
        };
        let epilogue = self.epilogue(product.product.out, next);
        let follows_experts = before.is_some_and(|group| {
            matches!(group.form, Form::Experts { product: other, .. } if other.routing == product.routing)
                && group.ops.iter().any(|op| op.writes().contains(&product.product.x.buffer))
        });
        Some((
            Form::Experts {
                product,
                epilogue,
                follows_experts,
            },
            1 + epilogue.iter().len(),
        ))
    }

    fn epilogue(&self, out: Matrix, next: &'a [Op]) -> Option<&'a Region> {
        match next {
            [Op::Fused(region), ..] if self.has_one_reader(out) && finishes(region, out) => {
                Some(region)
            }
            _ => None,
        }
    }

    fn decode(&self, ops: &'a [Op]) -> Placed<'a> {
        let [Op::Store(store), Op::Attend(attend), ..] = ops else {
            return None;
        };
        let takes_queries = (store.rotation.as_ref())
            .is_none_or(|q| q.out == attend.q && self.has_one_reader(q.out));
        (store.cache == attend.cache && attend.absorbed.is_none() && takes_queries)
            .then_some((Form::Decode(store, attend), 2))
    }
}

impl Record {
    /// Where the region writes, if it is just a GELU that cuBLASLt can apply to the product. The
    /// library's `tanh` is not exact enough for f32.
    pub(super) fn gelu_of(&self, product: &Product, region: &Region) -> Option<Matrix> {
        let (input, output) = (region.inputs.first()?, &region.outputs[0]);
        let out = Matrix {
            buffer: output.buffer()?,
            ..product.out
        };
        let reads_all = input.buffer() == Some(product.out.buffer)
            && region.width() == out.width
            && region.lies_in_rows(input, out);
        let is_narrow = [product.out, out]
            .iter()
            .all(|&rows| self.dtype(rows) != Dtype::F32);
        let suits = is_narrow && product.batches == 1 && product.x.is_aligned() && out.is_aligned();
        let is_gelu = matches!(&region.links[..], [only] if only.kernel.is_gelu);
        (is_gelu && reads_all && suits).then_some(out)
    }
}

fn quantized(ops: &[Op]) -> Placed<'_> {
    match ops {
        [Op::Quantize(op), ..] => Some((Form::Quantized(None, op), 1)),
        [Op::Fused(region), next @ ..] => {
            Some((Form::Quantized(Some(region), quantizes(region, next)?), 2))
        }
        _ => None,
    }
}

/// The next operation, if it quantises rows that the region's threads hold in vectors.
fn quantizes<'a>(region: &Region, next: &'a [Op]) -> Option<&'a Quantize> {
    let [Op::Quantize(op), ..] = next else {
        return None;
    };
    (gives_rows(region, op.x).is_some() && region_lanes(region) == VECTOR_LANES).then_some(op)
}

/// Which output of the region is `x`, row for row.
fn gives_rows(region: &Region, x: Matrix) -> Option<usize> {
    let index = region.output_in(x.buffer)?;
    (region.width() == x.width && region.lies_in_rows(&region.outputs[index], x)).then_some(index)
}

/// Which output of the region is `x`, if the region can be the prologue that makes it.
pub(crate) fn feed(region: &Region, x: Matrix) -> Option<usize> {
    gives_rows(region, x).filter(|_| x.rows <= PROLOGUE_TOKENS)
}

/// Whether the region can be an epilogue: it is pointwise, and reads equal parts of `out` that
/// share a tile of 16 weight rows evenly.
pub(crate) fn finishes(region: &Region, out: Matrix) -> bool {
    let width = region.width();
    let mut parts = region
        .inputs
        .iter()
        .filter(|input| input.buffer() == Some(out.buffer))
        .peekable();
    !region.reduces
        && region.mix.is_none()
        && [1, 2, 4, 8, 16]
            .iter()
            .any(|parts| parts * width == out.width)
        && parts.peek().is_some()
        && parts.all(|part| part.offset % width == 0 && region.lies_in_rows(part, out))
}

/// Only one block writes a prologue's outputs, so the others cannot read them in the same launch.
fn reads_from(region: &Region, earlier: &Region) -> bool {
    let is_written = |input: &Operand| {
        earlier
            .outputs
            .iter()
            .any(|output| output.storage == input.storage)
    };
    region.inputs.iter().any(is_written)
}
