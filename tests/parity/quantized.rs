//! Quantised checkpoints in each layout, converted ones, and the FP8 cache.

use std::path::Path;

use half::bf16;
use serde_json::{Value, json};

use crate::edits::{Case, EXACT, Tensors, edit_tensors, filled, floats};
use crate::{F32_TOLERANCE, check, index, relative_error};
use support::reference;

const BLOCKS: &str = "quantized/deepseek-v3-fp8";
const FP8: &str = "quantized/llama-fp8";
const NVFP4: &str = "quantized/llama-nvfp4";

fn layers_with(tensors: &Tensors, ending: &str) -> Vec<String> {
    let layers = tensors.keys().filter_map(|name| name.strip_suffix(ending));
    layers.map(String::from).collect()
}

fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (mantissa + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
    if code < 128 { magnitude } else { -magnitude }
}

/// Stores a layer of the `FP8` case unquantised.
fn expand(tensors: &mut Tensors, layer: &str) {
    let mut take = |name| tensors.remove(&format!("{layer}.{name}")).unwrap();
    let ((_, shape, codes), scale, _) = (take("weight"), take("weight_scale"), take("input_scale"));
    let scale: f32 = bytemuck::pod_read_unaligned(&scale.2);
    let values = Vec::from_iter(codes.into_iter().map(|code| e4m3(code) * scale));
    tensors.insert(format!("{layer}.weight"), floats(&shape, &values));
}

fn compressed_tensors(weights: Value, inputs: Value) -> Value {
    let [weights, inputs] = [weights, inputs].map(|mut numbers| {
        if numbers.is_object() {
            (numbers["type"], numbers["num_bits"]) = (json!("float"), json!(8));
        }
        numbers
    });
    json!({
        "quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs},
        },
    })
}

#[test]
fn in_narrow_types_and_token_by_token() {
    let cases = || [BLOCKS, FP8, NVFP4].map(String::from).into_iter();
    check(cases(), "cpu", "bf16", "");
    check(cases(), "cpu", "f16", "--tp 2 --chunk 7");
    check(cases(), "cpu", "f32", "--tp 3 --chunk 1");
}

/// The reference's own error has its inputs rounded, and is several times that of bf16 alone.
#[test]
fn inputs_are_rounded_as_each_format_prescribes() {
    for name in [FP8, NVFP4] {
        let error = |when| {
            let flags = format!("--device cpu --dtype bf16 --quantize-activations {when}");
            Case::new(name).error(&flags)
        };
        let own = |key: &str| index()[name][key].as_f64().unwrap();
        let ratio = error("always") / own("quantized_error");
        assert!((0.8..1.3).contains(&ratio), "{name}: {ratio}");
        assert!(error("never") < 2.0 * own("bf16_error"), "{name}");
    }
}

#[test]
fn what_else_compressed_tensors_would_round_is_refused() {
    let int4 = json!({"type": "int", "num_bits": 4});
    for (object, key, value) in [
        ("", "format", json!("dense")),
        ("", "kv_cache_scheme", int4.clone()),
        ("/config_groups/group_0", "output_activations", int4),
    ] {
        let mut scheme = compressed_tensors(json!({"strategy": "tensor"}), Value::Null);
        scheme.pointer_mut(object).unwrap()[key] = value;
        Case::new(FP8).with_scheme(scheme).refuses(EXACT, key);
    }
}

