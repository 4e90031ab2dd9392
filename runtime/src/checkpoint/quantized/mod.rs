//! A quantised tensor as it is stored: its codes, and the tensors that hold its scales and zero points.

mod cache_scale;
mod containers;
mod fields;

use safetensors::Dtype as Stored;

use self::fields::Fields;
use super::Checkpoint;
use super::scheme::{Container, LayerScheme};
use super::tensors::StoredTensor;
use crate::core::{Error, FP8, Result};

/// The endings of the tensors that hold a weight's codes, and what its own name has in their place.
pub(super) const CODE_ENDINGS: [(&str, &str); 3] = [
    (".qweight", ".weight"),
    (".weight_packed", ".weight"),
    ("_blocks", ""),
];

/// Rows are counted through all its matrices, and its blocks run along its columns.
#[derive(Clone)]
pub(crate) struct QuantizedTensor<'a> {
    pub scheme: LayerScheme,
    /// Of the weight that it stands for.
    pub shape: Vec<usize>,
    pub grid: Grid,
    codes: Fields<'a>,
    block_scales: Option<BlockScales<'a>>,
    zero_points: Option<(StoredTensor<'a>, Fields<'a>)>,
    /// The group of each column, if those are not runs of neighbours.
    pub groups: Option<Vec<u32>>,
    /// Each for an equal run of the rows.
    row_scales: Vec<f32>,
    pub input_scale: Option<f32>,
    /// Of the tensors beside the codes.
    pub companions: Vec<String>,
}

/// The size of each matrix of a quantised tensor.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub height: usize,
    pub length: usize,
    /// Whether the weight's own matrices are the transposes of these.
    pub is_swapped: bool,
}

impl Grid {
    /// The row and the column of one of the weight's elements.
    pub fn locate(self, element: usize) -> (usize, usize) {
        let Self { height, length, .. } = self;
        match self.is_swapped {
            true => (
                element / (height * length) * height + element % height,
                element / height % length,
            ),
            false => (element / length, element % length),
        }
    }
}

#[derive(Clone, Copy)]
struct BlockScales<'a> {
    tensor: StoredTensor<'a>,
    /// From one row of blocks to the next, and from one block in it to the next.
    strides: [usize; 2],
}

impl BlockScales<'_> {
    fn at(&self, index: usize) -> f32 {
        let bytes = self.tensor.bytes;
        match self.tensor.float_type() {
            Some(dtype) => dtype.decode(&bytes[index * dtype.size()..]),
            None if self.tensor.dtype == Stored::F8_E4M3 => FP8.decode(bytes[index]),
            None if bytes[index] == u8::MAX => f32::NAN,
            None => f32::from_bits((u32::from(bytes[index]) << 23).max(1 << 22)),
        }
    }
}

impl Checkpoint {
    /// `None` unless the tensor holds the codes of one of the checkpoint's formats. The model may expect the weight
    /// to be `transposed`, with its inputs first.
    pub(crate) fn quantized<'a>(
        &'a self,
        name: &str,
        tensor: StoredTensor<'a>,
        transposed: bool,
    ) -> Result<Option<QuantizedTensor<'a>>> {
        let schemes = self
            .scheme()
            .into_iter()
            .flat_map(|scheme| scheme.candidates(name));
        let mut attempts = schemes
            .filter(|&scheme| containers::holds(scheme, tensor))
            .map(|scheme| containers::read(self, scheme, (name, tensor), transposed));
        match attempts.next() {
            Some(Err(first)) => attempts.find_map(Result::ok).map(Some).ok_or(first),
            first => first.transpose(),
        }
    }

    /// AWQ divides the activations of some architectures by scales of their own, which no model here does.
    pub(super) fn refuse_activation_scales(&self) -> Result<()> {
        let is_awq = |layer: LayerScheme| layer.container == Container::Awq;
        if !self
            .scheme()
            .is_some_and(|scheme| scheme.candidates("").any(is_awq))
        {
            return Ok(());
        }
        let layers = self
            .tensor_names()
            .filter_map(|name| name.strip_suffix(".scales"));
        let weightless = layers.filter(|layer| self.tensor(&format!("{layer}.weight")).is_none());
        let mut scales = weightless.filter_map(|layer| self.tensor(&format!("{layer}.scales")));
        match scales
            .find(|scales| scales.shape.len() == 1 && scales.values().iter().any(|&it| it != 1.0))
        {
            Some(StoredTensor { file, name, .. }) => Err(Error::file(
                file,
                format!("`{name}` is AWQ's scaling of an activation, which is not implemented"),
            )),
            None => Ok(()),
        }
    }
}

impl QuantizedTensor<'_> {
    /// The codes from an element on, for a format whose bytes lie in the weight's order.
    pub fn bytes_from(&self, element: usize) -> &[u8] {
        &self.codes.bytes[element..]
    }

    /// What [`Self::codes`] knows a column by.
    pub fn place_of(&self, column: usize) -> usize {
        self.codes.column.of(column)
    }

    pub fn codes(&self, row: usize, places: &[usize], out: &mut [u8]) {
        let first = self.codes.row.of(row);
        for (out, place) in out.iter_mut().zip(places) {
            *out = self.codes.at(first + place);
        }
    }

    pub fn block_scale(&self, row: usize, group: usize) -> f32 {
        let (height, rows) = (self.grid.height, self.scheme.format.block_rows());
        let row = match rows {
            1 => row,
            _ => row / height * height.div_ceil(rows) + row % height / rows,
        };
        let scale =
            |scales: BlockScales| scales.at(row * scales.strides[0] + group * scales.strides[1]);
        self.block_scales.map_or(1.0, scale)
    }

    pub fn zero_point(&self, row: usize, group: usize) -> u8 {
        let Some((_, fields)) = &self.zero_points else {
            return self.scheme.format.middle();
        };
        match self.scheme.container {
            Container::Gptq { is_v1: true } => fields.plus_one(row, group),
            _ => fields.get(row, group),
        }
    }

    pub fn row_scale(&self, row: usize) -> f32 {
        let rows = self.shape.iter().product::<usize>() / self.grid.length;
        self.row_scales[row / (rows / self.row_scales.len())]
    }

    /// Reads all its block scales and zero points, and refuses any that the format cannot have.
    pub fn check(&self) -> Result<()> {
        if let Some(scales @ BlockScales { tensor, .. }) = self.block_scales {
            let mut values = (0..tensor.shape.iter().product()).map(|index| scales.at(index));
            if let Some(value) = values.find(|value| !value.is_finite()) {
                return Err(Error::file(
                    tensor.file,
                    format!("the scale `{}` holds {value}", tensor.name),
                ));
            }
        }
        let format = self.scheme.format;
        let Some((tensor, _)) = self.zero_points.filter(|_| !format.has_zero_points) else {
            return Ok(());
        };
        let groups = self.grid.length.div_ceil(format.block_columns());
        let mut found = itertools::iproduct!(0..groups, 0..self.grid.height)
            .map(|(group, row)| self.zero_point(row, group));
        match found.find(|&zero_point| zero_point != format.middle()) {
            Some(found) => {
                let cause = format!(
                    "`{}` has a zero point of {found}, but the config says that the weights are symmetric, around {}; is its `sym` or `checkpoint_format` wrong?",
                    tensor.name,
                    format.middle()
                );
                Err(Error::file(tensor.file, cause))
            }
            None => Ok(()),
        }
    }
}
