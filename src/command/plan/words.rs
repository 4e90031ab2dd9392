//! How the table and the picture put numbers.

use bytesize::ByteSize;
use itertools::Itertools;
use shardwright_runtime::plan::StepSize;

pub fn bytes(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// `1 token`, `2 tokens`, `2 launches`.
pub fn count(count: usize, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

/// `3-5`, of `3..6`.
pub fn run(start: usize, end: usize) -> String {
    match end - start {
        0 => "none".into(),
        1 => start.to_string(),
        _ => format!("{start}-{}", end - 1),
    }
}

/// `0-3, 8`.
pub fn runs(numbers: &[usize]) -> String {
    let numbers = Vec::from_iter(numbers.iter().copied().sorted().dedup());
    let runs = numbers.chunk_by(|a, b| a + 1 == *b);
    runs.map(|of| run(of[0], of[0] + of.len())).join(", ")
}

pub fn step(step: StepSize) -> String {
    if let Some([height, width, frames]) = step.resolution {
        let (frames, prompt) = (count(frames, "frame"), count(step.context, "token"));
        return format!("{frames} of {width} x {height}, a prompt of {prompt}");
    }
    format!(
        "batch {}, {} a sequence, context {}",
        step.batch,
        count(step.tokens, "new token"),
        step.context
    )
}

/// What the weights are held in, as in `fp8 and bf16`.
pub fn weight_types(dtype: &str, quantized: Option<&str>) -> String {
    quantized.map_or(dtype.to_owned(), |format| format!("{format} and {dtype}"))
}
