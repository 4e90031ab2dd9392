//! What the model had to do, and how fast that went.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use shardwright::{Acceptance, Summary};

pub struct Rate {
    pub ms: f64,
    pub gb_per_s: f64,
    pub tflop_per_s: f64,
}

impl Rate {
    /// The rate of running `positions` of each of `batch` sequences, and sampling a token for each.
    /// It counts every multiplied weight and every cached position in sight once, each state twice, and as
    /// many experts as tokens that picked evenly would reach.
    /// The summary's ranks serve `own` of the sequences, and their experts serve all.
    pub fn new(
        summary: &Summary,
        (own, batch): (usize, usize),
        positions: Range<usize>,
        time: Duration,
    ) -> Self {
        let [own, batch, start, end] =
            [own, batch, positions.start, positions.end].map(|count| count as f64);
        let work = &summary.work;
        let tokens = end - start;
        let picked = work.picked_expert_bytes / work.expert_bytes.max(1.0);
        let reached = 1.0 - (1.0 - picked).powf(batch * tokens);
        let bytes = work.weight_bytes
            + reached * work.expert_bytes
            + own * (work.cache_bytes(positions.end) + 2.0 * summary.state_bytes as f64);
        let pairs = tokens * (start + end + 1.0) / 2.0;
        let dense = tokens * work.body_flops + work.head_flops + pairs * work.position_flops;
        let seconds = time.as_secs_f64();
        Self {
            ms: seconds * 1e3,
            gb_per_s: bytes / seconds / 1e9,
            tflop_per_s: (own * dense + batch * tokens * work.expert_flops) / seconds / 1e12,
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.3} ms, {:.1} GB/s, {:.3} TFLOP/s",
            self.ms, self.gb_per_s, self.tflop_per_s
        )
    }
}

/// `3 of 4 drafts accepted (75%)`, unless there were none.
pub fn acceptance(
    Acceptance {
        drafted, accepted, ..
    }: Acceptance,
) -> Option<String> {
    let percent = (100 * accepted + drafted / 2).checked_div(drafted)?;
    Some(format!(
        "{accepted} of {drafted} drafts accepted ({percent}%)"
    ))
}

pub fn median(times: &mut [Duration]) -> Option<Duration> {
    times.sort_unstable();
    times.get(times.len() / 2).copied()
}
