//! A model as one rank of a mapping sees it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::architecture::{Architecture, Model};
use super::record::{Bucket, Entry, Record};
use super::recorder::Recorder;
use super::weight_buffer::WeightBuffer;
use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::mapping::{MAX_RANKS, Mapping, Rank};
use crate::core::{Dtype, Error, Options, Result, Role, Tiled};
use crate::graph::model::{Granularity, Loader, Tokens, no_entry};
use crate::graph::quantization::Quantization;

/// How many other arrangements of the same ranks a refusal offers.
const SUGGESTIONS: usize = 2;

/// One rank's model.
#[derive(Clone)]
pub(crate) struct Program {
    pub model: Arc<dyn Model>,
    /// Those of the model's preset, some of which it may lack.
    pub entries: &'static [&'static str],
    pub rank: Rank,
    pub dtype: Dtype,
    pub quantization: Arc<Quantization>,
    /// Whether this rank drafts after each step.
    pub drafts: bool,
    pub role: Arc<Role>,
    /// Only a dense model has them. They have no lengths yet.
    pub tokens: Option<Tokens>,
    /// For printing records before all passes have run.
    pub last_pass: Option<&'static str>,
}

impl Program {
    /// Each rank's program, from whichever architecture serves the config's `model_type`.
    pub fn for_ranks(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Vec<Self>> {
        let family = Family::new(checkpoint, architectures, options)?;
        family.check(&options.mapping)?;
        family.programs(options.mapping.ranks()?)
    }

    /// The outline of the model on one rank, which has every weight that any mapping reads.
    pub fn whole(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Record> {
        let family = Family::new(checkpoint, architectures, options)?;
        let mut whole = family.program(Mapping::default().ranks()?.remove(0))?;
        whole.drafts = options.drafts > 0;
        family.outline(&whole)
    }

    pub fn entry(&self, name: &str) -> Result<Entry> {
        let index = self.entries.iter().position(|entry| *entry == name);
        index.map(Entry).ok_or_else(|| no_entry(name))
    }

    fn recorder(&self, bucket: Bucket) -> Recorder {
        let mut recorder = Recorder::new(
            self.rank.clone(),
            self.dtype,
            self.quantization.clone(),
            bucket,
            self.drafts && self.tokens.is_none(),
        );
        (recorder.last_pass, recorder.role) = (self.last_pass, self.role.clone());
        recorder
    }

    pub fn record(&self, bucket: Bucket) -> Result<Record> {
        if let Some(tokens) = self.tokens {
            return self.record_sample(tokens, bucket);
        }
        let recorder = self.recorder(bucket);
        self.model.record("forward", &recorder)?;
        let forward = recorder.finish();
        self.check_stages(forward.layers.is_some())?;
        forward.check_logits()?;
        if !self.drafts {
            return Ok(forward);
        }
        recorder.follow(&forward);
        let refuse = |cause| Error::Request(format!("cannot draft: {cause}"));
        self.model.record("draft", &recorder).map_err(refuse)?;
        let draft = recorder.finish();
        draft.check_logits()?;
        Ok(match bucket.entry {
            Entry::DRAFT => draft,
            _ => Record {
                weight_buffers: draft.weight_buffers,
                caches: draft.caches,
                states: draft.states,
                tied: draft.tied,
                ..forward
            },
        })
    }

    /// A bucket without lengths stands for the shortest sample.
    fn record_sample(&self, tokens: Tokens, bucket: Bucket) -> Result<Record> {
        let (shortest, lengths) = (tokens.all_of(tokens.sp), bucket.lengths);
        let bucket = Bucket {
            tokens: if tokens.ragged().is_some() {
                bucket.tokens.max(1)
            } else {
                1
            },
            ..bucket
        };
        let mut recorder = self.recorder(bucket);
        recorder.sample = shortest;
        // Every record has the weight buffers of all entries. One that fails says so when it is asked for.
        let mut any_has_stages = false;
        for entry in self.entries {
            self.model.record(entry, &recorder).ok();
            let outline = recorder.finish();
            any_has_stages |= outline.layers.is_some();
            recorder.follow(&outline);
        }
        let is_outline = lengths == tokens.lengths;
        if !is_outline {
            recorder.sample.lengths = lengths;
        }
        self.model.record(self.entries[bucket.entry.0], &recorder)?;
        let record = recorder.finish();
        self.check_stages(record.layers.is_some() || is_outline && any_has_stages)?;
        Ok(record)
    }

    fn check_stages(&self, has_pipeline: bool) -> Result<()> {
        if self.rank.mapping.pp > 1 && !has_pipeline {
            return Err(Error::Request(
                "pp must be 1: the model has no `@pipeline` loop".into(),
            ));
        }
        Ok(())
    }

    /// A record to read the weight buffers, caches and states from, which are the same in every bucket.
    pub fn outline(&self) -> Result<Record> {
        self.record(Bucket {
            tokens: 1,
            ..Bucket::default()
        })
    }
}

/// An architecture at one config's sizes, before a mapping is chosen.
pub(crate) struct Family<'a> {
    config: &'a ConfigFile,
    pub architecture: &'a Architecture,
    pub dtype: Dtype,
    pub quantization: Arc<Quantization>,
    granularity: Granularity,
    untied: Arc<[String]>,
    role: Arc<Role>,
}

impl<'a> Family<'a> {
    /// Of the options, only the role and those about types matter.
    pub fn new(
        checkpoint: &'a Checkpoint,
        architectures: &[&'a Architecture],
        options: &Options,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let dtype = options.dtype.map_or_else(|| checkpoint.dtype(), Ok)?;
        let mut family = Self {
            config,
            dtype,
            architecture: Architecture::serving(config, architectures)?,
            quantization: Arc::new(Quantization::new(checkpoint, options, dtype)?),
            granularity: Granularity::default(),
            untied: checkpoint.changes().untied.clone(),
            role: options.role.clone().into(),
        };
        if let Some(scheme) = family.quantization.scheme() {
            let blocks = scheme
                .formats()
                .map(|format| format.block_columns().min(Tiled::COLUMNS));
            family.granularity = Granularity {
                axes: family.quantized_axes()?.into(),
                block: blocks.fold(1, usize::max),
            };
        }
        Ok(family)
    }

    /// The axes along which quantised layers have their blocks.
    fn quantized_axes(&self) -> Result<Vec<&'static str>> {
        let whole = self.program(Mapping::default().ranks()?.remove(0))?;
        let weight_buffers = self.outline(&whole)?.weight_buffers;
        let weights = weight_buffers
            .iter()
            .filter(|weight_buffer| weight_buffer.layout().is_some())
            .flat_map(WeightBuffer::weights);
        let axes = weights.filter_map(|weight| Some(weight.shape.last()?.last()?.name));
        Ok(Vec::from_iter(BTreeSet::from_iter(axes)))
    }

