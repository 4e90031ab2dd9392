//! The commands that help to port a model: `inspect`, `--trace`, `--model` and `build`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{LLAMA, assert_fails, checkpoint};
use support::{reference, shardwright, stdout, tensor};

fn forward(case: &Path, output: &Path, flags: &str) -> Command {
    let mut command = shardwright("forward", case, "--device cpu --dtype f32");
    command
        .arg("--inputs")
        .arg(case.join("inputs.safetensors"))
        .arg("--output")
        .arg(output);
    command.args(flags.split_whitespace());
    command
}

fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-3)
    );
}

#[test]
fn every_skeleton_passes_check() {
    let scratch = TempDir::new().unwrap();
    let file = scratch.path().join("skeleton.model");
    let odd = checkpoint(json!({
        "model_type": "7 \"if\"\n", "for": 1, "x": [1, 0.5], "a.b": 192, "hidden": 2, "nested": {"c": "\n"},
    }));
    let cases = support::json(&reference("cases.json"));
    let cases = cases
        .as_object()
        .unwrap()
        .keys()
        .map(|name| reference(name));
    let diffusion =
        ["flux", "flux2-denoise", "wan-i2v"].map(|name| reference("diffusion").join(name));
    for case in cases.chain(diffusion).chain([odd.path().to_owned()]) {
        fs::write(&file, stdout(&mut shardwright("inspect", case, ""))).unwrap();
        stdout(&mut shardwright("check", &file, ""));
    }
    let skeleton = stdout(&mut shardwright("inspect", reference("mamba"), ""));
    assert!(
        skeleton.contains("CausalConv[intermediate](4, bias: true)"),
        "{skeleton}"
    );
    let skeleton = stdout(&mut shardwright("inspect", reference("llama"), ""));
    for line in [
        "layer gate_proj: Linear[hidden -> intermediate]",
        "layer embed_tokens: Embedding[vocab, hidden]",
        "layer layers: [Decoder; num_hidden_layers]",
        "layer norm: RmsNorm[hidden](rms_norm_eps)",
        "lm_head(x)",
    ] {
        assert!(skeleton.contains(line), "{line} is not in {skeleton}");
    }
}

#[test]
fn a_mismatch_lists_what_is_missing_misshapen_and_unexpected() {
    let changes = json!({"mlp_bias": true, "num_key_value_heads": 2, "num_hidden_layers": 3});
    let folder = checkpoint(changes);
    assert_fails(
        &mut shardwright("bench", folder.path(), "--job decode"),
        1,
        &[
            "missing:\n    `model.layers.0.mlp.down_proj.bias` [256]; the nearest name is",
            "misshapen:\n    `model.layers.0.self_attn.k_proj.weight` has shape [128, 256], \
             but the model needs [64, 256] (3 like it)",
            "unexpected:\n    `model.layers.3.input_layernorm.weight` [256]",
        ],
    );
}

#[test]
fn a_trace_has_each_layer_under_its_path_whatever_the_mapping() {
    let (case, scratch) = (reference("llama-uneven"), TempDir::new().unwrap());
    let [whole, split] = ["", "--tp 5 --pp 2"].map(|flags| {
        let trace = scratch.path().join(format!("trace{flags}"));
        stdout(
            forward(&case, &scratch.path().join("out"), flags)
                .arg("--trace")
                .arg(&trace),
        );
        trace
    });
    let (shape, expected) = tensor::<f32>(&case.join("expected.safetensors"), "logits");
    // The head is tied, and still has its own name.
    for name in ["lm_head", "logits"] {
        let (found_shape, found) = tensor::<f32>(&split, name);
        assert_eq!(found_shape, shape);
        assert_close(&found, &expected);
    }
    for name in [
        "model.embed_tokens",
        "model.layers.2",
        "model.layers.3.input_layernorm",
        "model.norm",
        "model.layers.4.self_attn.k_proj",
        "model.layers.1.mlp.down_proj",
    ] {
        let [whole, split] = [&whole, &split].map(|trace| tensor::<f32>(trace, name));
        assert_eq!(whole.0[..2], shape[..2]);
        assert_close(&split.1, &whole.1);
    }
    // A layer's output is its input and both branches, though no kernel adds them within it.
    let [input, attention, mlp, output] = ["1", "2.self_attn", "2.mlp", "2"]
        .map(|name| tensor::<f32>(&split, &format!("model.layers.{name}")).1);
    let sum = Vec::from_iter((0..input.len()).map(|at| input[at] + attention[at] + mlp[at]));
    assert_close(&output, &sum);
}

