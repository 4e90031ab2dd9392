//! One file for each subcommand.

mod bench;
mod check;
mod doctor;
mod emit;
mod fmt;
mod forward;
mod generate;
mod load;
mod lsp;
mod mapping;
mod plan;
mod verify;
mod work;

use clap::Parser;

/// Runs models that were compiled from `.model` files
#[derive(Parser)]
#[command(name = "shardwright", version)]
pub enum Command {
    /// Continue a prompt, and stream the continuation
    Generate(generate::Generate),
    /// Compute the logits of token ids, from one safetensors file to another
    Forward(forward::Forward),
    /// Report the mistakes in a .model file
    Check(check::Check),
    /// Print the Rust that a .model file becomes
    Emit(emit::Emit),
    /// Give .model files the canonical layout
    Fmt(fmt::Fmt),
    /// Serve an editor, with the Language Server Protocol on standard input and output
    Lsp(lsp::Lsp),
    /// Show what each rank of a mapping holds and does, or rank the mappings for some GPUs
    Plan(plan::Plan),
    /// Run a mapping against one rank, and name the first layer that differs
    Verify(verify::Verify),
    /// Time a job. CKPT may also be a bare config.json, which gets random weights
    Bench(bench::Bench),
    /// List the devices and libraries, and what is missing
    Doctor,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Generate(generate) => generate.run(),
            Self::Forward(forward) => forward.run(),
            Self::Check(check) => check.run(),
            Self::Emit(emit) => emit.run(),
            Self::Fmt(fmt) => fmt.run(),
            Self::Lsp(lsp) => lsp.run(),
            Self::Plan(plan) => plan.run(),
            Self::Verify(verify) => verify.run(),
            Self::Bench(bench) => bench.run(),
            Self::Doctor => doctor::run(),
        }
    }
}
