//! `embed` against sentence-transformers.

use serde_json::{Value, json};
use support::{json, reference, refuses, shardwright, stdout};

use crate::edits::{EXACT, copy, edit_tensors, filled};
use crate::encoders::Case;
use crate::{F32_TOLERANCE, relative_error};

fn entries() -> (Vec<Value>, Vec<String>) {
    let mut all = json(&reference("encoders/embeddings.json"));
    (
        serde_json::from_value(all["cases"].take()).unwrap(),
        serde_json::from_value(all["texts"].take()).unwrap(),
    )
}

fn checkpoint(entry: &Value) -> Case {
    let case = Case::new(entry["folders"][0].as_str().unwrap());
    for folder in &entry["folders"].as_array().unwrap()[1..] {
        copy(
            &reference("encoders").join(folder.as_str().unwrap()),
            case.folder.path(),
        );
    }
    entry["files"]
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, contents)| case.write(name, contents));
    case
}

fn vectors(printed: &str) -> Vec<Vec<f32>> {
    printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn compare(entry: &Value, printed: &str) {
    let wanted: Vec<Vec<f32>> = serde_json::from_value(entry["vectors"].clone()).unwrap();
    assert_eq!(printed.lines().count(), wanted.len());
    for (found, wanted) in vectors(printed).iter().zip(wanted) {
        let error = relative_error(found, &wanted);
        assert!(error < F32_TOLERANCE, "{}: {error:.1e}", entry["files"]);
    }
}

fn check(case: &Case, entry: &Value, flags: &str) {
    let prompts = entries()
        .1
        .into_iter()
        .flat_map(|text| ["--prompt".into(), text]);
    compare(entry, &stdout(case.command("embed", flags).args(prompts)));
}

fn check_all(flags: &str) {
    entries()
        .0
        .iter()
        .for_each(|entry| check(&checkpoint(entry), entry, flags));
}

#[test]
fn each_way_to_cut_pool_and_normalise() {
    check_all(EXACT);
    check_all(&format!("{EXACT} --tp 3 --pp 2 --token-budget 16"));
}

#[test]
fn an_adapter_that_sentence_transformers_saved_brings_its_modules() {
    let entry = entries()
        .0
        .into_iter()
        .find(|it| it["files"].get("modules.json").is_some() && it["folders"][0] == "bert")
        .unwrap();
    let (saved, base) = (checkpoint(&entry), Case::new("bert"));
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": base.folder.path()});
    saved.write("adapter_config.json", &config);
    std::fs::remove_file(saved.path("config.json")).unwrap();
    let adapter = saved.path("adapter_model.safetensors");
    std::fs::rename(saved.path("model.safetensors"), &adapter).unwrap();
    let width = json(&base.path("config.json"))["hidden_size"]
        .as_u64()
        .unwrap() as usize;
    edit_tensors(&adapter, |all| {
        let name = |factor| {
            format!("base_model.model.encoder.layer.0.attention.self.query.lora_{factor}.weight")
        };
        all.clear();
        all.extend([
            (name("A"), filled(&[1, width], 0.0)),
            (name("B"), filled(&[width, 1], 0.0)),
        ]);
    });
    check(&saved, &entry, EXACT);
}

#[test]
fn a_language_model_needs_no_head() {
    let entry = entries().0.pop().unwrap();
    let case = checkpoint(&entry);
    edit_tensors(&case.path("model.safetensors"), |all| {
        all.remove("lm_head.weight").unwrap();
        *all = std::mem::take(all)
            .into_iter()
            .map(|(name, it)| (name.replace("model.", ""), it))
            .collect();
    });
    check(&case, &entry, &format!("{EXACT} --tp 2 --attention-dp"));
}

#[test]
fn a_file_has_a_text_on_each_line() {
    let (entries, texts) = entries();
    let case = checkpoint(&entries[0]);
    case.write(
        "texts",
        &json!(format!("\u{feff}{}\r\n \r\n\r\n", texts.join("\r\n"))),
    );
    compare(
        &entries[0],
        &stdout(&mut case.command("embed", &format!("{EXACT} --prompt-file texts"))),
    );
    case.write("texts", &json!(format!("a\n{}", "b".repeat((1 << 20) + 1))));
    refuses(
        &mut case.command("embed", "--prompt-file texts"),
        "text 2: the text has 1048577 bytes",
    );
    case.write("texts", &json!("\n"));
    refuses(
        &mut case.command("embed", "--prompt-file texts"),
        "texts: there is no text",
    );
}

#[test]
fn modules_that_are_not_implemented_are_refused() {
    let entry = entries()
        .0
        .into_iter()
        .find(|it| it["folders"][1] == "dense")
        .unwrap();
    let modules = |index: usize, key: &str, value: &str| {
        let mut listed = entry["files"]["modules.json"].clone();
        listed[index][key] = value.into();
        ("modules.json", listed)
    };
    let dense = |more: (&str, Value)| {
        (
            "2_Dense/config.json",
            Value::from_iter([("in_features", json!(24)), ("out_features", json!(7)), more]),
        )
    };
    for ((file, contents), cause) in [
        (
            modules(2, "type", "sentence_transformers.models.LayerNorm"),
            "module 2, sentence_transformers.models.LayerNorm",
        ),
        (modules(1, "type", "own.Pooling"), "own.Pooling"),
        (modules(1, "path", "../1_Pooling"), "no folder inside"),
        (("modules.json", json!([])), "no Pooling"),
        (
            ("1_Pooling/config.json", json!({"pooling_mode": "median"})),
            "`pooling_mode`",
        ),
        (
            (
                "1_Pooling/config.json",
                json!({"pooling_mode": ["max", "mean"]}),
            ),
            "takes 24 values, but the pooling gives 48",
        ),
        (
            dense(("activation_function", json!("torch.nn.ReLU"))),
            "`activation_function`",
        ),
        (
            dense(("out_features", json!(8))),
            "`linear.weight` of the shape [8, 24]",
        ),
        (
            (
                "sentence_bert_config.json",
                json!({"transformer_task": "fill-mask"}),
            ),
            "`transformer_task`",
        ),
        (
            (
                "config_sentence_transformers.json",
                json!({"default_prompt_name": "query"}),
            ),
            "`default_prompt_name`",
        ),
    ] {
        let case = checkpoint(&entry);
        case.write(file, &contents);
        refuses(&mut case.command("embed", "--device cpu --prompt a"), cause);
    }
    refuses(
        &mut Case::new("bert").command("generate", "--device cpu --prompt a"),
        "generates no text",
    );
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check_all("--device cuda --dtype f32");
    check_all("--device cuda --dtype f32 --tp 3 --devices 0,0,0");
}

#[test]
#[ignore = "downloads 90 MB"]
fn trained_vectors_are_near_for_texts_that_mean_the_same() {
    let texts = [
        "A heron stands in the water.",
        "A bird waits in a pond.",
        "Taxes are due in April.",
    ];
    let mut command = shardwright("embed", "sentence-transformers/all-MiniLM-L6-v2", "");
    let found = vectors(&stdout(
        command.args(texts.iter().flat_map(|text| ["--prompt", text])),
    ));
    let cosine = |other: usize| {
        found[0]
            .iter()
            .zip(&found[other])
            .map(|(a, b)| a * b)
            .sum::<f32>()
    };
    assert!(
        (cosine(0) - 1.0).abs() < 1e-4 && cosine(1) > 0.4 && cosine(2) < 0.1,
        "{:?}",
        [0, 1, 2].map(cosine)
    );
}
