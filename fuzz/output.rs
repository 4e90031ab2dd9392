//! A model's output, cut into tokens anywhere, must read as it does in one piece.

use std::fs;
use std::sync::LazyLock;

use serde_json::{Value, json};
use shardwright_runtime::{Checkpoint, Tokenizer};

/// Few, so that stop strings occur and overlap. Each is beside its spelling in a byte-level vocabulary.
const BYTES: [(u8, char); 5] = [
    (b'a', 'a'),
    (b'b', 'b'),
    (b' ', 'Ġ'),
    (0xc3, 'Ã'),
    (0xa9, '©'),
];
const LETTERS: [&str; 4] = ["a", "b", " ", "é"];

/// Every run of one to three of those bytes.
static WORDS: LazyLock<Vec<Vec<(u8, char)>>> = LazyLock::new(|| {
    let word = |length: u32, number: usize| {
        Vec::from_iter((0..length).map(|at| BYTES[number / 5usize.pow(at) % 5]))
    };
    (1..=3)
        .flat_map(|length| (0..5usize.pow(length)).map(move |number| word(length, number)))
        .collect()
});

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let spelled = WORDS
        .iter()
        .map(|word| String::from_iter(word.iter().map(|it| it.1)));
    let decoder = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": Value::from_iter(spelled.zip(0..)), "merges": []});
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.json");
    fs::write(&config, "{}").unwrap();
    fs::write(
        folder.path().join("tokenizer.json"),
        json!({"decoder": decoder, "model": model}).to_string(),
    )
    .unwrap();
    Tokenizer::open(&Checkpoint::open(config.to_str().unwrap()).unwrap()).unwrap()
});

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    shardwright_server::check_parsers(&Vec::from_iter(text.split('\0')));
    check_stop_strings(bytes);
}

/// The first two bytes spell stop strings, and each of the others is a token.
fn check_stop_strings(bytes: &[u8]) {
    let (stops, tokens) = bytes.split_at(bytes.len().min(2));
    let spell = |&byte: &u8| {
        let byte = usize::from(byte);
        String::from_iter((0..=byte % 3).map(|at| LETTERS[(byte >> (2 + 2 * at)) % 4]))
    };
    let stops = Vec::from_iter(stops.iter().map(spell));
    let tokens = Vec::from_iter(tokens.iter().map(|&byte| usize::from(byte) % WORDS.len()));

    let whole = Vec::from_iter(
        tokens
            .iter()
            .flat_map(|&token| WORDS[token].iter().map(|it| it.0)),
    );
    let whole = String::from_utf8_lossy(&whole);
    let first = stops
        .iter()
        .filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at)))
        .min();
    let mut stream = TOKENIZER.stream(&[]).stop_before(stops);
    let streamed = String::from_iter(
        tokens
            .iter()
            .map(|&token| stream.push(token as u32).unwrap()),
    );
    assert_eq!(
        streamed + &stream.finish().unwrap(),
        whole[..first.map_or(whole.len(), |it| it.1)]
    );
}

#[test]
fn streamed_text_ends_at_the_first_stop_string_wherever_tokens_end() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in (0..12).cycle().take(5000) {
        check_stop_strings(&Vec::from_iter((0..length).map(|_| random.u8(..))));
    }
}
