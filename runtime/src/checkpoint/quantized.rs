//! A quantised tensor as it is stored: its quantised values, and the tensors that hold its scales.

use safetensors::Dtype as Stored;

use super::Checkpoint;
use super::scheme::InputScale;
use super::tensors::StoredTensor;
use crate::core::{Element, Error, FP8, Format, Result, Scale};

/// What follows a tensor's name in the names of its scales.
const SCALE_ENDINGS: [&str; 2] = ["_scale", "_scale_inv"];
const GLOBAL_SCALE_ENDING: &str = "_scale_2";
/// What follows its layer's name.
const INPUT_SCALE_ENDINGS: [&str; 4] = [
    ".input_scale",
    ".activation_scale",
    "_input_scale",
    "_activation_scale",
];

/// Its last two dimensions are matrices. Elements are counted through them all.
#[derive(Clone)]
pub(crate) struct QuantizedTensor<'a> {
    pub quantized: &'a [u8],
    pub format: Format,
    height: usize,
    length: usize,
    /// Empty in a format without them.
    block_scales: BlockScales<'a>,
    /// Each for an equal run of the elements.
    row_scales: Vec<f32>,
    pub input_scale: Option<f32>,
    /// Of the tensors with the scales.
    pub scale_names: Vec<String>,
}

#[derive(Clone)]
enum BlockScales<'a> {
    Fp8(&'a [u8]),
    Wide(Vec<f32>),
}

impl Checkpoint {
    /// The shape in elements, where a byte holds two.
    pub(crate) fn unpacked_shape(&self, tensor: StoredTensor) -> Vec<usize> {
        let mut shape = tensor.shape.to_vec();
        if let (Some(length), Some(format)) = (shape.last_mut(), self.format_of(tensor)) {
            *length = length.saturating_mul(format.values_per_byte());
        }
        shape
    }

    fn format_of(&self, tensor: StoredTensor) -> Option<Format> {
        let format = self.scheme()?.format;
        let dtype = match format.element {
            Element::E4M3 => Stored::F8_E4M3,
            Element::E2M1 => Stored::U8,
        };
        (tensor.dtype == dtype).then_some(format)
    }

    /// `None` unless the tensor has the type of the scheme's quantised values.
    pub(crate) fn quantized<'a>(
        &'a self,
        name: &str,
        tensor: StoredTensor<'a>,
    ) -> Result<Option<QuantizedTensor<'a>>> {
        let shape = self.unpacked_shape(tensor);
        let (Some(format), [matrices @ .., height, length]) = (self.format_of(tensor), &shape[..])
        else {
            return Ok(None);
        };
        let mut scales = Scales {
            checkpoint: self,
            name,
            file: tensor.file,
            names: Vec::new(),
        };
        let grid = |rows: usize, columns: usize| [matrices, &[rows, columns]].concat();
        let whole = [vec![], grid(1, 1)];
        let blocks = [grid(
            height.div_ceil(format.block_rows()),
            length.div_ceil(format.block_columns()),
        )];
        let (block_scales, row_scales) = match format.block_scale() {
            None => {
                let shapes = [&whole[..], &[grid(*height, 1)]].concat();
                (
                    BlockScales::Wide(Vec::new()),
                    scales.values(name, &SCALE_ENDINGS, &shapes)?,
                )
            }
            Some(Scale::F32) => (
                BlockScales::Wide(scales.values(name, &SCALE_ENDINGS, &blocks)?),
                vec![1.0],
            ),
            Some(Scale::E4M3) => {
                let (found, blocks) = scales.tensor(name, &SCALE_ENDINGS[..1], &blocks)?;
                if blocks.dtype != Stored::F8_E4M3 {
                    return Err(Error::file(
                        blocks.file,
                        format!("`{found}` is {:?}, expected F8_E4M3", blocks.dtype),
                    ));
                }
                (
                    BlockScales::Fp8(blocks.bytes),
                    scales.values(name, &[GLOBAL_SCALE_ENDING], &whole)?,
                )
            }
        };
        let mut input_scale = None;
        if self.scheme().and_then(|scheme| scheme.inputs) == Some(InputScale::Static) {
            let layer = name.strip_suffix(".weight").unwrap_or(name);
            let largest = scales
                .values(layer, &INPUT_SCALE_ENDINGS, &whole)?
                .into_iter()
                .fold(0.0, f32::max);
            if !largest.is_normal() {
                return Err(Error::file(
                    tensor.file,
                    format!("the input scale of `{name}` is {largest}, expected a positive number"),
                ));
            }
            input_scale = Some(largest);
        }
        Ok(Some(QuantizedTensor {
            quantized: tensor.bytes,
            format,
            height: *height,
            length: *length,
            block_scales,
            row_scales,
            input_scale,
            scale_names: scales.names,
        }))
    }

    /// The calibrated scale of the keys or values that the tensor `projection` gives: the nearest one with
    /// this `ending` in the same layer. A scale that cannot be told to be theirs, or not, is an error.
    pub(crate) fn cache_scale(
        &self,
        projection: Option<&str>,
        ending: &str,
    ) -> Result<Option<f32>> {
        let Some(tensors) = &self.tensors else {
            return Ok(None);
        };
        let is_index = |word: &str| word.parse::<usize>().is_ok();
        let words = Vec::from_iter(projection.iter().flat_map(|name| name.split('.')));
        let layer = words
            .iter()
            .position(|word| is_index(word))
            .map_or(0, |at| at + 1);
        let under = |depth: usize| {
            let prefix = String::from_iter(words[..depth].iter().flat_map(|word| [word, "."]));
            let names = tensors
                .names_under(&prefix)
                .filter(|name| name.ends_with(ending));
            Vec::from_iter(names.filter_map(|name| Some((name.to_owned(), self.tensor(name)?))))
        };
        let nearest = (layer..words.len().max(1))
            .rev()
            .map(under)
            .find(|found| !found.is_empty());
        match (nearest.as_deref(), projection) {
            (Some([(name, tensor)]), Some(_)) => {
                let values = tensor.readable_type(name)?.decode_all(tensor.bytes);
                // Writers put 0 or -1 where they have calibrated nothing.
                Ok(Some(values.into_iter().fold(0.0, f32::max)).filter(|scale| scale.is_normal()))
            }
            (Some([(name, tensor), ..]), _) => Err(Error::file(
                tensor.file,
                format!(
                    "cannot tell which FP8 KV cache `{name}` scales, so the cache must stay in the run's type"
                ),
            )),
            _ => Ok(None),
        }
    }
}

