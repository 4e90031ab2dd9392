//! Many clients at once, of which some vanish and some send nonsense.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use serde_json::{Value, json};

use super::client::*;

const CLIENTS: usize = 32;
/// Requests of one kind have one answer.
const KINDS: usize = 41;

fn request(kind: usize) -> (&'static str, Value) {
    let text = format!("{}{kind}", "shared ".repeat(kind % 4 * 6));
    let body =
        json!({"seed": kind, "max_tokens": 1 + kind % 7, "n": 1 + kind % 5 / 4, "stop": "e"});
    match kind % 3 {
        0 => (COMPLETIONS, with(body, json!({"prompt": text}))),
        1 => (CHAT, with(body, json!({"messages": user(&text)}))),
        _ => (
            CHAT,
            with(
                body,
                json!({"messages": user(&text), "structured_outputs": {"regex": format!("{kind}[a-z]+")}}),
            ),
        ),
    }
}

fn texts(choices: &Value) -> Vec<String> {
    let text = |choice: &Value| {
        choice["text"]
            .as_str()
            .or(choice["message"]["content"].as_str())
            .unwrap()
            .into()
    };
    choices.as_array().unwrap().iter().map(text).collect()
}

fn one_request(server: &Server, number: usize, expected: &[Vec<String>]) {
    let ((path, body), is_streamed) = (request(number % KINDS), number % 20 < 10);
    let body = with(
        body,
        json!({"stream": is_streamed, "cache_salt": (number / 200).to_string()}),
    );
    match number % 10 {
        0 => {
            let mut stream = server.open(
                COMPLETIONS,
                &with(endless(is_streamed), json!({"max_tokens": 4000})),
            );
            stream
                .read_exact(&mut vec![0; if is_streamed { number % 900 } else { 0 }])
                .unwrap();
        }
        1 if is_streamed => assert_eq!(
            server.try_post(path, &with(body, json!({"top_p": 2}))).0,
            400
        ),
        1 => assert_eq!(
            server
                .send(
                    path,
                    "application/json",
                    &body.to_string().as_bytes()[..number % 50]
                )
                .0,
            400
        ),
        _ if is_streamed => assert_eq!(
            texts(&joined(&server.try_post(path, &body).1).0),
            expected[number % KINDS]
        ),
        _ => assert_eq!(
            texts(&server.post(path, &body)["choices"]),
            expected[number % KINDS]
        ),
    }
}

/// The server's resident memory in KiB after each quarter, where the system tells.
fn run(flags: &str, requests: usize) -> Vec<usize> {
    let server = Server::new(
        &checkpoint(PLAIN_TEMPLATE),
        &format!("{flags} --max-num-seqs 24 --cache-tokens 4096"),
    );
    let alone = |(path, body): (&str, Value)| texts(&server.post(path, &body)["choices"]);
    let (expected, next) = (
        Vec::from_iter((0..KINDS).map(request).map(alone)),
        AtomicUsize::new(0),
    );
    let quarter = |_| {
        let left = AtomicUsize::new(requests / 4);
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    while left
                        .try_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
                            left.checked_sub(1)
                        })
                        .is_ok()
                    {
                        one_request(&server, next.fetch_add(1, Ordering::Relaxed), &expected);
                    }
                });
            }
        });
        server.wait_for_sequences(0, 0);
        assert_eq!(server.metric("kv_cache_usage_perc", ""), 0.0);
        let status = fs::read_to_string(format!("/proc/{}/status", server.process.0.id())).ok()?;
        status
            .split_once("VmRSS:")?
            .1
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    (0..4).filter_map(quarter).collect()
}

#[test]
fn each_request_gets_its_own_answer_or_its_error() {
    run("", 200);
    run("--tp 2", 200);
}

#[test]
#[ignore = "takes minutes"]
fn memory_stays_flat_over_20000_requests() {
    for flags in ["", "--tp 2"] {
        let memory = run(flags, 20_000);
        println!("KiB after each quarter {flags}: {memory:?}");
        assert!(memory[3] < memory[1] + memory[1] / 20, "{memory:?}");
    }
}
