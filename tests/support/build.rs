//! Compiles models as a user's build script would, for `src/built.rs`.

mod src {
    pub mod random;
}

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use shardwright_build::Build;

/// The seeds of the random models that are run, as `first..end`.
const SEEDS: &str = "SHARDWRIGHT_SEEDS";
const USUAL_SEEDS: &str = "0..3";

fn main() -> Result<(), Box<dyn Error>> {
    for name in [
        "deepseek_v3",
        "flux",
        "flux2",
        "xlm_roberta",
        "flux2_vae",
        "wan",
        "gemma4",
        "bloom",
        "deepseek_v32",
        "qwen3_next",
        "gpt_neox",
        "llama",
        "mamba",
        "mamba2",
        "mistral",
        "nemotron_h",
        "qwen2",
        "qwen3",
        "qwen3_moe",
    ] {
        Build::new(format!("../../models/{name}.model")).compile()?;
    }
    for name in [
        "auto", "canvas", "shaped", "dense", "maths", "nested", "routed", "stored",
    ] {
        Build::new(format!("../models/{name}.model")).compile()?;
    }
    Build::new("../models/parallel.model").unfused().compile()?;
    random_models()
}

fn random_models() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={SEEDS}");
    let seeds = env::var(SEEDS).unwrap_or(USUAL_SEEDS.into());
    let (first, end) = seeds.split_once("..").ok_or("seeds are `first..end`")?;
    let (folder, mut list) = (PathBuf::from(env::var("OUT_DIR")?), String::new());
    for seed in first.parse()?..end.parse()? {
        let file = folder.join(format!("seed_{seed}.model"));
        fs::write(&file, src::random::model(seed))?;
        list += &format!("seed_{seed} = {:?} ", file.display());
    }
    Ok(fs::write(
        folder.join("seeds.rs"),
        format!("seeds! {{ {list} }}"),
    )?)
}
