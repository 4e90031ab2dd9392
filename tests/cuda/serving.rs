//! The steps of a busy server: large batches, prompts beside decoding, and the sampler.

use std::collections::BTreeMap;

use shardwright::testing::relative_error;
use shardwright_runtime::{Device, Dtype, Engine, Logprobs, Options, Quantize, Request, TokenMask};
use support::{events_of, log_sum_exp, logits_of, tokens_of};

use super::{DEVICE, MODEL, TOLERANCES, WHOLE, checkpoint, options_on, prompts};

const NEW_TOKENS: usize = 12;
const HEADS: [&str; 5] = [
    r#""head_width": 128, "group_size": 4, "kv_heads": 3"#,
    r#""head_width": 64, "group_size": 1, "interleaved": true, "window": 70"#,
    r#""head_width": 128, "group_size": 11, "kv_heads": 1, "turned": 20, "cap": 2.0"#,
    r#""head_width": 256, "rotary": "none""#,
    r#""head_width": 80, "window": 100"#,
];

fn load(keys: &str, options: &Options) -> Engine {
    Engine::load(&checkpoint(keys), MODEL, options).unwrap()
}

fn options(device: Device, dtype: Dtype) -> Options {
    let mut options = options_on(device, dtype, WHOLE, 1);
    (
        options.max_batch,
        options.cache_tokens,
        options.prefix_caching,
    ) = (200, Some(1 << 16), false);
    options
}

/// Mostly short, so that many decode at once, and a few that many warps share.
fn texts() -> Vec<Vec<u32>> {
    let lengths = (0..150).map(|n| {
        NEW_TOKENS
            + if n % 50 == 7 {
                700 + n
            } else {
                1 + n * 29 % 140
            }
    });
    prompts(&Vec::from_iter(lengths)).collect()
}

/// The last tokens of each text are forced by a mask. Texts join in waves, while the earlier ones decode.
fn forced(engine: &mut Engine, texts: &[Vec<u32>]) -> Vec<Logprobs> {
    let (mut waiting, mut found) = (texts.iter(), BTreeMap::<_, Vec<_>>::new());
    while waiting.len() > 0 || !engine.is_idle() {
        for text in waiting.by_ref().take(30) {
            let (prompt, rest) = text.split_at(text.len() - NEW_TOKENS);
            let (mut request, rest) = (Request::new(prompt.into(), NEW_TOKENS), rest.to_vec());
            request.logprobs = Some(20);
            request.mask = Some(TokenMask::new(move |generated, words| {
                let id = rest[generated.len()];
                words[id as usize / 32] = 1 << (id % 32);
            }));
            engine.add(request).unwrap();
        }
        for event in engine.step().unwrap() {
            found
                .entry(event.sequence)
                .or_default()
                .extend(event.logprobs);
        }
    }
    found.into_values().flatten().collect()
}

/// For each forced token, the error of the top logits.
fn errors(keys: &str, options: &Options, exact: &[Vec<f32>]) -> Vec<f64> {
    let found = forced(&mut load(keys, options), &texts());
    assert_eq!(found.len(), exact.len());
    let error = |(found, logits): (Logprobs, &Vec<f32>)| {
        let total = log_sum_exp(logits);
        let pairs = found.top.into_iter().chain([(found.token, found.logprob)]);
        let (found, due): (Vec<_>, Vec<_>) = pairs
            .map(|(id, logprob)| (logprob + total, logits[id as usize]))
            .unzip();
        relative_error(&found, &due)
    };
    found.into_iter().zip(exact).map(error).collect()
}

