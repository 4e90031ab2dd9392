//! Examples in `--help`, and completions for shells.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches};
use clap_complete::Shell;

use super::Command;

const NAME: &str = "shardwright";
/// Each is shown by its own subcommand, and the first few by the command itself.
const EXAMPLES: [&str; 29] = [
    "generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt 'Why is the sky blue?'",
    "serve HuggingFaceTB/SmolLM2-135M-Instruct",
    "plan ./llama-70b --gpus 8 --memory 80GiB",
    "check my.model",
    "generate ./llama-70b --tp 3 --pp 2 --prompt 'Once upon a time' --top-p 0.9",
    "generate Qwen/Qwen3-0.6B --system 'Be brief.' --prompt-file question.txt --stop '###'",
    "generate ./checkpoint --model my.model --prompt Hello",
    "generate black-forest-labs/FLUX.1-dev --prompt 'A fox in the snow' --output fox.png --seed 1",
    "embed sentence-transformers/all-MiniLM-L6-v2 --prompt 'A fox' --prompt 'A heron'",
    "embed ./checkpoint --prompt-file lines.txt",
    "chat HuggingFaceTB/SmolLM2-135M-Instruct --system 'Be brief.'",
    "serve ./llama-70b --tp 8 --host 0.0.0.0 --api-key KEY --served-model-name llama",
    "forward ./checkpoint --inputs ids.safetensors --output logits.safetensors --dtype f32",
    "denoise ./flux --inputs prompt.safetensors --output latents.safetensors --steps 28 --guidance 3.5 --height 1024 --width 1024",
    "emit my.model",
    "fmt --check my.model parts/mlp.model",
    "lsp",
    "inspect ./checkpoint",
    "build my.model --output my-engine",
    "plan config.json --tp 3 --pp 2 --html plan.html",
    "verify ./checkpoint --tp 3 --against cpu",
    "bench config.json --job decode --batch 32",
    "bench config.json --job prefill --context 8192 --profile",
    "bench config.json --job mixed --step decode:508x197+prefill:4x128",
    "bench config.json --job throughput --context 1000 --output-tokens 1000 --requests 512",
    "tune ./checkpoint",
    "tune ./checkpoint --tp 4 --strategy parallel",
    "doctor",
    "completions bash",
];
const OPENING_EXAMPLES: usize = 4;
const VARIABLES: &str = "Environment:
  SHARDWRIGHT_API_KEY  What `serve` requires of its clients
  SHARDWRIGHT_CACHE    The folder for compiled kernels, built models and tuning
  SHARDWRIGHT_KEY      The secret of a launcher's ranks, in place of ~/.shardwright/key
  RUST_LOG             What to log, as in `info` or `shardwright_runtime=debug`
  NO_COLOR             Turns colours off";

/// Bad usage ends the process.
pub(super) fn parse() -> Command {
    let command = parser()
        .try_get_matches()
        .and_then(|matches| Command::from_arg_matches(&matches));
    #[cfg(feature = "server")]
    let command = command.map_err(super::serve::vllm_flags::name_ours);
    command.unwrap_or_else(|error| error.exit())
}

fn parser() -> clap::Command {
    let listed = |examples: &[&str]| {
        let lines = examples
            .iter()
            .map(|example| format!("\n  {NAME} {example}"));
        format!("Examples:{}", String::from_iter(lines))
    };
    let opening = listed(&EXAMPLES[..OPENING_EXAMPLES]);
    let parser = Command::command().after_help(format!("{opening}\n\n{VARIABLES}"));
    #[cfg(feature = "server")]
    let parser = parser.mut_subcommand("serve", super::serve::vllm_flags::add_to);
    parser.mut_subcommands(|subcommand| {
        let is_own = |example: &&str| example.split(' ').next() == Some(subcommand.get_name());
        let own = Vec::from_iter(EXAMPLES.into_iter().filter(is_own));
        subcommand.after_help(listed(&own))
    })
}

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // Given the stream itself, the library would panic at a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut parser(), NAME, &mut script);
        Ok(stdout().write_all(&script)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_examples_that_parse() {
        for subcommand in parser().get_subcommands() {
            let help = subcommand.get_after_help().unwrap().to_string();
            assert!(help.lines().count() > 1, "{subcommand}");
            for example in help.lines().skip(1) {
                parser()
                    .try_get_matches_from(shlex::split(example).unwrap())
                    .unwrap();
            }
        }
    }
}
