//! A sequence's state follows it through any split, chunking and company.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use shardwright::{Checkpoint, Engine, Mapping, Request, models};

use super::{assert_same, degrees, edited, finish, mapping, options, reference, request, run};
use support::remaining_tokens;

/// It has 15 heads in 3 groups, and memories that outlast a prompt.
const HYBRID: &str = "nemotron-h-uneven";

fn prompt(len: u32, seed: u32) -> Vec<u32> {
    (0..len).map(|at| (at * at + 17 * seed) % 131).collect()
}

prop_compose! {
    /// A config, and the most ranks that it allows.
    fn small_mamba()(
        (groups, heads, dim, state, taps) in (1..=4, 1..=5, 2..=9, 1..=9, 1..=6),
        (vocab, hidden, layers) in (7..70, 7..40, 1..=4_usize),
        [first, bias, conv_bias] in any::<[bool; 3]>(),
    ) -> (Value, usize) {
        let config = json!({
            "model_type": if first { "mamba" } else { "mamba2" }, "vocab_size": vocab,
            "hidden_size": hidden, "num_hidden_layers": layers, "n_groups": groups,
            "num_heads": groups * heads, "head_dim": dim, "state_size": state,
            "conv_kernel": taps, "use_bias": bias, "use_conv_bias": conv_bias,
        });
        (config, if first { 7 } else { (groups * heads) as usize })
    }
}

fn case() -> impl Strategy<Value = (Value, Mapping, Vec<Vec<u32>>)> {
    small_mamba().prop_flat_map(|(config, ranks)| {
        let mapping = mapping(
            ranks,
            config["num_hidden_layers"].as_u64().unwrap() as usize,
        );
        let prompts = prop::collection::vec(prop::collection::vec(0..7_u32, 1..12), 1..=4);
        (Just(config), mapping, prompts)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::with_cases(48)
    })]

    #[test]
    fn split_equals_unsplit(
        (config, mut mapping, prompts) in case(),
        chunk in 1..16_usize,
        max_batch in 1..=4_usize,
    ) {
        mapping.replicate.retain(|axis| axis == "vocab");
        let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
        let requests = Vec::from_iter(prompts.into_iter().map(request));
        let mut split = options(mapping);
        (split.chunk, split.max_batch) = (chunk, max_batch);
        assert_same(
            &run(&checkpoint, &split, &requests),
            &run(&checkpoint, &degrees(1, 1), &requests),
        );
    }
}

#[test]
fn each_head_keeps_its_group_at_every_degree() {
    let requests = [request(prompt(9, 0))];
    let (_folder, hybrid) = edited(HYBRID, |config, tensors| {
        // Without its attention, which has fewer heads.
        config["layers_block_type"] = json!("M");
        config["num_attention_heads"] = json!(16);
        tensors.retain(|name, _| !name.contains("layers.0."));
        let moved = std::mem::take(tensors).into_iter();
        tensors.extend(moved.map(|(name, it)| (name.replace("layers.1.", "layers.0."), it)));
    });
    let one_group = reference("mamba2");
    for (checkpoint, heads) in [(hybrid, 15), (one_group, 8)] {
        let expected = run(&checkpoint, &degrees(1, 1), &requests);
        for tp in 2..=heads {
            assert_same(&run(&checkpoint, &degrees(tp, 1), &requests), &expected);
        }
    }
}

#[test]
fn sequences_that_join_and_leave_give_what_they_give_alone() {
    let requests = [(11, 2), (1, 9), (30, 5), (2, 1), (7, 6), (3, 4)].map(|(len, more)| {
        let mut request = request(prompt(len, len));
        request.max_tokens = more;
        request
    });
    for case in ["mamba-uneven", HYBRID] {
        let checkpoint = reference(case);
        let alone = requests
            .clone()
            .map(|one| run(&checkpoint, &degrees(1, 1), &[one]).remove(0));
        for (tp, pp, groups) in [(1, 1, 1), (2, 3, 1), (2, 1, 2)] {
            let mut options = degrees(tp, pp);
            (
                options.chunk,
                options.max_batch,
                options.mapping.attention_dp,
            ) = (4, 3, groups);
            let mut engine = Engine::load(&checkpoint, models::ALL, &options).unwrap();
            // It leaves a state behind for the next to find.
            let cancelled = engine.add(Request::new(prompt(20, 1), 9)).unwrap();
            engine.step().unwrap();
            engine.cancel(cancelled).unwrap();
            assert_same(&finish(&mut engine, &requests), &alone);
        }
    }
}

