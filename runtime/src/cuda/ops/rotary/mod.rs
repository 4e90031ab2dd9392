//! RoPE from tables, by itself or after a region. By position, it runs on the KV cache's kernel.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, THREADS, TuningCandidate, VECTOR_LANES,
    fused,
};
use crate::cuda::ops::kv_cache::Tokens;
use crate::cuda::ops::region::{Operands, region_lanes};
use crate::graph::ops::{Angles, Op, Region, Rotary};
use crate::graph::{Matrix, Record};

params! {
    struct RopeParams {
        x: *const T,
        cosines: *const f32,
        sines: *const f32,
        out: *mut T,
        elements: i64,
    }
}

params! {
    struct RegionRopeParams {
        operands: Operands<Region>,
        rows: i64,
        cosines: *const f32,
        sines: *const f32,
        out: *mut T,
    }
}

/// A region, such as the norm of queries, whose result is rotated before it is stored.
struct RegionRope<'a> {
    region: &'a Region,
    rotary: &'a Rotary,
    tables: [Matrix; 2],
}

/// A thread must hold whole pairs, all of which rotate or none.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Fused(region), Op::Rotary(rotary), ..] = cx.ops else {
        return None;
    };
    let ([output], &Angles::Tables(tables)) = (&region.outputs[..], &rotary.angles) else {
        return None;
    };
    let gives_all = output.buffer() == Some(rotary.x.buffer)
        && region.is_contiguous(output)
        && region.rows() * region.width() == rotary.x.elements();
    let in_vectors = region_lanes(region) == VECTOR_LANES
        && [rotary.head_width, 2 * rotary.pairs()]
            .iter()
            .all(|width| width % VECTOR_LANES == 0);
    fused(
        RegionRope {
            region,
            rotary,
            tables,
        },
        2,
    )
    .filter(|_| rotary.interleaved && gives_all && in_vectors && cx.has_one_reader(rotary.x))
}

impl Lower for Rotary {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Angles::Tables(tables) = self.angles else {
            return Ok(vec![Launch::Kernel(cx.kv_write(
                Some(self),
                None,
                Tokens::All,
            ))]);
        };
        let source = with_tables(Source::new("rope", files!["rope.cu"]), self, cx.record)
            .int("X_PITCH", self.x.pitch)
            .flag("INTERLEAVED", self.interleaved);
        let (elements, [cosines, sines]) =
            (self.out.elements(), tables.map(|table| cx.address(table)));
        let params = RopeParams {
            x: cx.address(self.x),
            cosines,
            sines,
            out: cx.address(self.out),
            elements: elements as i64,
        };
        Ok(vec![Launch::Kernel(KernelLaunch::new(
            source,
            elements.div_ceil(THREADS),
            THREADS,
            params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for RegionRope<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let source = with_tables(
            Source::new("region_rope", files!["region_rope.cu"]),
            self.rotary,
            cx.record,
        );
        let [cosines, sines] = self.tables.map(|table| cx.address(table));
        let params = RegionRopeParams {
            operands: cx.operands(Some(self.region)),
            rows: self.region.rows() as i64,
            cosines,
            sines,
            out: cx.address(self.rotary.out),
        };
        Ok(vec![Launch::Kernel(cx.region_in(
            source,
            self.region,
            VECTOR_LANES,
            params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

fn with_tables(source: Source, rotary: &Rotary, record: &Record) -> Source {
    source
        .dtype("T", record.dtype(rotary.out))
        .int("TOKEN_WIDTH", rotary.out.width)
        .int("HEAD_WIDTH", rotary.head_width)
        .int("PAIRS", rotary.pairs())
}
