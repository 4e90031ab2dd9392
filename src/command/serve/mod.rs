pub mod vllm_flags;

use std::env;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use shardwright::server::{Access, Limits, Model, ModelSettings, Server};
use shardwright::{
    Checkpoint, EmbeddingConfig, Error, Options, Pipeline, PipelineConfig, TemplateVariables,
    Tokenizer,
};

use super::interrupt::on_first_signal;
use super::load::{Load, is_dense, is_diffusion, is_later_rank};
use super::processors::ProcessorFlags;

/// The second is vLLM's. To ignore it would leave open a server that its owner takes for guarded.
const KEY_VARIABLES: [&str; 2] = ["SHARDWRIGHT_API_KEY", "VLLM_API_KEY"];

#[derive(Args)]
pub struct Serve {
    /// The address to listen on. Any but loopback needs a key
    #[arg(long, default_value_t = Access::default().host)]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = Access::default().port)]
    port: u16,
    /// Require one of these keys on every path but /health [default: $SHARDWRIGHT_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1..)]
    api_key: Vec<String>,
    /// Let other machines in without a key
    #[arg(long)]
    allow_no_api_key: bool,
    /// What requests call the model [default: CKPT]
    #[arg(long, value_name = "NAME", num_args = 1.., value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Vec<String>,
    /// The most tokens of a prompt and its answer, as in 32k or 32K [default: what the model and the cache hold]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = vllm_flags::length)]
    max_model_len: Option<vllm_flags::Length>,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value = "1024")]
    max_num_seqs: NonZero<u16>,
    /// The most sequences that wait beside those. Further requests get a 429
    #[arg(long, value_name = "N", default_value_t = 4096)]
    max_queue: u32,
    /// The share of each GPU's memory that may be used
    #[arg(long, value_name = "SHARE", default_value_t = Options::default().gpu_memory_utilization)]
    gpu_memory_utilization: f64,
    /// The positions in the KV cache, over all sequences [default: as many as fit]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// A Jinja file to use in place of the checkpoint's template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Variables for the template that a request does not set, as in '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = super::json::<TemplateVariables>)]
    chat_template_kwargs: Option<TemplateVariables>,
    /// The format of tool calls: a name, a .json file, or none [default: what the template shows]
    #[arg(long, value_name = "FORMAT")]
    tool_call_parser: Option<String>,
    /// The same for reasoning
    #[arg(long, value_name = "FORMAT")]
    reasoning_parser: Option<String>,
    /// What a language model is served for [default: pooling if it has a modules.json]
    #[arg(long, value_name = "KIND")]
    runner: Option<Runner>,
    /// For load tests: CKPT is a bare config.json, with a tokenizer beside it
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    processors: ProcessorFlags,
    #[command(flatten)]
    pub load: Load,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Runner {
    Generate,
    /// Embeddings
    Pooling,
}

enum Task {
    Text,
    Embeddings,
    Images,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let (mut options, mut limits) = (Options::default(), Limits::default());
        limits.max_length = self.max_model_len.flatten().map(NonZero::get);
        (options.max_batch, options.max_length) =
            (self.max_num_seqs.get().into(), limits.max_length);
        (options.gpu_memory_utilization, options.cache_tokens) =
            (self.gpu_memory_utilization, self.cache_tokens);
        limits.max_sequences = options.max_batch + self.max_queue as usize;
        if is_later_rank()? {
            let checkpoint = self.checkpoint()?;
            outlast_first_signal();
            return Ok(match self.task(&checkpoint)? {
                Task::Text => self.load.engine(&checkpoint, options).map(drop),
                Task::Embeddings => self.load.embedder(&checkpoint, options).map(drop),
                Task::Images => self.pipeline(&checkpoint, options).map(drop),
            }?);
        }

