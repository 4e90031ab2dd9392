//! The architectures that ship with shardwright. Each is one `.model` file, and a cargo feature.

use shardwright_runtime::Architecture;

macro_rules! architectures {
    ($($feature:literal: $module:ident = $file:tt,)*) => {
        $(
            #[cfg(feature = $feature)]
            pub mod $module {
                shardwright_macros::include_model!($file, runtime = shardwright_runtime);
            }
        )*

        /// Every architecture whose feature is on.
        pub static ALL: &[&Architecture] = &[$(
            #[cfg(feature = $feature)]
            &$module::ARCHITECTURE,
        )*];
    };
}

architectures! {
    "llama": llama = "../llama.model",
    "mistral": mistral = "../mistral.model",
    "qwen2": qwen2 = "../qwen2.model",
    "qwen3": qwen3 = "../qwen3.model",
    "qwen3-moe": qwen3_moe = "../qwen3_moe.model",
    "deepseek-v3": deepseek_v3 = "../deepseek_v3.model",
    "gpt-neox": gpt_neox = "../gpt_neox.model",
    "mamba": mamba = "../mamba.model",
    "mamba2": mamba2 = "../mamba2.model",
    "nemotron-h": nemotron_h = "../nemotron_h.model",
    "flux": flux = "../flux.model",
    "flux2": flux2 = "../flux2.model",
    "wan": wan = "../wan.model",
}
