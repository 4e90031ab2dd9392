//! Whether a tactic gives what the default gives, but for the order of its sums.

use rayon::prelude::*;

use crate::Dtype;

const TASK_ELEMENTS: usize = 1 << 16;
/// One element may be off by this many times the tolerance of the whole.
const OUTLIER: f64 = 16.0;

/// How `found` is wrong, if it is. `dtype` is that of the run.
pub(super) fn fault(found: &[f32], expected: &[f32], dtype: Dtype) -> Option<String> {
    // A few roundings of the type. FP8 tensor cores sum less exactly than f16 rounds.
    let tolerance = match dtype {
        Dtype::F32 => 1e-4,
        Dtype::F16 => 4e-3,
        Dtype::Bf16 => 1e-2,
    };
    let over_pairs = |term: &(dyn Fn(f64, f64) -> f64 + Sync), join: fn(f64, f64) -> f64| {
        let tasks = (found.par_chunks(TASK_ELEMENTS)).zip(expected.par_chunks(TASK_ELEMENTS));
        let of_task = |(found, expected): (&[f32], &[f32])| {
            // Where the default overflows, there is nothing to compare with.
            let pairs = found.iter().zip(expected).filter(|(_, b)| b.is_finite());
            pairs.fold(0.0, |all, (&a, &b)| join(all, term(a.into(), b.into())))
        };
        tasks.map(of_task).reduce(|| 0.0, join)
    };
    let add = |a, b| a + b;
    let squares = over_pairs(&|_, b| b * b, add).max(f64::MIN_POSITIVE);
    let whole = (over_pairs(&|a, b| (a - b).powi(2), add) / squares).sqrt();
    let usual = (squares / expected.len().max(1) as f64).sqrt();
    let worst = over_pairs(&|a, b| (a - b).abs() / b.abs().max(usual), f64::max);
    let is_right = whole <= tolerance && worst <= OUTLIER * tolerance;
    (!is_right).then(|| {
        format!("its result is off by {whole:.1e} of the default's, and by {worst:.1e} at worst")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_one_wrong_element_does_not() {
        let expected = Vec::from_iter((0..200_000).map(|n| (n as f32).sin()));
        let rounded = expected.iter().map(|&x| half::bf16::from_f32(x).to_f32());
        let rounded = Vec::from_iter(rounded);
        assert_eq!(fault(&rounded, &expected, Dtype::Bf16), None);
        assert!(fault(&rounded, &expected, Dtype::F32).is_some());
        for wrong in [expected[70_000] + 0.5, f32::NAN, f32::INFINITY] {
            let mut found = rounded.clone();
            found[70_000] = wrong;
            assert!(fault(&found, &expected, Dtype::Bf16).is_some());
        }
    }

    #[test]
    fn zeros_and_shared_overflows_are_equal() {
        let values = [0.0, f32::INFINITY, f32::NAN];
        assert_eq!(fault(&values, &values, Dtype::F16), None);
        assert!(fault(&[1.0], &[0.0], Dtype::F16).is_some());
    }
}
