//! Odd files, odd places for results, and pipes that close.
#![cfg(unix)]

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{LLAMA, assert_fails, checkpoint, generate};
use support::{reference, shardwright, stdout};

/// As editors save it.
fn spellings(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    [
        windows.clone().into(),
        text.replace('\n', "\r").into(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
    ]
}

fn forward(output: &Path) -> Command {
    let mut command = shardwright("forward", reference("mamba"), "--device cpu --inputs");
    command.arg(reference("mamba/inputs.safetensors"));
    command.arg("--output").arg(output);
    command
}

#[test]
fn text_gives_the_same_however_it_was_saved() {
    let folder = checkpoint(json!({}));
    let model = folder.path().join("llama.model");
    let rust = stdout(&mut shardwright("emit", LLAMA, ""));
    for bytes in spellings(&fs::read_to_string(LLAMA).unwrap()) {
        fs::write(&model, bytes).unwrap();
        assert_eq!(stdout(&mut shardwright("emit", &model, "")), rust);
    }
    let expected = generate(&folder, "--max-tokens 2");
    let files = ["config.json", "tokenizer.json"].map(|name| folder.path().join(name));
    let texts = files
        .each_ref()
        .map(|file| fs::read_to_string(file).unwrap());
    for spelling in 0..4 {
        for (file, text) in files.iter().zip(&texts) {
            fs::write(file, &spellings(&text.replace(',', ",\n"))[spelling]).unwrap();
        }
        assert_eq!(generate(&folder, "--max-tokens 2"), expected);
    }
}

#[test]
fn a_wide_model_file_past_the_limit_is_not_cut_short() {
    let folder = TempDir::new().unwrap();
    let text = fs::read_to_string(LLAMA).unwrap() + &" ".repeat(256 << 10);
    let file = folder.path().join("long.model");
    fs::write(&file, &spellings(&text)[2]).unwrap();
    assert_fails(&mut shardwright("check", file, ""), 1, &["larger than"]);
}

#[test]
fn whatever_stands_in_for_a_file_is_named() {
    type Damage = fn(&Path);
    let damages: [Damage; 7] = [
        |file| fs::write(file, "").unwrap(),
        |file| fs::write(file, b"{\"\xff\": 1").unwrap(),
        |file| fs::create_dir(file).unwrap(),
        |file| symlink("nowhere", file).unwrap(),
        |file| symlink("/dev/zero", file).unwrap(),
        |file| drop(stdout(Command::new("mkfifo").arg(file))),
        |file| File::create(file).unwrap().set_len(1 << 30).unwrap(),
    ];
    for name in [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "model.safetensors",
        "model.safetensors.index.json",
    ] {
        for damage in damages {
            let folder = checkpoint(json!({}));
            let file = folder.path().join(name);
            let _ = fs::remove_file(&file);
            if name.contains("index") {
                fs::remove_file(folder.path().join("model.safetensors")).unwrap();
            }
            damage(&file);
            assert_fails(
                &mut shardwright("generate", &folder, "--prompt 1"),
                1,
                &[name],
            );
        }
    }
}

#[test]
fn a_result_takes_the_place_of_what_a_link_names_and_keeps_its_permissions() {
    let folder = TempDir::new().unwrap();
    let [usual, new, old, link] = ["usual", "new", "old", "link"].map(|it| folder.path().join(it));
    let mode = |file: &Path| file.metadata().unwrap().permissions().mode() & 0o777;
    fs::write(&usual, "").unwrap();
    fs::write(&old, "").unwrap();
    fs::set_permissions(&old, Permissions::from_mode(0o640)).unwrap();
    symlink(&old, &link).unwrap();
    stdout(&mut forward(&new));
    stdout(&mut forward(&link));
    assert_eq!([mode(&new), mode(&old)], [mode(&usual), 0o640]);
    assert!(link.is_symlink() && fs::read(&old).unwrap() == fs::read(&new).unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 4);

    fs::remove_file(&old).unwrap();
    stdout(&mut forward(&link));
    assert!(link.is_symlink() && old.is_file());
    assert_fails(&mut forward(&usual.join("")), 1, &["is a directory"]);

    symlink("/dev/stdout", folder.path().join("piped")).unwrap();
    let piped = forward(&folder.path().join("piped")).output().unwrap();
    assert!(piped.stdout == fs::read(&new).unwrap());
}

#[test]
fn a_result_that_cannot_be_saved_leaves_what_was_there() {
    let folder = TempDir::new().unwrap();
    let [absent, old] = ["absent/out", "old"].map(|name| folder.path().join(name));
    assert_fails(&mut forward(&absent), 1, &["cannot write", "absent/out"]);
    assert_fails(&mut forward(folder.path()), 1, &["is a directory"]);

    // The limit stands for a full disk.
    fs::write(&old, "before").unwrap();
    let (command, mut limited) = (forward(&old), Command::new("sh"));
    limited.args(["-c", r#"trap "" XFSZ; ulimit -f 1; exec "$@""#, "sh"]);
    limited.arg(command.get_program()).args(command.get_args());
    assert_fails(&mut limited, 1, &["cannot write", "old"]);
    assert_eq!(fs::read_to_string(&old).unwrap(), "before");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn no_result_takes_the_place_of_an_input() {
    let folder = checkpoint(json!({}));
    let inside = |name: &str| folder.path().join(name);
    fs::copy(reference("llama/inputs.safetensors"), inside("ids")).unwrap();
    fs::copy(LLAMA, inside("own.model")).unwrap();
    symlink("model.safetensors", inside("link")).unwrap();
    fs::hard_link(inside("config.json"), inside("twin")).unwrap();
    let contents = || {
        Vec::from_iter(
            folder
                .path()
                .read_dir()
                .unwrap()
                .map(|it| fs::read(it.unwrap().path()).unwrap()),
        )
    };
    let before = contents();
    for (subcommand, source, flags, cause) in [
        ("forward", ".", "--inputs ids --output ./ids", "an input"),
        ("forward", ".", "--inputs ids --output link", "an input"),
        ("forward", ".", "--inputs ids --output twin", "an input"),
        (
            "forward",
            ".",
            "--inputs ids --output generation_config.json",
            "an input",
        ),
        (
            "forward",
            ".",
            "--inputs ids --output new --trace tokenizer.json",
            "an input",
        ),
        (
            "forward",
            ".",
            "--inputs ids --output own.model --lora own.model",
            "an input",
        ),
        (
            "forward",
            ".",
            "--inputs ids --output new --trace new",
            "another result",
        ),
        ("plan", "config.json", "--html config.json", "an input"),
        ("build", "own.model", "--output own.model", "an input"),
    ] {
        let mut command = shardwright(subcommand, source, flags);
        assert_fails(command.current_dir(&folder), 1, &["cannot write", cause]);
        assert!(contents() == before, "{flags}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_standard_error_is_no_panic() {
    let folder = checkpoint(json!({}));
    for (mut command, status) in [
        (
            shardwright("generate", &folder, "--prompt 1 --max-tokens 1"),
            0,
        ),
        (shardwright("check", LLAMA, ""), 0),
        (shardwright("check", "absent.model", ""), 1),
    ] {
        command.stderr(File::create("/dev/full").unwrap());
        assert_eq!(
            command
                .env("RUST_LOG", "trace")
                .output()
                .unwrap()
                .status
                .code(),
            Some(status)
        );
    }
}

#[test]
fn a_closed_pipe_is_no_fault() {
    let folder = checkpoint(json!({}));
    for mut command in [
        shardwright("generate", &folder, "--prompt 1 --device cpu --tp 2 --pp 2"),
        shardwright("check", LLAMA, ""),
        shardwright("emit", LLAMA, ""),
        shardwright("plan", &folder, ""),
        shardwright("completions", "bash", ""),
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        let status = command.env("RUST_LOG", "trace").status().unwrap();
        assert!(status.success(), "{command:?}: {status}");
    }
}

#[test]
fn a_pipe_gets_no_colour_and_no_progress_bar() {
    let folder = checkpoint(json!({}));
    let errors =
        |command: &mut Command| String::from_utf8(command.output().unwrap().stderr).unwrap();
    let mut run = shardwright(
        "generate",
        &folder,
        "--prompt 1 --max-tokens 1 --device cpu --tp 2",
    );
    assert_eq!(errors(run.env_remove("RUST_LOG")).lines().count(), 1);
    assert!(errors(run.env("RUST_LOG", "trace")).contains("step sent"));
    assert!(errors(run.env("RUST_LOG", "a=loud")).contains("RUST_LOG is ignored"));

    let mut check = shardwright("check", folder.path().join("config.json"), "");
    assert!(!errors(&mut check).contains('\x1b'));
    check.env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR");
    assert!(errors(&mut check).contains('\x1b'));
    assert!(!errors(check.env("NO_COLOR", "1")).contains('\x1b'));
}
