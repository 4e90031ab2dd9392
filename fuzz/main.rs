//! Gives a parser arbitrary bytes. It may refuse them, but not panic, hang or exhaust memory.
//!
//! `fuzz/run` builds this with libFuzzer. Without that, it tries the files that it is given.
#![cfg_attr(feature = "libfuzzer-sys", no_main)]

mod output;

use std::path::Path;
use std::{env, fs, io};

use shardwright_codegen::DEFAULT_RUNTIME;
use shardwright_runtime::plan::Planner;
use shardwright_runtime::{
    Architecture, Checkpoint, Denoising, Device, Engine, Mapping, Options, Request,
};

/// A config that needs more is only planned.
const MOST_RUN_BYTES: usize = 1 << 20;

#[cfg(feature = "libfuzzer-sys")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| parse(bytes));

#[cfg(not(feature = "libfuzzer-sys"))]
fn main() -> io::Result<()> {
    let mut files = env::args_os().skip(1);
    files.try_for_each(|file| fs::read(file).map(|bytes| parse(&bytes)))
}

fn parse(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match env::var("PARSER").as_deref() {
        Ok("language") => language(&text),
        Ok("config") => drop(config(&text)),
        Ok("output") => output::check(bytes),
        Ok("tuning") => tuning(bytes),
        _ => panic!("PARSER is `language`, `config`, `output` or `tuning`"),
    }
}

fn language(text: &str) {
    // Beside the shipped models, so that their imports are found.
    let path = Path::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../models/fuzzed.model"
    ));
    let compile = |text: &str| {
        let read = |file: &Path| -> io::Result<String> {
            match file == path {
                true => Ok(text.to_owned()),
                false => shardwright_dsl::read_file(file),
            }
        };
        let model = shardwright_dsl::check(path, read)?;
        shardwright_codegen::rust(&model, DEFAULT_RUNTIME)?;
        shardwright_codegen::warnings(&model)
    };
    let outcome = compile(text);
    let (Ok(messages) | Err(messages)) = &outcome;
    messages.render(false);
    if let Ok(tidy) = shardwright_dsl::format(path, text) {
        assert_eq!(
            shardwright_dsl::format(path, &tidy).ok().as_ref(),
            Some(&tidy)
        );
        assert_eq!(compile(&tidy).is_ok(), outcome.is_ok());
    }
}

fn config(text: &str) -> shardwright_runtime::Result<()> {
    let (checkpoint, models) = (Checkpoint::random(text)?, shardwright_models::ALL);
    let (mut options, mut split) = (Options::default(), Mapping::default());
    (options.device, options.max_length) = (Some(Device::Cpu), Some(8));
    split.tp = 3;
    checkpoint.stop_tokens()?;
    let sample = Denoising::new(1, 64, 64);
    let planner = match Architecture::serving(checkpoint.config(), models)?.is_dense() {
        true => Planner::for_sample(&checkpoint, models, &options, &sample, Some(8))?,
        false => Planner::new(&checkpoint, models, &options, (1, 1, None))?,
    };
    let outcome = planner.plan(&split);
    if planner.plan(&Mapping::default())?.fullest().weight_bytes <= MOST_RUN_BYTES {
        let mut engine = Engine::load(&checkpoint, models, &options)?;
        engine.add(Request::new(vec![0, 1], 1))?;
        engine.step()?;
    }
    outcome.map(drop)
}

fn tuning(bytes: &[u8]) {
    let folder = tempfile::tempdir().expect("there is room for a folder");
    let file = folder.path().join("tuning.jsonl");
    fs::write(&file, bytes).expect("there is room for a file");
    shardwright_runtime::check_tuning_cache(&file).expect("it can be saved");
}
