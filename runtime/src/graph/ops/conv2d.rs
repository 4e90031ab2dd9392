//! What works on a grid of tokens: 2-D convolution and upsampling. A row is a pixel's channels.

use super::{Effect, Matmul, Op, Operation};
use crate::core::Result;
use crate::graph::model::{Axis, Conv2d};
use crate::graph::recorder::mismatch;
use crate::graph::{
    BufferId, Call, Cost, Matrix, Part, Record, Recorder, StepSize, Tensor, WeightBuffer,
};

/// An implicit GEMM: each row of the matmul's `x` stands for the window of rows around it.
#[derive(Clone, Debug)]
pub(crate) struct Convolution {
    pub matmul: Matmul,
    /// Of the window's side.
    pub size: usize,
    /// Pixels in a row of the grid.
    pub columns: usize,
}

/// Each pixel becomes a block of them.
#[derive(Clone, Debug)]
pub(crate) struct Upsample {
    pub x: Matrix,
    /// The block's height and width.
    pub factors: [usize; 2],
    /// Pixels in a row of the result.
    pub columns: usize,
    pub out: Matrix,
}

impl Convolution {
    /// The row of `x` that a tap of a pixel's window reads, unless that is padding.
    pub fn source(&self, pixel: usize, tap: usize) -> Option<usize> {
        let (size, columns) = (self.size, self.columns);
        let row = (pixel / columns + tap / size).checked_sub(size / 2)?;
        let column = (pixel % columns + tap % size).checked_sub(size / 2)?;
        Some(row * columns + column)
            .filter(|&source| column < columns && source < self.matmul.x.rows)
    }
}

impl Upsample {
    pub fn source(&self, pixel: usize) -> usize {
        let ([height, width], columns) = (self.factors, self.columns);
        pixel / columns / height * (columns / width) + pixel % columns / width
    }
}

impl Operation for Convolution {
    fn reads(&self) -> Vec<BufferId> {
        self.matmul.reads()
    }

    fn writes(&self) -> Vec<BufferId> {
        self.matmul.writes()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        self.matmul.cost(record, step)
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        self.matmul.calls(record)
    }
}

impl Operation for Upsample {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.x.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("upsample")]
    }
}

impl Recorder {
    /// A partial sum where the input's channels are split. Its weights are never quantised.
    #[doc(hidden)]
    pub fn conv2d(&self, x: Tensor, Conv2d { linear, size }: &Conv2d) -> Result<Tensor> {
        let (axes, (to, window)) = (self.view(x).axes, linear.weight.rows_and_columns());
        let (pixels, from) = Axis::rows_and_columns(&axes);
        if Axis::held(&window) != size * size * Axis::held(from) {
            return Err(mismatch("a convolution", from, &window[2..]));
        }
        let adds_bias = self.rank.tp_rank == 0 || !from.iter().any(|axis| axis.divided);
        let bias = linear.bias.clone().filter(|_| adds_bias).map(Part::Stored);
        let x = self.narrow_matrix(x)?;
        let (result, out) = self.allocate(&[pixels, &to].concat(), self.dtype);
        let matmul = Matmul {
            x,
            quantized: None,
            weight: self.weight_buffer(WeightBuffer::matrix([&linear.weight], self.dtype)),
            bias: bias.map(|bias| self.weight_buffer(WeightBuffer::vector(vec![bias], self.dtype))),
            batches: 1,
            out,
        };
        let columns = self.known_length(self.sample.sides(pixels[1].name)[1])?;
        self.push(Op::Convolution(Convolution {
            matmul,
            size: *size,
            columns,
        }));
        let result = self.with_partial(result, self.partial_of_sum(from, &[from, &to].concat()));
        self.tap(&linear.weight, result).map(|()| result)
    }

    #[doc(hidden)]
    pub fn upsample(&self, x: Tensor, grid: Axis) -> Result<Tensor> {
        let (mut axes, sides) = (self.view(x).axes, self.sample.sides(grid.name));
        axes[1] = grid;
        let (x, columns) = (self.matrix(x)?, self.known_length(sides[1])?);
        let (result, out) = self.allocate(&axes, self.dtype_of(x));
        let factors = [0, 1].map(|side| self.sample.factor(sides[side]));
        self.push(Op::Upsample(Upsample {
            x,
            factors,
            columns,
            out,
        }));
        Ok(result)
    }
}
