//! The tutorial's GPT-2, and the program that includes it.
#![expect(dead_code, reason = "the program's `main` downloads a model")]

include!("../../docs/tutorial/main.rs");

use std::path::Path;

use safetensors::SafeTensors;

use crate::{F32_TOLERANCE, relative_error};
use support::{reference, tensor};

pub static ARCHITECTURE: &shardwright::Architecture = &gpt2::ARCHITECTURE;

fn check(folder: &Path, degrees: (usize, usize)) {
    let mut options = support::options();
    options.device = Some(shardwright::Device::Cpu);
    options.dtype = Some(shardwright::Dtype::F32);
    (options.mapping.tp, options.mapping.pp) = degrees;
    let checkpoint = Checkpoint::open(folder.to_str().unwrap()).unwrap();
    let mut engine = Engine::load(&checkpoint, &[&gpt2::ARCHITECTURE], &options).unwrap();

    let (shape, ids) = tensor::<i64>(&reference("gpt2/inputs.safetensors"), "input_ids");
    let (mut logits, mut generated) = (Vec::new(), Vec::new());
    for prompt in ids.chunks(shape[1]) {
        let mut request = Request::new(prompt.iter().map(|&id| id as u32).collect(), 16);
        request.logits = true;
        engine.add(request).unwrap();
        while !engine.is_idle() {
            for event in engine.step().unwrap() {
                logits.extend(event.logits);
                generated.extend(event.token.map(i64::from));
            }
        }
    }
    let expected = reference("gpt2/expected.safetensors");
    let error = relative_error(&logits, &tensor(&expected, "logits").1);
    assert!(error < F32_TOLERANCE, "{error:.1e}");
    assert_eq!(generated, tensor::<i64>(&expected, "generated").1);
}

#[test]
fn matches_transformers() {
    check(&reference("gpt2"), (1, 1));
}

#[test]
fn matches_when_split_and_without_the_prefix() {
    let (folder, case) = (tempfile::tempdir().unwrap(), reference("gpt2"));
    std::fs::copy(case.join("config.json"), folder.path().join("config.json")).unwrap();
    let file = std::fs::read(case.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let bare = tensors
        .iter()
        .map(|(name, tensor)| (name.strip_prefix("transformer.").unwrap(), tensor));
    safetensors::serialize_to_file(bare, None, &folder.path().join("model.safetensors")).unwrap();
    check(folder.path(), (3, 2));
}

#[test]
fn the_page_shows_the_tested_files() {
    let page = include_str!("../../docs/tutorial.md").replace("\r\n", "\n");
    for (fence, file) in [
        ("```model\n", include_str!("../../docs/tutorial/gpt2.model")),
        ("```rust\n", include_str!("../../docs/tutorial/main.rs")),
        (
            "```python\n",
            include_str!("../../docs/tutorial/compare.py"),
        ),
    ] {
        let pieces = page.split(fence).skip(1);
        let pieces = Vec::from_iter(pieces.map(|rest| rest.split("```").next().unwrap()));
        assert_eq!(pieces.join("\n"), file.replace("\r\n", "\n"));
    }
}
