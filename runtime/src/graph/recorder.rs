//! The recorder's state: tensors as views of buffers, and the entry's inputs and outputs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::hidden_states::BeforeMatmul;
use super::kernel::{COPY, WIDE_COPY};
use super::partial_sums::PartialSum;
use super::record::{Bucket, Buffer, BufferId, Logits, Matrix, Record, StateId, WeightId};
use super::weight_buffer::WeightBuffer;
use crate::core::mapping::Rank;
use crate::core::{Dtype, Error, Result, Role, Strategy};
use crate::graph::model::{Axis, Tokens, Weight, missing};
use crate::graph::ops::{Arrange, Crossing, Matmul, Op, RopeTables, Storage, Within};
use crate::graph::passes::{Context, run_passes};
use crate::graph::quantization::Quantization;

use super::ops::{PackingFact, TokenFact};
use super::{CacheId, Score};

pub(crate) const TOKENS: &str = "tokens";

/// A value in a record. It holds no data.
#[derive(Clone, Copy, Debug)]
pub struct Tensor(usize);

/// Where a tensor's elements lie.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct View {
    pub storage: Storage,
    pub offset: usize,
    pub axes: Vec<Axis>,
    pub strides: Vec<usize>,
    pub partial: PartialSum,
}

impl View {
    pub fn dense(storage: Storage, axes: &[Axis]) -> Self {
        let strides = (1..=axes.len())
            .map(|after| Axis::held(&axes[after..]))
            .collect();
        Self {
            storage,
            offset: 0,
            axes: axes.to_vec(),
            strides,
            partial: PartialSum::Complete,
        }
    }

    /// 0 for an axis that it lacks.
    pub fn stride(&self, axis: &Axis) -> usize {
        let place = self.axes.iter().position(|own| own.name == axis.name);
        place.map_or(0, |place| self.strides[place])
    }

    /// The view as rows, if each is contiguous. Of several axes that number rows, the first is a
    /// batch of one.
    pub fn as_matrix(&self) -> Option<Matrix> {
        let buffer = self.storage.buffer()?;
        let (rows, rest) = matrix_axes(&self.axes);
        let (outer, inner) = self.strides.split_at(rows.len());
        (inner == Self::dense(self.storage, rest).strides).then(|| Matrix {
            buffer,
            offset: self.offset,
            rows: Axis::held(rows),
            width: Axis::held(rest),
            pitch: outer.last().copied().unwrap_or(1),
        })
    }
}

/// The axes of a matrix's rows and of its columns. If none numbers rows, the first serves.
pub(super) fn matrix_axes(axes: &[Axis]) -> (&[Axis], &[Axis]) {
    let (rows, _) = Axis::rows_and_columns(axes);
    axes.split_at(rows.len().max(1).min(axes.len()))
}

/// What a generated `forward` calls. It notes each call, and computes nothing.
pub struct Recorder {
    pub(super) rank: Rank,
    pub(super) dtype: Dtype,
    pub(super) quantization: Arc<Quantization>,
    pub(super) bucket: Bucket,
    /// Whether drafts follow the rank's steps.
    pub(super) drafts: bool,
    pub(super) role: Arc<Role>,
    pub(super) last_matmul: Cell<Option<BeforeMatmul>>,
    pub(crate) sample: Tokens,
    /// For printing the record before all passes have run.
    pub(super) last_pass: Option<&'static str>,
    pub(super) within: Option<Within>,
    pub(super) crossing: Cell<Crossing>,
    /// The cosines and sines that have been worked out for rotary positions.
    pub(super) rope_tables: RefCell<Vec<RopeTables>>,
    /// Those that have been asked for.
    pub(super) token_facts: RefCell<Vec<(TokenFact, Tensor)>>,
    pub(super) packing_facts: RefCell<Vec<(PackingFact, Tensor)>>,
    /// The keys and values that have been cached as they are.
    pub(super) cached: RefCell<Vec<([View; 2], CacheId)>>,
    /// What each [`Storage::Score`] stands for.
    pub(super) scores: RefCell<Vec<Score>>,
    pub(super) record: Rc<RefCell<Record>>,
    /// The indices of the sends and receives whose values cross in pieces.
    pub(super) scattered: RefCell<Vec<usize>>,
    /// The sums of matmuls whose layers were all-reduced together.
    pub(super) reduced: RefCell<HashMap<BufferId, BufferId>>,
    pub(super) views: Rc<RefCell<Vec<View>>>,
    pub(super) weight_ids: Rc<RefCell<HashMap<WeightBuffer, WeightId>>>,
}

