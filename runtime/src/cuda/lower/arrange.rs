//! Copies of columns from one matrix to another.

use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::{Lowering, THREADS, lanes};
use crate::cuda::driver::Address;
use crate::graph::ops::Arrange;
use crate::graph::{BufferId, Matrix};

/// What fits in the 4 KiB of a kernel's parameters, with room to spare.
const MOST_PIECES: usize = 64;

impl Lowering<'_> {
    /// Writes the rows at `to`, with no gaps between them.
    pub(super) fn copy(&self, rows: Matrix, to: Address) -> Vec<KernelLaunch> {
        let out = Matrix {
            pitch: rows.width,
            ..rows
        };
        let pieces = vec![(0, rows)];
        self.arrange(&Arrange { pieces, out }, to)
    }

    pub(super) fn stack(&self, parts: &[BufferId], out: BufferId) -> Vec<KernelLaunch> {
        let mut pieces = Vec::new();
        let mut column = 0;
        for &part in parts {
            pieces.push((column, self.record.whole(part)));
            column += self.record.buffers[part].len;
        }
        let out = self.record.whole(out);
        self.arrange(&Arrange { pieces, out }, self.address(out))
    }

    /// Writes what the operation would write to its `out` at `to`.
    pub(super) fn arrange(
        &self,
        Arrange { pieces, out }: &Arrange,
        to: Address,
    ) -> Vec<KernelLaunch> {
        let counts = pieces
            .iter()
            .flat_map(|&(column, x)| [column, x.offset, x.width, x.pitch]);
        let lanes = lanes(counts.chain([out.width]));
        let end_of = |batch: &[(usize, Matrix)]| batch.last().map(|(column, x)| column + x.width);
        let (mut launches, mut rest, mut first) = (Vec::new(), &pieces[..], 0);
        while first < out.width {
            let batch;
            (batch, rest) = rest.split_at(rest.len().min(MOST_PIECES));
            let end = end_of(batch)
                .filter(|_| !rest.is_empty())
                .unwrap_or(out.width);
            let source = Source::new("arrange", files!["arrange.cu"])
                .dtype("T", self.record.dtype(*out))
                .int("LANES", lanes)
                .int("PIECES", batch.len());
            let blocks = (out.rows * (end - first) / lanes).div_ceil(THREADS);
            let sizes = [out.rows, out.pitch, first, end - first].map(|size| size as u64);
            let mut launch =
                KernelLaunch::new(source, blocks, THREADS, &[&[to], &sizes[..]].concat());
            let words = |&(column, x): &(usize, Matrix)| {
                [
                    self.address(x),
                    x.pitch as u64,
                    column as u64,
                    x.width as u64,
                ]
            };
            launch
                .arguments
                .push(batch.iter().flat_map(words).chain([0; 4]).collect());
            launches.push(launch);
            first = end;
        }
        launches
    }
}
