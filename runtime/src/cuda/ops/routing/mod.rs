//! MoE dispatch, with the region that gives its gates.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, THREADS, TuningCandidate, fused,
};
use crate::cuda::ops::matmul::ROUTING;
use crate::cuda::ops::region::{InputFrom, Operands, gives_rows};
use crate::graph::ops::{Dispatch, Op, Region};

/// A warp keeps a token's gates in registers while it computes them.
const MOST_FUSED_EXPERTS: usize = 512;
/// One block sorts all the slots, and beyond this many it has more threads.
const FEW_SLOTS: usize = 2048;

params! {
    struct DispatchParams {
        gates: Operands<Gates>,
        live: *const i32,
        group_tokens: i32,
        tokens: i32,
        weights: *mut f32,
        experts: *mut i32,
        tiles: *mut ExpertTile,
        most_tiles: i32,
        counter: *mut u32,
    }
}

/// A router's last region, such as its softmax and top-k, whose result is never stored.
struct Router<'a>(&'a Region, &'a Dispatch);

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Fused(region), Op::Dispatch(dispatch), ..] = cx.ops else {
        return None;
    };
    gives_rows(region, dispatch.gates)?;
    let is_alone = region.outputs.len() == 1 && cx.has_one_reader(dispatch.gates);
    fused(Router(region, dispatch), 2).filter(|_| is_alone && region.width() <= MOST_FUSED_EXPERTS)
}

impl Lower for Dispatch {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(
            cx.dispatch(&Region::copy_of(self.gates), self),
        )])
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        cx.candidate_of_experts(self.routing)
    }

    fn resource(&self) -> Resource {
        Resource::Workspace
    }
}

impl Lower for Router<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.dispatch(self.0, self.1))])
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        self.1.candidate(cx)
    }

    fn resource(&self) -> Resource {
        self.1.resource()
    }
}

impl Lowering<'_> {
    fn dispatch(&self, region: &Region, &Dispatch { gates, routing }: &Dispatch) -> KernelLaunch {
        let (tile_rows, most_tiles) = self.expert_tiles(routing);
        let threads = if routing.slots() <= FEW_SLOTS {
            THREADS
        } else {
            4 * THREADS
        };
        let source = Source::new("dispatch", files![ROUTING, "dispatch.cu"])
            .dtype("T", self.record.dtype(gates))
            .int("PICKS", routing.weights.width)
            .int("FIRST_HELD", routing.first)
            .int("HELD", routing.held)
            .int("TILE_ROWS", tile_rows)
            .flag("NEEDS_TILES", self.needs_tiles(routing));
        let source = self.with_region(source, "Gates", Some(region), 1, InputFrom::Memory);
        let params = DispatchParams {
            gates: self.operands(Some(region)),
            live: self.step(self.shape.layout().live),
            group_tokens: self.shape.bucket.tokens as i32,
            tokens: gates.rows as i32,
            weights: self.address(routing.weights),
            experts: self.slot_experts(routing),
            tiles: self.address(routing.order),
            most_tiles: most_tiles as i32,
            counter: self.addresses.counters,
        };
        KernelLaunch::new(source, gates.rows.div_ceil(threads / 32), threads, params)
    }
}
