//! What the compiler makes of Llama, pass by pass, and of the examples in the manual.
//! After a deliberate change, `INSTA_UPDATE=always cargo test` rewrites the snapshots.

use std::io;

use shardwright_codegen::{DEFAULT_RUNTIME, Pass, inferred_hints};
use shardwright_dsl::Model;

const LLAMA: &str = include_str!("../../models/llama.model");
const PIN: &str = "@collectives(all_reduce: 2)";

fn llama(text: &str) -> Model {
    shardwright_dsl::check("llama.model", |_| Ok(text.to_owned())).unwrap_or_else(|e| panic!("{e}"))
}

fn rust(model: &Model) -> String {
    shardwright_codegen::rust(model, DEFAULT_RUNTIME).unwrap_or_else(|errors| panic!("{errors}"))
}

fn fused(model: &Model) -> String {
    shardwright_codegen::ir(model, Pass::Fuse).unwrap()
}

/// The lines of one function of the IR that have a collective of their own.
fn collectives(ir: &str, function: &str) -> usize {
    let body = ir
        .split("\n\n")
        .find(|text| text.starts_with(&format!("fn {function}(")))
        .unwrap();
    body.lines()
        .filter(|line| line.contains("= reduce_fused") || line.contains("= all_"))
        .count()
}

#[test]
fn llama_after_each_pass() {
    for pass in Pass::ALL {
        let ir = shardwright_codegen::ir(&llama(LLAMA), pass).unwrap();
        insta::assert_snapshot!(format!("llama_{}", pass.name()), ir);
    }
}

#[test]
fn llama_as_rust() {
    insta::assert_snapshot!("llama_rust", rust(&llama(LLAMA)));
}

#[test]
fn llama_is_short() {
    assert!(LLAMA.lines().count() <= 80 && LLAMA.lines().all(|line| line.len() <= 100));
}

#[test]
fn a_layer_takes_one_all_reduce_for_each_branch_in_series() {
    let counts = |ir| ["Attention", "Mlp", "Decoder"].map(|function| collectives(ir, function));
    let series = fused(&llama(LLAMA));
    let parallel = fused(&llama(
        &LLAMA.replace(PIN, "@collectives(all_reduce: 1)").replace(
            "let x = x + self_attn(input_layernorm(x))\n    x + mlp",
            "x + self_attn(input_layernorm(x)) + mlp",
        ),
    ));
    assert_eq!([counts(&series), counts(&parallel)], [[0, 0, 2], [0, 0, 1]]);
}

#[test]
fn without_hints_the_residual_still_fuses_across_layers() {
    let ir = fused(&llama(
        &LLAMA
            .replace("@shard(tp)", "")
            .replace("@pipeline", "")
            .replace(PIN, ""),
    ));
    assert_eq!(ir.matches("= fused add_rms_norm").count(), 3);
    assert!(!ir.contains("!collective") && !ir.contains("fused add "));
}

#[test]
fn llama_needs_no_hints_on_its_axes() {
    let auto = llama(&format!("@shard(auto) {}", LLAMA.replace("@shard(tp)", "")));
    assert_eq!(rust(&auto), rust(&llama(LLAMA)));
    assert_eq!(
        inferred_hints(&auto).unwrap(),
        [
            "llama.model:20: @shard(tp) axis vocab",
            "llama.model:21: @shard(tp) axis inner",
            "llama.model:22: @shard(tp) axis kv, group",
        ]
    );
}

#[test]
fn mamba_needs_no_hints_on_its_axes() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("models");
    for name in ["mamba.model", "mamba2.model", "nemotron_h.model"] {
        let hinted = std::fs::read_to_string(folder.join(name)).unwrap();
        assert!(hinted.lines().count() <= if name.starts_with("mamba") { 70 } else { 120 });
        // Inference would also split the router and the layers around the experts, which are better whole.
        let hinted = ["layer gate: Router", "layer fc1_", "layer fc2_"]
            .into_iter()
            .fold(hinted, |text, layer| {
                text.replace(layer, &format!("@replicated {layer}"))
            });
        let auto = format!("@shard(auto) {}", hinted.replace("@shard(tp)", ""));
        let [auto, hinted] = [auto, hinted].map(|text| {
            let model = shardwright_dsl::check(name, |path| match path.as_os_str() == name {
                true => Ok(text.clone()),
                false => std::fs::read_to_string(folder.join(path)),
            });
            rust(&model.unwrap_or_else(|errors| panic!("{errors}")))
        });
        assert!(auto == hinted, "{name}");
    }
}

#[test]
fn written_hints_win_over_inferred_ones() {
    let text = format!("@shard(auto) {}", LLAMA.replace(PIN, ""))
        .replace("@shard(tp) axis inner", "axis inner")
        .replace("@shard(tp) axis kv", "axis kv")
        .replace("block Mlp", "@replicated block Mlp");
    let hints = inferred_hints(&llama(&text)).unwrap();
    assert_eq!(hints, ["llama.model:22: @shard(tp) axis kv, group"]);
}

#[test]
fn regions_are_split_and_the_layers_left_over_are_gathered() {
    let text = include_str!("../models/auto.model");
    let model = shardwright_dsl::check("auto.model", |_| Ok(text.to_owned())).unwrap();
    insta::assert_snapshot!("inferred_hints", inferred_hints(&model).unwrap().join("\n"));
}

#[test]
fn a_kernel_does_not_make_the_sum_that_it_reduces() {
    let gated = "let gate = sigmoid(x)\n    gate * (gate * mlp(post_attention_layernorm(x)) + 1)";
    let ir = fused(&llama(
        &LLAMA.replace("x + mlp(post_attention_layernorm(x))", gated),
    ));
    assert_eq!(collectives(&ir, "Decoder"), 2);
}

#[test]
fn line_endings_and_breaks_do_not_matter() {
    let windows = format!("\u{feff}{}", LLAMA.replace('\n', "\r\n"));
    assert_eq!(rust(&llama(&windows)), rust(&llama(LLAMA)));
    for gap in [" ", "\n"] {
        let words: Vec<_> = LLAMA.split_whitespace().collect();
        assert_eq!(fused(&llama(&words.join(gap))), fused(&llama(LLAMA)));
    }
}

#[test]
fn the_manual_lists_the_standard_library() {
    let manual = include_str!("../../docs/language.md");
    for line in include_str!("../../dsl/std/std.model").lines() {
        if let Some(rest) = line.strip_prefix("fn ").or(line.strip_prefix("block ")) {
            let name = &rest[..=rest.find(['(', '[']).unwrap()];
            assert!(manual.contains(&format!("`{name}")), "{name}");
        }
    }
}

/// An example that starts with `// name.model` is a file that later ones may import.
#[test]
fn the_manuals_examples_compile() {
    let manual = include_str!("../../docs/language.md").replace("\r\n", "\n");
    let fenced = manual.split("```model\n").skip(1);
    let examples: Vec<_> = fenced
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let models: Vec<_> = examples
        .iter()
        .filter(|text| !text.starts_with("// "))
        .collect();
    assert!(models.len() >= 5);
    for text in models {
        let model = shardwright_dsl::check("example.model", |path| {
            let first_line = format!("// {}\n", path.display());
            match examples.iter().find(|other| other.starts_with(&first_line)) {
                Some(import) => Ok(import.to_string()),
                None if path.ends_with("example.model") => Ok(text.to_string()),
                None => Err(io::ErrorKind::NotFound.into()),
            }
        });
        let model = model.unwrap_or_else(|errors| panic!("{errors}"));
        assert!(rust(&model).contains("pub static ARCHITECTURE"));
    }
}
