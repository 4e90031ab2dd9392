//! How long a step should take. docs/plan.md states the model.

use std::num::NonZero;
use std::ops::RangeInclusive;

use clap::Args;
use serde::Serialize;
use shardwright::Mapping;
use shardwright_runtime::plan::{Collective, Launch, Plan, RankPlan};

/// What a launch in a CUDA graph takes beyond its work, as measured on an H100.
pub const LAUNCH_MICROSECONDS: f64 = 2.0;

/// The GPU's defaults were measured on an H100. Those of the links are assumptions.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Cost model, for --gpus")]
#[group(requires = "gpus")]
pub struct Hardware {
    /// How fast a GPU reads its memory
    #[arg(long, value_name = "N", default_value = "3110")]
    pub memory_gb_per_s: NonZero<u32>,
    /// How fast a GPU multiplies
    #[arg(long, value_name = "N", default_value = "798")]
    pub tflop_per_s: NonZero<u32>,
    /// GPUs in one machine, which get consecutive ranks
    #[arg(long, value_name = "N", default_value = "8")]
    pub machine_gpus: NonZero<usize>,
    /// What a GPU can send within its machine
    #[arg(long, value_name = "N", default_value = "450")]
    pub link_gb_per_s: NonZero<u32>,
    /// The latency of one hop within a machine, in microseconds
    #[arg(long, value_name = "N", default_value = "3")]
    pub link_us: u32,
    /// What a GPU can send to another machine
    #[arg(long, value_name = "N", default_value = "50")]
    pub network_gb_per_s: NonZero<u32>,
    /// The latency of one hop between machines, in microseconds
    #[arg(long, value_name = "N", default_value = "10")]
    pub network_us: u32,
}

/// In milliseconds.
#[derive(Clone, Copy)]
pub struct Time {
    pub total: f64,
    /// The part of it that collectives, sends and receives take.
    pub exchanges: f64,
}

impl Hardware {
    /// The time of each stage, which is that of its slowest rank.
    pub fn stage_times(&self, plan: &Plan) -> Vec<Time> {
        let slowest = |stage: &[RankPlan]| {
            let times = stage.iter().map(|rank| self.rank_time(rank, &plan.mapping));
            times.max_by(|a, b| a.total.total_cmp(&b.total))
        };
        plan.stages().filter_map(slowest).collect()
    }

    fn rank_time(&self, rank: &RankPlan, mapping: &Mapping) -> Time {
        let (mut work, mut exchanges) = (0.0, 0.0);
        for (launch, times) in rank.launches() {
            work += times as f64 * self.work_seconds(launch);
            for exchange in launch.exchanges() {
                exchanges += times as f64 * self.exchange_seconds(exchange, rank, mapping);
            }
        }
        Time {
            total: (work + exchanges) * 1e3,
            exchanges: exchanges * 1e3,
        }
    }

    fn work_seconds(&self, launch: &Launch) -> f64 {
        let reading = launch.memory_bytes / f64::from(self.memory_gb_per_s.get()) / 1e9;
        let multiplying = launch.flops / f64::from(self.tflop_per_s.get()) / 1e12;
        LAUNCH_MICROSECONDS / 1e6 + reading.max(multiplying)
    }

    fn exchange_seconds(
        &self,
        (collective, bytes, across_groups): (Collective, usize, bool),
        rank: &RankPlan,
        &Mapping {
            tp,
            sp,
            attention_dp,
            ..
        }: &Mapping,
    ) -> f64 {
        let tp_size = tp / attention_dp;
        let (first, partners, stride) = match across_groups {
            true => (
                rank.stage * tp * sp + rank.tp_rank,
                attention_dp * sp,
                tp_size,
            ),
            false => (rank.rank - rank.tp_rank, tp_size, 1),
        };
        let among = first..=first + (partners - 1) * stride;
        let (rounds, others) = ((partners as f64).log2().ceil(), 1.0 - 1.0 / partners as f64);
        let (ranks, hops, share_sent) = match collective {
            Collective::AllReduce => (among, rounds, 2.0 * others),
            Collective::AllGather | Collective::ReduceScatter => (among, rounds, others),
            Collective::AllToAll => (among, 1.0, others),
            Collective::Send => (rank.rank..=rank.rank + tp * sp, 1.0, 1.0),
            // The sender has counted it.
            Collective::Receive => return 0.0,
        };
        let (microseconds, gb_per_s) = self.link(ranks);
        hops * f64::from(microseconds) / 1e6
            + share_sent * bytes as f64 / f64::from(gb_per_s.get()) / 1e9
    }

    /// The latency and the bandwidth of the slowest link among these ranks.
    fn link(&self, ranks: RangeInclusive<usize>) -> (u32, NonZero<u32>) {
        if *ranks.start() / self.machine_gpus == *ranks.end() / self.machine_gpus {
            (self.link_us, self.link_gb_per_s)
        } else {
            (self.network_us, self.network_gb_per_s)
        }
    }
}