fn exact(keys: &str) -> Vec<Vec<f32>> {
    let mut engine = load(keys, &options(Device::Cpu, Dtype::F32));
    let rows = |mut text: Vec<u32>| {
        text.pop();
        let mut logits = logits_of(&mut engine, text);
        logits.split_off(logits.len() - NEW_TOKENS)
    };
    texts().into_iter().flat_map(rows).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn attention_of_large_batches_with_and_without_prompts() {
    let _shared = DEVICE.read();
    for keys in HEADS {
        let exact = exact(keys);
        for (dtype, tolerance) in TOLERANCES {
            for (row, error) in errors(keys, &options(Device::Cuda, dtype), &exact)
                .into_iter()
                .enumerate()
            {
                assert!(
                    error < tolerance,
                    "{dtype}, row {row}: {error:.1e} with {keys}"
                );
            }
        }
    }
}

/// Coarse rounding makes any difference grow, so each device is compared with the unrounded result.
#[test]
#[ignore = "needs a GPU"]
fn the_same_over_an_fp8_cache() {
    let _shared = DEVICE.read();
    for (keys, dtype) in HEADS
        .into_iter()
        .zip([Dtype::Bf16, Dtype::F16].into_iter().cycle())
    {
        let exact = exact(keys);
        let [gpu, cpu] = [Device::Cuda, Device::Cpu].map(|device| {
            let mut options = options(device, dtype);
            options.kv_dtype = Some(Quantize::Fp8);
            let errors = errors(keys, &options, &exact);
            (
                errors.iter().sum::<f64>(),
                errors.into_iter().fold(0.0, f64::max),
            )
        });
        let is_alike = (0.85..1.15).contains(&(gpu.0 / cpu.0)) && gpu.1 < 2.0 * cpu.1;
        assert!(is_alike, "{gpu:?} against {cpu:?} with {keys}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn min_p_penalties_and_logprobs_over_a_wide_vocabulary() {
    let _alone = DEVICE.write();
    let settings = [
        (0.0, 0.0, 0),
        (1.0, 0.3, 0),
        (2.0, 0.6, 40),
        (1.0, 1.0, 0),
        (0.8, 0.0, 0),
    ];
    let request = |(prompt, setting)| {
        let mut request = Request::new(prompt, 20);
        (
            request.sampling.temperature,
            request.sampling.min_p,
            request.sampling.top_k,
        ) = setting;
        let processors = request.processors.get_or_insert_default();
        (processors.presence_penalty, processors.frequency_penalty) = (-3.0, 0.9);
        (request.logprobs, request.prompt_logprobs) = (Some(20), Some(3));
        request
    };
    let requests = Vec::from_iter(prompts(&[5, 1, 30, 2, 9]).zip(settings).map(request));
    for (keys, tp) in [
        (r#""vocab_size": 170011"#, 1),
        (r#""vocab_size": 20011"#, 3),
    ] {
        let [cpu, gpu] = [Device::Cpu, Device::Cuda].map(|device| {
            let mut engine = load(keys, &options_on(device, Dtype::F32, 8, tp));
            // The first and the last need no filter, so they keep the vocabulary split.
            [&requests[..1], &requests[4..], &requests]
                .map(|some| events_of(&mut engine, some))
                .concat()
                .concat()
        });
        assert_eq!(tokens_of(&gpu), tokens_of(&cpu), "{keys}");
        let [cpu, gpu] = [cpu, gpu].map(|events| {
            let all = events
                .into_iter()
                .flat_map(|it| it.prompt_logprobs.into_iter().chain(it.logprobs));
            Vec::from_iter(
                all.flat_map(|it| it.top.into_iter().map(|top| top.1).chain([it.logprob])),
            )
        });
        assert_eq!(gpu.len(), cpu.len());
        assert!(
            gpu.iter().zip(cpu).all(|(a, b)| (a - b).abs() < 1e-4),
            "{keys}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_step_waits_for_a_kernel_or_a_graph_after_warm_up() {
    let _shared = DEVICE.read();
    let load = "--device cuda --dtype bf16 --job throughput --requests 90 --batch 20 --context 70 --output-tokens 9";
    for (case, flags) in [
        ("llama", "--penalties --logprobs 2"),
        ("deepseek-v3-mtp", "--draft 2 --token-budget 96"),
    ] {
        let mut command = support::shardwright(
            "bench",
            support::reference(case),
            &format!("{load} {flags}"),
        );
        let output = command
            .env("RUST_LOG", "shardwright_runtime::cuda=debug")
            .output()
            .unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        let (before, after) = log.split_once("warmed up").unwrap();
        assert!(
            before.contains("capturing")
                && !after.contains("capturing")
                && !after.contains("compiling"),
            "{after}"
        );
    }
}
