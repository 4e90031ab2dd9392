//! The two small number formats. `cuda/compile/minifloat.cuh` gives the same bits.

/// A sign, an exponent and a mantissa, with subnormal numbers and no infinity.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    bias: u32,
    pub largest: f32,
}

/// E4M3.
pub(crate) const FP8: Minifloat = Minifloat {
    bits: 8,
    mantissa_bits: 3,
    bias: 7,
    largest: 448.0,
};
/// E2M1.
pub(crate) const FP4: Minifloat = Minifloat {
    bits: 4,
    mantissa_bits: 1,
    bias: 1,
    largest: 6.0,
};

/// Only FP8 has one.
const NOT_A_NUMBER: u8 = 0x7f;

impl Minifloat {
    /// The bits of the nearest value, the even one on a tie. It saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let (magnitude, least) = (value.abs().min(self.largest), 128 - self.bias);
        let exponent = (magnitude.to_bits() >> 23).max(least);
        // Adding this pushes out the bits that the format lacks.
        let large = (exponent + 23 - self.mantissa_bits) << 23;
        let steps = (magnitude + f32::from_bits(large)).to_bits() - large;
        let code = ((exponent - least) << self.mantissa_bits) + steps;
        match value.is_nan() && self.bits == 8 {
            true => NOT_A_NUMBER,
            false => (code | value.to_bits() >> 31 << (self.bits - 1)) as u8,
        }
    }

    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let (sign, rest) = (
            u32::from(code) >> (self.bits - 1),
            u32::from(code) % (1 << (self.bits - 1)),
        );
        let normal =
            f32::from_bits((rest << (23 - self.mantissa_bits)) + ((127 - self.bias) << 23));
        let subnormal = rest as i32 as f32 / (1 << (self.bias + self.mantissa_bits - 1)) as f32;
        let magnitude = if rest >> self.mantissa_bits == 0 {
            subnormal
        } else {
            normal
        };
        let magnitude = if rest == u32::from(NOT_A_NUMBER) {
            f32::NAN
        } else {
            magnitude
        };
        f32::from_bits(magnitude.to_bits() | sign << 31)
    }

    /// The nearest value that `scale` times a value of this format can be.
    #[inline(always)]
    pub fn round(self, value: f32, scale: f32) -> f32 {
        self.decode(self.encode(value * scale.recip())) * scale
    }

    /// The scale that takes the largest magnitude among `values` to the top of the range.
    pub fn scale_for(self, values: &[f32]) -> f32 {
        const LEAST_PEAK: f32 = 1e-10;
        peak(values).max(LEAST_PEAK) / self.largest
    }
}

/// Rounds a block of a token to NVFP4, whose E4M3 scale is multiplied by `global_scale`.
pub(crate) fn round_to_nvfp4(block: &mut [f32], global_scale: f32) {
    let exact = peak(block) / (FP4.largest * global_scale);
    let scale = FP8.decode(FP8.encode(exact.max(FP8.decode(1)))) * global_scale;
    block
        .iter_mut()
        .for_each(|value| *value = FP4.round(*value, scale));
}

pub(super) fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantized_mean_what_the_formats_say() {
        assert_eq!(
            [0, 1, 2, 3, 4, 5, 6, 7, 15].map(|code| FP4.decode(code)),
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -6.0]
        );
        assert_eq!(
            [1, 8, 0x38, 0x7e, 0xb9].map(|code| FP8.decode(code)),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]
        );
        assert!(FP8.decode(0xff).is_nan() && FP8.decode(FP8.encode(f32::NAN)).is_nan());
    }

    #[test]
    fn rounding_goes_to_the_nearest_then_to_the_even_and_saturates() {
        for (format, top) in [(FP8, 0x7e), (FP4, 7)] {
            for code in 0..top {
                let tie = (format.decode(code) + format.decode(code + 1)) / 2.0;
                let around = [format.decode(code), tie.next_down(), tie, tie.next_up()];
                let expected = [code, code, code + code % 2, code + 1];
                assert_eq!(around.map(|value| format.encode(value)), expected);
                let negative = expected.map(|code| code | 1 << (format.bits - 1));
                assert_eq!(around.map(|value| format.encode(-value)), negative);
            }
            assert_eq!(
                [1e9, f32::INFINITY].map(|value| format.encode(value)),
                [top; 2]
            );
        }
    }
}
