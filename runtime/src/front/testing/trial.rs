//! Runs one sequence through every rank of a mapping, without an engine.

use super::Subject;
use crate::checkpoint::Checkpoint;
use crate::core::mapping::Mapping;
use crate::core::{AllReduce, Device, Dtype, Error, Options, PAGE_TOKENS, Result};
use crate::exec::{
    BlockTable, CacheCapacity, CacheGroup, CacheGroups, CapacityBounds, Job, SequenceChunk, Step,
    answers,
};
use crate::front::ranks;
use crate::graph::Program;
use crate::graph::model::Loader;
use crate::graph::quantization::Quantization;

/// A model or a block under a mapping that suits it, in f32.
pub(crate) struct Trial<'a> {
    checkpoint: &'a Checkpoint,
    mapping: &'a Mapping,
    programs: Vec<Program>,
    vocabulary: usize,
    /// How many positions the subject has learned.
    context: usize,
}

impl<'a> Trial<'a> {
    pub fn new(
        subject: &dyn Subject,
        checkpoint: &'a Checkpoint,
        mapping: &'a Mapping,
    ) -> Result<Self> {
        let (mut programs, mut vocabularies, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
        for rank in mapping.ranks()? {
            let model = subject.model(checkpoint.config(), Loader::new(rank.clone()))?;
            let program = Program {
                entries: &["forward"],
                tokens: None,
                model: model.into(),
                rank,
                dtype: Dtype::F32,
                quantization: Quantization::new(checkpoint, &Options::default(), Dtype::F32)?
                    .into(),
                drafts: false,
                role: Default::default(),
                last_pass: None,
            };
            let outline = program.outline()?;
            vocabularies.extend(outline.vocabulary);
            contexts.extend(outline.context);
            programs.push(program);
        }
        Ok(Self {
            checkpoint,
            mapping,
            programs,
            vocabulary: vocabularies.into_iter().min().unwrap_or(1),
            context: contexts.into_iter().fold(usize::MAX, usize::min),
        })
    }

    /// The output for every token, after steps with this many tokens each.
    pub fn run(self, device: Device, steps: &[usize]) -> Result<Vec<f32>> {
        let (total, context) = (steps.iter().sum::<usize>(), self.context);
        if total > context {
            return Err(Error::Request(format!(
                "the run has {total} tokens, but the model's context holds {context}"
            )));
        }
        let capacity = CacheCapacity {
            pages: total.div_ceil(PAGE_TOKENS),
            slots: 1,
        };
        let on_streams = device == Device::Cuda && self.mapping.tp > 1;
        let job = Job {
            checkpoint: self.checkpoint.clone(),
            options: Options {
                mapping: self.mapping.clone(),
                all_reduce: match on_streams {
                    true => AllReduce::Streams,
                    false => AllReduce::Auto,
                },
                warm_up: false,
                ..Options::default()
            },
            device,
            cache_groups: CacheGroups(vec![CacheGroup::FULL]),
            context: total,
            short_context: None,
            bounds: CapacityBounds {
                least: capacity,
                most: capacity,
            },
        };
        let mut ranks = ranks::start(job, self.programs)?;
        let (mut output, mut start) = (Vec::new(), 0);
        for tokens in steps {
            let end = start + tokens;
            let token = |at| ((at + 1) * 7919 % self.vocabulary) as u32;
            let chunk = SequenceChunk {
                tokens: (start..end).map(token).collect(),
                start,
                block_tables: vec![BlockTable::lowest(end)],
                logits: true,
                ..SequenceChunk::default()
            };
            let step = Step {
                chunks: vec![chunk],
                ..Step::default()
            };
            ranks.start(&step)?;
            output.extend(answers(&step, ranks.finish(&step)?).remove(0).logits);
            start = end;
        }
        Ok(output)
    }
}
