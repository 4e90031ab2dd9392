//! `inspect`: the start of a `.model` file, which declares a checkpoint's layers and has no maths.
//!
//! It guesses from names and sizes. What it prints passes `check`, whose warnings about unused
//! layers are then the list of what is left to write.

mod blocks;
mod keys;
mod names;
mod tree;

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::Args;
use shardwright::Checkpoint;

use self::blocks::Blocks;
use self::keys::Keys;
use self::names::{quoted, type_name};
use self::tree::Node;

#[derive(Args)]
pub struct Inspect {
    /// A checkpoint folder or a Hugging Face id
    #[arg(value_name = "CKPT")]
    checkpoint: String,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let checkpoint = Checkpoint::open(&self.checkpoint)?;
        ensure!(
            !checkpoint.is_bare_config(),
            "{}: a config has no tensors; give the folder that holds them",
            self.checkpoint
        );
        let config = checkpoint.config();
        let class = config.get::<String>("_class_name")?;
        let (model_type, task) = match (config.require("model_type"), class) {
            (Err(_), Some(class)) => (class, "diffusion"),
            (model_type, _) => (model_type?, "causal_lm"),
        };
        let mut keys = Keys::new(config)?;
        let tree = Node::of(checkpoint.shapes())?;
        let (root, blocks) = Blocks::write(
            &tree,
            &type_name(&model_type),
            task == "diffusion",
            &mut keys,
        );
        Ok(write!(
            stdout(),
            "// A start, guessed from names and sizes. Check each key and axis against the model's source,
// give attention its heads (as in `kv, group, dim`), and write the maths.
@shard(auto) model {root}: {task} for {}

{keys}{blocks}",
            quoted(&model_type),
        )?)
    }
}
