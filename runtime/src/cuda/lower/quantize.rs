//! Quantising the input of a product, as part of the launch that gives it.

use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::{Lowering, VECTOR_LANES};
use crate::cuda::driver::Address;
use crate::graph::ops::Region;
use crate::graph::passes::{Coded, Quantize};

impl Lowering<'_> {
    /// Without a region, it reads `x` from memory.
    pub(super) fn quantized(&self, region: Option<&Region>, op: &Quantize) -> KernelLaunch {
        let keeps_plain = region.is_some() && self.schedule.readers[op.x.buffer] > 1;
        // Threads share a row as they do for a reduction.
        let region = Region {
            reduces: true,
            ..region.cloned().unwrap_or_else(|| Region::copy_of(op.x))
        };
        let source = Source::new("quantize", files!["quantizer.cuh", "quantize.cu"]);
        let source = self.with_quantizer(source, &region, Some(op), keeps_plain);
        let mut launch = self.region_in(source, &region, VECTOR_LANES);
        launch.arguments.extend(self.quantizer_arguments(Some(op)));
        launch
    }

    /// The constants of `quantizer.cuh`.
    pub(super) fn with_quantizer(
        &self,
        source: Source,
        region: &Region,
        op: Option<&Quantize>,
        keeps_plain: bool,
    ) -> Source {
        let packed = op.map(|op| op.out.packed);
        let output = op.and_then(|op| region.output_in(op.x.buffer));
        source
            .dtype(
                "T",
                op.map_or(crate::Dtype::Bf16, |op| self.record.dtype(op.x)),
            )
            .format(packed.map(|packed| packed.format))
            .int("QUANTIZED", output.unwrap_or(region.outputs.len()))
            .flag("KEEPS_PLAIN", keeps_plain)
            .flag("IS_STATIC", op.is_some_and(|op| op.scale.is_some()))
            .int("ROW_BYTES", packed.map_or(0, |packed| packed.row_bytes()))
            .int(
                "SCALE_PITCH",
                packed.map_or(0, |packed| packed.scale_pitch()),
            )
    }

    /// Where the codes go, and where a static scale lies.
    pub(super) fn quantizer_arguments(&self, op: Option<&Quantize>) -> [Vec<u64>; 2] {
        let scale = op.and_then(|op| {
            let at = self.record.slabs[op.scale?].packed()?.input_scale_at();
            Some(self.addresses.slabs[op.scale?] + at as u64)
        });
        [
            op.map_or([0; 4], |op| self.coded(op.out)).to_vec(),
            vec![scale.unwrap_or(0)],
        ]
    }

    /// The memory of a `Coded`.
    pub(super) fn coded(&self, Coded { buffer, packed }: Coded) -> [Address; 4] {
        let at = |offset: usize| self.buffer(buffer) + offset as u64;
        [
            at(0),
            at(packed.block_scales_at()),
            at(packed.row_scales_at()),
            packed.rows as u64,
        ]
    }
}
