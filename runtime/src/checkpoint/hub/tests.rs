use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::checkpoint::{Checkpoint, Hooks};

const COMMIT: &str = "c0ffee";
const REPO: &str = "hub/models--owner--model";
const IMPATIENT: &[(&str, &str)] = &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")];
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = r#"{"weight_map": {"a": "first.safetensors"}}"#;
const PLAIN: &[(&str, &str)] = &[("config.json", "{}"), (WEIGHTS, "0123456789")];
const SHARDED: &[(&str, &str)] = &[
    ("config.json", "{}"),
    ("tokenizer.json", "{}"),
    ("model.safetensors.index.json", INDEX),
    ("first.safetensors", "0123456789"),
    ("consolidated.safetensors", "unwanted"),
    ("pytorch_model.bin", "unwanted"),
];

/// What goes wrong with one download of weights.
#[derive(Clone, Copy)]
enum Fault {
    Busy,
    BreaksOff,
    FlipsABit,
}

#[derive(Default)]
struct State {
    routes: BTreeMap<String, Vec<u8>>,
    /// From the last to the first.
    faults: Vec<Fault>,
    /// The head of each request, in lower case.
    requests: Vec<String>,
}

/// A hub on the loopback interface that has the model `owner/model`, and an empty cache.
struct Mock {
    endpoint: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

/// For weights, `text` is the bytes of their one tensor.
fn contents(name: &str, text: &str) -> Vec<u8> {
    if !name.ends_with(".safetensors") {
        return text.into();
    }
    let tensor = TensorView::new(safetensors::Dtype::U8, vec![text.len()], text.as_bytes());
    safetensors::serialize([("a", tensor.unwrap())], None).unwrap()
}

fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Mock {
    fn serve(files: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            endpoint: format!("http://{}/", listener.local_addr().unwrap()),
            home: TempDir::new().unwrap(),
            state: Arc::default(),
        };
        mock.commit("main", COMMIT, files);
        let state = mock.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                answer(stream.unwrap(), &mut state.lock().unwrap());
            }
        });
        mock
    }

    fn commit(&self, branch: &str, commit: &str, files: &[(&str, &str)]) {
        let routes = &mut self.state.lock().unwrap().routes;
        let siblings = files.iter().map(|(name, _)| json!({"rfilename": name}));
        let listing = json!({"sha": commit, "siblings": Vec::from_iter(siblings)}).to_string();
        for revision in [branch, commit] {
            routes.insert(
                format!("/api/models/owner/model/revision/{revision}"),
                listing.clone().into(),
            );
        }
        for (name, text) in files {
            routes.insert(
                format!("/owner/model/resolve/{commit}/{name}").to_lowercase(),
                contents(name, text),
            );
        }
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        let mut all = BTreeMap::from([
            ("HF_HOME", self.home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &self.endpoint),
        ]);
        all.extend(variables.iter().copied());
        Hub::from_variables(|name| all.get(name).map(|value| value.to_string())).unwrap()
    }

    fn open(&self, id: &str, variables: &[(&str, &str)]) -> Result<Checkpoint, String> {
        let id = ModelId::parse(id).unwrap();
        Checkpoint::download(None, &self.hub(variables), &id, Hooks::default())
            .map_err(|it| it.to_string())
    }

    fn weights(&self, id: &str, variables: &[(&str, &str)]) -> String {
        let checkpoint = self.open(id, variables).unwrap();
        String::from_utf8(checkpoint.tensor("a").unwrap().bytes.into()).unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(REPO).join(path)
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn take_downloads(&self) -> Vec<String> {
        let mut requests = self.take_requests();
        requests.retain(|head| head.starts_with("get /owner"));
        requests
    }
}

