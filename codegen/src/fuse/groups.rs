//! A partition of a body's statements that always stays schedulable: no group waits for itself.
//!
//! Statements are named by their position in the body.

use std::collections::{BTreeSet, HashMap};

use shardwright_dsl::graph::ValueId;

use crate::ir::{self, Body};

pub struct Groups {
    producers: HashMap<ValueId, usize>,
    readers: HashMap<ValueId, Vec<usize>>,
    results: Vec<ValueId>,
    /// The statements that must wait for each: its readers, and the next one with an effect.
    successors: Vec<Vec<usize>>,
    /// The first statement of each statement's group.
    leaders: Vec<usize>,
    /// For a leader, its group in order.
    members: Vec<Vec<usize>>,
}

impl Groups {
    pub fn new(body: &Body) -> Self {
        let count = body.statements.len();
        let mut groups = Groups {
            producers: HashMap::new(),
            readers: HashMap::new(),
            results: body.results.clone(),
            successors: vec![Vec::new(); count],
            leaders: (0..count).collect(),
            members: (0..count).map(|n| vec![n]).collect(),
        };
        let mut last_effect = None;
        for (n, statement) in body.statements.iter().enumerate() {
            for value in ir::reads(std::slice::from_ref(statement)) {
                groups.readers.entry(value).or_default().push(n);
                if let Some(producer) = groups.producer(value) {
                    groups.successors[producer].push(n);
                }
            }
            let may_have_effect = statement.op.effect().is_some()
                || ir::callee(statement).is_some()
                || !statement.bodies.is_empty();
            if may_have_effect && let Some(previous) = last_effect.replace(n) {
                groups.successors[previous].push(n);
            }
            groups
                .producers
                .extend(statement.outputs.iter().map(|&output| (output, n)));
        }
        groups
    }

    /// `None` if the value comes from outside the body.
    pub fn producer(&self, value: ValueId) -> Option<usize> {
        self.producers.get(&value).copied()
    }

    pub fn readers(&self, value: ValueId) -> &[usize] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    /// Whether anything but these statements, which are in order, needs the value.
    pub fn escapes(&self, value: ValueId, inside: &[usize]) -> bool {
        self.results.contains(&value)
            || self
                .readers(value)
                .iter()
                .any(|reader| inside.binary_search(reader).is_err())
    }

    pub fn leader(&self, statement: usize) -> usize {
        self.leaders[statement]
    }

    pub fn members(&self, statement: usize) -> &[usize] {
        &self.members[self.leaders[statement]]
    }

    /// The leaders of the other groups that wait for this one.
    fn waiting(&self, leader: usize) -> impl Iterator<Item = usize> {
        let successors = self.members[leader]
            .iter()
            .flat_map(|&member| &self.successors[member]);
        successors
            .map(|&successor| self.leaders[successor])
            .filter(move |&other| other != leader)
    }

    /// A statement outside these statements' groups that must run after one and before another.
    pub fn between(&self, statements: &[usize]) -> Option<usize> {
        let inside: BTreeSet<_> = statements.iter().map(|&n| self.leaders[n]).collect();
        let mut stack: Vec<_> = inside
            .iter()
            .flat_map(|&leader| self.waiting(leader))
            .filter(|other| !inside.contains(other))
            .collect();
        let mut seen = vec![false; self.leaders.len()];
        while let Some(outsider) = stack.pop() {
            if !std::mem::replace(&mut seen[outsider], true) {
                for next in self.waiting(outsider) {
                    if inside.contains(&next) {
                        return Some(outsider);
                    }
                    stack.push(next);
                }
            }
        }
        None
    }

    /// Unites the statements' groups, unless something must run between them.
    pub fn merge(&mut self, statements: &[usize]) -> bool {
        if self.between(statements).is_some() {
            return false;
        }
        let mut members: Vec<_> = statements
            .iter()
            .flat_map(|&n| std::mem::take(&mut self.members[self.leaders[n]]))
            .collect();
        members.sort_unstable();
        let leader = members[0];
        for &member in &members {
            self.leaders[member] = leader;
        }
        self.members[leader] = members;
        true
    }

    /// The groups, as near to the source's order as their dependencies allow.
    pub fn in_order(&self) -> Vec<Vec<usize>> {
        let leaders = || (0..self.leaders.len()).filter(|&n| self.leaders[n] == n);
        let mut waits = vec![0; self.leaders.len()];
        for next in leaders().flat_map(|leader| self.waiting(leader)) {
            waits[next] += 1;
        }
        let mut ready: BTreeSet<_> = leaders().filter(|&leader| waits[leader] == 0).collect();
        let mut order = Vec::new();
        while let Some(leader) = ready.pop_first() {
            order.push(self.members[leader].clone());
            for next in self.waiting(leader) {
                waits[next] -= 1;
                if waits[next] == 0 {
                    ready.insert(next);
                }
            }
        }
        order
    }
}
