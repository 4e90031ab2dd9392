//! What `plan` says of quantised models: their cuts, memory, fusions and slower paths.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{column, items, plan, shape};
use support::{json, reference, shardwright, stdout};

fn blocks() -> Value {
    json!({"quant_method": "fp8", "weight_block_size": [128, 128]})
}

fn nvfp4() -> Value {
    json!({"quant_algo": "NVFP4"})
}

/// Llama-3.1-8B, with these keys changed.
fn llama(changes: Value) -> NamedTempFile {
    let mut config = json(&shape("3.1-8b"));
    for (key, value) in changes.as_object().unwrap() {
        config[key] = value.clone();
    }
    let file = NamedTempFile::with_suffix(".json").unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

/// The launches that quantise, with only the kinds of their calls.
fn quantizing(rank: &Value) -> Vec<String> {
    let word = |call: &Value| match call["keeps_input"].as_bool() {
        Some(true) => "quantize and keep".to_owned(),
        _ => call
            .get("collective")
            .unwrap_or(&call["kind"])
            .as_str()
            .unwrap()
            .to_owned(),
    };
    let launches = items(&rank["sections"]).flat_map(|section| items(&section["launches"]));
    launches
        .map(|launch| Vec::from_iter(items(&launch["calls"]).map(word)).join(" + "))
        .filter(|calls| calls.contains("quantize"))
        .collect()
}

fn table(path: impl AsRef<Path>, flags: &str) -> String {
    stdout(&mut shardwright("plan", path, flags))
}

#[test]
fn cuts_fall_on_blocks() {
    for (scheme, inner, ends) in [(blocks(), 384, [256, 384]), (nvfp4(), 48, [32, 48])] {
        let config = llama(json!({"intermediate_size": inner, "quantization_config": scheme}));
        let plan = plan(&config, "--tp 2");
        let slices = items(&plan["ranks"]).flat_map(|rank| items(&rank["slices"]));
        let found = slices.filter(|slice| slice["axis"] == "inner");
        assert_eq!(Vec::from_iter(found.map(|slice| &slice["end"])), ends);
        assert!(!table(&config, "--tp 2").contains("slower path"));
    }
}

#[test]
fn slower_paths_are_named() {
    let table = table(reference("quantized/deepseek-v3-fp8"), "--tp 3");
    for line in [
        "q_b_proj (fp8 blocks, slower path: scales repeated for blocks of 16 x 128)",
        "down_proj (fp8 blocks, slower path: expanded to bf16 while loading)",
    ] {
        assert!(table.contains(line), "{line:?} is not in: {table}");
    }
}

#[test]
fn layers_and_caches_shrink() {
    let sizes = |scheme: Value, flags| {
        let config = llama(json!({"vocab_size": 8, "quantization_config": scheme}));
        let ranks = &plan(&config, flags)["ranks"];
        ["weight_bytes", "position_bytes"].map(|key| column(ranks, key)[0])
    };
    let [weights, position] = sizes(Value::Null, "");
    for (scheme, flags, shares) in [
        (Value::Null, "--quantize fp8", 0.5..0.52),
        (json!({"quant_algo": "FP8"}), "", 0.5..0.52),
        (blocks(), "", 0.5..0.52),
        (nvfp4(), "", 0.28..0.3),
        (
            json!({"quant_method": "gptq", "desc_act": true}),
            "",
            0.25..0.3,
        ),
        (
            json!({"quant_method": "awq", "group_size": 32}),
            "",
            0.25..0.3,
        ),
    ] {
        let share = sizes(scheme, flags)[0] / weights;
        assert!(shares.contains(&share), "{share} is not in {shares:?}");
    }
    assert_eq!(
        sizes(Value::Null, "--kv-dtype fp8"),
        [weights, position / 2.0]
    );

    let latent = plan(
        shape("").with_file_name("deepseek-v3.json"),
        "--kv-dtype fp8",
    );
    assert_eq!(latent["ranks"][0]["position_bytes"], 61 * (512 + 64));
}

#[test]
fn experts_in_mxfp4_stay_packed() {
    let bytes = |experts: usize, scheme: &Value| {
        let mut config = json(&shape("").with_file_name("gpt-oss-20b.json"));
        (config["num_local_experts"], config["quantization_config"]) =
            (json!(experts), scheme.clone());
        let file = NamedTempFile::with_suffix(".json").unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        column(&plan(&file, "")["ranks"], "weight_bytes")[0]
    };
    let [plain, packed] =
        [Value::Null, json!({"quant_method": "mxfp4"})].map(|it| bytes(32, &it) - bytes(16, &it));
    assert!(
        (0.25..0.3).contains(&(packed / plain)),
        "{packed} of {plain}"
    );
}

#[test]
fn norms_activations_and_all_reduces_quantise_their_results() {
    const SUMMED: &str = "all-reduce + region + quantize";
    const FUSED: &str = "region + quantize";
    // The last layer ends on one row, which only `always` quantises.
    for (scheme, when, alone_end, split_end) in [
        (blocks(), "auto", &[FUSED][..], &[SUMMED, "quantize"][..]),
        (
            nvfp4(),
            "always",
            &[FUSED, "quantize", FUSED, "quantize"],
            &[SUMMED, "quantize", "quantize", "quantize"],
        ),
    ] {
        let config = llama(json!({"quantization_config": scheme}));
        let ranks = |flags| {
            let flags = format!("--tokens 64 --quantize-activations {when} {flags}");
            plan(&config, &flags)["ranks"].take()
        };
        // Our own matmuls have the activation as their epilogue, so its result is quantised by a
        // launch of its own, as attention's is.
        let (alone, split) = (
            [FUSED, "quantize", FUSED, "quantize"],
            [SUMMED, "quantize", SUMMED, "quantize"],
        );
        assert_eq!(quantizing(&ranks("")[0]), [&alone, alone_end].concat());
        assert_eq!(
            quantizing(&ranks("--tp 3")[2]),
            [&split, split_end].concat()
        );
        for boundary in [
            "--tp 2 --pp 2",
            "--tp 2 --pp 2 --pp-boundary reduce-scatter",
        ] {
            let after_the_cut = [&[FUSED], &split[1..], &split, split_end].concat();
            assert_eq!(quantizing(&ranks(boundary)[2]), after_the_cut);
        }
    }
}

#[test]
fn a_router_keeps_the_unquantised_norm() {
    let config = shape("").with_file_name("deepseek-v3.json");
    for (flags, launch) in [
        ("--tokens 64", "region + quantize and keep"),
        (
            "--tokens 16 --tp 8",
            "all-reduce + region + quantize and keep",
        ),
    ] {
        let launches = quantizing(&plan(&config, flags)["ranks"][0]);
        assert!(launches.contains(&launch.into()), "{launches:?}");
    }
}

#[test]
fn inputs_stay_unquantised_where_nothing_would_be_gained() {
    for (scheme, flags) in [
        (blocks(), "--tokens 1"),
        (
            blocks(),
            "--tokens 64 --dtype f32 --quantize-activations always",
        ),
        (nvfp4(), "--tokens 64"),
    ] {
        let config = llama(json!({"quantization_config": scheme}));
        let plan = plan(&config, flags);
        assert!(quantizing(&plan["ranks"][0]).is_empty(), "{flags}");
    }
}

#[test]
fn a_plan_and_a_ranking_name_the_quantised_format() {
    for flags in ["", "--gpus 2 --memory 80GiB"] {
        let text = stdout(&mut shardwright(
            "plan",
            shape("3.1-8b"),
            &format!("--quantize fp8 {flags}"),
        ));
        assert!(
            text.starts_with("Llama in fp8") && text.lines().next().unwrap().contains(" and bf16"),
            "{text}"
        );
    }
}
