//! Turns placed operations into launches: a kernel's source, its grid and its arguments.
//!
//! Widths and strides are compiled into a kernel. Nothing here needs a GPU.

mod arrange;
mod attention;
mod chores;
mod custom;
mod experts;
mod flash;
mod hopper_flash;
mod latent;
mod launch;
mod offers;
mod peers;
mod product;
mod quantize;
mod recurrent;
mod region;
mod sample;
mod source;
mod tactics;
mod target;
mod tiled;
mod turn;
mod wgmma;

use std::ops::Range;

pub(crate) use self::attention::scratch_bytes;
pub(crate) use self::chores::{begin, stamp, sweep};
pub(crate) use self::experts::has_few_rows;
pub(crate) use self::launch::{KernelLaunch, Launch, Run};
pub(crate) use self::peers::{MOST_PEERS, PATIENCE_SECONDS, PeerMemory};
pub(crate) use self::product::{MOST_TOKENS, Staging, suits_scaled_gemm};
pub(crate) use self::region::region_lanes;
pub(crate) use self::sample::TALLY_BYTES;
use self::source::files;
pub(crate) use self::source::{Source, kernels_digest};
pub(crate) use self::tactics::{Kind, Offer, Picks, Tactic};
pub(crate) use self::target::{Target, one_shot_bytes};
pub(crate) use self::tiled::suits_tiles;
use crate::core::{MAX_STEP_TOKENS, Result};
use crate::cuda::driver::Address;
use crate::cuda::placement::{Form, Group};
use crate::cuda::profile::OPENING_STAMPS;
use crate::cuda::schedule::{Fork, Schedule};
use crate::cuda::step::Shape;
use crate::cuda::tensor_map::{Dimension, TensorMap};
use crate::graph::ops::{AllToAll, Op};
use crate::graph::{BufferId, Matrix, Record};

const THREADS: usize = 256;
/// The threads that start a wgmma together.
const TEAM_THREADS: usize = 128;
/// Elements that a thread reads at once, where every row starts on a multiple of them.
pub(crate) const VECTOR_LANES: usize = 8;
/// Kept free of a block's shared memory for the small arrays that kernels declare themselves.
const STATIC_SHARED_BYTES: usize = 4096;

/// Where the back end keeps things.
#[derive(Default)]
pub(crate) struct Addresses {
    pub slabs: Vec<Address>,
    /// Keys and values.
    pub caches: Vec<[Address; 2]>,
    pub arena: Address,
    pub step: Address,
    /// Of each convolution and scan, slot by slot.
    pub states: Vec<Address>,
    /// What a step keeps for a draft.
    pub kept: Address,
    /// For merging the splits of attention.
    pub partials: Address,
    pub counters: Address,
    pub tallies: Address,
    /// Host memory for the drawn tokens.
    pub winners: Address,
    pub peers: PeerMemory,
}

#[derive(Clone, Copy)]
pub(crate) struct Lowering<'a> {
    pub record: &'a Record,
    pub shape: Shape,
    pub target: Target,
    pub schedule: &'a Schedule<'a>,
    pub addresses: &'a Addresses,
    pub share: usize,
    /// In a step that is profiled, where the times go; see `profile.rs`.
    pub stamps: Option<Address>,
    /// Of the group that is being lowered.
    pub tactic: Tactic,
}

