use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tempfile::TempDir;

use super::{model_files, run};

fn format(text: &str) -> String {
    shardwright_dsl::format(Path::new("m.model"), text).unwrap_or_else(|errors| panic!("{errors}"))
}

/// The tokens and comments of a text, found without the formatter's own lexer.
fn tokens(text: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let mut letters = rest.char_indices().skip(1);
        let mut previous = first;
        let end = letters.find(|&(n, letter)| {
            let digit_follows = rest[n..].chars().nth(1).is_some_and(char::is_numeric);
            let goes_on = match (first, previous, letter) {
                _ if rest.starts_with("//") => letter != '\n',
                ('"', ..) => n == 1 || previous != '"',
                ('0'..='9', _, '.') | ('0'..='9', 'e' | 'E', '-' | '+') => digit_follows,
                _ if is_word(first) => is_word(letter),
                _ => {
                    n == 1
                        && "-> .. == != <= >= && ||"
                            .split(' ')
                            .any(|pair| rest.starts_with(pair))
                }
            };
            // An escaped letter ends nothing.
            previous = if previous == '\\' { ' ' } else { letter };
            !goes_on
        });
        let (token, after) = rest.split_at(end.map_or(rest.len(), |(n, _)| n));
        tokens.push(token.trim_end());
        rest = after.trim_start();
    }
    tokens
}

/// The same tokens, with random blanks, line breaks and comments between them.
fn respace(text: &str, random: &mut TestRng) -> String {
    let gaps = [
        " ",
        " ",
        " ",
        " ",
        "   ",
        "\t",
        "\n",
        "\n\n\n  ",
        " // \"{ é \n",
        "\n// )\n",
    ];
    let mut respaced = String::new();
    for token in tokens(text) {
        respaced += token;
        respaced += match gaps[random.next_u32() as usize % gaps.len()] {
            _ if token.starts_with("//") => "\n",
            " " if "([{,:".contains(token) => "",
            gap => gap,
        };
    }
    respaced
}

#[test]
fn formatting_keeps_every_token_and_comment_and_is_idempotent() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut formatted = 0;
    for path in model_files("") {
        let text = fs::read_to_string(&path).unwrap();
        // Some are tests of syntax errors.
        if shardwright_dsl::format(&path, &text).is_err() {
            continue;
        }
        let respaced = [(); 3].map(|()| respace(&text, &mut random));
        for text in respaced.iter().chain([&text]) {
            let tidy = format(text);
            assert_eq!(tokens(&tidy), tokens(text), "{path:?}");
            assert_eq!(format(&tidy), tidy, "{path:?}");
        }
        formatted += 1;
    }
    assert!(formatted > 20);
}

#[test]
fn the_shipped_models_are_canonical_however_their_lines_are_spaced() {
    for path in [model_files("models"), model_files("dsl/std")].concat() {
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(format(&text), text, "{path:?}");
        let loose = text.lines().map(|line| tokens(line).join(" ") + "\n");
        let tidy = format(&String::from_iter(loose));
        // The gap before a comment is the author's.
        let code = |line: &str| line.split("//").next().unwrap().trim_end().to_owned();
        assert!(tidy.lines().map(code).eq(text.lines().map(code)), "{tidy}");
    }
}

#[test]
fn the_layout() {
    let untidy = r#"

import a . b . { X , y } config{a:int?  b:["x"|"y"]=["x"] require-a<0}



@collectives( all_reduce:1 )
  block B [w] (eps:float) (x:[ ..,w ]){ // why
layer l:[Linear [w->w] (bias:!b);2] weight v:f32 [w] if a>1
if a{x=x- -1}
else if !(a==2)
&& b{
for i in 0 .. 2{x=l [i] (x)}}
let y=
@fuse(x as[..,w])*f(
x,     // lined up
      // by itself
-1e-5);(y)
// last
}
fn e(){ }"#;
    let tidy = r#"import a.b.{X, y}
config {
    a: int?
    b: ["x" | "y"] = ["x"]
    require -a < 0
}

@collectives(all_reduce: 1)
block B[w](eps: float)(x: [.., w]) { // why
    layer l: [Linear[w -> w](bias: !b); 2]
    weight v: f32[w] if a > 1
    if a { x = x - -1 }
    else if !(a == 2)
        && b {
        for i in 0..2 { x = l[i](x) }
    }
    let y =
        @fuse (x as [.., w]) * f(
            x,     // lined up
            // by itself
            -1e-5);
    (y)
    // last
}
fn e() {}
"#;
    assert_eq!(format(untidy), tidy);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(format(&windows(untidy)), windows(tidy));
    assert_eq!(format(" \n"), "");
}

#[test]
fn the_command_rewrites_the_files_that_parse_and_leaves_the_rest() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let files: [(&str, &[u8]); 4] = [
        ("good.model", b"axis a = 1\naxis  b=2"),
        ("broken.model", b"axis  a = "),
        ("latin.model", b"axis  a = 1 // \xe9"),
        ("locked.model", b"axis  a = 1"),
    ];
    for (name, bytes) in files {
        fs::write(path(name), bytes).unwrap();
    }
    fs::set_permissions(path("good.model"), Permissions::from_mode(0o640)).unwrap();
    fs::set_permissions(path("locked.model"), Permissions::from_mode(0o444)).unwrap();
    symlink("good.model", path("link.model")).unwrap();

    let (status, errors) = run(&folder, "fmt --check good.model");
    assert_eq!(status, 1);
    assert!(
        errors.contains("good.model:2: the layout is not canonical"),
        "{errors}"
    );
    assert_eq!(fs::read(path("good.model")).unwrap(), files[0].1);

    let all = "fmt broken.model absent.model latin.model locked.model link.model";
    let (status, errors) = run(&folder, all);
    assert_eq!(status, 1);
    for cause in [
        "expected a value",
        "cannot read `absent.model`",
        "`latin.model` is not UTF-8",
        "cannot write `locked.model`",
        "4 files",
    ] {
        assert!(errors.contains(cause), "{errors}");
    }
    for (name, bytes) in &files[1..] {
        assert_eq!(fs::read(path(name)).unwrap(), *bytes);
    }
    assert_eq!(
        fs::read(path("good.model")).unwrap(),
        b"axis a = 1\naxis b = 2\n"
    );
    let mode = fs::metadata(path("good.model"))
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o640);
    assert!(path("link.model").is_symlink());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 5);
    assert_eq!(run(&folder, "fmt --check good.model"), (0, String::new()));
}
