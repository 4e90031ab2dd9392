//! Checks and reads the weight buffers of a rank.

use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use super::packing;
use super::slice::Slice;
use super::values::Values;
use crate::checkpoint::Checkpoint;
use crate::core::Result;
use crate::graph::{Part, WeightBuffer, matching};

/// Reads weight buffers from a checkpoint. A bare config gets random values, which depend only on a
/// tensor's name and on the place in it, so every mapping and back end sees the same model.
pub(crate) struct WeightSource<'a> {
    checkpoint: &'a Checkpoint,
    progress: ProgressBar,
    /// A line for each kind of the checkpoint's tensors that no weight buffer has.
    pub unread: Vec<String>,
}

impl<'a> WeightSource<'a> {
    /// Checks every tensor that `weight_buffers` need, before any is read.
    pub fn new(
        checkpoint: &'a Checkpoint,
        weight_buffers: &[&WeightBuffer],
        show_progress: bool,
    ) -> Result<Self> {
        let mut source = Self {
            checkpoint,
            progress: ProgressBar::hidden(),
            unread: Vec::new(),
        };
        if !checkpoint.is_bare_config() {
            let weights = matching::expand(
                checkpoint,
                weight_buffers
                    .iter()
                    .flat_map(|weight_buffer| weight_buffer.weights()),
            );
            source.unread = matching::check(checkpoint, weights.iter())?;
            let fault = |weight| Values::stored(checkpoint, weight).err();
            weights
                .par_iter()
                .find_map_first(fault)
                .map_or(Ok(()), Err)?;
        }
        if show_progress {
            let template = "loading weights {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let total = weight_buffers
                .iter()
                .map(|weight_buffer| weight_buffer.bytes() as u64)
                .sum();
            source.progress = ProgressBar::new(total).with_style(style);
        }
        Ok(source)
    }

    /// Fills `out` with whole pieces of the weight buffer, from piece `first` on.
    pub fn read(&self, weight_buffer: &WeightBuffer, first: usize, out: &mut [u8]) -> Result<()> {
        match weight_buffer.layout() {
            Some(layout) => {
                let experts = weight_buffer.experts().into_par_iter().skip(first);
                experts
                    .zip(out.par_chunks_mut(layout.bytes().max(1)))
                    .try_for_each(|(expert, out)| {
                        packing::fill(self.checkpoint, weight_buffer, expert, layout, out)
                    })?;
            }
            None => self.read_rows(weight_buffer, first, out)?,
        }
        self.checkpoint.release_pages();
        self.progress.inc(out.len() as u64);
        Ok(())
    }

    fn read_rows(
        &self,
        weight_buffer: &WeightBuffer,
        mut first: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        let (_, row_bytes) = weight_buffer.pieces();
        let of_expert = |expert| weight_buffer.parts.iter().map(move |part| (expert, part));
        // One expert's part is too small to keep every core busy.
        let mut tasks = Vec::new();
        for (expert, part) in weight_buffer.experts().flat_map(of_expert) {
            let rows = part.rows().saturating_sub(first);
            let (filled, rest) = out.split_at_mut(out.len().min(rows * row_bytes));
            tasks.push((expert, part, first, filled));
            (first, out) = (first.saturating_sub(part.rows()), rest);
        }
        tasks
            .into_par_iter()
            .try_for_each(|(expert, part, first, filled)| {
                match part {
                    _ if filled.is_empty() => {}
                    Part::Stored(weight) => Slice::new(
                        self.checkpoint,
                        weight_buffer,
                        weight,
                        expert,
                    )?
                    .fill(first, weight_buffer.dtype, row_bytes, filled),
                    Part::Zeros(_) => filled.fill(0),
                    Part::Constant(bits) => filled
                        .copy_from_slice(&bytemuck::cast_slice(&bits[first..])[..filled.len()]),
                }
                Ok(())
            })
    }
}

impl Drop for WeightSource<'_> {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}
