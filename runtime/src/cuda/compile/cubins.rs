//! Compiled kernels, kept on disk so that a second start compiles nothing.
//!
//! A file is named by the hash of all that went into it, and ends with the hash of its cubin. Any
//! file can be deleted at any time.

use std::path::{Path, PathBuf};
use std::{fs, io};

use xxhash_rust::xxh3::xxh3_128;

use super::source::Source;
use crate::core::{Result, atomic};
use crate::cuda::sys::nvrtc;

pub(crate) fn folder() -> Option<PathBuf> {
    Some(crate::core::cache_folder()?.join("kernels"))
}

pub(crate) fn cubin(source: &Source, sm: usize) -> Result<Vec<u8>> {
    let (text, options) = (source.text(), nvrtc::options(sm));
    let recipe = format!("{:?} {options:?} {text}", nvrtc::version()?);
    let name = format!("{}-{:032x}.cubin", source.name, xxh3_128(recipe.as_bytes()));
    let path = folder().map(|folder| folder.join(name));
    if let Some(cubin) = path.as_deref().and_then(read) {
        return Ok(cubin);
    }
    tracing::info!(kernel = source.name, "compiling");
    let (cubin, _) = nvrtc::compile(&text, &options)?;
    if let Some(Err(error)) = path.as_deref().map(|path| write(path, &cubin)) {
        tracing::info!(%error, ?path, "a compiled kernel cannot be kept");
    }
    Ok(cubin)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (cubin, checksum) = file.split_last_chunk()?;
    (xxh3_128(cubin).to_le_bytes() == *checksum).then(|| cubin.to_vec())
}

fn write(path: &Path, cubin: &[u8]) -> io::Result<()> {
    atomic::write(path, &[cubin, &xxh3_128(cubin).to_le_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/one.cubin");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        fs::write(&path, &fs::read(&path).unwrap()[1..]).unwrap();
        assert_eq!(read(&path), None);
    }
}
