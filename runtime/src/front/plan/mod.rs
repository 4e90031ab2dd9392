//! What each rank of a mapping holds and does, read from the records that the back ends replay.

mod section;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::core::mapping::{Mapping, Rank};
use crate::core::{
    Device, Error, MAX_LOGIT_ROWS, MAX_STEP_TOKENS, Options, PAGE_TOKENS, Result, step_tokens,
};
use crate::cuda::Preview;
use crate::exec::{BlockTable, CacheCapacity, CacheGroups, Sample, SequenceChunk};
use crate::front::diffusion::{Denoising, sample_like};
use crate::graph::model::{Axis, Tokens};
use crate::graph::passes::PASSES;
use crate::graph::{Architecture, Entry, Family, Program, Record, WeightBuffer, context_limit};

pub use self::section::Section;
pub use crate::exec::{Launch, Timing};
pub use crate::graph::{Call, Collective, Packing, StepSize};

/// The context that is planned for unless one is stated, or the model's is shorter.
const USUAL_CONTEXT: usize = 4096;
/// The length to which the pipelines of Flux and Wan pad a prompt.
pub const USUAL_PROMPT_TOKENS: usize = 512;

#[derive(Debug, Serialize)]
pub struct Plan {
    pub model: &'static str,
    pub dtype: String,
    /// The format of the quantised layers, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantized: Option<String>,
    pub mapping: Mapping,
    pub step: StepSize,
    /// Stage by stage.
    pub ranks: Vec<RankPlan>,
}

#[derive(Debug, Serialize)]
pub struct RankPlan {
    pub rank: usize,
    pub stage: usize,
    /// Which group of attention DP it is in, and its place there.
    pub group: usize,
    #[serde(rename = "share")]
    pub tp_rank: usize,
    /// The stage's part of the `@pipeline` loop, if the model has one.
    pub layers: Option<Range<usize>>,
    pub slices: Vec<Slice>,
    pub weight_bytes: usize,
    /// For the step's sequences: whole pages, and their states.
    pub cache_bytes: usize,
    /// Bytes of cache for one position.
    pub position_bytes: usize,
    /// Bytes of state for one sequence.
    pub state_bytes: usize,
    pub working_bytes: usize,
    pub total_bytes: usize,
    pub sections: Vec<Section>,
}

/// The run of a split axis that a rank holds.
#[derive(Debug, Serialize)]
pub struct Slice {
    pub axis: &'static str,
    pub start: usize,
    pub end: usize,
    /// Over all ranks.
    pub size: usize,
}

/// Plans one model and one step, for any mapping.
pub struct Planner<'a> {
    family: Family<'a>,
    step: StepSize,
    /// What a dense model runs.
    sample: Option<(Entry, Tokens)>,
}

