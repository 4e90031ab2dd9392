//! A checkpoint's tensors by name, in the files that are mapped for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::config::ConfigFile;
use super::files::{list_folder, open_regular, refuse_lfs_pointer};
use super::layout::Layout;
use super::quantized::CODE_ENDINGS;
use crate::core::{Error, Result};

/// A tensor as it lies in its file.
#[derive(Clone, Copy)]
pub(crate) struct StoredTensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    /// Little-endian and row-major, at any alignment.
    pub bytes: &'a [u8],
    pub file: &'a Path,
}

impl StoredTensor<'_> {
    pub fn float_type(&self) -> Option<crate::core::Dtype> {
        match self.dtype {
            Dtype::F32 => Some(crate::core::Dtype::F32),
            Dtype::BF16 => Some(crate::core::Dtype::Bf16),
            Dtype::F16 => Some(crate::core::Dtype::F16),
            _ => None,
        }
    }

    /// Empty unless it holds floats.
    pub fn values(&self) -> Vec<f32> {
        (self.float_type()).map_or(Vec::new(), |dtype| dtype.decode_all(self.bytes))
    }

    /// Its value, if it is one finite number. kohya's trainer may save one as an integer.
    pub fn number(&self) -> Option<f64> {
        let number = match (self.dtype, &self.values()[..]) {
            (Dtype::I32, _) => i32::from_le_bytes(self.bytes.try_into().ok()?).into(),
            (Dtype::I64, _) => i64::from_le_bytes(self.bytes.try_into().ok()?) as f64,
            (Dtype::F64, _) => f64::from_le_bytes(self.bytes.try_into().ok()?),
            (_, &[value]) => value.into(),
            _ => return None,
        };
        number.is_finite().then_some(number)
    }

    /// Its type, or why the tensor of this `name` cannot be read.
    pub fn readable_type(&self, name: &str) -> Result<crate::core::Dtype> {
        self.float_type().ok_or_else(|| {
            let cause = format!(
                "the tensor `{name}` is {:?}; only BF16, F16 and F32 are implemented, and the values of a quantisation that the config names",
                self.dtype
            );
            Error::file(self.file, cause)
        })
    }
}

/// One tensor of a file that it keeps mapped.
#[derive(Clone, Debug)]
pub(crate) struct TensorRef {
    file: Arc<MappedFile>,
    name: String,
}

impl TensorRef {
    /// Those of a file, in its order.
    pub(super) fn all(file: &Arc<MappedFile>) -> impl Iterator<Item = Self> {
        let names = file.header.offset_keys().into_iter();
        names.map(|name| Self {
            file: file.clone(),
            name,
        })
    }

    /// Its name in its file.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn get(&self) -> StoredTensor<'_> {
        let MappedFile {
            path,
            map,
            header,
            data_start,
        } = &*self.file;
        let info = header.info(&self.name).expect("the header has listed it");
        let (start, end) = info.data_offsets;
        StoredTensor {
            name: &self.name,
            dtype: info.dtype,
            shape: &info.shape,
            bytes: &map[*data_start..][start..end],
            file: path,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tensors {
    files: Vec<Arc<MappedFile>>,
    /// A tensor may have another name here than in its file.
    pub by_name: BTreeMap<String, TensorRef>,
}

impl Tensors {
    pub(super) fn open(folder: &Path, config: &ConfigFile) -> Result<Self> {
        let layout = Layout::find(config, folder, &list_folder(folder)?)?;
        let names = layout.files(folder)?;
        let files = names.iter().map(|name| MappedFile::open(folder.join(name)));
        let files: Vec<_> = files.collect::<Result<_>>()?;
        let mut by_name = BTreeMap::new();
        for tensor in files.iter().flat_map(TensorRef::all) {
            // transformers takes only the files from an index, and a tensor from the last that has it.
            if let Some(first) = by_name.insert(tensor.name.clone(), tensor.clone())
                && layout.index().is_none()
            {
                let cause = format!("`{}` is also in {}", tensor.name, first.file.path.display());
                return Err(Error::file(&tensor.file.path, cause));
            }
        }
        Ok(Self { files, by_name })
    }

    /// Gives the tensor with a quantised weight's codes the name of that weight.
    pub(super) fn name_codes(mut self) -> Result<Self> {
        let weight_of = |name: &str| {
            let renamed =
                |(ending, own): (&str, &str)| Some(format!("{}{own}", name.strip_suffix(ending)?));
            CODE_ENDINGS.into_iter().find_map(renamed)
        };
        let holds_codes = |name: &String, tensor: &mut TensorRef| {
            weight_of(name).is_some() && tensor.get().float_type().is_none()
        };
        for (name, tensor) in Vec::from_iter(self.by_name.extract_if(.., holds_codes)) {
            let weight = weight_of(&name).expect("it has such an ending");
            if let Some(other) = self.by_name.insert(weight, tensor) {
                let cause = format!("`{}` and `{name}` hold the same weight", other.name);
                return Err(Error::file(&other.file.path, cause));
            }
        }
        Ok(self)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    /// Stops counting what has been read as this process's memory. It stays in the system's cache.
    #[allow(unsafe_code)]
    pub fn release_pages(&self) {
        #[cfg(unix)]
        for file in &self.files {
            // SAFETY: the map is read-only and backed by its file, so a later read finds the same.
            let _ = unsafe {
                file.map
                    .unchecked_advise(memmap2::UncheckedAdvice::DontNeed)
            };
        }
    }

    pub fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let names = self
            .by_name
            .range(prefix.to_owned()..)
            .map(|(name, _)| name.as_str());
        names.take_while(move |name| name.starts_with(prefix))
    }
}

#[derive(Debug)]
pub(super) struct MappedFile {
    pub path: PathBuf,
    map: Mmap,
    pub header: Metadata,
    data_start: usize,
}

impl MappedFile {
    pub fn open(path: PathBuf) -> Result<Arc<Self>> {
        let map = map_file(&path).map_err(|cause| Error::file(&path, cause))?;
        refuse_lfs_pointer(&path, &map)?;
        // This also checks that every tensor's bytes fit its shape and lie within the file.
        let (header_len, header) = SafeTensors::read_metadata(&map).map_err(|cause| {
            let verdict = match cause {
                SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::MetadataIncompleteBuffer => "truncated or damaged",
                _ => "not a valid safetensors file",
            };
            Error::file(&path, format!("{verdict} ({} bytes): {cause}", map.len()))
        })?;
        Ok(Arc::new(Self {
            path,
            map,
            header,
            data_start: size_of::<u64>() + header_len,
        }))
    }
}

#[expect(unsafe_code)]
fn map_file(path: &Path) -> std::io::Result<Mmap> {
    let file = open_regular(path)?;
    // SAFETY: the map is read-only. As with any loader that maps weights, the file must not be
    // rewritten while it is open; the hub's cache only ever adds files.
    unsafe { Mmap::map(&file) }
}
