use std::path::Path;

use shardwright_dsl::editor::Document;

use super::model;

/// Each error as `m.model:line: message`. The compiler, `fmt` and the editor must agree on them.
fn errors(text: &str) -> Vec<String> {
    let (path, read) = (Path::new("m.model"), |_: &Path| Ok(text.to_owned()));
    let found = shardwright_dsl::check(path, read).unwrap_err();
    let document = Document::open(path, read);
    assert!(document.name_at(path, 0).is_none());
    let formatted = shardwright_dsl::format(path, text);
    for other in [formatted.unwrap_err(), document.checked.unwrap_err()] {
        assert_eq!(other.to_string(), found.to_string());
    }
    let show = |error: &shardwright_dsl::Diagnostic| match error.span {
        Some(span) => format!("{}: {}", found.sources().cite(span), error.message),
        None => error.message.clone(),
    };
    found.iter().map(show).collect()
}

#[test]
fn each_item_reports_its_first_mistake() {
    let text = "config { a int }
axis a = 1
@shard(tp) axis b = * 2
block Open(x) {
    if a { x } else { x
}
@fuse
block Good(x) { x }
block Deep(x) { if a { if a { if a { x + } } } }
fn f(x) { let = x }
fn g(x) { x";
    assert_eq!(
        errors(text),
        [
            "m.model:1: expected `:` or `,`, found `int`",
            "m.model:3: expected a value, found `*`",
            "m.model:4: this `{` is never closed",
            "m.model:9: expected a value, found `}`",
            "m.model:10: expected a name, found `=`",
            "m.model:11: expected a statement, an operator, `}` or `,`, found the end of the file",
        ]
    );
    assert_eq!(errors(&"fn f(x) { + }\n".repeat(5_000)).len(), 50);
}

/// Whatever token is missing, the message names something that the user could write.
#[test]
fn a_missing_token_is_named_in_words() {
    let text = r#"import a . { B }
@ shard ( auto ) model M : causal_lm for "m"
config { a , b : [ "x" | "y" ] = [ "x" ] c : int ? require a }
axis a = 1 , b
block B [ w ] ( e : float ) ( x : f32 [ .. , w ] ) {
    in "p" { layer a at "b" : Linear [ w -> o : ( w | w ) ] ( bias : true ) tied to e if c }
    layer l : [ B ( i ) for i in 0 .. 2 ] layer k : [ B ; 2 ]
    layer m : if a { B } else { B } weight v : [ w ] axis n = w
    for l in k { x = - l ( x ) as f32 } let y = if a { x } else { x [ 0 ] }
}"#;
    let tokens = Vec::from_iter(text.split_whitespace());
    let mut failures = 0;
    for n in 0..tokens.len() {
        let without = [&tokens[..n], &tokens[n + 1..]].concat().join(" ");
        let cut_short = tokens[..n].join(" ");
        for text in [without, cut_short] {
            if let Err(errors) = shardwright_dsl::format(Path::new("m.model"), &text) {
                let message = &errors.iter().next().unwrap().message;
                let expected = message.split(", found").next().unwrap();
                assert!(
                    !expected.contains('_') && !expected.contains("something"),
                    "{errors}"
                );
                failures += 1;
            }
        }
    }
    assert!(failures > 200);
}

#[test]
fn input_past_a_limit_is_refused() {
    let body = |text: String| model("", &text);
    for (text, message) in [
        (body("(".repeat(100_000)), "nested more than 32 deep"),
        (body("if a {".repeat(10_000)), "nested more than 32 deep"),
        (body("-".repeat(10_000) + "x"), "more than 64 of these"),
        (body(" ".repeat(300_000)), "larger than 256 KiB"),
    ] {
        let errors = errors(&text);
        assert!(errors[0].contains(message), "{errors:?}");
    }
    let growing = format!(
        "fn f(x) {{{}{}{}}}",
        "if x {".repeat(30),
        "//\n".repeat(3_000),
        "}".repeat(30)
    );
    let refusal = shardwright_dsl::format(Path::new("m.model"), &growing).unwrap_err();
    assert!(refusal.to_string().contains("once laid out"), "{refusal}");
}

/// A parser that only backtracked would try each of these up to 2^30 times.
#[test]
fn a_deep_mistake_is_found_once() {
    for (open, close, depth) in [
        ("x - if flag { ", " }", 30),
        ("x - if flag { ", "", 30),
        ("f(if flag { ", " })", 15),
        ("layer a: B if x - if flag { ", " }", 30),
    ] {
        let body = format!("{}x + ?{}", open.repeat(depth), close.repeat(depth));
        let errors = errors(&model("", &body));
        assert!(errors[0].starts_with("m.model:10: expected"), "{errors:?}");
    }
}

#[test]
fn a_choice_of_layers_may_be_nested_at_any_depth() {
    let choice = "layer a: if flag { Linear[hidden -> out: hidden] } else { RmsNorm[hidden](1) }";
    for depth in 0..4 {
        let body = format!(
            "{}{choice} x = a(x){} x",
            "if flag { ".repeat(depth),
            " }".repeat(depth)
        );
        shardwright_dsl::check("m.model", |_| Ok(model("", &body))).unwrap();
    }
}
