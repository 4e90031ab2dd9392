//! The shipped architectures against what transformers computes.

mod support;

use shardwright::{Checkpoint, Engine, Message, Options, Request, Tokenizer};
use support::{json, reference, shardwright, stdout, tensor};

const FEEDS: [&str; 4] = ["", "--chunk 1", "--chunk 7", "--max-batch 1"];

/// Runs every reference case, with the tolerances of `reference/README.md`.
fn check(device: &str, dtype: &str, flags: &str) {
    for (name, case) in json(&reference("cases.json")).as_object().unwrap() {
        let (folder, scratch) = (reference(name), tempfile::tempdir().unwrap());
        let (output, expected) = (
            scratch.path().join("out"),
            folder.join("expected.safetensors"),
        );
        let more = if dtype == "f32" { "--generate 16" } else { "" };
        let mut forward = shardwright(
            "forward",
            &folder,
            &format!("--device {device} --dtype {dtype} {more} {flags}"),
        );
        stdout(
            forward
                .arg("--inputs")
                .arg(folder.join("inputs.safetensors"))
                .arg("--output")
                .arg(&output),
        );

        let [found, wanted] = [&output, &expected].map(|path| tensor::<f32>(path, "logits"));
        assert_eq!(found.0, wanted.0);
        let square = |value: f32| f64::from(value).powi(2);
        let distance: f64 = found
            .1
            .iter()
            .zip(&wanted.1)
            .map(|(a, b)| square(a - b))
            .sum();
        let error = (distance / wanted.1.iter().copied().map(square).sum::<f64>()).sqrt();
        let bf16_error = case["bf16_error"].as_f64().unwrap();
        let allowed = match dtype {
            "f32" => 0.0..1e-4,
            "bf16" => 2e-5..2.0 * bf16_error,
            _ => 2e-5..0.5 * bf16_error,
        };
        assert!(
            allowed.contains(&error),
            "{name} {dtype} [{flags}]: {error:.1e}"
        );
        if dtype == "f32" {
            assert_eq!(
                tensor::<i64>(&output, "generated"),
                tensor(&expected, "generated"),
                "{name} [{flags}]"
            );
        }
    }
}

#[test]
fn however_the_tokens_are_fed() {
    FEEDS.iter().for_each(|flags| check("cpu", "f32", flags));
}

#[test]
fn in_narrow_types() {
    check("cpu", "bf16", "");
    check("cpu", "f16", "--chunk 7");
}

#[test]
fn split_over_ranks() {
    for flags in ["--tp 2 --pp 2", "--tp 3", "--tp 5 --pp 4 --chunk 7"] {
        check("cpu", "f32", flags);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    for dtype in ["f32", "bf16", "f16"] {
        FEEDS.iter().for_each(|flags| check("cuda", dtype, flags));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn split_on_one_gpu() {
    for flags in [
        "--tp 2 --devices 0,0",
        "--tp 3 --devices 0,0,0 --all-reduce peer --chunk 7",
        "--tp 2 --pp 2 --devices 0,0,0,0 --pp-boundary reduce-scatter --all-reduce peer",
        "--pp 4 --devices 0,0,0,0",
        "--shares 2,1,1 --all-reduce streams --chunk 1",
    ] {
        check("cuda", "f32", flags);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_the_gpu() {
    for name in json(&reference("cases.json")).as_object().unwrap().keys() {
        let checkpoint = Checkpoint::open(reference(name).to_str().unwrap()).unwrap();
        for sm in [80, 90] {
            let names = shardwright_runtime::compile_kernels(
                &checkpoint,
                shardwright::models::ALL,
                &shardwright::Mapping::default(),
                shardwright::Dtype::Bf16,
                sm,
            );
            assert!(names.unwrap().contains(&"product"));
        }
    }
}

#[test]
#[ignore = "downloads 270 MB, and is slow without --release"]
fn smollm2_continues_as_in_transformers() {
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let tokenizer = Tokenizer::open(&checkpoint).unwrap();
    let mut options = Options::default();
    options.dtype = Some(shardwright::Dtype::F32);
    let mut engine = Engine::load(&checkpoint, shardwright::models::ALL, &options).unwrap();
    for case in json(&reference("smollm2.json")).as_array().unwrap() {
        let prompt = case["prompt"].as_str().unwrap();
        let ids = if case["chat"] == true {
            tokenizer.encode_chat(&[Message::user(prompt)])
        } else {
            tokenizer.encode(prompt)
        };
        let mut request = Request::new(ids.unwrap(), case["max_tokens"].as_u64().unwrap() as usize);
        assert_eq!(serde_json::json!(request.prompt), case["prompt_ids"]);
        request.stop = checkpoint.stop_tokens().unwrap();
        let mut stream = tokenizer.stream(&request.prompt);
        engine.add(request).unwrap();
        let mut tokens = Vec::new();
        while !engine.is_idle() {
            tokens.extend(
                engine
                    .step()
                    .unwrap()
                    .iter()
                    .filter_map(|event| event.token),
            );
        }
        assert_eq!(serde_json::json!(tokens), case["generated_ids"]);
        let text: String = tokens
            .iter()
            .map(|&token| stream.push(token).unwrap())
            .collect();
        assert_eq!(
            text + &stream.finish().unwrap(),
            case["text"].as_str().unwrap()
        );
    }
}
