//! What each rank of a mapping holds and does, read from the records that the back ends replay.

mod launch;
mod section;

use rayon::prelude::*;
use serde::Serialize;

pub use self::launch::{Call, Collective, Launch};
pub use self::section::Section;
use crate::backend::{MAX_STEP_TOKENS, MAX_WANTED_ROWS, PAGE_TOKENS, Span};
use crate::cuda::Preview;
use crate::model::Axis;
use crate::program::{Family, Program};
use crate::record::Record;
use crate::weights::{Part, Slab};
use crate::{Architecture, Checkpoint, Dtype, Error, Mapping, Result, Sampling};

/// The context that is planned for unless one is stated, or the model's is shorter.
const USUAL_CONTEXT: usize = 4096;

/// The step that a plan describes. It ends with a greedy draw for each sequence.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Step {
    /// Sequences.
    pub batch: usize,
    /// New tokens in each sequence.
    pub tokens: usize,
    /// Positions in each sequence, the new ones included.
    pub context: usize,
}

#[derive(Debug, Serialize)]
pub struct Plan {
    pub model: &'static str,
    pub dtype: String,
    pub mapping: Mapping,
    pub step: Step,
    /// Stage by stage.
    pub ranks: Vec<RankPlan>,
}

#[derive(Debug, Serialize)]
pub struct RankPlan {
    pub rank: usize,
    pub stage: usize,
    pub share: usize,
    /// The stage's part of the `@pipeline` loop, if the model has one.
    pub layers: Option<std::ops::Range<usize>>,
    pub slices: Vec<Slice>,
    pub weight_bytes: usize,
    /// For the step's sequences, in whole pages.
    pub cache_bytes: usize,
    /// Bytes of cache for one position.
    pub position_bytes: usize,
    pub working_bytes: usize,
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
    step: Step,
}

impl<'a> Planner<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        architectures: &[&'a Architecture],
        dtype: Option<Dtype>,
        (batch, tokens, context): (usize, usize, Option<usize>),
    ) -> Result<Self> {
        let dtype = dtype.map_or_else(|| checkpoint.dtype(), Ok)?;
        let family = Family::new(checkpoint.config(), architectures, dtype)?;
        let limit = checkpoint.context_limit()?.unwrap_or(usize::MAX);
        let context = context.unwrap_or(USUAL_CONTEXT.min(limit));
        let refusal = if !(1..=MAX_STEP_TOKENS).contains(&batch.saturating_mul(tokens))
            || batch > MAX_WANTED_ROWS
        {
            format!(
                "a step holds 1 to {MAX_STEP_TOKENS} tokens of at most {MAX_WANTED_ROWS} sequences, \
                 not {tokens} for each of {batch}"
            )
        } else if context > limit {
            format!("the context is {context}, but the model's context holds {limit}")
        } else if tokens > context {
            format!("{tokens} tokens do not fit in a context of {context}")
        } else {
            let step = Step {
                batch,
                tokens,
                context,
            };
            return Ok(Self { family, step });
        };
        Err(Error::Request(refusal))
    }

    pub fn plan(&self, mapping: &Mapping) -> Result<Plan> {
        self.family.check(mapping)?;
        self.plan_of(mapping, &self.family.programs(mapping)?)
    }

    /// A plan for each even split over exactly `ranks` ranks that works. There is at least one.
    /// Each has the boundary and the replicated axes of `like`.
    pub fn arrangements(&self, ranks: usize, like: &Mapping) -> Result<Vec<Plan>> {
        let mappings = Vec::from_iter(like.arrangements(ranks));
        let plans: Vec<_> = (mappings.par_iter())
            .filter(|mapping| self.family.attempt(mapping).is_ok())
            .map(|mapping| self.plan_of(mapping, &self.family.programs(mapping)?))
            .collect::<Result<_>>()?;
        if plans.is_empty() {
            self.family.check(&like.with_degrees(ranks, 1))?;
        }
        Ok(plans)
    }

    fn plan_of(&self, mapping: &Mapping, programs: &[Program]) -> Result<Plan> {
        let ranks = programs.par_iter().map(|program| self.rank(program));
        Ok(Plan {
            model: self.family.architecture.name,
            dtype: self.family.dtype.to_string(),
            mapping: mapping.clone(),
            step: self.step,
            ranks: ranks.collect::<Result<_>>()?,
        })
    }

    fn rank(&self, program: &Program) -> Result<RankPlan> {
        let Step {
            batch,
            tokens,
            context,
        } = self.step;
        let span = |_| Span {
            tokens: vec![0; tokens],
            start: context - tokens,
            pages: Vec::new(),
            logits: false,
            draw: Some(Sampling::default()),
        };
        let spans = (0..batch).map(span).collect();
        let preview = Preview::new(
            program,
            &crate::backend::Step {
                spans,
                traced: false,
            },
        )?;
        let record = &preview.record;
        let position_bytes = (record.caches.iter())
            .map(|&cache| Preview::position_bytes(cache, program.dtype))
            .sum();
        let cache = [batch, context.div_ceil(PAGE_TOKENS), PAGE_TOKENS];
        Ok(RankPlan {
            rank: program.rank.index(),
            stage: program.rank.stage,
            share: program.rank.share,
            layers: record.layers.clone(),
            slices: slices(record),
            weight_bytes: record.slabs.iter().map(Slab::bytes).sum(),
            cache_bytes: cache
                .into_iter()
                .fold(position_bytes, usize::saturating_mul),
            position_bytes,
            working_bytes: Preview::working_bytes(program)?,
            sections: section::fold(&preview, self.step),
        })
    }
}

impl RankPlan {
    pub fn total_bytes(&self) -> usize {
        (self.weight_bytes + self.working_bytes).saturating_add(self.cache_bytes)
    }

    /// Each distinct launch, and how many times the step makes it.
    pub fn launches(&self) -> impl Iterator<Item = (&Launch, usize)> {
        self.sections.iter().flat_map(|section| {
            let times = section.indices.len().max(1);
            section.launches.iter().map(move |launch| (launch, times))
        })
    }
}

/// The split axes of the rank's weights, as they first appear.
fn slices(record: &Record) -> Vec<Slice> {
    let mut axes: Vec<Axis> = Vec::new();
    for part in record.slabs.iter().flat_map(|slab| &slab.parts) {
        let Part::Stored(weight) = part else { continue };
        for axis in weight.shape.iter().flatten() {
            if axis.dealt && !axes.contains(axis) {
                axes.push(*axis);
            }
        }
    }
    let slice = |axis: Axis| Slice {
        axis: axis.name,
        start: axis.start,
        end: axis.start + axis.len,
        size: axis.whole,
    };
    axes.into_iter().map(slice).collect()
}
