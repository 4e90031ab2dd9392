//! Each CUDA kernel against the CPU, on the same random weights.
//!
//! `cargo test --test cuda -- --ignored` runs these on a GPU. `compiles` needs only NVRTC.

mod cards;
mod diffusion;
mod encoders;
mod experts;
mod four_bit;
mod logit_rows;
mod packed;
mod quantizer;
mod scans;
mod serving;
mod shaping;
mod tuning;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::RwLock;

use shardwright::testing::relative_error;
use shardwright_runtime::{
    AllReduce, Architecture, Checkpoint, Device, Dtype, Engine, Finish, Options,
    QuantizeActivations, Request, Sampling, compile_kernels,
};

mod kernels {
    shardwright::include_model!("../models/kernels.model");
}

mod routed {
    shardwright::include_model!("../models/routed.model");
}

mod recurrent {
    shardwright::include_model!("../models/recurrent.model");
}

mod shaped {
    shardwright::include_model!("../models/shaped.model");
}

const MODEL: &[&Architecture] = &[
    &kernels::ARCHITECTURE,
    &routed::ARCHITECTURE,
    &recurrent::ARCHITECTURE,
    &shaped::ARCHITECTURE,
];
/// The relative L2 error allowed against the CPU in f32: a few roundings for each of two layers.
const TOLERANCES: [(Dtype, f64); 3] = [(Dtype::F32, 2e-5), (Dtype::Bf16, 3e-2), (Dtype::F16, 4e-3)];
const WHOLE: usize = usize::MAX;

/// Ranks on streams need the process to themselves. While their kernels wait for each other, any
/// thread that frees memory would wait for the device, and hold up the launch that they wait for.
static DEVICE: RwLock<()> = RwLock::new(());

const ODD: &str =
    r#""hidden_size": 45, "inner_size": 173, "head_width": 10, "group_size": 3, "bias": true"#;
const WIDE: &str = r#""hidden_size": 1544, "inner_size": 4400, "vocab_size": 4099"#;
const VERY_WIDE: &str = r#""hidden_size": 12296, "inner_size": 8"#;
/// On Hopper, few tokens split the depth of some matmuls, and 256 fill the GPU with shared tiles.
const TILED: &str = r#""hidden_size": 2080, "inner_size": 8416, "vocab_size": 160, "bias": true"#;
const HEADS: [&str; 15] = [
    ODD,
    r#""head_width": 7, "rotary": "none", "group_size": 1"#,
    r#""head_width": 64, "group_size": 4, "interleaved": true"#,
    r#""head_width": 80, "group_size": 12, "kv_heads": 1"#,
    r#""head_width": 128, "group_size": 8, "window": 300"#,
    r#""head_width": 256, "cap": 2.0"#,
    r#""head_width": 6, "interleaved": true, "window": 5"#,
    r#""window": 1"#,
    r#""rotary": "queries""#,
    r#""head_norms": true, "kv_heads": 3"#,
    r#""head_width": 512, "kv_heads": 1"#,
    r#""head_width": 64, "turned": 16"#,
    r#""head_width": 15, "turned": 6, "interleaved": true"#,
    r#""head_width": 64, "window": 5, "cap": 2.0"#,
    r#""head_width": 256, "group_size": 7, "window": 200"#,
];

/// The keys may name another `model_type`.
fn checkpoint(keys: &str) -> Checkpoint {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&file, format!(r#"{{"model_type": "kernels", {keys}}}"#)).unwrap();
    Checkpoint::open(file.path().to_str().unwrap()).unwrap()
}

fn options(dtype: Dtype, tp: usize) -> Options {
    let mut options = support::options();
    (options.dtype, options.mapping.tp, options.tuned) = (Some(dtype), tp, false);
    options
}

/// On the GPU, `tp` ranks run on streams of their own.
fn options_on(device: Device, dtype: Dtype, chunk: usize, tp: usize) -> Options {
    let mut options = options(dtype, 1);
    if device == Device::Cuda && tp > 1 {
        (options.mapping.tp, options.all_reduce) = (tp, AllReduce::Streams);
    }
    (options.device, options.chunk, options.cache_tokens) = (Some(device), chunk, Some(8192));
    options
}

fn engine(keys: &str, device: Device, dtype: Dtype, chunk: usize, tp: usize) -> Engine {
    Engine::load(
        &checkpoint(keys),
        MODEL,
        &options_on(device, dtype, chunk, tp),
    )
    .unwrap()
}

fn prompts(lengths: &[usize]) -> impl Iterator<Item = Vec<u32>> {
    let prompt = |(&length, seed): (&usize, u32)| {
        (0..length as u32)
            .map(|at| (at * at + 7 * seed + at / 3) % 101)
            .collect()
    };
    lengths.iter().zip(0..).map(prompt)
}

/// The logits and the tokens of each request.
fn run(engine: &mut Engine, requests: impl Iterator<Item = Request>) -> Vec<(Vec<f32>, Vec<u32>)> {
    let mut results: BTreeMap<_, (Vec<f32>, Vec<u32>)> = requests
        .map(|request| (engine.add(request).unwrap(), Default::default()))
        .collect();
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            assert!(
                matches!(event.finish, None | Some(Finish::MaxTokens)),
                "{:?}",
                event.finish
            );
            let (logits, tokens) = results.get_mut(&event.sequence).unwrap();
            logits.extend(event.logits);
            tokens.extend(event.token);
        }
    }
    results.into_values().collect()
}

