//! The scheduler, against a back end whose answers depend on every cached position.

use std::collections::HashMap;

use super::*;
use crate::core::mapping::Mapping;
use crate::core::{Candidate, Device, Dtype, PAGE_TOKENS, uniform};
use crate::exec::{CacheCapacity, CacheGroup, Floats, RankOutput, Reply, SequenceChunk, Step};

/// A step that starts with this prompt fails.
const FAILS: u32 = 1000;

struct Digest {
    pages: usize,
    slots: HashMap<(u32, usize), u32>,
    is_alone: bool,
    /// By each chunk of the last step.
    sampled: Vec<Option<u32>>,
}

fn digest(tokens: impl Iterator<Item = u32>) -> u32 {
    tokens.fold(7, |sum, token| (sum * 31 + token) % 997)
}

impl Executor for Digest {
    fn capacity(&self) -> CacheCapacity {
        CacheCapacity {
            pages: self.pages,
            slots: usize::MAX,
        }
    }

    fn fills_in_tokens(&self) -> bool {
        self.is_alone
    }

    fn start(&mut self, _: &Step) -> Result<()> {
        Ok(())
    }

    fn sample(&mut self, _: &Step) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, Step { chunks, .. }: &Step) -> Result<Vec<Reply>> {
        if chunks[0].tokens == [FAILS] {
            return Err(Error::Device("lost".into()));
        }
        let slot =
            |chunk: &SequenceChunk, at: usize| (chunk.block_tables[0].page(at), at % PAGE_TOKENS);
        for chunk in chunks {
            assert!(
                chunk.block_tables[0]
                    .pages
                    .iter()
                    .all(|&page| (page as usize) < self.pages)
            );
            for (&token, at) in chunk.tokens.iter().zip(chunk.start..) {
                let token = chunk
                    .follows
                    .map_or(token, |earlier| self.sampled[earlier].unwrap());
                self.slots.insert(slot(chunk, at), token);
            }
        }
        let answer = |chunk: &SequenceChunk| {
            let after = |last| digest((0..=last).map(|at| self.slots[&slot(chunk, at)]));
            let end = chunk.start + chunk.tokens.len();
            let asked = (chunk.start..end).filter(|_| chunk.logits);
            RankOutput {
                logits: Floats(asked.map(|at| after(at) as f32).collect()),
                candidates: chunk
                    .sampled
                    .clone()
                    .map(|at| {
                        Some(Candidate {
                            id: after(at - 1),
                            logit: 0.0,
                        })
                    })
                    .collect(),
                ..RankOutput::default()
            }
        };
        let outputs = Vec::from_iter(chunks.iter().map(answer));
        self.sampled = outputs
            .iter()
            .map(|output| Some((*output.candidates.first()?)?.id))
            .collect();
        Ok(vec![Reply {
            outputs,
            ..Reply::default()
        }])
    }
}

fn engine(pages: usize, chunk: usize) -> Engine {
    pipeline(pages, chunk, 1)
}

fn pipeline(pages: usize, chunk: usize, pp: usize) -> Engine {
    let summary = Summary {
        short_context: None,
        logit_width: 0,
        unread_keys: Vec::new(),
        max_length: 0,
        device: Device::Cpu,
        dtype: Dtype::F32,
        vocabulary: 1001,
        context: 400,
        weight_bytes: 0,
        cache_bytes: 0,
        cache_positions: 0,
        position_bytes: 0,
        state_sequences: 0,
        state_bytes: 0,
        unread_tensors: Vec::new(),
        work: Default::default(),
    };
    let options = Options {
        chunk,
        max_batch: 5,
        mapping: Mapping {
            pp,
            ..Mapping::default()
        },
        ..Options::default()
    };
    Engine::new(
        Box::new(Digest {
            pages,
            slots: HashMap::new(),
            is_alone: pp == 1,
            sampled: Vec::new(),
        }),
        summary,
        &CacheGroups(vec![CacheGroup::FULL]),
        &options,
    )
}

