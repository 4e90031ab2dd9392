//! Recording fused regions: broadcasting by axis name becomes strides.

use super::Op;
use crate::core::{Dtype, Error, Result};
use crate::graph::kernel::{COPY, Kernel, Output};
use crate::graph::model::Axis;
use crate::graph::passes::{Link, Mix};
use crate::graph::record::{BufferId, Matrix, SlabId};
use crate::graph::recorder::{Recorder, Tensor, View, mismatch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Buffer(BufferId),
    Slab(SlabId),
    Zeros,
    /// The token ids, which only an embedding reads. Never in a [`Region`].
    Ids,
    /// Each token's position plus the view's offset, with the same use.
    Positions,
}

/// Kernels, run one after another on each row of a space of `outer` by `inner` dimensions.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub links: Vec<Link>,
    /// The sizes that number the rows.
    pub outer: Vec<usize>,
    /// The sizes that number a row's elements. Reductions run over all of them.
    pub inner: Vec<usize>,
    /// Whether a kernel has reductions. If not, a row can be cut anywhere.
    pub reduces: bool,
    pub inputs: Vec<Operand>,
    /// What gives one of the inputs, whose own storage is then zeros.
    pub mix: Option<Mix>,
    pub scalars: Vec<f32>,
    /// Each is a whole buffer.
    pub outputs: Vec<Operand>,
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
            links: Link::whole(&COPY, 1),
            outer: vec![x.rows],
            inner: vec![x.width],
            reduces: false,
            inputs: vec![rows.clone()],
            mix: None,
            scalars: Vec::new(),
            outputs: vec![rows],
        }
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

    fn new(view: &View, outer: &[Axis], inner: &[Axis]) -> Self {
        let stride =
            |axis: &Axis| position(&view.axes, axis).map_or(0, |index| view.strides[index]);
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
        let (inner, outer): (Vec<Axis>, Vec<Axis>) = space.iter().partition(|axis| match over {
            [] => !axis.numbers_rows,
            _ => position(over, axis).is_some(),
        });
        let outputs: [Tensor; N] = std::array::from_fn(|index| match kernel.outputs[index] {
            Output::Element => self.allocate(&space, self.dtype).0,
            Output::WideElement => self.allocate(&space, Dtype::F32).0,
            Output::PerRow => {
                let (statistic, _) = self.allocate(&outer, Dtype::F32);
                self.with_terms(statistic, self.terms_of_sum(&inner, &space))
            }
        });
        // Without its batch of one, a kernel serves any number of tokens.
        let outer = &outer[Axis::rows_and_columns(&outer).0.len().saturating_sub(1)..];
        let operand = |view: &View| Operand::new(view, outer, &inner);
        self.push(Op::Fused(Region {
            links: Link::whole(kernel, inputs.len()),
            outer: outer.iter().map(|axis| axis.len).collect(),
            inner: inner.iter().map(|axis| axis.len).collect(),
            reduces: !over.is_empty(),
            inputs: inputs.iter().map(operand).collect(),
            mix: None,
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
