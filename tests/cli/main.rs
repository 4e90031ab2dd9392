//! The command, as a user runs it.

mod authoring;
mod bench;
mod commands;
mod editor;
mod faults;
mod plan;
mod prompts;
mod serve;

use std::fs;

use serde_json::{Value, json};
use support::{assert_fails, reference, shardwright, stdout, tensor};
use tempfile::TempDir;

const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/llama.model");

/// The `llama` case with some config keys changed, and a tokenizer whose words are the ids.
fn checkpoint(changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let write =
        |name: &str, value: Value| fs::write(folder.path().join(name), value.to_string()).unwrap();
    fs::copy(
        reference("llama/model.safetensors"),
        folder.path().join("model.safetensors"),
    )
    .unwrap();
    let mut config = support::json(&reference("llama/config.json"));
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    write("config.json", config);
    let vocab: Value = (0..256).map(|id| (id.to_string(), id)).collect();
    let model = json!({"type": "WordLevel", "unk_token": "0", "vocab": vocab});
    write(
        "tokenizer.json",
        json!({"pre_tokenizer": {"type": "Whitespace"}, "model": model}),
    );
    folder
}

/// The first row of a tensor of the `llama` case, as words.
fn words(file: &str, name: &str) -> Vec<String> {
    let (shape, ids) = tensor::<i64>(&reference("llama").join(file), name);
    ids[..shape[1]].iter().map(i64::to_string).collect()
}

fn generate(folder: &TempDir, flags: &str) -> String {
    let prompt = words("inputs.safetensors", "input_ids").join(" ");
    stdout(shardwright("generate", folder, flags).args(["--dtype", "f32", "--prompt", &prompt]))
}
