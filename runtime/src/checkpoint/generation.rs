//! What a checkpoint says about generating from it.

use super::Checkpoint;
use super::config::ConfigFile;
use super::files::{GENERATION_CONFIG, TOKENIZER, is_present};
use crate::core::{Error, LogitsProcessors, Result, Sampling};

/// The settings that would change greedy output and that we lack. Each does nothing where it is
/// false, zero or empty, or has the number beside it.
const UNIMPLEMENTED: [(&str, Option<f64>); 11] = [
    ("constraints", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", None),
    ("encoder_repetition_penalty", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("guidance_scale", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", None),
    ("token_healing", None),
    ("watermarking_config", None),
];
/// Here 0 is a token.
const FORCED_TOKENS: [&str; 2] = ["forced_bos_token_id", "forced_eos_token_id"];

/// The settings of `generation_config.json` that change greedy output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerationConfig {
    pub processors: LogitsProcessors,
    /// Texts that end a generation, and are its end.
    pub stop_strings: Vec<String>,
    pub max_new_tokens: Option<usize>,
    /// With the prompt.
    pub max_length: Option<usize>,
}

impl GenerationConfig {
    /// How many tokens may follow a prompt of this length, if the checkpoint says.
    pub fn max_tokens(&self, prompt: usize) -> Option<usize> {
        let rest = self.max_length.filter(|&length| length > prompt);
        self.max_new_tokens.or(rest.map(|length| length - prompt))
    }

    fn read(file: &ConfigFile) -> Result<Self> {
        let is_used = |&(key, neutral): &(&str, Option<f64>)| match neutral {
            Some(_) => file
                .json(key)
                .is_some_and(|value| value.as_f64() != neutral),
            None => file.is_set(key),
        };
        let forced = FORCED_TOKENS
            .into_iter()
            .find(|key| file.json(key).is_some());
        if let Some(key) = UNIMPLEMENTED
            .into_iter()
            .find(is_used)
            .map(|it| it.0)
            .or(forced)
        {
            let complaint = "changes what is generated, and is not implemented; \
                             --no-generation-config does without this file's settings";
            return Err(file.error_at(key, complaint));
        }
        let count = |key| file.decode::<usize>(key, "an integer from 0 on");
        let tokens = |key| {
            file.decode(key, "a list of token ids")
                .map(Option::unwrap_or_default)
        };
        let min_new_tokens = count("min_new_tokens")?;
        let processors = LogitsProcessors {
            sequence_bias: file
                .decode("sequence_bias", "a list of [[token ids], bias]")?
                .unwrap_or_default(),
            repetition_penalty: file.get::<f64>("repetition_penalty")?.unwrap_or(1.0) as f32,
            no_repeat_ngram_size: count("no_repeat_ngram_size")?.unwrap_or(0),
            bad_words_ids: file
                .decode("bad_words_ids", "a list of lists of token ids")?
                .unwrap_or_default(),
            min_tokens: min_new_tokens.unwrap_or(0),
            min_length: count("min_length")?
                .filter(|_| min_new_tokens.is_none())
                .unwrap_or(0),
            suppress_tokens: tokens("suppress_tokens")?,
            begin_suppress_tokens: tokens("begin_suppress_tokens")?,
            ..LogitsProcessors::default()
        };
        processors
            .check()
            .map_err(|cause| Error::file(file.path(), cause))?;
        Ok(Self {
            processors,
            stop_strings: file.one_or_many("stop_strings", "a string")?,
            max_new_tokens: count("max_new_tokens")?,
            max_length: count("max_length")?,
        })
    }
}

impl Checkpoint {
    /// Reads `generation_config.json`, or without that file the same keys of `config.json`. A setting
    /// that would change greedy output and is not implemented is an error.
    pub fn generation_config(&self) -> Result<GenerationConfig> {
        GenerationConfig::read(self.generation_file()?.as_ref().unwrap_or(&self.config))
    }

    /// The sampling that `generation_config.json` recommends. As in vLLM, `do_sample` is not read, and what
    /// the file leaves out is a temperature of 1 with no cut-off.
    pub fn sampling(&self) -> Result<Sampling> {
        let file = self.generation_file()?;
        let file = file.as_ref().unwrap_or(&self.config);
        let number =
            |key, usual| Ok::<_, Error>(file.get::<f64>(key)?.map_or(usual, |it| it as f32));
        let top_k = file.decode::<i64>("top_k", "an integer")?.unwrap_or(0);
        let sampling = Sampling {
            temperature: number("temperature", 1.0)?,
            // vLLM writes -1 for no cut-off.
            top_k: top_k.try_into().unwrap_or(0),
            top_p: number("top_p", 1.0)?,
            min_p: number("min_p", 0.0)?,
            seed: 0,
        };
        sampling
            .check()
            .map_err(|cause| Error::file(file.path(), cause))?;
        Ok(sampling)
    }

    /// The tokens that end a generation: those of `generation_config.json`, or of `config.json` where
    /// that has none, and the tokenizer's `eos_token`.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let read = |file: &ConfigFile| file.one_or_many("eos_token_id", "a token id");
        let mut tokens = self
            .generation_file()?
            .as_ref()
            .map_or(Ok(Vec::new()), read)?;
        for config in [&self.config, &self.config.text()?] {
            if tokens.is_empty() {
                tokens = read(config)?;
            }
        }
        match self.is_in_folder().then(|| self.tokenizer()) {
            Some(Ok(tokenizer)) => tokens.extend(tokenizer.named("eos_token")),
            Some(Err(error)) if is_present(&self.text_folder().join(TOKENIZER)) => {
                return Err(error);
            }
            // Token ids need no tokenizer.
            _ => {}
        }
        tokens.sort_unstable();
        tokens.dedup();
        Ok(tokens)
    }

    fn generation_file(&self) -> Result<Option<ConfigFile>> {
        match self.is_in_folder() {
            true => ConfigFile::open_if_present(&self.folder.join(GENERATION_CONFIG)),
            false => Ok(None),
        }
    }

    /// False for a config that was opened by itself.
    fn is_in_folder(&self) -> bool {
        self.source != self.config.path()
    }
}
