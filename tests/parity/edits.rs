//! Changing a copy of a case.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use support::{json, reference, shardwright, tensor};
use tempfile::TempDir;

use crate::{forward, relative_error};

pub fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => _ = std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

pub fn copy_of(case: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    copy(&reference(case), folder.path());
    folder
}

pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn edit_tensors(path: &Path, edit: impl FnOnce(&mut Tensors)) {
    let file = std::fs::read(path).unwrap();
    let stored = SafeTensors::deserialize(&file)
        .unwrap()
        .tensors()
        .into_iter();
    let mut tensors = stored
        .map(|(name, it)| (name, (it.dtype(), it.shape().to_vec(), it.data().to_vec())))
        .collect();
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

pub fn filled(shape: &[usize], value: f32) -> (Dtype, Vec<usize>, Vec<u8>) {
    (
        Dtype::F32,
        shape.to_vec(),
        value.to_le_bytes().repeat(shape.iter().product()),
    )
}

pub const EXACT: &str = "--device cpu --dtype f32";

/// A copy of a case's folder, which a test may change.
pub struct Case {
    name: &'static str,
    pub folder: TempDir,
}

impl Case {
    pub fn new(name: &'static str) -> Self {
        let folder = copy_of(name);
        Self { name, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn with_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        edit_tensors(&self.path("model.safetensors"), edit);
        self
    }

    pub fn with_scheme(self, scheme: Value) -> Self {
        let mut config = json(&self.path("config.json"));
        config["quantization_config"] = scheme;
        std::fs::write(self.path("config.json"), config.to_string()).unwrap();
        let _ = std::fs::remove_file(self.path("hf_quant_config.json"));
        self
    }

    pub fn logits(&self, flags: &str) -> Vec<f32> {
        tensor(&forward(self.folder.path(), self.name, flags), "logits").1
    }

    pub fn error(&self, flags: &str) -> f64 {
        let expected = tensor(&self.path("expected.safetensors"), "logits").1;
        relative_error(&self.logits(flags), &expected)
    }

    #[track_caller]
    pub fn refuses(&self, flags: &str, cause: &str) {
        let mut command = shardwright("forward", &self.folder, flags);
        let files = ["--inputs", "inputs.safetensors", "--output", "found"];
        support::refuses(command.current_dir(&self.folder).args(files), cause);
    }
}

pub fn floats(shape: &[usize], values: &[f32]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (
        Dtype::F32,
        shape.to_vec(),
        bytemuck::cast_slice(values).to_vec(),
    )
}
