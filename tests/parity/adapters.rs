//! `--lora` against PEFT.

use std::path::Path;

use safetensors::SafeTensors;
use serde_json::json;
use shardwright::{Checkpoint, Device, Dtype, Engine, Request};
use tempfile::TempDir;

use crate::diffusion::Case;
use crate::edits::{EXACT, Tensors, copy, copy_of, edit_tensors, filled};
use crate::{F32_TOLERANCE, forward, relative_error, tutorial};
use support::{json, reference, tensor};

fn engine(case: &str, adapter: &Path, tp: usize) -> shardwright::Result<Engine> {
    let mut options = support::options();
    (options.device, options.dtype) = (Some(Device::Cpu), Some(Dtype::F32));
    (options.mapping.tp, options.adapters) = (tp, vec![(adapter.to_owned(), 1.0)]);
    let architectures = [shardwright::models::ALL, &[tutorial::ARCHITECTURE]].concat();
    Engine::load(
        &Checkpoint::open(reference(case).to_str().unwrap())?,
        &architectures,
        &options,
    )
}

#[track_caller]
fn assert_matches_peft(case: &str, adapter: &Path, tp: usize) {
    let mut engine = engine(case, adapter, tp).unwrap();
    let (shape, ids) = tensor::<i64>(&reference(case).join("inputs.safetensors"), "input_ids");
    let mut last = Vec::new();
    for prompt in ids.chunks(shape[1]) {
        let mut request = Request::new(prompt.iter().map(|&id| id as u32).collect(), 0);
        request.logits = true;
        engine.add(request).unwrap();
        let logits = engine.step().unwrap().remove(0).logits;
        last.extend(&logits[logits.len() - engine.summary().vocabulary..]);
    }
    let error = relative_error(
        &last,
        &tensor(&adapter.join("expected.safetensors"), "logits").1,
    );
    assert!(error < F32_TOLERANCE, "{adapter:?} at tp={tp}: {error:.1e}");
}

/// The adapter of `llama-uneven`, with one change to the text of its config.
fn reconfigured(from: &str, to: &str) -> TempDir {
    let folder = copy_of("adapters/llama-uneven");
    let path = folder.path().join("adapter_config.json");
    let text = std::fs::read_to_string(&path).unwrap();
    assert!(text.contains(from));
    std::fs::write(path, text.replace(from, to)).unwrap();
    folder
}

#[test]
fn a_folder_of_peft_is_merged_into_uneven_slices() {
    for adapter in reference("adapters")
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().path())
    {
        let config = json(&adapter.join("adapter_config.json"));
        for tp in [1, 3] {
            assert_matches_peft(
                config["base_model_name_or_path"].as_str().unwrap(),
                &adapter,
                tp,
            );
        }
    }
}