fn answer(mut stream: TcpStream, state: &mut State) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()))
        .join("\n")
        .to_lowercase();
    let start = head.lines().find_map(|line| {
        line.strip_prefix("range: bytes=")?
            .trim_end_matches('-')
            .parse::<usize>()
            .ok()
    });
    let (route, is_get) = (head.split(' ').nth(1).unwrap(), head.starts_with("get"));
    let fault = state
        .faults
        .pop_if(|_| is_get && route.ends_with(".safetensors"));
    let (status, mut body, header) = match (state.routes.get(route), fault) {
        (None, _) => (404, Vec::new(), "Server: mock".into()),
        (_, Some(Fault::Busy)) => (429, Vec::new(), "Retry-After: 1".into()),
        (Some(body), _) => {
            let etag = format!("ETag: \"{}\"", sha256(body));
            (
                start.map_or(200, |_| 206),
                body[start.unwrap_or(0)..].to_vec(),
                etag,
            )
        }
    };
    let length = body.len();
    match fault {
        Some(Fault::BreaksOff) => body.truncate(length / 2),
        Some(Fault::FlipsABit) => body[length - 1] ^= 1,
        _ if !is_get => body.clear(),
        _ => {}
    }
    state.requests.push(head);
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\n{header}\r\nConnection: close\r\n\r\n"
    );
    stream
        .write_all(&[head.as_bytes(), &body].concat())
        .unwrap();
}

#[test]
fn downloads_only_what_is_needed_and_only_once() {
    let mock = Mock::serve(SHARDED);
    let checkpoint = mock.open("owner/model", &[("HF_TOKEN", "abc")]).unwrap();
    assert_eq!(checkpoint.folder(), mock.cached("snapshots/c0ffee"));
    for (name, text) in SHARDED {
        let wanted = (*text != "unwanted").then(|| contents(name, text));
        assert_eq!(fs::read(checkpoint.folder().join(name)).ok(), wanted);
    }
    assert!(
        mock.take_requests()
            .iter()
            .all(|head| head.contains("bearer abc"))
    );

    mock.open("owner/model", &[]).unwrap();
    assert_eq!(mock.take_requests().len(), 1);
    mock.open("owner/model", OFFLINE).unwrap();
    assert!(mock.take_requests().is_empty());
}

#[test]
fn the_cache_has_pythons_layout() {
    let mock = Mock::serve(PLAIN);
    mock.open("owner/model", &[]).unwrap();
    let blob = sha256(&contents(WEIGHTS, "0123456789"));
    let link = fs::read_link(mock.cached("snapshots/c0ffee").join(WEIGHTS)).unwrap();
    assert_eq!(link, Path::new("../../blobs").join(blob));
    assert_eq!(
        fs::read_to_string(mock.cached("refs/main")).unwrap(),
        COMMIT
    );
}

#[test]
fn a_new_commit_is_picked_up_and_a_revision_can_be_named() {
    let mock = Mock::serve(PLAIN);
    mock.open("owner/model", &[]).unwrap();
    mock.commit("main", "beef", &[PLAIN[0], (WEIGHTS, "new")]);
    mock.commit("v2", "face", &[PLAIN[0], (WEIGHTS, "tagged")]);
    assert_eq!(mock.weights("owner/model", OFFLINE), "0123456789");
    mock.take_requests();
    assert_eq!(mock.weights("owner/model", &[]), "new");
    assert_eq!(mock.take_downloads().len(), 1, "the config's blob is there");
    for variables in [&[], OFFLINE] {
        assert_eq!(mock.weights("owner/model@v2", variables), "tagged");
        assert_eq!(mock.weights("owner/model@c0ffee", variables), "0123456789");
        assert_eq!(mock.weights("owner/model", variables), "new");
    }
    mock.state.lock().unwrap().routes.clear();
    assert_eq!(mock.weights("owner/model", &[]), "new");
    assert!(ModelId::parse("owner/model@../../up").is_none());
}

#[test]
fn of_a_pipeline_only_the_transformer_and_the_scheduler_are_downloaded() {
    let files = [
        ("model_index.json", "{}"),
        ("scheduler/scheduler_config.json", "{}"),
        ("transformer/config.json", "{}"),
        (
            "transformer/diffusion_pytorch_model.safetensors.index.json",
            INDEX,
        ),
        ("transformer/first.safetensors", "0123456789"),
        ("vae/config.json", "unwanted"),
        ("flux1-dev.safetensors", "unwanted"),
    ];
    let mock = Mock::serve(&files);
    let root = mock.cached("snapshots/c0ffee");
    for variables in [&[], OFFLINE] {
        assert_eq!(
            mock.open("owner/model", variables).unwrap().folder(),
            root.join("transformer")
        );
    }
    for (name, text) in files {
        assert_eq!(root.join(name).exists(), text != "unwanted");
    }
}

