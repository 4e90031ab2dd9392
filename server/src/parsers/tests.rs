use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::formats::Format;
use super::*;

/// A piece of each family's template, and how its model says "Sure." and calls `f` and `g`.
const FAMILIES: [(&str, &str); 17] = [
    (
        r#"<tool_call>\n{"name": "#,
        "Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": A}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        r#"<tool_call> "name""#,
        "Sure.<tool_call>{\"arguments\":A,\"name\":\"f\"}</tool_call><tool_call>{\"name\": \"g\"}</tool_call>\n",
    ),
    (
        "<tool_call><function=<parameter=",
        "Sure.\n\n<tool_call>\n<function=f>\n<parameter=a>\n[1, {\"é\": null}]\n</parameter>\n<parameter=b>\n\"}\\\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (
        "[TOOL_CALLS][",
        r#"Sure.[TOOL_CALLS][{"name": "f", "arguments": A, "id": "abcDEF123"}, {"name": "g", "arguments": {}}]"#,
    ),
    (
        "[TOOL_CALLS][ARGS]",
        "Sure.[TOOL_CALLS]f[ARGS]A[TOOL_CALLS]g[ARGS]{}",
    ),
    (
        "[TOOL_CALLS][CALL_ID][ARGS]",
        "Sure.[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]A[TOOL_CALLS]g[ARGS]{}",
    ),
    (
        "<｜tool▁sep｜>```json",
        "Sure.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\nA\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "<｜tool▁sep｜>",
        "Sure.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>A<｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "<|tool_call_argument_begin|>",
        "Sure.<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>A<|tool_call_end|><|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "<TOOLCALL>",
        r#"Sure. <TOOLCALL>[{"name": "f", "arguments": A}, {"name": "g", "arguments": {}}]</TOOLCALL>"#,
    ),
    (
        r#"<|start_header_id|>"parameters": "#,
        r#"{"name": "f", "parameters": A}; {"type": "function", "name": "g", "parameters": {}}"#,
    ),
    (
        "<tool_call><arg_key>",
        "Sure.\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>[1, {\"é\": null}]</arg_value>\n<arg_key>b</arg_key><arg_value>\"}\\</arg_value>\n</tool_call><tool_call>g</tool_call>",
    ),
    (
        "<minimax:tool_call>",
        "Sure.\n<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"a\">[1, {\"é\": null}]</parameter>\n<parameter name=\"b\">\"}\\</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
    ),
    (
        "｜DSML｜function_calls",
        "Sure.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"a\" string=\"false\">[1, {\"é\": null}]</｜DSML｜parameter>\n<｜DSML｜parameter name=\"b\" string=\"true\">\"}\\</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "<|tool_call>call:",
        r#"Sure.<|tool_call>call:f{a:[1,{é:null}],b:<|"|>"}\<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>"#,
    ),
    (
        "[func_name1(",
        r#"[f(a=(1, {'\u00e9': None},), b='"}\\'), g()]"#,
    ),
    (
        r#""functions." + name + "<|channel|>commentary "#,
        "Sure.<|channel|>commentary to=functions.f <|constrain|>json<|message|>A to=functions.g<|channel|>commentary json<|message|>{}",
    ),
];
const ARGUMENTS: &str = r#"{"a": [1, {"é": null}], "b": "\"}\\"}"#;

fn outputs() -> impl Iterator<Item = (&'static str, String)> {
    let fill = |output: &str| {
        let at = output
            .match_indices('A')
            .map(|it| it.0)
            .find(|&at| !output.as_bytes()[at + 1].is_ascii_uppercase());
        at.map_or(output.into(), |at| {
            [&output[..at], ARGUMENTS, &output[at + 1..]].concat()
        })
    };
    FAMILIES
        .into_iter()
        .map(move |(template, output)| (template, fill(output)))
}

fn parse(template: &str, prompt: &str, output: &str) -> Parsed {
    let properties = json!({"a": {}, "b": {"type": "string"}, "c": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "d": {"type": "boolean"}});
    let schemas = Schemas::from_iter([("f".into(), json!({"properties": properties}))]);
    let mut parser = Parser {
        reasoning: choose(&BUILT_IN.reasoning, None, template)
            .unwrap()
            .map(|it| ReasoningParser::new(&it, prompt)),
        tool_calls: choose(&BUILT_IN.tool_calls, None, template)
            .unwrap()
            .map(|it| ToolCallParser::new(&it, schemas, 9)),
    };
    let mut parsed = Parsed::default();
    parser.push(output, true, &mut parsed);
    parsed
}

fn calls_of(parsed: &Parsed) -> Value {
    let call = |it: &Call| {
        json!([
            it.name,
            serde_json::from_str::<Value>(&it.arguments).unwrap()
        ])
    };
    parsed.calls.iter().map(call).collect()
}

#[test]
fn every_built_in_format_is_valid() {
    BUILT_IN
        .reasoning
        .iter()
        .for_each(|entry| entry.format.check().unwrap());
    BUILT_IN
        .tool_calls
        .iter()
        .for_each(|entry| entry.format.check().unwrap());
    ToolCallFormat::plain().check().unwrap();
}

#[test]
fn each_family_is_known_by_its_template_and_parsed() {
    for (template, output) in outputs() {
        let parsed = parse(template, "", &output);
        let arguments: Value = serde_json::from_str(ARGUMENTS).unwrap();
        assert_eq!(
            calls_of(&parsed),
            json!([["f", arguments], ["g", {}]]),
            "{output}"
        );
        assert_eq!(
            parsed.content,
            if output.starts_with("Sure.") {
                "Sure."
            } else {
                ""
            }
        );
    }
}

