//! Ranks as processes: starting them, checking that they agree, and ending them all when one fails.
//!
//! The tests set the variables that a launcher would. On the CPU that needs no GPU and no NCCL.
#![cfg(unix)]

mod joining;

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use support::{free_port, json, reference, shardwright, stdout, tensor};

/// Far longer than any stated deadline. It only keeps a hang from hanging the tests.
const HANG: Duration = Duration::from_secs(100);
const ON_CPU: &str = "--device cpu --tp 2 --pp 2";

struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Rank {
    fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// The exit status, and what is left of standard error.
    fn end(&mut self) -> (Option<i32>, String) {
        let started = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(started.elapsed() < HANG, "a rank hangs");
            thread::sleep(Duration::from_millis(20));
        }
        let mut errors = String::new();
        self.0
            .stderr
            .as_mut()
            .unwrap()
            .read_to_string(&mut errors)
            .unwrap();
        (self.0.wait().unwrap().code(), errors)
    }

    fn fails_with(&mut self, causes: &[&str]) {
        let (status, errors) = self.end();
        assert_eq!(status, Some(1), "{errors}");
        assert!(
            causes.iter().all(|cause| errors.contains(cause)),
            "{errors}"
        );
    }

    fn wait_for_steps(&mut self, count: usize) {
        let lines = BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap()).lines();
        let steps = lines.filter(|line| line.as_ref().unwrap().contains("step sent"));
        assert_eq!(steps.take(count).count(), count);
    }
}

/// Starts the first of `world` processes, as torchrun would.
fn launch(world: usize, commands: impl IntoIterator<Item = Command>) -> Vec<Rank> {
    launch_at(free_port(), world, commands.into_iter().enumerate())
}

/// Unless a command has a home of its own, they get a key, and so write none into the user's.
fn launch_at(
    port: u16,
    world: usize,
    commands: impl IntoIterator<Item = (usize, Command)>,
) -> Vec<Rank> {
    let start = |(rank, mut command): (usize, Command)| {
        command.envs(
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", world)]
                .map(|(name, n)| (name, n.to_string())),
        );
        let has_home = command.get_envs().any(|(name, _)| name == "HOME");
        command.env("SHARDWRIGHT_KEY", if has_home { "" } else { "secret" });
        Rank::start(
            command
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", (port - 1).to_string()),
        )
    };
    commands.into_iter().map(start).collect()
}

fn forward(checkpoint: &Path, output: &Path, flags: &str) -> Command {
    let mut command = shardwright("forward", checkpoint, &format!("--dtype f32 {flags}"));
    command
        .arg("--inputs")
        .arg(reference("llama-uneven").join("inputs.safetensors"));
    command.arg("--output").arg(output);
    command
}

/// A copy of the reference checkpoint, with one file changed.
fn edited(folder: &Path, suffix: &str, edit: impl Fn(Vec<u8>) -> Vec<u8>) -> PathBuf {
    for file in fs::read_dir(reference("llama-uneven"))
        .unwrap()
        .map(Result::unwrap)
    {
        let (name, bytes) = (
            file.file_name().into_string().unwrap(),
            fs::read(file.path()).unwrap(),
        );
        if !name.starts_with("inputs") && !name.starts_with("expected") {
            fs::write(
                folder.join(&name),
                if name.ends_with(suffix) {
                    edit(bytes)
                } else {
                    bytes
                },
            )
            .unwrap();
        }
    }
    folder.to_owned()
}

/// A job that decodes until something stops it, and logs each step.
fn endless(folder: &Path, flags: &str) -> Command {
    let mut config = json(&reference("llama-uneven").join("config.json"));
    config["max_position_embeddings"] = 100_000.into();
    let checkpoint = edited(folder, "config.json", |_| config.to_string().into());
    let mut command = forward(
        &checkpoint,
        &folder.join("out"),
        &format!("--generate 50000 {flags}"),
    );
    command.env("RUST_LOG", "shardwright_runtime=trace");
    command
}

fn signal(name: &str, process: u32) {
    let kill = format!("kill -{name} {process}");
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
}