#[test]
fn a_sequence_that_loses_its_pages_builds_its_state_again() {
    let checkpoint = reference(HYBRID);
    let mut requests = [60, 58, 62].map(|len| request(prompt(len, len)));
    requests
        .iter_mut()
        .for_each(|request| request.max_tokens = 10);
    let mut tight = degrees(1, 1);
    tight.cache_tokens = Some(3 * 64);
    assert_same(
        &run(&checkpoint, &tight, &requests),
        &run(&checkpoint, &degrees(1, 1), &requests),
    );
}

#[test]
fn nemotron_keeps_its_own_head_even_if_the_config_ties_it() {
    let (_folder, tied) = edited(HYBRID, |config, _| {
        config["tie_word_embeddings"] = json!(true)
    });
    let requests = [request(prompt(10, 0))];
    assert_same(
        &run(&tied, &degrees(1, 1), &requests),
        &run(&reference(HYBRID), &degrees(1, 1), &requests),
    );
}

#[test]
fn rolling_back_leaves_no_trace_in_the_state() {
    let checkpoint = reference(HYBRID);
    let request = Request::new(prompt(10, 0), 8);
    for pp in [1, 2] {
        let mut engine = Engine::load(&checkpoint, models::ALL, &degrees(1, pp)).unwrap();
        let expected = finish(&mut engine, std::slice::from_ref(&request))
            .remove(0)
            .tokens;
        let id = engine.add(request.clone()).unwrap();
        for _ in 0..6 {
            engine.step().unwrap();
        }
        engine.roll_back(id, 12).unwrap();
        let tokens = remaining_tokens(&mut engine);
        assert_eq!(tokens, expected[2..]);
    }
}

#[test]
fn a_prefix_is_reused_from_a_snapshot_of_the_state() {
    let (first, other) = (prompt(300, 0), prompt(300, 1));
    let forked = |shared: usize, len: usize| [&first[..shared], &other[shared..len]].concat();
    // A chat's turns; then prompts that share a start, of which the first takes the snapshot.
    let turns = [
        (first[..70].to_vec(), 0),
        (first[..200].to_vec(), 64),
        (first[..260].to_vec(), 192),
        (forked(130, 290), 64),
        (forked(140, 200), 128),
    ];
    for (case, tp, pp) in [(HYBRID, 1, 1), (HYBRID, 2, 3), ("mamba-uneven", 2, 1)] {
        let mut engines = [true, false].map(|caches| {
            let mut options = degrees(tp, pp);
            (options.prefix_caching, options.max_length, options.chunk) = (caches, None, 50);
            Engine::load(&reference(case), models::ALL, &options).unwrap()
        });
        // Without pages, nothing tells where two prompts part.
        for (prompt, reused) in &turns[..if case == HYBRID { 5 } else { 4 }] {
            let mut request = Request::new(prompt.clone(), 6);
            request.logprobs = Some(0);
            let [cached, fresh] = engines
                .each_mut()
                .map(|engine| support::events_of(engine, std::slice::from_ref(&request)).concat());
            assert_eq!(
                (cached[0].cached_tokens, fresh[0].cached_tokens),
                (*reused, 0),
                "{case}"
            );
            assert_eq!(support::tokens_of(&cached), support::tokens_of(&fresh));
            let logprobs = |events: &[shardwright::Event]| {
                Vec::from_iter(
                    events
                        .iter()
                        .flat_map(|it| Some(it.logprobs.as_ref()?.logprob)),
                )
            };
            assert!(
                shardwright::testing::relative_error(&logprobs(&cached), &logprobs(&fresh)) < 1e-5
            );
        }
    }
}

#[test]
fn sequences_that_crowd_the_snapshots_give_what_they_give_alone() {
    let requests =
        Vec::from_iter((0..12).map(|n| Request::new(prompt(60 + n * 37 % 150, n % 3), 5)));
    let [cached, fresh] = [true, false].map(|caches| {
        let mut options = degrees(1, 2);
        (
            options.prefix_caching,
            options.max_length,
            options.max_batch,
        ) = (caches, None, 2);
        options.cache_tokens = Some(6 * 64);
        Vec::from_iter(
            run(&reference(HYBRID), &options, &requests)
                .into_iter()
                .map(|it| it.tokens),
        )
    });
    assert_eq!(cached, fresh);
}
