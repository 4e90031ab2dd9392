use std::fs;
use std::io::BufReader;
use std::process::{Child, ChildStdout, Command, Stdio};

use lsp_server::{Message, Notification, Request, ResponseError};
use serde_json::{Value, json};
use tempfile::TempDir;

const MAIN: &str = r#"model M: causal_lm for "m"
import parts.{Mlp, hidden, inner}
@shard(tp) axis vocab = 8
block M(ids: [tokens]) {
    layer embed at "é😀": Embedding[vocab, hidden]
    layer mlp: Mlp
    layer both: Linear[hidden -> inner | inner]
    layer down: Linear[inner -> hidden]  layer head: Linear[hidden -> vocab]
    let x = mlp(embed(ids))
    let gate, up = both(x)
    let y = down(silu(gate) * up)
    for i in 0..2 { y = y * y }
    for i in 0..2 { x = x + mlp(x) }
    head(y * x)
}
"#;

const PARTS: &str = "axis hidden = 4
@shard(tp) axis inner = 8
// Two layers.
block Mlp(x: [tokens, hidden]) {
    layer up: Linear[hidden -> inner]
    layer down: Linear[inner -> hidden]
    let h = up(x)
    down(h)
}
";

/// An editor, with the real command as its server.
struct Editor {
    folder: TempDir,
    server: Child,
    output: BufReader<ChildStdout>,
    version: i32,
}

