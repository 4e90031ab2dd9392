//! What the tests share: the reference cases, running the command, and generated models.

pub mod built;
pub mod random;

use std::env;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use safetensors::SafeTensors;
use serde_json::Value;
use shardwright::{Array, Engine, Event, Inputs, Options, Request};

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .with_file_name("reference")
        .join(name)
}

/// `shardwright SUBCOMMAND PATH FLAGS..`, with the flags split at spaces.
pub fn shardwright(subcommand: &str, path: impl AsRef<Path>, flags: &str) -> Command {
    let mut command =
        Command::new(env::var_os("CARGO_BIN_EXE_shardwright").expect("cargo sets it"));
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

/// A run that must print no result, end with `status`, and name each cause.
#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, causes: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(output.stdout.is_empty());
    for cause in causes {
        assert!(message.contains(cause), "{cause:?} is not in: {message}");
    }
}

#[track_caller]
pub fn refuses(command: &mut Command, cause: &str) {
    assert_fails(command, 1, &[cause]);
}

pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// The defaults, but for warm-up: a test runs few of the shapes that it would compile.
pub fn options() -> Options {
    let mut options = Options::default();
    options.warm_up = false;
    options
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

/// What the engine samples from now until it is idle.
pub fn remaining_tokens(engine: &mut Engine) -> Vec<u32> {
    let mut tokens = Vec::new();
    while !engine.is_idle() {
        let events = engine.step().unwrap();
        tokens.extend(events.iter().filter_map(|event| event.token));
    }
    tokens
}

/// Runs the requests together, and returns the events of each.
pub fn events_of(engine: &mut Engine, requests: &[Request]) -> Vec<Vec<Event>> {
    let ids = Vec::from_iter(requests.iter().map(|it| engine.add(it.clone()).unwrap()));
    let mut events = vec![Vec::new(); ids.len()];
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            events[ids.binary_search(&event.sequence).unwrap()].push(event);
        }
    }
    events
}

pub fn tokens_of(events: &[Event]) -> Vec<u32> {
    events.iter().filter_map(|event| event.token).collect()
}

/// The logits of each token of a prompt.
pub fn logits_of(engine: &mut Engine, prompt: Vec<u32>) -> Vec<Vec<f32>> {
    let mut request = Request::new(prompt, 0);
    request.logits = true;
    let (events, width) = (
        events_of(engine, &[request]).concat(),
        engine.summary().vocabulary,
    );
    events
        .iter()
        .flat_map(|event| event.logits.chunks(width))
        .map(<[f32]>::to_vec)
        .collect()
}

pub fn log_sum_exp(logits: &[f32]) -> f32 {
    logits
        .iter()
        .map(|&logit| f64::from(logit).exp())
        .sum::<f64>()
        .ln() as f32
}

/// For a test that counts its process's memory, or whose ranks start its program again. `test` is a
/// closure in the test's own function, and so has its name.
pub fn in_own_process<F: FnOnce()>(test: F) {
    const ALONE: &str = "SHARDWRIGHT_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let (_, path) = std::any::type_name::<F>().split_once("::").unwrap();
    let name = path.strip_suffix("::{{closure}}").unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    let output = again
        .args([name, "--exact", "--include-ignored"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{report}"
    );
}

/// An encoder's inputs for sequences of these lengths, with ids below 23 that depend on the length.
pub fn padded_ids(lengths: &[usize]) -> Inputs {
    let width = lengths.iter().copied().max().unwrap_or(0);
    let array = |value: fn(usize, usize) -> usize| Array {
        shape: vec![lengths.len(), width],
        values: lengths
            .iter()
            .flat_map(|&length| (0..width).map(move |at| value(length, at) as f32))
            .collect(),
    };
    Inputs::from([
        (
            "input_ids".into(),
            array(|length, at| (7 * at + length) % 23),
        ),
        (
            "attention_mask".into(),
            array(|length, at| (at < length).into()),
        ),
    ])
}

/// Values from -1 to 1 with no short period.
pub fn waves(shape: &[usize]) -> Array {
    Array {
        shape: shape.into(),
        values: (0..shape.iter().product())
            .map(|at: usize| (at as f32).sin())
            .collect(),
    }
}
