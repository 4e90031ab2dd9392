//! What a server asks for: penalties, masks, logprobs and cached prefixes, under any mapping.

use shardwright::{
    AllReduce, Checkpoint, Device, Engine, Finish, Logprobs, Options, Request, TokenMask,
};
use support::{events_of, log_sum_exp, logits_of, tokens_of};

use super::degrees;
use super::drafts::{drafting, predictable};

const BIASED: u32 = 150;

fn load(checkpoint: &Checkpoint, options: &Options) -> Engine {
    Engine::load(checkpoint, shardwright::models::ALL, options).unwrap()
}

fn prompt(length: u32) -> Vec<u32> {
    (0..length).map(|at| (at * at + 11 * at) % 192).collect()
}

/// A grammar in small: what is allowed depends on the last token.
fn is_allowed(generated: &[u32], id: u32) -> bool {
    id % 3 != generated.last().unwrap_or(&0) % 3
}

fn requests() -> Vec<Request> {
    let mut requests = [(9, 0), (70, 5), (1, 20)].map(|(length, top)| {
        let mut request = Request::new(prompt(length), 16);
        (request.logprobs, request.prompt_logprobs) = (Some(top), Some(top / 2));
        request
    });
    for request in &mut requests[..2] {
        let processors = request.processors.get_or_insert_default();
        (processors.presence_penalty, processors.frequency_penalty) = (-6.0, 1.7);
        (processors.repetition_penalty, processors.sequence_bias) =
            (1.2, vec![(vec![BIASED], 4.0)]);
    }
    for request in &mut requests[1..] {
        request.mask = Some(TokenMask::new(|generated, words| {
            for id in (0..192).filter(|&id| is_allowed(generated, id)) {
                words[id as usize / 32] |= 1 << (id % 32);
            }
        }));
    }
    requests.to_vec()
}

/// The greedy choice, from the definitions.
fn choice(request: &Request, generated: &[u32], logits: &[f32]) -> u32 {
    let score = |id: u32| {
        let mut logit = logits[id as usize];
        if let Some(it) = &request.processors {
            let count = generated.iter().filter(|&&token| token == id).count() as f32;
            logit += if id == BIASED {
                it.sequence_bias[0].1
            } else {
                0.0
            };
            if count > 0.0 || request.prompt.contains(&id) {
                logit *= it.repetition_penalty.powf(-logit.signum());
            }
            logit -= it.presence_penalty * count.min(1.0) + it.frequency_penalty * count;
        }
        logit
    };
    let allowed =
        (0..logits.len() as u32).filter(|&id| request.mask.is_none() || is_allowed(generated, id));
    allowed
        .max_by(|&a, &b| score(a).total_cmp(&score(b)))
        .unwrap()
}

fn assert_logprobs(found: &Logprobs, logits: &[f32], token: u32, top: usize) {
    let mut order = Vec::from_iter(0..logits.len() as u32);
    order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    assert_eq!((found.token, found.top.len()), (token, top));
    let ids = order
        .iter()
        .zip(&found.top)
        .flat_map(|(&due, &(id, logprob))| [(due, logprob), (id, logprob)]);
    for (id, logprob) in ids.chain([(token, found.logprob)]) {
        assert!(
            (logprob - logits[id as usize] + log_sum_exp(logits)).abs() < 2e-4,
            "{found:?}"
        );
    }
}