impl<'a> Planner<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        architectures: &[&'a Architecture],
        options: &Options,
        (batch, tokens, context): (usize, usize, Option<usize>),
    ) -> Result<Self> {
        let family = Family::new(checkpoint, architectures, options)?;
        let limit = context_limit(checkpoint.config())?.unwrap_or(usize::MAX);
        let context = context.unwrap_or(USUAL_CONTEXT.min(limit));
        let refusal = if !(1..=MAX_STEP_TOKENS).contains(&batch.saturating_mul(tokens))
            || batch > MAX_LOGIT_ROWS
        {
            format!(
                "a step holds 1 to {MAX_STEP_TOKENS} tokens of at most {MAX_LOGIT_ROWS} sequences, \
                 not {tokens} for each of {batch}"
            )
        } else if context > limit {
            format!("the context is {context}, but the model's context holds {limit}")
        } else if tokens > context {
            format!("{tokens} tokens do not fit in a context of {context}")
        } else {
            let step = StepSize {
                batch,
                tokens,
                context,
                resolution: None,
            };
            return Ok(Self {
                family,
                step,
                sample: None,
            });
        };
        Err(Error::Request(refusal))
    }

    /// For a dense model: one run of it, for one sample.
    pub fn for_sample(
        checkpoint: &'a Checkpoint,
        architectures: &[&'a Architecture],
        options: &Options,
        denoising: &Denoising,
        context: Option<usize>,
    ) -> Result<Self> {
        let mut planner = Self::new(checkpoint, architectures, options, (1, 1, context))?;
        let context = context.unwrap_or(planner.step.context.min(USUAL_PROMPT_TOKENS));
        let whole = planner
            .family
            .program(Mapping::default().ranks()?.remove(0))?;
        let (signature, tokens) =
            sample_like(&whole, whole.tokens.unwrap_or_default(), denoising, context)?;
        planner.sample = Some((signature.entry, tokens));
        planner.step.context = context;
        match tokens.ragged() {
            Some(_) => planner.step.tokens = context,
            None => {
                planner.step.resolution =
                    Some([denoising.height, denoising.width, denoising.frames])
            }
        }
        Ok(planner)
    }

    pub fn plan(&self, mapping: &Mapping) -> Result<Plan> {
        self.family.check(mapping)?;
        self.plan_of(mapping, mapping.ranks()?)
    }

    /// A plan for each even split over exactly `ranks` ranks that works, with the boundary and the
    /// replicated axes of `like`. Experts are split or dealt out whole, the latter also with a group
    /// for each rank, and a diffusion model's stage is divided between tp and sp.
    /// Of a stage's ranks that hold equal amounts, a plan has only the first.
    pub fn arrangements(&self, ranks: usize, like: &Mapping) -> Result<Vec<Plan>> {
        let plan = |mapping: Mapping| {
            let ranks = mapping.ranks().ok()?;
            let is_new = distinct_tp_ranks(&self.family, &ranks[0]).ok()?;
            let first_group = ranks.into_iter().filter(|rank| rank.group == 0);
            let chosen = first_group.filter(|rank| is_new[rank.tp_rank]);
            self.plan_of(&mapping, chosen.collect()).ok()
        };
        let with_experts = |split: Mapping| {
            let tp = split.tp;
            let degrees = [(1, 1), (tp, 1), (tp, tp)].into_iter();
            degrees
                .take(if tp == 1 { 1 } else { 3 })
                .map(move |(ep, attention_dp)| Mapping {
                    ep,
                    attention_dp,
                    ..split.clone()
                })
        };
        let with_sp = |split: Mapping| {
            let degrees = (1..=split.tp).filter(move |&sp| split.tp.is_multiple_of(sp));
            degrees.map(move |sp| Mapping {
                tp: split.tp / sp,
                sp,
                ..split.clone()
            })
        };
        let mappings = match self.sample {
            Some(_) => Vec::from_iter(like.arrangements(ranks).flat_map(with_sp)),
            None => Vec::from_iter(like.arrangements(ranks).flat_map(with_experts)),
        };
        let plans: Vec<_> = mappings.into_par_iter().filter_map(plan).collect();
        if plans.is_empty() {
            self.family.check(&like.with_degrees(ranks, 1))?;
        }
        Ok(plans)
    }

    fn plan_of(&self, mapping: &Mapping, ranks: Vec<Rank>) -> Result<Plan> {
        let programs = self.family.programs(ranks)?;
        let ranks = programs.par_iter().map(|program| self.rank(program));
        Ok(Plan {
            model: self.family.architecture.name,
            dtype: self.family.dtype.to_string(),
            quantized: self
                .family
                .quantization
                .scheme()
                .map(|scheme| scheme.name()),
            mapping: mapping.clone(),
            step: self.step,
            ranks: ranks.collect::<Result<_>>()?,
        })
    }

    /// Each rank's record as text, after this one of the runtime's [`passes`].
    pub fn records(&self, mapping: &Mapping, pass: &'static str) -> Result<Vec<String>> {
        self.family.check(mapping)?;
        let print = |program| {
            let program = Program {
                last_pass: Some(pass),
                ..program
            };
            Ok(self.preview(&program)?.0.record.to_string())
        };
        self.family
            .programs(mapping.ranks()?)?
            .into_iter()
            .map(print)
            .collect()
    }

    /// A rank's step, and its size there.
    fn preview(&self, program: &Program) -> Result<(Preview, StepSize)> {
        let groups = program.rank.mapping.attention_dp;
        let step = StepSize {
            batch: self.step.batch.div_ceil(groups),
            ..self.step
        };
        let StepSize {
            batch,
            tokens,
            context,
            ..
        } = step;
        if batch * tokens > step_tokens(MAX_STEP_TOKENS, groups) {
            return Err(Error::Request(format!(
                "with attention-dp={groups}, a step holds at most {} tokens for each group",
                step_tokens(MAX_STEP_TOKENS, groups)
            )));
        }
        let chunk = SequenceChunk {
            tokens: vec![0; tokens],
            start: context - tokens,
            // Beyond these, it makes no difference how many there are.
            block_tables: vec![BlockTable::lowest(
                context.min(PAGE_TOKENS * MAX_STEP_TOKENS),
            )],
            sampled: context..context + 1,
            ..SequenceChunk::default()
        };
        let mut run = crate::exec::Step {
            chunks: vec![chunk; batch],
            ..Default::default()
        };
        if let Some((entry, tokens)) = self.sample {
            let lengths = tokens.over(program.rank.mapping.sp)?.lengths;
            (run.entry, run.chunks) = (entry, Vec::new());
            run.sample = Some(Sample {
                lengths,
                ..Sample::default()
            });
        }
        Ok((Preview::new(program, &run)?, step))
    }

    fn rank(&self, program: &Program) -> Result<RankPlan> {
        let (preview, step @ StepSize { batch, context, .. }) = self.preview(program)?;
        let record = &preview.record;
        let position_bytes: usize = (record.caches.iter())
            .map(|&cache| cache.position_bytes(program.dtype))
            .sum();
        let capacity = CacheCapacity {
            pages: batch.saturating_mul(context.div_ceil(PAGE_TOKENS)),
            slots: batch,
        };
        let options = Options {
            mapping: Mapping::clone(&program.rank.mapping),
            ..Options::default()
        };
        let limits = options.step_limits(Device::Cuda);
        let under_way = options.tokens_under_way(Device::Cuda);
        let groups = CacheGroups::new(&record.caches, context, batch, under_way);
        let cache_bytes = groups
            .costs(record, |cache| cache.position_bytes(program.dtype))
            .bytes(capacity);
        let weight_bytes: usize = record.weight_buffers.iter().map(WeightBuffer::bytes).sum();
        let working_bytes = preview.working_bytes(program, limits)?;
        Ok(RankPlan {
            rank: program.rank.index(),
            stage: program.rank.stage,
            group: program.rank.group,
            tp_rank: program.rank.tp_rank,
            layers: record.layers.clone(),
            slices: slices(record),
            weight_bytes,
            cache_bytes,
            position_bytes,
            state_bytes: record.state_bytes(),
            working_bytes,
            total_bytes: cache_bytes.saturating_add(weight_bytes + working_bytes),
            sections: section::fold(&preview, step),
        })
    }
}

