//! How whole units are dealt out to ranks.

use std::cmp::Reverse;
use std::ops::Range;

/// A long axis is cut at multiples of this, since tensor cores need rows that start on 16 bytes.
const GRAIN: usize = 8;
/// With this many grains for each rank, one more or less hardly unbalances them.
const LEAST_GRANULARITY: usize = 32;

/// The range of each nested axis that rank `index` holds, among ranks of these weights.
///
/// Whole outer units are dealt out while there are enough. Beyond that, ranks are dealt to the
/// units, and those that share one split the next axis. The last is cut at multiples of `block`, if that
/// leaves each rank something.
pub(super) fn nested_parts(
    sizes: &[usize],
    block: usize,
    weights: &[u128],
    index: usize,
) -> Vec<Range<usize>> {
    let Some((&units, inner)) = sizes.split_first() else {
        return Vec::new();
    };
    let (outer, tp_size) = if weights.len() <= units {
        let is_long = units >= GRAIN * LEAST_GRANULARITY * weights.len();
        let has_blocks = block > 1 && inner.is_empty() && units.div_ceil(block) >= weights.len();
        let grain = match (has_blocks, is_long) {
            (true, _) => block,
            (_, true) => GRAIN,
            _ => 1,
        };
        let granularity = run(&apportion(units.div_ceil(grain), weights), index);
        (
            granularity.start * grain..units.min(granularity.end * grain),
            index..index + 1,
        )
    } else {
        let room = inner
            .iter()
            .fold(1, |room: usize, &size| room.saturating_mul(size));
        let rank_runs = rank_runs(units, weights, room.max(weights.len().div_ceil(units)));
        let unit = rank_runs.partition_point(|ranks| ranks.end <= index);
        (unit..unit + 1, rank_runs[unit].clone())
    };
    let mut parts = nested_parts(
        inner,
        block,
        &weights[tp_size.clone()],
        index - tp_size.start,
    );
    parts.insert(0, outer);
    parts
}

/// How many of `units` each weight gets: by largest remainder, the lowest first among equals, and
/// at least one.
pub(super) fn apportion(units: usize, weights: &[u128]) -> Vec<usize> {
    let mut counts = vec![1; weights.len()];
    let (mut units, mut total) = (units as u128, weights.iter().sum::<u128>());
    // The lightest keep their one unit, until each of the others has earned one of what is left.
    let mut open = Vec::from_iter(0..weights.len());
    open.sort_by_key(|&index| Reverse(weights[index]));
    while let [_, .., lightest] = open[..]
        && weights[lightest] * units < total
    {
        (units, total) = (units - 1, total - weights[lightest]);
        open.pop();
    }
    let mut left = units as usize;
    for &index in &open {
        counts[index] = (weights[index] * units / total) as usize;
        left -= counts[index];
    }
    open.sort_by_key(|&index| (Reverse(weights[index] * units % total), index));
    open[..left].iter().for_each(|&index| counts[index] += 1);
    counts
}

/// One of so many runs of `count` units. The lowest take the remainder.
pub(crate) fn even_run(count: usize, runs: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (count / runs) + index.min(count % runs);
    start(index)..start(index + 1)
}

/// Deals runs of ranks to fewer `units`, at most `room` to each. Every unit is the same work, so
/// each run in turn takes the size that makes it, or the mean of those to come, least light.
fn rank_runs(units: usize, weights: &[u128], room: usize) -> Vec<Range<usize>> {
    let ranks = weights.len();
    let mut before = vec![0];
    weights
        .iter()
        .for_each(|weight| before.push(before[before.len() - 1] + weight));
    let mut start = 0;
    let ranks = |later: usize| {
        let earliest = (start + 1).max(ranks.saturating_sub(later.saturating_mul(room)));
        let latest = start.saturating_add(room).min(ranks - later);
        let lighter = |&end: &usize| {
            ((before[end] - before[start]) * later as u128).min(before[ranks] - before[end])
        };
        let end = (earliest..=latest).max_by_key(lighter);
        let ranks = start..end.expect("the runs have room for every rank");
        start = ranks.end;
        ranks
    };
    (0..units).rev().map(ranks).collect()
}

/// Where part `index` lies, among parts of these lengths.
pub(super) fn run(lengths: &[usize], index: usize) -> Range<usize> {
    let start = lengths[..index].iter().sum();
    start..start + lengths[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The heads of each rank, of `kv` groups of `group`.
    fn heads(kv: usize, group: usize, weights: &[u128]) -> Vec<Range<usize>> {
        let of_rank = |index| {
            let [outer, inner] = &nested_parts(&[kv, group], 1, weights, index)[..] else {
                panic!("a range for each axis")
            };
            assert!(outer.len() == 1 || inner.len() == group);
            outer.start * group + inner.start..(outer.end - 1) * group + inner.end
        };
        (0..weights.len()).map(of_rank).collect()
    }

    #[test]
    fn among_equals_the_lowest_take_the_remainder() {
        assert_eq!(apportion(61, &[1; 4]), [16, 15, 15, 15]);
        for many in 1..=24 {
            for few in 1..=many {
                let even =
                    Vec::from_iter((0..few).map(|at| many / few + usize::from(at < many % few)));
                assert_eq!(apportion(many, &vec![3; few]), even);
                let rank_runs = rank_runs(few, &vec![3; many], many);
                assert_eq!(Vec::from_iter(rank_runs.iter().map(Range::len)), even);
            }
        }
    }

    #[test]
    fn shares_go_by_largest_remainder_and_leave_each_rank_a_unit() {
        assert_eq!(apportion(8, &[2, 1, 1]), [4, 2, 2]);
        assert_eq!(apportion(10, &[3, 2, 1]), [5, 3, 2]);
        assert_eq!(apportion(4, &[1, 100, 1]), [1, 2, 1]);
        assert_eq!(
            apportion(1 << 24, &[1, u64::MAX.into()]),
            [1, (1 << 24) - 1]
        );
    }

    #[test]
    fn a_long_axis_is_cut_where_tensor_cores_can_start() {
        assert_eq!(heads(14336, 1, &[1; 3]), [0..4784, 4784..9560, 9560..14336]);
        assert_eq!(heads(1001, 1, &[1; 2]), [0..504, 504..1001]);
        assert_eq!(heads(173, 1, &[1; 2]), [0..87, 87..173]);
    }

    #[test]
    fn ranks_that_share_a_group_weigh_as_much_as_the_others() {
        assert_eq!(heads(2, 4, &[2, 1, 1]), [0..4, 4..6, 6..8]);
        assert_eq!(heads(2, 4, &[1, 3, 4]), [0..1, 1..4, 4..8]);
        assert_eq!(heads(2, 2, &[9, 1, 1, 1]), [0..1, 1..2, 2..3, 3..4]);
    }

    #[test]
    fn every_head_has_exactly_one_rank() {
        let patterns: [&[u128]; 4] = [&[1], &[2, 1, 1], &[1, 50], &[1, 1, 1, 1, u64::MAX.into()]];
        for (kv, group) in [(3, 3), (4, 2), (1, 5), (7, 1), (2, 8)] {
            for (ranks, pattern) in (1..=kv * group).flat_map(|n| patterns.map(|of| (n, of))) {
                let weights = Vec::from_iter(pattern.iter().copied().cycle().take(ranks));
                let heads = heads(kv, group, &weights);
                assert!(heads.iter().all(|run| !run.is_empty()));
                assert!(heads.into_iter().flatten().eq(0..kv * group));
            }
        }
    }
}
