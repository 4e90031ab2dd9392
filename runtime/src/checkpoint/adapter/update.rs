//! What an adapter adds to one weight.

use crate::checkpoint::TensorRef;

/// Adds `scale * left * right` to a weight as it is stored. A bias is one column.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    /// `[rows, rank]`
    pub left: Factor,
    /// `[rank, columns]`, or `None` for the number 1.
    pub right: Option<Factor>,
    pub scale: f32,
    /// Whether the halves of the rows change places.
    pub swaps_halves: bool,
}

/// A matrix within a tensor of floats.
#[derive(Clone, Debug)]
pub(crate) struct Factor {
    pub tensor: TensorRef,
    pub first: usize,
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl Factor {
    /// So many rows from row `first` on, where the tensor's rows are `width` long.
    pub fn rows(tensor: &TensorRef, first: usize, rows: usize, width: usize) -> Self {
        Self {
            tensor: tensor.clone(),
            first: first * width,
            shape: [rows, width],
            strides: [width, 1],
        }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Row by row.
    pub fn values(&self) -> Vec<f32> {
        let tensor = self.tensor.get();
        let dtype = tensor
            .float_type()
            .expect("it was checked as the adapter was opened");
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        let mut bytes = Vec::with_capacity(rows * columns * dtype.size());
        for start in (0..rows).map(|row| self.first + row * down) {
            for at in (0..columns).map(|column| start + column * across) {
                bytes.extend_from_slice(&tensor.bytes[at * dtype.size()..][..dtype.size()]);
            }
        }
        dtype.decode_all(&bytes)
    }
}
