//! The launches that sample from rows of logits.

use crate::core::MAX_TOP_LOGPROBS;
use crate::cuda::compile::{CLUSTERS, File, KernelLaunch, Source, cuda_struct, files, params};
use crate::cuda::lower::SamplingParams;
use crate::cuda::sys::{Address, Target};

/// The size of `Tally` in `sample.cuh`.
pub(super) const TALLY_BYTES: usize = 24;
const THREADS: usize = 1024;
const LOGITS_PER_THREAD: usize = 4;
/// With more blocks than this for each SM, starting them takes longer than their work.
const BLOCKS_PER_SM: usize = 8;
/// The most blocks that any GPU with clusters allows in one.
const CLUSTER: usize = 8;

cuda_struct! {
    /// The lists are given by their first words among all the step's edits. Word 0 stands for none.
    pub(super) struct RowEdits {
        list: u32,
        count: u32,
        mask: u32,
        repetition_penalty: f32,
        presence_penalty: f32,
        frequency_penalty: f32,
    }
}

cuda_struct! {
    /// A token with its logit. The id is negative if there is none.
    pub(super) struct Token {
        id: i32,
        logit: f32,
    }
}

cuda_struct! {
    pub(super) struct RowResult {
        /// None if the logits overflowed.
        sampled: Token,
        /// That token, or else the next of the prompt, with its logit from before any edit.
        own: Token,
        log_sum_exp: f32,
    }
}

params! {
    struct LogprobsParams {
        rows: *const f32,
        samplings: *const SamplingParams,
        first_id: u32,
        results: *mut RowResult,
        top_tokens: *mut Token,
    }
}

params! {
    struct EditParams {
        rows: *mut f32,
        edits: *mut u32,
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
        edits: *const u32,
        first_id: i32,
        blocks: i32,
        results: *mut RowResult,
        sampled_ids: *mut i32,
    }
}

/// One step's logits, and where the kernels keep things.
pub(super) struct Rows {
    pub logits: Address,
    pub count: usize,
    pub width: usize,
    pub first_id: usize,
    pub samplings: Address,
    pub tallies: Address,
    /// 0 if no row has any.
    pub edits: Address,
    pub results: Address,
    pub top_tokens: Address,
    pub sampled_ids: Address,
    pub target: Target,
}

impl Rows {
    fn source(&self, name: &'static str, file: &[File]) -> Source {
        Source::new(name, files![CLUSTERS, "sample.cuh"])
            .then(file)
            .declare::<SamplingParams>()
            .declare::<Token>()
            .declare::<RowResult>()
            .declare::<RowEdits>()
            .int("VOCABULARY", self.width)
            .int("TALLY_BYTES", TALLY_BYTES)
    }

    pub fn logprobs(&self) -> KernelLaunch {
        let params = LogprobsParams {
            rows: self.logits,
            samplings: self.samplings,
            first_id: self.first_id as u32,
            results: self.results,
            top_tokens: self.top_tokens,
        };
        let source = self
            .source("logprobs", files!["logprobs.cu"])
            .int("MOST_TOP", MAX_TOP_LOGPROBS);
        KernelLaunch::new(source, self.count, THREADS, params)
    }

    pub fn edit(&self) -> KernelLaunch {
        let params = EditParams {
            rows: self.logits,
            edits: self.edits,
            first_id: self.first_id as u32,
        };
        KernelLaunch::new(
            self.source("edit_logits", files!["edit_logits.cu"]),
            self.count,
            THREADS,
            params,
        )
    }

    pub fn filter(&self) -> KernelLaunch {
        let is_wide = self.target.sm == 90 && self.most_blocks() >= CLUSTER;
        let cluster = if is_wide { CLUSTER } else { 1 };
        let source = self
            .source("filter", files!["filter.cu"])
            .int("BLOCKS", cluster);
        let params = FilterParams {
            rows: self.logits,
            samplings: self.samplings,
            tallies: self.tallies,
        };
        KernelLaunch::new(source, self.count * cluster, THREADS, params).with_cluster(cluster)
    }

    pub fn choose(&self) -> KernelLaunch {
        let blocks = (BLOCKS_PER_SM * self.target.multiprocessors)
            .div_ceil(self.count)
            .min(self.most_blocks());
        let params = ChooseParams {
            rows: self.logits,
            samplings: self.samplings,
            tallies: self.tallies,
            edits: self.edits,
            first_id: self.first_id as i32,
            blocks: blocks as i32,
            results: self.results,
            sampled_ids: self.sampled_ids,
        };
        KernelLaunch::new(
            self.source("choose", files!["choose.cu"]),
            self.count * blocks,
            THREADS,
            params,
        )
    }

    /// For one row.
    fn most_blocks(&self) -> usize {
        self.width.div_ceil(THREADS * LOGITS_PER_THREAD)
    }
}
