//! What the build script has written.

use shardwright::Architecture;

pub mod parallel {
    include!(concat!(env!("OUT_DIR"), "/parallel.rs"));
}

pub const PARALLEL_RUST: &str = include_str!(concat!(env!("OUT_DIR"), "/parallel.rs"));

/// Clippy spares much of what a macro writes, but none of an included file.
#[cfg(clippy)]
#[allow(dead_code)]
mod linted {
    macro_rules! built {
        ($($name:ident)*) => {$(
            mod $name {
                include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
            }
        )*};
    }

    built!(deepseek_v3 gpt_neox llama mamba mamba2 mistral nemotron_h qwen2 qwen3 qwen3_moe);
    built!(bloom deepseek_v32 gemma4 qwen3_next xlm_roberta flux2_vae flux flux2 wan);
    built!(canvas shaped auto dense maths nested routed stored);
}

macro_rules! seeds {
    ($($name:ident = $file:tt)*) => {
        $(mod $name {
            shardwright::include_model!($file, unfused);
        })*

        /// Each random model's file, and that model fused and unfused.
        pub const RANDOM: &[(&str, [&Architecture; 2])] =
            &[$(($file, [&$name::ARCHITECTURE, &$name::unfused::ARCHITECTURE])),*];
    };
}

include!(concat!(env!("OUT_DIR"), "/seeds.rs"));
