//! What has no `main` of its own.

use shardwright::Architecture;

macro_rules! models {
    ($($name:ident = $file:tt,)*) => {
        $(mod $name {
            shardwright::include_model!($file);
        })*

        /// Those that shipped, and those of the manual.
        pub static MODELS: &[&Architecture] = &[$(&$name::ARCHITECTURE),*];
    };
}

models! {
    deepseek_v3 = "../0.1.0/models/deepseek_v3.model",
    flux = "../0.1.0/models/flux.model",
    flux2 = "../0.1.0/models/flux2.model",
    gpt_neox = "../0.1.0/models/gpt_neox.model",
    llama = "../0.1.0/models/llama.model",
    mamba = "../0.1.0/models/mamba.model",
    mamba2 = "../0.1.0/models/mamba2.model",
    mistral = "../0.1.0/models/mistral.model",
    nemotron_h = "../0.1.0/models/nemotron_h.model",
    qwen2 = "../0.1.0/models/qwen2.model",
    qwen3 = "../0.1.0/models/qwen3.model",
    qwen3_moe = "../0.1.0/models/qwen3_moe.model",
    wan = "../0.1.0/models/wan.model",
    tiny = "../0.1.0/docs/language/tiny.model",
    windowed = "../0.1.0/docs/language/windowed.model",
    varied = "../0.1.0/docs/language/varied.model",
    sparse = "../0.1.0/docs/language/sparse.model",
    painter = "../0.1.0/docs/language/painter.model",
    latent = "../0.1.0/docs/language/latent.model",
}

#[expect(dead_code, reason = "it runs a full-size model")]
mod diffusion {
    include!("../0.1.0/docs/diffusion.rs");
}
