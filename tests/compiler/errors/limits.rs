//! Input past each of the language's limits, and just within them.

use std::fmt::Write;

use super::{BLOCK, body, compile, errors, items, model};

#[test]
fn input_past_a_limit_is_refused() {
    let lines = |count: usize, line: &dyn Fn(usize) -> String| {
        (0..count).fold(String::new(), |mut text, n| {
            writeln!(text, "{}", line(n)).unwrap();
            text
        })
    };
    let doubling = |definition: &dyn Fn(usize) -> String, last| lines(25, definition) + last;
    let cases = [
        (body(&"(".repeat(100_000)), "nested more than 32 deep"),
        (
            body(&format!("{}x", "-".repeat(100_000))),
            "more than 64 of these in a row",
        ),
        (
            body(&format!("x{}", " + x".repeat(20_000))),
            "more than 64 of these in a row",
        ),
        (
            body(&format!("{}{{ x }}", "if flag { x } else ".repeat(5_000))),
            "more than 64",
        ),
        (body(&"if ".repeat(50_000)), "expected a value"),
        (
            items(&lines(600, &|n| format!("axis a{n} = 1"))),
            "at most 512 names",
        ),
        (
            body(&format!("@fuse x{}", " * sum(x, hidden)".repeat(9))),
            "8 reductions",
        ),
        (
            body(&format!("{} x", "x = x | x\n".repeat(60))),
            "at most 64 parts",
        ),
        (
            body(&format!("weight w: [{}] x", "dim | dim, ".repeat(200))),
            "at most 64 axes and 64 parts",
        ),
        (body(&"y".repeat(1_000)), "at most 128 letters"),
        (body(&" ".repeat(300_000)), "larger than 256 KiB"),
        (body(&"let x = x\n".repeat(1_000)), "more than 512 names"),
        (
            body(&format!("let a = n {} x", "let a = a + a\n".repeat(60))),
            "more than 64 terms",
        ),
        (
            body(&format!("{} x", "x = -x\n".repeat(3_000))),
            "at most 2000 operations",
        ),
        (
            body(&format!(
                "{} x = -x {} x",
                "for i in 0..n {".repeat(5),
                "}".repeat(5)
            )),
            "loops are nested more than 4 deep",
        ),
        (
            model(
                &(lines(99, &|n| format!("fn f{n}(x) {{ f{}(x) }}", n + 1)) + "fn f99(x) { x }"),
                "f0(x)",
            ),
            "nested more than 32 deep",
        ),
        (
            model(
                &doubling(
                    &|n| format!("fn f{n}(x) {{ f{0}(f{0}(x)) }}", n + 1),
                    "fn f25(x) { x }",
                ),
                "f0(x)",
            ),
            "more than 100000 expressions",
        ),
        (
            model(
                &doubling(
                    &|n| format!("block B{n}(x) {{ layer a, b: B{} a(b(x)) }}", n + 1),
                    &BLOCK.replace("B(", "B25("),
                ),
                "layer b: B0 b(x)",
            ),
            "more than 100000 expressions",
        ),
    ];
    for (text, message) in cases {
        let errors = errors(&text);
        assert!(
            errors.contains(message),
            "expected {message:?} in:\n{errors}"
        );
    }
}

#[test]
fn input_just_within_the_limits_compiles() {
    let nested = |inner: &str| format!("{}{inner}{} x", "if flag { ".repeat(30), " }".repeat(30));
    for text in [
        nested(&format!("x = x * (n{})", " + n".repeat(30))),
        format!("let a = n {} x * a", "let a = -a\n".repeat(62)),
        format!("{} x", "x = x * x - sum(x, hidden)\n".repeat(600)),
        format!("@nofuse if flag {{ {} }} x", "x = -x\n".repeat(500)),
    ] {
        let logits = "layer head: Linear[hidden -> vocab] head(x)";
        let (most, last) = text.rsplit_once(" x").unwrap();
        let text = format!("{most} x = x{last}\n{logits}");
        compile(&body(&text)).unwrap_or_else(|errors| panic!("{errors}"));
    }
}
