//! The kernels that draw tokens.

use super::Lowering;
use super::launch::KernelLaunch;
use super::source::{Source, files};
use crate::graph::Logits;

/// The size of `Tally` in `sample.cuh`.
pub(crate) const TALLY_BYTES: usize = 24;
const THREADS: usize = 1024;
const LOGITS_PER_THREAD: usize = 4;
/// The most blocks that any GPU with clusters allows in one.
const CLUSTER: usize = 8;

impl Lowering<'_> {
    pub(super) fn sample(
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
        let launch = |name, files, blocks, arguments: &[u64]| {
            let source = Source::new(name, files)
                .int("VOCABULARY", logits.width)
                .int("BLOCKS", blocks)
                .int("TALLY_BYTES", TALLY_BYTES);
            KernelLaunch::new(source, logits.rows * blocks, THREADS, arguments)
        };
        let at = self.shape.layout();
        let edit = self.shape.edits_logits.then(|| {
            let [edits, ids, wanted] = [at.edits, at.ids, at.wanted].map(|list| self.step(list));
            let arguments = [self.address(logits), edits, ids, wanted, first_id as u64];
            launch("edit_logits", files!["edit_logits.cu"], 1, &arguments)
        });
        let draws = self.step(at.draws);
        let arguments = [
            self.address(logits),
            draws,
            self.addresses.tallies,
            first_id as u64,
            self.addresses.winners,
        ];
        let filter = files!["cluster.cuh", "sample.cuh", "filter.cu"];
        edit.into_iter().chain([
            KernelLaunch {
                cluster,
                ..launch("filter", filter, cluster, &arguments[..3])
            },
            launch(
                "choose",
                files!["sample.cuh", "choose.cu"],
                blocks,
                &arguments,
            ),
        ])
    }
}
