//! `plan`: one mapping rank by rank, or the best mappings for some GPUs.

mod cost;
mod flow;
mod picture;
mod ranking;
mod table;
mod words;

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use shardwright::{Checkpoint, Options};
use shardwright_runtime::plan::{Planner, passes};

use self::cost::Hardware;
use self::ranking::Ranking;
use super::build::ModelFlag;
use super::load::is_dense;
use super::mapping::MappingFlags;
use super::output;
use super::resolution::Resolution;
use super::types::TypeFlags;

#[derive(Args)]
pub struct Plan {
    /// A checkpoint folder, a config.json or a Hugging Face id. No weight is read
    #[arg(value_name = "CKPT_OR_CONFIG")]
    checkpoint: String,
    #[command(flatten)]
    types: TypeFlags,
    /// Sequences in the step
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZero<usize>,
    /// New tokens of each sequence in the step: 1 decodes, and more read a prompt
    #[arg(long, value_name = "N", default_value = "1")]
    tokens: NonZero<usize>,
    /// Positions in each sequence, the new ones included [default: 4096, or the model's limit; 512 of a diffusion model's prompt]
    #[arg(long, value_name = "N")]
    context: Option<NonZero<usize>>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also draw the plan, or the best one for --gpus, as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print each rank's operations after this pass of the runtime
    #[arg(long, value_name = "PASS", value_parser = pass_names(), conflicts_with_all = ["json", "html", "gpus"])]
    ir: Option<&'static str>,
    /// Rank the mappings over this many GPUs
    #[arg(
        long,
        value_name = "N",
        requires = "memory",
        conflicts_with_all = ["tp", "pp", "sp", "ep", "attention_dp", "shares", "pp_layers"]
    )]
    gpus: Option<NonZero<usize>>,
    /// The memory of each GPU, as in 80GiB
    #[arg(long, value_name = "SIZE", requires = "gpus")]
    memory: Option<ByteSize>,
    #[command(flatten)]
    pub model: ModelFlag,
    #[command(flatten)]
    mapping: MappingFlags,
    #[command(flatten)]
    resolution: Resolution,
    #[command(flatten)]
    hardware: Hardware,
}

impl Plan {
    pub fn run(self) -> Result<()> {
        let checkpoint = Checkpoint::open_without_weights(&self.checkpoint)?;
        if let Some(path) = &self.html {
            let inputs = [checkpoint.files(std::iter::empty()), self.model.files()?].concat();
            output::check(&[path], &inputs)?;
        }
        let options = self.types.apply(Options::default());
        let context = self.context.map(NonZero::get);
        let step = (self.batch.get(), self.tokens.get(), context);
        let planner = if is_dense(&checkpoint)? {
            ensure!(
                matches!(step, (1, 1, _)),
                "--batch and --tokens are for language models: any other is planned for one sample"
            );
            let denoising = self.resolution.denoising(Resolution::USUAL_SIDE);
            Planner::for_sample(
                &checkpoint,
                super::architectures(),
                &options,
                &denoising,
                context,
            )?
        } else {
            self.resolution.refuse_for_language()?;
            Planner::new(&checkpoint, super::architectures(), &options, step)?
        };
        if let Some(pass) = self.ir {
            for (rank, record) in planner.records(&self.mapping.0, pass)?.iter().enumerate() {
                write!(stdout(), "rank {rank}:\n{record}")?;
            }
            return Ok(());
        }
        let Some((gpus, memory)) = self.gpus.zip(self.memory) else {
            let plan = planner.plan(&self.mapping.0)?;

            if let Some(path) = &self.html {
                picture::write(&plan, &self.checkpoint, path)?;
            }
            return self.print(&plan, table::of_plan);
        };
        let plans = planner.arrangements(gpus.get(), &self.mapping.0);
        let plans = plans.with_context(|| format!("no mapping has exactly {gpus} ranks"))?;

        let ranking = Ranking::new(&plans, memory.0.try_into()?, &self.hardware)?;
        if let Some(path) = &self.html {
            let best = planner.plan(&ranking.fitting[0].mapping)?;
            picture::write(&best, &self.checkpoint, path)?;
        }
        self.print(&ranking, table::of_ranking)
    }

    fn print<T: Serialize>(&self, answer: &T, as_table: fn(&T) -> String) -> Result<()> {
        let text = if self.json {
            serde_json::to_string(answer)?
        } else {
            as_table(answer)
        };
        Ok(writeln!(stdout(), "{text}")?)
    }
}

fn pass_names() -> impl TypedValueParser<Value = &'static str> {
    PossibleValuesParser::new(passes()).map(|name| {
        passes()
            .find(|&pass| pass == name)
            .expect("clap has checked it")
    })
}
