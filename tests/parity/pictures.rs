//! `generate` on whole pipelines, against diffusers.

use std::fs::File;
use std::io::BufReader;
use std::process::Command;

use serde_json::json;
use support::{refuses, stdout, tensor};

use crate::edits::{EXACT, edit_tensors, filled};
use crate::encoders::Case;

const PIPELINES: [&str; 2] = ["flux-picture", "klein-picture"];
const NOISE: &str = "--inputs inputs.safetensors";
/// The mean distance, of 255. Rounding alone gives under 0.01.
const TOLERANCE: f64 = 0.1;

/// With the case's own settings, but for those in `flags`.
fn generate(case: &Case, flags: &str) -> Command {
    let mut command = case.command("generate", flags);
    let own = ["prompt", "steps", "guidance", "height", "width"]
        .map(|key| (key, case.facts[key].clone()));
    for (key, value) in own
        .into_iter()
        .chain([("output", json!("found.png"))])
        .filter(|(key, _)| !flags.contains(key))
    {
        command.args([
            &format!("--{key}"),
            value.as_str().unwrap_or(&value.to_string()),
        ]);
    }
    command
}

fn picture(case: &Case, flags: &str) -> (Vec<usize>, Vec<u8>) {
    stdout(&mut generate(case, flags));
    let mut reader = png::Decoder::new(BufReader::new(File::open(case.path("found.png")).unwrap()))
        .read_info()
        .unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut pixels).unwrap();
    (
        vec![
            frame.height as usize,
            frame.width as usize,
            frame.color_type.samples(),
        ],
        pixels,
    )
}

/// From the case's own picture, or from a variant of it.
fn error(case: &Case, flags: &str, name: &str) -> f64 {
    let file = if name == "pixels" {
        "expected.safetensors"
    } else {
        "variants.safetensors"
    };
    let (found, wanted) = (
        picture(case, &format!("{NOISE} {flags}")),
        tensor::<u8>(&case.path(file), name),
    );
    assert_eq!(found.0, wanted.0);
    found
        .1
        .iter()
        .zip(&wanted.1)
        .map(|(a, b)| f64::from(a.abs_diff(*b)))
        .sum::<f64>()
        / wanted.1.len() as f64
}

#[track_caller]
fn matches(case: &Case, flags: &str, name: &str) {
    let error = error(case, flags, name);
    assert!(error < TOLERANCE, "{name} [{flags}]: {error}");
}

fn check(device: &str, mappings: &[&str]) {
    for case in PIPELINES.map(Case::new) {
        for mapping in [""].iter().chain(mappings) {
            matches(
                &case,
                &format!("--device {device} --dtype f32 {mapping}"),
                "pixels",
            );
        }
        let error = error(&case, &format!("--device {device} --dtype bf16"), "pixels");
        assert!(
            error > 0.0 && error < 2.0 * case.facts["bf16_error"].as_f64().unwrap(),
            "{error}"
        );
    }
}

#[test]
fn alone_and_split() {
    check("cpu", &["--tp 3 --pp 2 --token-budget 200", "--sp 3"]);
}

#[test]
fn a_prompt_may_be_empty_or_too_long() {
    for case in PIPELINES.map(Case::new) {
        case.write("long", &json!("two herons ".repeat(300)));
        matches(&case, &format!("{EXACT} --prompt-file long"), "long");
        matches(&case, &format!("{EXACT} --prompt="), "empty");
    }
}

#[test]
fn a_distilled_pipeline_ignores_its_guidance() {
    let case = Case::new("klein-picture");
    case.set("model_index.json", "is_distilled", json!(true));
    matches(&case, EXACT, "distilled");
}

