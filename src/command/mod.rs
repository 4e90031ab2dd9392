//! One file for each subcommand.

/// `eprintln!`, but it heeds `NO_COLOR`, and a standard error that is closed or full is no panic.
macro_rules! note {
    ($($message:tt)*) => {
        drop(std::io::Write::write_fmt(
            &mut anstream::stderr(),
            format_args!("{}\n", format_args!($($message)*)),
        ))
    };
}

mod arrays;
mod bench;
mod build;
mod chat;
mod check;
mod denoise;
mod doctor;
mod embed;
mod emit;
mod fmt;
mod forward;
mod generate;
mod help;
mod inspect;
mod interrupt;
mod load;
mod lsp;
mod mapping;
mod output;
mod overflow;
mod picture;
mod plan;
mod processors;
mod prompt;
mod reply;
mod resolution;
#[cfg(feature = "server")]
mod serve;
mod tune;
mod types;
mod verify;
mod work;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::Parser;
use itertools::Itertools;
use shardwright::Architecture;
use shardwright_dsl::Diagnostics;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

static ARCHITECTURES: OnceLock<&[&Architecture]> = OnceLock::new();

/// Those that this program was built with.
fn architectures() -> &'static [&'static Architecture] {
    ARCHITECTURES.get().copied().unwrap_or_default()
}

/// A pipeline's encoders and VAE are built-in models, even beside a user's transformer.
fn with_built_in() -> Vec<&'static Architecture> {
    architectures()
        .iter()
        .chain(shardwright::models::ALL)
        .copied()
        .unique_by(|it| it.model_type)
        .collect()
}

/// The whole command line, for these architectures. `build` makes programs that call it.
pub fn main(architectures: &'static [&'static Architecture]) -> ExitCode {
    ARCHITECTURES.get_or_init(|| architectures);
    start_log();
    let command = help::parse();
    #[cfg(unix)]
    interrupt::discard_drafts_on_signals();
    #[cfg(feature = "server")]
    if matches!(command, Command::Serve(_)) {
        serve::outlast_first_signal();
    }
    shardwright::serve_if_rank(&with_built_in());
    // This process is no rank that another has started.
    interrupt::on_first_signal(None);
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            report(&error);
            shardwright_runtime::tell_other_ranks(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// For flags whose values are JSON.
fn json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

fn start_log() {
    let asked = std::env::var("RUST_LOG")
        .ok()
        .filter(|text| !text.is_empty());
    let asked = asked.and_then(|text| {
        let ignore = |cause: &_| note!("warning: RUST_LOG is ignored: {cause}");
        text.parse::<Targets>().inspect_err(ignore).ok()
    });
    let usual = Targets::new().with_target("shardwright", LevelFilter::WARN);
    let log = tracing_subscriber::fmt::layer().log_internal_errors(false);
    tracing_subscriber::registry()
        .with(log.with_writer(io::stderr))
        .with(asked.unwrap_or(usual))
        .init();
}

fn report(error: &anyhow::Error) {
    match error.downcast_ref::<Diagnostics>() {
        Some(errors) => note!("{}", errors.render(true).join("\n\n")),
        None => note!("error: {error:#}"),
    }
}

/// Runs models that were compiled from `.model` files
#[derive(Parser)]
#[command(name = "shardwright", version)]
enum Command {
    /// Continue a prompt, or make a picture of it with a diffusion pipeline
    Generate(generate::Generate),
    /// Hold a conversation, with a line of standard input for each message
    Chat(chat::Chat),
    /// Print a vector for each text, as a JSON array on a line
    Embed(embed::Embed),
    /// Answer OpenAI's API over HTTP
    #[cfg(feature = "server")]
    Serve(serve::Serve),
    /// Run a model once, from one safetensors file to another
    Forward(forward::Forward),
    /// Run a diffusion model's sampling loop, from prompt embeddings to latents
    Denoise(denoise::Denoise),
    /// Report the mistakes in a .model file
    Check(check::Check),
    /// Print the Rust that a .model file becomes
    Emit(emit::Emit),
    /// Give .model files the canonical layout
    Fmt(fmt::Fmt),
    /// Serve an editor, with the Language Server Protocol on standard input and output
    Lsp(lsp::Lsp),
    /// Print the start of a .model file for a checkpoint, from its config and its tensors' names
    Inspect(inspect::Inspect),
    /// Write this same command as a program that has a .model file built in
    Build(build::Build),
    /// Show what each rank of a mapping holds and does, or rank the mappings for some GPUs
    Plan(plan::Plan),
    /// Run a mapping against one rank, and name the first layer that differs
    Verify(verify::Verify),
    /// Time a job. CKPT may also be a bare config.json, which gets random weights
    Bench(bench::Bench),
    /// Measure the ways in which a GPU can run each operation, and keep the quickest for later starts
    Tune(tune::Tune),
    /// List the devices and libraries, and what is missing
    Doctor,
    /// Print the script with which a shell completes this command
    Completions(help::Completions),
}

impl Command {
    fn model_file(&self) -> Option<&Path> {
        let flag = match self {
            Self::Generate(generate) => &generate.load.model,
            Self::Chat(chat) => &chat.load.model,
            Self::Embed(embed) => &embed.load.model,
            #[cfg(feature = "server")]
            Self::Serve(serve) => &serve.load.model,
            Self::Forward(forward) => &forward.load.model,
            Self::Denoise(denoise) => &denoise.load.model,
            Self::Verify(verify) => &verify.load.model,
            Self::Bench(bench) => &bench.load.model,
            Self::Tune(tune) => &tune.load.model,
            Self::Plan(plan) => &plan.model,
            _ => return None,
        };
        flag.file.as_deref()
    }

    fn run(self) -> anyhow::Result<()> {
        self.model_file().map_or(Ok(()), build::switch_to)?;
        match self {
            Self::Generate(generate) => generate.run(),
            Self::Chat(chat) => chat.run(),
            Self::Embed(embed) => embed.run(),
            #[cfg(feature = "server")]
            Self::Serve(serve) => serve.run(),
            Self::Forward(forward) => forward.run(),
            Self::Denoise(denoise) => denoise.run(),
            Self::Check(check) => check.run(),
            Self::Emit(emit) => emit.run(),
            Self::Fmt(fmt) => fmt.run(),
            Self::Lsp(lsp) => lsp.run(),
            Self::Inspect(inspect) => inspect.run(),
            Self::Build(build) => build.run(),
            Self::Plan(plan) => plan.run(),
            Self::Verify(verify) => verify.run(),
            Self::Bench(bench) => bench.run(),
            Self::Tune(tune) => tune.run(),
            Self::Doctor => doctor::run(),
            Self::Completions(completions) => completions.run(),
        }
    }
}
