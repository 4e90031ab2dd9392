//! One rank's part in tuning the operations of a step.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DEFAULT;
use super::choices::{Choice, Choices, Key};
use super::task::{Listing, Operation, Task};
use crate::core::{Result, Strategy, Tuned};
use crate::exec::Channel;

/// Tactics take turns, so that a drifting clock favours none. The median counts.
const TURNS: usize = 9;
/// A tactic replaces the default if it takes less than this share of its time.
const CLEAR_WIN: f64 = 0.97;

/// What runs operations for the tuner. An error from `fault` or `time` ends the job on every rank.
pub(crate) trait Subject {
    type Trial;

    /// Gets a tactic ready, without the other ranks. Operations inside it go by `choices`.
    fn prepare(&mut self, key: &Key, tactic: &str, choices: &Choices) -> Result<Self::Trial>;

    /// Runs both, and says how the trial's result is wrong, if it is.
    fn fault(&mut self, trial: &Self::Trial, default: &Self::Trial) -> Result<Option<String>>;

    /// Runs it once, and returns the microseconds.
    fn time(&mut self, trial: &Self::Trial) -> Result<f64>;
}

/// Every rank of the job calls this together, each with operations whose keys differ. Without a
/// channel, there is only one.
pub(crate) fn tune(
    subject: &mut impl Subject,
    operations: Vec<Operation>,
    choices: &mut Choices,
    strategy: Strategy,
    channel: Option<&Channel>,
) -> Result<Vec<Tuned>> {
    let with_cached = |it: Operation| {
        let cached = choices.get(&it.key, &it.tactics, it.lockstep.is_some());
        (it, cached.cloned())
    };
    let listing = Listing {
        platform: choices.platform.clone(),
        operations: operations.into_iter().map(with_cached).collect(),
    };
    let listings = match channel {
        Some(channel) => channel.gather(channel.world(), &listing)?,
        None => vec![listing],
    };
    let (rank, mut report) = (channel.map_or(0, |it| it.address), Vec::new());
    for task in Task::all(&listings, strategy) {
        if !task.ranks.contains(&rank) {
            continue;
        }
        let mut warnings = Vec::new();
        let choice = match task.hit {
            Some(choice) => choice.clone(),
            None => {
                let mut round = Round {
                    default: subject.prepare(task.key, DEFAULT, choices)?,
                    subject,
                    choices,
                    task: &task,
                    channel,
                    rank,
                };
                let choice = round.choose(&mut warnings)?;
                choices.set(task.key.clone(), choice.clone())?;
                choice
            }
        };
        report.push(Tuned {
            operation: task.key.operation.clone(),
            shape: task.key.shape.clone(),
            tactic: choice.tactic,
            microseconds: choice.microseconds,
            default_microseconds: choice.default_microseconds,
            was_cached: task.hit.is_some(),
            ranks: task.ranks,
            warnings,
        });
    }
    Ok(report)
}

/// A value, or the warning with which a tactic is dropped.
type Outcome<T> = Result<T, String>;

struct Round<'a, S: Subject> {
    subject: &'a mut S,
    default: S::Trial,
    choices: &'a Choices,
    task: &'a Task<'a>,
    channel: Option<&'a Channel>,
    rank: usize,
}

impl<S: Subject> Round<'_, S> {
    fn choose(&mut self, warnings: &mut Vec<String>) -> Result<Choice> {
        let own = self.measure()?;
        let (all, mut times) = (self.gather(own)?, Vec::new());
        for tactic in 0..self.task.tactics.len() {
            let outcomes = all.iter().filter_map(|outcomes| outcomes[tactic].clone());
            match outcomes.collect::<Outcome<Vec<f64>>>() {
                Ok(all) => times.push((tactic, all.into_iter().fold(f64::INFINITY, f64::min))),
                Err(warning) => warnings.push(warning),
            }
        }
        for &(tactic, microseconds) in &times {
            let (shape, tactic) = (&self.task.key.shape, self.task.tactics[tactic]);
            tracing::debug!(shape, tactic, microseconds, "timed");
        }
        let (default, mut winner) = (times[0].1, times[0]);
        times.retain(|&(_, time)| time < CLEAR_WIN * default);
        times.sort_by(|a, b| a.1.total_cmp(&b.1));
        for candidate in times {
            // The ranks that did not time it have not yet seen it work.
            let failure = match self.task.is_timed_by(candidate.0, self.rank) {
                true => None,
                false => self.checked(candidate.0)?.err(),
            };
            let Some(warning) = self.gather(failure)?.into_iter().flatten().next() else {
                winner = candidate;
                break;
            };
            warnings.push(warning);
        }
        let rounded = |microseconds: f64| (microseconds * 100.0).ceil() / 100.0;
        Ok(Choice {
            tactic: self.task.tactics[winner.0].into(),
            microseconds: rounded(winner.1),
            default_microseconds: rounded(default),
            lockstep: self.task.lockstep,
        })
    }

    /// The time of each tactic that falls to this rank.
    fn measure(&mut self) -> Result<Vec<Option<Outcome<f64>>>> {
        let (task, rank) = (self.task, self.rank);
        let (mut outcomes, mut runs) = (vec![None; task.tactics.len()], Vec::new());
        for tactic in (0..task.tactics.len()).filter(|&tactic| task.is_timed_by(tactic, rank)) {
            match (tactic > 0).then(|| self.checked(tactic)).transpose()? {
                Some(Err(warning)) => outcomes[tactic] = Some(Err(warning)),
                trial => runs.push((tactic, trial.and_then(Outcome::ok), Vec::new())),
            }
        }
        for _ in 0..TURNS {
            for (_, trial, times) in &mut runs {
                self.in_step(None)?;
                times.push(self.subject.time(trial.as_ref().unwrap_or(&self.default))?);
            }
        }
        for (tactic, _, mut times) in runs {
            times.sort_by(f64::total_cmp);
            outcomes[tactic] = Some(Ok(times[TURNS / 2]));
        }
        Ok(outcomes)
    }

    /// The tactic, once it has given the default's result.
    fn checked(&mut self, tactic: usize) -> Result<Outcome<S::Trial>> {
        let (name, rank) = (self.task.tactics[tactic], self.rank);
        let warning = |cause| format!("`{name}` is dropped, since on rank {rank} {cause}");
        let trial = (self.subject.prepare(self.task.key, name, self.choices))
            .map_err(|error| warning(format!("it fails: {error}")));
        let trial = match (self.in_step(trial.as_ref().err().cloned())?, trial) {
            (Some(warning), _) | (None, Err(warning)) => return Ok(Err(warning)),
            (None, Ok(trial)) => trial,
        };
        let fault = self.subject.fault(&trial, &self.default)?;
        Ok(self.in_step(fault.map(warning))?.map_or(Ok(trial), Err))
    }

    /// In lockstep, waits for its group of ranks, and makes any member's failure everyone's.
    fn in_step(&self, failure: Option<String>) -> Result<Option<String>> {
        match self.task.lockstep {
            true => Ok(self.gather(failure)?.into_iter().flatten().next()),
            false => Ok(failure),
        }
    }

    fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        match self.channel {
            Some(channel) => channel.gather(self.task.ranks.iter().copied(), &own),
            None => Ok(vec![own]),
        }
    }
}
