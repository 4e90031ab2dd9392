//! MoE dispatch, and the grouped matmuls that follow it.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Group, Launch, Lower, Lowering, Matcher, Resource, THREADS, Tactic, TuningCandidate,
    fused,
};
use crate::cuda::ops::matmul::{FEW_ROWS, MANY_ROWS, ROUTING, Staging, StreamedPicks, Tiles};
use crate::cuda::sys::Target;
use crate::graph::ops::{Dispatch, GroupedMatmul, Matmul, Op, Region, Routing};
use crate::graph::{Matrix, Record};

/// The size of an `ExpertTile`.
const TILE_BYTES: usize = 16;

/// Each of these reads its expert's weights for itself, and gets a share of the SMs.
const MOST_STREAMED_SLOTS: usize = 16;

/// Whether the slots are so few that each is a matmul of one token on the streaming kernel.
pub(crate) fn streams_picks(
    record: &Record,
    GroupedMatmul { matmul, routing }: &GroupedMatmul,
    target: Target,
) -> bool {
    let rarely_meet = routing.weights.rows == 1 || 4 * routing.slots() <= routing.experts;
    rarely_meet
        && routing.slots() <= MOST_STREAMED_SLOTS.min(target.multiprocessors)
        && Staging::of(
            &of_one_slot(matmul),
            &record.weight_buffers[matmul.weight],
            target,
        )
        .is_some()
}

fn of_one_slot(matmul: &Matmul) -> Matmul {
    let [x, out] = [matmul.x, matmul.out].map(|rows| Matrix { rows: 1, ..rows });
    Matmul { x, out, ..*matmul }
}

params! {
    struct DispatchParams {
        gates: *const T,
        live: *const i32,
        group_tokens: i32,
        tokens: i32,
        weights: *mut f32,
        tiles: *mut ExpertTile,
        most_tiles: i32,
        counter: *mut u32,
    }
}

struct FusedExperts<'a> {
    op: &'a GroupedMatmul,
    epilogue: Option<&'a Region>,
    /// Whether the launch before is a matmul with the same routing.
    follows_experts: bool,
}

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Experts(op), next @ ..] = cx.ops else {
        return None;
    };
    let epilogue = cx.epilogue(op.matmul.out, next);
    let follows_experts = cx.groups.last().is_some_and(|Group { ops, .. }| {
        matches!(&ops[0], Op::Experts(other) if other.routing == op.routing)
            && ops
                .iter()
                .any(|earlier| earlier.writes().contains(&op.matmul.x.buffer))
    });
    fused(
        FusedExperts {
            op,
            epilogue,
            follows_experts,
        },
        1 + epilogue.iter().len(),
    )
}

impl Lower for Dispatch {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.dispatch(self.gates, self.routing))])
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        cx.candidate_of_experts(self.routing)
    }

    fn resource(&self) -> Resource {
        Resource::Workspace
    }
}

// The tactics of a grouped matmul are those of its dispatch.
impl Lower for GroupedMatmul {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.experts(self, None, false))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for FusedExperts<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.experts(
            self.op,
            self.epilogue,
            self.follows_experts,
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
    /// The tiles are cut once, for all the matmuls with one routing.
    fn candidate_of_experts(&self, routing: Routing) -> Option<TuningCandidate> {
        let routed = self
            .schedule
            .groups
            .iter()
            .enumerate()
            .filter_map(|(at, group)| match &group.ops[0] {
                Op::Experts(op) if op.routing == routing => Some((at, op)),
                _ => None,
            });
        let (groups, matmuls): (Vec<_>, Vec<_>) = routed.unzip();
        let shapes = Vec::from_iter(matmuls.iter().map(|it| self.matmul_shape(&it.matmul)));
        let (picks, held, experts) = (routing.weights.width, routing.held, routing.experts);
        let shape = format!("{picks} of {experts}, {held} held: {}", shapes.join("; "));
        let is_near_either = (2..=MANY_ROWS / 2).contains(&(routing.slots() / experts));
        let first = matmuls.first()?;
        let others = match streams_picks(self.record, first, self.target) {
            true => vec![Tactic::Tiles(FEW_ROWS)],
            false => self.other_tiles(&first.matmul, !routing.is_crowded(), is_near_either),
        };
        Some(TuningCandidate {
            groups,
            ..TuningCandidate::new("experts", shape, others)
        })
    }

    /// The slots in a tile, and the most tiles that there can be.
    fn tiles(&self, routing: Routing) -> (usize, usize) {
        let rows = self.tile_rows(!routing.is_crowded());
        // No token picks an expert twice.
        let most_slots = routing.slots().min(routing.weights.rows * routing.held);
        (rows, most_slots.min(routing.held + most_slots / rows))
    }

    fn streams(&self, matmul: &GroupedMatmul) -> bool {
        !matches!(self.tactic, Tactic::Tiles(_)) && streams_picks(self.record, matmul, self.target)
    }

    fn dispatch(&self, gates: Matrix, routing: Routing) -> KernelLaunch {
        let (tile_rows, most_tiles) = self.tiles(routing);
        let needs_tiles =
            self.record.ops.iter().any(
                |op| matches!(op, Op::Experts(it) if it.routing == routing && !self.streams(it)),
            );
        let threads = if gates.rows <= THREADS / 32 {
            THREADS
        } else {
            1024
        };
        let source = Source::new("dispatch", files![ROUTING, "dispatch.cu"])
            .dtype("T", self.record.dtype(gates))
            .int("GATE_PITCH", gates.pitch)
            .int("EXPERTS", routing.experts)
            .int("PICKS", routing.weights.width)
            .int("FIRST_HELD", routing.first)
            .int("HELD", routing.held)
            .int("TILE_ROWS", tile_rows)
            .flag("NEEDS_TILES", needs_tiles);
        let params = DispatchParams {
            gates: self.address(gates),
            live: self.step(self.shape.layout().live),
            group_tokens: self.shape.bucket.tokens as i32,
            tokens: gates.rows as i32,
            weights: self.address(routing.weights),
            tiles: self.address(routing.order),
            most_tiles: most_tiles as i32,
            counter: self.addresses.counters,
        };
        KernelLaunch::new(source, gates.rows.div_ceil(threads / 32), threads, params)
    }

    fn experts(
        &self,
        routed @ GroupedMatmul { matmul, routing }: &GroupedMatmul,
        epilogue: Option<&Region>,
        follows_experts: bool,
    ) -> KernelLaunch {
        let (tile_rows, count) = self.tiles(*routing);
        if self.streams(routed) {
            let slots = routing.slots();
            let skipped = count * TILE_BYTES + slots * size_of::<u32>();
            let picks = StreamedPicks {
                address: self.address(routing.order) + skipped as u64,
                slots,
                slots_per_row: slots / matmul.x.rows,
                are_ready: follows_experts,
            };
            return self.gemv(None, &of_one_slot(matmul), epilogue, Some(picks));
        }
        let tiles = Tiles {
            count,
            list: Some(self.address(routing.order)),
            are_ready: follows_experts,
        };
        match tile_rows {
            FEW_ROWS if matmul.quantized.is_none() => self.grouped_gemv(matmul, epilogue, tiles),
            _ => self.grouped_gemm(matmul, epilogue, tiles),
        }
    }
}
