//! Which elements of a checkpoint's tensor a rank reads.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::axis::{Axis, MAX_SIZE};
use super::dimension::Dimension;
use super::experts::Stack;
use super::layers::Joined;
use super::loader::Loader;
use crate::core::{Error, Result, strided};

const MAX_ELEMENTS: usize = 1 << 40;

/// One rank's slice of a tensor in the checkpoint, or of one part of a joined tensor.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its own place in the model, with every optional prefix.
    pub(crate) name: String,
    /// Where the checkpoint may have it. A tied weight lies at another's place.
    pub(crate) stored_names: Vec<String>,
    /// Where a tied weight would lie without the tie. Empty for any other.
    pub(crate) untied_names: Vec<String>,
    /// The axes whose product is each dimension.
    pub(crate) shape: Vec<Vec<Axis>>,
    pub(crate) wide: bool,
    pub(super) stored_shape: Vec<usize>,
    /// In the stored tensor: where the part starts, and the stride of each axis of `shape`.
    pub(super) offset: usize,
    pub(super) strides: Vec<usize>,
    /// For a linear layer, which stored dimension runs over its outputs.
    pub(super) output_dimension: Option<usize>,
    pub(crate) is_linear_bias: bool,
    /// For a weight of an expert, the run of experts that it stands for.
    pub(crate) experts: Option<Axis>,
    pub(crate) stack: Option<Stack>,
}

type Elements<'a> = (
    &'a [String],
    &'a [usize],
    &'a [Vec<Axis>],
    usize,
    &'a [usize],
    bool,
);

/// Weights that read the same elements are equal, so that a tied table is held once.
impl PartialEq for Weight {
    fn eq(&self, other: &Self) -> bool {
        self.elements() == other.elements()
    }
}

impl Eq for Weight {}

impl Hash for Weight {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.elements().hash(state);
    }
}

impl Weight {
    /// Names the tensor at `at`. Each of its stored dimensions is a product of axes.
    pub fn load(at: &Loader, shape: &[&[Axis]]) -> Result<Self> {
        let shape = shape
            .iter()
            .map(|axes| Dimension::product(axes.iter().copied()));
        Ok(Joined::<Self>::load(at, &Vec::from_iter(shape))?
            .0
            .remove(0))
    }

    /// Keeps the values in f32, whatever the run's type.
    pub fn wide(self) -> Self {
        Self { wide: true, ..self }
    }

    pub(crate) fn stored_shape(&self) -> Vec<usize> {
        self.stored_shape.clone()
    }

    /// Whether a tensor of this shape has its elements where the model expects them. It may have
    /// further dimensions of size 1, and one for each axis of a product, as a convolution's has.
    pub(crate) fn fits(&self, shape: &[usize]) -> bool {
        let steps = |shape: &[usize]| {
            Vec::from_iter((0..=shape.len()).map(|n| shape[n..].iter().product::<usize>()))
        };
        let (own, found) = (steps(&self.stored_shape), steps(shape));
        own[0] == found[0]
            && own.iter().all(|step| found.contains(step))
            && found
                .iter()
                .all(|step| own.contains(step) || self.strides.contains(step))
    }

    /// The axes of the first dimension, and those of all the others.
    pub(crate) fn rows_and_columns(&self) -> (Vec<Axis>, Vec<Axis>) {
        match self.shape.split_first() {
            Some((rows, columns)) => (rows.clone(), columns.concat()),
            None => Default::default(),
        }
    }

    /// The same matrix, from a tensor that is stored with its two dimensions swapped.
    pub(super) fn transposed(self) -> Self {
        let [rows, columns] = self.stored_shape[..] else {
            unreachable!("a linear layer's weight is a matrix")
        };
        let row_axes = self.shape[0].len();
        let stride = |(axis, &stride)| {
            if axis < row_axes {
                stride / columns
            } else {
                stride * rows
            }
        };
        Self {
            stored_shape: vec![columns, rows],
            offset: self.offset % columns * rows + self.offset / columns,
            strides: self.strides.iter().enumerate().map(stride).collect(),
            output_dimension: Some(1),
            ..self
        }
    }

    /// For a linear layer: where this rank's outputs lie among those of the stored layer, and how
    /// many that has.
    pub(crate) fn stored_outputs(&self) -> Option<(Vec<usize>, usize)> {
        let dimension = self.output_dimension?;
        let columns = self.stored_shape[1];
        let index = |place| [place / columns, place % columns][dimension];
        let places = self.stored_runs().0.into_iter().map(index);
        Some((places.collect(), self.stored_shape[dimension]))
    }

    /// Of a linear layer that is not in a stack, over all ranks.
    pub(crate) fn input_count(&self) -> usize {
        self.stored_shape[self.stored_shape.len() - 1 - usize::from(self.is_transposed())]
    }

