//! The tools for writing a model: `fmt`, warnings, syntax errors and `lsp`.

mod fmt;
mod lsp;
mod syntax;
mod warnings;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The `.model` files in a folder of the repository, at any depth.
fn model_files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy();
        if name.ends_with(".model") {
            files.push(path);
        } else if path.is_dir() && name != "target" && !name.starts_with('.') {
            files.extend(model_files(path));
        }
    }
    files.sort();
    files
}

/// The exit status and standard error of the command, which prints nothing else.
fn run(folder: impl AsRef<Path>, arguments: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_shardwright"))
        .current_dir(folder)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(output.stdout.is_empty());
    let errors = String::from_utf8(output.stderr).unwrap();
    (output.status.code().unwrap(), errors)
}

/// A model that is sound but for `items`, on line 6, and `body`, from line 10 on.
fn model(items: &str, body: &str) -> String {
    format!(
        r#"model M: causal_lm for "m"
config {{ n: int  flag: bool }}
axis hidden = n
@shard(tp) axis vocab = n
axis dim = n
{items}
block M(ids: [tokens]) {{
    layer embed: Embedding[vocab, hidden]
    let x = embed(ids)
    {body}
}}
"#
    )
}
