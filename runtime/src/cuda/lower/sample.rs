//! The two kernels that draw tokens.

use super::source::files;
use super::{KernelLaunch, Lowering, Source};
use crate::record::Logits;

/// The size of `Tally` in `sample.cu`.
pub(in crate::cuda) const TALLY_BYTES: usize = 24;
const THREADS: usize = 1024;
const LOGITS_PER_THREAD: usize = 4;

impl Lowering<'_> {
    pub(super) fn sample(
        &self,
        Logits {
            rows: logits,
            first_id,
            ..
        }: Logits,
    ) -> [KernelLaunch; 2] {
        let blocks = logits.width.div_ceil(THREADS * LOGITS_PER_THREAD);
        let source = |name| {
            Source::new(name, files!["sample.cu"])
                .int("VOCABULARY", logits.width)
                .int("BLOCKS", blocks)
                .int("TALLY_BYTES", TALLY_BYTES)
        };
        let draws = self.step(self.shape.layout().draws);
        let arguments = [
            self.address(logits),
            draws,
            self.addresses.tallies,
            first_id as u64,
            self.addresses.winners,
        ];
        [
            KernelLaunch::new(source("filter"), logits.rows, THREADS, &arguments[..3]),
            KernelLaunch::new(source("choose"), logits.rows * blocks, THREADS, &arguments),
        ]
    }
}