#[test]
fn an_adapter_applies_inside_the_models_folder_or_as_the_checkpoint() {
    let base = json!(reference("llama-uneven")).to_string();
    let (inside, alone) = (
        reconfigured("r", "r"),
        reconfigured(r#""llama-uneven""#, &base),
    );
    copy(&reference("llama-uneven"), inside.path());
    let wanted = tensor(
        &reference("adapters/llama-uneven/expected.safetensors"),
        "logits",
    )
    .1;
    // Naming it too does not apply it twice.
    let named = format!("--lora {}", inside.path().display());
    for (folder, flags) in [(&inside, ""), (&inside, &*named), (&alone, "")] {
        let output = forward(folder.path(), "llama-uneven", &format!("{EXACT} {flags}"));
        let (shape, logits) = tensor::<f32>(&output, "logits");
        let error = relative_error(&logits[logits.len() - shape[2]..], &wanted[shape[2]..]);
        assert!(error < F32_TOLERANCE, "{flags}: {error:.1e}");
    }
}

#[test]
fn the_diffusion_trainers_names_mean_what_they_do_in_diffusers() {
    let expected = reference("trainers/expected.safetensors");
    for name in SafeTensors::deserialize(&std::fs::read(&expected).unwrap())
        .unwrap()
        .names()
    {
        let case = Case::new(name.split_once('.').unwrap().0);
        let adapter = case.path("trained.safetensors");
        std::fs::copy(reference(&format!("trainers/{name}.safetensors")), &adapter).unwrap();
        edit_tensors(&adapter, |tensors| {
            tensors.insert("lora_te1_fc1.lora_down.weight".into(), filled(&[2, 8], 1.0));
        });
        let found = case
            .run(&format!("{EXACT} --tp 2 --lora trained.safetensors"))
            .1;
        let error = relative_error(&found, &tensor(&expected, name).1);
        assert!(error < F32_TOLERANCE, "{name}: {error:.1e}");
    }
}

#[test]
fn of_several_alphas_that_fit_a_layer_the_first_in_the_file_counts() {
    let adapter = reconfigured(
        r#""1.self_attn.v_proj": 1"#,
        r#""layers.1.self_attn.v_proj": 1, "1.self_attn.v_proj": 99"#,
    );
    assert_matches_peft("llama-uneven", adapter.path(), 1);
}

#[test]
fn an_adapter_that_selects_no_layer_is_refused() {
    let adapter = reconfigured(
        r#""target_modules""#,
        r#""target_modules": ["nothing"], "unread""#,
    );
    let error = engine("llama-uneven", adapter.path(), 1).err().unwrap();
    assert!(error.to_string().contains("selects none"), "{error}");
}

#[test]
fn an_adapter_for_changed_weights_is_refused() {
    let started_with = |init: &str| {
        let key = r#""init_lora_weights""#;
        reconfigured(&format!("{key}: true"), &format!("{key}: {init:?}"))
    };
    assert_matches_peft("llama-uneven", started_with("gaussian").path(), 1);
    let dora = reconfigured(r#""use_dora": false"#, r#""use_dora": true"#);
    let error = engine("llama-uneven", dora.path(), 1).err().unwrap();
    assert!(
        error.to_string().contains("`use_dora` is not implemented"),
        "{error}"
    );
    for init in ["pissa", "pissa_niter_4", "OLoRA", "loftq"] {
        let error = engine("llama-uneven", started_with(init).path(), 1)
            .err()
            .unwrap();
        let cause = format!("adapter_config.json: `init_lora_weights` is {init:?}");
        assert!(error.to_string().contains(&cause), "{error}");
    }
}

#[test]
fn scales_add_up() {
    let case = Case::new("flux-lora");
    let error = |flags| case.error(&format!("{EXACT} {flags}"));
    assert!(error("--lora lora.safetensors:1.5 --lora lora.safetensors:-0.5") < F32_TOLERANCE);
    assert!(error("--lora lora.safetensors:0.9") > 10.0 * F32_TOLERANCE);
}

#[test]
fn an_alpha_may_be_a_tensor() {
    let case = Case::new("flux-lora");
    // This also drops the header's settings.
    edit_tensors(&case.path("lora.safetensors"), |tensors| {
        let layers = tensors
            .keys()
            .filter_map(|name| name.strip_suffix(".lora_A.weight"));
        let alphas =
            Vec::from_iter(layers.map(|layer| (format!("{layer}.alpha"), filled(&[], 2.0))));
        tensors.extend(alphas);
    });
    assert!(case.error(EXACT) < F32_TOLERANCE);
}

#[test]
fn what_matches_nothing_is_refused() {
    const DOWN: &str = "transformer.x_embedder.lora_A.weight";
    let add = |name: &'static str, shape: &'static [usize]| {
        move |all: &mut Tensors| _ = all.insert(name.into(), filled(shape, 1.0))
    };
    let refuses = |edit: &dyn Fn(&mut Tensors), cause| {
        let case = Case::new("flux-lora");
        edit_tensors(&case.path("lora.safetensors"), edit);
        case.refuses("", "lora.safetensors: ");
        case.refuses("", cause);
    };
    refuses(
        &add("transformer.fc1.hada_w1_a", &[3, 8]),
        "such as `transformer.fc1.hada_w1_a`",
    );
    refuses(
        &add("transformer.x_embedder.lora_magnitude_vector", &[40]),
        "match nothing",
    );
    refuses(
        &add(DOWN, &[3, 13]),
        "is [40, 13], but the layer is [40, 12]",
    );
    refuses(&add(DOWN, &[4, 12]), "cannot be multiplied");
    refuses(&|all| _ = all.remove(DOWN), "lacks `lora_A`");
    refuses(&Tensors::clear, "no tensors");
    Case::new("flux-lora").refuses("--lora lora.safetensors:nan", "scale cannot be NaN");
}

#[test]
fn a_tensor_that_the_model_does_not_read_cannot_be_adapted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(reference("adapters/gpt2/adapter_model.safetensors"), &file).unwrap();
    edit_tensors(file.path(), |tensors| {
        // Of the prediction module, which only drafting runs.
        let half = |half| {
            (
                format!("model.layers.4.eh_proj.lora_{half}.weight"),
                filled(&[1, 1], 1.0),
            )
        };
        *tensors = ["A", "B"].map(half).into();
    });
    let error = engine("deepseek-v3-mtp", file.path(), 1)
        .err()
        .unwrap()
        .to_string();
    assert!(error.contains("which the model does not read"), "{error}");
}