/// The names of the runtime's passes, in order.
pub fn passes() -> impl Iterator<Item = &'static str> {
    PASSES.iter().map(|&(name, _)| name)
}

impl Plan {
    pub fn stages(&self) -> impl Iterator<Item = &[RankPlan]> {
        self.ranks.chunk_by(|a, b| a.stage == b.stage)
    }

    /// The first of the ranks that need the most memory.
    pub fn fullest(&self) -> &RankPlan {
        let fullest = self.ranks.iter().rev().max_by_key(|rank| rank.total_bytes);
        fullest.expect("a mapping has a rank")
    }

    /// The name and the size of each axis in the ranks' slices.
    pub fn split_axes(&self) -> Vec<(&'static str, usize)> {
        let slices = self.ranks.iter().flat_map(|rank| &rank.slices);
        slices
            .map(|slice| (slice.axis, slice.size))
            .unique()
            .collect()
    }
}

impl RankPlan {
    /// Each distinct launch, and how many times the step makes it.
    pub fn launches(&self) -> impl Iterator<Item = (&Launch, usize)> {
        self.sections.iter().flat_map(|section| {
            let times = section.indices.len().max(1);
            section.launches.iter().map(move |launch| (launch, times))
        })
    }
}

/// For each tp rank of the first rank's group, whether it holds other amounts than those before it.
fn distinct_tp_ranks(family: &Family, first: &Rank) -> Result<Vec<bool>> {
    // On one stage, so that the record has every weight.
    let mapping = Arc::new(Mapping {
        pp: 1,
        ..(*first.mapping).clone()
    });
    let whole = family.program(Rank {
        mapping,
        ..first.clone()
    })?;
    let axes = weight_axes(&whole.outline()?, false);
    let mut seen = HashSet::new();
    let is_new = |tp_rank| {
        seen.insert(Vec::from_iter(
            axes.iter().map(|axis| axis.for_tp_rank(first, tp_rank).len),
        ))
    };
    Ok((0..first.mapping.tp_size()).map(is_new).collect())
}

fn slices(record: &Record) -> Vec<Slice> {
    let slice = |axis: Axis| Slice {
        axis: axis.name,
        start: axis.start,
        end: axis.start + axis.len,
        size: axis.whole,
    };
    let axes = weight_axes(record, true).into_iter();
    axes.filter(|axis| axis.divided).map(slice).collect()
}

/// Those of experts are dealt out among other ranks than the rest.
fn weight_axes(record: &Record, with_experts: bool) -> Vec<Axis> {
    let weights = record.weight_buffers.iter().flat_map(WeightBuffer::weights);
    let weights = weights.filter(|weight| with_experts || weight.experts.is_none());
    let axes =
        weights.flat_map(|weight| weight.experts.iter().chain(weight.shape.iter().flatten()));
    axes.copied()
        .filter(|axis| axis.dealt || axis.divided)
        .unique()
        .collect()
}
