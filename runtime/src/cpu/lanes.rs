//! Arithmetic without branches or calls, which the compiler turns into vector instructions.

use half::{bf16, f16};

use crate::core::Dtype;

/// The values in the widest vector, and so a whole number of any narrower one.
pub(super) const LANES: usize = 16;

/// Runs `work` compiled for the widest vectors that this processor has.
///
/// Only what is inlined gets them, so the closure and all it calls are `#[inline(always)]`.
#[inline(always)]
pub(super) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// A type that weights are kept in.
pub(super) trait Element: bytemuck::Pod + Sync {
    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        const REBIAS: u32 = (127 - 15) << 23;
        let bits = u32::from(self.to_bits());
        let magnitude = bits & 0x7fff;
        let rebias = if magnitude >= 0x7c00 {
            2 * REBIAS
        } else {
            REBIAS
        };
        let normal = f32::from_bits((magnitude << 13) + rebias);
        let subnormal = magnitude as i32 as f32 / (1 << 24) as f32;
        let value = if magnitude < 0x400 { subnormal } else { normal };
        f32::from_bits(value.to_bits() | (bits & 0x8000) << 16)
    }
}

pub(super) fn widen<E: Element>(from: &[E], to: &mut [f32]) {
    vectorized(
        #[inline(always)]
        || {
            for (to, from) in to.iter_mut().zip(from) {
                *to = from.widen();
            }
        },
    );
}

/// Rounds each value to the nearest that `dtype` holds.
pub(super) fn round(values: &mut [f32], dtype: Dtype) {
    vectorized(
        #[inline(always)]
        || match dtype {
            Dtype::F32 => {}
            Dtype::Bf16 => values
                .iter_mut()
                .for_each(|value| *value = round_to_bf16(*value)),
            Dtype::F16 => values
                .iter_mut()
                .for_each(|value| *value = round_to_f16(*value)),
        },
    );
}

#[inline(always)]
fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() {
        value
    } else {
        f32::from_bits(rounded)
    }
}

#[inline(always)]
fn round_to_f16(value: f32) -> f32 {
    // Adding a number 2^13 times as large pushes out the 13 bits that f16 lacks.
    let exponent = (value.to_bits() >> 23 & 0xff).clamp(127 - 14, 127 + 15);
    let large = f32::from_bits((exponent + 13) << 23);
    let rounded = (value.abs() + large) - large;
    let rounded = if rounded > f16::MAX.to_f32_const() {
        f32::INFINITY
    } else {
        rounded
    };
    rounded.copysign(value)
}

/// `e^x` for `x <= 0`. Cutting off early keeps slow subnormal numbers out of later matmuls.
#[inline(always)]
pub(super) fn exp_of_negative(x: f32) -> f32 {
    const UNDERFLOW: f32 = -60.0;
    let power = crate::core::exp(if x < UNDERFLOW { UNDERFLOW } else { x });
    if x < UNDERFLOW { 0.0 } else { power }
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Independent sums, which a processor keeps in one vector.
    const SUMS: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<SUMS>(), b.as_chunks::<SUMS>());
    let mut sums = [0.0; SUMS];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    rest.chain(sums).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn every_narrow_value_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            assert!(same(half.widen(), half.to_f32()), "{bits:#x}");
            assert!(same(brain.widen(), brain.to_f32()), "{bits:#x}");
        }
    }

    #[test]
    fn rounding_agrees_with_the_half_crate_at_and_beside_every_tie() {
        for tie in (0..=u32::MAX).step_by(1 << 12) {
            for value in [tie.wrapping_sub(1), tie, tie + 1].map(f32::from_bits) {
                assert!(
                    same(round_to_f16(value), f16::from_f32(value).to_f32()),
                    "{value}"
                );
                assert!(
                    same(round_to_bf16(value), bf16::from_f32(value).to_f32()),
                    "{value}"
                );
            }
        }
    }

    #[test]
    fn exp_is_accurate() {
        for x in (0..60_000).map(|step| step as f32 / -1000.0) {
            let error = f64::from(exp_of_negative(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.5e-7, "{x}");
        }
        assert_eq!(exp_of_negative(f32::NEG_INFINITY), 0.0);
        assert!(exp_of_negative(f32::NAN).is_nan());
    }
}
