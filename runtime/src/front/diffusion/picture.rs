//! What a pipeline makes.

use rayon::prelude::*;

use crate::core::{Error, Result};
use crate::front::dense::Array;

const COLOURS: usize = 3;

/// An image in 8-bit RGB.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Picture {
    pub height: usize,
    pub width: usize,
    /// Row by row, with the colours of a pixel side by side.
    pub pixels: Vec<u8>,
}

impl Picture {
    /// From a VAE's sample, in which -1 is black and 1 is white.
    pub(super) fn of(Array { shape, values }: Array) -> Result<Self> {
        let [1, height, width, COLOURS] = shape[..] else {
            return Err(Error::Model(format!(
                "`decode` gives {shape:?}, but a picture is [1, height, width, {COLOURS}]"
            )));
        };
        let level = |value: f32| (255.0 * (value / 2.0 + 0.5)).round_ties_even() as u8;
        Ok(Self {
            height,
            width,
            pixels: values.into_par_iter().map(level).collect(),
        })
    }

    /// The bytes of a PNG file.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, self.width as u32, self.height as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        // Trying every filter on each row takes longer than all the rest.
        encoder.set_filter(png::Filter::Paeth);
        let written = encoder
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&self.pixels).and(writer.finish()));
        written
            .map(|()| file)
            .map_err(|cause| Error::Request(format!("cannot make a PNG: {cause}")))
    }
}
