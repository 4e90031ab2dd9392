//! The jobs of `bench` that stand for a server.

use serde_json::Value;
use support::{reference, shardwright, stdout};

use super::assert_fails;

fn bench(flags: &str) -> Vec<Value> {
    let flags = format!("--device cpu --dtype f32 --json {flags}");
    let output = stdout(&mut shardwright("bench", reference("llama"), &flags));
    output
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn a_mixed_step_has_the_sequences_that_it_names() {
    let steps = "--step decode:3x40+prefill:2x9 --step prefill:1x5";
    let results = bench(&format!("--job mixed {steps} --logprobs 2 --samples 9"));
    let lengths = |result: &Value| {
        let samples = result["samples"].as_array().unwrap().iter();
        Vec::from_iter(samples.map(|sample| sample["tokens"].as_array().unwrap().len()))
    };
    // The context is 40 in the middle of the 32 steps that are timed.
    assert_eq!(
        Vec::from_iter(results.iter().map(lengths)),
        [vec![9, 9, 55, 55, 55], vec![5]]
    );
    assert_eq!(results[0]["step"], "decode:3x40+prefill:2x9");
    assert!(
        bench("--job mixed --step decode:4x30+prefill:2x9 --pp 2")[0]["ms"].as_f64() > Some(0.0)
    );
}

#[test]
fn throughput_counts_every_token_and_reports_percentiles() {
    let result =
        &bench("--job throughput --requests 9 --batch 4 --context 20 --output-tokens 5")[0];
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(
        (number(&result["output_tokens_per_s"]) * number(&result["seconds"]) - 45.0).abs() < 1e-6
    );
    for times in [
        &result["time_to_first_token_ms"],
        &result["time_between_tokens_ms"],
    ] {
        assert!(
            ["p50", "p90", "p99", "max"]
                .map(|key| number(&times[key]))
                .is_sorted()
        );
    }
}

#[test]
fn a_window_counts_only_the_positions_in_sight() {
    let bytes = |case, context: usize| {
        let flags = format!("--device cpu --dtype f32 --json --job decode --context {context}");
        let output = stdout(&mut shardwright("bench", reference(case), &flags));
        let result: Value = serde_json::from_str(&output).unwrap();
        result["gb_per_s"].as_f64().unwrap() * result["ms"].as_f64().unwrap()
    };
    let growth = |case| bytes(case, 200) / bytes(case, 100);
    assert!((growth("mistral") - 1.0).abs() < 1e-6);
    assert!(growth("llama") > 1.01);
}

#[test]
fn a_load_that_cannot_run_is_refused() {
    for (flags, status, cause) in [
        ("--job mixed", 2, "--step"),
        ("--job mixed --step decode:0x4", 2, "SEQUENCESxCONTEXT"),
        (
            "--job mixed --step decode:1020x4+prefill:5x4",
            2,
            "at most 1024 sequences",
        ),
        (
            "--job mixed --step decode:2x30+prefill:2x40 --token-budget 50",
            1,
            "does not fit in a step",
        ),
        ("--job mixed --step decode:1x4000000000", 1, "context holds"),
        ("--job decode --step decode:1x4", 1, "for --job mixed"),
        ("--job prefill --requests 4", 1, "for --job throughput"),
        ("--job throughput --context 4000000000", 1, "context holds"),
        (
            "--job throughput --requests 1 --logprobs 21",
            1,
            "at most 20",
        ),
    ] {
        let mut command = shardwright(
            "bench",
            reference("llama"),
            &format!("--device cpu {flags}"),
        );
        assert_fails(&mut command, status, &[cause]);
    }
}
