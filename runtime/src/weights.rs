//! From a checkpoint's tensors to the memory that a back end multiplies by.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::lora::{self, Change};
use crate::model::{Axis, Weight};
use crate::sampling::uniform;
use crate::{Dtype, Error, Result, matching};

/// Rows of a matrix start at multiples of this many elements, so that they load 16 bytes at a time.
pub(crate) const ROW_ALIGNMENT: usize = 8;
/// What one thread copies at a time.
const TASK_BYTES: usize = 1 << 18;

/// A rank's slices of one or more tensors, one below the other. In an expert, they come again for
/// each expert that the rank holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slab {
    pub parts: Vec<Part>,
    pub dtype: Dtype,
    pub width: usize,
    /// Elements from one row to the next. The gap holds zeros.
    pub pitch: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "nearly every part is stored")]
pub(crate) enum Part {
    Stored(Weight),
    /// This many rows of zeros.
    Zeros(usize),
}

impl Part {
    pub fn rows(&self) -> usize {
        match self {
            Self::Stored(weight) => Axis::held(&weight.rows_and_columns().0),
            Self::Zeros(rows) => *rows,
        }
    }
}

impl Slab {
    pub fn dense(weight: &Weight, dtype: Dtype) -> Self {
        let width = Axis::held(&weight.rows_and_columns().1);
        Self {
            parts: vec![Part::Stored(weight.clone())],
            dtype,
            width,
            pitch: width,
        }
    }

    pub fn vector(parts: Vec<Part>, dtype: Dtype) -> Self {
        Self {
            parts,
            dtype,
            width: 1,
            pitch: 1,
        }
    }

    pub fn matrix<const N: usize>(weights: [&Weight; N], dtype: Dtype) -> Self {
        let width = Self::dense(weights[0], dtype).width;
        let parts = weights.map(|weight| Part::Stored(weight.clone())).to_vec();
        Self {
            parts,
            dtype,
            width,
            pitch: width.next_multiple_of(ROW_ALIGNMENT),
        }
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.parts.iter().filter_map(|part| match part {
            Part::Stored(weight) => Some(weight),
            Part::Zeros(_) => None,
        })
    }

    /// Over all its experts.
    pub fn rows(&self) -> usize {
        self.experts().len() * self.parts.iter().map(Part::rows).sum::<usize>()
    }

    fn experts(&self) -> Range<usize> {
        let experts = self.weights().find_map(|weight| weight.experts);
        experts.map_or(0..1, Axis::run)
    }

    pub fn row_bytes(&self) -> usize {
        self.pitch * self.dtype.size()
    }

    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }
}

/// Reads slabs from a checkpoint. A bare config gets random values, which depend only on a
/// tensor's name and on the place in it, so every mapping and back end sees the same model.
pub(crate) struct WeightSource<'a> {
    checkpoint: &'a Checkpoint,
    progress: ProgressBar,
    /// A line for each kind of the checkpoint's tensors that no slab has.
    pub unread: Vec<String>,
}

