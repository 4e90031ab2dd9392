//! Chooses the kernel and the tiles for the matmuls of the experts that tokens chose.

use super::gemv::{Gemv, Staging, StreamedPicks};
use super::grouped::{FEW_ROWS, MANY_ROWS};
use super::hopper_gemm::suits_tiles;
use super::{Tiles, epilogue_of};
use crate::core::Result;
use crate::cuda::compile::KernelLaunch;
use crate::cuda::lower::{
    Fusion, Group, Launch, Lower, Lowering, Matcher, Resource, Tactic, TuningCandidate,
    WARPGROUP_ROWS, fused,
};
use crate::cuda::sys::Address;
use crate::graph::Matrix;
use crate::graph::ops::{GroupedMatmul, Matmul, Op, Region, Routing};

/// Each of these reads its expert's weights for itself, and gets a share of the SMs.
const MOST_STREAMED_SLOTS: usize = 16;
/// Some experts are far more popular than others, so a tile has room for this many times the mean.
const HEADROOM: usize = 4;

struct FusedExperts<'a> {
    op: &'a GroupedMatmul,
    epilogue: Option<&'a Region>,
    /// Whether the launch before is a matmul with the same routing.
    follows_experts: bool,
}

pub(crate) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Experts(op), next @ ..] = cx.ops else {
        return None;
    };
    let epilogue = epilogue_of(cx, &op.matmul, next);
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

fn of_one_slot(matmul: &Matmul) -> Matmul {
    let [x, out] = [matmul.x, matmul.out].map(|rows| Matrix { rows: 1, ..rows });
    Matmul { x, out, ..*matmul }
}

