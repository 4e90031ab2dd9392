//! A server as a process, on a tiny model whose tokens are mostly single bytes.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::shardwright;
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Far longer than anything takes. It only keeps a hang from hanging the tests.
const HANG: Duration = Duration::from_secs(100);

/// Each takes the id of a byte that no text has. All but the reasoning's are special.
pub const ADDED: [(u32, &str); 6] = [
    (2, "<|end|>"),
    (1, "<|turn|>"),
    (250, "<think>"),
    (251, "</think>"),
    (252, "<tool_call>"),
    (253, "</tool_call>"),
];
pub const PLAIN_TEMPLATE: &str = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|turn|>assistant:{% endif %}";
pub const TOOL_TEMPLATE: &str = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}\
    {% for m in messages %}<|turn|>{{ m.role }}{{ m.tool_call_id }}: \
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls %}<tool_call>{\"name\": \"{{ call.function.name }}\", \"arguments\": \
    {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>{% endfor %}\
    <|turn|>assistant:{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}";

pub fn checkpoint(template: &str) -> TempDir {
    let folder = crate::checkpoint(json!({"max_position_embeddings": 100_000}));
    let mut unprintable = 0x100..;
    let spell = |byte: u32| match byte {
        33..=126 | 161..=172 | 174.. => char::from_u32(byte).unwrap(),
        _ => char::from_u32(unprintable.next().unwrap()).unwrap(),
    };
    let mut words = Vec::from_iter((0..256).map(spell).map(String::from));
    let added = ADDED.map(|(id, text)| {
        words[id as usize] = text.into();
        json!({"id": id, "content": text, "special": !text.contains("think"), "single_word": false,
               "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model =
        json!({"type": "BPE", "vocab": Value::from_iter(words.into_iter().zip(0..)), "merges": []});
    let tokenizer =
        json!({"added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes, "model": model});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

pub fn tokens(mut text: &str) -> Vec<u32> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let added = ADDED.into_iter().find(|(_, name)| text.starts_with(name));
        let (piece, rest) = text.split_at(added.map_or(first.len_utf8(), |it| it.1.len()));
        tokens.extend(added.map_or(piece.bytes().map(u32::from).collect(), |it| vec![it.0]));
        text = rest;
    }
    tokens
}

/// Biases make the model go on from each cue with its reply.
pub fn scripted(template: &str, replies: &[(&str, &str)]) -> TempDir {
    let (folder, mut biases) = (checkpoint(template), Vec::new());
    for (cue, reply) in replies {
        let all = tokens(&format!("{cue}{reply}<|end|>"));
        biases.extend((tokens(cue).len()..all.len()).map(|last| json!([all[..=last], 1000])));
    }
    fs::write(
        folder.path().join("generation_config.json"),
        json!({"sequence_bias": biases}).to_string(),
    )
    .unwrap();
    folder
}

pub fn serve(folder: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = shardwright(
        "serve",
        folder,
        "--port 0 --served-model-name tiny org/tiny --dtype f32",
    );
    let device = if flags.contains("--device") {
        ""
    } else {
        "--device cpu"
    };
    command.args(flags.split_whitespace().chain(device.split_whitespace()));
    command
        .env_remove("SHARDWRIGHT_API_KEY")
        .env_remove("VLLM_API_KEY");
    command
}

pub fn user(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

/// It would take hours.
pub fn endless(is_streamed: bool) -> Value {
    json!({"prompt": "a", "max_tokens": 99_000, "ignore_eos": true, "stream": is_streamed})
}

pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < HANG, "it never came to that");
        sleep(Duration::from_millis(10));
    }
}

pub struct Process(pub Child, BufReader<ChildStderr>);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(child.stderr.take().unwrap());
        Self(child, log)
    }

    pub fn terminate(&self) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill {}", self.0.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    /// The exit status, and the rest of the log.
    pub fn end(&mut self) -> (Option<i32>, String) {
        wait_until(|| self.0.try_wait().unwrap().is_some());
        (
            self.0.wait().unwrap().code(),
            std::io::read_to_string(&mut self.1).unwrap(),
        )
    }
}

pub struct Server {
    pub process: Process,
    pub port: u16,
    agent: ureq::Agent,
}

impl Server {
    pub fn new(folder: &impl AsRef<Path>, flags: &str) -> Self {
        Self::start(&mut serve(folder, flags))
    }

    pub fn start(command: &mut Command) -> Self {
        let (mut process, mut log) = (Process::start(command), String::new());
        while !log.contains("serving on") {
            assert!(process.1.read_line(&mut log).unwrap() > 0, "{log}");
        }
        let config = ureq::config::Config::builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(HANG));
        let port = log.trim().rsplit(':').next().unwrap().parse().unwrap();
        Self {
            process,
            port,
            agent: config.build().into(),
        }
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> (u16, String) {
        let request = headers
            .iter()
            .fold(self.agent.get(self.url(path)), |request, &(name, value)| {
                request.header(name, value)
            });
        let mut response = request.call().unwrap();
        (
            response.status().as_u16(),
            response.body_mut().read_to_string().unwrap(),
        )
    }

    pub fn send(&self, path: &str, kind: &str, body: &[u8]) -> (u16, String) {
        let mut response = self
            .agent
            .post(self.url(path))
            .content_type(kind)
            .send(body)
            .unwrap();
        (
            response.status().as_u16(),
            response.body_mut().read_to_string().unwrap(),
        )
    }

    pub fn post_with_key(&self, key: &str, path: &str, body: &Value) -> Value {
        let request = self
            .agent
            .post(self.url(path))
            .header("Authorization", format!("Bearer {key}"));
        let mut response = request
            .content_type("application/json")
            .send(body.to_string())
            .unwrap();
        serde_json::from_reader(response.body_mut().as_reader()).unwrap()
    }

    pub fn try_post(&self, path: &str, body: &Value) -> (u16, String) {
        self.send(path, "application/json", body.to_string().as_bytes())
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.try_post(path, body);
        assert_eq!(status, 200, "{body}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The answer, which must be the same when it is streamed.
    pub fn both_ways(&self, path: &str, body: &Value) -> Value {
        let whole = self.post(path, body);
        let streaming = json!({"stream": true, "stream_options": {"include_usage": true}});
        let (status, text) = self.try_post(path, &with(body.clone(), streaming));
        assert_eq!(status, 200, "{text}");
        let (choices, usage) = joined(&text);
        assert_eq!(
            comparable(&choices),
            comparable(&whole["choices"]),
            "{body}"
        );
        assert_eq!(usage["total_tokens"], whole["usage"]["total_tokens"]);
        assert!(usage["prompt_tokens_details"]["cached_tokens"].is_u64());
        whole
    }

    /// Sends these bytes, and reads nothing.
    pub fn connect(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(HANG)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// HTTP/1.0, so that the answer comes without chunks, and the connection ends with it.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.connect(&format!("POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// The sample whose name is this, and whose labels have `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let (text, start) = (self.get("/metrics", &[]).1, format!("shardwright:{name}{{"));
        let line = text
            .lines()
            .find(|line| line.starts_with(&start) && line.contains(label));
        line.unwrap_or_else(|| panic!("{name}: {text}"))
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn wait_for_sequences(&self, running: u32, waiting: u32) {
        let count = |state| self.metric(&format!("num_requests_{state}"), "");
        wait_until(|| [count("running"), count("waiting")] == [running, waiting].map(f64::from));
    }
}

pub fn rest_of(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// Puts a stream's choices together, as OpenAI's clients do, and returns them with its usage.
pub fn joined(stream: &str) -> (Value, Value) {
    let (mut choices, mut usage) = (json!([]), Value::Null);
    for event in stream
        .strip_suffix("data: [DONE]\n\n")
        .unwrap()
        .split_terminator("\n\n")
    {
        let mut chunk: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        for choice in chunk["choices"].as_array_mut().unwrap() {
            if let Some(delta) = choice.as_object_mut().unwrap().remove("delta") {
                choice["message"] = delta;
            }
        }
        usage = chunk["usage"].take();
        merge(&mut choices, chunk["choices"].take());
    }
    choices
        .as_array_mut()
        .unwrap()
        .sort_by_key(|choice| choice["index"].as_u64());
    (choices, usage)
}

fn merge(whole: &mut Value, part: Value) {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(part)) => *whole += &part,
        (Value::Object(whole), Value::Object(part)) => {
            part.into_iter()
                .for_each(|(key, value)| merge(whole.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(whole), Value::Array(parts)) => {
            for part in parts {
                match whole
                    .iter_mut()
                    .find(|it| it["index"].is_u64() && it["index"] == part["index"])
                {
                    Some(same) => merge(same, part),
                    None => whole.push(part),
                }
            }
        }
        (whole, part) => *whole = part,
    }
}

/// Without what is empty, or made up anew each time. Logprobs are rounded, since a cached prefix changes their last bits.
fn comparable(value: &Value) -> Value {
    match value {
        Value::Array(all) => all.iter().map(comparable).collect(),
        Value::Object(map) => {
            let counts = |(key, value): &(&String, &Value)| {
                !["id", "index"].contains(&key.as_str()) && !value.is_null() && *value != ""
            };
            map.iter()
                .filter(counts)
                .map(|(key, value)| (key.clone(), comparable(value)))
                .collect()
        }
        Value::Number(number) => (number.as_f64().unwrap() * 100.0).round().into(),
        other => other.clone(),
    }
}