#[test]
fn the_layouts_of_compressed_tensors() {
    let by_tensor = json!({"strategy": "tensor", "dynamic": false});
    let case = Case::new(FP8).with_scheme(compressed_tensors(by_tensor.clone(), by_tensor));
    assert!(case.error(EXACT) < F32_TOLERANCE);

    // Negating a row and its scale changes nothing, so long as each scale stays with its row.
    let by_channel = |tensors: &mut Tensors| {
        for layer in layers_with(tensors, ".input_scale") {
            tensors.remove(&format!("{layer}.input_scale"));
            let name = format!("{layer}.weight_scale");
            let scale: f32 = bytemuck::pod_read_unaligned(&tensors[&name].2);
            let (_, shape, codes) = tensors.get_mut(&format!("{layer}.weight")).unwrap();
            let mut scales = vec![scale; shape[0]];
            for (row, scale) in codes.chunks_mut(shape[1]).zip(&mut scales).step_by(3) {
                row.iter_mut().for_each(|code| *code ^= 0x80);
                *scale = -*scale;
            }
            tensors.insert(name, floats(&[scales.len(), 1], &scales));
        }
    };
    for inputs in [json!({"strategy": "token", "dynamic": true}), Value::Null] {
        let scheme = compressed_tensors(json!({"strategy": "channel"}), inputs);
        let case = Case::new(FP8).with_tensors(by_channel).with_scheme(scheme);
        assert!(case.error(&format!("{EXACT} --tp 3")) < F32_TOLERANCE);
    }

    let case = Case::new(BLOCKS).with_scheme(compressed_tensors(
        json!({"strategy": "block", "block_structure": [128, 128]}),
        json!({"strategy": "group", "group_size": 128, "dynamic": true}),
    ));
    let case = case.with_tensors(|tensors| {
        for layer in layers_with(tensors, "_scale_inv") {
            let scales = tensors.remove(&format!("{layer}_scale_inv")).unwrap();
            tensors.insert(format!("{layer}_scale"), scales);
        }
    });
    assert!(case.error(EXACT) < F32_TOLERANCE);
}

#[test]
fn any_layer_may_be_left_unquantised() {
    let case = Case::new(FP8).with_tensors(|tensors| {
        // Two are parts of merged matmuls.
        for layer in ["0.self_attn.k_proj", "1.mlp.gate_proj", "2.mlp.down_proj"] {
            expand(tensors, &format!("model.layers.{layer}"));
        }
    });
    for flags in ["", "--tp 3"] {
        assert!(case.error(&format!("{EXACT} {flags}")) < F32_TOLERANCE);
    }
}

#[test]
fn an_adapter_is_merged_into_the_expanded_weights() {
    let adapter = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(reference(FP8).join("inputs.safetensors"), &adapter).unwrap();
    edit_tensors(adapter.path(), |tensors| {
        let values = Vec::from_iter((0..256).map(|at| (at as f32).sin() / 8.0));
        let name = |half| format!("model.layers.1.self_attn.q_proj.lora_{half}.weight");
        *tensors = [
            (name("A"), floats(&[1, 256], &values)),
            (name("B"), floats(&[256, 1], &values)),
        ]
        .into();
    });
    let flags = format!("{EXACT} --tp 2 --lora {}", adapter.path().display());
    let plain = Case::new(FP8)
        .with_scheme(Value::Null)
        .with_tensors(|tensors| {
            for layer in layers_with(tensors, ".input_scale") {
                expand(tensors, &layer);
            }
        });
    assert!(plain.error(&flags) > 100.0 * F32_TOLERANCE);
    assert!(relative_error(&Case::new(FP8).logits(&flags), &plain.logits(&flags)) < F32_TOLERANCE);
}

#[test]
fn wrong_scales_are_refused() {
    let refuses = |name, ending: &str, tensor: Option<_>, cause| {
        let full_name = format!("model.layers.1.mlp.up_proj.{ending}");
        let case = Case::new(name).with_tensors(|tensors| {
            tensors.remove(&full_name).unwrap();
            tensors.extend(tensor.map(|tensor| (full_name, tensor)));
        });
        case.refuses(EXACT, "model.safetensors: ");
        case.refuses(EXACT, cause);
    };
    refuses(
        FP8,
        "weight_scale",
        None,
        "up_proj.weight_scale_inv` is missing",
    );
    refuses(FP8, "input_scale", None, "up_proj.input_scale` or");
    refuses(
        FP8,
        "input_scale",
        Some(filled(&[], 0.0)),
        "expected a positive number",
    );
    refuses(
        FP8,
        "weight_scale",
        Some(filled(&[], f32::NAN)),
        "holds NaN",
    );
    refuses(
        BLOCKS,
        "weight_scale_inv",
        Some(filled(&[2, 1], 1.0)),
        "the format needs [2, 2]",
    );
    refuses(
        NVFP4,
        "weight_scale",
        Some(filled(&[352, 16], 1.0)),
        "expected F8_E4M3",
    );
    refuses(NVFP4, "weight_scale_2", None, "weight_scale_2` is missing");

    Case::new(FP8)
        .with_scheme(Value::Null)
        .refuses(EXACT, "F8_E4M3");
    Case::new(FP8).refuses("--device cpu --quantize fp8", "already quantised (fp8)");
}

