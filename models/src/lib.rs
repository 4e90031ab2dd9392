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
    "bert": bert = "../bert.model",
    "bloom": bloom = "../bloom.model",
    "clip-text": clip_text = "../clip_text.model",
    "deepseek-v2": deepseek_v2 = "../deepseek_v2.model",
    "deepseek-v3": deepseek_v3 = "../deepseek_v3.model",
    "deepseek-v32": deepseek_v32 = "../deepseek_v32.model",
    "flux": flux = "../flux.model",
    "flux2": flux2 = "../flux2.model",
    "flux2-vae": flux2_vae = "../flux2_vae.model",
    "gemma2": gemma2 = "../gemma2.model",
    "gemma3": gemma3 = "../gemma3.model",
    "gemma4": gemma4 = "../gemma4.model",
    "glm4-moe": glm4_moe = "../glm4_moe.model",
    "gpt-neox": gpt_neox = "../gpt_neox.model",
    "gpt-oss": gpt_oss = "../gpt_oss.model",
    "llama": llama = "../llama.model",
    "llama4": llama4 = "../llama4.model",
    "mamba": mamba = "../mamba.model",
    "mamba2": mamba2 = "../mamba2.model",
    "minimax-m2": minimax_m2 = "../minimax_m2.model",
    "mistral": mistral = "../mistral.model",
    "mistral3": mistral3 = "../mistral3.model",
    "mixtral": mixtral = "../mixtral.model",
    "nemotron-h": nemotron_h = "../nemotron_h.model",
    "phi3": phi3 = "../phi3.model",
    "qwen2": qwen2 = "../qwen2.model",
    "qwen3": qwen3 = "../qwen3.model",
    "qwen3-5": qwen3_5 = "../qwen3_5.model",
    "qwen3-5-moe": qwen3_5_moe = "../qwen3_5_moe.model",
    "qwen3-moe": qwen3_moe = "../qwen3_moe.model",
    "qwen3-next": qwen3_next = "../qwen3_next.model",
    "smollm3": smollm3 = "../smollm3.model",
    "t5": t5 = "../t5.model",
    "vae": vae = "../vae.model",
    "wan": wan = "../wan.model",
    "xlm-roberta": xlm_roberta = "../xlm_roberta.model",
}