fn continued(mut tokens: Vec<u32>, more: usize) -> Vec<u32> {
    for _ in 0..more {
        tokens.push(digest(tokens.iter().copied()));
    }
    tokens
}

fn drain(engine: &mut Engine) -> Vec<Event> {
    let mut events = Vec::new();
    while !engine.is_idle() {
        let step = engine.step().unwrap();
        assert!((1..=5).contains(&step.len()));
        events.extend(step);
    }
    events
}

#[test]
fn sequences_that_crowd_the_cache_give_what_they_give_alone() {
    let cases = [(5, 7), (6, 1), (7, 2048), (100, 50)].into_iter();
    for ((pages, chunk), pp) in cases.flat_map(|case| [1, 2, 7].map(|pp| (case, pp))) {
        let mut engine = pipeline(pages, chunk, pp);
        let (mut events, mut asked) = (Vec::new(), Vec::new());
        for seed in 0..30 {
            let below = |index, limit: f32| (uniform(seed, index) * limit) as usize;
            let prompt = (0..=below(0, 150.0)).map(|at| below(2 + at as u64, 1000.0) as u32);
            let request = Request {
                logits: seed % 2 == 0,
                ..Request::new(prompt.collect(), below(1, 150.0))
            };
            asked.push((engine.add(request.clone()).unwrap(), request));
            events.extend(engine.step().unwrap());
        }
        events.extend(drain(&mut engine));

        for (
            id,
            Request {
                prompt,
                max_tokens,
                logits,
                ..
            },
        ) in asked
        {
            let own = || events.iter().filter(|event| event.sequence == id);
            let expected = (1..=prompt.len()).filter(|_| logits);
            let expected = expected.map(|len| digest(prompt[..len].iter().copied()) as f32);
            assert!(own().flat_map(|event| event.logits.clone()).eq(expected));
            let tokens: Vec<u32> = own().filter_map(|event| event.token).collect();
            assert_eq!(
                tokens,
                continued(prompt.clone(), max_tokens)[prompt.len()..]
            );
            assert!(
                own()
                    .filter_map(|event| event.finish)
                    .eq([Finish::MaxTokens])
            );
        }
    }
}

#[test]
fn a_rolled_back_sequence_goes_on_from_what_it_kept() {
    let mut engine = engine(2, 2048);
    let id = engine.add(Request::new(vec![1, 2, 3], 100)).unwrap();
    for _ in 0..80 {
        engine.step().unwrap();
    }
    engine.roll_back(id, 10).unwrap();
    assert!(engine.roll_back(id, 11).is_err());
    let tokens: Vec<u32> = drain(&mut engine)
        .iter()
        .filter_map(|event| event.token)
        .collect();
    assert_eq!(tokens, continued(vec![1, 2, 3], 100)[10..]);
}

#[test]
fn every_stage_has_a_micro_batch() {
    let under_way =
        |engine: &Engine| Vec::from_iter(engine.under_way.iter().map(|it| it.tickets.len()));
    let mut engine = pipeline(100, 2048, 3);
    for token in 0..5 {
        engine.add(Request::new(vec![token], 20)).unwrap();
    }
    for sizes in [[2, 2, 1, 2], [2, 1, 2, 2], [1, 2, 2, 1], [2, 2, 1, 2]] {
        assert_eq!(engine.step().unwrap().len(), sizes[0]);
        assert_eq!(under_way(&engine), sizes[1..]);
    }

    let mut engine = pipeline(100, 10, 3);
    engine.add(Request::new(vec![1; 100], 1)).unwrap();
    engine.step().unwrap();
    assert_eq!(under_way(&engine), [1, 1, 1], "chunks of one prompt");
}

