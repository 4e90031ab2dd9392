//! Multi-token prediction, with a module that is mostly right.

use shardwright::{Acceptance, Checkpoint, Device, Engine, Options, Request};
use tempfile::TempDir;

use super::{degrees, edited, finish};

/// The layers add little, so the next token depends mostly on the last. The module passes that
/// token's embedding on to the model's own last norm.
pub fn predictable() -> (TempDir, Checkpoint) {
    edited("deepseek-v3-mtp", |_, tensors| {
        let norm = tensors["model.norm.weight"].1.clone();
        for (name, (shape, values)) in tensors {
            let layer = name.trim_end_matches(".weight").rsplit('.').next().unwrap();
            match layer {
                "o_proj" | "down_proj" => values.iter_mut().for_each(|value| *value *= 0.05),
                "eh_proj" => (0..shape[0]).for_each(|n| values[n * shape[1] + n] += 3.0),
                "enorm" => values.fill(1.0),
                "norm" => values.clone_from(&norm),
                _ => {}
            }
        }
    })
}

/// Lengths that end in the middle of a run of drafts, one that crosses a page, and a sampled one.
fn requests() -> Vec<Request> {
    let prompt = |length: u32| (0..length).map(|at| (at * 37 + length) % 192).collect();
    let sizes = [(1, 9), (58, 14), (5, 1), (3, 12)];
    let mut requests = sizes.map(|(length, more)| Request::new(prompt(length), more));
    requests[3].sampling.temperature = 0.05;
    requests.to_vec()
}

/// The tokens of each request, and how the drafts fared.
fn generate(
    checkpoint: &Checkpoint,
    options: &Options,
    requests: &[Request],
) -> (Vec<Vec<u32>>, Acceptance) {
    let mut engine = Engine::load(checkpoint, shardwright::models::ALL, options).unwrap();
    let outcomes = finish(&mut engine, requests).into_iter();
    (
        outcomes.map(|outcome| outcome.tokens).collect(),
        engine.acceptance(),
    )
}

fn check(variants: impl IntoIterator<Item = Options>) {
    let (_folder, checkpoint) = predictable();
    let (expected, _) = generate(&checkpoint, &degrees(1, 1), &requests());
    for options in variants {
        let case = format!("{} drafts at {}", options.drafts, options.mapping);
        let (
            tokens,
            Acceptance {
                drafted, accepted, ..
            },
        ) = generate(&checkpoint, &options, &requests());
        assert_eq!(tokens, expected, "{case}");
        assert!(
            (drafted / 2 + 1..drafted).contains(&accepted),
            "{case}: {accepted} of {drafted}"
        );
    }
}

pub fn drafting(
    drafts: usize,
    (tp, pp, ep, attention_dp): (usize, usize, usize, usize),
) -> Options {
    let mut options = degrees(tp, pp);
    (options.mapping.ep, options.mapping.attention_dp) = (ep, attention_dp);
    options.drafts = drafts;
    options
}

#[test]
fn most_drafts_are_accepted_and_the_tokens_stay_the_same() {
    let mut cramped = drafting(3, (1, 1, 1, 1));
    (cramped.cache_tokens, cramped.chunk) = (Some(128), 7);
    check([
        drafting(1, (1, 1, 1, 1)),
        drafting(4, (3, 2, 1, 1)),
        drafting(2, (4, 1, 2, 2)),
        drafting(3, (3, 2, 3, 3)),
        cramped,
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check([1, 4].map(|drafts| {
        let mut options = drafting(drafts, (1, 1, 1, 1));
        options.device = Some(Device::Cuda);
        options
    }));
}

#[test]
fn a_stop_token_ends_a_run_of_right_drafts() {
    let (_folder, checkpoint) = predictable();
    let mut requests = requests()[..1].to_vec();
    let (all, _) = generate(&checkpoint, &degrees(1, 1), &requests);
    requests[0].stop = vec![all[0][2]];
    let (tokens, _) = generate(&checkpoint, &drafting(4, (1, 1, 1, 1)), &requests);
    assert_eq!(tokens[0], all[0][..3]);
}

#[test]
fn a_model_that_cannot_draft_says_why() {
    for (case, cause) in [
        ("deepseek-v3", "predictors[0]"),
        ("qwen3-moe", "no `entry draft`"),
    ] {
        let (_folder, checkpoint) = edited(case, |_, _| {});
        let loaded = Engine::load(
            &checkpoint,
            shardwright::models::ALL,
            &drafting(1, (1, 2, 1, 1)),
        );
        let error = loaded.err().unwrap().to_string();
        assert!(
            error.contains("cannot draft") && error.contains(cause),
            "{error}"
        );
    }
}