#[test]
fn a_part_of_a_pipeline_brings_only_what_it_needs_and_then_runs_offline() {
    let files = [
        ("transformer/config.json", "{}"),
        ("tokenizer/vocab.json", "{}"),
        ("tokenizer/merges.txt", ""),
        ("tokenizer_2/tokenizer.json", "{}"),
        ("tokenizer_2/vocab.json", "unwanted"),
        ("vae/config.json", "{}"),
        ("vae/diffusion_pytorch_model.safetensors", "0123456789"),
        ("ae.safetensors", "unwanted"),
    ];
    let (mock, id) = (Mock::serve(&files), ModelId::parse("owner/model").unwrap());
    let hub = mock.hub(&[]);
    let config = ConfigFile::empty("config.json".as_ref());
    let part = |name| hub.snapshot(&id).unwrap().of_part(name);
    for name in ["transformer", "tokenizer", "tokenizer_2", "vae"] {
        part(name).fetch_settings().unwrap();
    }
    part("vae").fetch_weights(&config).unwrap();
    part("vae").record().unwrap();
    let offline = mock.hub(&[("HF_HUB_OFFLINE", "1")]);
    let cached = offline.snapshot(&id).unwrap().of_part("vae");
    cached.fetch_weights(&config).unwrap();
    for (name, text) in files {
        assert_eq!(
            mock.cached("snapshots/c0ffee").join(name).exists(),
            text != "unwanted",
            "{name}"
        );
    }
}

#[test]
fn the_modules_of_sentence_transformers_are_downloaded() {
    let modules = [
        ("modules.json", "[]"),
        ("sentence_bert_config.json", "{}"),
        ("1_Pooling/config.json", "{}"),
        ("2_Dense/model.safetensors", "0123"),
        ("2_Dense/pytorch_model.bin", "unwanted"),
        ("onnx/config.json", "unwanted"),
    ];
    let mock = Mock::serve(&[PLAIN, &modules].concat());
    let checkpoint = mock.open("owner/model", &[]).unwrap();
    for (name, text) in modules {
        assert_eq!(
            checkpoint.folder().join(name).exists(),
            text != "unwanted",
            "{name}"
        );
    }
}

#[test]
fn a_cache_that_holds_part_of_a_model_is_completed() {
    let (mock, id) = (Mock::serve(SHARDED), ModelId::parse("owner/model").unwrap());
    mock.hub(&[])
        .snapshot(&id)
        .unwrap()
        .fetch_only(&[CONFIG])
        .unwrap();
    assert_eq!(mock.take_downloads().len(), 1);
    let error = mock.open("owner/model", OFFLINE).unwrap_err();
    assert!(error.contains("the cache has no weights"), "{error}");
    mock.open("owner/model", &[]).unwrap();
    let tokenizer = mock.cached("snapshots/c0ffee/tokenizer.json");
    fs::remove_file(&tokenizer).unwrap();
    mock.open("owner/model", &[]).unwrap();
    assert!(tokenizer.exists());
}

#[test]
fn the_cache_can_be_moved_and_the_token_stays_at_home() {
    let mock = Mock::serve(SHARDED);
    fs::write(mock.home.path().join("token"), "saved\n").unwrap();
    let cache = TempDir::new().unwrap();
    let variables = [
        ("HF_HUB_CACHE", "$BIG/hub"),
        ("BIG", cache.path().to_str().unwrap()),
    ];
    let checkpoint = mock.open("owner/model", &variables).unwrap();
    assert!(checkpoint.folder().starts_with(cache.path().join("hub")));
    assert!(mock.take_requests()[0].contains("bearer saved"));
    for variable in ["HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_PROFILE"] {
        mock.open("owner/model", &[(variable, "1")]).unwrap();
        assert!(!mock.take_requests()[0].contains("bearer"));
    }
}

