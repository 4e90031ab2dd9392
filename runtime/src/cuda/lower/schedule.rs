//! Orders a record's launches: finds the branches that run side by side, and assigns buffers their memory.
//!
//! Generated code records one branch after another, so two that are independent are neighbours.
//! Neither would go faster beside the other, but each fills the waits between the other's kernels.

use std::ops::Range;

use super::arena::Arena;
use super::{Group, Resource};
use crate::cuda::sys::Target;
use crate::graph::ops::{Effect, Op};
use crate::graph::{BufferId, CacheId, Record};

/// Round figures for an H100. Only their ratios matter.
const BYTES_PER_MICROSECOND: f64 = 3e6;
const FLOPS_PER_MICROSECOND: f64 = 6e8;
/// The microseconds in which a launch uses the GPU for little else, and that a second stream costs.
const LAUNCH: f64 = 2.5;
const FORK: f64 = 4.0;
/// A smaller gain, as a share of the branches' time, is not worth the memory that they hold.
const LEAST_GAIN: f64 = 0.02;
/// The most launches in a branch.
const LONGEST: usize = 16;

pub(crate) struct Schedule<'a> {
    pub groups: Vec<Group<'a>>,
    pub forks: Vec<Fork>,
    pub arena: Arena,
    /// How many operations read each buffer.
    pub readers: Vec<usize>,
}

/// Two runs of groups, of which the second has a stream of its own.
pub(crate) struct Fork {
    pub main: Range<usize>,
    pub side: Range<usize>,
}

impl<'a> Schedule<'a> {
    pub fn new(
        record: &Record,
        groups: Vec<Group<'a>>,
        readers: Vec<usize>,
        target: Target,
    ) -> Self {
        let forks = match target.overlaps {
            true => forks(record, &groups),
            false => Vec::new(),
        };
        let arena = Arena::assign(record, &groups, &forks, &[]);
        Self {
            groups,
            forks,
            arena,
            readers,
        }
    }

    /// Has these buffers outlast the step.
    pub fn keep(&mut self, record: &Record, buffers: &[BufferId]) {
        self.arena = Arena::assign(record, &self.groups, &self.forks, buffers);
    }
}

/// Something that one launch writes and another uses.
#[derive(PartialEq)]
enum Place {
    Buffer(BufferId),
    Cache(CacheId),
    State,
    Workspace,
}

struct Footprint {
    reads: Vec<Place>,
    writes: Vec<Place>,
}

impl Footprint {
    fn of(group: &Group) -> Self {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for op in group.ops {
            reads.extend(op.reads().into_iter().map(Place::Buffer));
            writes.extend(op.writes().into_iter().map(Place::Buffer));
            match op.effect() {
                Effect::None | Effect::Communication => {}
                Effect::ReadsCache(cache) => reads.push(Place::Cache(cache)),
                Effect::WritesCache(cache) => writes.push(Place::Cache(cache)),
                Effect::State => writes.push(Place::State),
            }
        }
        if let Resource::Workspace = group.kernels.resource() {
            writes.push(Place::Workspace);
        }
        Self { reads, writes }
    }

    fn needs(&self, earlier: &Self) -> bool {
        let mut used = self.reads.iter().chain(&self.writes);
        used.any(|place| earlier.writes.contains(place))
    }
}

fn forks(record: &Record, groups: &[Group]) -> Vec<Fork> {
    let footprints = Vec::from_iter(groups.iter().map(Footprint::of));
    // Collectives stay on the main stream, and peers take turns at memory that others write into.
    // What is mostly no launch at all gives a branch nothing to run beside.
    let is_barrier = |at: usize| match groups[at].kernels.resource() {
        Resource::PeerSlot(_) | Resource::Placement => true,
        Resource::None | Resource::Workspace => false,
    };
    let exchanges = |at: usize| {
        groups[at]
            .ops
            .iter()
            .any(|op| op.effect() == Effect::Communication)
    };
    let (mut forks, mut free) = (Vec::new(), 0);
    for cut in 1..groups.len() {
        if cut <= free {
            continue;
        }
        let beside = (cut..groups.len()).take(LONGEST);
        let beside = beside.take_while(|&at| {
            !exchanges(at) && !is_barrier(at) && !footprints[at].needs(&footprints[cut - 1])
        });
        let side = cut..cut + beside.count();
        if side.is_empty() {
            continue;
        }
        let is_independent = |&at: &usize| {
            !is_barrier(at)
                && !side
                    .clone()
                    .any(|later| footprints[later].needs(&footprints[at]))
        };
        let main = cut
            - (free..cut)
                .rev()
                .take(LONGEST)
                .take_while(is_independent)
                .count()..cut;
        if !main.is_empty() && pays(record, [&groups[main.clone()], &groups[side.clone()]]) {
            free = side.end;
            forks.push(Fork { main, side });
        }
    }
    forks
}

/// Whether a branch is under `@overlap`.
pub(crate) fn is_asked(record: &Record, branch: &[Group]) -> bool {
    let ops = branch.iter().flat_map(|group| group.ops);
    ops.flat_map(Op::writes)
        .any(|buffer| record.buffers[buffer].overlaps)
}

fn pays(record: &Record, branches: [&[Group]; 2]) -> bool {
    let busy = branches.map(|branch| {
        let ops = branch.iter().flat_map(|group| group.ops);
        ops.map(|op| microseconds(record, op)).sum::<f64>()
    });
    let [first, second] = [0, 1].map(|n| busy[n] + LAUNCH * branches[n].len() as f64);
    let together = first.max(second).max(busy[0] + busy[1]) + FORK;
    branches.iter().all(|branch| is_asked(record, branch))
        || together < (1.0 - LEAST_GAIN) * (first + second)
}

/// How long an operation would keep the whole GPU busy.
fn microseconds(record: &Record, op: &Op) -> f64 {
    let buffers = [op.reads(), op.writes()].concat().into_iter();
    let moved: usize = buffers.map(|buffer| record.buffers[buffer].bytes()).sum();
    let cost = op.fixed_cost(record);
    ((moved as f64 + cost.weight_bytes(record)) / BYTES_PER_MICROSECOND)
        .max(cost.flops / FLOPS_PER_MICROSECOND)
}