fn check_launched(flags: &str) {
    let (case, scratch) = (reference("llama-uneven"), tempfile::tempdir().unwrap());
    let output = |rank: usize| scratch.path().join(rank.to_string());
    let flags = format!("--generate 16 --pp-boundary reduce-scatter {flags}");
    for mut rank in launch(4, (0..4).map(|rank| forward(&case, &output(rank), &flags))) {
        assert_eq!(rank.end(), (Some(0), String::new()));
    }
    let expected = case.join("expected.safetensors");
    assert_eq!(
        tensor::<i64>(&output(0), "generated"),
        tensor(&expected, "generated")
    );
    assert!(!output(1).exists(), "only rank 0 writes");
}

fn check_lost_rank(flags: &str, victim: usize, how: &str, cause: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let mut ranks = launch(
        4,
        Vec::from_iter((0..4).map(|_| endless(scratch.path(), flags))),
    );
    ranks[0].wait_for_steps(8);
    let lost = ranks.remove(victim);
    signal(how, lost.0.id());
    let started = Instant::now();
    ranks.iter_mut().for_each(|rank| rank.fails_with(&[cause]));
    assert!(!scratch.path().join("out").exists());
    println!(
        "{how} rank {victim}: all ended after {:.2?}",
        started.elapsed()
    );
}

#[test]
fn a_launcher_starts_a_process_for_each_rank() {
    check_launched(ON_CPU);
}

#[test]
fn a_rank_that_is_killed_or_frozen_ends_the_others() {
    check_lost_rank(ON_CPU, 2, "KILL", "rank 2 has gone");
    check_lost_rank(ON_CPU, 1, "STOP", "rank 1 has not answered for 10s");
}

#[test]
fn ending_the_first_rank_ends_all_and_leaves_no_result() {
    check_lost_rank(ON_CPU, 0, "TERM", "rank 0 has gone");
}

