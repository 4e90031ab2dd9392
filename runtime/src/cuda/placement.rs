//! Groups a record's operations into launches.

use super::lower::{Target, stream_stages};
use crate::record::{
    Attend, BufferId, Exchange, Matrix, Op, Operand, Product, Record, Region, Store,
};

/// Every block of a product repeats its prologue, token by token. Beyond this many tokens, a
/// kernel of its own is quicker.
const PROLOGUE_TOKENS: usize = 2;

/// Neighbouring operations that run as one launch.
pub(super) struct Group<'a> {
    pub ops: &'a [Op],
    pub form: Form<'a>,
}

pub(super) enum Form<'a> {
    Alone(&'a Op),
    /// A product of few tokens, on our own kernel.
    Stream {
        prologue: Option<&'a Region>,
        product: &'a Product,
        epilogue: Option<&'a Region>,
    },
    /// Rotation, cache write and attention for one token of each sequence.
    Decode(&'a Store, &'a Attend),
    BetweenPeers(PeerTurn<'a>),
}

/// A small collective, on our own kernels.
#[derive(Clone, Copy)]
pub(super) struct PeerTurn<'a> {
    pub exchange: Exchange,
    pub x: Matrix,
    pub out: Matrix,
    /// The only reader of an all-reduce, which runs in the same launch.
    pub then: Option<&'a Region>,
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

pub(super) fn place(record: &Record, decodes: bool, target: Target) -> Vec<Group<'_>> {
    let readers = record.readers();
    let has_one_reader = |buffer: BufferId| readers[buffer] == 1;
    let streams = |product: &Product| {
        product.batches == 1
            && stream_stages(product.x, record.slabs[product.weight].dtype, target).is_some()
    };

    let mut groups = Vec::new();
    let mut rest = &record.ops[..];
    // The turns between peers so far, and where the operations since the last one start.
    let (mut turns, mut since) = (0, 0);
    while let [first, others @ ..] = rest {
        let at = record.ops.len() - rest.len();
        if let &Op::Exchange(exchange) = first
            && let (Some(x), Some(out)) = (exchange.input(), exchange.output())
            && x.elements() * record.dtype(x).size() <= target.peer_bytes
        {
            let then = match (exchange, others) {
                (Exchange::AllReduce { .. }, [next @ Op::Fused(region), ..])
                    if has_one_reader(out.buffer) && next.reads().contains(&out.buffer) =>
                {
                    Some(region)
                }
                _ => None,
            };
            // Until the last turn, peers may have been reading the slot.
            let is_fresh = record.ops[since..at]
                .iter()
                .any(|op| op.writes().contains(&x.buffer));
            let is_whole = x.elements() == record.buffers[x.buffer].len;
            let form = Form::BetweenPeers(PeerTurn {
                exchange,
                x,
                out,
                then,
                slot: turns % 2,
                is_in_place: is_fresh && is_whole && has_one_reader(x.buffer),
            });
            let ops;
            (ops, rest) = rest.split_at(1 + then.iter().len());
            groups.push(Group { ops, form });
            (turns, since) = (turns + 1, at + ops.len());
            continue;
        }
        let (prologue, after) = match rest {
            [Op::Fused(region), Op::Product(product), ..]
                if streams(product) && feed(region, product.x).is_some() =>
            {
                (Some(region), &rest[1..])
            }
            _ => (None, rest),
        };
        let (form, len) = match after {
            [Op::Product(product), next @ ..] if streams(product) => {
                let epilogue = match next {
                    [Op::Fused(region), ..]
                        if has_one_reader(product.out.buffer)
                            && finishes(region, product.out)
                            && !prologue.is_some_and(|first| reads_from(region, first)) =>
                    {
                        Some(region)
                    }
                    _ => None,
                };
                (
                    Form::Stream {
                        prologue,
                        product,
                        epilogue,
                    },
                    1 + prologue.iter().chain(&epilogue).count(),
                )
            }
            [Op::Store(store), Op::Attend(attend), ..]
                if decodes
                    && store.cache == attend.cache
                    && store
                        .rotation
                        .as_ref()
                        .is_none_or(|q| q.out == attend.q && has_one_reader(q.out.buffer)) =>
            {
                (Form::Decode(store, attend), 2)
            }
            _ => (Form::Alone(first), 1),
        };
        let ops;
        (ops, rest) = rest.split_at(len);
        groups.push(Group { ops, form });
    }
    groups
}

/// Which output of the region is `x`, if the region can be the prologue that makes it.
pub(super) fn feed(region: &Region, x: Matrix) -> Option<usize> {
    let index = region
        .outputs
        .iter()
        .position(|output| output.buffer() == Some(x.buffer))?;
    let same_rows = region.width() == x.width && lies_in_rows(region, &region.outputs[index], x);
    (same_rows && x.rows <= PROLOGUE_TOKENS).then_some(index)
}

/// Whether the region can be an epilogue: it is pointwise, and reads equal parts of `out` that
/// share a tile of 16 weight rows evenly.
fn finishes(region: &Region, out: Matrix) -> bool {
    let width = region.width();
    let mut parts = region
        .inputs
        .iter()
        .filter(|input| input.buffer() == Some(out.buffer))
        .peekable();
    !region.reduces
        && [1, 2, 4, 8, 16]
            .iter()
            .any(|parts| parts * width == out.width)
        && parts.peek().is_some()
        && parts.all(|part| part.offset % width == 0 && lies_in_rows(region, part, out))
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

fn lies_in_rows(region: &Region, operand: &Operand, matrix: Matrix) -> bool {
    region.outer == [matrix.rows]
        && operand.outer_strides == [matrix.pitch]
        && region.is_contiguous(operand)
}
