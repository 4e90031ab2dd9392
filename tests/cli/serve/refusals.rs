//! Bad requests, bad flags, and who is let in.

use std::fs;

use serde_json::{Value, json};

use super::client::*;
use crate::assert_fails;

pub fn assert_error((status, body): (u16, String), expected: u16, cause: &str) {
    let error = &serde_json::from_str::<Value>(&body).unwrap_or_else(|_| panic!("{body}"))["error"];
    assert_eq!(
        Vec::from_iter(error.as_object().unwrap().keys()),
        ["message", "type", "param", "code"]
    );
    assert!(
        status == expected && error["message"].as_str().unwrap().contains(cause),
        "{cause}: {status} {body}"
    );
}

#[test]
fn a_bad_request_gets_its_error_before_any_stream() {
    let template = format!(
        "{{{{ raise_exception('no x') if messages[0].content == 'x' else '' }}}}{PLAIN_TEMPLATE}"
    );
    let server = Server::new(&checkpoint(&template), "--max-model-len 0.1k");
    let tool = |function| json!([{"type": "function", "function": function}]);
    let schema = |schema| json!({"structured_outputs": {"json": schema}});
    let shared = [
        (
            json!({"temperature": 3}),
            "`temperature` must be from 0 to 2",
        ),
        (json!({"temperature": "hot"}), "`temperature` is wrong"),
        (json!({"top_p": 1e99}), "`top_p`"),
        (json!({"n": 0}), "`n`"),
        (json!({"n": 129}), "`n`"),
        (json!({"max_tokens": -1}), "`max_tokens`"),
        (
            json!({"max_tokens": u64::MAX}),
            "maximum context length is 100 tokens",
        ),
        (json!({"max_tokens": 2, "min_tokens": 3}), "`min_tokens`"),
        (json!({"stop": [1]}), "`stop`"),
        (json!({"stop": ""}), "`stop`"),
        (json!({"stop_token_ids": [256]}), "token 256"),
        (json!({"logit_bias": {"256": 1}}), "token 256"),
        (json!({"logit_bias": {"1": 101}}), "-100 to 100"),
        (json!({"logit_bias": {"a": 1}}), "`logit_bias`"),
        (json!({"cache_salt": ""}), "`cache_salt`"),
        (json!({"best_of": 2}), "`best_of` is not supported"),
        (json!({"use_beam_search": true}), "`use_beam_search`"),
        (json!({"guided_json": {}}), "`guided_json`"),
        (
            json!({"stream": false, "stream_options": {}}),
            "`stream_options`",
        ),
        (
            json!({"response_format": {"type": "yaml"}}),
            "`response_format.type`",
        ),
        (
            json!({"structured_outputs": {"grammar": "a"}}),
            "`structured_outputs.grammar`",
        ),
        (
            json!({"structured_outputs": {"regex": "("}}),
            "cannot be constrained",
        ),
        (
            json!({"structured_outputs": {"regex": "a", "choice": ["a"]}}),
            "only one constraint",
        ),
        (
            json!({"structured_outputs": {"regex": "a"}, "ignore_eos": true}),
            "`ignore_eos`",
        ),
        (
            json!({"structured_outputs": {"choice": ["a".repeat(300_000)]}}),
            "256 KiB",
        ),
        (schema(json!({"type": "text"})), "cannot be constrained"),
        (
            schema(json!({"type": "array", "uniqueItems": true})),
            "uniqueItems",
        ),
        (
            schema(json!({"$ref": "other.json"})),
            "cannot be constrained",
        ),
    ];
    let of_completions = [
        (json!({"prompt": null}), "`prompt` is missing"),
        (json!({"prompt": ""}), "no tokens"),
        (json!({"prompt": []}), "no tokens"),
        (json!({"prompt": [1.5]}), "a list of token ids"),
        (json!({"prompt": [[1], [256]]}), "token 256"),
        (
            json!({"prompt": "a".repeat(101)}),
            "the prompt alone has 101",
        ),
        (json!({"prompt": "a".repeat(1 << 22)}), "4194304 bytes"),
        (
            json!({"prompt": vec!["a"; 9], "n": 128}),
            "up to 1024 sequences",
        ),
        (json!({"logprobs": 21}), "`logprobs`"),
        (json!({"suffix": "b"}), "`suffix`"),
    ];
    let of_chat = [
        (json!({"messages": []}), "`messages`"),
        (json!({"messages": user("x")}), "no x"),
        (
            json!({"messages": ["a"]}),
            "`messages[0]` must be an object",
        ),
        (
            json!({"messages": [{"role": "king", "content": "a"}]}),
            "`messages[0].role`",
        ),
        (
            json!({"messages": [{"role": "user"}]}),
            "`messages[0].content` is missing",
        ),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
            "`messages[0].content[0]`",
        ),
        (json!({"max_completion_tokens": 0}), "at least 1"),
        (json!({"top_logprobs": 1}), "needs `logprobs`"),
        (json!({"chat_template": "{{ 1 }}"}), "`chat_template`"),
        (
            json!({"tools": tool(json!({"name": "f"}))}),
            "--chat-template",
        ),
        (
            json!({"tools": tool(json!({"name": "f\"g"}))}),
            "`tools[0].function.name`",
        ),
        (json!({"tool_choice": "required"}), "`tool_choice`"),
    ];
    let usual = json!({"stream": true, "user": "u", "best_of": 1, "length_penalty": 1.0, "audio": null, "model": "org/tiny", "max_tokens": 2});
    for (path, prompt, own) in [
        (COMPLETIONS, json!({"prompt": "a"}), &of_completions[..]),
        (CHAT, json!({"messages": user("a")}), &of_chat),
    ] {
        let good = with(usual.clone(), prompt);
        for (fields, cause) in shared.iter().chain(own) {
            assert_error(
                server.try_post(path, &with(good.clone(), fields.clone())),
                400,
                cause,
            );
        }
        assert_error(
            server.try_post(path, &with(good.clone(), json!({"model": "gpt"}))),
            404,
            "no `gpt`",
        );
        assert_error(
            server.send(path, "text/plain", good.to_string().as_bytes()),
            415,
            "application/json",
        );
        for body in [&b""[..], b"[]", b"{\"prompt\": \"\xff\"}", &[b'['; 100_000]] {
            assert_error(
                server.send(path, "application/json", body),
                400,
                "no JSON object",
            );
        }
        assert_error(
            server.send(path, "application/json", &vec![b' '; 17 << 20]),
            413,
            "16 MiB",
        );
        assert_error(server.get(path, &[]), 405, "GET");
        assert_eq!(
            server
                .send(
                    path,
                    "Application/JSON; charset=utf-8",
                    format!("\u{feff}{good}\r\n").as_bytes()
                )
                .0,
            200
        );
    }
    assert_error(server.get("/v1/responses", &[]), 404, "/v1/responses");
    assert_error(
        server.try_post("/detokenize", &json!({"tokens": [256]})),
        400,
        "token 256",
    );
    assert_eq!(
        server.post("/tokenize", &json!({"prompt": "a".repeat(200)}))["count"],
        200
    );
}

