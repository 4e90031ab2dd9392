use std::fs;

use shardwright_dsl::Diagnostic;
use shardwright_dsl::editor::Document;
use tempfile::TempDir;

use super::{model, model_files, run};

const PARTS: &str = "@shard(tp) axis wide = 8
block Spare[w](x: [.., w]) { weight gain: [w]  x }";

/// Each as `file:line: message; label`.
fn warnings_of(document: Document) -> Vec<String> {
    let found = (document.checked)
        .and_then(|model| shardwright_codegen::warnings(&model))
        .unwrap_or_else(|errors| panic!("{errors}"));
    let show = |warning: &Diagnostic| {
        let place = found.sources().cite(warning.span.unwrap());
        let text = format!("{place}: {}; {}", warning.message, warning.label);
        text.trim_end_matches("; ").to_owned()
    };
    found.iter().map(show).collect()
}

fn warnings(text: &str) -> Vec<String> {
    warnings_of(Document::open("m.model".as_ref(), |path| {
        Ok(if path.ends_with("m.model") {
            text
        } else {
            PARTS
        }
        .to_owned())
    }))
}

#[test]
fn unused_names() {
    let body = "layer a, b: RmsNorm[hidden](1)
    in \"p\" { weight w, v: [hidden] }
    let y, _z = x, x
    let b = a(x) * v
    b";
    assert_eq!(
        warnings(&model("import parts.{wide}", body)),
        [
            "m.model:10: the layer `b` is never used",
            "m.model:11: the weight `w` is never used",
            "m.model:12: the value `y` is never used",
            "parts.model:2: the weight `gain` is never used",
        ]
    );
    assert_eq!(
        warnings(PARTS),
        ["m.model:2: the weight `gain` is never used"]
    );
}

#[test]
fn hints_without_effect() {
    let up = "layer a: Linear[hidden -> inner]  a(x)";
    let inner = "@shard(tp) axis inner = n";
    for (items, body, line, why) in [
        (inner, "x", 6, "no weight is split along `inner`"),
        (
            inner,
            &format!("@replicated {up}"),
            6,
            "no weight is split along `inner`",
        ),
        (
            inner,
            &format!("@shard(tp, inner) {up}"),
            10,
            "the hints on the axes already say so",
        ),
        (
            "axis inner = n",
            &format!("@replicated {up}"),
            10,
            "nothing here would be split",
        ),
        (
            "",
            "@replicated layer a: RmsNorm[hidden](1)  a(x)",
            10,
            "nothing here would be split",
        ),
        (
            "@replicated block B(x) { x * x }",
            "layer b: B  b(x)",
            6,
            "nothing here would be split",
        ),
        ("", "@fuse x * x", 10, "it covers only one operation"),
        (
            "",
            "@fuse silu(@fuse x * x * x)",
            10,
            "another `@fuse` covers it",
        ),
        ("", "@nofuse x", 10, "nothing here would be fused"),
    ] {
        let found = warnings(&model(items, body));
        let is_right = |only: &String| {
            only.starts_with(&format!("m.model:{line}: this `@")) && only.contains(why)
        };
        assert!(
            matches!(&found[..], [only] if is_right(only)),
            "{body}: {found:?}"
        );
    }
    assert_eq!(
        warnings(&format!("@shard(auto) {}", model("", "x"))),
        ["m.model:1: this `@shard` has no effect; the written hints leave nothing to infer"]
    );
}

#[test]
fn what_has_an_effect_here_or_for_an_importer_gets_no_warning() {
    let inner = "@shard(tp) axis inner = n";
    let exported = format!("{inner} block B[w](x) {{ layer a: Linear[w -> inner]  a(x) }}");
    let generic = "block B[w](x) { @replicated weight a: [w]  x * a }";
    for (items, body) in [
        (exported.as_str(), "x"),
        (generic, "layer b: B[hidden]  b(x)"),
        ("fn f(x) { @fuse x * x }  axis spare = n", "f(x)"),
        ("", "@shard(tp, dim) layer a: Linear[hidden -> dim]  a(x)"),
        (
            "",
            "@replicated layer a: Linear[hidden -> vocab] tied to embed  a(x)",
        ),
        (
            "",
            "weight w: [hidden]\n if flag { x * w } else { @nofuse -x }",
        ),
        (
            "",
            "layer l: [RmsNorm[hidden](1); n]  for l in l { x = l(x) }  x",
        ),
    ] {
        assert_eq!(warnings(&model(items, body)), [""; 0], "{items} {body}");
    }
    for path in [model_files("models"), model_files("dsl/std")].concat() {
        let document = Document::open(&path, shardwright_dsl::read_file);
        assert_eq!(warnings_of(document), [""; 0]);
    }
}

#[test]
fn check_shows_warnings_and_succeeds() {
    let folder = TempDir::new().unwrap();
    fs::write(
        folder.path().join("m.model"),
        model("", "weight w: [dim]  x"),
    )
    .unwrap();
    let shown = "\
warning: the weight `w` is never used
  --> m.model:10:12
   |
10 |     weight w: [dim]  x
   |            ^

m.model: no errors
";
    assert_eq!(run(&folder, "check m.model"), (0, shown.to_owned()));
}
