//! The crate that a model is built in, and the programs that have come of it.
//!
//! One crate serves every model, so its dependencies are compiled once, or not at all where a checkout
//! has them. A program is kept under the
//! hash of its Rust and of the command that built it, so an unchanged model needs no cargo at all.
//! Its name ends in its own checksum, so one that is damaged is built again.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use shardwright_codegen::DEFAULT_RUNTIME;
use shardwright_runtime::AtomicFile;

use crate::command::output;

/// The sources that this command was built from. `cargo install` leaves them in cargo's own folder.
const SOURCES: &str = env!("CARGO_MANIFEST_DIR");
const OWN_MANIFEST: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
const PACKAGE: &str = "shardwright-model";
const MAIN: &str = include_str!("program.rs");
/// The profile that this command has, and the folder that cargo gives it.
const PROFILE: [&str; 2] = if cfg!(debug_assertions) {
    ["dev", "debug"]
} else {
    ["release"; 2]
};
const KEPT_PROGRAMS: usize = 16;

/// The command with this model in it, built unless it has been before.
pub fn program_for(file: &Path) -> Result<PathBuf> {
    let model = shardwright_dsl::check_file(file)?;
    let rust = shardwright_codegen::rust(&model, DEFAULT_RUNTIME)?;
    ensure!(
        model.externs().next().is_none(),
        "{}: an `extern` block needs your Rust, so include this model from a crate of your own",
        file.display()
    );
    let cache = shardwright_runtime::cache_folder();
    let folder = cache.context("there is no cache folder to build in; set SHARDWRIGHT_CACHE")?;
    let folder = std::path::absolute(folder.join("models"))?;
    let recipe = recipe(&rust)?;
    let in_cache = || format!("cannot build {} in {}", file.display(), folder.display());
    match find(&folder, &recipe) {
        Some(program) => Ok(program),
        None => build(file, &rust, &folder, &recipe, &features(model.preset.name))
            .with_context(in_cache),
    }
}

/// Those of this crate that a model of this kind needs.
fn features(kind: &str) -> Vec<&'static str> {
    let needed = [
        ("server", cfg!(feature = "server")),
        (
            "pipelines",
            kind == "diffusion" && cfg!(feature = "pipelines"),
        ),
    ];
    needed
        .into_iter()
        .filter_map(|(name, is_needed)| is_needed.then_some(name))
        .collect()
}