    /// For such a layer: which of the stored layer's inputs this rank has.
    pub(crate) fn stored_inputs(&self) -> Option<Vec<usize>> {
        let (dimension, (rows, columns)) = (1 - self.output_dimension?, self.rows_and_columns());
        let length = self.stored_shape[1];
        let places = places(self.offset, &columns, &self.strides[rows.len()..]).into_iter();
        Some(
            places
                .map(|place| [place / length, place % length][dimension])
                .collect(),
        )
    }

    fn elements(&self) -> Elements<'_> {
        (
            &self.stored_names,
            &self.stored_shape,
            &self.shape,
            self.offset,
            &self.strides,
            self.wide,
        )
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.output_dimension == Some(1)
    }

    /// If its rows are rows of the stored tensor's last two dimensions: their sizes, and its offset
    /// and strides.
    pub(crate) fn stored_matrix(&self) -> Option<([usize; 2], usize, &[usize])> {
        let sizes = *self.stored_shape.last_chunk()?;
        (self.output_dimension == Some(0)).then_some((sizes, self.offset, &self.strides))
    }

    /// The same rows, with the columns of all ranks.
    pub(crate) fn with_whole_rows(&self) -> Self {
        let mut whole = self.clone();
        whole
            .shape
            .iter_mut()
            .skip(1)
            .flatten()
            .for_each(|axis| *axis = axis.replicated());
        whole
    }

    /// Tells the parts of a joined tensor apart.
    pub(crate) fn part(&self) -> usize {
        self.offset
    }

    /// The same elements as a matrix. Its columns are the axes named like `columns`, and its rows
    /// those named like `batch`, then the rest.
    pub(crate) fn as_matrix(&self, batch: &[Axis], columns: &[Axis]) -> Self {
        let place = |axes: &[Axis], axis: &Axis| axes.iter().position(|one| one.name == axis.name);
        let mut axes = Vec::from_iter(self.shape.concat().into_iter().zip(self.strides.clone()));
        axes.sort_by_key(|(axis, _)| {
            (
                place(columns, axis),
                place(batch, axis).unwrap_or(usize::MAX),
            )
        });
        let (mut rows, strides): (Vec<_>, _) = axes.into_iter().unzip();
        let columns = rows.split_off(rows.partition_point(|axis| place(columns, axis).is_none()));
        Self {
            shape: vec![rows, columns],
            strides,
            ..self.clone()
        }
    }

    /// The same matrix, with the last axes of its columns first.
    pub(super) fn with_columns_rotated(mut self, count: usize) -> Self {
        self.shape[1].rotate_right(count);
        self.strides[self.shape[0].len()..].rotate_right(count);
        self
    }

    /// Where each of this rank's rows starts in the stored tensor, and the runs that make up a
    /// row, counted from its start.
    pub(crate) fn stored_runs(&self) -> (Vec<usize>, Vec<Range<usize>>) {
        let (rows, columns) = self.rows_and_columns();
        let (row_strides, column_strides) = self.strides.split_at(rows.len());
        let mut runs: Vec<Range<usize>> = Vec::new();
        for at in places(0, &columns, column_strides) {
            match runs.last_mut() {
                Some(run) if run.end == at => run.end += 1,
                _ => runs.push(at..at + 1),
            }
        }
        (places(self.offset, &rows, row_strides), runs)
    }
}

/// The place of each element of these axes that the rank holds.
fn places(offset: usize, axes: &[Axis], strides: &[usize]) -> Vec<usize> {
    let held = axes.iter().map(|axis| axis.start..axis.start + axis.len);
    strided(offset, held.zip(strides.iter().copied()))
}

impl Joined<Weight> {
    pub fn load(at: &Loader, shape: &[Dimension]) -> Result<Self> {
        let stored_names = at.spellings()?;
        let (name, whole) = (&stored_names[0], Dimension::product(shape.iter().cloned()));
        let stored_shape = Vec::from_iter(shape.iter().map(|dimension| dimension.size));
        let elements = (whole.size).saturating_mul(at.experts.map_or(1, |experts| experts.whole));
        if stored_shape.iter().any(|&size| size > MAX_SIZE) || elements > MAX_ELEMENTS {
            return Err(Error::Model(format!(
                "`{name}` would be too large: {stored_shape:?}"
            )));
        }
        let shapes = shape.iter().fold(vec![Vec::new()], |outer, dimension| {
            let extend = |outer: Vec<Vec<Axis>>| {
                let parts = dimension.parts.iter();
                parts.map(move |part| [outer.clone(), vec![part.axes.clone()]].concat())
            };
            outer.into_iter().flat_map(extend).collect()
        });
        let parts = whole
            .parts
            .into_iter()
            .zip(shapes)
            .map(|(part, shape)| Weight {
                name: name.clone(),
                stored_names: stored_names.clone(),
                untied_names: Vec::new(),
                output_dimension: None,
                is_linear_bias: false,
                experts: at.experts,
                stack: None,
                shape,
                wide: false,
                stored_shape: stored_shape.clone(),
                offset: part.offset,
                strides: part.strides,
            });
        Ok(Self(parts.collect()))
    }

    pub fn wide(self) -> Self {
        Self(self.0.into_iter().map(Weight::wide).collect())
    }
}
