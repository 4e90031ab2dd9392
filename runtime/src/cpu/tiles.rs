//! Cuts an output into rectangles that threads fill independently.

/// A rectangle of a matrix.
pub(super) struct Tile<'a> {
    pub first_row: usize,
    pub first_column: usize,
    pub rows: Vec<&'a mut [f32]>,
}

/// Cuts dense rows of `pitch` values into tiles of at most `height` by `width`.
pub(super) fn cut(values: &mut [f32], pitch: usize, height: usize, width: usize) -> Vec<Tile<'_>> {
    let mut tiles = Vec::new();
    for (index, band) in values.chunks_mut(height * pitch).enumerate() {
        let first_tile = tiles.len();
        tiles.extend((0..pitch).step_by(width).map(|first_column| Tile {
            first_row: index * height,
            first_column,
            rows: Vec::with_capacity(band.len() / pitch),
        }));
        for row in band.chunks_mut(pitch) {
            for (tile, piece) in tiles[first_tile..].iter_mut().zip(row.chunks_mut(width)) {
                tile.rows.push(piece);
            }
        }
    }
    tiles
}

impl Tile<'_> {
    pub fn width(&self) -> usize {
        self.rows[0].len()
    }
}
