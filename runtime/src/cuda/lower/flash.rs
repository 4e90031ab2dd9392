//! Attention for many tokens of a sequence, over the cache, over recalled positions, or unmasked.

use super::Lowering;
use super::attention::{cache_scales, with_cache, with_softmax};
use super::launch::{KernelLaunch, Launch};
use super::source::{Source, files};
use super::tactics::Tactic;
use crate::core::{PAGE_TOKENS, Result};
use crate::cuda::cudnn::{Attention, Geometry};
use crate::cuda::step::TILE_ROWS;
use crate::graph::ops::{Attend, AttendAll, AttendRecalled};
use crate::graph::{CacheShape, Matrix};

/// Less takes only microseconds on any kernel, and is not worth the time that cuDNN takes to plan.
const LEAST_LIBRARY_FLOPS: f64 = 1e9;

impl Lowering<'_> {
    pub(super) fn flash(&self, attend: &Attend) -> Result<KernelLaunch> {
        if self.suits_hopper_causal(attend) && self.tactic != Tactic::WithoutCopyEngine {
            return Ok(self.hopper_causal(attend));
        }
        let [keys, values] = self.addresses.caches[attend.cache];
        let shape = self.record.caches[attend.cache];
        let mut launch = self.any_flash(shape, (attend.q, None), [keys, 0, values], attend.out)?;
        launch.source = with_softmax(launch.source, attend.scale, attend.window, attend.soft_cap);
        Ok(launch)
    }

    pub(super) fn flash_recalled(&self, attend: &AttendRecalled) -> Result<KernelLaunch> {
        let &AttendRecalled {
            heads,
            q,
            k,
            v,
            scale,
            out,
        } = attend;
        let shape = CacheShape {
            heads,
            head_width: k[0].width / heads + k[1].width,
            value_width: v.width / heads,
            exponents: None,
        };
        let memory = [k[0], k[1], v].map(|matrix| self.address(matrix));
        let mut launch = self.any_flash(shape, (q[0], Some(q[1])), memory, out)?;
        launch.source = with_softmax(launch.source, scale, None, None);
        Ok(launch)
    }

    pub(super) fn unmasked(&self, attend: &AttendAll) -> Result<Launch> {
        let &AttendAll {
            q,
            k,
            v,
            head_width,
            scale,
            out,
        } = attend;
        let addresses = [q, k, v, out].map(|rows| self.address(rows));
        let (launch, by_cudnn) = if self.suits_hopper_unmasked(attend) {
            (self.hopper_unmasked(attend), self.tactic == Tactic::Cudnn)
        } else {
            let arguments = [&addresses[..], &[q.rows as u64, k.rows as u64]].concat();
            let (shape, tiles) = (attend.keys(), q.rows.div_ceil(TILE_ROWS));
            let mut launch =
                self.any_tiles("unmasked", shape, (q, None), out, tiles, &arguments)?;
            launch.source = with_softmax(launch.source, scale, None, None)
                .then(files!["unmasked.cu"])
                .int("K_PITCH", k.pitch)
                .int("V_PITCH", v.pitch);
            (
                launch,
                self.suits_cudnn(attend) && self.tactic != Tactic::WithoutCudnn,
            )
        };
        if !by_cudnn {
            return Ok(Launch::Kernel(launch));
        }
        let tensors = [q, k, v, out].map(|rows| [rows.width / head_width, rows.rows, rows.pitch]);
        let geometry = Geometry {
            dtype: self.record.dtype(q),
            head_width,
            tensors,
        };
        Ok(Launch::Attention(
            Attention {
                geometry,
                addresses,
                scale,
            },
            launch,
        ))
    }

    pub(super) fn suits_cudnn(&self, attend: &AttendAll) -> bool {
        self.record.dtype(attend.q).size() == 2
            && attend.q.is_aligned()
            && attend.head_width == attend.head_pitch()
            && attend.flops() >= LEAST_LIBRARY_FLOPS
    }

    /// `memory` is where the keys, their tails and the values lie.
    fn any_flash(
        &self,
        shape: CacheShape,
        (q, tail): (Matrix, Option<Matrix>),
        memory: [u64; 3],
        out: Matrix,
    ) -> Result<KernelLaunch> {
        let queries = [self.address(q), tail.map_or(0, |tail| self.address(tail))];
        let rest = [
            self.address(out),
            self.step(0),
            self.step(self.shape.layout().page_lists),
            cache_scales(shape),
        ];
        let arguments = [&queries[..], &memory, &rest].concat();
        let mut launch =
            self.any_tiles("flash", shape, (q, tail), out, self.shape.tiles, &arguments)?;
        launch.source = launch.source.then(files!["flash.cu"]);
        Ok(launch)
    }

    /// A launch of a kernel that follows `flash.cuh`.
    fn any_tiles(
        &self,
        name: &'static str,
        shape: CacheShape,
        (q, tail): (Matrix, Option<Matrix>),
        out: Matrix,
        tiles: usize,
        arguments: &[u64],
    ) -> Result<KernelLaunch> {
        let (heads, dtype) = (out.width / shape.value_width, self.record.dtype(q));
        let [width, value_width] =
            [shape.head_width, shape.value_width].map(|width| width.next_multiple_of(16));
        let wgmma = self.target.has_wgmma_for(dtype)
            && self.tactic != Tactic::WithoutWgmma
            && [64, 128, 192].contains(&width)
            && [64, 128].contains(&value_width);
        let padding = if wgmma { 0 } else { 2 * 8 };
        let shared_bytes = |keys: usize| 2 * keys * (width + value_width + padding) * dtype.size();
        let keys = self.first_that_fits(shape, self.key_counts(PAGE_TOKENS), shared_bytes)?;
        // Narrow heads leave registers over. With wgmma they go to a second block, which multiplies
        // during the first's softmax; without, to a second band, which halves the reads of shared memory.
        let is_narrow = width.max(value_width) * dtype.size() <= 128;
        let spare = 1 + usize::from(is_narrow && self.tactic != Tactic::Single);
        let (resident_blocks, bands) = if wgmma { (spare, 1) } else { (1, spare) };

        let panel: &[_] = if wgmma {
            files!["hopper.cuh", "hopper_panel.cuh"]
        } else {
            files!["panel.cuh"]
        };
        let source = Source::new(
            name,
            files![
                "tensor_cores.cuh",
                "attention.cuh",
                "cache_copy.cuh",
                "softmax.cuh"
            ],
        )
        .then(panel)
        .then(files!["flash.cuh"]);
        let source = if wgmma {
            source.wgmma_for(dtype, keys, value_width)
        } else {
            source
        };
        let is_paired = [q.offset, q.pitch, shape.head_width]
            .iter()
            .all(|count| count % 2 == 0);
        let source = with_cache(source.dtype("T", dtype), shape)
            .int("RESIDENT_BLOCKS", resident_blocks)
            .int("BANDS", bands)
            .int("KEYS", keys)
            .int("GROUP", heads / shape.heads)
            .int("Q_PITCH", q.pitch)
            .int("TAIL_WIDTH", tail.map_or(0, |tail| tail.width / heads))
            .int("Q_TAIL_PITCH", tail.map_or(0, |tail| tail.pitch))
            .int("PADDED_WIDTH", width)
            .int("PADDED_VALUE_WIDTH", value_width)
            .flag("PAIRED", is_paired);

        let threads = TILE_ROWS / (16 * bands) * 32;
        let launch = KernelLaunch::new(source, tiles * heads, threads, arguments);
        Ok(launch.with_shared(shared_bytes(keys)))
    }
}
