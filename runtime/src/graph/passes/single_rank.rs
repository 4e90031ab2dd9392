//! Lets one rank of many run by itself, to be timed.

use crate::core::mapping::CommGroup;
use crate::graph::ops::{Arrange, Op};
use crate::graph::{BufferId, Matrix, ROW_ALIGNMENT, Record};

impl Record {
    /// Puts a copy in place of each exchange. What the rank would get from the others is zeros, but
    /// for other groups' tokens.
    pub fn leave_out_exchanges(&mut self) {
        let stand_in = |op| {
            let Op::Exchange(exchange) = op else {
                return Some(op);
            };
            let out = exchange.output()?.flat();
            let own = exchange.input().map(|x| Matrix {
                width: x.elements().min(out.width),
                ..x.flat()
            });
            let pieces = match own {
                Some(own) if exchange.comm_group() == Some(CommGroup::Dp) => {
                    turned_copies(own, out)
                }
                _ => Vec::from_iter(own.map(|own| (0, own))),
            };
            Some(Op::Arrange(Arrange { pieces, out }))
        };
        let ops = std::mem::take(&mut self.ops).into_iter();
        let each = |op| match op {
            Op::AllToAll(_) => {
                Vec::from_iter(op.writes().into_iter().map(|buffer| self.cleared(buffer)))
            }
            _ => Vec::from_iter(stand_in(op)),
        };
        self.ops = ops.flat_map(each).collect();
    }

    fn cleared(&self, buffer: BufferId) -> Op {
        let out = self.whole(buffer);
        Op::Arrange(Arrange {
            pieces: Vec::new(),
            out,
        })
    }
}

/// Fills `out` with copies that each start further into `own`, so that their gates pick other experts.
fn turned_copies(own: Matrix, out: Matrix) -> Vec<(usize, Matrix)> {
    let part = |skipped, width| Matrix {
        offset: own.offset + skipped,
        width,
        ..own
    };
    let copy = |n: usize| {
        let (column, head) = (n * own.width, n * ROW_ALIGNMENT % own.width);
        let tail = own.width - head;
        [(column, part(head, tail)), (column + tail, part(0, head))]
    };
    let pieces = (0..out.width / own.width).flat_map(copy);
    pieces.filter(|(_, piece)| piece.width > 0).collect()
}
