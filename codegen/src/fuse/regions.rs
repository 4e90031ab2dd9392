//! Grows regions of pointwise and row operations, from each reader back to what it reads.
//!
//! A region runs over one space of axes, and all its reductions are over the same ones. A value
//! with fewer axes than the space is recomputed where it is needed, so it cannot leave the region,
//! unless it is a reduction's result. One input may be all-reduced on the way in.

use shardwright_dsl::graph::{Fusion, Op as Written};
use shardwright_dsl::model::AxisId;

use super::groups::Groups;
use crate::ir::{Body, Op, Program, Statement};
use crate::splits::SplitId;

/// Each pass over a row recomputes what the earlier ones did, so past some length it is better to
/// store a value. These also bound the size of a kernel's text and of its list of operands.
pub const MAX_REDUCTIONS: usize = 8;
pub const MAX_OPERATIONS: usize = 128;

pub fn is_maths(statement: &Statement) -> bool {
    matches!(
        statement.op,
        Op::Written(Written::Math(_) | Written::Reduce(..))
    )
}

/// What a group of statements would run over.
pub struct Region<'a> {
    pub space: &'a [AxisId],
    pub split: Option<SplitId>,
    pub over: &'a [AxisId],
    pub reduces_first: bool,
    reductions: usize,
    operations: usize,
}

impl<'a> Region<'a> {
    pub fn of(program: &'a Program, body: &'a Body, members: &[usize]) -> Self {
        let mut region = Region {
            space: &[],
            split: None,
            over: &[],
            reduces_first: false,
            reductions: 0,
            operations: members.len(),
        };
        for statement in members.iter().map(|&n| &body.statements[n]) {
            let mut widest = statement.outputs[0];
            match &statement.op {
                Op::Written(Written::Reduce(_, over)) => {
                    (region.over, widest) = (over, statement.inputs[0]);
                    region.reductions += 1;
                }
                Op::AllReduce => region.reduces_first = true,
                _ => {}
            }
            if program[widest].ty.axes.len() > region.space.len() {
                region.space = &program[widest].ty.axes;
                region.split = program[widest].split();
            }
        }
        region
    }

    pub fn has_room_for(&self, other: &Region) -> bool {
        self.reductions + other.reductions <= MAX_REDUCTIONS
            && self.operations + other.operations <= MAX_OPERATIONS
    }

    fn agrees_with(&self, other: &Region) -> bool {
        (self.space, self.split) == (other.space, other.split)
            && self.has_room_for(other)
            && (self.over == other.over || self.over.is_empty() || other.over.is_empty())
            && !(self.reduces_first && other.reduces_first)
    }
}

/// Whether the first statement's group makes what the second's all-reduces on the way in.
fn feeds_all_reduce(body: &Body, groups: &Groups, first: usize, second: usize) -> bool {
    let members = groups.members(second).iter().map(|&n| &body.statements[n]);
    members
        .filter(|member| member.op == Op::AllReduce)
        .filter_map(|all_reduce| groups.producer(all_reduce.inputs[0]))
        .any(|producer| groups.leader(producer) == groups.leader(first))
}

pub fn grow(program: &Program, body: &Body, groups: &mut Groups) {
    let statements = &body.statements;
    let may_fuse = |n: usize| is_maths(&statements[n]) && statements[n].origin.fusion.is_allowed();
    let unite = |groups: &mut Groups, a: usize, b: usize| {
        let [first, second] = [a, b].map(|n| Region::of(program, body, groups.members(n)));
        if groups.leader(a) != groups.leader(b)
            && first.agrees_with(&second)
            && !feeds_all_reduce(body, groups, a, b)
            && !feeds_all_reduce(body, groups, b, a)
        {
            groups.merge(&[a, b]);
        }
    };
    for (n, statement) in statements.iter().enumerate().rev() {
        if !may_fuse(n) && statement.op != Op::AllReduce {
            continue;
        }
        let value = statement.outputs[0];
        let mut readers: Vec<_> = groups
            .readers(value)
            .iter()
            .copied()
            .filter(|&reader| may_fuse(reader))
            .collect();
        // A region that the author asked for comes before any other that could take the statement.
        readers.sort_by_key(|&reader| statements[reader].origin.fusion != statement.origin.fusion);
        let is_private = |groups: &Groups, reader| !groups.escapes(value, groups.members(reader));
        for reader in readers {
            let region = Region::of(program, body, groups.members(reader));
            let is_smaller = program[value].ty.axes.len() < region.space.len();
            match &statement.op {
                // It would be computed again for every score.
                _ if is_smaller
                    && program
                        .model
                        .key_axis
                        .is_some_and(|keys| region.space.contains(&keys)) => {}
                Op::Written(Written::Math(_)) if is_smaller => {
                    if groups.members(n) == [n]
                        && region.operations < MAX_OPERATIONS
                        && is_private(groups, reader)
                    {
                        groups.merge(&[n, reader]);
                    }
                }
                Op::AllReduce if !is_private(groups, reader) => {}
                _ => unite(groups, n, reader),
            }
        }
    }
    // Parts of one `@fuse` that do not read each other.
    let mut firsts: Vec<(Fusion, usize)> = Vec::new();
    for n in (0..statements.len()).filter(|&n| may_fuse(n)) {
        let fusion = statements[n].origin.fusion;
        match firsts.iter().find(|(other, _)| *other == fusion) {
            Some(&(_, first)) => unite(groups, first, n),
            None if fusion != Fusion::Automatic => firsts.push((fusion, n)),
            None => {}
        }
    }
}