fn check_sampler(variants: &[Options]) {
    let (_folder, checkpoint) = predictable();
    let (mut plain, requests) = (load(&checkpoint, &degrees(1, 1)), requests());
    for options in variants {
        let mut engine = load(&checkpoint, options);
        // The second time, the prefix cache has the prompts.
        let events = [(); 2].map(|()| events_of(&mut engine, &requests)).concat();
        for (request, events) in requests.iter().cycle().zip(events) {
            let (generated, length) = (tokens_of(&events), request.prompt.len());
            let all = [&request.prompt[..], &generated].concat();
            let logits = logits_of(&mut plain, all.clone());
            let given = events.iter().flat_map(|event| &event.prompt_logprobs);
            let found =
                Vec::from_iter(given.chain(events.iter().flat_map(|event| &event.logprobs)));
            assert_eq!((generated.len(), found.len()), (16, all.len() - 1));
            for (at, found) in found.into_iter().enumerate() {
                let top = if at + 1 < length {
                    request.prompt_logprobs
                } else {
                    request.logprobs
                };
                assert_logprobs(found, &logits[at], all[at + 1], top.unwrap());
                if let Some(index) = (at + 1).checked_sub(length) {
                    assert_eq!(
                        generated[index],
                        choice(request, &generated[..index], &logits[at])
                    );
                }
            }
        }

        let mut stuck = Request::new(prompt(3), 9);
        stuck.mask = Some(TokenMask::new(|generated, words| {
            words[3] = (generated.len() < 2).into()
        }));
        let events = events_of(&mut engine, &[stuck]).concat();
        assert_eq!(
            (tokens_of(&events), events.last().unwrap().finish),
            (vec![96; 2], Some(Finish::DeadEnd))
        );
    }
}

fn check_prefixes(variants: &[Options]) {
    let (_folder, checkpoint) = predictable();
    let mut requests = [70, 90, 64, 65].map(|length| Request::new(prompt(length), 12));
    // A prediction module's first page depends on this token too.
    requests[3].prompt[64] += 1;
    for options in variants {
        let [with, without] = [true, false].map(|prefix_caching| {
            let mut options = options.clone();
            options.prefix_caching = prefix_caching;
            let mut engine = load(&checkpoint, &options);
            let events = requests
                .each_ref()
                .map(|it| events_of(&mut engine, std::slice::from_ref(it)).concat());
            let cached = events.each_ref().map(|events| events[0].cached_tokens);
            (
                events.map(|events| tokens_of(&events)),
                engine.acceptance(),
                cached,
            )
        });
        assert_eq!((with.0, with.1), (without.0, without.1));
        assert_eq!(
            (with.2, without.2),
            ([0, 64, 0, if options.drafts > 0 { 0 } else { 64 }], [0; 4])
        );
    }
}

fn on_the_cpu() -> Vec<Options> {
    let mut chunked = drafting(0, (2, 1, 1, 1));
    chunked.token_budget = Some(7);
    vec![
        degrees(1, 1),
        chunked,
        degrees(3, 2),
        drafting(3, (1, 1, 1, 1)),
        drafting(2, (4, 2, 2, 2)),
    ]
}

#[test]
fn penalties_masks_and_logprobs_follow_their_definitions() {
    check_sampler(&on_the_cpu());
}

#[test]
fn a_cached_prefix_changes_no_token() {
    check_prefixes(&on_the_cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    support::in_own_process(|| {
        let variants = [(0, 1), (3, 1), (0, 3)].map(|(drafts, tp)| {
            let mut options = drafting(drafts, (tp, 1, 1, 1));
            options.device = Some(Device::Cuda);
            options.all_reduce = if tp > 1 {
                AllReduce::Streams
            } else {
                AllReduce::Auto
            };
            options
        });
        check_sampler(&variants);
        check_prefixes(&variants);
    });
}

#[test]
fn a_sliding_window_lets_a_sequence_outgrow_the_cache() {
    let config = serde_json::json!({
        "model_type": "mistral", "vocab_size": 192, "hidden_size": 16, "intermediate_size": 24,
        "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2, "sliding_window": 70,
    });
    let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
    let mut roomy = degrees(1, 1);
    roomy.max_length = None;
    let expected = logits_of(&mut load(&checkpoint, &roomy), prompt(900));
    for mut options in [degrees(1, 1), degrees(2, 2)] {
        (options.cache_tokens, options.chunk) = (Some(5 * 64), 50);
        let found = logits_of(&mut load(&checkpoint, &options), prompt(900));
        assert_eq!(found.len(), expected.len());
        assert!(
            found
                .concat()
                .iter()
                .zip(expected.concat())
                .all(|(a, b)| (a - b).abs() < 1e-4)
        );
    }
}
