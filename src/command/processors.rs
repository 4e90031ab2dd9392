//! The flags that stand in for settings of `generation_config.json`.

use clap::{ArgAction, Args};
use shardwright::{Checkpoint, GenerationConfig, Result, Sampling};

// Under these names, clap takes each list as one value.
type Words = Vec<Vec<u32>>;
type Biases = Vec<(Vec<u32>, f32)>;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Generation settings, by default the checkpoint's")]
pub struct ProcessorFlags {
    /// Make the tokens that have occurred less likely; 1 does nothing
    #[arg(long, value_name = "P")]
    repetition_penalty: Option<f32>,
    /// Take this from the logit of each token that has been generated
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// The same, for each time that it was generated
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Let no run of N tokens occur twice; 0 does nothing
    #[arg(long, value_name = "N")]
    no_repeat_ngram_size: Option<usize>,
    /// Allow no end token before there are N new tokens
    #[arg(long, value_name = "N")]
    min_tokens: Option<usize>,
    /// Never generate these tokens
    #[arg(long, value_name = "ID,..", value_delimiter = ',', action = ArgAction::Set)]
    suppress_tokens: Option<Vec<u32>>,
    /// Never generate these tokens first
    #[arg(long, value_name = "ID,..", value_delimiter = ',', action = ArgAction::Set)]
    begin_suppress_tokens: Option<Vec<u32>>,
    /// Never complete these runs of tokens, as in '[[5], [7, 8]]'
    #[arg(long, value_name = "JSON", value_parser = super::json::<Words>)]
    bad_words_ids: Option<Words>,
    /// Add to the logit that completes a run, as in '[[[7, 8], -2.5]]'
    #[arg(long, value_name = "JSON", value_parser = super::json::<Biases>)]
    sequence_bias: Option<Biases>,
    /// Take only the end tokens from the checkpoint
    #[arg(long)]
    no_generation_config: bool,
}

impl ProcessorFlags {
    pub fn usual_sampling(&self, checkpoint: &Checkpoint) -> Result<Sampling> {
        match self.no_generation_config {
            true => Ok(Sampling::default()),
            false => checkpoint.sampling(),
        }
    }

    pub fn applied_to(&self, checkpoint: &Checkpoint) -> Result<GenerationConfig> {
        fn set<T: Clone>(setting: &mut T, flag: &Option<T>) {
            flag.iter().for_each(|value| setting.clone_from(value));
        }
        let mut config = match self.no_generation_config {
            true => GenerationConfig::default(),
            false => checkpoint.generation_config()?,
        };
        let it = &mut config.processors;
        set(&mut it.repetition_penalty, &self.repetition_penalty);
        set(&mut it.presence_penalty, &self.presence_penalty);
        set(&mut it.frequency_penalty, &self.frequency_penalty);
        set(&mut it.no_repeat_ngram_size, &self.no_repeat_ngram_size);
        set(&mut it.min_tokens, &self.min_tokens);
        set(&mut it.min_length, &self.min_tokens.and(Some(0)));
        set(&mut it.suppress_tokens, &self.suppress_tokens);
        set(&mut it.begin_suppress_tokens, &self.begin_suppress_tokens);
        set(&mut it.bad_words_ids, &self.bad_words_ids);
        set(&mut it.sequence_bias, &self.sequence_bias);
        Ok(config)
    }
}