impl Lowering<'_> {
    /// The whole step, sampling included.
    pub fn launches(&self, picks: &Picks) -> Result<Vec<Launch>> {
        let Schedule { groups, forks, .. } = self.schedule;
        let opening = (0..OPENING_STAMPS).filter_map(|index| self.stamp(index));
        let (mut launches, mut at) = (Vec::from_iter(opening), 0);
        for fork in forks {
            launches.extend(self.launch_each(at..fork.main.start, picks)?);
            launches.extend(self.launch_fork(fork, picks)?);
            at = fork.side.end;
        }
        launches.extend(self.launch_each(at..groups.len(), picks)?);
        let turns = groups
            .iter()
            .filter(|group| matches!(group.form, Form::BetweenPeers(_)));
        if turns.count() % 2 == 1 {
            // The next step starts on slot 0 again.
            launches.push(Launch::Kernel(self.addresses.peers.meeting()));
        }
        if let Some(logits) = self.record.logits
            && logits.rows.rows > 0
            && logits.are_reported_by(self.share)
        {
            launches.extend(self.sample(logits).map(Launch::Kernel));
            launches.extend(self.stamp(OPENING_STAMPS + groups.len()));
        }
        Ok(launches)
    }

    pub fn launches_of(&self, offer: &Offer, picks: &Picks) -> Result<Vec<Launch>> {
        let is_offered =
            |fork: &&Fork| offer.kind == Kind::Fork && fork.main.start == offer.groups[0];
        match self.schedule.forks.iter().find(is_offered) {
            Some(fork) => self.launch_fork(fork, picks),
            None => self.launch_each(offer.groups.iter().copied(), picks),
        }
    }

    pub fn run(&self, matrix: Matrix) -> Run {
        Run {
            address: self.address(matrix),
            len: matrix.elements(),
            dtype: self.record.dtype(matrix),
        }
    }

    pub fn address(&self, matrix: Matrix) -> Address {
        self.buffer(matrix.buffer) + (matrix.offset * self.record.dtype(matrix).size()) as u64
    }

    fn launch_fork(&self, fork: &Fork, picks: &Picks) -> Result<Vec<Launch>> {
        if picks.undoes(fork) {
            return self.launch_each(fork.main.start..fork.side.end, picks);
        }
        let mut launches = vec![Launch::Fork(self.launch_each(fork.side.clone(), picks)?)];
        launches.extend(self.launch_each(fork.main.clone(), picks)?);
        launches.push(Launch::Join);
        Ok(launches)
    }

    fn launch_each(
        &self,
        groups: impl Iterator<Item = usize>,
        picks: &Picks,
    ) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        for at in groups {
            let tactic = picks.of_group(at);
            let own = Self { tactic, ..*self }.launch(&self.schedule.groups[at])?;
            let stamp = self.stamp(OPENING_STAMPS + at).filter(|_| !own.is_empty());
            launches.extend(own.into_iter().chain(stamp));
        }
        Ok(launches)
    }

    fn stamp(&self, index: usize) -> Option<Launch> {
        Some(Launch::Kernel(stamp(self.stamps?, index)))
    }

    fn launch(&self, group: &Group) -> Result<Vec<Launch>> {
        let at = self.shape.layout();
        let several = |kernels: Vec<_>| Ok(kernels.into_iter().map(Launch::Kernel).collect());
        let asks_library = matches!(self.tactic, Tactic::Library(_));
        let kernel = match group.form {
            Form::BetweenPeers(ref turn) => return Ok(self.between_peers(turn)),
            Form::Alone(Op::Product(product)) if matches!(self.tactic, Tactic::Tiles(_)) => {
                self.unrouted(product, None)
            }
            Form::Alone(Op::Product(product)) => return Ok(self.by_library(product, None)),
            Form::Batches(product) if asks_library => return Ok(self.by_library(product, None)),
            Form::Stream {
                product, epilogue, ..
            } if asks_library => return Ok(self.by_library(product, epilogue)),
            Form::Tiled(product, epilogue) => return Ok(self.tiled_or_library(product, epilogue)),
            Form::Gelu(product, gelu) => return Ok(self.by_library(product, Some(gelu))),
            Form::Quantized(region, quantize) => self.quantized(region, quantize),
            Form::Packed(product, epilogue) => self.unrouted(product, epilogue),
            Form::Turned(region, turn) => self.turned(region, turn),
            Form::Alone(Op::Turn(turn)) => self.turn(turn),
            Form::Alone(Op::AttendAll(attend)) => return Ok(vec![self.unmasked(attend)?]),
            Form::Alone(Op::Given(_)) => return Ok(Vec::new()),
            Form::Alone(op @ Op::Stack { .. }) if self.schedule.arena.spares(op) => {
                return Ok(Vec::new());
            }
            Form::Alone(Op::Stack { parts, out }) => return several(self.stack(parts, *out)),
            Form::Alone(Op::AllToAll(all)) => {
                let [sends, receives] = [&all.sends, &all.receives]
                    .map(|runs| runs.iter().map(|&run| self.run(run)).collect());
                return Ok(vec![Launch::AllToAll(AllToAll { sends, receives })]);
            }
            Form::Stream {
                prologue,
                product,
                epilogue,
            } => self.stream(prologue, product, epilogue, None),
            Form::Decode(store, attend) => self.decode(store, attend)?,
            Form::Convolutions(ref parts) => {
                return several(parts.iter().map(|&part| self.convolve(part)).collect());
            }
            Form::Recurrence(ref step) => self.recur(step),
            Form::Alone(Op::Scan(scan)) => self.scan(scan),
            Form::Batches(product) => self.unrouted(product, None),
            Form::Experts {
                product,
                epilogue,
                follows_experts,
            } => self.experts(product, epilogue, follows_experts),
            Form::Alone(Op::Experts(_) | Op::Convolve(_) | Op::Quantize(_)) => {
                unreachable!("it has a form of its own")
            }
            Form::Alone(&Op::Dispatch { gates, routing }) => self.dispatch(gates, routing),
            Form::Alone(Op::Attend(attend)) => match attend.absorbed {
                Some(absorbed) => return several(self.latent(attend, absorbed)?),
                None => self.flash(attend)?,
            },
            Form::Alone(&Op::Recall {
                cache,
                keys,
                values,
            }) => return several(self.recall(cache, [keys, values])),
            Form::Alone(Op::AttendRecalled(attend)) => self.flash_recalled(attend)?,
            Form::Alone(&Op::Keep(rows)) => return several(self.copy(rows, self.addresses.kept)),
            Form::Alone(&Op::Resume(out)) => {
                let kept = 0..MAX_STEP_TOKENS as i64;
                self.gather(
                    (self.addresses.kept, None),
                    kept,
                    [0, out.width],
                    at.state_rows,
                    out,
                )
            }
            Form::Alone(Op::Rotate(rotation)) => self.store(Some(rotation), None),
            Form::Alone(Op::Store(store)) => self.store(store.rotation.as_ref(), Some(store)),
            Form::Alone(Op::Custom(custom)) => self.custom(custom)?,
            Form::Alone(Op::Fused(region)) => self.region(region),
            Form::Alone(&Op::Embed {
                table,
                first_id,
                position_offset,
                out,
            }) => {
                let slab = &self.record.slabs[table];
                let first = first_id as i64 - position_offset.unwrap_or(0) as i64;
                let held = first..first + slab.rows() as i64;
                self.gather(
                    (self.addresses.slabs[table], None),
                    held,
                    [0, slab.pitch],
                    position_offset.map_or(at.ids, |_| at.positions),
                    out,
                )
            }
            Form::Alone(&Op::Select { x, out }) => self.gather(
                (self.address(x), None),
                0..x.rows as i64,
                [x.offset, x.pitch],
                at.wanted,
                out,
            ),
            Form::Alone(Op::Arrange(arrange)) => {
                return several(self.arrange(arrange, self.address(arrange.out)));
            }
            Form::Alone(Op::Exchange(exchange)) => {
                let run = |matrix| self.run(matrix);
                return Ok(vec![Launch::Nccl(exchange.map(run, run))]);
            }
        };
        Ok(vec![Launch::Kernel(kernel)])
    }

    /// A table with a `scale` holds FP8.
    fn gather(
        &self,
        (table, scale): (Address, Option<f32>),
        held: Range<i64>,
        [offset, pitch]: [usize; 2],
        indices: usize,
        out: Matrix,
    ) -> KernelLaunch {
        let source = Source::new("gather", files!["gather.cu"])
            .dtype("T", self.record.dtype(out))
            .cached("Element", scale.is_some())
            .int("WIDTH", out.width)
            .int("PITCH", pitch)
            .int("LANES", lanes([offset, pitch, out.width]));
        let arguments = [
            table,
            self.step(indices),
            held.start as u64,
            (held.end - held.start) as u64,
            self.address(out),
            scale.unwrap_or(1.0).to_bits().into(),
        ];
        KernelLaunch::new(source, out.rows, THREADS, &arguments)
    }

    /// For copying boxes of so many rows.
    fn map(&self, matrix: Matrix, in_box: usize) -> TensorMap {
        let (size, stride) = (matrix.rows, matrix.pitch);
        TensorMap {
            address: self.address(matrix),
            width: matrix.width,
            dimensions: vec![Dimension {
                size,
                stride,
                in_box,
            }],
        }
    }

    fn buffer(&self, buffer: BufferId) -> Address {
        match self.schedule.arena.slots[buffer] {
            Some(slot) => self.addresses.peers.slot(slot),
            None => self.addresses.arena + self.schedule.arena.offsets[buffer] as u64,
        }
    }

    /// A list in the step's description.
    fn step(&self, word: usize) -> Address {
        self.addresses.step + (word * size_of::<u32>()) as u64
    }
}

/// How many elements can be read at once, given every offset, pitch and width involved.
fn lanes(counts: impl IntoIterator<Item = usize>) -> usize {
    if counts.into_iter().all(|count| count % VECTOR_LANES == 0) {
        VECTOR_LANES
    } else {
        1
    }
}
