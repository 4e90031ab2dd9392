//! Where the elements of a strided tensor lie.

use std::ops::Range;

/// The offset of each element, given each dimension's indices and stride. The last runs fastest.
pub(crate) fn strided(
    start: usize,
    dimensions: impl IntoIterator<Item = (Range<usize>, usize)>,
) -> Vec<usize> {
    dimensions
        .into_iter()
        .fold(vec![start], |outer, (indices, stride)| {
            let along = |first| indices.clone().map(move |index| first + index * stride);
            outer.into_iter().flat_map(along).collect()
        })
}
