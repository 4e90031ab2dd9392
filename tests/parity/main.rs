//! The shipped architectures against what transformers, diffusers and PEFT compute.

mod adapters;
mod diffusion;
mod edits;
mod embeddings;
mod encoders;
mod generation;
mod integers;
mod pictures;
mod quantized;
mod text;
mod tutorial;

use std::iter::once;
use std::panic::catch_unwind;
use std::path::Path;

use itertools::iproduct;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use serde_json::{Value, json};
use shardwright::testing::relative_error;
use shardwright::{Checkpoint, Engine, Message, Request, Tokenizer};
use support::{json, reference, refuses, remaining_tokens, shardwright, stdout, tensor};
use tempfile::TempDir;

use crate::edits::EXACT;

const F32_TOLERANCE: f64 = 1e-4;

/// What is known of each language model's case, by its folder.
fn index() -> Value {
    let in_folder = |folder| {
        let cases = json(&reference(folder).join("cases.json"));
        let cases = cases.as_object().unwrap().clone().into_iter();
        cases.map(move |(name, facts)| (format!("{folder}{name}"), facts))
    };
    ["", "quantized/"].into_iter().flat_map(in_folder).collect()
}

fn cases() -> impl Iterator<Item = String> {
    Vec::from_iter(index().as_object().unwrap().keys().cloned()).into_iter()
}

/// The cases that a debug build can afford to run many times.
fn small_cases() -> impl Iterator<Item = String> {
    cases().filter(|name| reference(name).join("variants.json").exists())
}

fn cases_with_experts() -> impl Iterator<Item = String> {
    let index = index();
    cases().filter(move |name| index[name]["experts"] != 0)
}

/// Runs a checkpoint on a case's inputs, and returns the file of results.
fn forward(checkpoint: &Path, case: &str, flags: &str) -> tempfile::TempPath {
    let output = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    stdout(
        shardwright("forward", checkpoint, flags)
            .arg("--inputs")
            .arg(reference(case).join("inputs.safetensors"))
            .arg("--output")
            .arg(&output),
    );
    output
}

/// Runs reference cases, with the tolerances of `reference/README.md`.
fn check(names: impl Iterator<Item = String>, device: &str, dtype: &str, flags: &str) {
    let index = index();
    for name in names {
        let expected = reference(&name).join("expected.safetensors");
        let more = if dtype == "f32" { "--generate 16" } else { "" };
        let drafts = index[&name].get("draft_bf16_error").is_some();
        let draft = if drafts { "--draft 2" } else { "" };
        let flags = format!("--device {device} --dtype {dtype} {more} {draft} {flags}");
        let output = forward(&reference(&name), &name, &flags);

        for prefix in ["", "draft_"].into_iter().take(1 + usize::from(drafts)) {
            let logits = format!("{prefix}logits");
            let [found, wanted] = [&*output, &expected].map(|path| tensor::<f32>(path, &logits));
            assert_eq!(found.0, wanted.0);
            let error = relative_error(&found.1, &wanted.1);
            let bf16_error = index[&name][format!("{prefix}bf16_error")]
                .as_f64()
                .unwrap();
            let allowed = match dtype {
                "f32" => 0.0..F32_TOLERANCE,
                _ if let Some(own) = index[&name]["quantized_error"].as_f64() => 2e-5..1.3 * own,
                "f16" if index[&name]["experts"] == 0 => 2e-5..0.5 * bf16_error,
                _ => 2e-5..2.0 * bf16_error,
            };
            assert!(
                allowed.contains(&error),
                "{name} [{flags}]: {logits} {error:.1e}"
            );
        }
        if dtype == "f32" {
            assert_eq!(
                tensor::<i64>(&output, "generated"),
                tensor(&expected, "generated"),
                "{name} [{flags}]"
            );
        }
    }
}

