//! Who tunes what with whom. Every rank works this out alike, from what all of them offer.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::choices::{Choice, Key, Platform};
use crate::core::Strategy;

/// Something that one rank can run in several ways.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Operation {
    pub key: Key,
    /// They start with [`super::DEFAULT`].
    pub tactics: Vec<String>,
    pub hint: Option<Strategy>,
    /// If it holds a collective, the ranks that take part in that.
    pub lockstep: Option<Range<usize>>,
    /// More than that of any operation inside it, which is so tuned first.
    pub depth: usize,
}

/// A rank's operations, each with what its cache says.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Listing {
    pub platform: Platform,
    pub operations: Vec<(Operation, Option<Choice>)>,
}

/// An operation, and the ranks that will come to one choice for it.
pub(super) struct Task<'a> {
    pub key: &'a Key,
    pub ranks: Vec<usize>,
    /// Those that all of them have.
    pub tactics: Vec<&'a str>,
    pub lockstep: bool,
    /// What every member's cache says, if they say the same.
    pub hit: Option<&'a Choice>,
    strategy: Strategy,
    /// How many tactics earlier tasks have dealt out, so that short lists reach every rank.
    dealt: usize,
}

type Member<'a> = (usize, &'a Operation, Option<&'a Choice>);

impl<'a> Task<'a> {
    /// In the order in which every rank takes them, so that none waits in a circle.
    pub fn all(listings: &'a [Listing], usual: Strategy) -> Vec<Self> {
        let mut alike = BTreeMap::<_, Vec<Member>>::new();
        for (rank, listing) in listings.iter().enumerate() {
            for (operation, cached) in &listing.operations {
                // The ranks of a collective stay together even if their devices differ.
                let circle = match &operation.lockstep {
                    Some(group) => (Some(group.start), None),
                    None => (None, Some(&listing.platform)),
                };
                let members = alike.entry((operation.depth, &operation.key, circle));
                members
                    .or_default()
                    .push((rank, operation, cached.as_ref()));
            }
        }
        let (mut tasks, mut dealt) = (Vec::new(), 0);
        for members in alike.values() {
            let hint = members.iter().filter_map(|member| member.1.hint).max();
            let (strategy, size) = match (&members[0].1.lockstep, hint.unwrap_or(usual)) {
                (Some(group), _) if group.len() != members.len() => continue,
                (Some(_), _) => (Strategy::Merge, members.len()),
                (None, Strategy::Independent) => (Strategy::Independent, 1),
                (None, strategy) => (strategy, members.len()),
            };
            for ranks in members.chunks(size) {
                let task = Self::new(ranks, strategy, dealt);
                if strategy == Strategy::Parallel && task.hit.is_none() {
                    dealt += task.tactics.len();
                }
                tasks.push(task);
            }
        }
        tasks
    }

    fn new(ranks: &[Member<'a>], strategy: Strategy, dealt: usize) -> Self {
        let (_, first, cached) = ranks[0];
        let is_common = |tactic: &&String| ranks.iter().all(|it| it.1.tactics.contains(tactic));
        let is_shared = |choice: &&Choice| {
            (ranks.iter()).all(|it| it.2.is_some_and(|other| other.tactic == choice.tactic))
        };
        let tactics = first.tactics.iter().filter(is_common);
        Self {
            key: &first.key,
            ranks: ranks.iter().map(|member| member.0).collect(),
            tactics: tactics.map(String::as_str).collect(),
            lockstep: first.lockstep.is_some(),
            hit: cached.filter(is_shared),
            strategy,
            dealt,
        }
    }

    pub fn is_timed_by(&self, tactic: usize, rank: usize) -> bool {
        match self.strategy {
            Strategy::Independent | Strategy::Merge => true,
            Strategy::Broadcast => rank == self.ranks[0],
            Strategy::Parallel => rank == self.ranks[(self.dealt + tactic) % self.ranks.len()],
        }
    }
}
