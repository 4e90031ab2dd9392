use serde_json::json;

use super::*;
use crate::parsers::{
    BUILT_IN, Parsed, Parser, ReasoningParser, Schemas, ToolCallFormat, ToolCallParser,
};

const END: u32 = 256;
/// After the bytes and the end. They run across the edges of markers.
const WORDS: [&str; 3] = [">{", ">x", "}}"];

fn texts() -> Vec<Vec<u8>> {
    let bytes = (0..=255).map(|byte| vec![byte]);
    bytes
        .chain([Vec::new()])
        .chain(WORDS.map(Vec::from))
        .collect()
}

fn guide(grammar: &Grammar) -> Guide {
    Compiler::new(texts(), &[END])
        .compile(grammar)
        .unwrap()
        .unwrap()
}

fn allowed(guide: &mut Guide, tokens: &[u32]) -> Vec<u32> {
    let mut words = [0; 9];
    guide.fill(tokens, &mut words);
    (0..260)
        .filter(|id| words[*id as usize / 32] >> (id % 32) & 1 == 1)
        .collect()
}

fn tokens(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn accepts(guide: &mut Guide, text: &str) -> bool {
    allowed(guide, &tokens(text)).contains(&END)
}

fn content(constraint: Constraint) -> Grammar<'static> {
    Grammar {
        content: Some(constraint),
        ..Grammar::default()
    }
}

#[test]
fn a_requests_text_stays_text() {
    for text in [
        "",
        "a/b",
        "\"\\\n\x7f",
        "/\nstart: /x",
        "é\" | \"x",
        "<[5]>",
        "%json {}",
    ] {
        let choice = &mut guide(&content(Constraint::Choice(vec![text.into()])));
        assert!(accepts(choice, text) && !accepts(choice, "x"), "{text}");
        let constant = &mut guide(&content(Constraint::Json(
            json!({"const": text.replace('\x7f', "")}),
        )));
        assert!(
            accepts(constant, &json!(text.replace('\x7f', "")).to_string()),
            "{text}"
        );
    }
    let regex = &mut guide(&content(Constraint::Regex("a/ | /b\n|\\/\\\\".into())));
    assert_eq!(
        ["a/ ", " /b\n", "/\\", "a"].map(|text| accepts(regex, text)),
        [true, true, true, false]
    );
    assert!(content(Constraint::Regex("a\\".into())).lark().is_err());
}

#[test]
fn a_mask_follows_drafts_that_are_dropped() {
    let guide = &mut guide(&content(Constraint::Regex("ab|ac".into())));
    for (text, next) in [
        ("ab", vec![END]),
        ("a", tokens("bc")),
        ("ax", vec![]),
        ("axb", vec![]),
        ("ac", vec![END]),
        ("", tokens("a")),
    ] {
        assert_eq!(allowed(guide, &tokens(text)), next, "{text}");
    }
}

#[test]
fn reasoning_is_free_up_to_its_marker_but_cannot_end_the_answer() {
    let reasoning = ReasoningParser::new(&BUILT_IN.reasoning[0].format, "<think>");
    let guide = &mut guide(&Grammar {
        reasoning: Some(&reasoning),
        ..content(Constraint::Json(json!({"type": "object"})))
    });
    assert!(
        accepts(guide, "any [text\n</think>\n\n{ }")
            && !accepts(guide, "{}")
            && !accepts(guide, "</think>a</think>{}")
    );
    let next = allowed(guide, &tokens("a</think"));
    assert!(next.contains(&(END + 1)) && !next.contains(&(END + 2)));
    assert_eq!(
        allowed(guide, &tokens(&format!("</think>{{{}", " ".repeat(40)))),
        tokens("\"}")
    );
}

#[test]
fn content_goes_into_the_final_channel() {
    let format = BUILT_IN
        .reasoning
        .iter()
        .map(|it| &it.format)
        .find(|it| !it.after.is_empty())
        .unwrap();
    let reasoning = ReasoningParser::new(format, "");
    let guide = &mut guide(&Grammar {
        reasoning: Some(&reasoning),
        ..content(Constraint::Choice(vec!["a".into(), "b".into()]))
    });
    let (thought, said) = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        "<|channel|>final<|message|>b",
    );
    assert!(accepts(guide, said) && accepts(guide, &[thought, said].concat()));
    assert!(!accepts(guide, "b") && !accepts(guide, &[thought, "b"].concat()));
}

