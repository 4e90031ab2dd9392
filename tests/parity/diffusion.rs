//! Flux and Wan against diffusers, through the command.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::edits::{EXACT, copy_of, edit_tensors, filled};
use crate::{F32_TOLERANCE, relative_error};
use support::{json, reference, shardwright, stdout, tensor};

/// A copy of a case's folder, which a test may change.
pub struct Case {
    facts: Value,
    pub folder: TempDir,
}

fn names() -> Vec<String> {
    let index = json(&reference("diffusion/cases.json"));
    index.as_object().unwrap().keys().cloned().collect()
}

impl Case {
    pub fn new(name: &str) -> Self {
        let folder = copy_of(&format!("diffusion/{name}"));
        let facts = json(&reference("diffusion/cases.json"))[name].clone();
        Self { facts, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn loops(&self) -> bool {
        self.facts["kind"] == "denoise"
    }

    fn result_name(&self) -> &str {
        if self.loops() { "latents" } else { "sample" }
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = shardwright(
            if self.loops() { "denoise" } else { "forward" },
            &self.folder,
            flags,
        );
        for key in ["steps", "guidance", "true-cfg", "height", "width", "frames"] {
            if let Some(value) = self.facts.get(key).filter(|_| !flags.contains(key)) {
                command.args([format!("--{key}"), value.to_string()]);
            }
        }
        if self.facts.get("lora_rank").is_some() && !flags.contains("--lora") {
            command.args(["--lora", "lora.safetensors"]);
        }
        command.current_dir(&self.folder).args([
            "--inputs",
            "inputs.safetensors",
            "--output",
            "found",
        ]);
        command
    }

    pub fn run(&self, flags: &str) -> (Vec<usize>, Vec<f32>) {
        stdout(&mut self.command(flags));
        tensor(&self.path("found"), self.result_name())
    }

    pub fn error(&self, flags: &str) -> f64 {
        let (found, wanted) = (
            self.run(flags),
            tensor(&self.path("expected.safetensors"), self.result_name()),
        );
        assert_eq!(found.0, wanted.0);
        relative_error(&found.1, &wanted.1)
    }

    #[track_caller]
    pub fn refuses(&self, flags: &str, cause: &str) {
        support::refuses(&mut self.command(&format!("--device cpu {flags}")), cause);
        assert!(!self.path("found").exists());
    }
}

fn check(device: &str, dtype: &str, flags: &str) {
    for name in names() {
        let case = Case::new(&name);
        let error = case.error(&format!("--device {device} --dtype {dtype} {flags}"));
        let allowed = match (dtype, case.facts["bf16_error"].as_f64().unwrap()) {
            ("f32", _) => 0.0..F32_TOLERANCE,
            ("f16", own) => 2e-5..0.5 * own,
            (_, own) => 2e-5..2.0 * own,
        };
        assert!(
            allowed.contains(&error),
            "{name} in {dtype} [{flags}]: {error:.1e}"
        );
    }
}

#[test]
fn on_one_rank() {
    for dtype in ["f32", "bf16"] {
        check("cpu", dtype, "");
    }
}

#[test]
fn split_over_ranks() {
    check("cpu", "f32", "--tp 3 --pp 3 --pp-boundary reduce-scatter");
    check("cpu", "f32", "--tp 2 --sp 2 --pp 2");
}

#[test]
fn under_other_schedulers() {
    for case in ["flux-denoise", "wan-denoise"].map(Case::new) {
        for (name, config) in json(&case.path("variants.json")).as_object().unwrap() {
            std::fs::write(
                case.path("scheduler/scheduler_config.json"),
                config.to_string(),
            )
            .unwrap();
            let error = relative_error(
                &case.run(EXACT).1,
                &tensor(&case.path("variants.safetensors"), name).1,
            );
            assert!(error < F32_TOLERANCE, "{name}: {error:.1e}");
        }
    }
}

#[test]
fn a_seed_stands_for_the_latents() {
    let case = Case::new("wan-denoise");
    edit_tensors(&case.path("inputs.safetensors"), |inputs| {
        _ = inputs.remove("latents")
    });
    let run = |flags| case.run(&format!("{EXACT} --steps 1 {flags}"));
    let (shape, first) = run("--seed 7");
    assert_eq!(shape, [2, 4, 2, 4, 6]);
    assert!(relative_error(&run("--seed 7 --sp 3").1, &first) < F32_TOLERANCE);
    assert!(relative_error(&run("--seed 8").1, &first) > 0.1);
}

#[test]
fn ids_may_come_for_each_sample() {
    let case = Case::new("flux2");
    edit_tensors(&case.path("inputs.safetensors"), |inputs| {
        let (_, shape, bytes) = inputs.get_mut("img_ids").unwrap();
        shape.insert(0, 2);
        bytes.extend_from_within(..);
    });
    assert!(case.error(EXACT) < F32_TOLERANCE);
}

#[test]
fn inputs_that_do_not_fit_are_refused() {
    for (case, name, shape, cause) in [
        ("flux", "guidance", None, "the input `guidance` is missing"),
        ("flux", "mask", Some(&[2][..]), "no input `mask`"),
        (
            "flux",
            "hidden_states",
            Some(&[2, 35, 13]),
            "takes [batch, image, channel: 12]",
        ),
        (
            "flux",
            "img_ids",
            Some(&[34, 3]),
            "takes [image: 35, coord: 3]",
        ),
        ("flux", "timestep", Some(&[3]), "`timestep` has 3 samples"),
        (
            "flux",
            "encoder_hidden_states",
            Some(&[2, 0, 19]),
            "`text` would have length 0",
        ),
        (
            "wan-t2v",
            "hidden_states",
            Some(&[2, 4, 3, 5, 9]),
            "(frame, pt: 2)",
        ),
        ("wan-t2v", "timestep", Some(&[2, 30]), "takes [batch]"),
        (
            "wan-denoise",
            "condition",
            Some(&[1]),
            "no use for `condition`",
        ),
        (
            "wan-denoise",
            "negative_prompt_embeds",
            None,
            "needs an input such as",
        ),
        (
            "wan-denoise",
            "latents",
            Some(&[2, 4, 2, 6, 4]),
            "(row: 2, ph: 2)",
        ),
        (
            "wan-i2v-denoise",
            "condition",
            None,
            "`condition` is missing",
        ),
        (
            "flux-denoise",
            "guidance",
            Some(&[2]),
            "the sampling loop gives `guidance`",
        ),
    ] {
        let case = Case::new(case);
        edit_tensors(&case.path("inputs.safetensors"), |inputs| match shape {
            Some(shape) => _ = inputs.insert(name.into(), filled(shape, 1.0)),
            None => _ = inputs.remove(name),
        });
        case.refuses("", "inputs.safetensors: ");
        case.refuses("", cause);
    }
}

#[test]
fn what_is_not_implemented_is_refused() {
    let (model, scheduler) = ("transformer/config.json", "scheduler/scheduler_config.json");
    for (case, file, key, value, cause) in [
        (
            "flux-denoise",
            model,
            "patch_size",
            json!(2),
            "patch_size == 1",
        ),
        (
            "flux-denoise",
            model,
            "axes_dims_rope",
            json!([4, 4, 4]),
            "together at most 8",
        ),
        (
            "flux-denoise",
            scheduler,
            "use_karras_sigmas",
            json!(true),
            "`use_karras_sigmas`",
        ),
        (
            "flux-denoise",
            scheduler,
            "_class_name",
            json!("DDIMScheduler"),
            "\"DDIMScheduler\"",
        ),
        (
            "flux-negative",
            scheduler,
            "shift",
            json!(0),
            "sigmas that fall",
        ),
        (
            "wan-denoise",
            model,
            "pos_embed_seq_len",
            json!(514),
            "pos_embed_seq_len",
        ),
        ("wan-denoise", scheduler, "solver_order", json!(4), "1 to 3"),
        (
            "wan-denoise",
            scheduler,
            "prediction_type",
            json!("epsilon"),
            "`prediction_type`",
        ),
        (
            "wan-denoise",
            "model_index.json",
            "boundary_ratio",
            json!(0.9),
            "`boundary_ratio`",
        ),
    ] {
        let case = Case::new(case);
        let path = case.path(file);
        let mut config = if path.exists() {
            json(&path)
        } else {
            json!({})
        };
        config[key] = value;
        std::fs::write(path, config.to_string()).unwrap();
        case.refuses("", cause);
    }
}

#[test]
fn flags_that_cannot_apply_are_refused() {
    for (case, flags, cause) in [
        ("flux", "--sp 12", "too short for sp=12"),
        ("flux", "--tp 6", "the axis `heads`"),
        ("flux", "--tp 2 --attention-dp", "attention-dp must be 1"),
        ("flux", "--generate 1", "for language models"),
        ("flux-denoise", "--frames 9", "cannot make 9 frames"),
        ("flux-denoise", "--height 15", "`row` would have length 0"),
        ("flux-denoise", "--steps 10001", "1 to 10000 steps"),
        ("wan-denoise", "--true-cfg 2", "takes no true-cfg"),
    ] {
        Case::new(case).refuses(flags, cause);
    }
}

#[test]
fn f16_that_overflows_suggests_bf16() {
    let case = Case::new("flux");
    edit_tensors(&case.path("inputs.safetensors"), |inputs| {
        inputs.insert(
            "encoder_hidden_states".into(),
            filled(&[2, 11, 19], 60_000.0),
        );
    });
    case.refuses("--dtype f16", "try bf16");
    case.run("--device cpu --dtype bf16");
}

#[test]
fn layers_are_traced_verified_and_timed() {
    let case = Case::new("flux");
    case.run(&format!("{EXACT} --trace layers"));
    let shape = |name| tensor::<f32>(&case.path("layers"), name).0;
    assert_eq!(shape("single_transformer_blocks.1"), [2, 46, 40]);
    assert_eq!(shape("transformer_blocks.0.norm1.linear"), [2, 1, 240]);

    let case = Case::new("flux-denoise");
    let verdict = stdout(&mut shardwright(
        "verify",
        &case.folder,
        "--device cpu --tp 2 --sp 3 --pp 2",
    ));
    assert!(verdict.starts_with("same as one rank"), "{verdict}");
    for rank in ["", "--sp 2 --rank 1"] {
        let flags = format!("--device cpu --job step --height 32 --context 4 --json {rank}");
        let timed: Value =
            serde_json::from_str(&stdout(&mut shardwright("bench", &case.folder, &flags))).unwrap();
        assert!(timed["tflop_per_s"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn flux_is_planned_with_its_fusions_and_a_third_of_its_weights() {
    let config = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/shapes/flux.1-dev.json");
    let plan = |flags| stdout(&mut shardwright("plan", &config, flags));
    let ranks = |flags| serde_json::from_str::<Value>(&plan(flags)).unwrap()["ranks"].take();
    let (whole, split) = (ranks("--json"), ranks("--json --tp 3"));
    let weights = |rank: &Value| rank["weight_bytes"].as_f64().unwrap();
    assert!((0..3).all(|rank| weights(&split[rank]) < 0.4 * weights(&whole[0])));
    assert!(whole[0]["working_bytes"].as_u64().unwrap() < 2 << 30);

    let text = plan("");
    for fused in [
        ") + rotate",
        "proj_mlp + gelu_tanh",
        "add_gated_modulate",
        "add_gated (joint.model:47) + modulate",
    ] {
        assert!(text.contains(fused), "{fused}: {text}");
    }
    assert!(!text.contains("arrange"), "{text}");
    assert!(plan("--sp 5").contains("114 all-to-alls"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    for dtype in ["f32", "bf16", "f16"] {
        check("cuda", dtype, "");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn split_on_one_gpu() {
    for flags in [
        "--tp 3 --devices 0,0,0",
        "--sp 2 --devices 0,0",
        "--sp 2 --pp 2 --devices 0,0,0,0",
    ] {
        check("cuda", "f32", flags);
    }
}