    pub fn programs(&self, ranks: Vec<Rank>) -> Result<Vec<Program>> {
        let mut programs: Vec<Program> = Vec::new();
        for rank in ranks {
            // Stages differ only in the part of the model that they record.
            let place = |rank: &Rank| (rank.group, rank.tp_rank);
            programs.push(
                match programs
                    .iter()
                    .find(|other| place(&other.rank) == place(&rank))
                {
                    Some(other_stage) => Program {
                        rank,
                        ..other_stage.clone()
                    },
                    None => self.program(rank)?,
                },
            );
        }
        Ok(programs)
    }

    /// Refuses a mapping that cannot work, with the tightest limit and the nearest degrees that do.
    pub fn check(&self, mapping: &Mapping) -> Result<()> {
        let Err(mut cause) = self.attempt(mapping) else {
            return Ok(());
        };
        let Mapping { tp, pp, .. } = *mapping;
        let attempt = |tp, pp| self.attempt(&mapping.with_degrees(tp, pp));
        // What fails on one rank too, or works when split evenly, is no fault of the degrees.
        attempt(1, 1)?;
        let with_whole_experts = Mapping {
            ep: tp,
            ..mapping.with_degrees(tp, pp)
        };
        if tp == 0
            || pp == 0
            || attempt(tp, pp).is_ok()
            || self.attempt(&with_whole_experts).is_ok()
        {
            return Err(cause);
        }
        let most_tp = largest(tp, |tp| attempt(tp, 1).is_ok());
        let most_pp = largest(pp, |pp| attempt(most_tp, pp).is_ok());
        if most_tp + 1 < tp.min(MAX_RANKS)
            && let Err(tightest) = attempt(most_tp + 1, 1)
        {
            cause = Error::Request(format!("tp={tp} cannot work, as even {tightest}"));
        }

        let mut others = Vec::from_iter(mapping.arrangements(tp.saturating_mul(pp)));
        others.sort_by_key(|other| other.tp.abs_diff(tp));
        let same_ranks = others.iter().map(|other| (other.tp, other.pp));
        let nearest: Vec<_> = (same_ranks.filter(|&(tp, pp)| attempt(tp, pp).is_ok()))
            .take(SUGGESTIONS)
            .chain([(most_tp, most_pp)])
            .map(|(tp, pp)| format!("tp={tp} pp={pp}"))
            .collect();
        Err(Error::Request(format!(
            "{cause}. The nearest degrees that work: {}",
            nearest.join(", ")
        )))
    }

    /// Records a step of the first rank and of the last, which between them meet every limit.
    fn attempt(&self, mapping: &Mapping) -> Result<()> {
        let mut ranks = mapping.ranks()?.into_iter();
        for rank in [ranks.next(), ranks.next_back()].into_iter().flatten() {
            self.outline(&self.program(rank)?)?;
        }
        Ok(())
    }

    fn outline(&self, program: &Program) -> Result<Record> {
        program
            .outline()
            .map_err(|error| error.sized_by(self.config.path()))
    }

    pub fn program(&self, rank: Rank) -> Result<Program> {
        let at = Loader::new(rank.clone())
            .with_granularity(self.granularity.clone())
            .with_untied(self.untied.clone());
        let model = (self.architecture.load)(self.config, &at);
        let model = model.map_err(|error| error.sized_by(self.config.path()))?;
        if rank.mapping.ep > 1 && !at.has_found_experts() {
            return Err(Error::Request(
                "ep must be 1: the model has no experts".into(),
            ));
        }
        let Mapping {
            sp, attention_dp, ..
        } = *rank.mapping;
        let tokens = (self.architecture.token_axes).map(|axes| Tokens {
            axes,
            sp,
            ..Tokens::default()
        });
        if sp > 1 && !tokens.is_some_and(|tokens| tokens.has_split_axis()) {
            return Err(Error::Request(
                "sp must be 1: the model has no `@shard(sp)` axis".into(),
            ));
        }
        if attention_dp > 1 && tokens.is_some() {
            return Err(Error::Request(
                "attention-dp must be 1: only a language model has groups of sequences".into(),
            ));
        }
        Ok(Program {
            model: model.into(),
            entries: self.architecture.entries,
            tokens,
            rank,
            dtype: self.dtype,
            quantization: self.quantization.clone(),
            drafts: false,
            role: self.role.clone(),
            last_pass: None,
        })
    }
}

/// The largest degree up to `most` that works, given that 1 does.
fn largest(most: usize, works: impl Fn(usize) -> bool) -> usize {
    let above_one = Vec::from_iter(2..=most.min(MAX_RANKS));
    1 + above_one.partition_point(|&degree| works(degree))
}
