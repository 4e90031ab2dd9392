//! What the choice of launches depends on in a GPU.

use std::sync::Arc;

use super::simulate::Simulated;
use crate::core::Dtype;
use crate::graph::Program;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The compute capability, as in `sm_90`.
    pub sm: usize,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    /// Collectives with inputs up to this size run on our own kernels.
    pub peer_bytes: usize,
    /// Whether they could also go through NCCL.
    pub has_nccl: bool,
    /// Whether branches may have a second stream.
    pub overlaps: bool,
    /// Whether cuBLASLt multiplies FP8 with a scale for each row or block.
    pub has_scaled_gemm: bool,
}

impl Target {
    /// The card that launches are chosen for. They are still compiled for this one.
    pub fn as_simulated(self) -> Self {
        let sm = if Simulated::Ampere.is_on() {
            80
        } else {
            self.sm
        };
        Self { sm, ..self }
    }

    /// Only on Hopper are FP8 tensor cores used.
    pub fn adapt(self, program: &mut Program) {
        if self.sm != 90 {
            Arc::make_mut(&mut program.quantization).forgo_fp8_matmuls();
        }
    }

    pub fn has_wgmma_for(self, dtype: Dtype) -> bool {
        self.sm == 90 && dtype.size() == 2
    }

    /// An H100, or a card with the least of what an older `sm` may have, among `tp` peers.
    pub fn typical(sm: usize, tp: usize) -> Self {
        Self {
            sm,
            multiprocessors: 132,
            shared_bytes: if sm == 90 { 227 << 10 } else { 99 << 10 },
            peer_bytes: one_shot_bytes(tp),
            has_nccl: true,
            overlaps: true,
            has_scaled_gemm: sm == 90,
        }
    }
}

/// Each rank reads all the others' inputs, so beyond this NCCL's rings and trees move less.
pub(crate) fn one_shot_bytes(tp: usize) -> usize {
    if (2..=MOST_PEERS).contains(&tp) {
        (2 << 20) / tp
    } else {
        0
    }
}

/// The most ranks that meet on our kernels.
pub(crate) const MOST_PEERS: usize = 16;
