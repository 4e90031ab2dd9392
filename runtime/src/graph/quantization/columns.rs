//! Puts a rank's columns of a 4-bit matrix into blocks that each lie within one of the checkpoint's groups.

use itertools::Itertools;

use crate::core::{Dtype, Format, Tiled};

const BLOCKS: [usize; 4] = [128, 64, 32, 16];
/// Stands for a column that only fills a block.
pub(crate) const FILLER: i32 = -1;

/// The group of each of these columns. Without `indices`, groups are runs of neighbours.
pub(crate) fn groups_of(columns: &[usize], format: Format, indices: Option<&[u32]>) -> Vec<u32> {
    let group = |&column: &usize| {
        indices.map_or((column / format.block_columns()) as u32, |all| all[column])
    };
    columns.iter().map(group).collect()
}

/// The smallest layout that serves each expert's `groups`. It keeps the columns in their order if it can.
pub(super) fn tiled(format: Format, dtype: Dtype, rows: usize, groups: &[Vec<u32>]) -> Tiled {
    let in_order = |block_columns| Tiled {
        format,
        dtype,
        rows,
        width: groups[0].len(),
        block_columns,
        is_reordered: false,
    };
    let is_whole = |&block: &usize| {
        groups
            .iter()
            .flat_map(|it| it.chunks(block))
            .all(|it| it.iter().all_equal())
    };
    // The kernels have none that are wider than the format's own, even for a slice within one group.
    let widest = format.block_columns().next_power_of_two().max(BLOCKS[3]);
    let blocks = || BLOCKS.into_iter().filter(|&block| block <= widest);
    if let Some(block) = blocks().find(is_whole) {
        return in_order(block);
    }
    let sizes = Vec::from_iter(groups.iter().map(|it| it.iter().counts()));
    let reordered = |block: usize| {
        let widths = sizes
            .iter()
            .map(|it| it.values().map(|size| size.next_multiple_of(block)).sum());
        Tiled {
            width: widths.fold(0, usize::max),
            is_reordered: true,
            ..in_order(block)
        }
    };
    let smallest = blocks().map(reordered).min_by_key(|it| it.bytes());
    smallest.expect("there are blocks")
}

/// Which of the rank's columns lies at each place.
pub(crate) fn order(tiled: Tiled, groups: &[u32]) -> Vec<i32> {
    let columns = 0..groups.len() as i32;
    if !tiled.is_reordered {
        return columns.collect();
    }
    let group = |&column: &i32| groups[column as usize];
    let mut order = Vec::new();
    for (_, columns) in &columns.sorted_by_key(group).chunk_by(group) {
        order.extend(columns);
        order.resize(order.len().next_multiple_of(tiled.block_columns), FILLER);
    }
    order.resize(tiled.width, FILLER);
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_column_lies_once_in_a_block_of_its_own_group() {
        let format = Format::integers(4, 64, false);
        let scattered = Vec::from_iter((0..512).map(|column| column * 37 % 512 / 64));
        for (run, indices, expected) in [
            (64..320, None, (false, 64, 256)),
            (64..96, None, (false, 64, 32)),
            (32..136, None, (false, 32, 104)),
            (40..100, None, (true, 64, 128)),
            (0..512, Some(&scattered[..]), (true, 64, 512)),
            (100..300, Some(&scattered[..]), (true, 32, 256)),
        ] {
            let groups = groups_of(&Vec::from_iter(run), format, indices);
            let tiled = tiled(format, Dtype::Bf16, 4096, std::slice::from_ref(&groups));
            assert_eq!(
                (tiled.is_reordered, tiled.block_columns, tiled.width),
                expected
            );
            let order = order(tiled, &groups);
            let real = |places: &[i32]| {
                Vec::from_iter(places.iter().filter_map(|&it| usize::try_from(it).ok()))
            };
            assert!(real(&order).into_iter().sorted().eq(0..groups.len()));
            for block in order.chunks(tiled.block_columns) {
                assert!(real(block).iter().map(|&column| groups[column]).all_equal());
            }
        }
    }
}
