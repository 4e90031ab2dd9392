//! However a model is split over ranks, it computes what it computes on one.

mod checkpoints;
mod drafts;
mod experts;
mod quantized;
mod scans;
mod serving;
mod tuning;

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use shardwright::{
    Boundary, Checkpoint, Device, Dtype, Engine, Event, Mapping, Options, Request, Tokenizer,
};
use tempfile::TempDir;

/// What one sequence gave.
#[derive(Debug)]
struct Outcome {
    logits: Vec<f32>,
    tokens: Vec<u32>,
}

fn options(mapping: Mapping) -> Options {
    let mut options = support::options();
    (options.device, options.dtype) = (Some(Device::Cpu), Some(Dtype::F32));
    (options.mapping, options.max_length) = (mapping, Some(128));
    options
}

fn degrees(tp: usize, pp: usize) -> Options {
    let mut mapping = Mapping::default();
    (mapping.tp, mapping.pp) = (tp, pp);
    options(mapping)
}

/// Asks for the prompt's logits, and a few greedy tokens.
fn request(prompt: Vec<u32>) -> Request {
    let mut request = Request::new(prompt, 3);
    request.logits = true;
    request
}

fn run(checkpoint: &Checkpoint, options: &Options, requests: &[Request]) -> Vec<Outcome> {
    let mut engine = Engine::load(checkpoint, shardwright::models::ALL, options).unwrap();
    finish(&mut engine, requests)
}

fn finish(engine: &mut Engine, requests: &[Request]) -> Vec<Outcome> {
    let outcome = |events: Vec<Event>| Outcome {
        tokens: support::tokens_of(&events),
        logits: events.into_iter().flat_map(|event| event.logits).collect(),
    };
    support::events_of(engine, requests)
        .into_iter()
        .map(outcome)
        .collect()
}

#[track_caller]
fn assert_same(found: &[Outcome], expected: &[Outcome]) {
    assert_eq!(found.len(), expected.len());
    assert!(expected[0].logits.iter().any(|&logit| logit != 0.0));
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found.logits.len(), expected.logits.len());
        for (at, (a, b)) in found.logits.iter().zip(&expected.logits).enumerate() {
            assert!((a - b).abs() < 1e-4, "logit {at} is {a}, not {b}");
        }
        assert_eq!(found.tokens, expected.tokens);
    }
}

fn open(path: &Path) -> Checkpoint {
    Checkpoint::open(path.to_str().unwrap()).unwrap()
}

fn reference(case: &str) -> Checkpoint {
    open(&support::reference(case))
}

prop_compose! {
    fn small_llama()(
        (kv, group, half_head) in (1..=4, 1..=4, 1..=5),
        (vocab, hidden, inner, layers) in (7..70, 3..40, 7..50, 1..=5),
        [tied, attention_bias, mlp_bias] in any::<[bool; 3]>(),
    ) -> Value {
        json!({
            "model_type": "llama", "vocab_size": vocab, "hidden_size": hidden,
            "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 2 * half_head,
            "num_attention_heads": kv * group, "num_key_value_heads": kv,
            "tie_word_embeddings": tied, "attention_bias": attention_bias, "mlp_bias": mlp_bias,
        })
    }
}

prop_compose! {
    fn mapping(heads: usize, layers: usize)(
        shares in prop::collection::vec(1..=9_usize, 1..=heads.min(7)),
        cuts in subsequence(Vec::from_iter(1..layers), 0..layers),
        [has_shares, has_layers, scatters, replicates] in any::<[bool; 4]>(),
        axes in subsequence(&["vocab", "inner", "kv", "group"], 1..=3),
    ) -> Mapping {
        let mut mapping = Mapping::default();
        (mapping.tp, mapping.pp) = (shares.len(), cuts.len() + 1);
        if has_shares {
            mapping.shares = shares;
        }
        if has_layers {
            let edges = [&[0], &cuts[..], &[layers]].concat();
            mapping.pp_layers = edges.windows(2).map(|edge| edge[1] - edge[0]).collect();
        }
        if scatters {
            mapping.pp_boundary = Boundary::ReduceScatter;
        }
        if replicates {
            mapping.replicate = axes.into_iter().map(String::from).collect();
        }
        mapping
    }
}

