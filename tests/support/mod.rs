//! Running the command, for the tests beside this folder.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use safetensors::SafeTensors;
use serde_json::Value;

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/reference")
        .join(name)
}

/// `shardwright SUBCOMMAND PATH FLAGS..`, with the flags split at spaces.
pub fn shardwright(subcommand: &str, path: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
    command
        .arg(subcommand)
        .arg(path.as_ref())
        .args(flags.split_whitespace());
    command
}

/// The standard output of a run that must succeed.
pub fn stdout(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&stderr)
    );
    String::from_utf8(stdout).unwrap()
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The shape and the elements of one tensor in a file.
pub fn tensor<T: bytemuck::Pod>(path: &Path, name: &str) -> (Vec<usize>, Vec<T>) {
    let file = std::fs::read(path).unwrap();
    let tensor = SafeTensors::deserialize(&file)
        .unwrap()
        .tensor(name)
        .unwrap();
    (
        tensor.shape().to_vec(),
        bytemuck::pod_collect_to_vec(tensor.data()),
    )
}
