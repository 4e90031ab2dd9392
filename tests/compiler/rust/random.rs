//! Random models. `SHARDWRIGHT_SEEDS=3..50` has the build script write others.

use shardwright::testing::Check;
use shardwright::{Architecture, Checkpoint, Device, Engine, Request};
use shardwright_codegen::DEFAULT_RUNTIME;

use support::remaining_tokens;

fn draws(model: &Architecture, device: Device, chunk: usize) -> Vec<u32> {
    let mut options = support::options();
    (options.device, options.chunk, options.max_length) = (Some(device), chunk, Some(8));
    let checkpoint = Checkpoint::random(r#"{"model_type": "random"}"#).unwrap();
    let mut engine = Engine::load(&checkpoint, &[model], &options).unwrap();
    engine.add(Request::new(vec![3, 1, 4, 1, 5], 3)).unwrap();
    remaining_tokens(&mut engine)
}

fn check(device: Device) {
    let check = Check::new("{}").unwrap().on(device);
    let faults = support::built::RANDOM
        .iter()
        .filter_map(|&(file, [fused, unfused])| {
            // A chunk of a prompt before its last has no row for the head.
            assert_eq!(
                draws(fused, device, 2),
                draws(fused, Device::Cpu, 8),
                "{file}"
            );
            let splits = check.same(fused, unfused).and_then(|()| check.split(fused));
            let count = splits.map(|mappings| assert!(mappings.len() >= 3, "{file}"));
            count.err().map(|error| format!("{file}: {error}\n"))
        });
    assert_eq!(String::from_iter(faults), "");
}

#[test]
fn split_equals_unsplit_and_fused_equals_unfused() {
    check(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check(Device::Cuda);
}

#[test]
fn many_more_become_rust() {
    for seed in 0..100 {
        let text = support::random::model(seed);
        shardwright_dsl::check("random.model", |_| Ok(text.clone()))
            .and_then(|model| shardwright_codegen::rust(&model, DEFAULT_RUNTIME))
            .unwrap_or_else(|errors| panic!("seed {seed}: {errors}"));
    }
}
