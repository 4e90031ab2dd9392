//! Ranks are threads, and the clock is a script.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::*;
use crate::core::tuning::Strategy::{self, Broadcast, Independent, Merge, Parallel};
use crate::core::{Error, Tuned};
use crate::exec::Channel;

const STRATEGIES: [Strategy; 4] = [Independent, Broadcast, Merge, Parallel];
/// In place of a time.
const FAILS: f64 = -1.0;
const WRONG: f64 = -2.0;
const CRASHES: f64 = -3.0;

/// An operation, and the time of each tactic. They are named `default`, `1`, `2` and so on.
type Scripted = (Operation, Vec<f64>);

fn scripted(shape: &str, times: &[f64]) -> Scripted {
    let others = (1..times.len()).map(|tactic| tactic.to_string());
    let operation = Operation {
        key: Key {
            operation: "matmul".into(),
            shape: shape.into(),
        },
        tactics: [DEFAULT.into()].into_iter().chain(others).collect(),
        hint: None,
        lockstep: None,
        depth: 0,
    };
    (operation, times.to_vec())
}

fn collective(group: std::ops::Range<usize>, times: &[f64]) -> Scripted {
    let (mut operation, times) = scripted("sum", times);
    operation.lockstep = Some(group);
    (operation, times)
}

struct Script {
    operations: Vec<Scripted>,
    channel: Channel,
    /// Each as `shape/tactic`.
    timed: BTreeSet<String>,
}

struct Trial {
    name: String,
    time: f64,
    lockstep: Option<std::ops::Range<usize>>,
}

impl Script {
    /// A collective ends only if the whole group makes the same one.
    fn run(&self, trial: &Trial) -> Result<f64> {
        if let Some(group) = trial.lockstep.clone() {
            let all = self.channel.gather(group, &trial.name)?;
            assert!(all.iter().all(|name| *name == trial.name));
        }
        match trial.time {
            CRASHES => Err(Error::Device("the device is lost".into())),
            time => Ok(time),
        }
    }
}

impl Subject for Script {
    type Trial = Trial;

    /// A nested operation's first tactic also takes the time of what was chosen inside it.
    fn prepare(&mut self, key: &Key, tactic: &str, choices: &Choices) -> Result<Trial> {
        let (operation, times) = self.operations.iter().find(|it| it.0.key == *key).unwrap();
        let time = times[tactic.parse().unwrap_or(0)];
        let inside = self.operations.iter().map(|it| &it.0);
        let inside = inside.filter(|it| it.depth < operation.depth && tactic == "1");
        let chosen = inside.map(|it| choices.get(&it.key, &it.tactics, false).unwrap());
        let trial = Trial {
            name: format!("{}/{tactic}", key.shape),
            time: time + chosen.map(|choice| choice.microseconds).sum::<f64>(),
            lockstep: operation.lockstep.clone(),
        };
        (time != FAILS)
            .then_some(trial)
            .ok_or(Error::Device("no room".into()))
    }

    fn fault(&mut self, trial: &Trial, default: &Trial) -> Result<Option<String>> {
        let (time, _) = (self.run(trial)?, self.run(default)?);
        Ok((time == WRONG).then(|| "its result is wrong".into()))
    }

    fn time(&mut self, trial: &Trial) -> Result<f64> {
        let is_first = self.timed.insert(trial.name.clone());
        Ok(self.run(trial)? + if is_first { 1e3 } else { 0.0 })
    }
}

#[derive(Debug)]
struct Seen {
    timed: Vec<String>,
    report: Vec<Tuned>,
}

fn choices(device: &str, file: Option<&Path>) -> Choices {
    let platform = Platform {
        device: device.into(),
        ..Platform::default()
    };
    let mut choices = Choices::new(platform, file.map(Path::to_owned));
    choices.read();
    choices
}