/// Rounds each row of the body's linear layers to FP8, by a search through all codes.
fn round_rows(path: &Path) {
    let numbers = Vec::from_iter((0..0x7f).map(e4m3));
    let nearest = |value: f32| {
        let above = numbers
            .partition_point(|&number| number < value.abs())
            .clamp(1, 0x7e);
        let distance = |code: usize| ((numbers[code] - value.abs()).abs(), code % 2);
        numbers[above - usize::from(distance(above - 1) < distance(above))].copysign(value)
    };
    edit_tensors(path, |tensors| {
        for (_, tensor) in tensors
            .iter_mut()
            .filter(|(name, _)| name.contains("_proj"))
        {
            let stored: Vec<bf16> = bytemuck::pod_collect_to_vec(&tensor.2);
            let mut values = Vec::from_iter(stored.into_iter().map(f32::from));
            for row in values.chunks_mut(tensor.1[1]) {
                let scale = row.iter().fold(0.0, |peak, value| value.abs().max(peak)) / 448.0;
                row.iter_mut()
                    .for_each(|value| *value = nearest(*value * scale.recip()) * scale);
            }
            *tensor = floats(&tensor.1, &values);
        }
    });
}

#[test]
fn a_conversion_rounds_each_row_alike_under_every_mapping() {
    let rounded = Case::new("llama");
    round_rows(&rounded.path("model.safetensors"));
    assert!(rounded.error(EXACT) > 100.0 * F32_TOLERANCE);
    let wanted = rounded.logits(EXACT);
    for flags in ["", "--tp 5 --pp 2"] {
        let found = Case::new("llama").logits(&format!("{EXACT} --quantize fp8 {flags}"));
        let error = relative_error(&found, &wanted);
        assert!(error < F32_TOLERANCE, "{flags}: {error:.1e}");
    }
}

/// FP8 is within 2^-4 of each value, and bf16 within 2^-8.
#[test]
fn an_fp8_cache_costs_no_more_than_its_missing_bits() {
    for name in [FP8, "llama", "deepseek-v3"] {
        let limit = 16.0 * index()[name]["bf16_error"].as_f64().unwrap();
        for flags in ["", "--tp 3 --chunk 1"] {
            let error = Case::new(name).error(&format!("{EXACT} --kv-dtype fp8 {flags}"));
            assert!(
                (F32_TOLERANCE..limit).contains(&error),
                "{name} {flags}: {error:.1e}"
            );
        }
    }
}

#[test]
fn an_fp8_cache_takes_each_layer_s_own_scales() {
    let flags = format!("{EXACT} --kv-dtype fp8");
    let with = |scales: &[(&str, f32)]| {
        Case::new(FP8).with_tensors(|tensors| {
            tensors.retain(|name, _| !name.ends_with(".k_scale") && !name.ends_with(".v_scale"));
            for (name, scale) in scales {
                tensors.insert(format!("model.layers.{name}"), floats(&[], &[*scale]));
            }
        })
    };
    // A scale this small clips the cache, so the logits show where it was applied.
    let clipped = |name| with(&[(name, 1e-4)]).logits(&flags);
    let keys = clipped("1.self_attn.k_proj.k_scale");
    assert_eq!(keys, clipped("1.self_attn.k_scale"));
    assert_eq!(keys, clipped("1.self_attn.attn.k_scale"));
    assert_ne!(keys, clipped("2.self_attn.k_proj.k_scale"));
    assert_ne!(keys, clipped("1.self_attn.v_proj.v_scale"));
    assert_ne!(keys, with(&[]).logits(&flags));
    with(&[
        ("1.self_attn.a.k_scale", 1.0),
        ("1.self_attn.b.k_scale", 2.0),
    ])
    .refuses(&flags, "cannot tell which FP8 KV cache");
}
