//! The engine inside a program: several prompts, continued as one batch.
//!
//! `cargo run --release --example engine -- HuggingFaceTB/SmolLM2-135M "One, two," "The sky is"`

use std::collections::BTreeMap;

use shardwright::{Checkpoint, Engine, Error, Options, Request, Result, Tokenizer, models};

const NEW_TOKENS: usize = 32;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let Some((source, prompts @ [_, ..])) = arguments.split_first() else {
        return Err(Error::Request("expected CHECKPOINT PROMPT..".into()));
    };
    for (prompt, text) in prompts.iter().zip(complete(source, prompts, NEW_TOKENS)?) {
        println!("{prompt}{text}");
    }
    Ok(())
}

/// Each prompt's greedy continuation.
fn complete(source: &str, prompts: &[String], new_tokens: usize) -> Result<Vec<String>> {
    let checkpoint = Checkpoint::open(source)?;
    let tokenizer = Tokenizer::open(&checkpoint)?;
    let mut options = Options::default();
    (options.max_batch, options.max_length) = (prompts.len(), Some(1024));
    let mut engine = Engine::load(&checkpoint, models::ALL, &options)?;

    let mut replies = BTreeMap::new();
    for prompt in prompts {
        let mut request = Request::new(tokenizer.encode(prompt)?, new_tokens);
        request.stop = checkpoint.stop_tokens()?;
        let stream = tokenizer.stream(&request.prompt);
        replies.insert(engine.add(request)?, (String::new(), stream));
    }
    while !engine.is_idle() {
        for event in engine.step()? {
            if let Some(token) = event.token
                && let Some((text, stream)) = replies.get_mut(&event.sequence)
            {
                *text += &stream.push(token)?;
            }
        }
    }
    let replies = replies.into_values();
    replies
        .map(|(text, stream)| Ok(text + &stream.finish()?))
        .collect()
}
