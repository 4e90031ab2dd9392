//! `plan`, and the mappings that every command refuses.

mod passes;
mod quantized;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use support::{reference, shardwright, stdout};
use tempfile::TempDir;

fn shape(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("scripts/shapes/llama-{name}.json"))
}

fn plan(path: impl AsRef<Path>, flags: &str) -> Value {
    serde_json::from_str(&stdout(shardwright("plan", path, flags).arg("--json"))).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// One number of each item in a list.
fn column(list: &Value, key: &str) -> Vec<f64> {
    items(list)
        .map(|item| item[key].as_f64().unwrap())
        .collect()
}

/// The bytes of each collective of one kind that a section makes for one layer.
fn exchanges(section: &Value, collective: &str) -> Vec<u64> {
    let calls = items(&section["launches"]).flat_map(|launch| items(&launch["calls"]));
    (calls.filter(|call| call["collective"] == collective))
        .map(|call| call["bytes"].as_u64().unwrap())
        .collect()
}

#[track_caller]
fn assert_refused(subcommand: &str, path: impl AsRef<Path>, flags: &str, status: i32, cause: &str) {
    support::assert_fails(&mut shardwright(subcommand, path, flags), status, &[cause]);
}

#[test]
fn shares_and_layer_counts_imply_the_degrees_and_set_the_slices() {
    let plan = plan(
        reference("llama"),
        "--shares 2,1,1 --pp-layers 3,1 --context 65",
    );
    let ranks = &plan["ranks"];
    assert_eq!(column(ranks, "stage"), [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(ranks[4]["layers"], json!({"start": 3, "end": 4}));
    let slice =
        |axis, start, end, size| json!({"axis": axis, "start": start, "end": end, "size": size});
    assert_eq!(
        ranks[1]["slices"],
        json!([
            slice("vocab", 128, 192, 256),
            slice("kv", 2, 3, 4),
            slice("inner", 96, 144, 192),
        ])
    );
    // Two pages of keys and values, for two heads of 32 in three layers.
    assert_eq!(ranks[0]["cache_bytes"], 128 * 2 * (2 * 32 * 2) * 3);
}

#[test]
fn a_sliding_window_plans_only_its_own_pages_and_those_of_two_steps() {
    let cache_bytes = |window: Value| {
        let mut config = support::json(shape("3.1-8b").as_ref());
        (config["model_type"], config["sliding_window"]) = ("mistral".into(), window);
        let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        plan(file.path(), "--context 131072")["ranks"][0]["cache_bytes"].take()
    };
    assert_eq!(cache_bytes(Value::Null), 16_u64 << 30);
    assert_eq!(cache_bytes(1024.into()), (1024_u64 + 128 + 2 * 8192) << 17);
}

#[test]
fn an_encoder_is_planned_for_a_text_that_it_can_read() {
    let table = stdout(&mut shardwright(
        "plan",
        shape("").with_file_name("clip-l.json"),
        "",
    ));
    assert!(
        table.contains("context 77") && !table.contains("frame"),
        "{table}"
    );
}

#[test]
fn the_last_layer_of_a_prompt_ends_on_one_row() {
    let flops = |flags| {
        let plan = plan(shape("3.2-1b"), flags);
        let last = |section: &&Value| items(&section["indices"]).any(|index| index == 15);
        let section = items(&plan["ranks"][0]["sections"]).find(last).unwrap();
        *column(&section["launches"], "flops").last().unwrap()
    };
    let down_proj = 2.0 * 8192.0 * 2048.0;
    assert_eq!(flops("--tokens 512"), down_proj);
    assert_eq!(flops("--tokens 512 --batch 8 --tp 2"), 4.0 * down_proj);
}

#[test]
fn a_plan_counts_the_weights_that_are_loaded() {
    let mapping = "--shares 3,1,2,1 --pp 2 --dtype f32";
    let flags = format!("{mapping} --device cpu --job prefill --context 1 --json");
    let bench = stdout(&mut shardwright("bench", reference("llama-uneven"), &flags));
    let planned = column(
        &plan(reference("llama-uneven"), mapping)["ranks"],
        "weight_bytes",
    );
    let loaded = &serde_json::from_str::<Value>(&bench).unwrap()["weight_bytes"];
    assert_eq!(loaded.as_f64(), Some(planned.iter().sum()));
}

/// Of these mappings, those in which a rank holds more than its share of the weights plus 10%.
fn overweight<'a>(name: &str, mappings: &[&'a str]) -> Vec<&'a str> {
    let whole = column(&plan(shape(name), "")["ranks"], "weight_bytes")[0];
    let is_overweight = |flags: &&str| {
        let plan = plan(shape(name), flags);
        let ranks = &plan["ranks"];
        let shares = Vec::from_iter(items(ranks).map(|rank| {
            let share = rank["share"].as_u64().unwrap() as usize;
            plan["mapping"]["shares"][share].as_f64().unwrap_or(1.0)
        }));
        let unit = whole / shares.iter().sum::<f64>();
        let mut held = column(ranks, "weight_bytes").into_iter().zip(shares);
        held.any(|(held, share)| held > 1.1 * share * unit)
    };
    mappings.iter().copied().filter(is_overweight).collect()
}

