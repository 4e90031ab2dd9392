use serde_json::json;
use tempfile::TempDir;

use super::*;

const BOS: u32 = 0;
const HI: u32 = 1;
const YOU: u32 = 2;
const MARK: u32 = 3;
/// The two bytes of `é`.
const LEAD: u32 = 4;
const TAIL: u32 = 5;

/// A tokenizer in the style of Llama 2's: it adds BOS, and falls back to bytes.
fn open(files: &[(&str, String)]) -> Result<Tokenizer> {
    let sequence = |id| json!({"Sequence": {"id": id, "type_id": 0}});
    let tokenizer = json!({
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0,
                    "pad_type_id": 0, "pad_token": "<s>"},
        "added_tokens": [{"id": BOS, "content": "<s>", "special": true, "single_word": false,
                          "lstrip": false, "rstrip": false, "normalized": false}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "WordLevel", "unk_token": "!", "vocab":
            {"<s>": BOS, "▁hi": HI, "▁you": YOU, "!": MARK, "<0xC3>": LEAD, "<0xA9>": TAIL}},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence("A")],
            "pair": [sequence("A"), sequence("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    });
    let folder = TempDir::new().unwrap();
    let tokenizer = [("tokenizer.json", tokenizer.to_string())];
    for (name, text) in tokenizer.iter().chain(files) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    Tokenizer::read(folder.path(), &ConfigFile::empty(Path::new("config.json")))
}

fn chat(files: &[(&str, String)]) -> Result<Vec<u32>> {
    open(files)?.encode_chat(&[Message::user("hi")])
}

/// What each token prints, and then what finishing does.
fn pieces(prompt: &[u32], tokens: &[u32]) -> Vec<String> {
    let mut stream = open(&[]).unwrap().stream(prompt);
    let mut pieces = Vec::from_iter(tokens.iter().map(|&token| stream.push(token).unwrap()));
    pieces.push(stream.finish().unwrap());
    pieces
}

#[test]
fn a_plain_prompt_gets_one_bos_and_is_neither_cut_nor_padded() {
    let tokens = open(&[]).unwrap().encode("hi you hi").unwrap();
    assert_eq!(tokens, [BOS, HI, YOU, HI]);
}

#[test]
fn a_template_is_found_in_each_place_and_gives_one_bos() {
    let template = "{{ bos_token }}{{ messages[0].content }}\
                    {% if add_generation_prompt and tools is none %} you{% endif %}";
    let config = |entries: serde_json::Value| ("tokenizer_config.json", entries.to_string());
    let named =
        json!([{"name": "rag", "template": "!"}, {"name": "default", "template": template}]);
    for files in [
        vec![config(
            json!({"bos_token": "<s>", "chat_template": template}),
        )],
        vec![config(
            json!({"bos_token": {"content": "<s>"}, "chat_template": named}),
        )],
        vec![
            config(json!({"bos_token": "<s>", "chat_template": "outdated"})),
            ("chat_template.jinja", template.into()),
        ],
        vec![
            (
                "special_tokens_map.json",
                json!({"bos_token": "<s>"}).to_string(),
            ),
            (
                "chat_template.json",
                json!({"chat_template": template}).to_string(),
            ),
        ],
    ] {
        assert_eq!(chat(&files).unwrap(), [BOS, HI, YOU], "{files:?}");
    }
}

#[test]
fn faults_name_their_file() {
    let config = |text: &str| vec![("tokenizer_config.json", text.to_owned())];
    for (files, expected) in [
        (vec![], "no chat template"),
        (config(r#"{"chat_template": ""}"#), "gives no text"),
        (config(r#"{"chat_template": []}"#), "named \"default\""),
        (
            config(r#"{"chat_template": "", "bos_token": 1}"#),
            "`bos_token` is 1",
        ),
        (
            vec![("chat_template.jinja", "{{".into())],
            "chat_template.jinja: syntax",
        ),
        (vec![("tokenizer.json", "{".into())], "tokenizer.json: "),
    ] {
        let error = chat(&files).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn words_keep_their_spaces_even_after_special_tokens() {
    assert_eq!(pieces(&[BOS, HI], &[YOU, MARK]), [" you", "!", ""]);
    assert_eq!(pieces(&[HI, BOS], &[BOS, 99, YOU]), ["", "", " you", ""]);
    assert_eq!(pieces(&[BOS], &[HI, YOU]), ["hi", " you", ""]);
}

#[test]
fn a_character_waits_for_its_last_byte() {
    let twice = [LEAD, TAIL, LEAD, TAIL];
    assert_eq!(pieces(&[HI], &twice), ["", "é", "", "é", ""]);
    assert_eq!(pieces(&[HI], &twice[..3]), ["", "é", "", "\u{fffd}"]);
    assert_eq!(pieces(&[HI], &[LEAD, YOU]), ["", "\u{fffd} you", ""]);
}

#[test]
fn each_token_has_the_bytes_that_it_adds() {
    let expected: [&[u8]; 6] = [b"<s>", b" hi", b" you", b"!", b"\xc3", b"\xa9"];
    assert_eq!(open(&[]).unwrap().token_bytes(), expected);
}

#[test]
fn tools_choose_their_own_template() {
    let listed = json!({"chat_template": [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]});
    let tokenizer = open(&[("tokenizer_config.json", listed.to_string())]).unwrap();
    let render = |tools| {
        tokenizer.render_chat(
            &[json!({})],
            &TemplateVariables::from_iter([("tools".into(), tools)]),
        )
    };
    assert_eq!(
        [json!(null), json!([{}])].map(|tools| render(tools).unwrap()),
        ["a", "b"]
    );
}