        let server = Server::bind(&self.access()?)?;
        let checkpoint = self.checkpoint()?;
        let (address, stop) = (server.address(), Box::new(server.stopper()));
        let on_ready = || {
            on_first_signal(Some(stop));
            note!("serving on http://{address}");
        };
        Ok(match self.task(&checkpoint)? {
            Task::Text => {
                let model = Model::new(&checkpoint, self.settings(&checkpoint)?)?;
                server.run(
                    model,
                    &mut self.load.engine(&checkpoint, options)?,
                    &limits,
                    on_ready,
                )
            }
            Task::Embeddings => server.run_embedder(
                self.names(),
                &mut self.load.embedder(&checkpoint, options)?,
                &limits,
                on_ready,
            ),
            Task::Images => server.run_pipeline(
                self.names(),
                &mut self.pipeline(&checkpoint, options)?,
                &limits,
                on_ready,
            ),
        }?)
    }

    fn pipeline(&self, checkpoint: &Checkpoint, options: Options) -> shardwright::Result<Pipeline> {
        let options = self.load.options(options)?;
        Pipeline::load(checkpoint, &super::with_built_in(), &options)
    }

    fn task(&self, checkpoint: &Checkpoint) -> shardwright::Result<Task> {
        let task = match self.runner {
            Some(Runner::Pooling) => Task::Embeddings,
            None if is_diffusion(checkpoint)? => Task::Images,
            None if is_dense(checkpoint)? || EmbeddingConfig::is_stated(checkpoint) => {
                Task::Embeddings
            }
            _ => return Ok(Task::Text),
        };
        let has_text_flags = self.chat_template.is_some()
            || self.chat_template_kwargs.is_some()
            || self.tool_call_parser.is_some()
            || self.reasoning_parser.is_some()
            || self.processors != ProcessorFlags::default();
        match has_text_flags {
            true => Err(Error::Request("the chat template, the parsers and the generation settings are for generating text".into())),
            false => Ok(task),
        }
    }

    fn names(&self) -> Vec<String> {
        match self.served_model_name.is_empty() {
            true => vec![self.load.checkpoint.clone()],
            false => self.served_model_name.clone(),
        }
    }

    fn access(&self) -> Result<Access> {
        let mut access = Access::default();
        (access.host, access.port) = (self.host.clone(), self.port);
        (access.api_keys, access.allow_no_api_key) = (self.api_key.clone(), self.allow_no_api_key);
        if access.api_keys.is_empty()
            && let Some(name) = KEY_VARIABLES
                .into_iter()
                .find(|name| env::var_os(name).is_some())
        {
            // The error would quote it.
            access
                .api_keys
                .push(env::var(name).map_err(|_| anyhow::anyhow!("{name} is not UTF-8"))?);
        }
        Ok(access)
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        if !self.random_weights {
            return self
                .load
                .trained_checkpoint(|checkpoint| match self.task(checkpoint)? {
                    Task::Text => Tokenizer::open(checkpoint).map(drop),
                    Task::Embeddings => EmbeddingConfig::open(checkpoint).map(drop),
                    Task::Images => {
                        PipelineConfig::open(checkpoint, &super::with_built_in()).map(drop)
                    }
                });
        }
        let checkpoint = self.load.checkpoint()?;
        anyhow::ensure!(
            checkpoint.is_bare_config(),
            "--random-weights takes a config.json as CKPT"
        );
        Ok(checkpoint)
    }

    fn settings(&self, checkpoint: &Checkpoint) -> Result<ModelSettings> {
        let mut settings = ModelSettings::new(&self.load.checkpoint);
        settings.names = self.names();
        settings.generation = self.processors.applied_to(checkpoint)?;
        settings.sampling = self.processors.usual_sampling(checkpoint)?;
        settings.chat_template.clone_from(&self.chat_template);
        settings.chat_template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
        settings.tool_call_parser.clone_from(&self.tool_call_parser);
        settings.reasoning_parser.clone_from(&self.reasoning_parser);
        Ok(settings)
    }
}

/// For every rank but the first. Launchers and terminals signal all ranks at once, and rank 0 needs the others to
/// finish its requests. They end when it does.
pub fn outlast_first_signal() {
    on_first_signal(Some(Box::new(|| {})));
}
