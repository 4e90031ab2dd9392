//! Sampling, stopping and logprobs.

use std::{fs, thread};

use serde_json::{Value, json};
use shardwright::{Checkpoint, Device, Dtype, Engine};
use support::{log_sum_exp, logits_of, options, reference, tensor};

use super::client::*;

fn text_of(server: &Server, body: Value) -> Value {
    server.both_ways(COMPLETIONS, &body)["choices"][0]["text"].clone()
}

#[test]
fn greedy_tokens_are_those_of_transformers_under_every_mapping() {
    let rows = |file, name| {
        let (shape, ids) = tensor::<i64>(&reference("llama").join(file), name);
        Vec::from_iter(ids.chunks(shape[1]).map(<[i64]>::to_vec))
    };
    let (prompts, expected) = (
        rows("inputs.safetensors", "input_ids"),
        rows("expected.safetensors", "generated"),
    );
    let body = json!({"prompt": prompts, "temperature": 0, "max_tokens": expected[0].len(), "ignore_eos": true,
                      "n": 2, "return_token_ids": true});
    for flags in ["", "--tensor-parallel-size 3 --pipeline-parallel-size 2"] {
        let answer = Server::new(&checkpoint(""), flags).both_ways(COMPLETIONS, &body);
        for index in 0..2 * prompts.len() {
            let choice = &answer["choices"][index];
            assert_eq!(
                (&choice["index"], &choice["token_ids"]),
                (&json!(index), &json!(expected[index / 2]))
            );
            assert_eq!(choice["finish_reason"], "length");
        }
        assert_eq!(answer["usage"]["prompt_tokens"], prompts.concat().len());
        assert_eq!(
            answer["usage"]["completion_tokens"],
            2 * expected.concat().len()
        );
    }
}

#[test]
fn a_seed_gives_the_same_answer_in_any_batch() {
    let server = Server::new(&checkpoint(""), "");
    let body = json!({"prompt": "ab".repeat(150), "seed": -5, "top_k": 50, "min_p": 0.01, "presence_penalty": 1});
    let alone = text_of(&server, body.clone());
    let other = server.open(COMPLETIONS, &endless(true));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(text_of(&server, body.clone()), alone));
        let more = json!({"prompt": ["other", body["prompt"]], "n": 3});
        let choices = server.both_ways(COMPLETIONS, &with(body.clone(), more))["choices"].take();
        assert!(choices[3]["text"] == alone && choices[4]["text"] != alone);
    });
    drop(other);
    let unseeded =
        || server.post(COMPLETIONS, &with(body.clone(), json!({"seed": null})))["choices"].take();
    assert_ne!(unseeded(), unseeded());
}

#[test]
fn an_answer_ends_where_it_should_and_loses_no_held_text() {
    let server = Server::new(&scripted("", &[("?", "één, twee<|turn|>, drie EN")]), "");
    for (fields, text, finish_reason, stop_reason, tokens) in [
        (json!({}), "één, twee, drie EN", "stop", json!(null), 22),
        (
            json!({"stop": "END"}),
            "één, twee, drie EN",
            "stop",
            json!(null),
            22,
        ),
        (
            json!({"stop": "tweede", "max_tokens": 10}),
            "één, twe",
            "length",
            json!(null),
            10,
        ),
        (
            json!({"stop": ["drie", ", "]}),
            "één",
            "stop",
            json!(", "),
            7,
        ),
        (
            json!({"stop": ", ", "include_stop_str_in_output": true}),
            "één, ",
            "stop",
            json!(", "),
            7,
        ),
        (
            json!({"stop": ",", "min_tokens": 8}),
            "één, twee",
            "stop",
            json!(","),
            13,
        ),
        (
            json!({"stop": "<|turn|>"}),
            "één, twee",
            "stop",
            json!("<|turn|>"),
            12,
        ),
        (
            json!({"stop_token_ids": [44], "ignore_eos": true}),
            "één",
            "stop",
            json!(44),
            6,
        ),
        (
            json!({"max_tokens": 3}),
            "é\u{fffd}",
            "length",
            json!(null),
            3,
        ),
        (
            json!({"max_tokens": null}),
            "één, twee, dr",
            "length",
            json!(null),
            16,
        ),
        (
            json!({"max_tokens": 0, "echo": true}),
            "?",
            "length",
            json!(null),
            0,
        ),
        (
            json!({"skip_special_tokens": false}),
            "één, twee<|turn|>, drie EN",
            "stop",
            json!(null),
            22,
        ),
    ] {
        let answer = server.both_ways(
            COMPLETIONS,
            &with(json!({"prompt": "?", "max_tokens": 50}), fields.clone()),
        );
        let expected = json!({"index": 0, "text": text, "logprobs": null, "finish_reason": finish_reason, "stop_reason": stop_reason});
        assert_eq!(answer["choices"][0], expected, "{fields}");
        assert_eq!(answer["usage"]["completion_tokens"], tokens, "{fields}");
    }
    server.wait_for_sequences(0, 0);
}