/// Panics if any rank hangs.
fn on_ranks<I: Send + 'static, T: Send + 'static>(
    inputs: Vec<I>,
    work: impl Fn(I, &Channel) -> Result<T> + Copy + Send + 'static,
) -> Vec<Result<T>> {
    let start = |(channel, input): (Channel, I)| {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            sender.send(work(input, &channel).inspect_err(|error| channel.fail(error)))
        });
        receiver
    };
    let channels = Channel::of_threads(inputs.len());
    let running = Vec::from_iter(channels.into_iter().zip(inputs).map(start));
    let end = |rank: mpsc::Receiver<_>| rank.recv_timeout(Duration::from_secs(30)).unwrap();
    running.into_iter().map(end).collect()
}

fn try_tuning(strategy: Strategy, ranks: Vec<(Vec<Scripted>, Choices)>) -> Vec<Result<Seen>> {
    on_ranks(ranks, move |(operations, mut choices), channel| {
        let listed = operations.iter().map(|it| it.0.clone()).collect();
        let mut script = Script {
            operations,
            channel: channel.clone(),
            timed: BTreeSet::new(),
        };
        let report = tune(&mut script, listed, &mut choices, strategy, Some(channel))?;
        let timed = script.timed.into_iter().collect();
        Ok(Seen { timed, report })
    })
}

fn tuning_with(strategy: Strategy, ranks: Vec<(Vec<Scripted>, Choices)>) -> Vec<Seen> {
    let outcomes = try_tuning(strategy, ranks).into_iter();
    outcomes.map(Result::unwrap).collect()
}

fn tuning(strategy: Strategy, ranks: impl IntoIterator<Item = Vec<Scripted>>) -> Vec<Seen> {
    let ranks = ranks.into_iter().map(|it| (it, Choices::default()));
    tuning_with(strategy, ranks.collect())
}

fn one_each(times: &[&[f64]]) -> Vec<Vec<Scripted>> {
    times.iter().map(|it| vec![scripted("a", it)]).collect()
}

fn timed(seen: &[Seen]) -> Vec<String> {
    seen.iter().map(|rank| rank.timed.join(" ")).collect()
}

fn chosen(seen: &[Seen]) -> Vec<String> {
    let tactics = |rank: &Seen| Vec::from_iter(rank.report.iter().map(|it| &*it.tactic)).join(" ");
    seen.iter().map(tactics).collect()
}

const DISAGREEING: [&[f64]; 3] = [&[10.0, 8.0, 9.0], &[10.0, 9.0, 5.0], &[10.0, 11.0, 12.0]];
const ALL: &str = "a/1 a/2 a/default";

#[test]
fn independent_ranks_time_everything_and_choose_for_themselves() {
    let seen = tuning(Independent, one_each(&DISAGREEING));
    assert_eq!(timed(&seen), [ALL; 3]);
    assert_eq!(chosen(&seen), ["1", "2", "default"]);
}

#[test]
fn in_a_broadcast_the_first_rank_times_and_chooses() {
    let seen = tuning(Broadcast, one_each(&DISAGREEING));
    assert_eq!(timed(&seen), [ALL, "", ""]);
    assert_eq!(chosen(&seen), ["1"; 3]);
}

#[test]
fn in_a_merge_the_least_time_of_any_rank_wins() {
    let seen = tuning(Merge, one_each(&DISAGREEING));
    assert_eq!(timed(&seen), [ALL; 3]);
    assert_eq!(chosen(&seen), ["2"; 3]);
    let tuned = &seen[2].report[0];
    assert_eq!(
        (tuned.microseconds, tuned.default_microseconds),
        (5.0, 10.0)
    );
    assert_eq!(tuned.ranks, [0, 1, 2]);
}

#[test]
fn four_ranks_in_parallel_time_a_quarter_each_and_find_the_winner_of_a_merge() {
    let ranks = || one_each(&[&[9.0, 8.0, 7.0, 9.0, 6.0, 8.0, 4.0, 5.0][..]; 4]);
    let seen = tuning(Parallel, ranks());
    assert_eq!(
        timed(&seen),
        ["a/4 a/default", "a/1 a/5", "a/2 a/6", "a/3 a/7"]
    );
    assert_eq!(chosen(&seen), ["6"; 4]);
    assert_eq!(seen[0].report, tuning(Merge, ranks())[0].report);
}