#[test]
fn a_tensor_parallel_rank_holds_its_share() {
    let mappings = [
        "--tp 2",
        "--tp 3",
        "--tp 5",
        "--tp 6",
        "--tp 7",
        "--tp 8",
        "--tp 12",
        "--shares 2,1",
        "--shares 3,2,2",
    ];
    for name in ["3.2-1b", "3.1-8b", "3.1-70b"] {
        // One of seven ranks gets two of the eight KV heads, and their queries.
        assert_eq!(overweight(name, &mappings), ["--tp 7"], "{name}");
    }
}

#[test]
fn a_stage_holds_its_share() {
    let mappings = ["--pp 2", "--tp 3 --pp 2", "--pp 3", "--pp 4"];
    assert_eq!(overweight("3.1-70b", &mappings), [""; 0]);
    // The embedding and the head each weigh more than two layers, which `--pp-layers` can offset.
    assert_eq!(overweight("3.1-8b", &mappings), ["--pp 4"]);
    assert_eq!(overweight("3.1-8b", &["--pp-layers 7,9,9,7"]), [""; 0]);
    // The tied table is a fifth of the model, and both ends hold it.
    assert_eq!(overweight("3.2-1b", &mappings), mappings);
}

#[test]
fn a_llama_layer_has_exactly_two_all_reduces() {
    for (flags, tokens) in [
        ("--tp 5", 1),
        ("--tp 3 --pp 2", 1),
        ("--tp 2 --tokens 16", 16),
    ] {
        for rank in items(&plan(reference("llama-uneven"), flags)["ranks"]) {
            let mut all_reduces = 0;
            for section in items(&rank["sections"]) {
                let sums = exchanges(section, "all-reduce");
                let layers = items(&section["indices"]).count();
                all_reduces += sums.len() * layers.max(1);
                if layers > 1 {
                    assert_eq!(sums, [tokens * 144 * 2; 2], "{flags}");
                }
            }
            let layers = |edge: &str| rank["layers"][edge].as_u64().unwrap() as usize;
            let of_embedding = usize::from(rank["stage"] == 0);
            assert_eq!(
                all_reduces,
                2 * (layers("end") - layers("start")) + of_embedding
            );
        }
    }
}

#[test]
fn a_replicated_axis_has_no_slice_no_sum_and_no_limit() {
    let plan = plan(
        reference("llama"),
        "--tp 9 --replicate kv --replicate vocab",
    );
    let rank = &plan["ranks"][8];
    let inner = json!({"axis": "inner", "start": 171, "end": 192, "size": 192});
    assert_eq!(rank["slices"], json!([inner]));
    let later_layers =
        items(&rank["sections"]).find(|section| section["indices"] == json!([1, 2, 3]));
    assert_eq!(exchanges(later_layers.unwrap(), "all-reduce").len(), 1);
}

#[test]
fn the_reduce_scatter_boundary_sends_a_piece_from_each_rank() {
    for (boundary, sent) in [("whole", 4096), ("reduce-scatter", 1024)] {
        let plan = plan(
            shape("3.2-1b"),
            &format!("--tp 4 --pp 2 --pp-boundary {boundary}"),
        );
        let sections = items(&plan["ranks"][1]["sections"]);
        assert!(
            sections
                .flat_map(|section| exchanges(section, "send"))
                .eq([sent])
        );
    }
}

