//! Copies of columns from one matrix to another.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, cuda_struct, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate, lanes};
use crate::cuda::sys::{Address, Argument};
use crate::graph::ops::{Arrange, Stack};
use crate::graph::{BufferId, Matrix};

/// What fits in the 4 KiB of a kernel's parameters, with room to spare.
const MOST_PIECES: usize = 64;

params! {
    struct ArrangeParams {
        out: *mut T,
        rows: i64,
        pitch: i64,
        first: i64,
        width: i64,
        pieces: Pieces,
    }
}

cuda_struct! {
    struct Piece {
        rows: *const T,
        pitch: i64,
        column: i64,
        width: i64,
    }
}

/// As in `arrange.cu`.
struct Pieces(Vec<Piece>);

impl From<Pieces> for Argument {
    fn from(Pieces(mut all): Pieces) -> Self {
        all.push(Piece::default());
        Self::Struct(bytemuck::pod_collect_to_vec(&all))
    }
}

impl Lower for Arrange {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(cx
            .arrange(self, cx.address(self.out))
            .into_iter()
            .map(Launch::Kernel)
            .collect())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for Stack {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        if cx.schedule.arena.holds(self) {
            return Ok(Vec::new());
        }
        Ok(cx
            .stack(&self.parts, self.out)
            .into_iter()
            .map(Launch::Kernel)
            .collect())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::Placement
    }
}

impl Lowering<'_> {
    /// Writes the rows at `to`, with no gaps between them.
    pub fn copy(&self, rows: Matrix, to: Address) -> Vec<KernelLaunch> {
        let out = Matrix {
            pitch: rows.width,
            ..rows
        };
        let pieces = vec![(0, rows)];
        self.arrange(&Arrange { pieces, out }, to)
    }

    fn stack(&self, parts: &[BufferId], out: BufferId) -> Vec<KernelLaunch> {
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
    fn arrange(&self, Arrange { pieces, out }: &Arrange, to: Address) -> Vec<KernelLaunch> {
        let mut pieces = Vec::from_iter(pieces.iter().copied().filter(|(_, x)| x.width > 0));
        pieces.sort_by_key(|&(column, _)| column);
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
                .declare::<Piece>()
                .int("LANES", lanes)
                .int("PIECES", batch.len());
            let blocks = (out.rows * (end - first) / lanes).div_ceil(THREADS);
            let piece = |&(column, x): &(usize, Matrix)| Piece {
                rows: self.address(x),
                pitch: x.pitch as i64,
                column: column as i64,
                width: x.width as i64,
            };
            let params = ArrangeParams {
                out: to,
                rows: out.rows as i64,
                pitch: out.pitch as i64,
                first: first as i64,
                width: (end - first) as i64,
                pieces: Pieces(batch.iter().map(piece).collect()),
            };
            launches.push(KernelLaunch::new(source, blocks, THREADS, params));
            first = end;
        }
        launches
    }
}
