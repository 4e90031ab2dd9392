//! One step of one rank, as a list of operations. Generated code writes it; back ends replay it.
//!
//! Every buffer is written once, by one operation, so a back end is free to assign memory and to
//! place a region in a neighbour's launch.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::trace::Tap;
use super::weight_buffer::{ROW_ALIGNMENT, WeightBuffer};
use crate::core::{Dtype, Error, Result, Strategy};
use crate::graph::model::{Lengths, Weight};
use crate::graph::ops::{CacheShape, Op, Pooled, Port};

/// An index into [`Record::buffers`].
pub(crate) type BufferId = usize;
/// An index into [`Record::weight_buffers`]. It is the same in every bucket.
pub(crate) type WeightId = usize;
/// An index into [`Record::caches`]. It is the same in every bucket.
pub(crate) type CacheId = usize;
/// An index into [`Record::states`]. It is the same in every bucket.
pub(crate) type StateId = usize;

/// The sizes that a record is made for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    pub entry: Entry,
    /// In each group of ranks. For a dense model 1, or an encoder's sequences, up to a power of two.
    pub tokens: usize,
    /// How many rows reach the head; `None` when all do.
    pub logit_rows: Option<usize>,
    /// Whether sampling needs a whole row of logits on one rank.
    pub gathers: bool,
    /// Whether to keep [`Record::taps`].
    pub traced: bool,
    /// Whether attention hides the keys that pad a sequence.
    pub is_padded: bool,
    /// If not 0, latent attention expands this many of the step's pages, which are all of them.
    pub gathered_pages: usize,
    /// Of a dense model's token axes.
    pub lengths: Lengths,
    /// What an encoder gives in place of a row for each token.
    pub pooled: Option<Pooled>,
}

/// Which part of a model a step runs: an index into the entries of its preset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Entry(pub usize);

impl Entry {
    /// Of a language model.
    pub const DRAFT: Self = Self(1);
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    /// Operations on no rows are left out.
    pub ops: Vec<Op>,
    pub buffers: Vec<Buffer>,
    pub weight_buffers: Vec<WeightBuffer>,
    /// The weights that read an embedding's table, whose weight buffer they may share.
    pub tied: Vec<Weight>,
    pub caches: Vec<CacheShape>,
    /// How many f32 each convolution and scan keeps for a sequence.
    pub states: Vec<usize>,
    /// The width of a row that is kept for a draft, if the rank drafts.
    pub kept_width: Option<usize>,
    /// Only the last stage has them.
    pub logits: Option<Logits>,
    /// A dense model's inputs, on the first stage.
    pub inputs: Vec<Port>,
    /// Its results, dense and in f32. The last is the one that the entry declares.
    pub outputs: Vec<Port>,
    pub taps: Vec<Tap>,
    /// The stage's iterations of the `@pipeline` loops, counted through them all.
    pub layers: Option<Range<usize>>,
    /// Token ids must be below this; `None` on a rank that embeds none.
    pub vocabulary: Option<usize>,
    /// Positions must be below this, where their embedding or their rotation has an end.
    pub context: Option<usize>,
    /// With LongRoPE, the longest sequence that has the short factors.
    pub short_context: Option<usize>,
    /// The `.model` line that is being recorded.
    pub line: &'static str,
}

/// A rank's shard of the vocabulary, for each logit row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Logits {
    /// Dense, and in f32.
    pub rows: Matrix,
    pub first_id: usize,
    /// Whether other ranks hold other runs.
    pub split: bool,
    /// Over all ranks. `None` for hidden states, and for the result of a block that runs by itself.
    pub vocabulary: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub len: usize,
    pub dtype: Dtype,
    /// Whether it is written under `@overlap`.
    pub overlaps: bool,
    /// Of the `@tune` that it is written under.
    pub strategy: Option<Strategy>,
    /// [`Record::line`], when it was allocated.
    pub line: &'static str,
}

impl Buffer {
    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }
}

/// Rows in a buffer. All counts are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrix {
    pub buffer: BufferId,
    pub offset: usize,
    pub rows: usize,
    pub width: usize,
    /// From one row to the next.
    pub pitch: usize,
}

impl Logits {
    /// Whether this tp rank reports them. Of ranks that hold the same, the first does.
    pub fn are_reported_by(&self, tp_rank: usize) -> bool {
        self.split || tp_rank == 0
    }
}

impl Matrix {
    pub fn elements(self) -> usize {
        self.rows * self.width
    }

    /// Whether its rows start and end where tensor cores can.
    pub fn is_aligned(self) -> bool {
        [self.offset, self.width, self.pitch]
            .iter()
            .all(|count| count % ROW_ALIGNMENT == 0)
    }

    /// The elements of a matrix without gaps, as one row.
    pub fn flat(self) -> Self {
        Self {
            rows: 1,
            width: self.elements(),
            pitch: self.elements(),
            ..self
        }
    }
}

impl Record {
    /// A sampled id is embedded in the next step, and the host lays logits out by the embedding's size.
    pub fn check_logits(&self) -> Result<()> {
        match (
            self.logits.and_then(|logits| logits.vocabulary),
            self.vocabulary,
        ) {
            (Some(logits), Some(ids)) if logits != ids => Err(Error::Model(format!(
                "the model gives {logits} logits for each token, but embeds {ids} token ids"
            ))),
            _ => Ok(()),
        }
    }

    /// Of one sequence.
    pub fn state_bytes(&self) -> usize {
        let bytes = self
            .states
            .iter()
            .map(|len| len.saturating_mul(size_of::<f32>()));
        bytes.fold(0, usize::saturating_add)
    }

    /// What the host reads after the step.
    pub fn results(&self) -> impl Iterator<Item = Matrix> {
        let logits = self.logits.iter().map(|logits| logits.rows);
        let result = self.outputs.iter().map(|result| result.rows);
        logits
            .chain(result)
            .chain(self.taps.iter().map(|tap| tap.rows))
    }

    /// How many operations read each buffer. The host counts as one more.
    pub fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.buffers.len()];
        for op in &self.ops {
            let mut reads = op.reads();
            reads.sort_unstable();
            reads.dedup();
            reads.into_iter().for_each(|buffer| readers[buffer] += 1);
        }
        self.results()
            .for_each(|result| readers[result.buffer] += 1);
        readers
    }

    /// A new dense buffer.
    pub fn allocate(&mut self, rows: usize, width: usize, dtype: Dtype) -> Matrix {
        let len = rows * width;
        self.buffers.push(Buffer {
            len,
            dtype,
            overlaps: false,
            strategy: None,
            line: self.line,
        });
        Matrix {
            buffer: self.buffers.len() - 1,
            offset: 0,
            rows,
            width,
            pitch: width,
        }
    }

    /// A buffer as one row.
    pub fn whole(&self, buffer: BufferId) -> Matrix {
        let width = self.buffers[buffer].len;
        Matrix {
            buffer,
            offset: 0,
            rows: 1,
            width,
            pitch: width,
        }
    }

    /// Whether the rows are all of their buffer.
    pub fn is_whole(&self, matrix: Matrix) -> bool {
        matrix.elements() == self.buffers[matrix.buffer].len
    }

    pub fn bytes(&self, matrix: Matrix) -> usize {
        matrix.elements() * self.dtype(matrix).size()
    }

    pub fn dtype(&self, matrix: Matrix) -> Dtype {
        self.buffers[matrix.buffer].dtype
    }
}
