//! Groups a record's operations into launches.

use super::lower::{Target, stream_stages};
use crate::record::{Attend, BufferId, Matrix, Op, Operand, Product, Record, Region, Store};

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
    while let [first, ..] = rest {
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