impl Editor {
    fn start() -> Self {
        let folder = TempDir::with_prefix("a b").unwrap();
        fs::write(folder.path().join("parts.model"), PARTS).unwrap();
        let mut server = Command::new(env!("CARGO_BIN_EXE_shardwright"))
            .arg("lsp")
            .env("SHARDWRIGHT_CACHE", folder.path().join("cache"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(server.stdout.take().unwrap());
        let mut editor = Self {
            folder,
            server,
            output,
            version: 0,
        };
        let greeting = editor.request("initialize", json!({"capabilities": {}}));
        assert_eq!(greeting.unwrap()["capabilities"]["hoverProvider"], true);
        editor.notify("initialized", json!({}));
        editor
    }

    fn uri(&self, name: &str) -> String {
        format!("file://{}/{name}", self.folder.path().display()).replace(' ', "%20")
    }

    fn send(&mut self, message: Message) {
        message.write(self.server.stdin.as_mut().unwrap()).unwrap();
    }

    fn receive(&mut self) -> Message {
        Message::read(&mut self.output).unwrap().unwrap()
    }

    fn notify(&mut self, method: &str, params: Value) {
        self.send(Notification::new(method.into(), params).into());
    }

    fn request(&mut self, method: &str, params: Value) -> Result<Value, ResponseError> {
        self.send(Request::new(1.into(), method.into(), params).into());
        loop {
            if let Message::Response(response) = self.receive() {
                return response.response_result;
            }
        }
    }

    /// The diagnostics in the next report on a file.
    fn report(&mut self, name: &str) -> Value {
        loop {
            if let Message::Notification(Notification { params, .. }) = self.receive()
                && params["uri"] == self.uri(name)
            {
                return params["diagnostics"].clone();
            }
        }
    }

    fn open(&mut self, name: &str, text: &str) -> Value {
        let document = json!({"uri": self.uri(name), "version": self.version, "text": text});
        self.notify("textDocument/didOpen", json!({"textDocument": document}));
        self.report(name)
    }

    fn change(&mut self, name: &str, text: &str) -> Value {
        self.version += 1;
        let document = json!({"uri": self.uri(name), "version": self.version});
        let change = json!({"textDocument": document, "contentChanges": [{"text": text}]});
        self.notify("textDocument/didChange", change);
        self.report(name)
    }

    fn ask(&mut self, method: &str, name: &str, position: Value) -> Value {
        let params = json!({"textDocument": {"uri": self.uri(name)}, "position": position});
        self.request(&format!("textDocument/{method}"), params)
            .unwrap()
    }

    fn stop(mut self) {
        self.request("shutdown", Value::Null).unwrap();
        self.notify("exit", Value::Null);
        assert!(self.server.wait().unwrap().success());
    }
}

/// Where `part` first starts in the text.
fn position(text: &str, part: &str) -> Value {
    let lines = Vec::from_iter(text[..text.find(part).unwrap()].split('\n'));
    json!({"line": lines.len() - 1, "character": lines[lines.len() - 1].encode_utf16().count()})
}

#[test]
fn diagnostics_follow_unsaved_text() {
    let mut editor = Editor::start();
    assert_eq!(editor.open("main.model", MAIN), json!([]));

    let misspelt = MAIN.replace("[vocab", "[vocb").replace('\n', "\r\n");
    let found = editor.change("main.model", &misspelt);
    assert_eq!(
        found[0]["message"],
        "cannot find `vocb`\nhelp: did you mean `vocab`?"
    );
    assert_eq!(found[0]["severity"], 1);
    let range =
        json!({"start": position(&misspelt, "vocb"), "end": position(&misspelt, ", hidden]")});
    assert_eq!(found[0]["range"], range);

    let found = editor.change("main.model", &MAIN.replace("mlp(", "relu("));
    assert_eq!(found[0]["message"], "the layer `mlp` is never used");
    assert_eq!(found[0]["severity"], 2);

    let found = editor.change(
        "main.model",
        &MAIN
            .replace("inner -> hidden", "inner -> vocab")
            .replace("head(y * x)", "y"),
    );
    assert!(
        found[0]["message"].to_string().contains("cannot be split"),
        "{found}"
    );
    assert_eq!(
        found[0]["relatedInformation"][0]["location"]["uri"],
        editor.uri("parts.model")
    );

    for (text, message) in [
        ("(".repeat(100_000), "nested"),
        (" ".repeat(300_000), "larger"),
    ] {
        let found = editor.change("main.model", &text);
        assert!(found[0]["message"].to_string().contains(message), "{found}");
        let start = position(MAIN, "model");
        assert_eq!(editor.ask("hover", "main.model", start), Value::Null);
    }
    editor.stop();
}

#[test]
fn an_open_import_is_checked_by_itself_and_in_its_importers() {
    let mut editor = Editor::start();
    assert_eq!(editor.open("parts.model", PARTS), json!([]));
    assert_eq!(editor.open("z.model", MAIN), json!([]));
    let found = editor.change("parts.model", &PARTS.replace("down(h)", "down(x)"));
    assert_eq!(found[0]["range"]["start"]["line"], 7);
    let found = editor.report("z.model");
    assert!(
        found[0]["message"].to_string().contains("parts.model:8: "),
        "{found}"
    );

    let closing = json!({"textDocument": {"uri": editor.uri("parts.model")}});
    editor.notify("textDocument/didClose", closing);
    assert_eq!(editor.report("parts.model"), json!([]));
    assert_eq!(editor.report("z.model"), json!([]));
    editor.stop();
}

#[test]
fn hover_gives_axes_and_sharding() {
    let mut editor = Editor::start();
    let alone = editor.ask("hover", "parts.model", position(PARTS, "h)"));
    let text = alone["contents"]["value"].as_str().unwrap();
    assert!(text.ends_with("Holds `[tokens, inner]`."), "{text}");

    editor.open("main.model", MAIN);
    let split = "`[tokens, inner]`, split along `[inner]`";
    for (place, ending) in [
        ("ids))", "Holds `[tokens]`, replicated."),
        ("gate) *", &format!("Holds {split}.")),
        ("silu", &format!("Gives {split}.")),
        (
            "both(x)",
            &format!("The weight is split along `[inner]`.\n\nGives {split}; {split}."),
        ),
        (
            "y = down",
            "Holds `[tokens, hidden]`, partial on each rank, then all-reduced.",
        ),
        ("y }", "Holds `[tokens, hidden]`, replicated."),
        ("x)\n}", "replicated, with a partial sum still to be added."),
        (
            "Mlp\n",
            "```model\n// Two layers.\nblock Mlp(x: [tokens, hidden])\n```",
        ),
        ("inner]", "```model\n@shard(tp) axis inner = 8\n```"),
    ] {
        let hover = editor.ask("hover", "main.model", position(MAIN, place));
        let text = hover["contents"]["value"].as_str().unwrap();
        assert!(text.ends_with(ending), "{place}: {text}");
        assert_eq!(hover["range"]["start"], position(MAIN, place));
    }
    let hover = editor.ask("hover", "parts.model", position(PARTS, "h)"));
    let text = format!("```model\nlet h = up(x)\n```\n\nHolds {split}.");
    assert_eq!(hover["contents"]["value"], text);
    for nowhere in [
        position(MAIN, "Linear"),
        json!({"line": 99, "character": 99}),
    ] {
        assert_eq!(editor.ask("hover", "main.model", nowhere), Value::Null);
    }
    editor.stop();
}

#[test]
fn definitions_are_found_in_scopes_imports_and_the_library() {
    let mut editor = Editor::start();
    // Names are found in spite of a mistake.
    let main = MAIN.replace("head(y * x)\n", "let x = x + unknown\n    head(x * y)\n");
    editor.open("main.model", &main);
    let library = include_str!("../../../dsl/std/std.model");
    for (place, file, text, declaration) in [
        ("x + unknown", "main.model", main.as_str(), "x = mlp"),
        ("x * y", "main.model", &main, "x = x + unknown"),
        ("vocab, hidden", "main.model", &main, "vocab = 8"),
        ("M: causal", "main.model", &main, "M(ids"),
        ("Mlp\n", "parts.model", PARTS, "Mlp("),
        ("inner}", "parts.model", PARTS, "inner = 8"),
        ("silu", "cache/std.model", library, "silu(x) {"),
    ] {
        let found = editor.ask("definition", "main.model", position(&main, place));
        assert_eq!(found["uri"], editor.uri(file), "{place}");
        assert_eq!(
            found["range"]["start"],
            position(text, declaration),
            "{place}"
        );
    }
    let copy = fs::read_to_string(editor.folder.path().join("cache/std.model"));
    assert_eq!(copy.unwrap(), library);
    let unknown = position(&main, "unknown");
    assert_eq!(editor.ask("definition", "main.model", unknown), Value::Null);
    editor.stop();
}

#[test]
fn formatting_replaces_the_text_and_bad_requests_get_errors() {
    let mut editor = Editor::start();
    editor.open("a.model", "axis  a=1\r\n// 😀");
    let range = json!({"start": {"line": 0, "character": 0}, "end": {"line": 1, "character": 5}});
    assert_eq!(
        editor.ask("formatting", "a.model", Value::Null),
        json!([{"range": range, "newText": "axis a = 1\r\n// 😀\r\n"}])
    );
    editor.change("a.model", "axis  a=");
    assert_eq!(
        editor.ask("formatting", "a.model", Value::Null),
        Value::Null
    );

    let unknown = editor
        .request("textDocument/rename", json!({}))
        .unwrap_err();
    assert_eq!(unknown.code, -32601);
    let malformed = editor.request("textDocument/hover", json!([])).unwrap_err();
    assert!(malformed.message.contains("`position`"));

    editor.notify("exit", Value::Null);
    assert_eq!(editor.server.wait().unwrap().code(), Some(1));
}
