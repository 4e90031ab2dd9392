use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::files::{GENERATION_CONFIG, QUANTIZATION_CONFIG};
use super::*;

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

/// A safetensors file of tensors with two bytes each.
fn weights(tensors: &[(&str, [u8; 2])]) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|(name, bytes)| (*name, TensorView::new(Dtype::U8, vec![2], bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// A folder with these files, and an empty config unless they include one.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in [(CONFIG, b"{}".as_slice())].iter().chain(files) {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Checkpoint::open(path.as_ref().to_str().unwrap())
}

#[track_caller]
fn assert_refused(files: &[(&str, &[u8])], expected: &str) {
    let error = open(folder(files)).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn the_index_names_the_files_and_a_later_one_wins() {
    let folder = folder(&[
        (INDEX, br#"{"weight_map": {"a": "one", "b": "two"}}"#),
        ("one", &weights(&[("a", [1, 2]), ("b", [0, 0])])),
        ("two", &weights(&[("b", [3, 4]), ("c", [0, 0])])),
        ("consolidated.safetensors", b"never opened"),
    ]);
    let checkpoint = open(&folder).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.tensor_names()), ["a", "b", "c"]);
    let b = checkpoint.tensor("b").unwrap();
    assert_eq!(
        (b.dtype, b.shape, b.bytes),
        (Dtype::U8, &[2][..], &[3, 4][..])
    );
    assert_eq!(b.file, folder.path().join("two"));
}

#[test]
fn weight_files_take_precedence_as_in_python() {
    let read = |config: &str, names: &[&str]| {
        let contents = Vec::from_iter(names.iter().map(|name| match name.ends_with(".json") {
            true => br#"{"weight_map": {"a": "shard"}}"#.to_vec(),
            false => weights(&[("a", [1, 2])]),
        }));
        let mut files = vec![(CONFIG, config.as_bytes())];
        files.extend(
            names
                .iter()
                .copied()
                .zip(contents.iter().map(Vec::as_slice)),
        );
        let checkpoint = open(folder(&files)).map_err(|error| error.to_string())?;
        let file = checkpoint.tensor("a").unwrap().file.file_name().unwrap();
        Ok::<_, String>(file.to_str().unwrap().to_owned())
    };
    let (single, half) = ("model.safetensors", "model.fp16.safetensors");
    let diffusers = [
        "shard",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
    ];
    // The first name is the one that is read.
    for (config, names) in [
        ("{}", &[single, INDEX, "shard", half][..]),
        ("{}", &["shard", INDEX, half]),
        ("{}", &[half]),
        ("{}", &["shard", "model.safetensors.index.fp16.json"]),
        ("{}", &["model.fp16-00001-of-00001.safetensors"]),
        (
            r#"{"transformers_weights": "own.safetensors"}"#,
            &["own.safetensors", single],
        ),
        (r#"{"_class_name": "X"}"#, &diffusers),
    ] {
        assert_eq!(read(config, names).unwrap(), names[0]);
    }
    let error = read("{}", &[half, "model.bf16.safetensors"]).unwrap_err();
    assert!(error.contains("variants .bf16, .fp16"), "{error}");
    let error = read("{}", &[half, "pytorch_model.bin"]).unwrap_err();
    assert!(error.contains("pytorch_model.bin is not read"), "{error}");
}

#[test]
fn without_an_index_the_numbered_shards_are_read() {
    let (a, b) = (weights(&[("a", [1, 2])]), weights(&[("b", [3, 4])]));
    let folder = folder(&[(FIRST, &a), (SECOND, &b), ("consolidated.safetensors", &a)]);
    let checkpoint = open(&folder).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.tensor_names()), ["a", "b"]);

    assert_refused(&[(FIRST, &a)], &format!("{SECOND} is missing"));
    assert_refused(&[(FIRST, &a), (SECOND, &a)], "`a` is also in");
}

