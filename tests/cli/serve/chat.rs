//! Templates, reasoning, tools and structured output.

use std::fs;

use serde_json::{Value, json};

use super::client::*;

fn tools() -> Value {
    let city = json!({"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"], "additionalProperties": false});
    json!([{"type": "function", "function": {"name": "get", "parameters": city}}, {"type": "function", "function": {"name": "get_time"}}])
}

fn choice(server: &Server, body: Value) -> Value {
    server.both_ways(
        CHAT,
        &with(
            json!({"messages": user("hi"), "seed": 1, "max_tokens": 400}),
            body,
        ),
    )["choices"][0]
        .take()
}

/// The name and the arguments of each.
fn calls_of(choice: &Value) -> Vec<(&str, Value)> {
    let calls = choice["message"]["tool_calls"]
        .as_array()
        .into_iter()
        .flatten();
    let parse = |arguments: &Value| serde_json::from_str(arguments.as_str().unwrap()).unwrap();
    calls
        .map(|call| {
            (
                call["function"]["name"].as_str().unwrap(),
                parse(&call["function"]["arguments"]),
            )
        })
        .collect()
}

fn prompt_of(server: &Server, body: Value) -> Value {
    let tokens = server.post("/tokenize", &body)["tokens"].take();
    server.post("/detokenize", &json!({"tokens": tokens}))["prompt"].take()
}

#[test]
fn the_template_gets_parts_tools_calls_and_results() {
    let folder = checkpoint(TOOL_TEMPLATE);
    let server = Server::new(
        &folder,
        r#"--chat-template-kwargs {"enable_thinking":true}"#,
    );
    let call = json!({"id": "7", "type": "function", "function": {"name": "get", "arguments": "{\"city\":\"é\"}"}});
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "{{ b }}"}]},
        {"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [call], "refusal": null, "annotations": []},
        {"role": "tool", "tool_call_id": "7", "content": "rain"},
    ]);
    let body = json!({"messages": messages, "tools": [tools()[1]]});
    let expected = "{\"name\": \"get_time\"}<|turn|>system: a\n{{ b }}<|end|><|turn|>assistant: <think>hm</think><tool_call>\
        {\"name\": \"get\", \"arguments\": {\"city\": \"é\"}}</tool_call><|end|><|turn|>tool7: rain<|end|><|turn|>assistant:<think>";
    assert_eq!(prompt_of(&server, body.clone()), expected);
    let answer = server.post(
        CHAT,
        &with(
            body.clone(),
            json!({"max_tokens": 1, "return_token_ids": true}),
        ),
    );
    assert_eq!(answer["prompt_token_ids"], json!(tokens(expected)));
    for more in [
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        json!({"reasoning_effort": "none"}),
    ] {
        assert_eq!(
            prompt_of(&server, with(body.clone(), more)),
            format!("{expected}</think>")
        );
    }
    let begun = json!({"messages": [{"role": "assistant", "content": "Once "}], "continue_final_message": true});
    assert_eq!(prompt_of(&server, begun), "<|turn|>assistant: Once ");

    // This one takes arguments only as text.
    let template = folder.path().join("other.jinja");
    fs::write(
        &template,
        "{{ '>' + messages[1].tool_calls[0].function.arguments }}",
    )
    .unwrap();
    let server = Server::start(serve(&folder, "").arg("--chat-template").arg(template));
    assert_eq!(prompt_of(&server, body), r#">{"city":"é"}"#);
}

#[test]
fn reasoning_and_calls_are_told_from_content() {
    let reply = "<think>\nwhere?\n</think>\n\nLooking.\n<tool_call>\n{\"name\": \"get\", \"arguments\": {\"city\": \"Tromsø\"}}\n\
                 </tool_call>\n<tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>";
    let server = Server::new(&scripted(TOOL_TEMPLATE, &[("assistant:", reply)]), "");
    let both = choice(
        &server,
        json!({"tools": tools(), "logprobs": true, "top_logprobs": 2}),
    );
    assert_eq!(
        [&both["message"]["reasoning"], &both["message"]["content"]],
        ["where?", "Looking."]
    );
    assert_eq!(
        calls_of(&both),
        [("get", json!({"city": "Tromsø"})), ("get_time", json!({}))]
    );
    assert_eq!(both["finish_reason"], "tool_calls");
    assert_ne!(
        both["message"]["tool_calls"][0]["id"],
        both["message"]["tool_calls"][1]["id"]
    );
    let logprobs = both["logprobs"]["content"].as_array().unwrap();
    let bytes = logprobs
        .iter()
        .flat_map(|it| it["bytes"].as_array().unwrap().clone());
    assert_eq!(
        Value::from_iter(bytes),
        json!(format!("{reply}<|end|>").as_bytes())
    );

    let first = choice(
        &server,
        json!({"tools": tools(), "parallel_tool_calls": false, "include_reasoning": false}),
    );
    assert!(calls_of(&first).len() == 1 && first["message"]["reasoning"].is_null());
    let none = choice(&server, json!({"tools": tools(), "tool_choice": "none"}));
    assert!(calls_of(&none).is_empty() && none["finish_reason"] == "stop");
    assert_eq!(
        choice(&server, json!({"tools": tools(), "max_tokens": 60}))["finish_reason"],
        "length"
    );

    let mut strict = tools();
    strict[0]["function"]["strict"] = true.into();
    let strict = choice(
        &server,
        json!({"tools": strict, "parallel_tool_calls": false}),
    );
    assert_eq!(strict["message"]["content"], "Looking.");
    assert!(["Oslo", "Rome"].contains(&calls_of(&strict)[0].1["city"].as_str().unwrap()));
}

