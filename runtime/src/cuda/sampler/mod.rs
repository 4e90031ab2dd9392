//! Samples tokens and takes logprobs, apart from the forward graph. So penalties and masks can be listed
//! while that runs, and a step launches only the kernels that its rows ask for.

mod kernels;

use std::sync::Arc;

use self::kernels::{RowEdits, RowResult, Rows, TALLY_BYTES, Token};
use crate::core::{Candidate, MAX_LOGIT_ROWS, MAX_TOP_LOGPROBS, Result, ShardLogprobs};
use crate::cuda::compile::KernelLaunch;
use crate::cuda::sys::{Address, DeviceSlice, Gpu, Memory, Pinned, Target};
use crate::exec::{RankOutput, SequenceChunk};

const LEAST_EDIT_BYTES: usize = 4 << 20;

/// Two steps can be under way, and each has its own half of the host's memory.
pub(super) struct Sampler {
    gpu: Arc<Gpu>,
    tallies: Memory,
    /// By row, for the next step to go on from.
    pub sampled_ids: Memory,
    results: Pinned,
    top_tokens: Pinned,
    /// The last is in use. Freeing an outgrown one would wait for the GPU.
    edits: Vec<([Pinned; 2], Memory)>,
}

/// A rank's shard of the logits, as a graph leaves them.
#[derive(Clone, Copy)]
pub(super) struct Shard {
    pub first_row: DeviceSlice,
    pub first_id: usize,
    /// The step's [`SamplingParams`](super::lower::SamplingParams).
    pub samplings: Address,
}

impl Shard {
    /// One launch of each kernel, to compile.
    pub fn kernels(self, target: Target) -> [KernelLaunch; 4] {
        let rows = self.rows(1, target);
        [rows.choose(), rows.filter(), rows.edit(), rows.logprobs()]
    }

    fn rows(self, count: usize, target: Target) -> Rows {
        Rows {
            logits: self.first_row.address,
            count,
            width: self.first_row.len,
            first_id: self.first_id,
            samplings: self.samplings,
            target,
            tallies: 0,
            edits: 0,
            results: 0,
            top_tokens: 0,
            sampled_ids: 0,
        }
    }
}

