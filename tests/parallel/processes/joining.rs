//! Who may join a job, and how long the others wait.

use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use super::{forward, free_port, launch, launch_at};
use support::{reference, shardwright};

fn at_home(home: &Path) -> Command {
    let mut command = forward(
        &reference("llama-uneven"),
        &home.join("out"),
        "--device cpu --tp 2",
    );
    command.env("HOME", home);
    command
}

fn wait_for_listener(port: u16) -> TcpStream {
    let attempt = |_| {
        thread::sleep(Duration::from_millis(10));
        TcpStream::connect(("127.0.0.1", port)).ok()
    };
    (0..10_000).find_map(attempt).unwrap()
}

#[test]
fn a_shared_home_gets_a_private_key_and_needs_no_step() {
    let home = TempDir::new().unwrap();
    for mut rank in launch(2, [(); 2].map(|()| at_home(home.path()))) {
        assert_eq!(rank.end(), (Some(0), String::new()));
    }
    let key = home.path().join(".shardwright/key");
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(key.parent().unwrap().read_dir().unwrap().count(), 1);

    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    launch(2, [at_home(home.path())])[0].fails_with(&[".shardwright/key", "other users"]);
}

#[test]
fn neither_another_key_nor_idle_connections_disturb_a_job() {
    let ([home, other], port) = ([(); 2].map(|()| TempDir::new().unwrap()), free_port());
    let mut ranks = launch_at(port, 2, [(0, at_home(home.path()))]);
    // Were each given two seconds, these would outlast the join.
    let _idle = Vec::from_iter((0..40).map(|_| wait_for_listener(port)));
    launch_at(port, 2, [(1, at_home(other.path()))])[0]
        .fails_with(&["another key", "SHARDWRIGHT_KEY"]);
    ranks.extend(launch_at(port, 2, [(1, at_home(home.path()))]));
    ranks
        .iter_mut()
        .for_each(|rank| assert_eq!(rank.end(), (Some(0), String::new())));
}

#[test]
#[cfg(target_os = "linux")]
fn rank_0_listens_only_at_the_address_given() {
    let (home, port) = (TempDir::new().unwrap(), free_port());
    let mut command = at_home(home.path());
    // As a machine's own name may, this resolves to an address without being one.
    command.env("SHARDWRIGHT_ADDRESS", format!("127.1:{port}"));
    let _ranks = launch_at(port, 2, [(0, command)]);
    wait_for_listener(port);
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
}

#[test]
fn a_busy_rank_uses_up_nobodys_patience() {
    let folder = TempDir::new().unwrap();
    super::edited(folder.path(), "", |bytes| bytes);
    let tokenizer = r#"{"model": {"type": "WordLevel", "unk_token": "a", "vocab": {"a": 3}}}"#;
    fs::write(folder.path().join("tokenizer.json"), tokenizer).unwrap();
    let command = || {
        let mut command = shardwright("generate", &folder, "--device cpu --tp 2 --max-tokens 2");
        command
            .env("SHARDWRIGHT_JOIN_SECONDS", "3")
            .stdin(Stdio::piped());
        command
    };
    // Waiting for its prompt keeps rank 0 busy, as a download would.
    let (port, mut ranks) = (free_port(), Vec::new());
    ranks.extend(launch_at(port, 2, [(0, command())]));
    wait_for_listener(port);
    ranks.extend(launch_at(port, 2, [(1, command())]));
    thread::sleep(Duration::from_secs(5));
    std::io::Write::write_all(&mut ranks[0].0.stdin.take().unwrap(), b"a").unwrap();
    for mut rank in ranks {
        let (status, errors) = rank.end();
        assert_eq!(status, Some(0), "{errors}");
    }
}