#[test]
fn a_key_guards_every_path_but_health() {
    let folder = checkpoint("");
    let by_variable = |name| Server::start(serve(&folder, "").env(name, "k2\n"));
    for server in [
        Server::new(&folder, "--api-key k1 k2"),
        by_variable("SHARDWRIGHT_API_KEY"),
        by_variable("VLLM_API_KEY"),
    ] {
        for path in [
            "/v1/models",
            "/v1/models/org/tiny",
            "/v1/models/org%2Ftiny",
            "/metrics",
        ] {
            for key in ["", "Bearer", "Bearer k", "Bearer k22", "Basic  k2"] {
                assert_error(server.get(path, &[("Authorization", key)]), 401, "API key");
            }
            assert_eq!(
                server
                    .get(
                        path,
                        &[("Authorization", "bearer k2"), ("Host", "models.test")]
                    )
                    .0,
                200
            );
        }
        for path in [
            CHAT,
            COMPLETIONS,
            "/tokenize",
            "/detokenize",
            "/health/",
            "/other",
        ] {
            assert_error(server.try_post(path, &json!({})), 401, "API key");
        }
        assert_eq!(server.get("/health", &[]).0, 200);
    }
}

#[test]
fn without_a_key_no_web_page_gets_in() {
    let server = Server::new(&checkpoint(""), "");
    for header in [
        ("Origin", "https://site.test"),
        ("Origin", "null"),
        ("Host", "site.test:8000"),
        ("Host", "localhost.site.test"),
    ] {
        assert_error(server.get("/v1/models", &[header]), 403, "no API key");
    }
    for host in ["localhost:8000", "127.0.0.1", "[::1]:8000"] {
        assert_eq!(server.get("/v1/models", &[("Host", host)]).0, 200);
    }
}

#[test]
fn bad_flags_are_refused_and_those_of_vllm_work_or_name_ours() {
    let folder = checkpoint("");
    fs::write(
        folder.path().join("calls.json"),
        r#"{"calls": ["<call>$arguments"]}"#,
    )
    .unwrap();
    for (flags, status, cause) in [
        ("--host 0.0.0.0", 1, "give --api-key, or --allow-no-api-key"),
        ("--api-key=", 1, "key is empty"),
        (
            "--max-model-len 98K",
            1,
            "100352 tokens were asked for, but the model's context holds 100000",
        ),
        (
            "--max-model-len 500 --cache-tokens 128",
            1,
            "the cache has room for 128",
        ),
        ("--max-model-len 0", 2, "number of tokens"),
        ("--gpu-memory-utilization 90", 1, "at most 1"),
        ("--tool-call-parser granite", 1, "hermes"),
        (
            "--tool-call-parser calls.json",
            1,
            "calls.json: each of `calls` needs one `$name`",
        ),
        ("--chat-template none.jinja", 1, "none.jinja"),
        ("--random-weights", 1, "config.json"),
        ("-tp 2", 2, "use --tp"),
        ("--enable-expert-parallel", 2, "use --ep"),
    ] {
        assert_fails(serve(&folder, flags).current_dir(&folder), status, &[cause]);
    }
    let flags = "--port 0 --device cpu --dtype auto --kv-cache-dtype auto --max-model-len 1K --max-num-seqs 4 \
                 --gpu-memory-utilization 0.9 --max-num-batched-tokens 256 --enable-auto-tool-choice --trust-remote-code";
    let server = Server::start(support::shardwright("serve", ".", flags).current_dir(&folder));
    let models: Value = serde_json::from_str(&server.get("/v1/models", &[]).1).unwrap();
    assert_eq!(
        (
            &models["data"][0]["id"],
            &models["data"][0]["max_model_len"]
        ),
        (&json!("."), &json!(1024))
    );
    let taken = format!("--device cpu --port {}", server.port);
    assert_fails(
        &mut support::shardwright("serve", &folder, &taken),
        1,
        &["cannot listen on 127.0.0.1"],
    );
}