/// The logits of every position, for each batch of prompt lengths.
fn logits(engine: &mut Engine, batches: &[&[usize]]) -> Vec<Vec<f32>> {
    let (width, mut rows) = (engine.summary().vocabulary, Vec::new());
    for lengths in batches {
        let requests = prompts(lengths).map(|prompt| {
            let mut request = Request::new(prompt, 0);
            request.logits = true;
            request
        });
        for (logits, _) in run(engine, requests) {
            rows.extend(logits.chunks(width).map(<[f32]>::to_vec));
        }
    }
    assert_eq!(rows.len(), batches.concat().iter().sum::<usize>());
    rows
}

/// Compares each row of logits.
fn check(keys: &str, chunk: usize, batches: &[&[usize]]) {
    let _shared = DEVICE.read();
    check_split(keys, chunk, batches, 1);
}

fn check_split(keys: &str, chunk: usize, batches: &[&[usize]], tp: usize) {
    let logits = |device, dtype, chunk| {
        let mut options = options_on(device, dtype, chunk, tp);
        options.quantize_activations = QuantizeActivations::Never;
        logits(
            &mut Engine::load(&checkpoint(keys), MODEL, &options).unwrap(),
            batches,
        )
    };
    let expected = logits(Device::Cpu, Dtype::F32, WHOLE);
    for (dtype, tolerance) in TOLERANCES {
        for (row, (found, expected)) in logits(Device::Cuda, dtype, chunk)
            .iter()
            .zip(&expected)
            .enumerate()
        {
            let error = relative_error(found, expected);
            assert!(
                error < tolerance,
                "{dtype}, chunk {chunk}, row {row}: {error:.1e} with {keys}"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn streaming_matmuls_with_prologues_and_epilogues() {
    for keys in [ODD, WIDE, r#""self_gated": true"#] {
        check(keys, 1, &[&[3], &[2; 2], &[2; 3], &[2; 8]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_matmuls_and_regions_of_their_own() {
    for keys in [ODD, WIDE] {
        check(keys, WHOLE, &[&[9], &[70, 3]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tiled_matmuls_of_batches_and_prompts() {
    check(TILED, WHOLE, &[&[7], &[20, 3], &[64], &[250]]);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_too_wide_for_registers() {
    check(VERY_WIDE, WHOLE, &[&[1], &[9]]);
}

#[test]
#[ignore = "needs a GPU"]
fn decode_attention_over_one_split_and_several() {
    for keys in HEADS {
        check(keys, 1, &[&[600], &[70, 3, 20]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn flash_attention_over_ragged_and_continued_sequences() {
    for keys in HEADS {
        check(keys, 333, &[&[600, 1, 129, 17]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn fused_all_reduces_between_streams() {
    let _alone = DEVICE.write();
    for (keys, tp) in [(ODD, 3), (WIDE, 2), (r#""hidden_size": 12296"#, 4)] {
        check_split(keys, 40, &[&[1], &[2; 3], &[70, 3]], tp);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sampling_draws_the_tokens_that_the_cpu_draws() {
    let _alone = DEVICE.write();
    let settings = [
        (0.0, 0, 1.0),
        (1.0, 0, 1.0),
        (0.7, 5, 1.0),
        (1.0, 0, 0.6),
        (2.0, 40, 0.8),
        (1e6, 3, 1.0),
        (1e-6, 0, 0.9),
        (1.0, 1 << 20, 1e-6),
    ];
    for (keys, tp) in [
        (r#""vocab_size": 101"#, 1),
        (r#""vocab_size": 40011"#, 1),
        // More logits than a thread keeps in registers.
        (r#""vocab_size": 170011"#, 1),
        (r#""vocab_size": 20011"#, 3),
    ] {
        let [cpu, gpu] = [Device::Cpu, Device::Cuda].map(|device| {
            let requests =
                prompts(&[5, 1, 30, 2, 9, 4, 3, 7])
                    .zip(settings)
                    .map(|(prompt, setting)| {
                        let mut sampling = Sampling::default();
                        (sampling.temperature, sampling.top_k, sampling.top_p) = setting;
                        sampling.seed = u64::MAX / 3;
                        let mut request = Request::new(prompt, 24);
                        request.sampling = sampling;
                        request
                    });
            let (mut engine, requests) = (
                engine(keys, device, Dtype::F32, 8, tp),
                Vec::from_iter(requests),
            );
            // The first two need no filter, so by themselves they sample without gathering.
            [&requests[..2], &requests].map(|some| run(&mut engine, some.iter().cloned()))
        });
        assert_eq!(gpu, cpu, "{keys}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn filler_rows_leave_a_waiting_sequence_alone() {
    let _shared = DEVICE.read();
    let [cpu, gpu] = [Device::Cpu, Device::Cuda].map(|device| {
        // With five pages, sequences are put aside and started again while three run in a graph for four.
        let mut options = support::options();
        (options.device, options.cache_tokens) = (Some(device), Some(5 * 64));
        let mut engine = Engine::load(&checkpoint(ODD), MODEL, &options).unwrap();
        run(
            &mut engine,
            prompts(&[60, 50, 40, 30, 20]).map(|prompt| Request::new(prompt, 40)),
        )
    });
    assert_eq!(gpu, cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_process_decodes_with_one_model_after_another() {
    let _alone = DEVICE.write();
    let [first, other, again] = [ODD, HEADS[2], ODD].map(|keys| {
        let requests = prompts(&[5, 9]).map(|prompt| Request::new(prompt, 8));
        run(
            &mut engine(keys, Device::Cuda, Dtype::F32, WHOLE, 1),
            requests,
        )
    });
    assert!(first == again && first != other);
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_that_does_not_fit_is_refused() {
    let _shared = DEVICE.read();
    let mut options = support::options();
    options.device = Some(Device::Cuda);
    let huge = checkpoint(r#""hidden_size": 65536, "inner_size": 4000000"#);
    let error = Engine::load(&huge, MODEL, &options)
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("does not fit") && error.contains("TiB"),
        "{error}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_deep_model_runs_with_a_cache_that_fills_the_gpu() {
    let _alone = DEVICE.write();
    // Allocated one by one, these weights would take 2 GiB more than their size.
    let keys = r#""layer_count": 300, "hidden_size": 1032, "inner_size": 1032, "kv_heads": 4,
        "head_width": 128, "self_gated": true, "max_position_embeddings": 65536"#;
    let mut options = options(Dtype::Bf16, 1);
    options.device = Some(Device::Cuda);
    let mut engine = Engine::load(&checkpoint(keys), MODEL, &options).unwrap();
    let results = run(
        &mut engine,
        prompts(&[5]).map(|prompt| Request::new(prompt, 3)),
    );
    assert_eq!(results[0].1.len(), 3);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    let cases = [
        (ODD, Dtype::F32),
        (ODD, Dtype::F16),
        (HEADS[4], Dtype::Bf16),
        (HEADS[8], Dtype::F16),
        (HEADS[9], Dtype::Bf16),
    ];
    for sm in [80, 90] {
        for (keys, dtype) in cases {
            let names = compile_kernels(&checkpoint(keys), MODEL, &options(dtype, 1), sm).unwrap();
            let mut all = BTreeSet::from([
                "choose",
                "decode",
                "edit_logits",
                "filter",
                "gather",
                "gemv",
                "region",
                "kv_write",
                "logprobs",
            ]);
            all.insert(if sm == 90 && keys == HEADS[4] {
                "hopper_causal"
            } else {
                "flash"
            });
            all.extend((keys == HEADS[4]).then_some("batch_decode"));
            all.extend((keys == HEADS[9]).then_some("regions"));
            all.extend((sm == 90 && keys != ODD).then_some("hopper_gemm"));
            assert_eq!(BTreeSet::from_iter(names), all, "{keys}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_peers() {
    for (keys, dtype, sm) in [(ODD, Dtype::F16, 80), (WIDE, Dtype::Bf16, 90)] {
        let names = compile_kernels(&checkpoint(keys), MODEL, &options(dtype, 3), sm).unwrap();
        for name in ["arrange", "exchange", "fused_all_reduce"] {
            assert!(names.contains(&name), "{name} with {keys}");
        }
    }
}