#[test]
fn what_is_under_way_is_void_after_a_roll_back_or_a_cancel() {
    let mut engine = pipeline(100, 2048, 3);
    let ids = [1, 2, 3].map(|token| engine.add(Request::new(vec![token], 9)).unwrap());
    for _ in 0..13 {
        engine.step().unwrap();
    }
    engine.roll_back(ids[1], 2).unwrap();
    engine.cancel(ids[2]).unwrap();
    let events = drain(&mut engine);
    let tokens = |id| {
        Vec::from_iter(
            events
                .iter()
                .filter(|it| it.sequence == id)
                .flat_map(|it| it.token),
        )
    };
    assert_eq!(tokens(ids[1]), continued(vec![2], 9)[2..]);
    assert_eq!(tokens(ids[2]), [0; 0]);
}

#[test]
fn the_next_step_is_under_way_while_the_batch_changes() {
    let mut engine = engine(100, 2048);
    let stop = vec![continued(vec![1], 3)[3]];
    let requests = [
        Request {
            stop,
            ..Request::new(vec![1], 9)
        },
        Request::new(vec![2], 7),
    ];
    let [_, second] = requests.map(|request| engine.add(request).unwrap());
    let (mut ahead, mut tokens) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        if ahead.len() == 4 {
            engine.add(Request::new(vec![3; 9], 2)).unwrap();
        }
        let events = engine.step().unwrap().into_iter();
        tokens.extend(
            events
                .filter(|it| it.sequence == second)
                .flat_map(|it| it.token),
        );
        ahead.push(engine.under_way.front().map_or(0, |it| it.tickets.len()));
    }
    // The first stops in its third step, a third joins, and a last token needs no step after it.
    assert_eq!(ahead, [2, 2, 2, 1, 2, 2, 0]);
    assert_eq!(tokens, continued(vec![2], 7)[1..]);
}

#[test]
fn a_prefix_is_reused_only_under_the_same_salt() {
    let mut engine = engine(100, 2048);
    let mut cached = |length: u32, cache_salt: Option<&str>, logits| {
        let (prompt, cache_salt) = (Vec::from_iter(0..length), cache_salt.map(String::from));
        engine
            .add(Request {
                cache_salt,
                logits,
                ..Request::new(prompt.clone(), 1)
            })
            .unwrap();
        let events = drain(&mut engine);
        assert_eq!(events[0].token, continued(prompt, 1).pop());
        assert_eq!(
            events[0].logits.len(),
            if logits { length as usize } else { 0 }
        );
        events[0].cached_tokens
    };
    assert_eq!(cached(192, None, false), 0);
    assert_eq!(cached(200, None, false), 192);
    assert_eq!(cached(192, None, false), 128, "the last token runs");
    assert_eq!(cached(200, None, true), 0, "every token gives logits");
    assert_eq!(cached(200, Some(""), false), 0);
    assert_eq!(cached(200, Some("a"), false), 0);
    assert_eq!(cached(130, Some("a"), false), 128);
}

#[test]
fn a_failed_step_leaves_nothing_in_the_cache() {
    let mut engine = engine(100, 2048);
    let prompt = Vec::from_iter(0..100);
    engine.add(Request::new(prompt.clone(), 1)).unwrap();
    engine.add(Request::new(vec![FAILS], 1)).unwrap();
    engine.scheduler.limits.tokens = 100;
    engine.step().unwrap();
    assert!(engine.step().is_err());
    engine.cancel(SequenceId(2)).unwrap();
    engine.add(Request::new(prompt, 1)).unwrap();
    assert_eq!(drain(&mut engine)[0].cached_tokens, 0);
}

#[test]
fn cancelling_frees_the_pages() {
    let mut engine = engine(1, 2048);
    let [first, second] = [1, 2].map(|token| engine.add(Request::new(vec![token], 9)).unwrap());
    assert_eq!(engine.step().unwrap().len(), 1);
    engine.cancel(first).unwrap();
    assert_eq!(engine.step().unwrap()[0].sequence, second);
    assert!(engine.cancel(first).is_err());
}

