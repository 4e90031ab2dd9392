//! The kernels of shaped and sparse attention, of the delta rule and of lookups.

use shardwright_runtime::{Device, Dtype, Engine, Request, compile_kernels};
use support::{events_of, tokens_of};

use super::{DEVICE, MODEL, WHOLE, check, checkpoint, options, options_on, prompts};

macro_rules! shaped {
    ($($keys:literal),*) => { concat!(r#""model_type": "shaped""#, $(", ", $keys),*) };
}

const BIASED: &str = shaped!(
    r#""head_width": 128, "score": "table", "sinks": true, "chunk": 200, "rotary": "per_token""#
);
const NARROW_VALUES: &str = shaped!(r#""head_width": 192, "value_width": 128, "sinks": true"#);
const ATTENTIONS: [&str; 9] = [
    BIASED,
    NARROW_VALUES,
    shaped!(r#""head_width": 64, "group_size": 12, "score": "alibi", "chunk": 7, "window": 70"#),
    shaped!(r#""head_width": 64, "sinks": true, "window": 30, "rotary": "fixed""#),
    shaped!(r#""head_width": 6, "value_width": 71, "score": "alibi", "sinks": true"#),
    shaped!(r#""mixer": "shared", "head_width": 64, "window": 9"#),
    shaped!(r#""mixer": "lookup""#),
    shaped!(r#""head_width": 128, "score": "alibi", "sinks": true, "window": 300"#),
    shaped!(r#""head_width": 512, "score": "alibi", "window": 100"#),
];
const DELTA: &str = shaped!(r#""mixer": "delta", "head_width": 128"#);
const BY_COLUMN: &str =
    shaped!(r#""mixer": "delta", "head_width": 40, "value_width": 88, "by_column": true"#);
const DELTAS: [&str; 4] = [
    DELTA,
    BY_COLUMN,
    shaped!(r#""mixer": "delta", "head_width": 7, "value_width": 5, "by_column": true"#),
    shaped!(r#""mixer": "delta", "head_width": 256, "value_width": 16"#),
];
/// Their scores are exact in every type, so rounding picks no other key.
const SPARSE: [&str; 2] = [
    shaped!(
        r#""mixer": "sparse", "window": 1, "picks": 150, "head_width": 64, "value_width": 512"#
    ),
    shaped!(r#""mixer": "sparse", "window": 1, "picks": 5, "head_width": 10"#),
];

fn check_all(cases: &[&str]) {
    for keys in cases {
        check(keys, 333, &[&[600, 1, 129, 17], &[3; 80], &[150]]);
        check(keys, 1, &[&[300, 70], &[3; 80]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_table_of_biases_and_narrow_values() {
    check_all(&ATTENTIONS[..2]);
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_windows_and_sinks() {
    check_all(&ATTENTIONS[2..4]);
}

#[test]
#[ignore = "needs a GPU"]
fn wide_values_and_a_shared_cache() {
    check_all(&ATTENTIONS[4..6]);
}

#[test]
#[ignore = "needs a GPU"]
fn lookups_and_a_linear_bias() {
    check_all(&ATTENTIONS[6..8]);
}

/// On Hopper, each step's weights then overflow against the largest score of the step before.
#[test]
#[ignore = "needs a GPU"]
fn a_linear_bias_that_grows_with_distance() {
    let keys = shaped!(
        r#""head_width": 64, "score": "alibi", "sinks": true, "slopes": [-3.75, 0.5, 0.25]"#
    );
    check(keys, WHOLE, &[&[400]]);
}

#[test]
#[ignore = "needs a GPU"]
fn heads_wider_than_the_registers() {
    check_all(&ATTENTIONS[8..]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_delta_rule() {
    check_all(&DELTAS);
}

#[test]
#[ignore = "needs a GPU"]
fn sparse_attention() {
    check_all(&SPARSE);
}

#[test]
#[ignore = "needs a GPU"]
fn a_snapshot_gives_the_tokens_that_the_whole_prompt_gives() {
    let _shared = DEVICE.read();
    let [cpu, gpu] = [Device::Cpu, Device::Cuda].map(|device| {
        let mut options = options_on(device, Dtype::F32, WHOLE, 1);
        options.prefix_caching = device == Device::Cuda;
        let mut engine = Engine::load(&checkpoint(BY_COLUMN), MODEL, &options).unwrap();
        let events = [[70, 200], [150, 270], [193, 257]].map(|lengths| {
            let requests = prompts(&lengths).map(|prompt| Request::new(prompt, 12));
            events_of(&mut engine, &Vec::from_iter(requests)).concat()
        });
        events.concat()
    });
    assert!(gpu.iter().any(|event| event.cached_tokens > 0));
    assert_eq!(tokens_of(&gpu), tokens_of(&cpu));
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    for (keys, dtype, sm, kernels) in [
        (
            BIASED,
            Dtype::Bf16,
            90,
            &["hopper_causal", "batch_decode", "decode", "positions"][..],
        ),
        (NARROW_VALUES, Dtype::F16, 80, &["flash", "decode"]),
        (ATTENTIONS[7], Dtype::Bf16, 90, &["hopper_causal"]),
        (ATTENTIONS[8], Dtype::Bf16, 90, &["hopper_causal"]),
        (ATTENTIONS[6], Dtype::F16, 80, &["lookup"]),
        (
            DELTA,
            Dtype::Bf16,
            90,
            &["delta_prepare", "delta_chunked", "delta_recurrent"],
        ),
        (
            BY_COLUMN,
            Dtype::F32,
            80,
            &["delta_prepare", "delta_chunked"],
        ),
        (SPARSE[0], Dtype::Bf16, 80, &["top_keys", "mla"]),
    ] {
        let names = compile_kernels(&checkpoint(keys), MODEL, &options(dtype, 1), sm).unwrap();
        assert!(
            kernels.iter().all(|name| names.contains(name)),
            "{names:?} with {keys}"
        );
    }
}