impl Lowering<'_> {
    /// The matmuls with a routing, each with its group and its epilogue.
    fn routed(
        &self,
        routing: Routing,
    ) -> impl Iterator<Item = (usize, &GroupedMatmul, Option<&Region>)> {
        let groups = self.schedule.groups.iter().enumerate();
        groups.filter_map(move |(at, group)| match group.ops {
            [Op::Experts(op), Op::Fused(epilogue)] if op.routing == routing => {
                Some((at, op, Some(epilogue)))
            }
            [Op::Experts(op)] if op.routing == routing => Some((at, op, None)),
            _ => None,
        })
    }

    /// The tiles are cut once, for all the matmuls with one routing.
    pub fn candidate_of_experts(&self, routing: Routing) -> Option<TuningCandidate> {
        let (groups, matmuls): (Vec<_>, Vec<_>) =
            self.routed(routing).map(|(at, op, _)| (at, op)).unzip();
        let shapes = Vec::from_iter(matmuls.iter().map(|it| self.matmul_shape(&it.matmul)));
        let (picks, held, experts) = (routing.weights.width, routing.held, routing.experts);
        let shape = format!("{picks} of {experts}, {held} held: {}", shapes.join("; "));
        let (first, (rows, _)) = (matmuls.first()?, self.expert_tiles(routing));
        let is_tiled = |op: &&GroupedMatmul| {
            self.record.weight_buffers[op.matmul.weight]
                .tiled()
                .is_some()
        };
        let others = match rows {
            _ if self.streams(first) => vec![Tactic::Tiles(FEW_ROWS)],
            _ if matmuls.iter().any(is_tiled) => {
                Vec::from_iter((rows > FEW_ROWS).then_some(Tactic::Tiles(rows / 2)))
            }
            FEW_ROWS | MANY_ROWS => {
                let is_near_either = (2..=MANY_ROWS / 2).contains(&(routing.slots() / experts));
                self.other_tiles(&first.matmul, rows == FEW_ROWS, is_near_either)
            }
            WARPGROUP_ROWS => vec![Tactic::Tiles(rows / 2), Tactic::Tiles(MANY_ROWS)],
            _ => vec![Tactic::Tiles(FEW_ROWS), Tactic::Tiles(2 * rows)],
        };
        Some(TuningCandidate {
            groups,
            ..TuningCandidate::new("experts", shape, others)
        })
    }

    /// The slots in a tile, and the most tiles that there can be.
    pub fn expert_tiles(&self, routing: Routing) -> (usize, usize) {
        let (tokens, mean) = (
            routing.weights.rows,
            routing.slots().div_ceil(routing.experts),
        );
        let roomy = tokens
            .min(HEADROOM * mean)
            .next_power_of_two()
            .max(2 * FEW_ROWS);
        let suited = |(_, op, epilogue): (_, &GroupedMatmul, _)| match self.record.weight_buffers
            [op.matmul.weight]
            .tiled()
        {
            Some(tiled) => roomy.min(self.most_mixed_tokens(tiled)),
            None if 4 * mean <= 3 * WARPGROUP_ROWS
                && suits_tiles(self.record, &op.matmul, epilogue, self.target) =>
            {
                roomy.min(WARPGROUP_ROWS)
            }
            None if routing.is_crowded() || op.matmul.quantized.is_some() => MANY_ROWS,
            None => FEW_ROWS,
        };
        let rows = match self.tactic {
            Tactic::Tiles(rows) => rows,
            _ => self.routed(routing).map(suited).min().unwrap_or(MANY_ROWS),
        };
        // No token picks an expert twice.
        let most_slots = routing.slots().min(tokens * routing.held);
        (rows, most_slots.min(routing.held + most_slots / rows))
    }

    pub fn needs_tiles(&self, routing: Routing) -> bool {
        self.routed(routing).any(|(_, op, _)| !self.streams(op))
    }

    /// Each slot's expert. The list ends the routing's buffer, so no tactic moves it.
    pub fn slot_experts(&self, routing: Routing) -> Address {
        self.address(routing.order)
            + ((routing.order.width - routing.slots()) * size_of::<u32>()) as u64
    }

    /// Whether the slots are so few that each is a matmul of one token on the streaming kernel.
    fn streams(&self, GroupedMatmul { matmul, routing }: &GroupedMatmul) -> bool {
        let rarely_meet = routing.weights.rows == 1 || 4 * routing.slots() <= routing.experts;
        let weights = &self.record.weight_buffers[matmul.weight];
        !matches!(self.tactic, Tactic::Tiles(_))
            && rarely_meet
            && routing.slots() <= MOST_STREAMED_SLOTS.min(self.target.multiprocessors)
            && Staging::of(&of_one_slot(matmul), weights, self.target).is_some()
    }

    fn experts(
        &self,
        routed: &GroupedMatmul,
        epilogue: Option<&Region>,
        are_ready: bool,
    ) -> KernelLaunch {
        let (matmul, routing) = (&routed.matmul, routed.routing);
        if self.streams(routed) {
            let slots = routing.slots();
            let picks = StreamedPicks {
                address: self.slot_experts(routing),
                slots,
                slots_per_row: slots / matmul.x.rows,
                are_ready,
            };
            let gemv = Gemv {
                prologue: None,
                matmul: &of_one_slot(matmul),
                epilogue,
            };
            return self.gemv(gemv, Some(picks), false);
        }
        let ((rows, count), (slots, experts)) =
            (self.expert_tiles(routing), routing.expected_load());
        let tiles = Tiles {
            rows,
            count,
            list: Some(self.address(routing.order)),
            are_ready,
        };
        let expected = experts.max(slots / rows as f64).ceil() as usize;
        if self.record.weight_buffers[matmul.weight].tiled().is_some() {
            return self.mixed_gemm(
                matmul,
                epilogue,
                self.mixed_tilings(matmul, Some((rows, expected)))[0],
                tiles,
            );
        }
        match rows {
            FEW_ROWS if matmul.quantized.is_none() => self.grouped_gemv(matmul, epilogue, tiles),
            ..=WARPGROUP_ROWS if suits_tiles(self.record, matmul, epilogue, self.target) => {
                self.gathering_gemm(matmul, epilogue, tiles, expected)
            }
            _ => self.grouped_gemm(matmul, epilogue, tiles),
        }
    }
}
