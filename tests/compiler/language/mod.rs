//! Models quite unlike the shipped ones, run on the CPU with random weights.

mod chains;
mod decoders;
mod diffusion;
mod encoders;
mod experts;
mod externs;
mod scans;
mod shaping;
mod splitting;
mod stateful;

use shardwright_runtime::{Architecture, Checkpoint, Device, Engine, Mapping, Request, Result};

macro_rules! models {
    ($($name:ident: $file:tt),* $(,)?) => {$(
        mod $name {
            shardwright::include_model!($file);
        }
    )*};
}

models! {
    auto: "../../models/auto.model",
    banded: "../../models/banded.model",
    canvas: "../../models/canvas.model",
    dense: "../../models/dense.model",
    grid: "../../models/grid.model",
    maths: "../../models/maths.model",
    names: "../../models/names.model",
    nested: "../../models/nested.model",
    parallel: "../../models/parallel.model",
    parallel_unfused: "../../models/parallel_unfused.model",
    recurrent: "../../models/recurrent.model",
    sandwich: "../../models/sandwich.model",
    sandwich_unfused: "../../models/sandwich_unfused.model",
    stored: "../../models/stored.model",
    unhinted: "../../models/unhinted.model",
}

/// No degree divides these, and tp = 3 is more ranks than KV heads.
const SIZES: &str = r#""model_type": "test", "vocab_size": 23, "hidden_size": 20,
    "intermediate_size": 31, "num_hidden_layers": 3, "num_attention_heads": 6,
    "num_key_value_heads": 2, "head_dim": 8"#;
const VOCABULARY: usize = 23;
const PROMPT: [u32; 7] = [3, 22, 0, 9, 9, 15, 4];
const UNSPLIT: (usize, usize) = (1, 1);

/// `SIZES` with these keys, and so random weights.
fn config(keys: &str) -> Checkpoint {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    let comma = if keys.is_empty() { "" } else { "," };
    std::fs::write(&file, format!("{{{SIZES}{comma}{keys}}}")).unwrap();
    Checkpoint::open(file.path().to_str().unwrap()).unwrap()
}

fn mapping(degrees: (usize, usize)) -> Mapping {
    let mut mapping = Mapping::default();
    (mapping.tp, mapping.pp) = degrees;
    mapping
}

fn load(model: &Architecture, checkpoint: &Checkpoint, mapping: Mapping) -> Result<Engine> {
    let mut options = support::options();
    options.device = Some(Device::Cpu);
    (options.mapping, options.cache_tokens) = (mapping, Some(64));
    Engine::load(checkpoint, &[model], &options)
}

fn engine(model: &Architecture, keys: &str, degrees: (usize, usize)) -> Result<Engine> {
    load(model, &config(keys), mapping(degrees))
}

/// The prompt's logits, if they are asked for, and the greedy tokens that follow it.
fn run(engine: &mut Engine, logits: bool) -> (Vec<f32>, Vec<u32>) {
    let mut request = Request::new(PROMPT.to_vec(), 4);
    request.logits = logits;
    engine.add(request).unwrap();
    let (mut logits, mut tokens) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            logits.extend(event.logits);
            tokens.extend(event.token);
        }
    }
    (logits, tokens)
}

