//! Checks and reads the slabs of a rank.

use indicatif::{ProgressBar, ProgressStyle};

use super::packing;
use super::slice::Slice;
use super::values::Values;
use crate::checkpoint::Checkpoint;
use crate::core::Result;
use crate::graph::{Part, Slab, matching};

/// Reads slabs from a checkpoint. A bare config gets random values, which depend only on a
/// tensor's name and on the place in it, so every mapping and back end sees the same model.
pub(crate) struct WeightSource<'a> {
    checkpoint: &'a Checkpoint,
    progress: ProgressBar,
    /// A line for each kind of the checkpoint's tensors that no slab has.
    pub unread: Vec<String>,
}

impl<'a> WeightSource<'a> {
    /// Checks every tensor that `slabs` need, before any is read.
    pub fn new(checkpoint: &'a Checkpoint, slabs: &[&Slab], show_progress: bool) -> Result<Self> {
        let mut source = Self {
            checkpoint,
            progress: ProgressBar::hidden(),
            unread: Vec::new(),
        };
        if !checkpoint.is_bare_config() {
            let weights =
                matching::expand(checkpoint, slabs.iter().flat_map(|slab| slab.weights()));
            source.unread = matching::check(checkpoint, weights.iter())?;
            for weight in &weights {
                if let Some((name, tensor)) = matching::find(checkpoint, weight) {
                    Values::stored(checkpoint, name, tensor)?;
                }
            }
        }
        if show_progress {
            let template = "loading weights {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let total = slabs.iter().map(|slab| slab.bytes() as u64).sum();
            source.progress = ProgressBar::new(total).with_style(style);
        }
        Ok(source)
    }

    /// Fills `out` with whole pieces of the slab, from piece `first` on.
    pub fn read(&self, slab: &Slab, first: usize, out: &mut [u8]) -> Result<()> {
        match slab.packed() {
            Some(packed) => {
                for (expert, out) in slab
                    .experts()
                    .skip(first)
                    .zip(out.chunks_mut(packed.bytes()))
                {
                    packing::fill(self.checkpoint, slab, expert, packed, out)?;
                }
            }
            None => self.read_rows(slab, first, out)?,
        }
        self.checkpoint.release_pages();
        self.progress.inc(out.len() as u64);
        Ok(())
    }

    fn read_rows(&self, slab: &Slab, mut first: usize, mut out: &mut [u8]) -> Result<()> {
        let (_, row_bytes) = slab.pieces();
        let of_expert = |expert| slab.parts.iter().map(move |part| (expert, part));
        for (expert, part) in slab.experts().flat_map(of_expert) {
            let rows = part.rows().saturating_sub(first);
            let (filled, rest) = out.split_at_mut(out.len().min(rows * row_bytes));
            match part {
                _ if filled.is_empty() => {}
                Part::Stored(weight) => Slice::new(self.checkpoint, slab, weight, expert)?
                    .fill(first, slab.dtype, row_bytes, filled),
                Part::Zeros(_) => filled.fill(0),
            }
            (first, out) = (first.saturating_sub(part.rows()), rest);
        }
        Ok(())
    }
}

impl Drop for WeightSource<'_> {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}
