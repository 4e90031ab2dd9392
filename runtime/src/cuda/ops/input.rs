//! Values from the host are uploaded before the graph starts; see `transfers.rs`.

use crate::core::Result;
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, TuningCandidate};
use crate::graph::ops::HostInput;

impl Lower for HostInput {
    fn lower(&self, _: &Lowering) -> Result<Vec<Launch>> {
        Ok(Vec::new())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::Placement
    }
}
