//! Finds the tensors that hold a quantised weight in each maker's layout, and checks their types and shapes.

use safetensors::Dtype as Stored;

use super::fields::{Fields, Step};
use super::{BlockScales, Grid, QuantizedTensor};
use crate::checkpoint::scheme::{Container, InputScale, LayerScheme};
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::core::{Element, Error, Result, Scale};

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
const WORD_BITS: usize = 32;

/// Whether a tensor has the name and the type of a scheme's codes.
pub(super) fn holds(scheme: LayerScheme, tensor: StoredTensor) -> bool {
    let (ending, dtype, dimensions) = match scheme.container {
        Container::Weight if scheme.format.element == Element::E4M3 => {
            ("", Stored::F8_E4M3, 2..=usize::MAX)
        }
        Container::Weight => ("", Stored::U8, 2..=usize::MAX),
        Container::Blocks => ("_blocks", Stored::U8, 3..=usize::MAX),
        Container::Awq | Container::Gptq { .. } => (".qweight", Stored::I32, 2..=2),
        Container::PackQuantized => (".weight_packed", Stored::I32, 2..=2),
    };
    tensor.name.ends_with(ending)
        && tensor.dtype == dtype
        && dimensions.contains(&tensor.shape.len())
        && !tensor.bytes.is_empty()
}

pub(super) fn read<'a>(
    checkpoint: &'a Checkpoint,
    scheme: LayerScheme,
    (name, codes): (&str, StoredTensor<'a>),
    transposed: bool,
) -> Result<QuantizedTensor<'a>> {
    let bits = scheme.format.bits();
    let mut reader = Reader {
        checkpoint,
        name,
        layer: name.strip_suffix(".weight").unwrap_or(name),
        codes,
        tensor: QuantizedTensor {
            scheme,
            shape: codes.shape.to_vec(),
            grid: Grid {
                height: 0,
                length: 0,
                is_swapped: transposed && scheme.container != Container::Weight,
            },
            codes: Fields {
                bytes: codes.bytes,
                bits,
                row: Step::By(0),
                column: Step::By(1),
            },
            block_scales: None,
            zero_points: None,
            groups: None,
            row_scales: vec![1.0],
            input_scale: None,
            companions: Vec::new(),
        },
    };
    match scheme.container {
        Container::Weight => reader.floats(),
        Container::Blocks => reader.blocks(),
        Container::Awq | Container::Gptq { .. } => reader.awq_or_gptq(),
        Container::PackQuantized => reader.pack_quantized(),
    }?;
    Ok(reader.tensor)
}

struct Reader<'a, 'n> {
    checkpoint: &'a Checkpoint,
    /// The weight's.
    name: &'n str,
    layer: &'n str,
    codes: StoredTensor<'a>,
    /// As far as it has been read.
    tensor: QuantizedTensor<'a>,
}

