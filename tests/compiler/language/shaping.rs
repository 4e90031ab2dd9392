//! Each construct of `shaped.model` against another way to write it, and under splits.

use shardwright_runtime::{Checkpoint, Device, Engine};
use support::logits_of;

use super::mapping;

mod model {
    shardwright::include_model!("../../models/shaped.model", unfused);
}

const CONSTRUCTS: [&str; 10] = [
    r#""rotary": "fixed""#,
    r#""rotary": "per_token""#,
    r#""value_width": 5"#,
    r#""chunk": 24"#,
    r#""chunk": 7, "window": 30, "score": "table""#,
    r#""mixer": "shared", "window": 9"#,
    r#""mixer": "delta", "value_width": 5"#,
    r#""mixer": "sparse", "window": 1"#,
    r#""mixer": "lookup""#,
    r#""score": "alibi", "value_width": 11"#,
];

fn engine(keys: &str, is_fused: bool, degrees: (usize, usize), chunk: usize) -> Engine {
    let mut options = support::options();
    (options.device, options.mapping, options.chunk) = (Some(Device::Cpu), mapping(degrees), chunk);
    let checkpoint = Checkpoint::random(&format!(r#"{{"model_type": "shaped", {keys}}}"#)).unwrap();
    let model = if is_fused {
        &model::ARCHITECTURE
    } else {
        &model::unfused::ARCHITECTURE
    };
    Engine::load(&checkpoint, &[model], &options).unwrap()
}

/// Over more than two pages.
fn logits(mut engine: Engine) -> Vec<f32> {
    logits_of(
        &mut engine,
        (0..140).map(|at| (at * at + at / 3) % 101).collect(),
    )
    .concat()
}

fn plain(keys: &str) -> Vec<f32> {
    logits(engine(keys, true, (1, 1), 256))
}

fn error(found: &[f32], expected: &[f32]) -> f64 {
    shardwright::testing::relative_error(found, expected)
}

#[test]
fn each_construct_equals_its_other_form() {
    for keys in CONSTRUCTS {
        let error = error(&plain(keys), &plain(&format!(r#"{keys}, "written": true"#)));
        assert!(error < 1e-5, "{keys}: {error:.1e}");
    }
}

#[test]
fn each_construct_matters() {
    for (base, keys) in [
        ("attention", r#""rotary": "per_token""#),
        ("attention", r#""chunk": 24"#),
        ("attention", r#""score": "table""#),
        ("attention", r#""score": "alibi""#),
        ("attention", r#""sinks": true"#),
        ("delta", r#""by_column": true"#),
        ("sparse", r#""picks": 9"#),
    ] {
        let base = format!(r#""mixer": "{base}""#);
        assert!(
            error(&plain(&format!("{base}, {keys}")), &plain(&base)) > 1e-3,
            "{keys}"
        );
    }
}

#[test]
fn splits_chunks_and_fusion_change_nothing() {
    let more = [
        r#""sinks": true, "score": "table""#,
        r#""mixer": "delta", "by_column": true"#,
        r#""mixer": "sparse""#,
    ];
    for keys in CONSTRUCTS.into_iter().chain(more) {
        let expected = plain(keys);
        for (is_fused, degrees, chunk) in
            [(true, (5, 2), 33), (false, (3, 1), 256), (true, (1, 1), 1)]
        {
            let error = error(&logits(engine(keys, is_fused, degrees, chunk)), &expected);
            assert!(error < 1e-5, "{keys} at {degrees:?}: {error:.1e}");
        }
    }
}

#[test]
fn layers_with_the_same_keys_and_values_hold_one_cache() {
    let bytes = |written| {
        engine(
            &format!(r#""mixer": "shared", "written": {written}"#),
            true,
            (1, 1),
            1,
        )
        .summary()
        .position_bytes
    };
    assert_eq!(2 * bytes(false), bytes(true));
}

#[test]
fn a_chunk_holds_only_its_own_pages() {
    let keys = |chunk| format!(r#""max_position_embeddings": 65536, "chunk": {chunk}"#);
    let bytes = |chunk| engine(&keys(chunk), true, (1, 1), 64).summary().cache_bytes;
    assert!(50 * bytes("128") < bytes("null"));
}

#[test]
fn only_a_bias_that_is_linear_in_the_key_is_marked_so() {
    for (function, is_linear) in [
        ("s + position(heads) * (k - q) / 2", true),
        ("-k * exp(q) + s - 1", true),
        ("if flag { s } else { s + k }", true),
        ("2 * s + k", false),
        ("k - s", false),
        ("s + s", false),
        ("s + k * k", false),
        ("s + 1 / k", false),
        ("s - abs(q - k)", false),
        ("if flag { s } else { k }", false),
        ("k", false),
    ] {
        let text = format!(
            r#"model M: causal_lm for "m"
            config {{ flag: bool }}
            axis vocab = 4, heads = 2, dim = 2
            fn f(s, q, k) {{ {function} }}
            block M(ids: [tokens]) {{
                layer embed: Embedding[vocab, (heads, dim)]
                layer head: Linear[heads, dim -> vocab]
                let x = embed(ids)
                head(causal_attention(x, x, x, score: f))
            }}"#
        );
        let rust = shardwright_dsl::check("m.model", |_| Ok(text.clone()))
            .and_then(|model| {
                shardwright_codegen::rust(&model, shardwright_codegen::DEFAULT_RUNTIME)
            })
            .unwrap_or_else(|errors| panic!("{errors}"));
        let call = rust
            .split("shaped_attention")
            .nth(1)
            .unwrap()
            .split(';')
            .next()
            .unwrap();
        assert_eq!(call.contains("true"), is_linear, "{function}");
    }
}