#[test]
fn a_new_family_needs_only_a_file() {
    let folder = scripted(
        "{{ tools }}?",
        &[("?", "((hm))Now: @get <= {\"city\": \"Oslo\"};")],
    );
    fs::write(
        folder.path().join("calls.json"),
        "\u{feff}{\"calls\": [\"@$name <= $arguments;\"], \"id\": \"$name-$index\"}",
    )
    .unwrap();
    fs::write(
        folder.path().join("thinks.json"),
        r#"{"start": "((", "end": "))"}"#,
    )
    .unwrap();
    let mut command = serve(
        &folder,
        "--tool-call-parser calls.json --reasoning-parser thinks.json",
    );
    let message = choice(
        &Server::start(command.current_dir(&folder)),
        json!({"tools": tools()}),
    )["message"]
        .take();
    let call = json!({"id": "get-0", "type": "function", "function": {"name": "get", "arguments": "{\"city\": \"Oslo\"}"}});
    assert_eq!(
        message,
        json!({"role": "assistant", "reasoning": "hm", "content": "Now:", "tool_calls": [call]})
    );
}

#[test]
fn a_required_call_comes_whatever_the_template_knows() {
    for template in [PLAIN_TEMPLATE, TOOL_TEMPLATE] {
        let server = Server::new(&checkpoint(template), "");
        let body = json!({"tools": tools(), "tool_choice": "required", "reasoning_effort": "none", "max_tokens": 3000});
        let mut most = 0;
        for seed in 0..3 {
            let one = choice(
                &server,
                with(
                    body.clone(),
                    json!({"seed": seed, "parallel_tool_calls": false}),
                ),
            );
            assert!(
                one["message"]["content"].is_null() && one["finish_reason"] == "tool_calls",
                "{one}"
            );
            let [(name, arguments)] = &calls_of(&one)[..] else {
                panic!("{one}")
            };
            assert_eq!(arguments["city"].is_string(), *name == "get");
            most = most.max(
                calls_of(&choice(
                    &server,
                    with(body.clone(), json!({"seed": seed, "temperature": 2})),
                ))
                .len(),
            );
        }
        assert!(most > 1);
        let named = choice(
            &server,
            with(
                body,
                json!({"tool_choice": {"type": "function", "function": {"name": "get_time"}}}),
            ),
        );
        assert_eq!(
            (calls_of(&named), &named["finish_reason"]),
            (vec![("get_time", json!({}))], &json!("stop"))
        );
    }
}

#[test]
fn each_constraint_holds_and_starts_after_the_reasoning() {
    let server = Server::new(
        &scripted(
            TOOL_TEMPLATE,
            &[("assistant:<think>", "no {json} here</think>\n")],
        ),
        "",
    );
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 5}},
                        "required": ["n"], "additionalProperties": false});
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}});
    for (thinks, reasoning) in [
        (json!(true), json!("no {json} here")),
        (json!(null), json!("no {json} here")),
        (json!(false), json!(null)),
    ] {
        let content = |constraint: &Value| {
            // Where the template leaves it open, this bias starts the reasoning.
            let more = json!({"chat_template_kwargs": {"enable_thinking": thinks}, "logit_bias": {"250": 100}});
            let choice = choice(&server, with(constraint.clone(), more));
            assert_eq!(
                (&choice["message"]["reasoning"], &choice["finish_reason"]),
                (&reasoning, &json!("stop")),
                "{choice}"
            );
            choice["message"]["content"].as_str().unwrap().to_owned()
        };
        for constraint in [
            &format,
            &json!({"structured_outputs": {"json": schema.to_string()}}),
        ] {
            let json: Value = serde_json::from_str(&content(constraint)).unwrap();
            assert!((3..=5).contains(&json["n"].as_u64().unwrap()));
        }
        assert!(
            content(&json!({"structured_outputs": {"regex": r"[1-9]{4}"}}))
                .parse::<u16>()
                .unwrap()
                > 1000
        );
        assert!(["é/\"", "b"].contains(&&*content(
            &json!({"structured_outputs": {"choice": ["é/\"", "b"]}})
        )));
    }
    let any = json!({"prompt": "a", "response_format": {"type": "json_object"}, "logit_bias": {"125": 100}, "max_tokens": 99});
    assert_eq!(server.post(COMPLETIONS, &any)["choices"][0]["text"], "{}");
}
