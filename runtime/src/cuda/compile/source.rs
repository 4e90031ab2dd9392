//! A kernel's text: constants written for one use, then files that are the same for all.

use std::fmt::Write;

use include_dir::{Dir, include_dir};
use xxhash_rust::xxh3::xxh3_64;

use super::declare::{CudaStruct, Param};
use crate::core::{Dtype, Format};
use crate::cuda::sys::Argument;

/// A file of CUDA C++, as its name and its text.
pub(crate) type File = (&'static str, &'static str);

/// A list of files. A name is that of a file beside the caller's, and a constant is another folder's.
macro_rules! files {
    (@one $name:literal) => {
        ($name, include_str!($name))
    };
    (@one $file:ident) => {
        $file
    };
    ($($file:tt),*) => {
        &[$(files!(@one $file)),*]
    };
}
pub(crate) use files;

const COMMON: &[File] = files!["common.cuh", "minifloat.cuh"];
pub(crate) const TENSOR_CORES: File = files!["tensor_cores.cuh"][0];
pub(crate) const HOPPER: File = files!["hopper.cuh"][0];
pub(crate) const CLUSTERS: File = files!["cluster.cuh"][0];
pub(crate) const RING: File = files!["ring.cuh"][0];
pub(crate) const TMA: File = files!["tma.cuh"][0];

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// The kernel's function.
    pub name: &'static str,
    /// With the name, this tells one source from another.
    pub given: String,
    /// What `given` builds on.
    headers: Vec<File>,
    files: Vec<File>,
    /// What can be checked only after the files.
    checks: String,
}

impl Source {
    pub fn new(name: &'static str, files: &'static [File]) -> Self {
        Self {
            name,
            given: String::new(),
            headers: COMMON.to_vec(),
            files: files.to_vec(),
            checks: String::new(),
        }
    }

    pub fn then(mut self, files: &[File]) -> Self {
        self.files.extend(files);
        self
    }

    /// Puts a file before the constants, unless it is there.
    pub fn after(mut self, header: File) -> Self {
        if self.headers.iter().all(|&(name, _)| name != header.0) {
            self.headers.push(header);
        }
        self
    }

    pub fn declare<T: CudaStruct>(self) -> Self {
        self.line(T::DEFINITION)
    }

    /// Defines `PARAMS`, which is the parameter list of every kernel.
    pub(super) fn with_params(mut self, params: &[Param]) -> Self {
        let mut list = Vec::new();
        for Param {
            c_type,
            name,
            value,
        } in params
        {
            list.push(match value {
                Argument::Scalar(_) => format!("{c_type} {name}"),
                _ => format!("const __grid_constant__ {c_type} {name}"),
            });
            if let Argument::Struct(words) = value {
                let _ = writeln!(
                    self.checks,
                    "static_assert(ceil_div(sizeof({c_type}), 8) == {});",
                    words.len()
                );
            }
        }
        self.line(format_args!("#define PARAMS {}", list.join(", ")))
    }

    pub fn line(mut self, line: impl std::fmt::Display) -> Self {
        let _ = writeln!(self.given, "{line}");
        self
    }

    pub fn int(self, name: &str, value: usize) -> Self {
        self.line(format_args!("constexpr int {name} = {value};"))
    }

    pub fn long(self, name: &str, value: usize) -> Self {
        self.line(format_args!("constexpr i64 {name} = {value};"))
    }

    /// `None` stands for elements of the run's type.
    pub fn format(self, format: Option<Format>) -> Self {
        let element = format.map_or("PLAIN".into(), |format| {
            format!("{:?}", format.element).to_uppercase()
        });
        let scale = format
            .and_then(Format::block_scale)
            .map_or("NO".into(), |scale| format!("{scale:?}").to_uppercase());
        self.line(format_args!("constexpr ElementType ELEMENT = {element};"))
            .line(format_args!(
                "constexpr ScaleType BLOCK_SCALE = {scale}_SCALE;"
            ))
            .flag(
                "HAS_ROW_SCALES",
                format.is_some_and(|format| format.has_row_scales),
            )
    }

    /// The run's type, or FP8 in its place.
    pub fn cached(self, name: &str, is_fp8: bool) -> Self {
        self.line(format_args!(
            "using {name} = {};",
            if is_fp8 { "fp8" } else { "T" }
        ))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.line(format_args!("constexpr float {name} = {value:e}f;"))
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.line(format_args!("constexpr bool {name} = {value};"))
    }

    pub fn dtype(self, name: &str, dtype: Dtype) -> Self {
        self.line(format_args!("using {name} = {dtype};"))
    }

    pub fn text(&self) -> String {
        let given = [("given", self.given.as_str())];
        let checks = [("checks", self.checks.as_str())];
        let parts = self
            .headers
            .iter()
            .chain(&given)
            .chain(&self.files)
            .chain(&checks);
        parts
            .map(|(name, text)| format!("#line 1 \"{name}\"\n{text}"))
            .collect()
    }
}

/// It changes with the kernel of any operation, and with how any is launched.
pub(crate) fn kernels_digest() -> u64 {
    static FOLDERS: [Dir; 2] = [
        include_dir!("$CARGO_MANIFEST_DIR/src/cuda/compile"),
        include_dir!("$CARGO_MANIFEST_DIR/src/cuda/ops"),
    ];
    fn digest(folder: &Dir) -> u64 {
        let files = folder.files().map(|file| xxh3_64(file.contents()));
        files
            .chain(folder.dirs().map(digest))
            .fold(0, u64::wrapping_add)
    }
    FOLDERS.iter().map(digest).fold(0, u64::wrapping_add)
}