impl Recorder {
    pub(crate) fn new(
        rank: Rank,
        dtype: Dtype,
        quantization: Arc<Quantization>,
        bucket: Bucket,
        drafts: bool,
    ) -> Self {
        Self {
            rank,
            dtype,
            quantization,
            bucket,
            drafts,
            role: Arc::default(),
            last_matmul: Cell::default(),
            sample: Tokens::default(),
            last_pass: None,
            within: None,
            crossing: Cell::default(),
            rope_tables: RefCell::default(),
            token_facts: RefCell::default(),
            packing_facts: RefCell::default(),
            cached: RefCell::default(),
            scores: RefCell::default(),
            record: Rc::default(),
            scattered: RefCell::default(),
            reduced: RefCell::default(),
            views: Rc::default(),
            weight_ids: Rc::default(),
        }
    }

    /// A recorder that adds to the same record.
    pub(super) fn alias(&self) -> Self {
        Self {
            record: self.record.clone(),
            views: self.views.clone(),
            weight_ids: self.weight_ids.clone(),
            ..Self::new(
                self.rank.clone(),
                self.dtype,
                self.quantization.clone(),
                self.bucket,
                self.drafts,
            )
        }
    }

    /// Takes what has been recorded.
    pub(crate) fn finish(&self) -> Record {
        let mut record = self.record.take();
        self.reduced.take();
        self.rope_tables.take();
        self.token_facts.take();
        self.packing_facts.take();
        self.cached.take();
        let context = Context {
            rank: &self.rank,
            bucket: self.bucket,
            dtype: self.dtype,
            quantization: &self.quantization,
            scattered: &self.scattered.take(),
        };
        run_passes(&mut record, &context, self.last_pass);
        record
    }

    /// Goes on with another entry, which adds to the weight buffers, caches and states of the `finished` one.
    pub(crate) fn follow(&self, finished: &Record) {
        let record = &mut *self.record.borrow_mut();
        record.tied.clone_from(&finished.tied);
        (record.weight_buffers, record.caches) =
            (finished.weight_buffers.clone(), finished.caches.clone());
        record.states.clone_from(&finished.states);
    }

    /// Names the `.model` line of the calls that follow, for a profile.
    #[doc(hidden)]
    pub fn line(&self, line: &'static str) {
        self.record.borrow_mut().line = line;
    }

