//! Quantising the input of a matmul, as part of the launch that gives it.

use crate::core::{Dtype, Format, Result};
use crate::cuda::compile::{File, KernelLaunch, Source, cuda_struct, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, TuningCandidate, VECTOR_LANES, fused,
};
use crate::cuda::ops::region::{Operands, gives_rows, region_lanes};
use crate::cuda::sys::Address;
use crate::graph::ops::{Op, QuantizeInput, QuantizedInput, QuantizedRows, Region};

pub(crate) const QUANTIZER: File = files!["quantizer.cuh"][0];

cuda_struct! {
    /// Quantised tokens; see [`Packed`](crate::core::Packed).
    pub(crate) struct PackedRows {
        values: *mut u8,
        block_scales: *mut u8,
        row_scales: *mut f32,
        rows: i64,
    }
}

params! {
    struct QuantizeParams {
        operands: Operands<Region>,
        rows: i64,
        out: PackedRows,
        static_scale: *const f32,
    }
}

/// A region that quantises its result on the way to memory.
struct QuantizingRegion<'a>(&'a Region, &'a QuantizeInput);

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Fused(region), next @ ..] = cx.ops else {
        return None;
    };
    fused(QuantizingRegion(region, quantizes(region, next)?), 2)
}

/// The next operation, if it quantises rows that the region's threads hold in vectors.
pub(super) fn quantizes<'a>(region: &Region, next: &'a [Op]) -> Option<&'a QuantizeInput> {
    let [Op::Quantize(op), ..] = next else {
        return None;
    };
    (gives_rows(region, op.x).is_some() && region_lanes(region) == VECTOR_LANES).then_some(op)
}

impl Lower for QuantizeInput {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.quantized(None, self))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for QuantizingRegion<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.quantized(Some(self.0), self.1))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    /// Without a region, it reads `x` from memory.
    pub fn quantized(&self, region: Option<&Region>, op: &QuantizeInput) -> KernelLaunch {
        let keeps_plain = region.is_some() && self.schedule.readers[op.x.buffer] > 1;
        // Threads share a row as they do for a reduction.
        let region = Region {
            reduces: true,
            ..region.cloned().unwrap_or_else(|| Region::copy_of(op.x))
        };
        let source = Source::new("quantize", files![QUANTIZER, "quantize.cu"]);
        let source = self.with_quantizer(source, &region, Some(op), keeps_plain);
        let params = QuantizeParams {
            operands: self.operands(Some(&region)),
            rows: region.rows() as i64,
            out: self.quantizer_output(op),
            static_scale: self.static_scale(op).unwrap_or(0),
        };
        self.region_in(source, &region, VECTOR_LANES, params)
    }

    /// The constants of `quantizer.cuh`.
    pub fn with_quantizer(
        &self,
        source: Source,
        region: &Region,
        op: Option<&QuantizeInput>,
        keeps_plain: bool,
    ) -> Source {
        let format = op.map(|op| op.out.format());
        let output = op.and_then(|op| region.output_in(op.x.buffer));
        source
            .declare::<PackedRows>()
            .dtype("T", op.map_or(Dtype::Bf16, |op| self.record.dtype(op.x)))
            .format(format)
            .int("QUANTIZED", output.unwrap_or(region.outputs.len()))
            .flag("KEEPS_PLAIN", keeps_plain)
            .flag("IS_STATIC", op.is_some_and(|op| op.scale.is_some()))
            .int(
                "SCALE_COLUMNS",
                format.map_or(Format::MIN_COLUMNS, Format::block_columns),
            )
    }

    pub fn static_scale(&self, op: &QuantizeInput) -> Option<Address> {
        let at = self.record.weight_buffers[op.scale?]
            .layout()?
            .input_scale_at();
        Some(self.addresses.weight_buffers[op.scale?] + at as u64)
    }

    pub fn quantizer_output(&self, op: &QuantizeInput) -> PackedRows {
        match op.out {
            QuantizedInput::Fp8(rows) => self.packed_rows(rows),
            QuantizedInput::Nvfp4(rows) => PackedRows {
                values: self.address(rows),
                ..PackedRows::default()
            },
        }
    }

    pub fn packed_rows(&self, QuantizedRows { buffer, packed }: QuantizedRows) -> PackedRows {
        let at = |offset: usize| self.buffer(buffer) + offset as u64;
        PackedRows {
            values: at(0),
            block_scales: at(packed.block_scales_at()),
            row_scales: at(packed.row_scales_at()),
            rows: packed.rows as i64,
        }
    }
}