#[test]
fn short_lists_of_tactics_reach_every_rank() {
    let operations = vec![scripted("a", &[2.0, 1.0]), scripted("b", &[1.0, 2.0])];
    let seen = tuning(Parallel, vec![operations; 5]);
    assert_eq!(timed(&seen), ["a/default", "a/1", "b/default", "b/1", ""]);
    assert_eq!(chosen(&seen), ["1 default"; 5]);
}

#[test]
fn the_default_stays_unless_it_is_clearly_beaten() {
    let seen = tuning(Independent, one_each(&[&[100.0, 98.0], &[100.0, 96.0]]));
    assert_eq!(chosen(&seen), ["default", "1"]);
}

#[test]
fn a_hint_overrides_the_strategy_for_its_operation() {
    let mut operations = vec![scripted("a", &[2.0, 1.0]), scripted("b", &[2.0, 1.0])];
    operations[1].0.hint = Some(Broadcast);
    let seen = tuning(Independent, vec![operations; 2]);
    assert_eq!(
        timed(&seen),
        ["a/1 a/default b/1 b/default", "a/1 a/default"]
    );
}

#[test]
fn uneven_ranks_and_stages_work_with_those_that_have_their_shapes() {
    let (wide, narrow) = (
        scripted("wide", &[2.0, 1.0]),
        scripted("narrow", &[1.0, 2.0]),
    );
    let head = scripted("head", &[3.0, 2.0, 1.0]);
    let ranks = [
        vec![wide.clone(), collective(0..2, &[2.0, 1.0])],
        vec![collective(0..2, &[2.0, 1.0]), narrow.clone()],
        vec![head.clone(), wide, collective(2..4, &[1.0, 2.0])],
        vec![narrow, collective(2..4, &[1.0, 2.0]), head],
        vec![],
    ];
    for strategy in STRATEGIES {
        let expected = ["1 1", "default 1", "2 default 1", "2 default default", ""];
        assert_eq!(chosen(&tuning(strategy, ranks.clone())), expected);
    }
    let seen = tuning(Broadcast, ranks);
    assert_eq!(timed(&seen)[3], "sum/1 sum/default");
    assert_eq!(seen[0].report[1].ranks, [0, 2]);
}

#[test]
fn other_devices_tune_apart_but_for_collectives() {
    let rank = |device, times: [f64; 2]| {
        let operations = vec![scripted("a", &times), collective(0..2, &times)];
        (operations, choices(device, None))
    };
    let ranks = vec![rank("one", [3.0, 1.0]), rank("other", [2.0, 3.0])];
    assert_eq!(chosen(&tuning_with(Merge, ranks)), ["1 1", "default 1"]);
}

#[test]
fn a_nested_operation_is_timed_with_what_was_chosen_inside_it() {
    for strategy in STRATEGIES {
        let mut outer = scripted("a", &[8.0, 1.0]);
        outer.0.depth = 1;
        let seen = tuning(strategy, vec![vec![outer, scripted("b", &[10.0, 4.0])]; 3]);
        assert_eq!(chosen(&seen), ["1 1"; 3]);
        assert_eq!(seen[2].report[1].microseconds, 5.0);
    }
}

#[test]
fn a_collective_is_tuned_in_lockstep_whatever_the_strategy() {
    for strategy in STRATEGIES {
        let seen = tuning(strategy, DISAGREEING.map(|it| vec![collective(0..3, it)]));
        assert_eq!(timed(&seen), ["sum/1 sum/2 sum/default"; 3]);
        assert_eq!(chosen(&seen), ["2"; 3]);
    }
}

#[test]
fn ranks_agree_on_the_candidates() {
    let longer = vec![collective(0..2, &[3.0, 2.0, 1.0])];
    let seen = tuning(Merge, [longer.clone(), vec![collective(0..2, &[3.0, 2.0])]]);
    assert_eq!(chosen(&seen), ["1"; 2]);
    assert_eq!(chosen(&tuning(Merge, [longer, vec![]])), [""; 2]);
}