#[test]
fn unset_settings_are_the_checkpoints() {
    let folder = checkpoint(PLAIN_TEMPLATE);
    let settings = json!({"temperature": 0.7, "top_k": 3, "repetition_penalty": 1.5});
    let file = with(settings.clone(), json!({"max_new_tokens": 9}));
    fs::write(
        folder.path().join("generation_config.json"),
        file.to_string(),
    )
    .unwrap();
    let body = json!({"messages": user("a"), "seed": 1, "ignore_eos": true});
    let usual = Server::new(&folder, "").post(CHAT, &body);
    assert_eq!(usual["usage"]["completion_tokens"], 9);

    let (plain, body) = (
        Server::new(&folder, "--no-generation-config"),
        with(body, json!({"max_completion_tokens": 9})),
    );
    assert_ne!(plain.post(CHAT, &body)["choices"], usual["choices"]);
    assert_eq!(
        plain.post(CHAT, &with(body, settings))["choices"],
        usual["choices"]
    );
}

#[test]
fn biases_and_penalties_reach_the_sampler() {
    let server = Server::new(&checkpoint(""), "");
    let body = json!({"prompt": "x", "temperature": 0, "max_tokens": 40, "logit_bias": {"97": 100, "98": 70}});
    assert_eq!(text_of(&server, body.clone()), "a".repeat(40));
    for penalty in [
        json!({"frequency_penalty": 2}),
        json!({"repetition_penalty": 3}),
    ] {
        assert!(
            text_of(&server, with(body.clone(), penalty))
                .as_str()
                .unwrap()
                .contains('b')
        );
    }
    let ending = json!({"logit_bias": {"2": 100, "97": 50}, "min_tokens": 3});
    assert_eq!(text_of(&server, with(body, ending)), "aaa");
}

#[test]
fn api_keys_share_no_prefix() {
    let folder = checkpoint("");
    let server = Server::new(&folder, "--api-key a b");
    let body = json!({"prompt": "0123456789abcdef".repeat(8), "max_tokens": 1});
    let cached = ["a", "b", "a"].map(|key| server.post_with_key(key, COMPLETIONS, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].take());
    assert_eq!(cached, [0, 0, 64]);
}

#[test]
fn a_long_chain_of_references_overflows_no_stack() {
    let folder = checkpoint("");
    let mut links = serde_json::Map::from_iter(
        (0..3000).map(|n| (n.to_string(), json!({"$ref": format!("#/$defs/{}", n + 1)}))),
    );
    links.insert("3000".into(), json!({"const": 7}));
    let body = json!({"prompt": "a", "structured_outputs": {"json": {"$ref": "#/$defs/0", "$defs": links}}});
    assert_eq!(text_of(&Server::new(&folder, ""), body), "7");
}

#[test]
fn a_cached_prompt_still_has_every_logprob_and_a_salt_shares_nothing() {
    let (folder, prompt) = (checkpoint(""), "0123456789abcdef".repeat(8));
    let server = Server::new(&folder, "");
    let body = json!({"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 2, "return_tokens_as_token_ids": true});
    let ask = |more| server.post(COMPLETIONS, &with(body.clone(), more));
    let salts = [json!(null), json!(null), json!("a"), json!("b"), json!("a")];
    let answers = salts.map(|salt| ask(json!({"cache_salt": salt})));
    let cached = answers.each_ref().map(|it| {
        it["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
    });
    assert_eq!(cached, [0, 64, 0, 0, 64]);
    assert!(
        answers
            .iter()
            .all(|it| it["choices"][0]["text"] == answers[0]["choices"][0]["text"])
    );
    assert_eq!(server.metric("prefix_cache_hits_total", ""), 128.0);

    let mut options = options();
    (options.device, options.dtype) = (Some(Device::Cpu), Some(Dtype::F32));
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    let logits = logits_of(
        &mut Engine::load(&checkpoint, shardwright::models::ALL, &options).unwrap(),
        tokens(&prompt),
    );
    let echoed =
        server.both_ways(COMPLETIONS, &with(body, json!({"echo": true})))["choices"][0].take();
    let logprobs = &echoed["logprobs"];
    assert!(echoed["text"].as_str().unwrap().starts_with(&prompt));
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert_eq!(logprobs["text_offset"], json!(Vec::from_iter(0..=128)));
    for (at, row) in (1..).zip(&logits) {
        let top = logprobs["top_logprobs"][at].as_object().unwrap();
        assert_eq!(
            top[logprobs["tokens"][at].as_str().unwrap()],
            logprobs["token_logprobs"][at]
        );
        assert!((2..=3).contains(&top.len()));
        for (token, logprob) in top {
            let expected =
                row[token["token_id:".len()..].parse::<usize>().unwrap()] - log_sum_exp(row);
            assert!((logprob.as_f64().unwrap() - f64::from(expected)).abs() < 1e-4);
        }
    }
}

#[test]
fn drafts_change_no_constrained_answer() {
    let folder = checkpoint("");
    for file in ["config.json", "model.safetensors"] {
        fs::copy(
            reference("deepseek-v3-mtp").join(file),
            folder.path().join(file),
        )
        .unwrap();
    }
    let body = json!({"prompt": ["abc", "de"], "temperature": 0, "max_tokens": 80, "structured_outputs": {"regex": "([a-d]{3}-){6}"}});
    let [plain, drafted] = ["", "--draft 3"].map(|flags| Server::new(&folder, flags));
    let answer = plain.post(COMPLETIONS, &body)["choices"].take();
    assert_eq!(answer[0]["text"].as_str().unwrap().len(), 24);
    assert_eq!(drafted.both_ways(COMPLETIONS, &body)["choices"], answer);
    assert!(drafted.metric("spec_decode_num_draft_tokens_total", "") > 0.0);
}