    /// Asks for what `calls` records to run beside the other calls of an `@overlap`.
    #[doc(hidden)]
    pub fn overlapping<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.marking(calls, |buffer| buffer.overlaps = true)
    }

    /// Gives a strategy to what `calls` records, unless a `@tune` inside it has.
    #[doc(hidden)]
    pub fn tuned<T>(&self, strategy: Strategy, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.marking(calls, |buffer| {
            buffer.strategy = buffer.strategy.or(Some(strategy))
        })
    }

    fn marking<T>(
        &self,
        calls: impl FnOnce() -> Result<T>,
        mark: impl Fn(&mut Buffer),
    ) -> Result<T> {
        let first = self.record.borrow().buffers.len();
        let result = calls()?;
        self.record.borrow_mut().buffers[first..]
            .iter_mut()
            .for_each(mark);
        Ok(result)
    }

    /// The packed tokens of this step's sequences.
    pub fn tokens(&self) -> Axis {
        Axis::of_rows(TOKENS, self.bucket.tokens)
    }

    #[doc(hidden)]
    pub fn input(&self, name: &str) -> Result<Tensor> {
        match name {
            "ids" => Ok(self.tensor(View::dense(Storage::Ids, &[self.tokens()]))),
            _ => Err(missing(name)),
        }
    }

    /// Logits that are `[tokens, axis]` may be split along that axis.
    #[doc(hidden)]
    pub fn output(&self, name: &str, tensor: Tensor) -> Result<()> {
        if name != "logits" {
            return Err(missing(name));
        }
        if self.role.is_headless {
            return self.output_hidden_states();
        }
        let mut rows = match self
            .view(tensor)
            .as_matrix()
            .filter(|&logits| self.widen(logits))
        {
            Some(logits) => logits,
            None => self.matrix(self.copy(tensor, Dtype::F32)?)?,
        };
        let mut split = match self.view(tensor).axes[..] {
            [_, ids] if ids.dealt => Some(ids),
            _ => None,
        };
        if let Some(ids) = split.take_if(|_| self.bucket.gathers) {
            rows = self.gather_columns(rows, &[ids]);
        }
        self.record.borrow_mut().logits = Some(Logits {
            rows,
            first_id: split.map_or(0, |ids| ids.start),
            split: split.is_some(),
            vocabulary: self.view(tensor).axes.last().map(|ids| ids.whole),
        });
        Ok(())
    }

    pub fn weight(&self, weight: &Weight) -> Tensor {
        let dtype = if weight.wide { Dtype::F32 } else { self.dtype };
        let weight_buffer = self.weight_buffer(WeightBuffer::dense(weight, dtype));
        self.tensor(View::dense(
            Storage::Weight(weight_buffer),
            &weight.shape.concat(),
        ))
    }

    /// Zeros that take no memory and no launch.
    pub fn zeros_like(&self, tensor: Tensor) -> Tensor {
        self.zero_view(&self.view(tensor).axes)
    }

    #[doc(hidden)]
    pub fn zeros(&self, axes: &[Axis]) -> Result<Tensor> {
        Ok(self.zero_view(&self.packed(axes)))
    }

    pub(super) fn zero_view(&self, axes: &[Axis]) -> Tensor {
        self.tensor(View {
            strides: vec![0; axes.len()],
            ..View::dense(Storage::Zeros, axes)
        })
    }

    /// The same values under other names for the axes of a row.
    #[doc(hidden)]
    pub fn relabel(&self, tensor: Tensor, axes: &[Axis]) -> Result<Tensor> {
        let mut view = self.view(tensor);
        let kept = Axis::rows_and_columns(&view.axes).0.len();
        let old = view.axes.split_off(kept);
        if !old
            .iter()
            .map(|axis| axis.len)
            .eq(axes.iter().map(|axis| axis.len))
        {
            return Err(mismatch("renaming", &old, axes));
        }
        view.axes.extend(axes);
        Ok(self.tensor(view))
    }

    pub(super) fn view(&self, tensor: Tensor) -> View {
        self.views.borrow()[tensor.0].clone()
    }

    pub(super) fn tensor(&self, view: View) -> Tensor {
        let mut views = self.views.borrow_mut();
        views.push(view);
        Tensor(views.len() - 1)
    }

    pub(super) fn weight_buffer(&self, weight_buffer: WeightBuffer) -> WeightId {
        let tied = weight_buffer
            .weights()
            .filter(|it| !it.untied_names.is_empty());
        self.record.borrow_mut().tied.extend(tied.cloned());
        *self
            .weight_ids
            .borrow_mut()
            .entry(weight_buffer)
            .or_insert_with_key(|weight_buffer| {
                let weight_buffers = &mut self.record.borrow_mut().weight_buffers;
                weight_buffers.push(weight_buffer.clone());
                weight_buffers.len() - 1
            })
    }

    /// A new dense buffer, as a tensor and as rows.
    pub(super) fn allocate(&self, axes: &[Axis], dtype: Dtype) -> (Tensor, Matrix) {
        let (rows, rest) = matrix_axes(axes);
        let (rows, width) = (Axis::held(rows), Axis::held(rest));
        let matrix = self.new_matrix(rows, width, dtype);
        (self.dense(matrix, axes), matrix)
    }

    pub(super) fn new_matrix(&self, rows: usize, width: usize, dtype: Dtype) -> Matrix {
        self.record.borrow_mut().allocate(rows, width, dtype)
    }

    /// A whole buffer as a tensor.
    pub(super) fn dense(&self, matrix: Matrix, axes: &[Axis]) -> Tensor {
        self.tensor(View::dense(Storage::Buffer(matrix.buffer), axes))
    }

    /// Rows of `width`, with each piece at its column and zeros elsewhere.
    pub(super) fn arrange(&self, pieces: Vec<(usize, Matrix)>, width: usize) -> Matrix {
        let (rows, dtype) = (pieces[0].1.rows, self.dtype_of(pieces[0].1));
        let out = self.new_matrix(rows, width, dtype);
        self.push(Op::Arrange(Arrange { pieces, out }));
        out
    }

    pub(super) fn push(&self, op: Op) {
        let record = &mut *self.record.borrow_mut();
        if op
            .writes()
            .iter()
            .all(|&buffer| record.buffers[buffer].len > 0)
        {
            record.ops.push(op);
        }
    }

    /// Room for so many f32 in the recurrent state of each sequence.
    pub(super) fn new_state(&self, len: usize) -> StateId {
        let states = &mut self.record.borrow_mut().states;
        states.push(len);
        states.len() - 1
    }

    pub(super) fn dtype_of(&self, matrix: Matrix) -> Dtype {
        self.record.borrow().dtype(matrix)
    }

    pub(super) fn dtype_of_tensor(&self, tensor: Tensor) -> Dtype {
        let record = self.record.borrow();
        match self.view(tensor).storage {
            Storage::Buffer(buffer) => record.buffers[buffer].dtype,
            Storage::Weight(weight_buffer) => record.weight_buffers[weight_buffer].dtype,
            Storage::Zeros | Storage::Ids | Storage::Positions => self.dtype,
            Storage::Score(_) => Dtype::F32,
        }
    }

    /// The tensor as rows, copied if it does not lie that way.
    pub(super) fn matrix(&self, tensor: Tensor) -> Result<Matrix> {
        match self.view(tensor).as_matrix() {
            Some(matrix) => Ok(matrix),
            None if matches!(self.view(tensor).storage, Storage::Score(_)) => Err(Error::Model(
                "a score function's weights must be split as its queries are".into(),
            )),
            None => self.matrix(self.copy(tensor, self.dtype_of_tensor(tensor))?),
        }
    }

    /// The tensor as rows with no gaps between them.
    pub(super) fn flat_matrix(&self, tensor: Tensor) -> Result<Matrix> {
        Ok(self.without_gaps(self.matrix(tensor)?))
    }

    pub(super) fn without_gaps(&self, matrix: Matrix) -> Matrix {
        match matrix.pitch == matrix.width {
            true => matrix,
            false => self.arrange(vec![(0, matrix)], matrix.width),
        }
    }

    /// The tensor as rows of the run's type.
    pub(super) fn narrow_matrix(&self, tensor: Tensor) -> Result<Matrix> {
        match self.dtype_of_tensor(tensor) == self.dtype {
            true => self.matrix(tensor),
            false => self.matrix(self.copy(tensor, self.dtype)?),
        }
    }

    /// The same values in a dense buffer of the run's type or of f32.
    pub(super) fn copy(&self, tensor: Tensor, dtype: Dtype) -> Result<Tensor> {
        let kernel = if dtype == self.dtype {
            &COPY
        } else {
            &WIDE_COPY
        };
        let [copy] = self.fused(kernel, &[], &[tensor], &[])?;
        Ok(copy)
    }

    /// Has the last matmul write `result` in f32, which spares a rounding and a copy.
    pub(super) fn widen(&self, result: Matrix) -> bool {
        let Record { ops, buffers, .. } = &mut *self.record.borrow_mut();
        // A bias has the run's type, and cuBLASLt adds it only to a result of the same.
        let widens = matches!(
            ops.last(),
            Some(Op::Matmul(Matmul { out, bias: None, .. })) if *out == result
        );
        if widens {
            buffers[result.buffer].dtype = Dtype::F32;
        }
        widens
    }
}

/// Sizes that the compiler could not compare, since they come from the config.
pub(super) fn mismatch(what: &str, left: &[Axis], right: &[Axis]) -> Error {
    let [left, right] = [left, right].map(|axes| {
        Vec::from_iter(
            axes.iter()
                .map(|axis| format!("{}: {}", axis.name, axis.len)),
        )
        .join(", ")
    });
    Error::Model(format!("{what} needs [{left}] to match [{right}]"))
}
