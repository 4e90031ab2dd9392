//! Compiles models as a user's build script would, for `tests/rust.rs`.

use shardwright_build::{Build, Error};

fn main() -> Result<(), Error> {
    for name in [
        "deepseek_v3",
        "flux",
        "flux2",
        "wan",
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
        Build::new(format!("../models/{name}.model")).compile()?;
    }
    for name in [
        "auto", "canvas", "dense", "maths", "nested", "routed", "stored",
    ] {
        Build::new(format!("models/{name}.model")).compile()?;
    }
    Build::new("models/parallel.model").unfused().compile()
}
