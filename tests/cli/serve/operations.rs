//! Clients that stall or vanish, a full queue, signals, and ranks that fail.

use std::io::Read;
use std::net::TcpStream;

use serde_json::json;
use shardwright::server;
use tempfile::TempDir;

use super::client::*;

#[test]
fn a_client_that_vanishes_or_stalls_holds_up_nobody() {
    let server = Server::new(&checkpoint(""), "--max-num-seqs 2 --max-queue 2");
    let stalled = [
        server.connect("POST /v1/comp"),
        server.connect("POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
    ];
    let short = json!({"prompt": "a", "max_tokens": 3, "ignore_eos": true});
    let mut clients = vec![server.open(COMPLETIONS, &endless(true))];
    server.wait_for_sequences(1, 0);
    assert_eq!(
        server.post(COMPLETIONS, &short)["usage"]["completion_tokens"],
        3
    );

    clients.extend(
        [false, true, false].map(|is_streamed| server.open(COMPLETIONS, &endless(is_streamed))),
    );
    server.wait_for_sequences(2, 2);
    assert!(server.metric("kv_cache_usage_perc", "") > 0.0);
    let (status, body) = server.try_post(COMPLETIONS, &short);
    assert!(
        status == 429 && body.contains("rate_limit_exceeded"),
        "{body}"
    );

    drop(clients);
    server.wait_for_sequences(0, 0);
    assert_eq!(server.metric("kv_cache_usage_perc", ""), 0.0);
    assert_eq!(
        server.post(COMPLETIONS, &with(short, json!({"n": 4})))["usage"]["completion_tokens"],
        12
    );
    let ended =
        ["abort", "length", "stop"].map(|reason| server.metric("request_success_total", reason));
    assert_eq!(ended, [4.0, 5.0, 0.0]);
    drop(stalled);
}

#[test]
fn metrics_count_what_was_served() {
    let server = Server::new(&checkpoint(""), "");
    server.post(
        COMPLETIONS,
        &json!({"prompt": ["abc", "de"], "max_tokens": 4, "ignore_eos": true}),
    );
    for (name, value) in [
        ("prompt_tokens_total", 5),
        ("generation_tokens_total", 8),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 6),
        ("e2e_request_latency_seconds_count", 2),
        ("request_generation_tokens_sum", 8),
        ("num_preemptions_total", 0),
    ] {
        assert_eq!(
            server.metric(name, r#"model_name="tiny""#),
            f64::from(value),
            "{name}"
        );
    }
}

#[test]
fn health_waits_for_the_engine() {
    let mut access = server::Access::default();
    assert_eq!((&*access.host, access.port), ("127.0.0.1", 8000));
    access.port = 0;
    let loading = server::Server::bind(&access).unwrap();
    let mut stream = TcpStream::connect(loading.address()).unwrap();
    std::io::Write::write_all(&mut stream, b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    assert!(rest_of(stream).starts_with("HTTP/1.0 503"));
}

/// Rank 0 and rank 1, as under torchrun.
fn launch(folder: &TempDir, flags: &str) -> (Server, Process) {
    let port = support::free_port();
    let [mut first, mut second] = ["0", "1"].map(|rank| {
        let mut command = serve(folder, &format!("--tp 2 {flags}"));
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("SHARDWRIGHT_KEY", "secret"),
        ]);
        command.env("SHARDWRIGHT_ADDRESS", format!("127.0.0.1:{port}"));
        command
    });
    let second = Process::start(&mut second);
    (Server::start(&mut first), second)
}

/// Every process gets the signal.
fn check_sigterm(mut server: Server, terminate_others: impl FnOnce()) {
    let mut kept_alive = server.connect("GET /health HTTP/1.1\r\n\r\n");
    assert!(kept_alive.read(&mut [0; 500]).unwrap() > 0);
    let idle = [
        "",
        "GET /hea",
        "GET /health HTTP/1.1\r\n\r\nGET /hea",
        "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    ];
    let idle = idle.map(|bytes| server.connect(bytes));
    let body = |is_streamed| {
        with(
            endless(is_streamed),
            json!({"prompt": "a secret", "max_tokens": 400}),
        )
    };
    let [streamed, whole] =
        [true, false].map(|is_streamed| server.open(COMPLETIONS, &body(is_streamed)));
    server.wait_for_sequences(1, 1);
    terminate_others();
    server.process.terminate();

    assert_eq!(rest_of(streamed).matches("data: {").count(), 400);
    assert!(rest_of(whole).contains(r#""completion_tokens":400"#));
    let finished = std::time::Instant::now();
    let (status, log) = server.process.end();
    assert!(
        status == Some(0) && !log.contains("secret"),
        "{status:?} {log}"
    );
    // The idle ones would time out after 30.
    assert!(finished.elapsed().as_secs() < 15);
    drop(idle);
}

#[test]
fn sigterm_finishes_requests_whatever_connections_are_open() {
    let folder = checkpoint("");
    check_sigterm(
        Server::start(
            serve(&folder, "--max-num-seqs 1").env("RUST_LOG", "shardwright_server=trace"),
        ),
        || {},
    );
    let (server, mut other) = launch(&folder, "--max-num-seqs 1");
    check_sigterm(server, || other.terminate());
    assert_eq!(other.end().0, Some(0));
}

fn check_failure(mut server: Server, kill_rank: impl FnOnce()) {
    let [streamed, whole] =
        [true, false].map(|is_streamed| server.open(COMPLETIONS, &endless(is_streamed)));
    server.wait_for_sequences(2, 0);
    kill_rank();
    assert!(rest_of(streamed).contains(r#"data: {"error":{"message":"the engine has failed""#));
    assert!(rest_of(whole).starts_with("HTTP/1.0 500"));
    let (status, log) = server.process.end();
    assert!(
        status == Some(1) && log.contains("rank 1"),
        "{status:?} {log}"
    );
}

#[test]
fn a_rank_that_fails_ends_every_request_and_the_server() {
    let folder = checkpoint("");
    let (busy, other) = launch(&folder, "");
    check_failure(busy, || drop(other));
    let (mut idle, other) = launch(&folder, "");
    drop(other);
    assert_eq!(idle.process.end().0, Some(1));
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn on_the_gpu() {
    let (folder, flags) = (
        checkpoint(""),
        "--device cuda --tp 2 --devices 0,0 --token-budget 16 --gpu-memory-utilization 0.2",
    );
    let signal_ranks = |parent: u32, signal: &str| {
        let script = format!("kill -{signal} $(cat /proc/{parent}/task/*/children)");
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &script])
                .status()
                .unwrap()
                .success()
        );
    };
    let server = Server::new(&folder, &format!("{flags} --max-num-seqs 1"));
    let parent = server.process.0.id();
    check_sigterm(server, || signal_ranks(parent, "TERM"));
    let server = Server::new(&folder, &format!("{flags} --max-num-seqs 2"));
    let parent = server.process.0.id();
    check_failure(server, || signal_ranks(parent, "KILL"));
}
