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

#[test]
fn a_batch_gives_what_each_prompt_gives_alone() -> anyhow::Result<()> {
    let reference = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/llama");
    let folder = tempfile::tempdir()?;
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(format!("{reference}/{name}"), folder.path().join(name))?;
    }
    let vocab: serde_json::Value = (0..256).map(|id| (id.to_string(), id)).collect();
    let tokenizer = serde_json::json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "0", "vocab": vocab},
    });
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;

    let source = folder.path().to_string_lossy();
    let prompts = ["5 6 7", "200"].map(String::from);
    let together = complete(&source, &prompts, 2)?;
    assert_ne!(together[0], together[1]);
    for (prompt, text) in prompts.into_iter().zip(together) {
        assert_eq!(complete(&source, &[prompt], 2)?, [text]);
    }
    Ok(())
}
