//! Where `generate` and `chat` take their prompts from, and where they stop.

use std::fs::{self, File};

use serde_json::json;

use super::{assert_fails, checkpoint, generate, words};
use support::{shardwright, stdout};

const BRIEFLY: &str = "--dtype f32 --max-tokens 3";

#[test]
fn a_prompt_comes_from_a_file_or_standard_input_however_it_was_saved() {
    let folder = checkpoint(json!({}));
    // The last line's end would add a token here.
    let template = "{{ messages[0].content | replace('\\n', ' 9 ') | replace('\\r', ' 8 ') }}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let command =
        |flags: &str| shardwright("generate", &folder, &format!("{BRIEFLY} --chat {flags}"));
    let (expected, file) = (
        stdout(command("--prompt").arg("5\n6")),
        folder.path().join("prompt"),
    );
    let wide = "\u{feff}5\r\n6\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes);
    for bytes in [
        b"5\n6".to_vec(),
        "\u{feff}5\r\n6\r\n".into(),
        wide.collect(),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(stdout(command("--prompt-file").arg(&file)), expected);
        for flags in ["", "--prompt-file -"] {
            assert_eq!(
                stdout(command(flags).stdin(File::open(&file).unwrap())),
                expected
            );
        }
    }
    fs::write(&file, b"5 \xe9").unwrap();
    assert_fails(
        command("--prompt-file").arg(&file),
        1,
        &["prompt: ", "not UTF-8"],
    );
    assert_fails(&mut command("--prompt-file /dev/zero"), 1, &["64 MiB"]);
    assert_fails(&mut command(""), 2, &["--prompt"]);
}

#[test]
fn the_template_sees_a_system_message_and_variables() {
    let folder = checkpoint(json!({}));
    let template = "{% for m in messages %}{{ 7 if m.role == 'system' else 8 }} {{ m.content }} {% endfor %}\
                    {{ 9 if enable_thinking is false }}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let run = |flags: &[&str]| stdout(shardwright("generate", &folder, BRIEFLY).args(flags));
    let variables = r#"--chat-template-kwargs={"enable_thinking": false}"#;
    assert_eq!(
        run(&["--prompt=5", "--system=4", variables]),
        run(&["--prompt=7 4 8 5 9"])
    );
    assert_eq!(run(&["--prompt=5", "--chat"]), run(&["--prompt=8 5"]));
}

#[test]
fn a_stop_flag_ends_before_its_text_and_a_checkpoints_after_it() {
    let (folder, all) = (
        checkpoint(json!({})),
        words("expected.safetensors", "generated"),
    );
    let stop = all[2..4].join(" ");
    let prompt = words("inputs.safetensors", "input_ids").join(" ");
    let mut command = shardwright("generate", &folder, "--dtype f32 --stop never");
    let text = stdout(command.args(["--prompt", &prompt, "--stop", &stop]));
    assert_eq!(text, format!(" {} \n", all[..2].join(" ")));

    for (settings, count) in [
        (json!({"stop_strings": [stop]}), 4),
        (json!({"max_new_tokens": 3}), 3),
    ] {
        fs::write(
            folder.path().join("generation_config.json"),
            settings.to_string(),
        )
        .unwrap();
        assert_eq!(
            generate(&folder, ""),
            format!(" {}\n", all[..count].join(" "))
        );
    }
}

#[test]
fn a_chat_remembers_its_turns_and_samples_as_the_checkpoint_says() {
    let folder = checkpoint(json!({}));
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let chat = |flags: &str| {
        let mut command = shardwright("chat", &folder, &format!("{BRIEFLY} --system 4 {flags}"));
        command.stdin(File::open(folder.path().join("lines")).unwrap());
        command
    };
    write("lines", "\u{feff}5\r\n\r\n6 6");
    assert_fails(&mut chat(""), 1, &["chat template"]);
    let template = "{% for m in messages %}{{ {'system': 7, 'user': 8, 'assistant': 9}[m.role] }} {{ m.content }} {% endfor %}";
    write("chat_template.jinja", template);

    let expected = |flags: &str| {
        let run = |prompt: &str| {
            stdout(
                shardwright("generate", &folder, &format!("{BRIEFLY} {flags}"))
                    .args(["--prompt", prompt]),
            )
        };
        let first = run("7 4 8 5");
        let second = run(&format!("7 4 8 5 9 {} 8 6 6", first.trim()));
        first + &second
    };
    assert_eq!(stdout(&mut chat("--temperature 0")), expected(""));
    write(
        "generation_config.json",
        r#"{"temperature": 3, "top_k": 9}"#,
    );
    assert_eq!(
        stdout(&mut chat("--seed 1")),
        expected("--seed 1 --temperature 3 --top-k 9")
    );
    assert_ne!(expected("--seed 1 --temperature 3 --top-k 9"), expected(""));
    assert_eq!(stdout(&mut chat("--no-generation-config")), expected(""));

    // A stop string ends the first reply early, and the next turn starts afresh.
    let stop = expected("").split_whitespace().nth(1).unwrap().to_owned();
    assert_eq!(
        stdout(&mut chat(&format!("--temperature 0 --stop {stop}"))),
        expected(&format!("--stop {stop}"))
    );

    write("generation_config.json", r#"{"top_p": 7}"#);
    assert_fails(&mut chat(""), 1, &["generation_config.json", "top-p"]);
}