#[test]
fn a_sequence_ends_at_a_stop_token_or_a_full_context() {
    let mut engine = engine(100, 2048);
    let stop = vec![continued(vec![5], 3)[3]];
    engine
        .add(Request {
            stop,
            ..Request::new(vec![5], 50)
        })
        .unwrap();
    let events = drain(&mut engine);
    assert_eq!((events.len(), events[2].finish), (3, Some(Finish::Stop)));

    engine.add(Request::new(vec![5; 399], 50)).unwrap();
    let events = drain(&mut engine);
    assert_eq!((events.len(), events[1].finish), (2, Some(Finish::Full)));
}

#[test]
fn a_prompt_that_cannot_run_is_refused_with_the_cause() {
    let cases = [
        (vec![], "no tokens"),
        (
            vec![0; 401],
            "401 tokens, but the model's context holds 400",
        ),
        (vec![0; 65], "the cache has room for 64"),
        (vec![1001], "token 1001 is outside"),
    ];
    for (prompt, cause) in cases {
        let error = engine(1, 1)
            .add(Request::new(prompt, 1))
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn tuning_leaves_running_sequences_alone() {
    let mut engine = engine(30, 50);
    let prompts = [70, 130, 3].map(|length| Vec::from_iter(0..length));
    let ids = (prompts.clone()).map(|prompt| engine.add(Request::new(prompt, 100)).unwrap());
    let (mut events, free) = (Vec::new(), engine.scheduler.block_managers[0].free_pages());
    while !engine.is_idle() {
        events.extend(engine.step().unwrap());
        if events.len() % 7 == 0 {
            engine.run(crate::Tuning::default()).unwrap();
        }
    }
    for (id, prompt) in ids.into_iter().zip(prompts) {
        let own = events.iter().filter(|event| event.sequence == id);
        let tokens = Vec::from_iter(own.filter_map(|event| event.token));
        assert_eq!(tokens, continued(prompt.clone(), 100)[prompt.len()..]);
    }
    assert_eq!(engine.scheduler.block_managers[0].free_pages(), free);
}

#[test]
fn tuning_visits_each_bucket_that_there_is_room_for() {
    /// Reports the tokens of each chunk of a step that is tuned.
    struct Visits(usize);
    impl Executor for Visits {
        fn capacity(&self) -> CacheCapacity {
            CacheCapacity {
                pages: self.0,
                slots: 99,
            }
        }
        fn start(&mut self, _: &Step) -> Result<()> {
            Ok(())
        }
        fn sample(&mut self, _: &Step) -> Result<()> {
            Ok(())
        }
        fn finish(&mut self, step: &Step) -> Result<Vec<Reply>> {
            let tuned = step.tuning.map(|tuning| crate::Tuned {
                operation: format!("{}x{}", step.chunks.len(), step.chunks[0].tokens.len()),
                was_cached: !tuning.again,
                ..Default::default()
            });
            Ok(vec![Reply {
                tuned: tuned.into_iter().collect(),
                ..Reply::default()
            }])
        }
    }
    let visits = |pages, graph_tokens: &[usize]| {
        let options = Options {
            max_batch: 20,
            graph_tokens: graph_tokens.into(),
            ..Options::default()
        };
        let mut engine = Engine::new(
            Box::new(Visits(pages)),
            engine(1, 1).summary,
            &CacheGroups(vec![CacheGroup::FULL]),
            &options,
        );
        let tuned = engine.run(crate::Tuning {
            again: true,
            ..Default::default()
        })?;
        assert!(!tuned[0].was_cached && tuned[1..].iter().all(|it| it.was_cached));
        Ok::<_, Error>(Vec::from_iter(tuned.iter().map(|it| &*it.operation)).join(" "))
    };
    let decodes = "1x1 2x1 4x1 8x1 16x1";
    assert_eq!(
        visits(999, &[]).unwrap(),
        format!("{decodes} 1x64 1x128 1x256")
    );
    assert_eq!(
        visits(999, &[96, 512, 24]).unwrap(),
        format!("{decodes} 1x24 1x96")
    );
    assert_eq!(visits(3, &[]).unwrap(), "1x64 1x128");
    assert!(
        visits(1, &[128])
            .unwrap_err()
            .to_string()
            .contains("no room")
    );
}
