//! What each command prints, and what it refuses.

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use support::{reference, shardwright, stdout};
use tempfile::TempDir;

use crate::{LLAMA, assert_fails, checkpoint, generate, words};

#[test]
fn generate_prints_the_continuation_alone_up_to_a_stop_token() {
    let (folder, expected) = (
        checkpoint(json!({})),
        words("expected.safetensors", "generated"),
    );
    assert_eq!(
        generate(&folder, "--max-tokens 16"),
        format!(" {}\n", expected.join(" "))
    );

    let stop = format!(r#"{{"eos_token_id": [2, {}]}}"#, expected[2]);
    fs::write(folder.path().join("generation_config.json"), stop).unwrap();
    assert_eq!(
        generate(&folder, ""),
        format!(" {}\n", expected[..2].join(" "))
    );
}

#[test]
fn a_seed_repeats_its_draws() {
    let folder = checkpoint(json!({}));
    let [first, again, other] = [1, 1, 2]
        .map(|seed| generate(&folder, &format!("--max-tokens 6 --top-k 50 --seed {seed}")));
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn a_config_that_cannot_work_names_the_cause() {
    let cases = [
        (
            json!({"model_type": "whisper"}),
            ["config.json", "\"whisper\""],
        ),
        (
            json!({"rope_scaling": {"type": "spiral"}}),
            ["config.json", "spiral"],
        ),
        (json!({"hidden_act": "gelu"}), ["config.json", "hidden_act"]),
        (
            json!({"hidden_size": "wide"}),
            ["config.json", "hidden_size"],
        ),
        (
            json!({"num_attention_heads": 0}),
            ["config.json", "divides by zero"],
        ),
        (
            json!({"num_key_value_heads": 3}),
            ["config.json", "num_key_value_heads == 0"],
        ),
        (
            json!({"vocab_size": 2_000_000_000}),
            ["config.json", "`vocab`"],
        ),
        (
            json!({"num_hidden_layers": 2_000_000_000}),
            ["config.json", "4096 layers"],
        ),
        (
            json!({"num_hidden_layers": 5}),
            ["`model.layers.4.input_layernorm.weight`", "missing"],
        ),
        (
            json!({"intermediate_size": 200}),
            ["gate_proj.weight` has shape [192, 256]", "[200, 256]"],
        ),
        (
            json!({"max_position_embeddings": 2}),
            ["3 tokens", "context holds 2"],
        ),
    ];
    for (changes, causes) in cases {
        let folder = checkpoint(changes);
        assert_fails(
            shardwright("generate", &folder, "").args(["--prompt", "1 2 3"]),
            1,
            &causes,
        );
    }
}

#[test]
fn flags_that_cannot_work_name_the_cause() {
    let folder = checkpoint(json!({}));
    let cases = [
        ("--tp 9", 1, "`kv, group`: tp can be at most 8"),
        ("--pp 5", 1, "4 layers"),
        ("--top-p 0", 1, "top-p"),
        ("--temperature=-1", 1, "temperature"),
        ("--chat", 1, "template"),
        ("--tp 0", 2, "--tp"),
        ("--dtype f8", 2, "expected f32, bf16 or f16"),
    ];
    for (flags, status, cause) in cases {
        assert_fails(
            shardwright("generate", &folder, flags).args(["--prompt", "1"]),
            status,
            &[cause],
        );
    }
    let mut bare = shardwright("generate", folder.path().join("config.json"), "--prompt 1");
    assert_fails(&mut bare, 1, &["no weights"]);
}

#[test]
fn bad_inputs_name_their_file_and_leave_no_output() {
    let folder = TempDir::new().unwrap();
    let (inputs, output) = (
        folder.path().join("ids.safetensors"),
        folder.path().join("out"),
    );
    let cases: [(&str, &[usize], &[i64], &str); 5] = [
        (
            "input_ids",
            &[1, 2],
            &[1, 256],
            "outside the model's vocabulary",
        ),
        ("input_ids", &[1, 1], &[-4], "-4 is not a token id"),
        ("input_ids", &[2], &[1, 2], "not I64 [batch, tokens]"),
        ("input_ids", &[1, 0], &[], "at least one token"),
        ("attention_mask", &[1, 1], &[1], "no input `attention_mask`"),
    ];
    for (name, shape, ids, cause) in cases {
        let ids = TensorView::new(Dtype::I64, shape.to_vec(), bytemuck::cast_slice(ids)).unwrap();
        safetensors::serialize_to_file([(name, ids)], None, &inputs).unwrap();
        let mut forward = shardwright("forward", reference("llama"), "");
        forward
            .arg("--inputs")
            .arg(&inputs)
            .arg("--output")
            .arg(&output);
        assert_fails(&mut forward, 1, &["ids.safetensors", cause]);
        assert!(!output.exists());
    }
}

#[test]
fn overflow_in_f16_is_an_error_that_suggests_bf16() {
    let folder =
        checkpoint(json!({"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1e6}}));
    assert_fails(
        &mut shardwright("generate", &folder, "--prompt 1 --dtype f16"),
        1,
        &["--dtype bf16"],
    );
}

#[test]
fn a_model_too_large_for_memory_is_refused() {
    let folder = checkpoint(json!({"hidden_size": 1 << 18, "intermediate_size": 1 << 20}));
    let mut bench = shardwright("bench", folder.path().join("config.json"), "--job decode");
    assert_fails(&mut bench, 1, &["does not fit", "TiB"]);
}

#[test]
fn bench_times_a_bare_config() {
    let folder =
        checkpoint(json!({"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}));
    for job in ["decode", "prefill"] {
        let flags = format!("--job {job} --batch 2 --context 8 --json");
        let line = stdout(&mut shardwright(
            "bench",
            folder.path().join("config.json"),
            &flags,
        ));
        let result: Value = serde_json::from_str(&line).unwrap();
        assert_eq!(result["job"], job);
        for figure in ["ms", "gb_per_s", "tflop_per_s"] {
            assert!(result[figure].as_f64().unwrap() > 0.0, "{line}");
        }
    }
}

#[test]
fn tune_has_nothing_to_do_on_the_cpu_and_checks_its_flags() {
    let tune = |flags| shardwright("tune", reference("llama"), &format!("--device cpu {flags}"));
    assert_fails(
        &mut tune("--tp 2 --strategy merge"),
        0,
        &["nothing to tune"],
    );
    assert_fails(
        &mut tune("--strategy fast"),
        2,
        &["broadcast, merge or parallel"],
    );
    assert_fails(
        &mut tune("--graph-tokens 64,100"),
        1,
        &["multiple of 8", "not 100"],
    );
    assert_fails(&mut tune("--graph-tokens 8200"), 1, &["to 8192"]);
    assert_fails(
        &mut tune("--token-budget 8193"),
        1,
        &["budget is 1 to 8192"],
    );
    assert_fails(&mut tune("--no-tuning"), 1, &["--again"]);
    assert_fails(&mut tune("--height 64"), 1, &["for diffusion models"]);
}

#[test]
fn check_and_emit_read_model_files() {
    assert_eq!(stdout(&mut shardwright("check", LLAMA, "")), "");
    assert!(stdout(&mut shardwright("emit", LLAMA, "")).contains("pub struct Decoder"));
    assert!(stdout(&mut shardwright("emit", LLAMA, "--ir shard")).contains("all_reduce"));
    let hints = stdout(&mut shardwright(
        "check",
        "tests/models/auto.model",
        "--hints",
    ));
    assert!(
        hints.contains("auto.model:14: @shard(tp) axis kv, group\n"),
        "{hints}"
    );

    let folder = TempDir::new().unwrap();
    let broken = folder.path().join("broken.model");
    let text = fs::read_to_string(LLAMA).unwrap();
    fs::write(
        &broken,
        text.replace("silu(", "sliu(")
            .replace("= head_dim", "= head_din"),
    )
    .unwrap();
    assert_fails(
        &mut shardwright("check", &broken, ""),
        1,
        &["broken.model:19", "`head_dim`", "`silu`"],
    );
    assert_fails(
        &mut shardwright("emit", Path::new("absent.model"), ""),
        1,
        &["absent.model"],
    );
}

#[test]
fn doctor_and_cuda_agree_on_what_is_missing() {
    let report = stdout(Command::new(env!("CARGO_BIN_EXE_shardwright")).arg("doctor"));
    for subject in ["models: bert", "driver: ", "NVRTC: ", "cuBLASLt: "] {
        assert!(report.contains(subject), "{report}");
    }
    let mut missing = report
        .lines()
        .filter_map(|line| line.strip_prefix("missing "));
    if let Some(missing) = missing.find(|it| !it.starts_with("cuDNN") && !it.starts_with("NCCL")) {
        let (_, cause) = missing.split_once(": ").unwrap();
        assert_fails(
            &mut shardwright("bench", reference("llama"), "--job decode --device cuda"),
            1,
            &[cause],
        );
    }
}

/// Pip's libraries have only versioned names.
#[test]
#[ignore = "needs NVRTC"]
fn doctor_finds_the_library_that_compiles() {
    let report = stdout(Command::new(env!("CARGO_BIN_EXE_shardwright")).arg("doctor"));
    assert!(report.contains("ok       NVRTC: 1"), "{report}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_start_finds_its_kernels_and_no_cache_is_needed() {
    let folder = checkpoint(json!({}));
    let start = |cache: &str| {
        let mut command = shardwright(
            "generate",
            &folder,
            "--prompt 1 --max-tokens 4 --device cuda",
        );
        command.env("SHARDWRIGHT_CACHE", folder.path().join(cache));
        let output = command.env("RUST_LOG", "info").output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(
            log.contains("loaded in") && log.contains("more tokens"),
            "{log}"
        );
        (output.stdout, log.contains("compiling"))
    };
    let [first, second, unwritable] = ["cache", "cache", "config.json/cache"].map(start);
    assert!(first.1 && !second.1 && unwritable == first && second.0 == first.0);
}

#[test]
fn the_readme_quotes_the_model_and_its_rust() {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let rust = stdout(&mut shardwright("emit", LLAMA, ""));
    let quotes: Vec<_> = include_str!("../../README.md")
        .split("```text")
        .skip(1)
        .collect();
    assert_eq!(quotes.len(), 2);
    for (quote, whole) in quotes
        .iter()
        .zip([fs::read_to_string(LLAMA).unwrap(), rust])
    {
        for piece in quote.split("```").next().unwrap().split("\n\n") {
            assert!(squeezed(&whole).contains(&squeezed(piece)), "{piece}");
        }
    }
}

#[test]
fn drafts_are_reported() {
    let flags = "--job decode --context 2 --batch 2 --draft 2 --device cpu --json";
    let report = stdout(&mut shardwright(
        "bench",
        reference("deepseek-v3-mtp"),
        flags,
    ));
    let report: Value = serde_json::from_str(&report).unwrap();
    let [drafted, accepted] = ["drafted", "accepted"].map(|key| report[key].as_u64().unwrap());
    assert!(accepted < drafted, "{report}");
}