/// The values of one whole tensor.
enum Values<'a> {
    Stored { dtype: Dtype, bytes: &'a [u8] },
    Random { seed: u64, mean: f32, spread: f32 },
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
                source.values(weight)?;
                if let Some((name, _)) = matching::find(checkpoint, weight) {
                    lora::check(checkpoint, name, weight)?;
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

    /// Refuses an adapter for a tensor that none of the whole model's `slabs` has, such as a tied head.
    pub fn check_adapters_are_read(&self, slabs: &[&Slab]) -> Result<()> {
        let mut adapted = self.checkpoint.adapted().peekable();
        if adapted.peek().is_none() {
            return Ok(());
        }
        let weights = matching::expand(
            self.checkpoint,
            slabs.iter().flat_map(|slab| slab.weights()),
        );
        let found = weights
            .iter()
            .filter_map(|weight| matching::find(self.checkpoint, weight));
        let read: HashSet<_> = found.map(|(name, _)| name).collect();
        match adapted.find(|(name, _)| !read.contains(name)) {
            Some((name, file)) => Err(Error::file(
                file,
                format!("it changes `{name}`, which the model does not read"),
            )),
            None => Ok(()),
        }
    }

    /// Fills `out` with whole rows of the slab, from row `first` on.
    pub fn read(&self, slab: &Slab, mut first: usize, mut out: &mut [u8]) -> Result<()> {
        let total = out.len();
        let of_expert = |expert| slab.parts.iter().map(move |part| (expert, part));
        for (expert, part) in slab.experts().flat_map(of_expert) {
            let rows = part.rows().saturating_sub(first);
            let (filled, rest) = out.split_at_mut(out.len().min(rows * slab.row_bytes()));
            match part {
                _ if filled.is_empty() => {}
                Part::Stored(weight) => {
                    let weight = matching::for_expert(self.checkpoint, weight, expert);
                    self.read_part(slab, &weight, first, filled)?
                }
                Part::Zeros(_) => filled.fill(0),
            }
            (first, out) = (first.saturating_sub(part.rows()), rest);
        }
        self.checkpoint.release_pages();
        self.progress.inc(total as u64);
        Ok(())
    }

    fn read_part(&self, slab: &Slab, weight: &Weight, first: usize, out: &mut [u8]) -> Result<()> {
        let values = self.values(weight)?;
        let found = matching::find(self.checkpoint, weight);
        let changes = found.map_or(Vec::new(), |(name, _)| {
            Change::all(self.checkpoint, name, weight)
        });
        let (rows, columns) = weight.stored_runs();
        let tasks = out
            .par_chunks_mut(slab.row_bytes())
            .zip(&rows[first.min(rows.len())..]);
        tasks
            .with_min_len(TASK_BYTES.div_ceil(slab.row_bytes()))
            .for_each(|(mut out, start)| {
                for run in &columns {
                    let (filled, rest) = out.split_at_mut(run.len() * slab.dtype.size());
                    let elements = start + run.start..start + run.end;
                    match changes[..] {
                        [] => values.copy(elements, slab.dtype, filled),
                        _ => values.copy_changed(elements, &changes, slab.dtype, filled),
                    }
                    out = rest;
                }
                out.fill(0);
            });
        Ok(())
    }

    fn values(&self, weight: &Weight) -> Result<Values<'a>> {
        // Only a bare config has got this far without the tensor.
        let Some((name, tensor)) = matching::find(self.checkpoint, weight) else {
            return Ok(Values::random(
                &weight.stored_names[0],
                &weight.stored_shape(),
            ));
        };
        Ok(Values::Stored {
            dtype: tensor.readable_type(name)?,
            bytes: tensor.bytes,
        })
    }
}

impl Drop for WeightSource<'_> {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}

impl Values<'_> {
    /// Matrices keep the size of their inputs, and vectors vary around 1. A bias that belongs to no
    /// layer is small, or a router's would send every token to the same experts.
    fn random(name: &str, shape: &[usize]) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let (mean, spread) = match shape {
            [_, .., fan_in] => (0.0, (12.0 / *fan_in as f32).sqrt()),
            _ if name.ends_with("_bias") => (0.0, 0.1),
            _ => (1.0, 1.0),
        };
        Self::Random {
            seed: hasher.finish(),
            mean,
            spread,
        }
    }

    /// Rounds only once, after all the changes.
    fn copy_changed(&self, elements: Range<usize>, changes: &[Change], to: Dtype, out: &mut [u8]) {
        let mut sums = vec![0f32; elements.len()];
        self.copy(
            elements.clone(),
            Dtype::F32,
            bytemuck::cast_slice_mut(&mut sums),
        );
        changes
            .iter()
            .for_each(|change| change.add_to(elements.start, &mut sums));
        to.encode_all(&sums, out);
    }

    fn copy(&self, elements: Range<usize>, to: Dtype, out: &mut [u8]) {
        match *self {
            Self::Stored { dtype, bytes } => {
                let bytes = &bytes[elements.start * dtype.size()..elements.end * dtype.size()];
                if dtype == to {
                    return out.copy_from_slice(bytes);
                }
                for (stored, out) in bytes
                    .chunks_exact(dtype.size())
                    .zip(out.chunks_exact_mut(to.size()))
                {
                    to.encode(dtype.decode(stored), out);
                }
            }
            Self::Random { seed, mean, spread } => {
                for (index, out) in elements.zip(out.chunks_exact_mut(to.size())) {
                    to.encode(mean + spread * (uniform(seed, index as u64) - 0.5), out);
                }
            }
        }
    }
}