#[test]
fn an_adapter_changes_the_text_encoder_too() {
    let case = Case::new("flux-picture");
    for name in ["lora", "kohya"] {
        matches(
            &case,
            &format!("{EXACT} --tp 2 --lora {name}.safetensors"),
            name,
        );
    }
    let flags = format!("{EXACT} --lora lora.safetensors");
    let add = |name: &str| {
        edit_tensors(&case.path("lora.safetensors"), |all| {
            drop(all.insert(name.into(), filled(&[2, 12], 1.0)))
        })
    };
    add("text_encoder_2.encoder.q.lora_A.weight");
    let warning = String::from_utf8(generate(&case, &flags).output().unwrap().stderr).unwrap();
    assert!(
        warning.contains("1 of its tensors are skipped"),
        "{warning}"
    );
    add("text_encoder.absent");
    refuses(&mut generate(&case, &flags), "`text_encoder.absent`");
}

#[test]
fn a_seed_fixes_the_picture_under_any_mapping() {
    let case = Case::new("flux-picture");
    let [first, split, other] = ["--seed 1", "--seed 1 --tp 2", "--seed 2"]
        .map(|it| picture(&case, &format!("{EXACT} {it}")).1);
    let differences = |from: &[u8]| first.iter().zip(from).filter(|(a, b)| a != b).count();
    assert!(differences(&split) < 10 && differences(&other) > first.len() / 2);
}

#[test]
fn a_size_is_rounded_down_to_whole_patches() {
    let case = Case::new("flux-picture");
    assert_eq!(
        picture(
            &case,
            "--device cpu --height 17 --width 79 --steps 1 --quantize fp8"
        )
        .0,
        [16, 64, 3]
    );
}

#[test]
fn another_class_runs_by_its_own_wiring() {
    let case = Case::new("flux-picture");
    case.set(
        "model_index.json",
        "_class_name",
        json!("FluxKontextPipeline"),
    );
    refuses(&mut generate(&case, EXACT), "FluxKontextPipeline");
    let known: serde_json::Value = include_str!("../../runtime/src/checkpoint/pipelines.json")
        .parse()
        .unwrap();
    case.write("wiring.json", &known["FluxPipeline"]);
    matches(&case, EXACT, "pixels");
}

#[test]
fn what_cannot_work_is_refused_before_any_picture() {
    let case = Case::new("flux-picture");
    case.write("huge", &json!("a".repeat((1 << 20) + 1)));
    for (flags, cause) in [
        ("--height 4112", "at most 4096"),
        ("--height 4096 --width 2064", "at most 8388608 pixels"),
        ("--height 18446744073709551615", "at most 4096"),
        ("--width 15", "at height 32 and width 15"),
        ("--steps 10001", "1 to 10000 steps"),
        ("--guidance nan", "must be finite"),
        ("--prompt-file huge", "at most 1 MiB"),
        ("--output found.jpg", "--output FILE.png"),
        ("--temperature 1", "takes only --seed"),
        (
            "--inputs expected.safetensors",
            "expected one tensor, `latents`",
        ),
        (
            "--inputs inputs.safetensors --height 64",
            "`latents` has the shape [1, 6, 8]",
        ),
        ("--tp 4", "tp can be at most 3"),
    ] {
        refuses(
            &mut generate(&case, &format!("--device cpu {flags}")),
            cause,
        );
    }
    std::fs::hard_link(case.path("tokenizer/merges.txt"), case.path("link.png")).unwrap();
    refuses(
        &mut generate(&case, "--device cpu --output link.png"),
        "an input of this run",
    );
    edit_tensors(
        &case.path("vae/diffusion_pytorch_model.safetensors"),
        |all| drop(all.remove("decoder.conv_out.bias")),
    );
    refuses(
        &mut generate(&case, "--device cpu --steps 10000"),
        "decoder.conv_out.bias",
    );
    assert!(!case.path("found.png").exists());

    let klein = Case::new("klein-picture");
    klein.set(
        "tokenizer/tokenizer_config.json",
        "padding_side",
        json!("left"),
    );
    refuses(&mut generate(&klein, EXACT), "`padding_side`");
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check("cuda", &["--tp 3 --devices 0,0,0"]);
    let flags = "--device cuda --dtype f32 --lora lora.safetensors";
    matches(&Case::new("flux-picture"), flags, "lora");
}