#[test]
fn the_table_folds_layers_and_ranks_and_shows_fused_calls() {
    let table = stdout(&mut shardwright("plan", shape("3.1-70b"), "--tp 8 --pp 2"));
    assert!(table.lines().count() < 70, "{table}");
    let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
    for piece in [
        "15 1 40-79 112224-128255 7 25088-28671 8.2 GiB 80.0 MiB",
        "Each of ranks 0-7:",
        "81 all-reduces (1.3 MiB)",
        "model.layers 0-39, 40 times:",
        "gate_proj | up_proj + silu_multiply (llama.model:",
    ] {
        assert!(words.contains(piece), "{piece:?} is not in: {table}");
    }
}

#[test]
fn the_picture_stands_alone_and_escapes_its_text() {
    let scratch = TempDir::new().unwrap();
    // A folder with no weights in it will do.
    let (folder, page) = (
        scratch.path().join("<script>&"),
        scratch.path().join("plan.html"),
    );
    fs::create_dir(&folder).unwrap();
    fs::copy(reference("llama/config.json"), folder.join("config.json")).unwrap();
    for (flags, ranks) in [
        ("", 1),
        ("--tp 5 --pp 2", 10),
        ("--gpus 6 --memory 2GiB", 6),
    ] {
        stdout(shardwright("plan", &folder, flags).arg("--html").arg(&page));
        let page = fs::read_to_string(&page).unwrap();
        assert_eq!(page.matches(r#"<article class="rank">"#).count(), ranks);
        assert!(page.contains("&lt;script&gt;&amp;"));
        for outside in ["<script", "src=", "href=", "url(", "@import"] {
            assert!(!page.contains(outside), "{outside}");
        }
    }
}

#[test]
fn a_ranking_agrees_with_the_plans_of_its_mappings() {
    let ranking = plan(shape("3.2-1b"), "--gpus 12 --memory 80GiB");
    assert_eq!(items(&ranking["fitting"]).count(), 6);
    assert!(column(&ranking["fitting"], "step_ms").is_sorted());
    for candidate in items(&ranking["fitting"]) {
        let mapping = &candidate["mapping"];
        let flags = format!("--tp {} --pp {}", mapping["tp"], mapping["pp"]);
        let totals = column(&plan(shape("3.2-1b"), &flags)["ranks"], "total_bytes");
        let fullest = totals.into_iter().reduce(f64::max);
        assert_eq!(candidate["rank_bytes"].as_f64(), fullest, "{flags}");
    }
}

#[test]
fn a_ranking_follows_the_links_and_the_memory() {
    let ranking = |flags: &str| plan(shape("3.1-8b"), &format!("--gpus 4 {flags}"));
    let best = |flags| ranking(flags)["fitting"][0]["mapping"]["tp"].clone();
    assert_eq!(best("--memory 80GiB"), 4);
    assert_eq!(best("--memory 80GiB --machine-gpus 2 --network-us 50"), 2);
    assert_eq!(best("--memory 80GiB --link-gb-per-s 1 --tokens 2048"), 1);

    // Seven ranks cannot share eight KV heads evenly, but stages share the cache well.
    let tight = plan(
        shape("3.1-8b"),
        "--gpus 7 --memory 16GiB --batch 4 --context 131072",
    );
    assert_eq!(tight["fitting"][0]["mapping"]["pp"], 7);
    assert_eq!(tight["too_large"][0]["mapping"]["tp"], 7);
}

#[test]
fn the_cost_of_decoding_on_one_gpu_is_its_bytes_and_its_launches() {
    let ranking = plan(shape("3.1-8b"), "--gpus 1 --memory 80GiB --context 1");
    // 15.01 GB of weights are read, in five launches for each layer and two more.
    let expected = 15.01 / 3110.0 * 1e3 + (5.0 * 32.0 + 2.0) * 0.002;
    let found = column(&ranking["fitting"], "step_ms")[0];
    assert!((found - expected).abs() < 0.01, "{found}");
}

#[test]
fn a_mapping_that_cannot_work_is_refused_with_some_that_do() {
    let most = usize::MAX;
    let cases = [
        ("--tp 16", "work: tp=8 pp=2, tp=4 pp=4, tp=8 pp=1"),
        // The vocabulary is too small as well, and is split first.
        ("--tp 300", "the axis `kv, group`: tp can be at most 8"),
        (
            "--tp 2 --pp 6",
            "4 layers. The nearest degrees that work: tp=3 pp=4, tp=4 pp=3, tp=2 pp=4",
        ),
        ("--shares 1,1,1,1,1,1,1,1,9", "work: tp=3 pp=3, tp=8 pp=1"),
        (
            "--pp-layers 3,2",
            "adds up to 5, but the model has 4 layers",
        ),
        (
            &format!("--pp-layers {most},5"),
            "but the model has 4 layers",
        ),
        (&format!("--tp {most} --pp {most}"), "work: tp=8 pp=4"),
    ];
    // No weight is read, so it does not matter that they are all missing.
    let folder = TempDir::new().unwrap();
    fs::copy(
        reference("llama/config.json"),
        folder.path().join("config.json"),
    )
    .unwrap();
    fs::copy(
        reference("llama/inputs.safetensors"),
        folder.path().join("model.safetensors"),
    )
    .unwrap();
    for (flags, cause) in cases {
        assert_refused("plan", &folder, flags, 1, cause);
        assert_refused(
            "bench",
            &folder,
            &format!("--job decode --device cpu {flags}"),
            1,
            cause,
        );
    }
}

#[test]
fn flags_that_cannot_work_name_the_cause() {
    let cases = [
        ("--tp 3 --shares 2,1", 2, "--tp is 3, so --shares"),
        ("--pp 3 --pp-layers 2,2", 2, "--pp is 3, so --pp-layers"),
        ("--shares 1,0", 2, "--shares"),
        ("--pp-boundary half", 2, "whole or reduce-scatter"),
        ("--tp 2 --replicate dim", 1, "cannot replicate `dim`"),
        ("--gpus 2", 2, "--memory"),
        ("--gpus 2 --memory 8GiB --tp 2", 2, "cannot be used with"),
        ("--link-us 1", 2, "--gpus"),
        ("--gpus 2 --memory 1GiB", 1, "no mapping fits 2 x 1.0 GiB"),
        (
            "--gpus 11 --memory 8GiB",
            1,
            "no mapping has exactly 11 ranks",
        ),
        ("--context 513", 1, "holds 512"),
        ("--tokens 9 --context 8", 1, "9 tokens do not fit"),
        ("--batch 64 --tokens 129", 1, "1 to 8192 tokens"),
        ("--html absent/plan.html", 1, "absent/plan.html"),
    ];
    for (flags, status, cause) in cases {
        assert_refused("plan", reference("llama"), flags, status, cause);
    }
}

#[test]
fn the_largest_model_is_laid_out_with_its_experts_dealt_out() {
    let shape = shape("").with_file_name("deepseek-v3.json");
    let plan = plan(&shape, "--tp 12 --ep 12 --attention-dp=3 --pp 2");
    let ranks = &plan["ranks"];
    assert_eq!(column(ranks, "group")[..5], [0.0, 0.0, 0.0, 0.0, 1.0]);
    let experts = items(ranks)
        .take(12)
        .flat_map(|rank| items(&rank["slices"]));
    let ends = experts
        .filter(|slice| slice["axis"] == "experts")
        .map(|slice| &slice["end"]);
    assert_eq!(
        Vec::from_iter(ends),
        [22, 44, 66, 88, 109, 130, 151, 172, 193, 214, 235, 256]
    );
    // A latent and a rotary key in bf16, whatever the heads are.
    assert_eq!(ranks[0]["position_bytes"], 31 * (512 + 64) * 2);
}

#[test]
fn expert_flags_that_cannot_work_are_refused() {
    let (dense, sparse) = (reference("llama"), reference("qwen3-moe"));
    assert_refused(
        "plan",
        dense,
        "--tp 2 --ep 2",
        1,
        "the model has no experts",
    );
    assert_refused(
        "plan",
        &sparse,
        "--tp 4 --ep 3",
        1,
        "tp=4 must be a multiple",
    );
    assert_refused(
        "plan",
        &sparse,
        "--tp 13 --ep 13 --attention-dp",
        1,
        "12 experts",
    );
    assert_refused("plan", &sparse, "--attention-dp=0", 2, "zero");
}

#[test]
fn a_ranking_counts_the_caches_of_all_attention_groups() {
    let ranking = plan(reference("deepseek-v3"), "--gpus 2 --memory 80GiB");
    let positions = |groups: usize| {
        let is_it =
            |it: &&Value| it["mapping"]["ep"] == 2 && it["mapping"]["attention_dp"] == groups;
        items(&ranking["fitting"]).find(is_it).unwrap()["cache_positions"]
            .as_f64()
            .unwrap()
    };
    // Without attention DP, both ranks cache the same latents.
    assert!((positions(2) / positions(1) - 2.0).abs() < 0.01);
}
