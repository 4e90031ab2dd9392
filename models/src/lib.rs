//! The architectures that ship with shardwright. Each is one `.model` file.

use shardwright_runtime::Architecture;

pub mod llama {
    shardwright_macros::include_model!("../llama.model", runtime = shardwright_runtime);
}

/// Every architecture in this crate.
pub static ALL: &[&Architecture] = &[&llama::ARCHITECTURE];
