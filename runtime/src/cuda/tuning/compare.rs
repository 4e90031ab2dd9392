//! Whether a tactic gives what the default gives, but for the order of its sums.

use rayon::prelude::*;

use crate::core::Dtype;

/// Each run of this many bytes is judged by itself, so that a small wrong part cannot hide.
const RUN_BYTES: usize = 1 << 17;
/// One element may be off by this many times the tolerance of its run.
const OUTLIER: f64 = 16.0;

/// How `found` is wrong, if it is. It holds `stored` numbers, from a model that runs in `dtype`.
pub(crate) fn fault(found: &[u8], expected: &[u8], stored: Dtype, dtype: Dtype) -> Option<String> {
    // A few roundings of the type. FP8 tensor cores sum less exactly than f16 rounds.
    let tolerance = match dtype {
        Dtype::F32 => 1e-4,
        Dtype::F16 => 4e-3,
        Dtype::Bf16 => 1e-2,
    };
    let runs = found
        .par_chunks(RUN_BYTES)
        .zip(expected.par_chunks(RUN_BYTES));
    let differing = runs.filter(|(found, expected)| found != expected);
    differing.find_map_first(|(found, expected)| {
        let (whole, worst) = errors(&stored.decode_all(found), &stored.decode_all(expected));
        let is_right = whole <= tolerance && worst <= OUTLIER * tolerance;
        (!is_right).then(|| {
            format!(
                "its result is off by {whole:.1e} of the default's, and by {worst:.1e} at worst"
            )
        })
    })
}

/// The relative L2 error, and the largest of any element at its own size or else at the usual one.
fn errors(found: &[f32], expected: &[f32]) -> (f64, f64) {
    // Where the default overflows, there is nothing to compare with.
    let pairs = found.iter().zip(expected).filter(|(_, b)| b.is_finite());
    let pairs = pairs.map(|(&a, &b)| (f64::from(a), f64::from(b)));
    let (mut distance, mut squares, mut written) = (0.0, f64::MIN_POSITIVE, 0_usize);
    for (a, b) in pairs.clone() {
        distance += (a - b) * (a - b);
        squares += b * b;
        // The rows of picks that fell to other ranks stay zeros.
        written += usize::from(b != 0.0);
    }
    let usual = (squares / written.max(1) as f64).sqrt();
    let each = pairs.map(|(a, b)| (a - b).abs() / b.abs().max(usual));
    ((distance / squares).sqrt(), each.fold(0.0, f64::max))
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;

    use super::*;

    fn is_wrong(found: &[f32], expected: &[f32], dtype: Dtype) -> bool {
        fault(cast_slice(found), cast_slice(expected), Dtype::F32, dtype).is_some()
    }

    #[test]
    fn rounding_passes_and_one_wrong_element_does_not() {
        let expected = Vec::from_iter((0..200_000).map(|n| (n as f32).sin()));
        let rounded = expected.iter().map(|&x| half::bf16::from_f32(x).to_f32());
        let rounded = Vec::from_iter(rounded);
        assert!(!is_wrong(&rounded, &expected, Dtype::Bf16));
        assert!(is_wrong(&rounded, &expected, Dtype::F32));
        for wrong in [expected[70_000] + 0.5, f32::NAN, f32::INFINITY] {
            let mut found = rounded.clone();
            found[70_000] = wrong;
            assert!(is_wrong(&found, &expected, Dtype::Bf16));
        }
    }

    #[test]
    fn zeros_and_overflows_in_the_default_raise_no_alarm() {
        let (mut found, mut expected) = (vec![0.0; 9000], vec![0.0; 9000]);
        found[..3].copy_from_slice(&[1.0, 0.004, 7.0]);
        expected[..3].copy_from_slice(&[1.0, 0.001, f32::INFINITY]);
        assert!(!is_wrong(&found, &expected, Dtype::Bf16));
        assert!(is_wrong(&[1.0], &[0.0], Dtype::Bf16));
    }
}