/// A case's weights under another config.
fn reconfigured(case: &str, config: &Value) -> TempDir {
    let (folder, weights) = (tempfile::tempdir().unwrap(), "model.safetensors");
    std::fs::copy(reference(case).join(weights), folder.path().join(weights)).unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn on_one_rank() {
    check(cases(), "cpu", "f32", "");
}

#[test]
fn split_over_ranks() {
    let index = index();
    for name in cases() {
        let heads = index[&name]["heads"].as_u64().filter(|&heads| heads > 0);
        let tp = heads.map_or(5, |heads| heads.min(5));
        let flags = format!("--tp {tp} --pp 4 --chunk 7");
        check(once(name), "cpu", "f32", &flags);
    }
}

#[test]
fn with_experts_dealt_out() {
    // Two sequences leave one of three groups with none.
    for flags in ["--tp 4 --ep 2", "--tp 3 --ep 3 --attention-dp --pp 2"] {
        check(cases_with_experts(), "cpu", "f32", flags);
    }
}

#[test]
fn token_by_token() {
    check(small_cases(), "cpu", "f32", "--chunk 1 --max-batch 1");
}

#[test]
fn in_narrow_types() {
    check(small_cases(), "cpu", "bf16", "");
    check(small_cases(), "cpu", "f16", "--chunk 7");
    // Another order of sums changes other routes.
    check(cases_with_experts(), "cpu", "bf16", "--tp 2");
}

#[test]
fn under_other_configs() {
    for case in small_cases() {
        let expected = reference(&case).join("variants.safetensors");
        let variants = json(&reference(&case).join("variants.json"));
        for (name, config) in variants.as_object().unwrap() {
            let checkpoint = reconfigured(&case, config);
            let output = forward(checkpoint.path(), &case, &format!("{EXACT} --tp 2"));
            let (shape, logits) = tensor::<f32>(&output, "logits");
            let sequences = logits.chunks(shape[1] * shape[2]);
            let last = Vec::from_iter(sequences.map(|rows| &rows[rows.len() - shape[2]..]));
            let error = relative_error(&last.concat(), &tensor(&expected, name).1);
            assert!(error < F32_TOLERANCE, "{case}, {name}: {error:.1e}");
        }
    }
}

#[test]
fn absent_null_and_mixed_keys_mean_what_they_do_in_python() {
    for entry in json(&reference("defaults.json")).as_array().unwrap() {
        let case = entry["case"].as_str().unwrap();
        let folder = edits::copy_of(case);
        // Python writes what JSON has no word for.
        let text = std::fs::read_to_string(reference(case).join("config.json")).unwrap();
        let mut config: Value = text.replace(" Infinity", " 1e300").parse().unwrap();
        let keys = |mode| {
            entry[mode]
                .as_array()
                .into_iter()
                .flatten()
                .flat_map(Value::as_str)
        };
        keys("absent").for_each(|key| drop(config.as_object_mut().unwrap().remove(key)));
        for (key, value) in entry["set"].as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        keys("null").for_each(|key| config[key] = Value::Null);
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();

        let output = forward(folder.path(), case, EXACT);
        let name = if case.starts_with("diffusion") {
            "sample"
        } else {
            "logits"
        };
        let (_, found) = tensor::<f32>(&output, name);
        let wanted: Vec<f32> = serde_json::from_value(entry["values"].clone()).unwrap();
        let error = relative_error(&found[found.len() - wanted.len()..], &wanted);
        assert!(error < F32_TOLERANCE, "{entry}: {error:.1e}");
    }
}

#[test]
fn kimi_k2_is_deepseek_v3() {
    let case = "deepseek-v3";
    let mut config = json(&reference(case).join("config.json"));
    config["model_type"] = json!("kimi_k2");
    let output = forward(reconfigured(case, &config).path(), case, EXACT);
    let [found, wanted] =
        [&*output, &reference(case).join("expected.safetensors")].map(|it| tensor(it, "logits").1);
    assert!(relative_error(&found, &wanted) < F32_TOLERANCE);
}

#[test]
fn what_is_not_implemented_is_refused() {
    for (case, key, value, cause) in [
        (
            "deepseek-v3",
            "scoring_func",
            json!("softmax"),
            "`scoring_func`",
        ),
        ("deepseek-v3", "n_group", json!(3), "% n_group"),
        (
            "deepseek-v3",
            "num_experts_per_tok",
            json!(9),
            "topk_group *",
        ),
        (
            "qwen3-moe",
            "decoder_sparse_step",
            json!(0),
            "divides by zero",
        ),
        ("gpt-neox", "hidden_act", json!("mish"), "`hidden_act`"),
        ("gpt-neox", "is_causal", json!(false), "is_causal"),
        ("mistral", "is_causal", json!(false), "is_causal"),
        ("llama", "is_causal", json!(false), "is_causal"),
        ("gpt-neox", "num_attention_heads", json!(5), "hidden_size %"),
        ("mistral", "hidden_act", json!("mish"), "`hidden_act`"),
        ("nemotron-h-uneven", "is_causal", json!(false), "is_causal"),
        ("mamba", "conv_kernel", json!(17), "16 taps"),
        ("mamba", "state_size", json!(257), "at most 256"),
        ("mamba2-groups", "n_groups", json!(5), "% n_groups"),
        ("mamba2-groups", "time_step_limit", json!([1]), "len("),
        (
            "nemotron-h-uneven",
            "layers_block_type",
            json!("M-X"),
            "\"X\"",
        ),
        (
            "llama4",
            "num_experts_per_tok",
            json!(2),
            "num_experts_per_tok == 1",
        ),
        (
            "gemma4",
            "use_bidirectional_attention",
            json!("all"),
            "`use_bidirectional_attention`",
        ),
        (
            "gemma4",
            "per_layer_config",
            json!({"1": {"head_dim": 16}, "3": {"head_dim": 8}}),
            "`per_layer_config.3`",
        ),
        (
            "gpt-oss",
            "rope_parameters",
            json!(null),
            "`rope_parameters.rope_type`",
        ),
        ("phi3", "partial_rotary_factor", json!(0.5), "3 factors"),
        ("deepseek-v32", "index_topk", json!(4097), "at most 4096"),
        ("qwen3.5", "linear_key_head_dim", json!(257), "at most 256"),
        ("qwen2", "num_key_value_heads", json!(2), "heads %"),
        ("qwen3", "layer_types", json!(["conv"]), "\"conv\""),
        ("qwen3", "layer_types", json!(["full_attention"]), "len("),
        ("qwen3", "sliding_window", json!(null), "sliding_window"),
        ("qwen3", "use_sliding_window", json!(false), "use_sliding"),
    ] {
        let mut config = json(&reference(case).join("config.json"));
        config[key] = value;
        let checkpoint = reconfigured(case, &config);
        refuses(&mut shardwright("plan", checkpoint.path(), ""), cause);
    }
}

/// Runs each case in each type and with each of the flags. Starting a process takes most of a run,
/// so several go at once, and one that fails stops no other.
fn check_on_gpu(names: impl Iterator<Item = String>, dtypes: &[&str], all_flags: &[&str]) {
    let runs = Vec::from_iter(iproduct!(names, dtypes, all_flags));
    let pool = ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let failed: Vec<_> = pool.install(|| {
        runs.par_iter()
            .filter(|(name, dtype, flags)| {
                catch_unwind(|| check(once(name.clone()), "cuda", dtype, flags)).is_err()
            })
            .collect()
    });
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    let flags = ["", "--chunk 1", "--chunk 7", "--max-batch 1"];
    check_on_gpu(cases(), &["f32", "bf16", "f16"], &flags);
}

#[test]
#[ignore = "needs a GPU"]
fn split_on_one_gpu() {
    let flags = [
        "--tp 2 --devices 0,0",
        "--tp 3 --devices 0,0,0 --all-reduce peer --chunk 7",
        "--tp 2 --pp 2 --devices 0,0,0,0 --pp-boundary reduce-scatter --all-reduce peer",
        "--pp 4 --devices 0,0,0,0",
        "--shares 2,1,1 --all-reduce streams --chunk 1",
    ];
    check_on_gpu(cases(), &["f32"], &flags);
}

#[test]
#[ignore = "needs a GPU"]
fn experts_split_on_one_gpu() {
    let flags = [
        "--tp 4 --ep 4 --devices 0,0,0,0",
        "--tp 3 --ep 3 --attention-dp --devices 0,0,0",
    ];
    check_on_gpu(cases_with_experts(), &["f32"], &flags);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_the_gpu() {
    let mut options = support::options();
    options.dtype = Some(shardwright::Dtype::Bf16);
    // What differs between the two lies in our own kernels, which `tests/cuda/` compiles for both.
    let names = small_cases().chain(["llama", "mamba2"].map(String::from));
    for (name, sm) in names.zip([80, 90].into_iter().cycle()) {
        let checkpoint = Checkpoint::open(reference(&name).to_str().unwrap()).unwrap();
        let models = shardwright::models::ALL;
        let names = shardwright_runtime::compile_kernels(&checkpoint, models, &options, sm);
        assert!(names.unwrap().contains(&"gemv"));
    }
}

#[test]
#[ignore = "downloads 270 MB, and is slow without --release"]
fn smollm2_continues_as_in_transformers() {
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tokenizer = Tokenizer::open(&checkpoint).unwrap();
    let mut options = support::options();
    options.dtype = Some(shardwright::Dtype::F32);
    let mut engine = Engine::load(&checkpoint, shardwright::models::ALL, &options).unwrap();
    for case in json(&reference("smollm2.json")).as_array().unwrap() {
        let prompt = case["prompt"].as_str().unwrap();
        let ids = if case["chat"] == true {
            tokenizer.encode_chat(&[Message::user(prompt)])
        } else {
            tokenizer.encode(prompt)
        };
        let mut request = Request::new(ids.unwrap(), case["max_tokens"].as_u64().unwrap() as usize);
        assert_eq!(serde_json::json!(request.prompt), case["prompt_ids"]);
        request.stop = checkpoint.stop_tokens().unwrap();
        let mut stream = tokenizer.stream(&request.prompt);
        engine.add(request).unwrap();
        let tokens = remaining_tokens(&mut engine);
        assert_eq!(serde_json::json!(tokens), case["generated_ids"]);
        let text: String = tokens
            .iter()
            .map(|&token| stream.push(token).unwrap())
            .collect();
        assert_eq!(
            text + &stream.finish().unwrap(),
            case["text"].as_str().unwrap()
        );
    }
}
