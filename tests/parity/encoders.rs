//! The encoders and the VAE against transformers and diffusers, through `forward`.

use std::path::PathBuf;
use std::process::Command;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use support::{json, reference, refuses, shardwright, stdout, tensor};
use tempfile::TempDir;

use crate::edits::{EXACT, Tensors, copy_of, edit_tensors};
use crate::{F32_TOLERANCE, relative_error};

const ENCODERS: [&str; 4] = ["bert", "xlm-roberta", "t5", "clip-text"];

/// A copy of a case's folder, which a test may change.
pub struct Case {
    pub facts: Value,
    pub folder: TempDir,
}

impl Case {
    pub fn new(name: &str) -> Self {
        Self {
            facts: json(&reference("encoders/cases.json"))[name].clone(),
            folder: copy_of(&format!("encoders/{name}")),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A string is written as it is.
    pub fn write(&self, name: &str, contents: &Value) {
        std::fs::create_dir_all(self.path(name).with_file_name("")).unwrap();
        std::fs::write(
            self.path(name),
            contents.as_str().unwrap_or(&contents.to_string()),
        )
        .unwrap();
    }

    pub fn set(&self, file: &str, key: &str, value: Value) {
        let mut keys = json(&self.path(file));
        keys[key] = value;
        self.write(file, &keys);
    }

    pub fn command(&self, subcommand: &str, flags: &str) -> Command {
        let mut command = shardwright(subcommand, &self.folder, flags);
        command.current_dir(&self.folder);
        command
    }

    fn forward(&self, flags: &str) -> Command {
        self.command(
            "forward",
            &format!("--inputs inputs.safetensors --output found {flags}"),
        )
    }

    fn check(&self, flags: &str) {
        stdout(&mut self.forward(flags));
        let names = |file| {
            let bytes = std::fs::read(self.path(file)).unwrap();
            std::collections::BTreeSet::from_iter(
                SafeTensors::deserialize(&bytes)
                    .unwrap()
                    .names()
                    .into_iter()
                    .map(String::from),
            )
        };
        assert_eq!(names("found"), names("expected.safetensors"));
        for name in names("found") {
            let [found, wanted] = ["found", "expected.safetensors"]
                .map(|file| tensor::<f32>(&self.path(file), &name));
            assert_eq!(found.0, wanted.0);
            let key = if name == "pooler_output" {
                "pooler_bf16_error"
            } else {
                "bf16_error"
            };
            let allowed = match flags.contains("f32") {
                true => 0.0..F32_TOLERANCE,
                false => 2e-5..2.0 * self.facts[key].as_f64().unwrap(),
            };
            let error = relative_error(&found.1, &wanted.1);
            assert!(
                allowed.contains(&error),
                "{} [{flags}]: {name} {error:.1e}",
                self.facts
            );
        }
    }
}

fn check(device: &str, mappings: &[&str]) {
    for name in ENCODERS.into_iter().chain(["vae"]) {
        let case = Case::new(name);
        case.check(&format!("--device {device} --dtype bf16"));
        for mapping in [""].iter().chain(mappings.iter().filter(|_| name != "vae")) {
            case.check(&format!("--device {device} --dtype f32 {mapping}"));
        }
    }
}

#[test]
fn alone_split_and_in_several_steps() {
    check(
        "cpu",
        &[
            "--tp 3 --pp 2 --pp-boundary reduce-scatter",
            "--shares 2,1",
            "--token-budget 8 --pp 2",
        ],
    );
}

#[test]
fn the_first_checkpoints_have_other_names() {
    let renamed = |case: &str, file, rename: fn(String) -> String| {
        let case = Case::new(case);
        edit_tensors(&case.path(file), |all| {
            *all = std::mem::take(all)
                .into_iter()
                .map(|(name, it)| (rename(name), it))
                .collect()
        });
        case.check(EXACT);
    };
    renamed("bert", "model.safetensors", |name| {
        format!("bert.{name}")
            .replace("Norm.weight", "Norm.gamma")
            .replace("Norm.bias", "Norm.beta")
    });
    renamed("clip-text", "model.safetensors", |name| {
        format!("text_model.{name}")
    });
    renamed("vae", "diffusion_pytorch_model.safetensors", |name| {
        name.replace("to_q", "query")
            .replace("to_out.0", "proj_attn")
    });
}

#[test]
fn inputs_that_the_model_cannot_read_are_refused() {
    let ids = |values: &[i64]| {
        (
            Dtype::I64,
            vec![1, values.len()],
            bytemuck::cast_slice(values).to_vec(),
        )
    };
    for (input_ids, other, cause) in [
        (&[1, 70][..], None, "`input_ids` holds 70"),
        (&[-1], None, "`input_ids` holds -1"),
        (&[1; 45], None, "45 tokens, but the model takes 1 to 44"),
        (
            &[1, 2],
            Some(("token_type_ids", &[0, 2][..])),
            "`token_type_ids` holds 2",
        ),
        (
            &[1, 2],
            Some(("attention_mask", &[0, 1])),
            "only padding on the right",
        ),
        (
            &[1, 2],
            Some(("attention_mask", &[0, 0])),
            "only padding on the right",
        ),
        (
            &[1, 2],
            Some(("attention_mask", &[1])),
            "`attention_mask` has the shape [1, 1]",
        ),
        (
            &[1, 2],
            Some(("position_ids", &[0, 1])),
            "no input `position_ids`",
        ),
    ] {
        let (case, given) = (
            Case::new("bert"),
            [("input_ids", input_ids)].into_iter().chain(other),
        );
        edit_tensors(&case.path("inputs.safetensors"), |all| {
            *all = Tensors::from_iter(given.map(|(name, it)| (name.into(), ids(it))))
        });
        refuses(&mut case.forward(EXACT), cause);
    }
}

#[test]
fn configs_that_are_not_implemented_are_refused() {
    for (name, key, value) in [
        ("bert", "is_decoder", true.into()),
        ("bert", "position_embedding_type", "relative_key".into()),
        ("t5", "feed_forward_proj", "gated-silu".into()),
        ("vae", "act_fn", "mish".into()),
    ] {
        let case = Case::new(name);
        case.set("config.json", key, value);
        refuses(&mut case.forward(EXACT), key);
    }
}

#[test]
fn the_tools_for_models_take_them_too() {
    let bert = Case::new("bert");
    assert!(
        stdout(&mut bert.command("verify", "--device cpu --tp 3 --pp 2"))
            .contains("same as one rank")
    );
    assert!(
        stdout(&mut bert.command("bench", "--device cpu --job step --batch 3 --context 9"))
            .contains("batch 3")
    );
    let record =
        stdout(&mut Case::new("vae").command("plan", "--height 32 --width 48 --ir record"));
    assert!(
        record.contains(&format!("f32[{}] = copy", 32 * 48 * 3)),
        "{record}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check(
        "cuda",
        &[
            "--tp 3 --devices 0,0,0",
            "--pp 2 --devices 0,0 --token-budget 8",
        ],
    );
}
