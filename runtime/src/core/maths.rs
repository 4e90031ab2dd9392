//! Maths for the CPU twins of generated kernels.

pub use libm::erff as erf;

/// `e^x`, to about two units in the last place. Unlike `f32::exp`, a loop over it vectorises.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // The sum's low bits are the nearest integer `n`, and `e^x = 2^n * e^r` for a small `r`.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LN_2_HEAD: f32 = 355.0 / 512.0;
    const LN_2_TAIL: f32 = (std::f64::consts::LN_2 - LN_2_HEAD as f64) as f32;
    // Beyond these bounds the result is 0 or infinite already.
    let x = x.clamp(-105.0, 89.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = x - n * LN_2_HEAD - n * LN_2_TAIL;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * r + 1.0 / factorial;
    }
    // In two factors, since `2^n` itself may be out of range.
    let n = shifted
        .to_bits()
        .wrapping_sub(ROUNDER.to_bits())
        .cast_signed();
    let power = |n: i32| f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23);
    series * power(n >> 1) * power(n - (n >> 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_the_whole_range() {
        for x in (-87_000..88_700).map(|step| step as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.5e-7, "{x}");
        }
        for x in [
            f32::NEG_INFINITY,
            -1e30,
            -104.0,
            -100.0,
            0.0,
            88.73,
            1e30,
            f32::INFINITY,
        ] {
            assert_eq!(exp(x), x.exp(), "{x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}
