//! A kernel's text: constants written for one use, then files that are the same for all.

use std::fmt::Write;

use include_dir::{Dir, include_dir};
use xxhash_rust::xxh3::xxh3_64;

use crate::core::{Dtype, Format};

/// A file in `kernels/`, as its name and its text.
pub(crate) type File = (&'static str, &'static str);

macro_rules! files {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../kernels/", $name)))),*]
    };
}
pub(crate) use files;

const COMMON: &[File] = files!["common.cuh", "codes.cuh", "step.cuh", "region.cuh"];

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// The kernel's function.
    pub name: &'static str,
    /// With the name, this tells one source from another.
    pub given: String,
    files: Vec<File>,
}

impl Source {
    pub(super) fn new(name: &'static str, files: &'static [File]) -> Self {
        Self {
            name,
            given: String::new(),
            files: files.to_vec(),
        }
    }

    pub(super) fn then(mut self, files: &[File]) -> Self {
        self.files.extend(files);
        self
    }

    pub(super) fn line(mut self, line: impl std::fmt::Display) -> Self {
        let _ = writeln!(self.given, "{line}");
        self
    }

    pub(super) fn int(self, name: &str, value: usize) -> Self {
        self.line(format_args!("constexpr int {name} = {value};"))
    }

    pub(super) fn long(self, name: &str, value: usize) -> Self {
        self.line(format_args!("constexpr i64 {name} = {value};"))
    }

    pub(super) fn format(self, format: Option<Format>) -> Self {
        let name = match format {
            None => "PLAIN",
            Some(Format::Fp8) => "FP8",
            Some(Format::Fp8Blocks) => "FP8_BLOCKS",
            Some(Format::Nvfp4) => "NVFP4",
        };
        self.line(format_args!("constexpr Format FORMAT = {name};"))
    }

    /// The run's type, or FP8 in its place.
    pub(super) fn cached(self, name: &str, is_fp8: bool) -> Self {
        self.line(format_args!(
            "using {name} = {};",
            if is_fp8 { "fp8" } else { "T" }
        ))
    }

    pub(super) fn float(self, name: &str, value: f32) -> Self {
        self.line(format_args!("constexpr float {name} = {value:e}f;"))
    }

    pub(super) fn flag(self, name: &str, value: bool) -> Self {
        self.line(format_args!("constexpr bool {name} = {value};"))
    }

    pub(super) fn dtype(self, name: &str, dtype: Dtype) -> Self {
        self.line(format_args!("using {name} = {dtype};"))
    }

    pub fn text(&self) -> String {
        let given = [("given", self.given.as_str())];
        let parts = COMMON.iter().chain(&given).chain(&self.files);
        parts
            .map(|(name, text)| format!("#line 1 \"{name}\"\n{text}"))
            .collect()
    }
}

/// It changes with any kernel.
pub(crate) fn kernels_digest() -> u64 {
    static KERNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/cuda/kernels");
    let digests = KERNELS.files().map(|file| xxh3_64(file.contents()));
    digests.fold(0, u64::wrapping_add)
}