#[test]
fn what_is_no_call_stays_content() {
    let (hermes, llama) = (FAMILIES[0].0, FAMILIES[10].0);
    for (template, output) in [
        (hermes, "a < b <tool_cal\n"),
        (
            hermes,
            "<tool_call>\n{\"name\": \"f\", \"arguments\": 5}</tool_call>",
        ),
        (hermes, "Write <tool_call> first. <tool_call>{\"name\": \"f"),
        (llama, r#"{"name": "Ada", "age": 36}"#),
        ("[func_name1(", "[see(above)] and [1]"),
        (llama, r#"For example {"name": "f", "parameters": {}}"#),
    ] {
        assert_eq!(
            parse(template, "", output),
            Parsed {
                content: output.into(),
                ..Parsed::default()
            }
        );
    }
    let unclosed = parse(
        hermes,
        "",
        "<<tool_call>{\"name\": \"f\", \"arguments\": {}} Done.",
    );
    assert_eq!(
        (calls_of(&unclosed), &*unclosed.content),
        (json!([["f", {}]]), "<Done.")
    );
}

#[test]
fn tagged_values_take_their_types_from_the_schema() {
    for (key, text, value) in [
        ("a", "1.5", json!(1.5)),
        ("a", "text", json!("text")),
        ("b", "007", json!("007")),
        ("b", "\n true\n", json!("\n true\n")),
        ("c", "None", json!(null)),
        ("c", "12", json!("12")),
        ("d", "True", json!(true)),
        ("unknown", "12", json!("12")),
    ] {
        let output = format!(
            "<tool_call><function=f><parameter={key}>\n{text}\n</parameter></function></tool_call>"
        );
        assert_eq!(
            calls_of(&parse(FAMILIES[2].0, "", &output)),
            json!([["f", {key: value}]])
        );
    }
}

#[test]
fn the_prompt_says_whether_reasoning_has_started() {
    for (prompt, output, reasoning, content) in [
        ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("", "\nSay <think>a</think>", "", "\nSay <think>a</think>"),
        ("", "<thi", "", "<thi"),
        ("<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("<think>\n", "a\n</thi", "a\n</thi", ""),
        ("<think></think>\n\n", "<think>a", "", "<think>a"),
    ] {
        let parsed = parse("</think>", prompt, output);
        assert_eq!([parsed.reasoning, parsed.content], [reasoning, content]);
    }
}

#[test]
fn a_continued_message_may_have_left_its_reasoning_open() {
    let new = || ReasoningParser::new(&BUILT_IN.reasoning[0].format, "");
    let states = ["<think>so", "<think></think>so", "so"].map(|it| new().continuing(it).state);
    assert_eq!(
        states.map(|it| it == Reasoning::Started),
        [true, false, false]
    );
}

#[test]
fn channels_are_told_apart() {
    let template = "<|channel|>analysis <|channel|>commentary to=functions.";
    let (thought, next) = (
        "<|channel|>analysis<|message|>hm",
        "<|end|><|start|>assistant",
    );
    let (said, called) = (
        "<|channel|>final<|message|>a < b",
        "<|channel|>commentary to=functions.g<|message|>{}",
    );
    for (messages, reasoning, content, calls) in [
        (vec![thought, said], "hm", "a < b", 0),
        (vec![said], "", "a < b", 0),
        (
            vec![
                thought,
                "<|channel|>commentary<|message|>Wait.",
                thought,
                called,
            ],
            "hmhm",
            "Wait.",
            1,
        ),
    ] {
        let output = messages.join(next);
        let parsed = parse(template, "<|start|>assistant", &output);
        assert_eq!(
            (&*parsed.reasoning, &*parsed.content, parsed.calls.len()),
            (reasoning, content, calls)
        );
        check_parsers(&Vec::from_iter(output.split_inclusive(|_| true)));
    }
}

#[test]
fn a_cut_at_any_place_changes_nothing() {
    for (_, output) in outputs() {
        let output = format!("<think>\nhm\n</think>\n\n{output}");
        check_parsers(&Vec::from_iter(output.split_inclusive(|_| true)));
        for (at, _) in output.char_indices() {
            check_parsers(&[&output[..at], &output[at..]]);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(200) })]

    #[test]
    fn scraps_of_calls_and_reasoning_stream_as_they_parse(scraps in prop::collection::vec((0..20usize, 0..200usize, 0..90usize), 0..8)) {
        let texts = Vec::from_iter(outputs().map(|it| it.1).chain(["<think>\n\n</think>\n".into(), "[THINK][/THINK]".into(), "<|channel|>analysis<|message|>\n<|end|><|start|>assistant<|channel|>final<|message|>".into()]));
        let cut = |(text, start, length): (usize, usize, usize)| {
            String::from_iter(texts[text].chars().skip(start.saturating_sub(100)).take(length))
        };
        let pieces = Vec::from_iter(scraps.into_iter().map(cut));
        check_parsers(&Vec::from_iter(pieces.iter().map(String::as_str)));
    }
}

#[test]
fn the_formats_in_the_docs_are_valid() {
    let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/serving.md"))
        .unwrap();
    let mut examples = docs
        .split("```json")
        .skip(1)
        .map(|it| it.split_once("```").unwrap().0);
    serde_json::from_str::<ToolCallFormat>(examples.next().unwrap())
        .unwrap()
        .check()
        .unwrap();
    serde_json::from_str::<ReasoningFormat>(examples.next().unwrap())
        .unwrap()
        .check()
        .unwrap();
}