/// A config, a mapping that it allows, and some prompts.
fn case() -> impl Strategy<Value = (Value, Mapping, Vec<Vec<u32>>)> {
    small_llama().prop_flat_map(|config| {
        let size = |key: &str| config[key].as_u64().unwrap() as usize;
        let mapping = mapping(size("num_attention_heads"), size("num_hidden_layers"));
        let prompt = prop::collection::vec(0..size("vocab_size") as u32, 1..12);
        (Just(config), mapping, prop::collection::vec(prompt, 1..=4))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn split_equals_unsplit(
        (config, mapping, prompts) in case(),
        chunk in 1..16_usize,
        max_batch in 1..=4_usize,
        logits in prop::array::uniform4(prop::bool::weighted(0.7)),
    ) {
        let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
        let mut requests = Vec::from_iter(prompts.into_iter().map(request));
        // Without logits, only a prompt's last row reaches the head.
        for (request, logits) in requests.iter_mut().zip(logits).skip(1) {
            request.logits = logits;
        }
        let mut split = options(mapping);
        (split.chunk, split.max_batch) = (chunk, max_batch);
        assert_same(
            &run(&checkpoint, &split, &requests),
            &run(&checkpoint, &degrees(1, 1), &requests),
        );
    }
}

#[test]
fn dropping_unwanted_rows_changes_no_token() {
    for case in ["gpt-neox", "deepseek-v3", "mamba", "nemotron-h"] {
        let tokens = |logits, tp| {
            let requests = [23, 9, 2].map(|length| {
                let mut request = request(Vec::from_iter(3..3 + length));
                request.logits = logits;
                request
            });
            let mut options = degrees(tp, 1);
            options.chunk = 10;
            let outcomes = run(&reference(case), &options, &requests);
            Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.tokens))
        };
        let expected = tokens(true, 1);
        assert_eq!(tokens(false, 1), expected, "{case}");
        assert_eq!(tokens(false, 3), expected, "{case}");
    }
}

/// The shape and the values of each tensor.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// It has five layers, and a tied head that it does not store.
const TIED: &str = "llama-uneven";