/// Cargo is a script here, whose program prints its arguments.
#[test]
#[cfg(unix)]
fn a_model_is_built_only_when_it_has_changed() {
    use std::os::unix::fs::PermissionsExt;

    let scratch = TempDir::new().unwrap();
    let [cargo, file, output] = ["cargo", "my.model", "my"].map(|name| scratch.path().join(name));
    let script = r#"#!/bin/sh
        echo built >> "$(dirname "$0")/builds"
        program=$5/$(echo $3 | sed s/dev/debug/)/shardwright-model
        mkdir -p "${program%/*}"
        rm -f "$program"
        printf '#!/bin/sh\necho "$@"\n' > "$program"
        chmod +x "$program""#;
    fs::write(&cargo, script).unwrap();
    fs::set_permissions(&cargo, fs::Permissions::from_mode(0o755)).unwrap();
    let with_cache = |mut command: Command| {
        command
            .env("CARGO", &cargo)
            .env("SHARDWRIGHT_CACHE", scratch.path().join("cache"));
        command
    };
    let plan = || {
        let mut command = with_cache(shardwright("plan", "ckpt", "--tp 3 --model"));
        command.arg(&file);
        command
    };
    let builds = || {
        fs::read_to_string(scratch.path().join("builds"))
            .unwrap()
            .lines()
            .count()
    };

    let llama = fs::read_to_string(LLAMA).unwrap();
    for (text, expected_builds) in [
        (llama.clone(), 1),
        (llama.clone(), 1),
        (llama.replace("1e-6", "1e-5"), 2),
        (llama.clone(), 2),
    ] {
        fs::write(&file, text).unwrap();
        assert!(stdout(&mut plan()).starts_with("plan ckpt --tp 3 --model"));
        assert_eq!(builds(), expected_builds);
    }
    stdout(with_cache(shardwright("build", &file, "--output")).arg(&output));
    assert_eq!(stdout(Command::new(&output).arg("doctor")), "doctor\n");

    for program in scratch
        .path()
        .join("cache/models/programs")
        .read_dir()
        .unwrap()
    {
        fs::write(program.unwrap().path(), "").unwrap();
    }
    assert!(stdout(&mut plan()).starts_with("plan ckpt"));

    fs::write(&file, llama.replace("silu(", "sillu(")).unwrap();
    assert_fails(&mut plan(), 1, &["my.model:", "`silu`"]);
    assert_eq!(builds(), 3);
    fs::write(&file, llama.replace("1e-6", "1e-4")).unwrap();
    assert_fails(
        plan().env("CARGO", "no-cargo"),
        1,
        &["cargo, which comes with Rust"],
    );
}

#[test]
#[ignore = "runs cargo"]
fn a_built_model_gives_the_reference_logits() {
    let (case, scratch) = (reference("llama-uneven"), TempDir::new().unwrap());
    let [output, program] = ["out", "llama"].map(|name| scratch.path().join(name));
    stdout(forward(&case, &output, "--tp 3 --model").arg(LLAMA));
    let expected = tensor::<f32>(&case.join("expected.safetensors"), "logits").1;
    assert_close(&tensor::<f32>(&output, "logits").1, &expected);

    stdout(shardwright("build", LLAMA, "--output").arg(&program));
    assert!(stdout(Command::new(&program).arg("doctor")).contains("models: llama\n"));
}