fn logits(model: &Architecture, keys: &str) -> Vec<f32> {
    run(&mut engine(model, keys, UNSPLIT).unwrap(), true).0
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!([a.len(), b.len()], [PROMPT.len() * VOCABULARY; 2]);
    a.iter()
        .zip(b)
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

/// Every mapping of both models gives what the first gives unsplit.
fn check(fused: &Architecture, unfused: &Architecture, keys: &str) {
    let (expected, tokens) = run(&mut engine(fused, keys, UNSPLIT).unwrap(), true);
    assert!(expected.iter().any(|logit| logit.abs() > 0.5));
    for model in [fused, unfused] {
        for mapping in [UNSPLIT, (2, 1), (3, 1), (1, 2), (2, 2), (5, 3)] {
            let mut engine = engine(model, keys, mapping).unwrap();
            let case = format!("{} at {mapping:?} with {keys}", model.name);
            assert!(
                distance(&run(&mut engine, true).0, &expected) < 1e-4,
                "{case}"
            );
            // Without logits, only the prompt's last row reaches the head.
            assert_eq!(run(&mut engine, false).1, tokens, "{case}");
        }
    }
}

#[test]
fn parallel_branches_split_and_fuse() {
    for keys in ["", r#""use_parallel_residual": false"#] {
        check(
            &parallel::ARCHITECTURE,
            &parallel_unfused::ARCHITECTURE,
            keys,
        );
    }
}

#[test]
fn sandwiched_norms_split_and_fuse() {
    for keys in [
        "",
        r#""attention_cap": 2, "logit_cap": 3.0, "tie_word_embeddings": false"#,
    ] {
        check(
            &sandwich::ARCHITECTURE,
            &sandwich_unfused::ARCHITECTURE,
            keys,
        );
    }
}

#[test]
fn every_condition_changes_the_result() {
    let usual = logits(&sandwich::ARCHITECTURE, "");
    for keys in [
        r#""layer_types": ["sliding", "full", "full"]"#,
        r#""sliding_window": 4"#,
        r#""attention_cap": 0.5"#,
        r#""logit_cap": 1"#,
        r#""dense_layers": 2"#,
        r#""tie_word_embeddings": false"#,
    ] {
        assert!(
            distance(&logits(&sandwich::ARCHITECTURE, keys), &usual) > 1e-3,
            "{keys}"
        );
    }
}

#[test]
fn a_model_without_hints_is_replicated() {
    let model = &unhinted::ARCHITECTURE;
    let split = run(&mut engine(model, "", (2, 1)).unwrap(), true).0;
    assert!(distance(&split, &logits(model, "")) < 1e-6);
    assert!(distance(&split, &logits(model, r#""Type": 0.25"#)) > 1e-3);
    assert!(engine(model, "", (1, 2)).is_err_and(|error| error.to_string().contains("@pipeline")));
}

#[test]
fn a_config_that_the_model_cannot_run_is_refused_by_name() {
    let (sandwich, unhinted) = (&sandwich::ARCHITECTURE, &unhinted::ARCHITECTURE);
    for (model, keys, cause) in [
        (
            sandwich,
            r#""layer_types": ["full", "full", "chunked"]"#,
            "chunked",
        ),
        (sandwich, r#""layer_types": ["full"]"#, "layer_types[index]"),
        (sandwich, r#""head_dim": 0"#, "`dim`"),
        (sandwich, r#""num_key_value_heads": 0"#, "`kv`"),
        (unhinted, r#""file": 2"#, "file == 1"),
        (unhinted, r#""self": 4"#, "Vec[i]"),
        (unhinted, r#""type": -9"#, "`stage`"),
        (
            unhinted,
            r#""config": "a \"quoted\" */ \\ value""#,
            "`stage`",
        ),
        (unhinted, r#""num_hidden_layers": -1"#, "2..1"),
    ] {
        let error = engine(model, keys, UNSPLIT).err().expect(keys).to_string();
        assert!(error.contains(cause), "{keys}: {error}");
    }
}

#[test]
fn any_name_and_any_fixed_value_becomes_rust() {
    let with = |keys| logits(&names::ARCHITECTURE, &format!(r#""text_config": {{{keys}"#));
    let usual = with("}");
    for keys in [
        r#""rope_theta": 2}"#,
        r#"}, "more": [2]"#,
        r#"}, "names": ["a", "a"]"#,
    ] {
        assert!(distance(&with(keys), &usual) > 1e-3, "{keys}");
    }
}

#[test]
fn a_key_calls_the_function_that_it_names() {
    let apply = |keys: &str| logits(&maths::ARCHITECTURE, keys);
    let table = apply(r#""function": 0"#);
    type Activation = fn(f32) -> f32;
    let definitions: [(_, Activation); 4] = [
        ("swish", |x| x / (1.0 + (-x).exp())),
        ("relu2", |x| x.max(0.0).powi(2)),
        ("mish", |x| x * x.exp().ln_1p().tanh()),
        ("tanh", f32::tanh),
    ];
    for (act, definition) in definitions {
        let expected = Vec::from_iter(table.iter().copied().map(definition));
        let found = apply(&format!(r#""function": 9, "act": "{act}""#));
        assert!(distance(&found, &expected) < 1e-5, "{act}");
    }
}

#[test]
fn functions_compute_their_definitions() {
    use shardwright_runtime::generated::erf;
    fn sigmoid(x: f32) -> f32 {
        1.0 / (1.0 + (-x).exp())
    }
    fn gelu_tanh(x: f32) -> f32 {
        let inner = (2.0 / std::f32::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
        0.5 * x * (1.0 + inner.tanh())
    }
    fn mean(row: &[f32], of: impl Fn(f32) -> f32) -> f32 {
        row.iter().map(|&x| of(x)).sum::<f32>() / row.len() as f32
    }
    let definitions: [fn(f32, &[f32]) -> f32; 8] = [
        |x, _| x * sigmoid(x) - sigmoid(x) * (x.max(0.0) - x * sigmoid(1.702 * x)),
        |x, _| 0.5 * x * (1.0 + erf(x / 2_f32.sqrt())) / (2.0 + gelu_tanh(-x)),
        |x, _| x.exp().ln_1p() + x.clamp(-0.5, 0.25) + 0.5 * (2.0 * x).tanh(),
        |x, _| (if x > 0.0 { x.sqrt() } else { x.exp2() }) + f32::from(x <= 0.1),
        |x, _| 0.5 * (2.0 * x).sin() + (3.0 * x).floor() + x,
        |x, row| x.exp() / mean(row, f32::exp) / row.len() as f32,
        |x, row| {
            let centre = mean(row, |x| x);
            (x - centre) / (mean(row, |x| (x - centre).powi(2)) + 1e-3).sqrt()
        },
        |x, _| x * (8_f32.powf(-0.5) + erf(0.5) - 2_f32.ln() + 2.0),
    ];
    let apply = |function| logits(&maths::ARCHITECTURE, &format!(r#""function": {function}"#));
    let table = apply(0);
    for (function, definition) in (1..).zip(definitions) {
        let rows = table.chunks(VOCABULARY);
        let expected: Vec<_> = rows
            .flat_map(|row| row.iter().map(|&x| definition(x, row)))
            .collect();
        assert!(
            distance(&apply(function), &expected) < 1e-5,
            "function {function}"
        );
    }
}
