//! Dense attention with the GEMVs after it, which run on the SMs that its last wave leaves idle.

use crate::core::Result;
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, TuningCandidate, fused,
};
use crate::cuda::ops::matmul::Gemv;
use crate::graph::ops::{Attend, DenseKeys, Keys, Op};

/// None of them reads what another writes.
struct WithGemvs<'a>(&'a Attend, DenseKeys, Vec<Gemv<'a>>);

pub(crate) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Attend(attend), ..] = cx.ops else {
        return None;
    };
    let Keys::Dense(keys) = attend.keys else {
        return None;
    };
    let (mut gemvs, mut len) = (Vec::new(), 1);
    while let Some(gemv) = Gemv::at_start_of(cx, &cx.ops[len..]) {
        let written = Vec::from_iter(cx.ops[..len].iter().flat_map(Op::writes));
        let mut reads = cx.ops[len..][..gemv.ops()].iter().flat_map(Op::reads);
        if reads.any(|buffer| written.contains(&buffer)) {
            break;
        }
        len += gemv.ops();
        gemvs.push(gemv);
    }
    fused(WithGemvs(attend, keys, gemvs), len).filter(|_| len > 1 && cx.target.overlaps)
}

impl Lower for WithGemvs<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Self(attend, keys, ref gemvs) = *self;
        // Only that kernel lets the next start after its own wait.
        let is_independent = cx.suits_hopper_bidirectional(attend, keys);
        let gemvs = gemvs
            .iter()
            .map(|&gemv| cx.gemv(gemv, None, is_independent));
        let mut launches = attend.lower(cx)?;
        launches.extend(gemvs.map(Launch::Kernel));
        Ok(launches)
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        self.0.candidate(cx)
    }

    fn resource(&self) -> Resource {
        self.0.resource()
    }
}
