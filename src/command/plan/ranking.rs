//! The mappings that fit some GPUs, quickest first.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use shardwright::Mapping;
use shardwright_runtime::plan::{Plan, RankPlan, StepSize};

use super::cost::{Hardware, Time};
use super::words::{bytes, weight_types};

#[derive(Serialize)]
pub struct Ranking<'a> {
    pub model: &'a str,
    pub dtype: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantized: Option<&'a str>,
    pub step: StepSize,
    pub gpus: usize,
    pub memory_bytes: usize,
    pub hardware: &'a Hardware,
    /// Never empty.
    pub fitting: Vec<Candidate>,
    pub too_large: Vec<Candidate>,
}

#[derive(Serialize)]
pub struct Candidate {
    pub mapping: Mapping,
    /// Through every stage in turn.
    pub step_ms: f64,
    pub exchange_ms: f64,
    /// A full pipeline finishes a step this often.
    pub slowest_stage_ms: f64,
    /// What the fullest rank needs.
    pub rank_bytes: usize,
    /// The positions that the caches could hold, over all groups of attention DP, or `None` for a model
    /// with no cache.
    pub cache_positions: Option<usize>,
}

impl<'a> Ranking<'a> {
    pub fn new(plans: &'a [Plan], memory_bytes: usize, hardware: &'a Hardware) -> Result<Self> {
        let smallest = plans.iter().min_by_key(|plan| plan.fullest().total_bytes);
        let smallest = smallest.context("there is no mapping to rank")?;
        let (needs, gpus) = (smallest.fullest(), smallest.mapping.world());
        ensure!(
            needs.total_bytes <= memory_bytes,
            "no mapping fits {gpus} x {}. The nearest, {}, needs {} on rank {}: {} of {} weights, \
             {} of cache and {} to work in",
            bytes(memory_bytes),
            smallest.mapping,
            bytes(needs.total_bytes),
            needs.rank,
            bytes(needs.weight_bytes),
            weight_types(&smallest.dtype, smallest.quantized.as_deref()),
            bytes(needs.cache_bytes),
            bytes(needs.working_bytes),
        );
        let candidate = |plan| Candidate::new(plan, memory_bytes, hardware);
        let mut candidates = Vec::from_iter(plans.iter().map(candidate));
        candidates.sort_by(|a, b| a.step_ms.total_cmp(&b.step_ms));
        let (fitting, too_large) =
            (candidates.into_iter()).partition(|candidate| candidate.rank_bytes <= memory_bytes);
        Ok(Self {
            model: smallest.model,
            dtype: &smallest.dtype,
            quantized: smallest.quantized.as_deref(),
            step: smallest.step,
            gpus,
            memory_bytes,
            hardware,
            fitting,
            too_large,
        })
    }
}

impl Candidate {
    fn new(plan: &Plan, memory_bytes: usize, hardware: &Hardware) -> Self {
        let times = hardware.stage_times(plan);
        let of_stages = |part: fn(&Time) -> f64| times.iter().map(part);
        let room = |rank: &RankPlan| {
            let free = memory_bytes.saturating_sub(rank.weight_bytes + rank.working_bytes);
            free.checked_div(rank.position_bytes)
                .map(|own| own.saturating_mul(plan.mapping.attention_dp))
        };
        Self {
            mapping: plan.mapping.clone(),
            step_ms: of_stages(|time| time.total).sum(),
            exchange_ms: of_stages(|time| time.exchanges).sum(),
            slowest_stage_ms: of_stages(|time| time.total).fold(0.0, f64::max),
            rank_bytes: plan.fullest().total_bytes,
            cache_positions: plan.ranks.iter().filter_map(room).min(),
        }
    }
}
