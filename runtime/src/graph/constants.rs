//! Tensors whose values the config settles. They lie among the weights, so they cost a step nothing.

use super::model::Axis;
use super::ops::Storage;
use super::recorder::View;
use super::{Kernel, Output, Part, Recorder, Row, Tensor, WeightBuffer};
use crate::core::{Dtype, Error, Result, strided};

/// Every record works out its constants again, so larger ones are left to the device.
const MOST_FOLDED: usize = 1 << 14;

/// An item of a config's list.
pub trait Number: Copy {
    fn to_f32(self) -> f32;
}

impl Number for i64 {
    fn to_f32(self) -> f32 {
        self as f32
    }
}

impl Number for f64 {
    fn to_f32(self) -> f32 {
        self as f32
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn list(&self, items: &[impl Number], axis: Axis) -> Result<Tensor> {
        if items.len() != axis.whole {
            let (len, Axis { name, whole, .. }) = (items.len(), axis);
            return Err(Error::Model(format!(
                "a list of {len} does not fill the axis `{name}` of {whole}"
            )));
        }
        Ok(self.known(
            items[axis.run()].iter().map(|item| item.to_f32()).collect(),
            &[axis],
        ))
    }

    pub(super) fn known(&self, values: Vec<f32>, axes: &[Axis]) -> Tensor {
        let bits = Part::Constant(values.into_iter().map(f32::to_bits).collect());
        let id = self.weight_buffer(WeightBuffer::vector(vec![bits], Dtype::F32));
        self.tensor(View::dense(Storage::Weight(id), axes))
    }

    /// A constant's values, broadcast over these axes.
    pub(super) fn known_values(&self, view: &View, axes: &[Axis]) -> Option<Vec<f32>> {
        let (Storage::Weight(id), record) = (view.storage, self.record.borrow()) else {
            return None;
        };
        let [Part::Constant(bits)] = &record.weight_buffers[id].parts[..] else {
            return None;
        };
        let places = strided(
            view.offset,
            axes.iter().map(|axis| (0..axis.len, view.stride(axis))),
        );
        Some(places.iter().map(|&at| f32::from_bits(bits[at])).collect())
    }

    /// The results of a model's pointwise kernel, if all its inputs are constants.
    pub(super) fn fold<const N: usize>(
        &self,
        kernel: &Kernel,
        space: &[Axis],
        inputs: &[View],
        scalars: &[f32],
    ) -> Option<[Tensor; N]> {
        let (width, is_wide) = (
            Axis::held(space),
            kernel.outputs.iter().all(|&it| it == Output::WideElement),
        );
        // What the runtime adds, or what has rows, differs between buckets, and the weight buffers must not.
        if kernel.origin == "runtime"
            || space.iter().any(|axis| axis.numbers_rows)
            || !is_wide
            || width > MOST_FOLDED
        {
            return None;
        }
        let inputs: Vec<_> = inputs
            .iter()
            .map(|input| self.known_values(input, space))
            .collect::<Option<_>>()?;
        let mut outputs = [(); N].map(|()| vec![0.0; width]);
        (kernel.cpu)(&mut Row {
            width,
            inputs: inputs.iter().map(Vec::as_slice).collect(),
            scalars,
            outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
        });
        Some(outputs.map(|values| self.known(values, space)))
    }
}
