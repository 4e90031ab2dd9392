//! What each of the runtime's passes changes in a record. After a deliberate change,
//! `INSTA_UPDATE=always cargo test` rewrites the snapshots.

use itertools::Itertools;
use shardwright_runtime::plan::passes;
use similar::TextDiff;
use support::{reference, shardwright, stdout};

/// A reference case and flags that give the pass some work.
fn work_for(pass: &str) -> (&'static str, &'static str) {
    match pass {
        "scatter-boundary" => ("llama", "--tp 2 --pp 2 --pp-boundary reduce-scatter"),
        "fuse-combine" => ("qwen3-moe", ""),
        "logit-rows" => ("llama", "--tokens 64"),
        "hoist-inputs" | "hoist-gemvs" => ("diffusion/flux", "--height 32"),
        "fuse-regions" => ("mamba2", ""),
        "quantize-inputs" => ("llama", "--tokens 16 --quantize fp8"),
        _ => panic!("`{pass}` needs a case"),
    }
}

#[test]
fn a_record_before_and_after_each_pass() {
    for (previous, pass) in passes().tuple_windows() {
        let (case, flags) = work_for(pass);
        let after = |pass| stdout(shardwright("plan", reference(case), flags).args(["--ir", pass]));
        let (before, after) = (after(previous), after(pass));
        assert_ne!(before, after, "{pass}");
        let diff = TextDiff::from_lines(&before, &after);
        insta::assert_snapshot!(pass, diff.unified_diff().context_radius(1).to_string());
    }
}
