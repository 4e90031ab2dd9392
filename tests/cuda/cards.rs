//! Every kernel that the shipped models ask for compiles for each generation of cards, and fits.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwright_runtime::{Checkpoint, Dtype, Options, Quantize, compile_every_step};
use support::reference;

/// Enough to have a layer of each kind.
const MOST_LAYERS: u64 = 6;

struct Model {
    name: String,
    checkpoint: Checkpoint,
    options: Options,
}

impl Model {
    fn new(name: String, checkpoint: Checkpoint) -> Self {
        let mut options = support::options();
        options.dtype = Some(Dtype::Bf16);
        Self {
            name,
            checkpoint,
            options,
        }
    }

    fn of_case(folder: &Path) -> Self {
        let name = folder.to_str().unwrap();
        Self::new(name.into(), Checkpoint::open(name).unwrap())
    }

    fn of_shape(name: &str, quantization: Option<&Value>) -> Self {
        let mut config = support::json(&shapes().join(format!("{name}.json")));
        if let Some(layers) = config["num_hidden_layers"].as_u64() {
            config["num_hidden_layers"] = layers.min(MOST_LAYERS).into();
        }
        if let Some(quantization) = quantization {
            config["quantization_config"] = quantization.clone();
        }
        let name = format!("{name} {}", config["quantization_config"]);
        Self::new(name, Checkpoint::random(&config.to_string()).unwrap())
    }

    fn with(mut self, flags: &str, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self.name = format!("{} {flags}", self.name);
        self
    }
}

fn shapes() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/shapes")
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    paths.into_iter()
}

/// Published widths, in each format, and split.
fn real_widths() -> Vec<Model> {
    let plain = |name: &str| Model::of_shape(name, None);
    let mut models = Vec::from_iter(
        entries(shapes()).map(|it| plain(it.file_stem().unwrap().to_str().unwrap())),
    );
    for format in [
        json!({"quant_algo": "FP8"}),
        json!({"quant_algo": "NVFP4"}),
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
        json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true, "desc_act": true}),
        json!({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": true}),
    ] {
        models
            .extend(["llama-3.1-8b", "qwen3-30b-a3b"].map(|it| Model::of_shape(it, Some(&format))));
    }
    for name in ["llama-3.1-8b", "gemma2-9b", "deepseek-16b"] {
        models.push(plain(name).with("--kv-dtype fp8", |it| it.kv_dtype = Some(Quantize::Fp8)));
    }
    models.extend([
        Model::of_shape("gpt-oss-20b", Some(&json!({"quant_method": "mxfp4"}))),
        plain("flux.1-dev").with("--quantize fp8", |it| it.quantize = Some(Quantize::Fp8)),
        plain("llama-3.1-70b").with("--tp 8", |it| it.mapping.tp = 8),
        plain("deepseek-v3").with("--tp 8 --ep 8 --attention-dp --draft 2", |it| {
            (it.mapping.tp, it.mapping.ep, it.mapping.attention_dp) = (8, 8, 8);
            it.drafts = 2;
        }),
    ]);
    models
}

/// Every built-in architecture has one. GPT-2 is the tutorial's.
fn reference_cases() -> impl Iterator<Item = Model> {
    let folders = ["", "diffusion", "encoders", "quantized"].map(reference);
    let is_model = |it: &PathBuf| it.join("config.json").exists() && !it.ends_with("gpt2");
    let cases = folders.into_iter().flat_map(entries).filter(is_model);
    cases.map(|folder| Model::of_case(&folder))
}

fn all_fit(sm: usize, multiprocessors: usize, shared_kib: usize) {
    let card = (sm, multiprocessors, shared_kib << 10);
    let fault = |model: Model| {
        let all = shardwright::models::ALL;
        let kernels = compile_every_step(&model.checkpoint, all, &model.options, card);
        eprintln!(
            "sm_{sm}, {}: {:?}",
            model.name,
            kernels.as_ref().map(Vec::len)
        );
        kernels
            .err()
            .map(|error| format!("{}: {error}\n", model.name))
    };
    let models = real_widths().into_iter().chain(reference_cases());
    let faults = String::from_iter(models.filter_map(fault));
    assert!(faults.is_empty(), "{faults}");
}

macro_rules! cards {
    ($($name:ident: $sm:literal, $multiprocessors:literal, $shared_kib:literal;)*) => {$(
        #[test]
        #[ignore = "needs NVRTC, and many minutes"]
        fn $name() {
            all_fit($sm, $multiprocessors, $shared_kib);
        }
    )*};
}

cards! {
    a100: 80, 108, 163;
    l40s: 89, 142, 99;
    h100: 90, 132, 227;
    b200: 100, 148, 227;
    rtx_5090: 120, 170, 99;
}
