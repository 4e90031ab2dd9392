//! All that the server knows of a checkpoint, but for its weights.

use std::path::PathBuf;
use std::time::SystemTime;

use shardwright_runtime::{
    Checkpoint, GenerationConfig, Result, Sampling, TemplateVariables, Tokenizer,
};

use crate::grammar::Compiler;
use crate::parsers::{BUILT_IN, ReasoningFormat, ToolCallFormat, choose};

/// How a checkpoint is served.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSettings {
    /// What requests may call it. Answers carry the first.
    pub names: Vec<String>,
    /// For what a request leaves unset.
    pub sampling: Sampling,
    pub generation: GenerationConfig,
    pub chat_template_kwargs: TemplateVariables,
    /// A file to use in place of the checkpoint's template.
    pub chat_template: Option<PathBuf>,
    /// A built-in format, a `.json` file, or `none`. By default the template tells.
    pub tool_call_parser: Option<String>,
    pub reasoning_parser: Option<String>,
}

impl ModelSettings {
    /// With the defaults of OpenAI's API: a temperature of 1, and no cut-off or penalty.
    pub fn new(name: &str) -> Self {
        let mut sampling = Sampling::default();
        sampling.temperature = 1.0;
        Self {
            names: vec![name.into()],
            sampling,
            generation: GenerationConfig::default(),
            chat_template_kwargs: TemplateVariables::new(),
            chat_template: None,
            tool_call_parser: None,
            reasoning_parser: None,
        }
    }
}

/// A checkpoint's tokenizer, template and defaults, made ready for requests.
pub struct Model {
    pub(crate) settings: ModelSettings,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) reasoning: Option<ReasoningFormat>,
    pub(crate) tool_calls: Option<ToolCallFormat>,
    pub(crate) special_tokens: Vec<u32>,
    /// The special tokens that those formats have. Parsers and grammars take them as text.
    pub(crate) markers: Vec<u32>,
    pub(crate) grammars: Compiler,
    pub(crate) longest_token: usize,
    token_bytes: Vec<Vec<u8>>,
}

impl Model {
    pub fn new(checkpoint: &Checkpoint, settings: ModelSettings) -> Result<Self> {
        let mut tokenizer = Tokenizer::open(checkpoint)?;
        if let Some(file) = &settings.chat_template {
            tokenizer = tokenizer.with_chat_template(file)?;
        }
        let template = tokenizer.chat_template(true).unwrap_or_default();
        let reasoning = choose(
            &BUILT_IN.reasoning,
            settings.reasoning_parser.as_deref(),
            template,
        )?;
        let tool_calls = choose(
            &BUILT_IN.tool_calls,
            settings.tool_call_parser.as_deref(),
            template,
        )?;

        let around_reasoning = reasoning
            .iter()
            .flat_map(|it| [&it.start, &it.end].into_iter().chain(it.headers()));
        let texts = Vec::from_iter(
            around_reasoning.chain(tool_calls.iter().flat_map(ToolCallFormat::texts)),
        );
        let (token_bytes, end_tokens) = (tokenizer.token_bytes(), checkpoint.stop_tokens()?);
        let (mut printed, mut special_tokens, mut markers) =
            (token_bytes.clone(), Vec::new(), Vec::new());
        for (name, id) in tokenizer
            .added_tokens()
            .filter(|&(_, id)| !tokenizer.is_text(id))
        {
            special_tokens.push(id);
            match texts.iter().any(|text| text.contains(name)) {
                true => markers.push(id),
                false => printed[id as usize].clear(),
            }
        }
        Ok(Self {
            grammars: Compiler::new(printed, &end_tokens),
            longest_token: token_bytes.iter().map(Vec::len).max().unwrap_or_default(),
            settings,
            tokenizer,
            end_tokens,
            reasoning,
            tool_calls,
            special_tokens,
            markers,
            token_bytes,
        })
    }

    pub(crate) fn name(&self) -> &str {
        self.settings.names.first().map_or("", String::as_str)
    }

    /// A model's vocabulary may have filler ids, which its tokenizer lacks.
    pub(crate) fn bytes_of(&self, token: u32) -> &[u8] {
        self.token_bytes
            .get(token as usize)
            .map_or(&[], Vec::as_slice)
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}