#[test]
fn ranks_that_were_started_differently_say_so() {
    let (case, scratch) = (reference("llama-uneven"), tempfile::tempdir().unwrap());
    let out = scratch.path().join("out");
    let [config, weights] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let config = edited(config.path(), "config.json", |bytes| {
        [br#"{"other": 1,"#, &bytes[1..]].concat()
    });
    // As after fine-tuning: the same header, and other values.
    let weights = edited(weights.path(), ".safetensors", |mut bytes| {
        let data = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        bytes[data..]
            .iter_mut()
            .step_by(4)
            .for_each(|byte| *byte ^= 1);
        bytes
    });
    let absent = scratch.path().join("absent");
    for (checkpoint, flags, causes) in [
        (
            &case,
            "--pp 2",
            ["different mappings", "rank 1 has tp=1 pp=2"],
        ),
        (
            &case,
            "--shares 2,1",
            ["different mappings", "rank 1 has tp=2 pp=1 shares=2,1"],
        ),
        (&config, "--tp 2", ["different checkpoints", "`other`"]),
        (
            &weights,
            "--tp 2",
            ["different checkpoints", "rank 1 has weights"],
        ),
        (&case, "", ["started 2 processes", "tp=1 with pp=1"]),
        (&absent, "--tp 2", ["absent", "no such folder"]),
    ] {
        let commands = [
            forward(&case, &out, "--device cpu --tp 2"),
            forward(checkpoint, &out, &format!("--device cpu {flags}")),
        ];
        launch(2, commands)
            .iter_mut()
            .for_each(|rank| rank.fails_with(&causes));
    }
    let commands =
        [&absent, &case].map(|checkpoint| forward(checkpoint, &out, "--device cpu --tp 2"));
    launch(2, commands)[1].fails_with(&["rank 0: ", "no such folder"]);
    assert!(!out.exists());
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let command = |_| {
        let mut command = forward(
            &reference("llama-uneven"),
            &scratch.path().join("out"),
            "--device cpu --tp 3",
        );
        command.env("SHARDWRIGHT_JOIN_SECONDS", "4");
        command
    };
    launch(3, (0..2).map(command))
        .iter_mut()
        .for_each(|rank| rank.fails_with(&["rank 2 did not join"]));
}

#[test]
fn devices_that_do_not_suit_the_mapping_are_refused() {
    for (flags, cause) in [
        ("--tp 3 --devices 0,0", "each of 3 ranks, but 2 are named"),
        ("--tp 2 --devices 0,1 --device cpu", "not the CPU"),
        ("--pp 2 --all-reduce streams", "one stage on one GPU"),
        ("--tp 2 --pp 2 --rank 4", "there is no rank 4"),
    ] {
        Rank::start(&mut shardwright(
            "bench",
            reference("llama"),
            &format!("--job decode {flags}"),
        ))
        .fails_with(&[cause]);
    }
}

#[test]
fn verify_names_the_first_layer_that_differs() {
    let case = reference("llama-uneven");
    let flags = "--device cpu --shares 3,1,1,1 --pp 2 --pp-boundary reduce-scatter";
    assert!(
        stdout(&mut shardwright("verify", &case, flags)).starts_with("same as one rank, cpu f32")
    );
    // The first sum over ranks rounds otherwise than one rank does.
    let strict = "--device cpu --tp 3 --dtype bf16 --tolerance 1e-3";
    Rank::start(&mut shardwright("verify", &case, strict))
        .fails_with(&["`model.layers.0.self_attn.o_proj` is the first to differ"]);
}

#[test]
fn bench_times_a_pipeline_or_one_rank_alone() {
    let bench = |flags: &str| {
        let flags = format!("--job decode --context 4 --batch 3 {ON_CPU} {flags}");
        stdout(&mut shardwright("bench", reference("llama"), &flags))
    };
    assert!(bench("--rank 0").contains("leaves out communication"));
    let [all, last] = ["--json", "--json --rank 3"]
        .map(|flags| bench(flags).parse::<serde_json::Value>().unwrap());
    assert_eq!(
        [&all, &last].map(|it| it["leaves_out_communication"].as_bool()),
        [Some(false), Some(true)]
    );
    assert!(3 * last["weight_bytes"].as_u64().unwrap() < all["weight_bytes"].as_u64().unwrap());
}

const ON_ONE_GPU: &str = "--tp 2 --pp 2 --devices 0,0,0,0";

#[test]
#[ignore = "needs a GPU"]
fn a_launcher_starts_ranks_on_the_gpu() {
    check_launched(ON_ONE_GPU);
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_is_killed_on_the_gpu_ends_the_others() {
    check_lost_rank(ON_ONE_GPU, 1, "KILL", "rank 1");
    check_lost_rank(
        &format!("{ON_ONE_GPU} --all-reduce peer"),
        0,
        "KILL",
        "rank 0",
    );
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_the_command_started_end_with_it() {
    let scratch = tempfile::tempdir().unwrap();
    let mut parent = Rank::start(&mut endless(scratch.path(), "--tp 3 --devices 0,0,0"));
    parent.wait_for_steps(8);
    let children = stdout(Command::new("pgrep").args(["-P", &parent.0.id().to_string()]));
    let children = Vec::from_iter(children.lines().map(|line| line.parse::<u32>().unwrap()));
    signal("KILL", children[1]);
    parent.fails_with(&["rank 2"]);
    assert!(!Path::new(&format!("/proc/{}", children[0])).exists());
}

#[test]
#[ignore = "needs a GPU"]
fn ending_the_command_ends_the_ranks_that_it_started() {
    let scratch = tempfile::tempdir().unwrap();
    let mut parent = Rank::start(&mut endless(scratch.path(), "--tp 3 --devices 0,0,0"));
    parent.wait_for_steps(8);
    signal("TERM", parent.0.id());
    // They share its standard error, which is read to its end.
    let (status, errors) = parent.end();
    assert!(status.is_none() && !errors.contains("panicked"), "{errors}");
}

#[test]
#[ignore = "needs a GPU"]
fn peer_memory_is_used_only_if_it_passes_its_test() {
    let (case, scratch) = (reference("llama-uneven"), tempfile::tempdir().unwrap());
    let out = scratch.path().join("out");
    for (simulated, is_disabled, cause) in [
        ("peers", "0", None),
        ("peers", "1", Some("NCCL_P2P_DISABLE")),
        ("peers,corrupt-peer", "0", Some("wrong sums")),
        ("peers,silent-peer", "0", Some("did not end")),
    ] {
        let mut command = forward(&case, &out, "--generate 16 --tp 2 --devices 0,0");
        command.envs([
            ("SHARDWRIGHT_SIMULATE", simulated),
            ("NCCL_P2P_DISABLE", is_disabled),
        ]);
        let (status, log) =
            Rank::start(command.env("RUST_LOG", "shardwright_runtime::cuda::comm=info")).end();
        assert_eq!(status, Some(0), "{log}");
        assert!(
            cause.map_or(log.is_empty(), |cause| log.contains(cause)),
            "{simulated}: {log}"
        );
        let expected = case.join("expected.safetensors");
        assert_eq!(
            tensor::<i64>(&out, "generated"),
            tensor(&expected, "generated")
        );
    }
}
