//! The kernels that sample tokens.

use crate::cuda::compile::{CLUSTERS, KernelLaunch, Source, files, params};
use crate::cuda::lower::{Lowering, RowEdits, SampledToken, SamplingParams};
use crate::graph::Logits;

/// The size of `Tally` in `sample.cuh`.
pub(crate) const TALLY_BYTES: usize = 24;
const THREADS: usize = 1024;
const LOGITS_PER_THREAD: usize = 4;
/// The most blocks that any GPU with clusters allows in one.
const CLUSTER: usize = 8;

params! {
    struct EditParams {
        rows: *mut f32,
        all: *const RowEdits,
        ids: *const u32,
        logit_rows: *const i32,
        first_id: u32,
    }
}

params! {
    struct FilterParams {
        rows: *const f32,
        samplings: *const SamplingParams,
        tallies: *mut Tally,
    }
}

params! {
    struct ChooseParams {
        rows: *const f32,
        samplings: *const SamplingParams,
        tallies: *mut Tally,
        first_id: i32,
        sampled_tokens: *mut SampledToken,
    }
}

impl Lowering<'_> {
    pub fn sample(
        &self,
        Logits {
            rows: logits,
            first_id,
            ..
        }: Logits,
    ) -> impl Iterator<Item = KernelLaunch> {
        let blocks = logits.width.div_ceil(THREADS * LOGITS_PER_THREAD);
        let cluster = match self.target.sm == 90 && blocks >= CLUSTER {
            true => CLUSTER,
            false => 1,
        };
        let source = |name, files, blocks| {
            Source::new(name, files)
                .declare::<SamplingParams>()
                .declare::<SampledToken>()
                .declare::<RowEdits>()
                .int("VOCABULARY", logits.width)
                .int("BLOCKS", blocks)
                .int("TALLY_BYTES", TALLY_BYTES)
        };
        let (at, rows) = (self.shape.layout(), self.address(logits));
        let edit = self.shape.edits_logits.then(|| {
            let params = EditParams {
                rows,
                all: self.step(at.edits),
                ids: self.step(at.ids),
                logit_rows: self.step(at.logit_rows),
                first_id: first_id as u32,
            };
            KernelLaunch::new(
                source("edit_logits", files!["edit_logits.cu"], 1),
                logits.rows,
                THREADS,
                params,
            )
        });
        let (samplings, tallies) = (self.step(at.samplings), self.addresses.tallies);
        let filter = KernelLaunch::new(
            source(
                "filter",
                files![CLUSTERS, "sample.cuh", "filter.cu"],
                cluster,
            ),
            logits.rows * cluster,
            THREADS,
            FilterParams {
                rows,
                samplings,
                tallies,
            },
        );
        let choose = KernelLaunch::new(
            source("choose", files!["sample.cuh", "choose.cu"], blocks),
            logits.rows * blocks,
            THREADS,
            ChooseParams {
                rows,
                samplings,
                tallies,
                first_id: first_id as i32,
                sampled_tokens: self.addresses.sampled_tokens,
            },
        );
        edit.into_iter()
            .chain([filter.with_cluster(cluster), choose])
    }
}
