//! Multi-token prediction. After each step, the last stage drafts the next tokens by itself, so the
//! engine and the earlier stages see no more steps than without.
//!
//! The first draft reads every token that stands, paired with the one after it, which fills the
//! module's cache. Each further draft goes on from the last, one position later.

use std::mem;

use crate::core::Result;
use crate::core::mapping::Rank;
use crate::exec::{
    Backend, CacheCapacity, Channel, ChunkOutput, RankOutput, Reply, SequenceChunk, Step, answers,
};
use crate::graph::Entry;

pub(super) struct Drafting {
    pub backend: Box<dyn Backend>,
    pub rank: Rank,
    pub channel: Option<Channel>,
}

impl Backend for Drafting {
    fn capacity(&self) -> CacheCapacity {
        self.backend.capacity()
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        self.backend.start(step)
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        self.backend.sample(step)
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        let mut reply = self.backend.run(step)?;
        // Each chunk's place among its group's, and so among that group's outputs.
        let places = step.groups().flat_map(|chunks| 0..chunks.len());
        let (mut places, mut draft) = follow(step, places, &self.agree(step, &reply)?, first_draft);
        while !draft.chunks.is_empty() {
            let mut own = self.backend.run(&draft)?;
            let answers = self.agree(&draft, &own)?;
            let all = draft.chunks.iter().zip(&places).zip(&answers);
            let of_group = all.filter(|((chunk, _), _)| chunk.group == self.rank.group);
            for (((_, &place), answer), output) in of_group.zip(&mut own.outputs) {
                let RankOutput {
                    draft_logits,
                    drafts,
                    ..
                } = &mut reply.outputs[place];
                draft_logits.0.append(&mut output.logits.0);
                drafts.extend(&answer.tokens);
            }
            (places, draft) = follow(&draft, mem::take(&mut places), &answers, next_draft);
        }
        Ok(reply)
    }
}

impl Drafting {
    /// What was sampled for each chunk. All ranks of the stage learn it, so all make the same draft.
    fn agree(&self, step: &Step, reply: &Reply) -> Result<Vec<ChunkOutput>> {
        let without_logits = |output: &RankOutput| RankOutput {
            candidates: output.candidates.clone(),
            ..RankOutput::default()
        };
        let own = Reply {
            group: reply.group,
            outputs: reply.outputs.iter().map(without_logits).collect(),
            ..Reply::default()
        };
        let replies = match &self.channel {
            Some(channel) if self.rank.mapping.tp > 1 => {
                channel.gather(self.rank.stage_ranks(), &own)?
            }
            _ => vec![own],
        };
        Ok(answers(step, replies))
    }
}

/// The draft that follows a step, and the place of each chunk that goes on in it. `go_on` counts
/// state rows from the chunk's first.
fn follow(
    step: &Step,
    places: impl IntoIterator<Item = usize>,
    answers: &[ChunkOutput],
    go_on: fn(&SequenceChunk, &ChunkOutput) -> Option<SequenceChunk>,
) -> (Vec<usize>, Step) {
    let first_rows = step.groups().flat_map(|chunks| {
        let first_row = |end: &mut usize, chunk: &SequenceChunk| {
            Some(mem::replace(end, *end + chunk.tokens.len()))
        };
        chunks.iter().scan(0, first_row)
    });
    let all = step.chunks.iter().zip(answers).zip(first_rows).zip(places);
    let followers = all.filter_map(|(((chunk, answer), first_row), place)| {
        let mut next = go_on(chunk, answer)?;
        next.state_row += first_row;
        Some((place, next))
    });
    let (places, chunks) = followers.unzip();
    let draft = Step {
        entry: Entry::DRAFT,
        chunks,
        ..Step::default()
    };
    (places, draft)
}

fn first_draft(chunk: &SequenceChunk, answer: &ChunkOutput) -> Option<SequenceChunk> {
    let kept = answer.kept(chunk);
    let next = answer.tokens.last().copied().or(chunk.next);
    let tokens = Vec::from_iter(chunk.tokens[1..kept].iter().copied().chain(next));
    let samples = chunk.drafts > 0 && !answer.tokens.is_empty();
    let position = chunk.start + kept + 1;
    (!tokens.is_empty()).then(|| SequenceChunk {
        tokens,
        sampled: position..position + usize::from(samples),
        group: chunk.group,
        start: chunk.start,
        block_tables: chunk.block_tables.clone(),
        slot: chunk.slot,
        logits: chunk.logits,
        sampling: chunk.sampling,
        drafts: chunk.drafts,
        ..SequenceChunk::default()
    })
}

fn next_draft(chunk: &SequenceChunk, answer: &ChunkOutput) -> Option<SequenceChunk> {
    (chunk.drafts > 1 && !answer.tokens.is_empty()).then(|| SequenceChunk {
        tokens: answer.tokens.clone(),
        start: chunk.end(),
        logits: false,
        sampled: chunk.sampled.end..chunk.sampled.end + 1,
        drafts: chunk.drafts - 1,
        state_row: chunk.tokens.len() - 1,
        ..chunk.clone()
    })
}