/// Finds the scales of the tensor `name`.
struct Scales<'a, 'n> {
    checkpoint: &'a Checkpoint,
    name: &'n str,
    file: &'a std::path::Path,
    names: Vec<String>,
}

impl<'a> Scales<'a, '_> {
    /// Dimensions of size 1 do not count in a shape.
    fn tensor(
        &mut self,
        stem: &str,
        endings: &[&str],
        shapes: &[Vec<usize>],
    ) -> Result<(String, StoredTensor<'a>)> {
        let names = Vec::from_iter(endings.iter().map(|ending| format!("{stem}{ending}")));
        let Some((name, tensor)) = names
            .iter()
            .find_map(|name| Some((name, self.checkpoint.tensor(name)?)))
        else {
            let cause = format!(
                "`{}` is quantised, but its scale `{}` is missing",
                self.name,
                names[..names.len().min(2)].join("` or `")
            );
            return Err(Error::file(self.file, cause));
        };
        let squeezed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        if !shapes
            .iter()
            .any(|shape| squeezed(shape) == squeezed(tensor.shape))
        {
            let cause = format!(
                "`{name}` has shape {:?}, but the format needs {:?}",
                tensor.shape,
                shapes[shapes.len() - 1]
            );
            return Err(Error::file(tensor.file, cause));
        }
        self.names.push(name.clone());
        Ok((name.clone(), tensor))
    }

    fn values(&mut self, stem: &str, endings: &[&str], shapes: &[Vec<usize>]) -> Result<Vec<f32>> {
        let (name, tensor) = self.tensor(stem, endings, shapes)?;
        let values = tensor.readable_type(&name)?.decode_all(tensor.bytes);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(Error::file(
                tensor.file,
                format!("the scale `{name}` holds {value}"),
            )),
            None => Ok(values),
        }
    }
}

impl QuantizedTensor<'_> {
    pub fn block_scale(&self, element: usize) -> f32 {
        let (row, block) = (element / self.length, self.format.block_columns());
        let at = |row: usize| row * self.length.div_ceil(block) + element % self.length / block;
        match &self.block_scales {
            BlockScales::Fp8(quantized) => FP8.decode(quantized[at(row)]),
            BlockScales::Wide(scales) if scales.is_empty() => 1.0,
            BlockScales::Wide(scales) => {
                scales
                    [at(row / self.height * self.height.div_ceil(block) + row % self.height / block)]
            }
        }
    }

    pub fn row_scale(&self, element: usize) -> f32 {
        let elements = self.quantized.len() * self.format.values_per_byte();
        self.row_scales[element / (elements / self.row_scales.len())]
    }
}