#[test]
fn a_tactic_that_is_bad_on_one_rank_is_dropped_by_its_team_with_a_warning() {
    let causes = [(FAILS, "it fails: no room"), (WRONG, "its result is wrong")];
    for (strategy, (bad, cause)) in itertools::iproduct!(STRATEGIES, causes) {
        let times: [&[f64]; 3] = [&[9.0, 1.0, 5.0], &[9.0, 1.0, 5.0], &[9.0, bad, 5.0]];
        let alone = tuning(strategy, one_each(&times));
        let others = if strategy == Independent { "1" } else { "2" };
        assert_eq!(chosen(&alone), [others, others, "2"]);
        let together = tuning(strategy, times.map(|it| vec![collective(0..3, it)]));
        assert_eq!(chosen(&together), ["2"; 3]);
        for rank in [&alone[2], &together[0]] {
            let warning = format!("`1` is dropped, since on rank 2 {cause}");
            assert_eq!(rank.report[0].warnings, [warning]);
        }
    }
}

#[test]
fn a_lost_device_stops_every_rank_with_its_cause() {
    let rank = |time| (vec![collective(0..2, &[2.0, time])], Choices::default());
    for outcome in try_tuning(Merge, vec![rank(1.0), rank(CRASHES)]) {
        assert!(
            outcome
                .unwrap_err()
                .to_string()
                .contains("the device is lost")
        );
    }
}

#[test]
fn a_cache_serves_any_rank_of_the_same_platform_until_it_is_stale() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tuning.jsonl");
    let run = |ranks, device, times: &[f64]| {
        let rank = |_| (vec![scripted("a", times)], choices(device, Some(&file)));
        tuning_with(Parallel, (0..ranks).map(rank).collect())
    };
    run(1, "one", &[3.0, 2.0, 1.0]);
    let seen = run(3, "one", &[3.0, 2.0, 9.0]);
    assert_eq!(timed(&seen), [""; 3]);
    assert_eq!(chosen(&seen), ["2"; 3]);
    assert!(seen[1].report[0].was_cached);
    assert_eq!(timed(&run(1, "other", &[3.0, 2.0, 1.0])), [ALL]);
    assert_eq!(chosen(&run(1, "one", &[3.0, 2.0])), ["1"]);
}

#[test]
fn caches_that_differ_are_a_miss_for_the_whole_team() {
    let both = |times: &[f64]| vec![scripted("a", times), collective(0..2, times)];
    for strategy in STRATEGIES {
        let folder = tempfile::tempdir().unwrap();
        let run = |files: [&str; 2], times: &[f64]| {
            let rank = |file| (both(times), choices("", Some(&folder.path().join(file))));
            tuning_with(strategy, files.map(rank).into())
        };
        run(["first", "first"], &[3.0, 1.0, 2.0]);
        run(["second", "second"], &[3.0, 2.0, 1.0]);
        for other in ["second", "none"] {
            std::fs::copy(folder.path().join("first"), folder.path().join("copy")).unwrap();
            let seen = run(["copy", other], &[1.0, 2.0, 3.0]);
            let own = if strategy == Independent {
                "1"
            } else {
                "default"
            };
            assert_eq!(chosen(&seen)[0], format!("{own} default"));
            assert_eq!(seen[1].report[1].tactic, DEFAULT);
        }
    }
}

#[test]
fn at_the_start_a_group_keeps_only_the_lockstep_choices_that_all_have() {
    let folder = tempfile::tempdir().unwrap();
    let operations = vec![scripted("a", &[2.0, 1.0]), collective(0..1, &[2.0, 1.0])];
    let cache = |file| choices("", Some(&folder.path().join(file)));
    tuning_with(Merge, vec![(operations.clone(), cache("full"))]);
    for (other, expected) in [("full", [true, true]), ("none", [true, false])] {
        let agreed = on_ranks(vec![cache("full"), cache(other)], |mut choices, channel| {
            choices.agree(channel, 0..2).map(|()| choices)
        });
        let first = agreed[0].as_ref().unwrap();
        let has = |(it, _): &Scripted| first.get(&it.key, &it.tactics, it.lockstep.is_some());
        assert_eq!(
            Vec::from_iter(operations.iter().map(|it| has(it).is_some())),
            expected
        );
    }
}
