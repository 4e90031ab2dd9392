//! Tokenizers against `AutoTokenizer`.

use serde_json::{Value, json};
use shardwright::{Checkpoint, Message, Result, Tokenizer};

use support::{json, reference};

fn outcome(checkpoint: &Checkpoint, texts: &[Value]) -> Result<Value> {
    let tokenizer = Tokenizer::open(checkpoint)?;
    let (mut all, mut decoded) = (Vec::new(), Vec::new());
    for text in texts {
        let (ids, mut stream) = (
            tokenizer.encode(text.as_str().unwrap())?,
            tokenizer.stream(&[]),
        );
        let pieces = ids
            .iter()
            .map(|&id| stream.push(id))
            .collect::<Result<String>>()?;
        decoded.push(pieces + &stream.finish()?);
        all.push(ids);
    }
    let (chat, stop) = (
        tokenizer.encode_chat(&[Message::user("the")])?,
        checkpoint.stop_tokens()?,
    );
    Ok(json!({"ids": all, "decoded": decoded, "chat": chat, "eos": stop.first()}))
}

#[test]
fn the_files_beside_a_tokenizer_change_it_as_in_transformers() {
    let all = json(&reference("tokenizers.json"));
    for case in all["cases"].as_array().unwrap() {
        let folder = tempfile::tempdir().unwrap();
        let write =
            |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
        write("model.safetensors", "\x02\0\0\0\0\0\0\0{}");
        write("chat_template.jinja", all["template"].as_str().unwrap());
        let files = [
            &all["stored"][case["kind"].as_str().unwrap()],
            &case["files"],
        ];
        for (name, contents) in files.iter().flat_map(|it| it.as_object().unwrap()) {
            write(name, contents.as_str().unwrap_or(&contents.to_string()));
        }
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
        let found = outcome(&checkpoint, all["texts"].as_array().unwrap());
        assert_eq!(found.unwrap(), case["expected"], "{}", case["files"]);
    }
}
