//! The hidden state that a step leaves for its draft.

use super::gather::Indices;
use crate::core::{MAX_STEP_TOKENS, Result};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, TuningCandidate};
use crate::graph::ops::{LoadHidden, SaveHidden};

impl Lower for SaveHidden {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(cx
            .copy(self.x, cx.addresses.hidden)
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

impl Lower for LoadHidden {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let (saved, indices) = (0..MAX_STEP_TOKENS as i64, cx.shape.layout().state_rows);
        Ok(vec![Launch::Kernel(cx.gather(
            (cx.addresses.hidden, None),
            saved,
            [0, self.out.width],
            Indices::OfStep(indices),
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
