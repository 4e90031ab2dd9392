//! Fused regions of pointwise and row operations. Broadcasting by axis name becomes strides.

use super::combine::Combine;
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;
use crate::graph::recorder::{View, mismatch};
use crate::graph::{
    BufferId, COPY, Call, Cost, Kernel, Matrix, Output, Record, Recorder, StepSize, Tensor,
    WeightId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Buffer(BufferId),
    Weight(WeightId),
    Zeros,
    /// The token ids, which only an embedding reads. Never in a [`Region`].
    Ids,
    /// Each token's position plus the view's offset, with the same use.
    Positions,
    /// A value within an attention's score function, which is never stored.
    Score(usize),
}

/// Kernels, run one after another on each row of a space of `outer` by `inner` dimensions.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub stages: Vec<FusedStage>,
    /// The sizes that number the rows.
    pub outer: Vec<usize>,
    /// The sizes that number a row's elements. Reductions run over all of them.
    pub inner: Vec<usize>,
    /// Whether a kernel has reductions. If not, a row can be cut anywhere.
    pub reduces: bool,
    pub inputs: Vec<Operand>,
    /// What gives one of the inputs, whose own storage is then zeros.
    pub combine: Option<Combine>,
    pub scalars: Vec<f32>,
    /// Each is a whole buffer.
    pub outputs: Vec<Operand>,
}

/// One of a region's kernels, and the region's operands that its own stand for.
#[derive(Clone, Debug)]
pub(crate) struct FusedStage {
    pub kernel: &'static Kernel,
    pub inputs: Vec<usize>,
    pub first_scalar: usize,
    /// For each result, the output that stores it, if anything outside the region reads it.
    pub stored: Vec<Option<usize>>,
    /// For each result, the input that it becomes for later stages. That input's storage is zeros.
    pub carried: Vec<Option<usize>>,
}

impl FusedStage {
    /// The only stage of a region.
    pub fn whole(kernel: &'static Kernel, inputs: usize) -> Vec<Self> {
        vec![Self {
            kernel,
            inputs: (0..inputs).collect(),
            first_scalar: 0,
            stored: (0..kernel.outputs.len()).map(Some).collect(),
            carried: vec![None; kernel.outputs.len()],
        }]
    }
}

/// A tensor in a region's space. A stride of 0 broadcasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub storage: Storage,
    pub offset: usize,
    pub outer_strides: Vec<usize>,
    pub inner_strides: Vec<usize>,
}

impl Region {
    /// A region that writes the rows to where they are, for a launch that sends them elsewhere.
    pub fn copy_of(x: Matrix) -> Self {
        let rows = Operand {
            storage: Storage::Buffer(x.buffer),
            offset: x.offset,
            outer_strides: vec![x.pitch],
            inner_strides: vec![1],
        };
        Self {
            stages: FusedStage::whole(&COPY, 1),
            outer: vec![x.rows],
            inner: vec![x.width],
            reduces: false,
            inputs: vec![rows.clone()],
            combine: None,
            scalars: Vec::new(),
            outputs: vec![rows],
        }
    }

    /// What each output holds.
    pub fn output_kinds(&self) -> impl Iterator<Item = Output> {
        let results = self
            .stages
            .iter()
            .flat_map(|stage| stage.stored.iter().zip(stage.kernel.outputs));
        results.filter_map(|(stored, &kind)| stored.and(Some(kind)))
    }

    /// Whether the model has asked that it be fused with nothing else.
    pub fn stays_apart(&self) -> bool {
        self.stages.iter().any(|stage| stage.kernel.stays_apart)
    }

    pub fn output_in(&self, buffer: BufferId) -> Option<usize> {
        self.outputs
            .iter()
            .position(|output| output.buffer() == Some(buffer))
    }

    pub fn rows(&self) -> usize {
        self.outer.iter().product()
    }

    pub fn width(&self) -> usize {
        self.inner.iter().product()
    }

    /// Whether the elements of each of the operand's rows lie next to each other, in order.
    pub fn is_contiguous(&self, operand: &Operand) -> bool {
        let mut dimensions = operand.inner_strides.iter().zip(&self.inner).enumerate();
        dimensions.all(|(index, (&stride, &size))| {
            size == 1 || stride == self.inner[index + 1..].iter().product::<usize>()
        })
    }

    /// Whether the operand's rows are those of the matrix, or equal parts of them.
    pub fn lies_in_rows(&self, operand: &Operand, matrix: Matrix) -> bool {
        self.outer == [matrix.rows]
            && operand.outer_strides == [matrix.pitch]
            && self.is_contiguous(operand)
    }
}