#[test]
fn a_partial_download_is_resumed_unless_it_is_wrong() {
    let whole = contents(WEIGHTS, "0123456789");
    for (partial, downloads) in [(&whole[..9], 2), (b"not right", 3)] {
        let mock = Mock::serve(PLAIN);
        fs::create_dir_all(mock.cached("blobs")).unwrap();
        fs::write(
            mock.cached(&format!("blobs/{}.incomplete", sha256(&whole))),
            partial,
        )
        .unwrap();
        assert_eq!(mock.weights("owner/model", IMPATIENT), "0123456789");
        let requests = mock.take_downloads();
        assert!(requests.len() == downloads && requests[1].contains("range: bytes=9-"));
    }
}

#[test]
fn a_file_that_never_arrives_right_stays_out_of_the_cache() {
    for (fault, cause) in [(Fault::BreaksOff, "failed"), (Fault::FlipsABit, "SHA-256")] {
        let mock = Mock::serve(PLAIN);
        mock.state.lock().unwrap().faults = vec![fault; 9];
        let error = mock.open("owner/model", IMPATIENT).unwrap_err();
        assert!(
            error.contains("downloading model.safetensors") && error.contains(cause),
            "{error}"
        );
        assert!(!mock.cached("snapshots/c0ffee").join(WEIGHTS).exists());
    }
}

#[test]
fn a_download_is_tried_again_after_the_pause_that_the_hub_asks_for() {
    let (mock, started) = (Mock::serve(PLAIN), Instant::now());
    mock.state.lock().unwrap().faults = vec![Fault::FlipsABit, Fault::BreaksOff, Fault::Busy];
    assert_eq!(mock.weights("owner/model", IMPATIENT), "0123456789");
    assert!(started.elapsed() > Duration::from_secs(1));
    assert_eq!(mock.take_downloads().len(), 5);
}

#[test]
fn what_cannot_run_is_refused_before_its_weights_are_fetched() {
    let config = r#"{"quantization_config": {"quant_method": "hqq"}}"#;
    let mock = Mock::serve(&[("config.json", config), PLAIN[1]]);
    let error = mock.open("owner/model", &[]).unwrap_err();
    assert!(error.contains("quantised (hqq)"), "{error}");
    assert_eq!(mock.take_downloads().len(), 1);

    mock.commit(
        "main",
        "beef",
        &[("config.json", r#"{"model_type": "other"}"#), PLAIN[1]],
    );
    let id = ModelId::parse("owner/model").unwrap();
    let check = |checkpoint: &Checkpoint| {
        let model_type: String = checkpoint.config().require("model_type")?;
        Err(Error::Request(format!(
            "no architecture serves {model_type}"
        )))
    };
    let error = Checkpoint::download(
        None,
        &mock.hub(&[]),
        &id,
        Hooks {
            check: &check,
            ..Hooks::default()
        },
    )
    .unwrap_err();
    assert!(error.to_string().contains("other"), "{error}");
    assert_eq!(mock.take_downloads().len(), 1);
}

#[test]
fn an_unknown_id_may_be_a_mistyped_path() {
    let error = Mock::serve(SHARDED).open("models/lama", &[]).unwrap_err();
    assert!(error.starts_with("models/lama: no such folder, and http"));
    assert!(error.contains("has no such model"), "{error}");
}

#[test]
fn offline_asks_nothing() {
    let mock = Mock::serve(SHARDED);
    assert!(
        mock.open("owner/model", OFFLINE)
            .unwrap_err()
            .contains("HF_HUB_OFFLINE")
    );
    assert!(mock.take_requests().is_empty());
}

#[test]
fn a_silent_server_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let variables = [("HF_ENDPOINT", &*endpoint), ("HF_HUB_ETAG_TIMEOUT", "1")];
    let error = Mock::serve(PLAIN)
        .open("owner/model", &variables)
        .unwrap_err();
    assert!(error.contains("timeout"), "{error}");
}
