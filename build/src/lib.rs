//! Compiles `.model` files from a build script. `docs/rust.md` is the guide.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use shardwright_codegen::DEFAULT_RUNTIME;
use shardwright_dsl::Diagnostics;

/// A `.model` file, and how to compile it.
pub struct Build {
    model: PathBuf,
    unfused: bool,
}

/// Why a build failed. It prints as its message also when `main` returns it.
pub struct Error(String);

impl Build {
    /// In a build script, a relative path starts at the package's root.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            unfused: false,
        }
    }

    /// Adds `pub mod unfused`: the same items with no fusion, to test against.
    pub fn unfused(self) -> Self {
        Self {
            unfused: true,
            ..self
        }
    }

    /// Writes `tiny.model` as `tiny.rs` in `OUT_DIR`, for `include!`. Cargo runs the script again
    /// when the model or an import changes, and shows the model's warnings.
    pub fn compile(&self) -> Result<(), Error> {
        let folder = env::var_os("OUT_DIR");
        let folder = folder.ok_or(Error("OUT_DIR is not set: call this from build.rs".into()))?;
        let model = shardwright_dsl::check_file(&self.model)?;
        for path in model.sources.paths() {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        for line in shardwright_codegen::warnings(&model)?.to_string().lines() {
            println!("cargo::warning={line}");
        }
        let mut rust = shardwright_codegen::rust(&model, DEFAULT_RUNTIME)?;
        if self.unfused {
            rust += &shardwright_codegen::unfused(&model, DEFAULT_RUNTIME)?;
        }
        let name = self.model.file_name().unwrap_or_default();
        let file = Path::new(&folder).join(name).with_extension("rs");
        fs::write(&file, rust).map_err(|cause| Error(format!("{}: {cause}", file.display())))
    }
}

impl From<Diagnostics> for Error {
    fn from(errors: Diagnostics) -> Self {
        Self(format!("the model does not compile\n\n{errors}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