impl Sampler {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut sampler = Self {
            gpu: gpu.clone(),
            tallies: Memory::zeroed(gpu, MAX_LOGIT_ROWS * TALLY_BYTES)?,
            sampled_ids: Memory::zeroed(gpu, MAX_LOGIT_ROWS * size_of::<u32>())?,
            results: Pinned::zeroed(gpu, 2 * MAX_LOGIT_ROWS * size_of::<RowResult>())?,
            top_tokens: Pinned::zeroed(
                gpu,
                2 * MAX_LOGIT_ROWS * MAX_TOP_LOGPROBS * size_of::<Token>(),
            )?,
            edits: Vec::new(),
        };
        sampler.make_room(LEAST_EDIT_BYTES)?;
        Ok(sampler)
    }

    fn make_room(&mut self, bytes: usize) -> Result<()> {
        if self
            .edits
            .last()
            .is_none_or(|(_, memory)| memory.bytes < bytes)
        {
            let bytes = bytes.next_power_of_two();
            let half = || Pinned::zeroed(&self.gpu, bytes);
            self.edits
                .push(([half()?, half()?], Memory::zeroed(&self.gpu, bytes)?));
        }
        Ok(())
    }

    /// Starts to upload the edits, and gives the launches that come after that.
    pub fn launches(
        &mut self,
        chunks: &[SequenceChunk],
        shard: Shard,
        half: usize,
    ) -> Result<Vec<KernelLaunch>> {
        let asked = || chunks.iter().filter(|chunk| !chunk.logits);
        let sampled = || asked().filter(|chunk| !chunk.sampled.is_empty());
        let (count, first_row) = (
            chunks.iter().map(SequenceChunk::logit_rows).sum(),
            half * MAX_LOGIT_ROWS,
        );
        let has_edits = sampled().any(|chunk| !chunk.edits.is_empty());
        let rows = Rows {
            tallies: self.tallies.address,
            edits: if has_edits {
                self.upload_edits(chunks, count, half)?
            } else {
                0
            },
            results: self.results.address() + (first_row * size_of::<RowResult>()) as u64,
            top_tokens: self.top_tokens.address()
                + (first_row * MAX_TOP_LOGPROBS * size_of::<Token>()) as u64,
            sampled_ids: self.sampled_ids.address,
            ..shard.rows(count, self.gpu.card.target.as_simulated())
        };
        let has_logprobs = asked()
            .flat_map(SequenceChunk::rows)
            .any(|row| row.top_logprobs.is_some());
        let launches = [
            has_logprobs.then(|| rows.logprobs()),
            has_edits.then(|| rows.edit()),
            sampled()
                .any(|chunk| chunk.sampling.temperature > 0.0)
                .then(|| rows.filter()),
            sampled().next().map(|_| rows.choose()),
        ];
        Ok(launches.into_iter().flatten().collect())
    }

    /// A [`RowEdits`] for each of the `rows`, and then their lists and masks.
    fn upload_edits(
        &mut self,
        chunks: &[SequenceChunk],
        rows: usize,
        half: usize,
    ) -> Result<Address> {
        let lists = chunks.iter().flat_map(|chunk| &chunk.edits);
        let list_bytes = lists.map(|it| size_of_val(&it.edits[..]) + size_of_val(&it.mask[..]));
        let head_bytes = rows * size_of::<RowEdits>();
        self.make_room(head_bytes + list_bytes.sum::<usize>())?;
        let (halves, memory) = self.edits.last_mut().expect("there is room");
        let (words, mut end) = (halves[half].as_mut::<u32>(), head_bytes / size_of::<u32>());
        let mut append = |list: &[u32]| {
            words[end..][..list.len()].copy_from_slice(list);
            end += list.len();
            if list.is_empty() {
                0
            } else {
                (end - list.len()) as u32
            }
        };
        let all = chunks
            .iter()
            .flat_map(|chunk| chunk.rows().map(|row| row.edits.filter(|_| !chunk.logits)));
        let heads = Vec::from_iter(all.map(|edits| {
            edits.map_or(RowEdits::default(), |it| RowEdits {
                list: append(bytemuck::cast_slice(&it.edits)),
                count: it.edits.len() as u32,
                mask: append(&it.mask),
                repetition_penalty: it.repetition_penalty,
                presence_penalty: it.presence_penalty,
                frequency_penalty: it.frequency_penalty,
            })
        }));
        halves[half].as_mut::<u8>()[..head_bytes].copy_from_slice(bytemuck::cast_slice(&heads));
        halves[half].start_upload(0..end * size_of::<u32>(), memory.address)?;
        Ok(memory.address)
    }

    /// Once the step has ended.
    pub fn outputs(
        &self,
        chunks: &[SequenceChunk],
        shard: Shard,
        half: usize,
    ) -> Result<Vec<RankOutput>> {
        let (count, width) = (
            chunks.iter().map(SequenceChunk::logit_rows).sum(),
            shard.first_row.len,
        );
        let results: &[RowResult] = self.results.read(half * MAX_LOGIT_ROWS, count);
        let candidate = |Token { id, logit }| {
            Some(Candidate {
                id: id.try_into().ok()?,
                logit,
            })
        };
        let mut end = 0;
        let output = |chunk: &SequenceChunk| {
            let first = end;
            end += chunk.logit_rows();
            if chunk.logits {
                let mut logits = vec![0.0; chunk.logit_rows() * width];
                let skipped = first * width * size_of::<f32>();
                self.gpu
                    .download(shard.first_row.address + skipped as u64, &mut logits)?;
                return Ok(chunk.sample(&logits, width, shard.first_id));
            }
            let mut output = RankOutput::default();
            for (asked, row) in chunk.rows().zip(first..) {
                let RowResult {
                    sampled,
                    own,
                    log_sum_exp,
                } = results[row];
                output
                    .candidates
                    .extend(asked.sampling.map(|_| candidate(sampled)));
                output.logprobs.extend(asked.top_logprobs.map(|top| {
                    let top = self
                        .top_tokens
                        .read((half * MAX_LOGIT_ROWS + row) * MAX_TOP_LOGPROBS, top);
                    let top = top.iter().copied().filter_map(candidate).collect();
                    ShardLogprobs {
                        log_sum_exp,
                        top,
                        own: candidate(own),
                    }
                }));
            }
            Ok(output)
        };
        chunks.iter().map(output).collect()
    }
}