impl<'a> Reader<'a, '_> {
    /// FP8 and NVFP4.
    fn floats(&mut self) -> Result<()> {
        let format = self.tensor.scheme.format;
        let (matrices, &[height, bytes]) = self
            .codes
            .shape
            .split_last_chunk()
            .expect("`holds` has checked");
        let length = bytes * 8 / format.bits();
        let groups = self.set_sizes(matrices, height, length);
        self.tensor.codes.row = Step::By(length);
        let grid = |rows: usize, columns: usize| [matrices, &[rows, columns]].concat();
        let whole = [vec![], grid(1, 1)];
        if let Some(block) = format.block {
            let shape = grid(height.div_ceil(block.rows), groups);
            self.set_block_scales(self.name, &SCALE_ENDINGS, shape, [groups, 1])?;
        }
        self.tensor.row_scales = match format.block_scale() {
            None => self.values(
                self.name,
                &SCALE_ENDINGS,
                &[&whole[..], &[grid(height, 1)]].concat(),
            )?,
            Some(Scale::E4M3) => self.values(self.name, &[GLOBAL_SCALE_ENDING], &whole)?,
            Some(_) => vec![1.0],
        };
        if self.tensor.scheme.inputs == Some(InputScale::Static) {
            let scales = self.values(self.layer, &INPUT_SCALE_ENDINGS, &whole)?;
            let largest = scales.into_iter().fold(0.0, f32::max);
            if !largest.is_normal() {
                let cause = format!(
                    "the input scale of `{}` is {largest}, expected a positive number",
                    self.name
                );
                return Err(Error::file(self.codes.file, cause));
            }
            self.tensor.input_scale = Some(largest);
        }
        Ok(())
    }

    /// MXFP4, as `[.., outputs, blocks, 16]`.
    fn blocks(&mut self) -> Result<()> {
        let (matrices, &[height, blocks, bytes]) = self
            .codes
            .shape
            .split_last_chunk()
            .expect("`holds` has checked");
        let block_bytes = self.tensor.scheme.format.block_columns() / 2;
        expect_shape(
            self.codes,
            &[[matrices, &[height, blocks, block_bytes]].concat()],
        )?;
        let length = 2 * blocks * bytes;
        self.set_sizes(matrices, height, length);
        self.tensor.codes.row = Step::By(length);
        self.set_block_scales(
            self.name,
            &["_scales"],
            [matrices, &[height, blocks]].concat(),
            [blocks, 1],
        )
    }

    /// Both have their inputs first. AWQ packs outputs into a word, and GPTQ inputs.
    fn awq_or_gptq(&mut self) -> Result<()> {
        let (per_word, shape) = (WORD_BITS / self.tensor.codes.bits, self.codes.shape);
        let is_awq = self.tensor.scheme.container == Container::Awq;
        let (height, length) = match is_awq {
            true => (shape[1] * per_word, shape[0]),
            false => (shape[1], shape[0] * per_word),
        };
        let (groups, words) = (
            self.set_sizes(&[], height, length),
            height.div_ceil(per_word),
        );
        let codes = &mut self.tensor.codes;
        (codes.row, codes.column) = match is_awq {
            true => (Step::EvenFirst, Step::By(height)),
            false => (
                Step::By(per_word),
                Step::InWords {
                    per_word,
                    stride: height * per_word,
                },
            ),
        };
        self.set_block_scales(self.layer, &[".scales"], vec![groups, height], [1, height])?;
        let row = if is_awq { Step::EvenFirst } else { Step::By(1) };
        self.set_zero_points(
            ".qzeros",
            vec![groups, words],
            [row, Step::By(words * per_word)],
        )?;
        self.set_groups(".g_idx", groups)
    }

    fn pack_quantized(&mut self) -> Result<()> {
        let (per_word, shape) = (WORD_BITS / self.tensor.codes.bits, self.codes.shape);
        let (height, pitch) = (shape[0], shape[1] * per_word);
        let sizes = self.companion(self.layer, &[".weight_shape"], &[vec![2]])?;
        let length = match integers(sizes)?[..] {
            [rows, length @ (1..)]
                if rows == height as i64
                    && (length as usize).next_multiple_of(per_word) == pitch =>
            {
                length as usize
            }
            ref sizes => {
                let cause = format!(
                    "`{}` has shape {shape:?}, which cannot hold {sizes:?} in {}",
                    self.codes.name, self.tensor.scheme.format
                );
                return Err(Error::file(self.codes.file, cause));
            }
        };
        let groups = self.set_sizes(&[], height, length);
        self.tensor.codes.row = Step::By(pitch);
        self.set_block_scales(
            self.name,
            &SCALE_ENDINGS[..1],
            vec![height, groups],
            [groups, 1],
        )?;
        // Some releases saved those of symmetric weights too, unpacked.
        let stored = self
            .checkpoint
            .tensor(&format!("{}.weight_zero_point", self.layer));
        if self.tensor.scheme.format.has_zero_points
            || stored.is_some_and(|it| it.dtype == Stored::I32)
        {
            self.tensor.scheme.format.has_zero_points = true;
            let row = Step::InWords {
                per_word,
                stride: groups * per_word,
            };
            self.set_zero_points(
                ".weight_zero_point",
                vec![height.div_ceil(per_word), groups],
                [row, Step::By(per_word)],
            )?;
        }
        self.set_groups(".weight_g_idx", groups)
    }

    /// Returns how many groups a row has.
    fn set_sizes(&mut self, matrices: &[usize], height: usize, length: usize) -> usize {
        let QuantizedTensor {
            shape,
            grid,
            scheme,
            ..
        } = &mut self.tensor;
        (grid.height, grid.length) = (height, length);
        let sizes = if grid.is_swapped {
            [length, height]
        } else {
            [height, length]
        };
        *shape = [matrices, &sizes].concat();
        length.div_ceil(scheme.format.block_columns())
    }

    fn set_block_scales(
        &mut self,
        stem: &str,
        endings: &[&str],
        shape: Vec<usize>,
        strides: [usize; 2],
    ) -> Result<()> {
        let tensor = self.companion(stem, endings, &[shape])?;
        match self.tensor.scheme.format.block_scale() {
            Some(Scale::E4M3) => expect_type(tensor, Stored::F8_E4M3),
            Some(Scale::E8M0) => expect_type(tensor, Stored::U8),
            _ => tensor.readable_type(tensor.name).map(drop),
        }?;
        self.tensor.block_scales = Some(BlockScales { tensor, strides });
        Ok(())
    }

    fn set_zero_points(
        &mut self,
        ending: &str,
        shape: Vec<usize>,
        [row, column]: [Step; 2],
    ) -> Result<()> {
        let tensor = self.companion(self.layer, &[ending], &[shape])?;
        expect_type(tensor, Stored::I32)?;
        let fields = Fields {
            bytes: tensor.bytes,
            row,
            column,
            ..self.tensor.codes
        };
        self.tensor.zero_points = Some((tensor, fields));
        Ok(())
    }

    /// Without the tensor, or with one that was never filled in, groups are runs of neighbours.
    fn set_groups(&mut self, ending: &str, groups: usize) -> Result<()> {
        let is_stored = self
            .checkpoint
            .tensor(&format!("{}{ending}", self.layer))
            .is_some();
        if !is_stored && !self.tensor.scheme.has_act_order {
            return Ok(());
        }
        let tensor = self.companion(self.layer, &[ending], &[vec![self.tensor.grid.length]])?;
        let (indices, size) = (integers(tensor)?, self.tensor.scheme.format.block_columns());
        let are_runs = indices
            .chunks(size)
            .zip(0..)
            .all(|(run, group)| run.iter().all(|&it| it == group));
        if are_runs || indices.iter().all(|&group| group == -1) {
            return Ok(());
        }
        if let Some(group) = indices
            .iter()
            .find(|group| !(0..groups as i64).contains(group))
        {
            let cause = format!(
                "`{}` names group {group}, but there are {groups}",
                tensor.name
            );
            return Err(Error::file(tensor.file, cause));
        }
        self.tensor.groups = Some(indices.into_iter().map(|group| group as u32).collect());
        Ok(())
    }

    /// The first that is there of the tensors with these endings. It must have one of the shapes.
    fn companion(
        &mut self,
        stem: &str,
        endings: &[&str],
        shapes: &[Vec<usize>],
    ) -> Result<StoredTensor<'a>> {
        let names = Vec::from_iter(endings.iter().map(|ending| format!("{stem}{ending}")));
        let Some((name, tensor)) = names
            .iter()
            .find_map(|name| Some((name, self.checkpoint.tensor(name)?)))
        else {
            let names = names[..names.len().min(2)].join("` or `");
            let cause = format!(
                "`{}` is quantised, but `{names}` is missing",
                self.codes.name
            );
            return Err(Error::file(self.codes.file, cause));
        };
        expect_shape(tensor, shapes)?;
        self.tensor.companions.push(name.clone());
        Ok(tensor)
    }

    fn values(&mut self, stem: &str, endings: &[&str], shapes: &[Vec<usize>]) -> Result<Vec<f32>> {
        let tensor = self.companion(stem, endings, shapes)?;
        let values = tensor.readable_type(tensor.name)?.decode_all(tensor.bytes);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(Error::file(
                tensor.file,
                format!("the scale `{}` holds {value}", tensor.name),
            )),
            None => Ok(values),
        }
    }
}

/// Dimensions of size 1 do not count.
fn expect_shape(tensor: StoredTensor, shapes: &[Vec<usize>]) -> Result<()> {
    let squeezed =
        |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
    if shapes
        .iter()
        .any(|shape| squeezed(shape) == squeezed(tensor.shape))
    {
        return Ok(());
    }
    let (name, found, needed) = (tensor.name, tensor.shape, &shapes[shapes.len() - 1]);
    Err(Error::file(
        tensor.file,
        format!("`{name}` has shape {found:?}, but the format needs {needed:?}"),
    ))
}

fn expect_type(tensor: StoredTensor, dtype: Stored) -> Result<()> {
    if tensor.dtype == dtype {
        return Ok(());
    }
    Err(Error::file(
        tensor.file,
        format!(
            "`{}` is {:?}, expected {dtype:?}",
            tensor.name, tensor.dtype
        ),
    ))
}

fn integers(tensor: StoredTensor) -> Result<Vec<i64>> {
    if tensor.dtype == Stored::I64 {
        return Ok(bytemuck::pod_collect_to_vec(tensor.bytes));
    }
    expect_type(tensor, Stored::I32)?;
    Ok(tensor
        .bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| i32::from_le_bytes(bytes).into())
        .collect())
}
