//! Attention for many tokens on Hopper's copy engine, over the cache or unmasked.

use super::attention::{with_cache, with_softmax};
use super::launch::KernelLaunch;
use super::source::{File, Source, files};
use super::tactics::Tactic;
use super::{Lowering, TEAM_THREADS};
use crate::core::PAGE_TOKENS;
use crate::cuda::step::TILE_ROWS;
use crate::cuda::tensor_map::{Dimension, TensorMap};
use crate::graph::ops::{Attend, AttendAll};
use crate::graph::{CacheShape, Matrix};

/// The positions in a step. Without pages to keep to, it can be as long as registers allow.
pub(crate) const PAGED_KEYS: usize = 2 * PAGE_TOKENS;
const MOST_KEYS: usize = 144;
const STAGES: usize = 2;

impl Lowering<'_> {
    pub(super) fn suits_hopper_causal(&self, attend: &Attend) -> bool {
        let shape = self.record.caches[attend.cache];
        shape.exponents.is_none() && self.suits_hopper(shape.head_width, &[attend.q])
    }

    pub(super) fn suits_hopper_unmasked(&self, attend: &AttendAll) -> bool {
        self.suits_hopper(attend.head_width, &[attend.q, attend.k, attend.v])
    }

    fn suits_hopper(&self, head_width: usize, inputs: &[Matrix]) -> bool {
        self.target.has_wgmma_for(self.record.dtype(inputs[0]))
            && [64, 128].contains(&head_width)
            && inputs.iter().all(|rows| rows.is_aligned() && rows.rows > 0)
    }

    pub(super) fn hopper_causal(&self, attend: &Attend) -> KernelLaunch {
        let (shape, tiles) = (self.record.caches[attend.cache], self.shape.tiles);
        let kernel = ("hopper_causal", &files!["hopper_causal.cu"][..]);
        let mut launch = self.any_hopper(kernel, shape, [attend.q, attend.out], tiles, PAGED_KEYS);
        launch.source = with_softmax(launch.source, attend.scale, attend.window, attend.soft_cap);
        launch.maps.extend(
            self.addresses.caches[attend.cache].map(|address| TensorMap {
                address,
                width: shape.head_width,
                // The step names only pages that exist.
                dimensions: vec![Dimension {
                    size: i32::MAX as usize,
                    stride: shape.head_width,
                    in_box: PAGE_TOKENS,
                }],
            }),
        );
        let lists = [
            self.step(0),
            self.step(self.shape.layout().page_lists),
            tiles as u64,
        ];
        launch.arguments.extend(lists.map(|word| vec![word]));
        launch
    }

    pub(super) fn hopper_unmasked(&self, attend: &AttendAll) -> KernelLaunch {
        let &AttendAll { q, k, v, out, .. } = attend;
        let keys = match self.tactic {
            Tactic::Keys(keys) => keys,
            _ if k.rows.div_ceil(MOST_KEYS) < k.rows.div_ceil(PAGED_KEYS) => MOST_KEYS,
            _ => PAGED_KEYS,
        };
        let kernel = ("hopper_unmasked", &files!["hopper_unmasked.cu"][..]);
        let tiles = q.rows.div_ceil(TILE_ROWS);
        let mut launch = self.any_hopper(kernel, attend.keys(), [q, out], tiles, keys);
        launch.source = with_softmax(launch.source, attend.scale, None, None);
        launch.maps.extend([k, v].map(|rows| self.map(rows, keys)));
        launch
            .arguments
            .extend([q, k].map(|rows| vec![rows.rows as u64]));
        launch
    }

    /// A launch of a kernel that follows `hopper_flash.cuh`, with the queries and the result.
    fn any_hopper(
        &self,
        (name, file): (&'static str, &[File]),
        shape: CacheShape,
        [q, out]: [Matrix; 2],
        tiles: usize,
        keys: usize,
    ) -> KernelLaunch {
        let (dtype, heads) = (self.record.dtype(q), q.width / shape.head_width);
        let files = files![
            "tensor_cores.cuh",
            "attention.cuh",
            "softmax.cuh",
            "hopper.cuh",
            "cluster.cuh",
            "copy_engine.cuh",
            "hopper_flash.cuh"
        ];
        let source = with_cache(Source::new(name, files).then(file).dtype("T", dtype), shape)
            .wgmma_for(dtype, keys, shape.head_width)
            .int("GROUP", heads / shape.heads)
            .int("KEYS", keys)
            .int("STAGES", STAGES);
        let blocks = (tiles * heads).min(self.target.multiprocessors);
        let launch = KernelLaunch::new(source, blocks, 3 * TEAM_THREADS, &[self.address(out)]);
        KernelLaunch {
            maps: vec![self.map(q, TILE_ROWS)],
            ..launch.with_shared((TILE_ROWS + 2 * STAGES * keys) * shape.head_width * dtype.size())
        }
    }
}