#[test]
#[cfg(unix)]
fn links_to_blobs_load() {
    let blobs = folder(&[
        (INDEX, br#"{"weight_map": {"a": "one"}}"#),
        ("one", &weights(&[("a", [1, 2])])),
    ]);
    let snapshot = blobs.path().join("snapshots/main");
    std::fs::create_dir_all(&snapshot).unwrap();
    for name in [CONFIG, INDEX, "one"] {
        std::os::unix::fs::symlink(format!("../../{name}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(open(snapshot).unwrap().tensor("a").unwrap().bytes, [1, 2]);
}

#[test]
fn a_wrong_index_is_refused() {
    let one = weights(&[("a", [1, 2])]);
    for (map, expected) in [
        (r#"{"a": "../one"}"#, "a file in the same folder"),
        (r#"{"a": "/one"}"#, "a file in the same folder"),
        (r#"{"a": 1}"#, "`weight_map.a` is 1, expected a string"),
        (r#"{"a": "two"}"#, "two: "),
        ("null", "`weight_map` is missing"),
    ] {
        let index = format!(r#"{{"weight_map": {map}}}"#);
        assert_refused(&[(INDEX, index.as_bytes()), ("one", &one)], expected);
    }
}

#[test]
fn unusable_weights_are_explained() {
    let name = "model.safetensors";
    let whole = weights(&[("a", [1, 2])]);
    for length in [0, 20, whole.len() - 1] {
        assert_refused(&[(name, &whole[..length])], "model.safetensors: truncated");
    }
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    assert_refused(&[(name, pointer)], "git lfs pull");
    assert_refused(&[(name, b"<html>Not found</html>")], "not a valid");
    assert_refused(&[("pytorch_model.bin", b"")], "pytorch_model.bin is not");
    assert_refused(&[("q4.gguf", b"")], "q4.gguf is not read");
    assert_refused(&[], "no weights");
}

#[test]
fn other_quantised_formats_are_refused_by_name() {
    let modelopt = br#"{"quantization": {"quant_algo": "W4A16_AWQ"}}"#;
    assert_refused(&[(QUANTIZATION_CONFIG, modelopt)], "quantised (W4A16_AWQ)");
    let groups = |groups: &str| format!(r#""compressed-tensors", "config_groups": {{{groups}}}"#);
    for (method, expected) in [
        (r#""bitsandbytes""#.into(), "quantised (bitsandbytes)"),
        (r#""gptq", "bits": 3"#.into(), "bits` is 3"),
        (r#""gptq", "group_size": 0"#.into(), "group_size` is 0"),
        (
            r#""gptq", "checkpoint_format": "marlin""#.into(),
            "(gptq, marlin)",
        ),
        (
            r#""gptq", "rotation": "hadamard""#.into(),
            "with a rotation",
        ),
        (
            r#""gptq", "dynamic": {"-:(": {}}"#.into(),
            "has the pattern",
        ),
        (r#""awq", "version": "GEMV""#.into(), "(awq, GEMV)"),
        (r#""awq", "backend": "llm-awq""#.into(), "(llm-awq)"),
        (r#""fp8", "fmt": "e5m2""#.into(), r#"fmt` is "e5m2""#),
        (
            r#""fp8", "weight_block_size": [64, 64]"#.into(),
            "[128,128]",
        ),
        (
            r#""modelopt", "quant_algo": "NVFP4", "group_size": 32"#.into(),
            "group_size` is 32",
        ),
        (
            r#""compressed-tensors", "format": "marlin-24""#.into(),
            "marlin-24",
        ),
        (
            groups(r#""a": {"weights": {"type": "int"}}"#),
            r#"type` is "int""#,
        ),
        (
            groups(r#""a": {"format": "pack-quantized", "weights": {}, "input_activations": {}}"#),
            "input_activations` is",
        ),
    ] {
        let config = format!(r#"{{"quantization_config": {{"quant_method": {method}}}}}"#);
        assert_refused(&[(CONFIG, config.as_bytes())], expected);
    }
}

#[test]
fn stop_tokens_are_the_configs_only_where_the_generation_config_has_none() {
    let stop_tokens = |config: &str, generation: &str| {
        let entry = |value| format!(r#"{{"eos_token_id": {value}}}"#).into_bytes();
        let folder = folder(&[
            (CONFIG, &entry(config)),
            (GENERATION_CONFIG, &entry(generation)),
            ("model.safetensors", &weights(&[])),
        ]);
        open(&folder).unwrap().stop_tokens()
    };
    assert_eq!(stop_tokens("2", "[2, 7]").unwrap(), [2, 7]);
    assert_eq!(stop_tokens("[9, 2]", "7").unwrap(), [7]);
    assert_eq!(stop_tokens("[9, 2]", "null").unwrap(), [2, 9]);
    assert!(stop_tokens("null", "[]").unwrap().is_empty());
    let error = stop_tokens("2", "-1").unwrap_err().to_string();
    assert!(error.contains("generation_config.json: `eos_token_id` is -1"));
}

#[test]
fn generation_settings_are_read_or_refused_by_name() {
    let read = |config: &str, generation: Option<&str>| {
        let weights = weights(&[]);
        let mut files = vec![(CONFIG, config.as_bytes()), ("model.safetensors", &weights)];
        files.extend(generation.map(|text| (GENERATION_CONFIG, text.as_bytes())));
        let folder = folder(&files);
        open(&folder).unwrap().generation_config()
    };
    let old = r#"{"repetition_penalty": 1.5, "max_length": 9}"#;
    let config = read(old, None).unwrap();
    assert_eq!(config.processors.repetition_penalty, 1.5);
    assert_eq!(
        [4, 9].map(|prompt| config.max_tokens(prompt)),
        [Some(5), None]
    );
    let neutral = r#"{"num_beams": 1, "guidance_scale": null, "do_sample": true, "top_k": 5}"#;
    assert_eq!(
        read(old, Some(neutral)).unwrap().processors,
        Default::default()
    );
    for (key, value) in [
        ("num_beams", "4"),
        ("forced_eos_token_id", "0"),
        ("penalty_alpha", "0.6"),
        ("exponential_decay_length_penalty", "[5, 1.1]"),
        ("repetition_penalty", "0"),
        ("bad_words_ids", "[[]]"),
        ("suppress_tokens", "[-1]"),
    ] {
        let error = read("{}", Some(&format!(r#"{{"{key}": {value}}}"#)))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(GENERATION_CONFIG) && error.contains(key),
            "{error}"
        );
    }
}

#[test]
fn a_bare_config_from_a_windows_editor_loads() {
    let text = "\u{feff}{\r\n\"max_position_embeddings\": 64\r\n}\r\n";
    let folder = folder(&[("small.json", text.as_bytes())]);
    let checkpoint = open(folder.path().join("small.json")).unwrap();
    assert!(checkpoint.is_bare_config());
    assert_eq!(checkpoint.folder(), folder.path());
    assert_eq!(
        checkpoint.config().get("max_position_embeddings").unwrap(),
        Some(64)
    );
    assert_eq!(checkpoint.tensor_names().count(), 0);
}

#[test]
fn what_cannot_be_an_id_is_reported_as_a_path() {
    for source in [
        "", "lama", "./lama", "../lama", "/lama", "a/b/c", "a/b.json",
    ] {
        let error = open(source).unwrap_err().to_string();
        assert!(error.contains("no such folder or file"), "{error}");
    }
    let error = open(TempDir::new().unwrap()).unwrap_err().to_string();
    assert!(error.contains("expected config.json"), "{error}");
}