/// A reference case, after an edit to its config and tensors.
fn edited(case: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> (TempDir, Checkpoint) {
    let source = support::reference(case);
    let read = |name: &str| std::fs::read(source.join(name)).unwrap();
    let mut config = serde_json::from_slice(&read("config.json")).unwrap();
    let mut tensors = Tensors::new();
    let files = source
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    for file in files.filter(|name| name.starts_with("model") && name.ends_with(".safetensors")) {
        let file = read(&file);
        for (name, view) in SafeTensors::deserialize(&file).unwrap().tensors() {
            let widen = |&[low, high]: &[u8; 2]| f32::from_le_bytes([0, 0, low, high]);
            let values = match view.dtype() {
                safetensors::Dtype::F32 => bytemuck::pod_collect_to_vec(view.data()),
                _ => view.data().as_chunks().0.iter().map(widen).collect(),
            };
            tensors.insert(name, (view.shape().to_vec(), values));
        }
    }
    edit(&mut config, &mut tensors);

    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let views = tensors.iter().map(|(name, (shape, values))| {
        let bytes = bytemuck::cast_slice(values);
        (
            name,
            TensorView::new(safetensors::Dtype::F32, shape.clone(), bytes).unwrap(),
        )
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let checkpoint = open(folder.path());
    (folder, checkpoint)
}

#[test]
fn a_sequence_that_outgrows_longropes_short_context_is_read_again() {
    for pp in [1, 3] {
        let mut engine = Engine::load(
            &reference("phi3"),
            shardwright::models::ALL,
            &degrees(1, pp),
        )
        .unwrap();
        let mut asked = Request::new((3..62).collect(), 12);
        asked.logprobs = Some(0);
        let mut tokens = asked.prompt.clone();
        for event in support::events_of(&mut engine, &[asked]).concat() {
            let Some((token, found)) = event.token.zip(event.logprobs) else {
                continue;
            };
            let logits = support::logits_of(&mut engine, tokens.clone())
                .pop()
                .unwrap();
            let expected = logits[token as usize] - support::log_sum_exp(&logits);
            assert!(
                (found.logprob - expected).abs() < 1e-4,
                "at {}",
                tokens.len()
            );
            tokens.push(token);
        }
        assert_eq!(tokens.len(), 71);
    }
}

#[test]
fn each_of_eight_heads_reads_its_own_of_four_keys_on_three_ranks() {
    let ((_folder, checkpoint), requests) = (edited("llama", |_, _| {}), [request(vec![5, 0, 9])]);
    let heads = ["num_attention_heads", "num_key_value_heads"];
    assert_eq!(
        heads.map(|key| checkpoint.config().require::<i64>(key).unwrap()),
        [8, 4]
    );
    assert_same(
        &run(&checkpoint, &degrees(3, 1), &requests),
        &run(&checkpoint, &degrees(1, 1), &requests),
    );
}

#[test]
fn what_pads_an_odd_vocabulary_never_beats_negative_logits() {
    let (_folder, checkpoint) = edited(TIED, |config, tensors| {
        (config["vocab_size"], config["tie_word_embeddings"]) = (json!(101), json!(false));
        let (shape, values) = tensors[TABLE].clone();
        let width = shape[1];
        // One feature dwarfs the others, and the head weighs it against every token.
        for (name, first) in [(TABLE, 1000.0), (HEAD, -1.0)] {
            let mut values = values[..101 * width].to_vec();
            values.chunks_mut(width).for_each(|row| row[0] = first);
            tensors.insert(name.into(), (vec![101, width], values));
        }
    });
    let mut requests = vec![request(vec![100, 50, 51]); 3];
    requests[1].sampling.temperature = 1.0;
    (requests[2].sampling.temperature, requests[2].sampling.top_k) = (1.0, 5);
    let split = run(&checkpoint, &degrees(2, 1), &requests);
    for outcome in &split {
        assert_eq!(outcome.logits.len(), 3 * 101);
        assert!(outcome.logits.iter().all(|&logit| logit < 0.0));
        assert!(outcome.tokens.iter().all(|&token| token < 101));
    }
    assert_same(&split, &run(&checkpoint, &degrees(1, 1), &requests));
}

#[test]
#[ignore = "downloads 270 MB, and is slow without --release"]
fn smollm2_says_the_same_however_its_nine_heads_are_split() {
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tokenizer = Tokenizer::open(&checkpoint).unwrap();
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("../../reference/smollm2.json")).unwrap();
    let requests = Vec::from_iter(cases.iter().map(|case| {
        let prompt = serde_json::from_value(case["prompt_ids"].clone()).unwrap();
        let mut request = Request::new(prompt, case["max_tokens"].as_u64().unwrap() as usize);
        request.stop = checkpoint.stop_tokens().unwrap();
        request
    }));
    for (tp, pp) in (1..=9).map(|tp| (tp, 1)).chain([(2, 3)]) {
        let mut options = degrees(tp, pp);
        options.max_length = None;
        let outcomes = run(&checkpoint, &options, &requests);
        for ((outcome, request), case) in outcomes.iter().zip(&requests).zip(&cases) {
            let mut stream = tokenizer.stream(&request.prompt);
            let pieces = outcome
                .tokens
                .iter()
                .map(|&token| stream.push(token).unwrap());
            let text = pieces.collect::<String>() + &stream.finish().unwrap();
            assert_eq!(text, case["text"].as_str().unwrap(), "tp={tp} pp={pp}");
        }
    }
}