impl Operation for Region {
    fn reads(&self) -> Vec<BufferId> {
        let combined = self.combine.iter().flat_map(Combine::reads);
        let inputs = self.inputs.iter().filter_map(Operand::buffer);
        inputs.chain(combined).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        self.outputs.iter().filter_map(Operand::buffer).collect()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        let weights = self.inputs.iter().filter_map(|input| match input.storage {
            Storage::Weight(id) => Some((id, 1.0)),
            _ => None,
        });
        Cost {
            weights: weights.collect(),
            ..Cost::default()
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        let stages = self.stages.iter().filter(|_| !self.only_combines());
        let stages = stages.map(|stage| Call::Region {
            name: stage.kernel.name,
            origin: stage.kernel.origin,
        });
        let combine = self.combine.map(|_| Call::named("mix"));
        combine.into_iter().chain(stages).collect()
    }
}

impl Storage {
    pub fn buffer(&self) -> Option<BufferId> {
        match *self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }
}

impl Operand {
    pub fn buffer(&self) -> Option<BufferId> {
        self.storage.buffer()
    }

    pub(in crate::graph) fn new(view: &View, outer: &[Axis], inner: &[Axis]) -> Self {
        let stride = |axis: &Axis| view.stride(axis);
        Self {
            storage: view.storage,
            offset: view.offset,
            outer_strides: outer.iter().map(stride).collect(),
            inner_strides: inner.iter().map(stride).collect(),
        }
    }
}

impl Recorder {
    /// Runs a generated kernel whose reductions, if it has any, are `over` these axes.
    #[doc(hidden)]
    pub fn fused<const N: usize>(
        &self,
        kernel: &'static Kernel,
        over: &[Axis],
        inputs: &[Tensor],
        scalars: &[f32],
    ) -> Result<[Tensor; N]> {
        let inputs = self.alike_in_rows(inputs)?;
        let inputs: Vec<View> = inputs.iter().map(|&input| self.view(input)).collect();
        if inputs
            .iter()
            .any(|input| matches!(input.storage, Storage::Ids | Storage::Positions))
        {
            return Err(Error::Model(format!(
                "{}: token ids and positions are not numbers",
                kernel.origin
            )));
        }
        let space = self.space(kernel, &inputs)?;
        if inputs
            .iter()
            .any(|input| matches!(input.storage, Storage::Score(_)))
        {
            return self.score_maths(kernel, &space, &inputs, scalars);
        }
        if over.is_empty()
            && let Some(constants) = self.fold(kernel, &space, &inputs, scalars)
        {
            return Ok(constants);
        }
        let (inner, outer): (Vec<Axis>, Vec<Axis>) = space.iter().partition(|axis| match over {
            [] => !axis.numbers_rows,
            _ => position(over, axis).is_some(),
        });
        let outputs: [Tensor; N] = std::array::from_fn(|index| match kernel.outputs[index] {
            Output::Element => self.allocate(&space, self.dtype).0,
            Output::WideElement => self.allocate(&space, Dtype::F32).0,
            Output::PerRow => {
                let (statistic, _) = self.allocate(&outer, Dtype::F32);
                self.with_partial(statistic, self.partial_of_sum(&inner, &space))
            }
        });
        // Without its batch of one, a kernel serves any number of tokens.
        let outer = &outer[Axis::rows_and_columns(&outer).0.len().saturating_sub(1)..];
        let operand = |view: &View| Operand::new(view, outer, &inner);
        self.push(Op::Fused(Region {
            stages: FusedStage::whole(kernel, inputs.len()),
            outer: outer.iter().map(|axis| axis.len).collect(),
            inner: inner.iter().map(|axis| axis.len).collect(),
            reduces: !over.is_empty(),
            inputs: inputs.iter().map(operand).collect(),
            combine: None,
            scalars: scalars.to_vec(),
            outputs: outputs
                .iter()
                .map(|&output| operand(&self.view(output)))
                .collect(),
        }));
        Ok(outputs)
    }

    /// [`Self::fused`], with a first input that is a partial sum.
    #[doc(hidden)]
    pub fn reduce_fused<const N: usize>(
        &self,
        kernel: &'static Kernel,
        over: &[Axis],
        inputs: &[Tensor],
        scalars: &[f32],
    ) -> Result<[Tensor; N]> {
        let mut inputs = inputs.to_vec();
        inputs[0] = self.all_reduce(inputs[0])?;
        self.fused(kernel, over, &inputs, scalars)
    }

    /// The axes of the first input with the most, then the others as they appear; rows first.
    fn space(&self, kernel: &Kernel, inputs: &[View]) -> Result<Vec<Axis>> {
        let widest = inputs
            .iter()
            .rev()
            .max_by_key(|input| Axis::rows_and_columns(&input.axes).1.len());
        let mut space = Vec::new();
        for input in widest.into_iter().chain(inputs) {
            for axis in &input.axes {
                match position(&space, axis) {
                    None => space.push(*axis),
                    Some(index) if space[index].len == axis.len => {}
                    Some(_) => return Err(mismatch(kernel.origin, &input.axes, &space)),
                }
            }
        }
        space.sort_by_key(|axis| (!axis.numbers_rows, axis.name != self.tokens().name));
        Ok(space)
    }
}

fn position(axes: &[Axis], wanted: &Axis) -> Option<usize> {
    axes.iter().position(|axis| axis.name == wanted.name)
}