fn hash(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn recipe(rust: &str) -> Result<String> {
    let command = env::current_exe()?.metadata()?;
    Ok(hash((rust, SOURCES, command.len(), command.modified()?)))
}

/// Where the program that `file` holds is kept.
fn place(folder: &Path, recipe: &str, file: &Path) -> io::Result<PathBuf> {
    let checksum = hash((
        fs::read(file)?,
        format!("{:?}", file.metadata()?.permissions()),
    ));
    Ok(folder.join(format!(
        "programs/{recipe}-{checksum}{}",
        env::consts::EXE_SUFFIX
    )))
}

fn find(folder: &Path, recipe: &str) -> Option<PathBuf> {
    let kept = fs::read_dir(folder.join("programs")).ok()?.flatten();
    kept.filter(|entry| entry.file_name().to_string_lossy().starts_with(recipe))
        .map(|entry| entry.path())
        .find(|path| {
            path.is_file() && place(folder, recipe, path).is_ok_and(|right| right == *path)
        })
}

fn build(
    file: &Path,
    rust: &str,
    folder: &Path,
    recipe: &str,
    features: &[&str],
) -> Result<PathBuf> {
    let checkouts = checkouts_target();
    let target = checkouts.clone().unwrap_or(folder.join("target"));
    fs::create_dir_all(&target)?;
    fs::create_dir_all(folder.join("programs"))?;
    // Under a launcher, every rank gets here at once.
    let turn = File::create(target.join(format!("{PACKAGE}.lock")))?;
    turn.lock()?;
    if let Some(program) = find(folder, recipe) {
        return Ok(program);
    }

    let built = target
        .join(PROFILE[1])
        .join(format!("{PACKAGE}{}", env::consts::EXE_SUFFIX));
    let warning = if built.exists() || checkouts.is_some() {
        ""
    } else {
        "; the first build takes minutes, and later ones seconds"
    };
    note!("building {}{warning}", file.display());
    let model = folder.join("model.rs");
    fs::write(&model, rust)?;
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo
        .args(["build", "--profile", PROFILE[0], "--target-dir"])
        .arg(&target);
    match checkouts {
        Some(_) => {
            // Other features than this command's would have it compiled again.
            let features = if cfg!(feature = "default") {
                &["default"]
            } else {
                features
            };
            let built_in =
                String::from_iter(features.iter().flat_map(|name| [",shardwright/", name]));
            cargo
                .args(["--package", PACKAGE, &format!("--features=model{built_in}")])
                .current_dir(SOURCES)
        }
        None => cargo.current_dir(write_crate(folder, features)?),
    };
    let status = cargo
        .env("SHARDWRIGHT_MODEL", model)
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .status()
        .context("cargo, which comes with Rust, cannot be run")?;
    ensure!(status.success(), "cargo failed ({status})");

    forget_old_programs(&folder.join("programs"))?;
    let program = place(folder, recipe, &built)?;
    // A damaged one may be read-only.
    let _ = fs::remove_file(&program);
    output::copy(&built, &program).map(|()| program)
}

/// The target folder of the checkout that this command comes from, if it has a build that can be added to.
fn checkouts_target() -> Option<PathBuf> {
    let target = Path::new(SOURCES).join(option_env!("CARGO_TARGET_DIR").unwrap_or("target"));
    let is_usable = Path::new(SOURCES).join("program/Cargo.toml").exists()
        && AtomicFile::new_in(&target.join(PROFILE[1])).is_ok();
    is_usable.then_some(target)
}

fn write_crate(folder: &Path, features: &[&str]) -> Result<PathBuf> {
    let package = folder.join("crate");
    fs::create_dir_all(package.join("src"))?;
    fs::write(package.join("Cargo.toml"), manifest(features)?)?;
    fs::write(package.join("src/main.rs"), MAIN)?;
    // The same versions of everything, where the sources say which those were.
    if let Ok(versions) = fs::read(Path::new(SOURCES).join("Cargo.lock")) {
        fs::write(package.join("Cargo.lock"), versions)?;
    }
    Ok(package)
}

fn manifest(features: &[&str]) -> Result<String> {
    let source = if Path::new(SOURCES).join("Cargo.toml").exists() {
        // JSON's escapes are TOML's too.
        format!("path = {}", serde_json::to_string(SOURCES)?)
    } else {
        format!("version = \"={}\"", env!("CARGO_PKG_VERSION"))
    };
    // Cargo reads profiles only from the crate at the top.
    let tables = OWN_MANIFEST
        .split("\n[")
        .filter(|table| table.starts_with("profile."));
    let profiles = String::from_iter(tables.flat_map(|table| ["\n[", table]));
    Ok(format!(
        "[workspace]

[package]
name = \"{PACKAGE}\"
edition = \"2024\"

[dependencies]
shardwright = {{ {source}, default-features = false, features = {features:?} }}
{profiles}"
    ))
}

fn forget_old_programs(folder: &Path) -> io::Result<()> {
    let dated = |entry: fs::DirEntry| Ok((entry.metadata()?.modified()?, entry.path()));
    let programs = fs::read_dir(folder)?.map(|entry| dated(entry?));
    let mut programs: Vec<(SystemTime, PathBuf)> = programs.collect::<io::Result<_>>()?;
    programs.sort();
    programs
        .iter()
        .rev()
        .skip(KEPT_PROGRAMS - 1)
        .try_for_each(|(_, path)| fs::remove_file(path))
}
