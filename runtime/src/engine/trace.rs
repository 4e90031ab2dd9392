//! The output of every layer, put together from the ranks, for comparing one mapping with another.

use super::Engine;
use crate::backend::{PAGE_TOKENS, Span, Step};
use crate::reply::{Reply, TapValues, answers};
use crate::{Error, Result};

/// The last tokens go in one by one, which takes the kernels of decoding.
const DECODED: usize = 3;

/// The rows that a layer gave, as if one rank had run it.
pub struct LayerOutput {
    pub name: String,
    pub values: Vec<f32>,
}

impl Engine {
    /// Runs tokens that fit one page through a new engine. The logits come last: those of a traced
    /// prefill, in which less is fused, then those of a plain prefill and of decoding.
    #[doc(hidden)]
    pub fn trace(mut self, tokens: &[u32]) -> Result<Vec<LayerOutput>> {
        let most = PAGE_TOKENS.min(self.summary.context);
        if !(DECODED + 1..=most).contains(&tokens.len()) {
            return Err(Error::Request(format!(
                "a trace takes {} to {most} tokens, not {}",
                DECODED + 1,
                tokens.len()
            )));
        }
        let prompt = tokens.len() - DECODED;
        let decoding =
            (prompt..tokens.len()).map(|at| (format!("logits of position {at}"), at..at + 1));
        let prefills = ["logits, traced", "logits"].map(|name| (name.to_owned(), 0..prompt));
        let mut outputs = Vec::new();
        for (name, positions) in prefills.into_iter().chain(decoding) {
            let span = Span {
                start: positions.start,
                tokens: tokens[positions].to_vec(),
                pages: vec![0],
                logits: true,
                draw: None,
            };
            let step = Step {
                spans: vec![span],
                traced: outputs.is_empty(),
            };
            self.ranks.start(&step)?;
            let replies = self.ranks.finish(&step)?;
            for stage in replies.chunks(replies.len() / self.depth) {
                outputs.extend((0..stage[0].taps.len()).map(|tap| whole(stage, tap, prompt)));
            }
            let values = answers(&step, replies).remove(0).logits;
            outputs.push(LayerOutput { name, values });
        }
        Ok(outputs)
    }
}

/// The first `rows` of a tap. Any further ones only fill a bucket.
fn whole(stage: &[Reply], tap: usize, rows: usize) -> LayerOutput {
    let TapValues { name, width, .. } = &stage[0].taps[tap];
    let mut values = vec![0.0; rows * width];
    for part in stage.iter().map(|reply| &reply.taps[tap]) {
        let columns = part.columns.iter().cloned().flatten();
        let places = (0..rows).flat_map(|row| columns.clone().map(move |at| row * width + at));
        for (place, &value) in places.zip(&part.rows.0) {
            values[place] = if part.partial {
                values[place] + value
            } else {
                value
            };
        }
    }
    let name = name.strip_suffix(".weight").unwrap_or(name).to_owned();
    LayerOutput { name, values }
}
