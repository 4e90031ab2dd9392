//! Runs what the release showed its users.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use shardwright::testing::relative_error;
use support::{json, reference, stdout, tensor};
use tempfile::TempDir;

fn program(name: &str) -> Command {
    Command::new(env::var_os(format!("CARGO_BIN_EXE_{name}")).unwrap())
}

#[test]
fn programs_that_check_themselves_pass() {
    for name in [
        "derive_macros",
        "extern_kernel",
        "own_model",
        "doc_inline",
        "doc_checks_and_blocks",
        "doc_config",
        "doc_layer",
    ] {
        stdout(&mut program(&format!("v0_{name}")));
    }
}

/// A folder on disk comes before the hub's model of that name.
#[test]
fn programs_that_name_a_model_generate() {
    let scratch = TempDir::new().unwrap();
    for (name, id, case) in [
        ("v0_tutorial", "distilbert/distilgpt2", "gpt2"),
        (
            "v0_doc_engine",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "llama",
        ),
        ("v0_engine", "any", "llama"),
    ] {
        let folder = scratch.path().join(id);
        fs::create_dir_all(&folder).unwrap();
        for file in ["config.json", "model.safetensors"] {
            fs::copy(reference(case).join(file), folder.join(file)).unwrap();
        }
        let vocab: Value = (0..256).map(|id| (format!("word{id}"), id)).collect();
        let tokenizer =
            json!({"model": {"type": "WordLevel", "unk_token": "word7", "vocab": vocab}});
        let settings =
            json!({"tokenizer_class": "TokenizersBackend", "chat_template": "{{ messages }}"});
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
        fs::write(folder.join("tokenizer_config.json"), settings.to_string()).unwrap();
        let text = stdout(program(name).args([id, "Hello"]).current_dir(&scratch));
        assert!(text.contains("word"), "{name}: {text}");
    }
}

#[test]
fn a_build_script_compiles_a_model_with_an_extern_block() {
    let scratch = TempDir::new().unwrap();
    fs::create_dir(scratch.path().join("src")).unwrap();
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("0.1.0/docs/language/custom.model");
    fs::copy(model, scratch.path().join("src/tiny.model")).unwrap();
    stdout(
        program("v0_doc_build_script")
            .current_dir(&scratch)
            .env("OUT_DIR", scratch.path()),
    );
    assert!(
        fs::read_to_string(scratch.path().join("tiny.rs"))
            .unwrap()
            .contains("ARCHITECTURE")
    );
}

/// The types of language model that the release runs with any layers.
const RELEASED: [&str; 9] = [
    "deepseek_v3",
    "gpt_neox",
    "llama",
    "mamba",
    "mamba2",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
];

#[test]
fn the_releases_models_give_the_reference_results() {
    let output = tempfile::NamedTempFile::new().unwrap();
    for (folder, result) in [("", "logits"), ("diffusion", "sample")] {
        let cases = json(&reference(folder).join("cases.json"));
        let is_released = |(_, facts): &(_, &Value)| {
            let model = facts["model"].as_str().unwrap_or_default();
            result == "sample"
                || RELEASED.contains(&model)
                || model == "nemotron_h" && facts["experts"] == 0
        };
        let is_one_call =
            |(_, facts): &(_, &Value)| facts["kind"] != "denoise" && facts["lora_rank"].is_null();
        for (name, _) in cases
            .as_object()
            .unwrap()
            .iter()
            .filter(is_one_call)
            .filter(is_released)
        {
            let (case, mut forward) = (reference(folder).join(name), program("compat"));
            forward.arg("forward").arg(&case).args([
                "--device=cpu",
                "--dtype=f32",
                "--tp=2",
                "--pp=2",
            ]);
            stdout(
                forward
                    .arg("--inputs")
                    .arg(case.join("inputs.safetensors"))
                    .arg("--output")
                    .arg(output.path()),
            );
            let [found, expected] =
                [output.path(), &case.join("expected.safetensors")].map(|it| tensor(it, result).1);
            assert!(
                found.len() == expected.len() && relative_error(&found, &expected) < 1e-4,
                "{name}"
            );
        }
    }
}
