//! Between a tensor as its caller holds it, and as the model does: patches, grids and the batch.

use std::borrow::Cow;

use rayon::prelude::*;

use super::Array;
use crate::core::{Error, Result, copy_of, strided};
use crate::graph::TOKENS as BATCH;
use crate::graph::model::{Axis, Tokens};
use crate::graph::ops::Port;

/// The fewest elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 14;

impl Port {
    /// The dimensions of one sample.
    pub fn dimensions(&self) -> &[Vec<Axis>] {
        let has_batch = self.axes.first().is_some_and(|axis| axis.name == BATCH);
        &self.stored[usize::from(has_batch)..]
    }

    pub fn token_axes(&self) -> impl Iterator<Item = &'static str> + Clone {
        let axes = self.dimensions().iter().flatten();
        axes.filter(|axis| axis.numbers_rows).map(|axis| axis.name)
    }

    pub fn shape(&self, batch: usize, tokens: &Tokens) -> Result<Vec<usize>> {
        if let Some(axis) = self.token_axes().find(|axis| tokens.length(axis) == 0) {
            return Err(Error::Request(format!(
                "nothing gives the axis `{axis}` of `{}` a length",
                self.name
            )));
        }
        let size = |axes: &Vec<Axis>| {
            axes.iter()
                .map(|&axis| size(axis, tokens))
                .fold(1, usize::saturating_mul)
        };
        Ok([batch]
            .into_iter()
            .chain(self.dimensions().iter().map(size))
            .collect())
    }

    /// Learns the lengths of token axes from an input, and returns how many samples it has. Any
    /// input may have a batch dimension or not.
    pub fn measure(&self, Array { shape, values }: &Array, tokens: &mut Tokens) -> Result<usize> {
        let refuse =
            |why: String| Error::Request(format!("`{}` has the shape {shape:?}, {why}", self.name));
        if shape
            .iter()
            .try_fold(1, |count: usize, &size| count.checked_mul(size))
            != Some(values.len())
        {
            return Err(refuse(format!("but {} values", values.len())));
        }
        let misfit = refuse(format!("but the model takes [{}]", self.describe(tokens)));
        let (batch, sizes) = match shape.len().checked_sub(self.dimensions().len()) {
            Some(0) => (1, &shape[..]),
            Some(1) if shape[0] > 0 => (shape[0], &shape[1..]),
            _ => return Err(misfit),
        };
        for (axes, &found) in self.dimensions().iter().zip(sizes) {
            let (unknown, known): (Vec<Axis>, Vec<_>) =
                axes.iter().partition(|&&axis| size(axis, tokens) == 0);
            let known = known
                .iter()
                .map(|&axis| size(axis, tokens))
                .fold(1, usize::saturating_mul);
            match unknown[..] {
                [] if found == known => {}
                [axis] if found.is_multiple_of(known) => (tokens.set(axis.name, found / known))
                    .map_err(|cause| refuse(format!("so {cause}")))?,
                _ => return Err(misfit),
            }
        }
        Ok(batch)
    }

    /// One sample of an input, in the model's order. `None` if it is left out and has no default.
    pub fn prepare(&self, values: Option<&[f32]>, tokens: &Tokens) -> Result<Option<Vec<f32>>> {
        let values = match (values, self.default) {
            (Some(values), _) => reorder(values.into(), &self.stored.concat(), &self.axes, tokens),
            (None, Some(default)) => vec![default; self.shape(1, tokens)?.iter().product()],
            (None, None) => return Ok(None),
        };
        if let Some(count) = self.ids_below
            && let Some(id) = values
                .iter()
                .find(|id| **id as u32 as f32 != **id || **id >= count as f32)
        {
            let (name, last) = (self.name, count - 1);
            return Err(Error::Request(format!(
                "`{name}` holds {id}, but the model's ids are the whole numbers from 0 to {last}"
            )));
        }
        Ok(Some(values))
    }

    /// Such as `batch, image: 35, channel: 16`.
    fn describe(&self, tokens: &Tokens) -> String {
        let axis = |&axis: &Axis| match size(axis, tokens) {
            _ if axis.name == BATCH => "batch".to_owned(),
            0 => axis.name.to_owned(),
            size => format!("{}: {size}", axis.name),
        };
        let dimension = |axes: &Vec<Axis>| match &Vec::from_iter(axes.iter().map(axis))[..] {
            [only] => only.clone(),
            several => format!("({})", several.join(", ")),
        };
        Vec::from_iter(self.stored.iter().map(dimension)).join(", ")
    }
}

fn size(axis: Axis, tokens: &Tokens) -> usize {
    match axis.numbers_rows && axis.name != BATCH {
        true => tokens.length(axis.name),
        false => axis.len,
    }
}

/// One sample's values, with the same axes in another order. A grid may stand for its sides.
pub(crate) fn reorder(values: Cow<[f32]>, from: &[Axis], to: &[Axis], tokens: &Tokens) -> Vec<f32> {
    let [from, to] = [from, to].map(|axes| plain_axes(axes, tokens));
    if from == to {
        return match values {
            Cow::Borrowed(values) => copy_of(values),
            Cow::Owned(values) => values,
        };
    }
    let stride = |name| {
        let inner = from.iter().skip_while(|(other, _)| *other != name).skip(1);
        inner.map(|(_, size)| size).product::<usize>()
    };
    let places = |axes: &[(&'static str, usize)]| {
        strided(0, axes.iter().map(|&(name, size)| (0..size, stride(name))))
    };
    let (outer, inner) = to.split_at(to.len() / 2);
    let (outer, inner) = (places(outer), places(inner));
    let mut reordered = vec![0.0; values.len()];
    let runs = reordered.par_chunks_mut(inner.len()).zip(outer);
    runs.with_min_len(TASK_ELEMENTS.div_ceil(inner.len()))
        .for_each(|(run, first)| {
            run.iter_mut()
                .zip(&inner)
                .for_each(|(value, place)| *value = values[first + place]);
        });
    reordered
}

/// With each grid as its sides, where those are known, and without the axes of one element.
fn plain_axes(axes: &[Axis], tokens: &Tokens) -> Vec<(&'static str, usize)> {
    let expand = |&axis: &Axis| {
        let sides = tokens.sides(axis.name).iter();
        let sides = Vec::from_iter(sides.map(|&side| (side, tokens.length(side))));
        match sides.is_empty() || sides.iter().any(|&(_, length)| length == 0) {
            true => vec![(axis.name, size(axis, tokens))],
            false => sides,
        }
    };
    axes.iter()
        .flat_map(expand)
        .filter(|&(_, size)| size > 1)
        .collect()
}