#[test]
fn whatever_the_grammar_of_a_format_allows_is_parsed_as_calls() {
    let one = json!({"type": "object", "properties": {"a": {"enum": ["}", 1]}}, "required": ["a"], "additionalProperties": false});
    let schemas = Schemas::from_iter(["f", "f_all"].map(|name| (name.into(), one.clone())));
    let (plain, texts, mut random) = (
        ToolCallFormat::plain(),
        texts(),
        fastrand::Rng::with_seed(1),
    );
    let formats = BUILT_IN
        .tool_calls
        .iter()
        .map(|entry| &entry.format)
        .filter(|it| it.has_json_arguments());
    for format in formats.chain([&plain]) {
        let calls = Calls {
            format,
            schemas: schemas.clone(),
            are_required: true,
            may_be_several: true,
        };
        let guide = &mut guide(&Grammar {
            calls: Some(calls),
            ..Grammar::default()
        });
        for _ in 0..10 {
            let mut output = Vec::new();
            while output.last() != Some(&END) {
                output.push(random.choice(allowed(guide, &output)).unwrap());
            }
            let text = String::from_utf8(
                output
                    .iter()
                    .flat_map(|&id| texts[id as usize].clone())
                    .collect(),
            )
            .unwrap();
            let (tool_calls, mut parsed) = (
                Some(ToolCallParser::new(format, Schemas::new(), 99)),
                Parsed::default(),
            );
            Parser {
                reasoning: None,
                tool_calls,
            }
            .push(&text, true, &mut parsed);
            assert!(
                parsed.content.is_empty() && !parsed.calls.is_empty(),
                "{text}"
            );
            for call in parsed.calls {
                assert!(schemas.contains_key(&call.name.unwrap()));
                assert!(
                    !serde_json::from_str::<serde_json::Value>(&call.arguments).unwrap()["a"]
                        .is_null()
                );
            }
        }
    }
}

#[test]
fn a_model_that_chooses_may_give_content_or_a_call() {
    let schemas = Schemas::from_iter([(
        "f".into(),
        json!({"type": "object", "additionalProperties": false}),
    )]);
    let format = &crate::parsers::choose(&BUILT_IN.tool_calls, Some("hermes"), "")
        .unwrap()
        .unwrap();
    let calls = || {
        Some(Calls {
            format,
            schemas: schemas.clone(),
            are_required: false,
            may_be_several: false,
        })
    };
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    let texts = [
        "yes",
        "no",
        call,
        &format!("no{call}"),
        &call.replace("{}", r#"{"a": 1}"#),
    ];
    let free = &mut guide(&Grammar {
        calls: calls(),
        ..Grammar::default()
    });
    assert_eq!(
        texts.map(|text| accepts(free, text)),
        [true, true, true, true, false]
    );
    let bound = &mut guide(&Grammar {
        calls: calls(),
        ..content(Constraint::Choice(vec!["yes".into()]))
    });
    assert_eq!(
        texts.map(|text| accepts(bound, text)),
        [true, false, true, false, false]
    );
}

/// One strict tool, under `auto`.
fn strict(when: &str) -> Grammar<'static> {
    let mut formats = BUILT_IN.tool_calls.iter().map(|it| &it.format);
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    Grammar {
        calls: Some(Calls {
            format: formats
                .find(|it| it.has_json_arguments() && it.calls[0].contains(when))
                .unwrap(),
            schemas: Schemas::from_iter([("f".into(), schema)]),
            are_required: false,
            may_be_several: true,
        }),
        ..Grammar::default()
    }
}

#[test]
fn a_strict_call_fits_its_schema_however_it_opens() {
    for (when, call) in [
        ("parameters", r#"{"name": "f", "parameters": "#),
        ("parameters", r#" { "name": "f", "parameters": "#),
        (
            "parameters",
            r#"{"type": "function", "name": "f", "parameters": "#,
        ),
        (
            "commentary",
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
        ),
        (
            "commentary",
            " to=functions.f<|channel|>commentary <|constrain|>json<|message|>",
        ),
    ] {
        let guide = &mut guide(&strict(when));
        let end = if when == "parameters" { "}" } else { "" };
        let verdicts =
            [r#"{"a": 1}"#, r#"{"a": "1"}"#].map(|it| accepts(guide, &[call, it, end].concat()));
        assert_eq!(verdicts, [true, false], "{call}");
    }
    assert!(accepts(
        &mut guide(&strict("parameters")),
        r#"{"type": "cat"}"#
    ));
    assert!(accepts(
        &mut guide(&strict("commentary")),
        "<|channel|>commentary<|message|>Let me see"
    ));
    let beside = Grammar {
        content: Some(Constraint::Json(json!({}))),
        ..strict("parameters")
    };
    assert!(beside.lark().is_err());
}

#[test]
fn reasoning_may_speak_of_a_call() {
    let reasoning = ReasoningParser::new(&BUILT_IN.reasoning[0].format, "");
    let guide = &mut guide(&Grammar {
        reasoning: Some(&reasoning),
        ..strict("<tool_call>")
    });
    assert!(accepts(guide, "<think>no <tool_call> yet</think>hi"));
    assert!(!accepts(guide, "<think></think>hi <tool_call> no"));
}

#[test]
fn many_choices_work_and_long_patterns_are_refused() {
    let choices = Constraint::Choice((0..3000).map(|n| format!("city {n}")).collect());
    assert!(accepts(&mut guide(&content(choices)), "city 2999"));
    let long = "a?".repeat(5000);
    for constraint in [
        Constraint::Json(json!({"items": {"pattern": long}})),
        Constraint::Regex(long),
    ] {
        assert!(content(constraint).lark().is_err());
    }
}
