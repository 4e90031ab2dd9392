//! Files that appear whole or not at all, and never in place of an input.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use shardwright_runtime::AtomicFile;

/// Finds out before the work that a result could not be saved, or would destroy one of the `inputs`
/// or another result.
pub fn check(outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
    for (index, path) in outputs.iter().enumerate() {
        named(path, || {
            let Some(target) = Target::of(path)? else {
                return Ok(());
            };
            if let Some(input) = inputs.iter().find(|input| target.is(input)) {
                bail!("it is `{}`, an input of this run", input.display());
            }
            if outputs[..index].iter().any(|other| target.is(other)) {
                bail!("another result of this run goes there");
            }
            Ok(target.draft().map(drop)?)
        })?;
    }
    Ok(())
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace(path, |file| Ok(file.write_all(contents.as_ref())?))
}

/// The library's own writer has a temporary file that an interrupt would leave behind.
pub fn write_tensors(path: &Path, mut tensors: Vec<(&str, TensorView)>) -> Result<()> {
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype()), *name));
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let data_offsets = (end, end + tensor.data().len());
        end = data_offsets.1;
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        (
            name.to_string(),
            TensorInfo {
                dtype,
                shape,
                data_offsets,
            },
        )
    });
    let mut header = serde_json::to_vec(&Metadata::new(None, infos.collect())?)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    replace(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        Ok(tensors
            .iter()
            .try_for_each(|(_, tensor)| file.write_all(tensor.data()))?)
    })
}

/// A regular file gets the permissions of the original.
pub fn copy(from: &Path, path: &Path) -> Result<()> {
    replace(path, |file| {
        let mut original = File::open(from).with_context(|| from.display().to_string())?;
        if file.metadata()?.is_file() {
            file.set_permissions(original.metadata()?.permissions())?;
        }
        Ok(io::copy(&mut original, file).map(drop)?)
    })
}

fn replace(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    named(path, || {
        let Some(target) = Target::of(path)? else {
            return fill(&mut File::create(path)?);
        };
        let mut draft = target.draft()?;
        fill(&mut draft.file)?;
        draft.file.sync_all()?;
        Ok(draft.persist(&target.0)?)
    })
}

fn named<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().with_context(|| format!("cannot write `{}`", path.display()))
}

/// Where a result goes, past any symbolic links.
struct Target(PathBuf);

impl Target {
    /// `None` for a pipe or a device, which is written to and not replaced.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        match path.metadata() {
            _ if path.to_string_lossy().ends_with(std::path::is_separator) => {
                Err(ErrorKind::IsADirectory.into())
            }
            Ok(old) if old.is_dir() => Err(ErrorKind::IsADirectory.into()),
            Ok(old) if old.permissions().readonly() => Err(ErrorKind::PermissionDenied.into()),
            Ok(old) if !old.is_file() => Ok(None),
            _ => Ok(Some(Self(resolved(path)?))),
        }
    }

    fn is(&self, path: &Path) -> bool {
        // Opening a pipe could block.
        let is_same = || path.is_file() && same_file::is_same_file(path, &self.0).unwrap_or(false);
        resolved(path).is_ok_and(|path| path == self.0) || is_same()
    }

    /// A file that is there keeps its permissions.
    fn draft(&self) -> io::Result<AtomicFile> {
        let draft = AtomicFile::new_in(&self.0.with_file_name(""))?;
        if let Ok(old) = self.0.metadata() {
            draft.file.set_permissions(old.permissions())?;
        }
        Ok(draft)
    }
}

/// The file need not exist, but its folder must.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|cause| {
        let path = std::path::absolute(path)?;
        // A circle of links fails in another way.
        if let Ok(linked) = path.read_link() {
            return match cause.kind() {
                ErrorKind::NotFound => resolved(&path.with_file_name("").join(linked)),
                _ => Err(cause),
            };
        }
        let name = path.file_name().ok_or(ErrorKind::IsADirectory)?;
        Ok(path.with_file_name("").canonicalize()?.join(name))
    })
}
