//! The flags that people bring from `vllm serve`. Each works, or its error names ours.

use std::num::NonZero;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, Command, Error};

/// Ours, by its id, and theirs.
const SAME: [(&str, &str); 7] = [
    ("tp", "tensor-parallel-size"),
    ("pp", "pipeline-parallel-size"),
    ("token_budget", "max-num-batched-tokens"),
    ("quantize", "quantization"),
    ("kv_dtype", "kv-cache-dtype"),
    ("no_prefix_caching", "no-enable-prefix-caching"),
    ("chat_template_kwargs", "default-chat-template-kwargs"),
];
/// They ask for what is so anyway.
const NEEDLESS: [&str; 7] = [
    "async-scheduling",
    "disable-log-requests",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-prefix-caching",
    "enable-prompt-tokens-details",
    "trust-remote-code",
];
/// Theirs, and what we have in its place. Of `-tp` and `-pp`, clap reports the first letter.
const OTHERWISE: [(&str, &str); 12] = [
    ("-t", "--tp N"),
    ("-p", "--pp N"),
    (
        "--data-parallel-size",
        "--attention-dp, or a server for each replica",
    ),
    ("--enable-expert-parallel", "--ep N"),
    ("--enable-lora", "--lora FILE"),
    ("--generation-config", "--no-generation-config"),
    ("--kv-cache-memory-bytes", "--cache-tokens N"),
    ("--load-format", "--random-weights, for `dummy`"),
    ("--lora-modules", "--lora FILE"),
    ("--revision", "a CKPT of the form owner/name@revision"),
    ("--speculative-config", "--draft N"),
    ("--task", "--runner pooling, for embeddings"),
];

/// `None` for as long as fits.
pub type Length = Option<NonZero<usize>>;

pub fn add_to(serve: Command) -> Command {
    let needless = NEEDLESS.map(|name| {
        Arg::new(name)
            .long(name)
            .action(ArgAction::SetTrue)
            .hide(true)
    });
    SAME.into_iter()
        .fold(serve.args(needless), |serve, (ours, theirs)| {
            serve.mut_arg(ours, |arg| arg.alias(theirs))
        })
}

pub fn name_ours(mut error: Error) -> Error {
    let flag = error
        .get(ContextKind::InvalidArg)
        .filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let flag = flag
        .map(ToString::to_string)
        .filter(|_| std::env::args_os().nth(1).is_some_and(|it| it == "serve"));
    if let Some((_, ours)) = OTHERWISE
        .iter()
        .find(|(theirs, _)| flag.as_deref() == Some(theirs))
    {
        error.remove(ContextKind::SuggestedArg);
        error.insert(
            ContextKind::Suggested,
            ContextValue::StyledStrs(vec![format!("use {ours}").into()]),
        );
    }
    error
}

/// As in vLLM, `k` is 1,000 and `K` is 1,024.
pub fn length(text: &str) -> Result<Length, &'static str> {
    if ["auto", "-1"].contains(&text) {
        return Ok(None);
    }
    let units = [
        ('k', 1e3),
        ('K', 1024.0),
        ('m', 1e6),
        ('M', 1024.0 * 1024.0),
    ];
    let scaled = units
        .into_iter()
        .find_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    let count = scaled
        .map(|count| count.round() as usize)
        .or(text.parse().ok());
    count
        .and_then(NonZero::new)
        .map(Some)
        .ok_or("expected a number of tokens from 1 on, or auto")
}
