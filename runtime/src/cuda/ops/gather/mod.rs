//! Copying the rows of a table that a list of the step names.

use std::ops::Range;

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate, lanes};
use crate::cuda::sys::Address;
use crate::graph::Matrix;
use crate::graph::ops::{Embed, Ids, SelectRows};

params! {
    struct GatherParams {
        table: *const Element,
        indices: *const Index,
        all_rows: i32,
        first: i32,
        rows: i32,
        out: *mut T,
        scale: f32,
    }
}

pub(crate) enum Indices {
    /// At this place in the step's description.
    OfStep(usize),
    /// An f32 for each row, and how many rows the table has on all ranks.
    Numbers(Matrix, usize),
}

impl Lower for Embed {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let (table, at) = (&cx.record.weight_buffers[self.table], cx.shape.layout());
        let (offset, indices) = match self.ids {
            Ids::Tokens => (0, Indices::OfStep(at.ids)),
            Ids::Positions(offset) => (offset, Indices::OfStep(at.positions)),
            Ids::Numbers { ids, rows_in_table } => (0, Indices::Numbers(ids, rows_in_table)),
        };
        let first = self.first_id as i64 - offset as i64;
        let held = first..first + table.rows() as i64;
        let address = cx.addresses.weight_buffers[self.table];
        Ok(vec![Launch::Kernel(cx.gather(
            (address, None),
            held,
            [0, table.pitch],
            indices,
            self.out,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for SelectRows {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let (x, indices) = (self.x, Indices::OfStep(cx.shape.layout().logit_rows));
        Ok(vec![Launch::Kernel(cx.gather(
            (cx.address(x), None),
            0..x.rows as i64,
            [x.offset, x.pitch],
            indices,
            self.out,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    /// A table with a `scale` holds FP8.
    pub fn gather(
        &self,
        (table, scale): (Address, Option<f32>),
        held: Range<i64>,
        [offset, pitch]: [usize; 2],
        indices: Indices,
        out: Matrix,
    ) -> KernelLaunch {
        let (index, indices, all_rows) = match indices {
            Indices::OfStep(at) => ("int", self.step(at), 0),
            Indices::Numbers(ids, all_rows) => ("float", self.address(ids), all_rows as i32),
        };
        let source = Source::new("gather", files!["gather.cu"])
            .line(format_args!("using Index = {index};"))
            .dtype("T", self.record.dtype(out))
            .cached("Element", scale.is_some())
            .int("WIDTH", out.width)
            .int("PITCH", pitch)
            .int("LANES", lanes([offset, pitch, out.width]));
        let params = GatherParams {
            table,
            indices,
            all_rows,
            first: held.start as i32,
            rows: (held.end - held.start) as i32,
            out: self.address(out),
            scale: scale.unwrap_or(1.0),
        };
        KernelLaunch::new(source, out.rows, THREADS, params)
    }
}
