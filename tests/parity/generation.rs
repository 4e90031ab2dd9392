//! The settings of `generation_config.json` against transformers' `generate`.

use std::path::Path;

use serde_json::{Value, json};
use shardwright::{Checkpoint, Dtype, Engine, Options, Request};
use tempfile::TempDir;

use crate::edits::copy_of;
use crate::forward;
use support::remaining_tokens;
use support::{json, reference, tensor};

/// A checkpoint with each of the settings, its case's name, and what it generates.
fn cases() -> impl Iterator<Item = (TempDir, String, Value)> {
    let all = json(&reference("generation.json"))
        .as_array()
        .unwrap()
        .clone();
    all.into_iter().map(|case| {
        let name = case["case"].as_str().unwrap();
        let folder = copy_of(name);
        let file = folder.path().join("generation_config.json");
        std::fs::write(file, case["settings"].to_string()).unwrap();
        (folder, name.to_owned(), case)
    })
}

fn generated(checkpoint: &Path, name: &str, flags: &str) -> Value {
    let output = forward(
        checkpoint,
        name,
        &format!("--dtype f32 --generate 16 {flags}"),
    );
    json!(Vec::from_iter(
        tensor::<i64>(&output, "generated").1.chunks(16)
    ))
}

/// Without logits, the engine runs ahead of the host where it can.
fn check_engine(device: &str, configure: fn(&mut Options)) {
    for (folder, name, case) in cases() {
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
        let mut options = support::options();
        (options.device, options.dtype) = (device.parse().ok(), Some(Dtype::F32));
        (options.drafts, options.cache_tokens) =
            (2 * usize::from(name.ends_with("mtp")), Some(512));
        configure(&mut options);
        let mut engine = Engine::load(&checkpoint, shardwright::models::ALL, &options).unwrap();
        let (shape, ids) = tensor::<i64>(&folder.path().join("inputs.safetensors"), "input_ids");
        let generate = |prompt: &[i64]| {
            let mut request = Request::new(prompt.iter().map(|&id| id as u32).collect(), 16);
            request.stop.extend(
                case["settings"]["eos_token_id"]
                    .as_u64()
                    .map(|id| id as u32),
            );
            engine.add(request).unwrap();
            remaining_tokens(&mut engine)
        };
        let found = Vec::from_iter(ids.chunks(shape[1]).map(generate));
        assert_eq!(
            json!(found),
            case["generated"],
            "{name}: {}",
            case["settings"]
        );
    }
}

fn check_forward(flags: &str) {
    for (folder, name, case) in cases().filter(|(_, name, _)| !name.ends_with("mtp")) {
        let found = generated(folder.path(), &name, flags);
        assert_eq!(found, case["generated"], "{}", case["settings"]);
    }
}

#[test]
fn the_checkpoints_settings_apply_by_default() {
    check_engine("cpu", |_| {});
}

#[test]
fn they_apply_under_a_mapping() {
    check_forward("--device cpu --tp 3 --pp 2");
}

#[test]
fn flags_stand_in_for_them() {
    let (folder, name, case) = cases().next().unwrap();
    let flags = format!(
        "--device cpu --repetition-penalty {}",
        case["settings"]["repetition_penalty"]
    );
    assert_eq!(
        generated(&reference(&name), &name, &flags),
        case["generated"]
    );
    let usual = generated(&reference(&name), &name, "--device cpu");
    for flags in ["--repetition-penalty 1", "--no-generation-config"] {
        assert_eq!(
            generated(folder.path(), &name, &format!("--device cpu {flags}")),
            usual
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn they_apply_on_the_gpu() {
    // Ranks on streams need that.
    support::in_own_process(|| {
        check_engine("cuda", |_| {});
        check_engine("cuda", |options| {
            (options.mapping.tp, options.all_reduce) = (3, shardwright::AllReduce::Streams);
        });
        check_forward("--device cuda");
    });
}
