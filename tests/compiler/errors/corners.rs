//! Rare constructs, which either compile to what they mean or are refused.

use super::{body, compile, errors, model};

const END: &str = "layer head: Linear[hidden -> vocab]\nhead(x)";

fn rust(items: &str, statements: &str) -> String {
    let text = model(items, &format!("{statements}\n{END}"));
    compile(&text).unwrap_or_else(|errors| panic!("{errors}"))
}

#[test]
fn a_restated_key_with_one_value_is_the_key_that_is_required() {
    let rust = rust(
        "config { size at \"n\": 8 = 8  other: int }",
        "x = x * other",
    );
    assert!(rust.contains("require(n == 8"), "{rust}");
}

#[test]
fn a_name_from_the_root_takes_no_prefix() {
    let rust = rust(
        "",
        r#"in "model" { weight w at "/w": [hidden] }  x = x * w"#,
    );
    assert!(rust.contains(r#""/w""#), "{rust}");
}

#[test]
fn both_arms_of_a_choice_are_one_part_of_a_stack() {
    let expert = r#"block E(x: [tokens, hidden]) {
        layer a, b: if flag { Linear[hidden -> hidden](stacked: "ab", transposed: true) } else { Linear[hidden -> hidden](stacked: "ab") }
        a(x) * b(x)
    }"#;
    let rust = rust(
        expert,
        "layer r: Linear[hidden -> dim]  layer es: [E; n / 2]  x = route(es, x, r(x), 2)",
    );
    assert_eq!(
        ["0", "1"].map(|part| rust
            .matches(&format!(r#"stacked("ab", {part}, 2)"#))
            .count()),
        [2, 2]
    );
}

#[test]
fn a_cache_is_never_gathered() {
    let rust = rust(
        "axis heads = 4",
        "layer q, k, v: Linear[hidden -> heads, dim]  layer o: Linear[heads, dim -> hidden]
        @shard(tp, heads) weight sinks: [heads]
        x = o(causal_attention(q(x), k(x), v(x), sink: sinks))",
    );
    assert!(!rust.contains("all_gather(cache"), "{rust}");
}

#[test]
fn a_block_that_nothing_calls_changes_nothing() {
    let unused =
        "block Unused(x: [tokens, hidden]) { @shard(tp, hidden) weight e: [hidden]  x * e }";
    assert_eq!(rust(unused, ""), rust("", ""));
}

#[test]
fn an_expert_has_no_stages_and_an_argument_declares_nothing() {
    let staged = "block E(x: [tokens, hidden]) { layer all: [Linear[hidden -> hidden]; 2]  @pipeline for l in all { x = l(x) }  x }";
    let routed = format!(
        "layer r: Linear[hidden -> dim]  layer es: [E; n / 2]  x = route(es, x, r(x), 2)\n{END}"
    );
    assert!(errors(&model(staged, &routed)).contains("an expert holds only"));
    let declaring = "layer all: [RmsNorm[hidden](if i > 0 { weight w: [hidden]  1.0 } else { eps }) for i in 0..n]";
    assert!(errors(&body(&format!("{declaring}\n{END}"))).contains("declared"));
}
