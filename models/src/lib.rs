//! The architectures that ship with shardwright. Each is one `.model` file.

use shardwright_runtime::Architecture;

pub mod llama {
    use shardwright_macros::{Config, Layer, include_model};

    include_model!("../llama.model", runtime = shardwright_runtime);
}

/// Every architecture in this crate.
pub static ALL: &[&Architecture] = &[&llama::ARCHITECTURE];
