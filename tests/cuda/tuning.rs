//! Tactics. `tune` itself compares each with the default, so a warning is a failure here.

use std::collections::BTreeSet;

use shardwright_runtime::{
    Device, Dtype, Engine, Options, Request, Tuned, Tuning, compile_tactics,
};

use super::packed::{FP8_BLOCKS, NVFP4};
use super::{
    DEVICE, HEADS, MODEL, ODD, TOLERANCES, WHOLE, checkpoint, logits, options, options_on, prompts,
    relative_error, run,
};

const ROUTED: &str = r#""model_type": "test", "hidden_size": 256, "intermediate_size": 128"#;
const RECURRENT: &str = r#""model_type": "recurrent""#;

fn tuned_options(dtype: Dtype) -> Options {
    let mut options = options_on(Device::Cuda, dtype, WHOLE, 1);
    (options.max_batch, options.graph_tokens, options.tuned) = (16, vec![64, 512], true);
    options
}

fn tune(engine: &mut Engine, again: bool) -> Vec<Tuned> {
    let mut tuning = Tuning::default();
    tuning.again = again;
    let tuned = engine.tune(tuning).unwrap();
    assert!(!tuned.is_empty());
    for it in &tuned {
        assert!(it.warnings.is_empty() && it.was_cached != again, "{it:?}");
        assert!(it.microseconds <= it.default_microseconds, "{it:?}");
    }
    tuned
}

#[test]
#[ignore = "needs a GPU"]
fn every_tactic_is_right_and_so_is_a_tuned_model() {
    let _alone = DEVICE.write();
    let batches: &[&[usize]] = &[&[1], &[1; 4], &[1; 16], &[50], &[300, 1, 40]];
    for keys in [ODD, HEADS[2], ROUTED] {
        let on_cpu = options_on(Device::Cpu, Dtype::F32, WHOLE, 1);
        let load = |options| Engine::load(&checkpoint(keys), MODEL, &options).unwrap();
        let expected = logits(&mut load(on_cpu), batches);
        for (dtype, tolerance) in TOLERANCES {
            let measured = tune(&mut load(tuned_options(dtype)), true);
            let mut second = load(tuned_options(dtype));
            for (found, expected) in logits(&mut second, batches).iter().zip(&expected) {
                assert!(
                    relative_error(found, expected) < tolerance,
                    "{dtype}, {keys}"
                );
            }
            assert_eq!(tune(&mut second, false).len(), measured.len());
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_tactic_of_packed_weights_is_right() {
    let _alone = DEVICE.write();
    for format in [FP8_BLOCKS, NVFP4] {
        let checkpoint = checkpoint(&format!("{ROUTED}, {format}"));
        let mut engine = Engine::load(&checkpoint, MODEL, &tuned_options(Dtype::Bf16)).unwrap();
        tune(&mut engine, true);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tuning_leaves_a_running_sequence_alone() {
    let _alone = DEVICE.write();
    for keys in [ODD, RECURRENT] {
        let load = || Engine::load(&checkpoint(keys), MODEL, &tuned_options(Dtype::F32)).unwrap();
        let request = || prompts(&[70]).map(|prompt| Request::new(prompt, 20));
        let expected = run(&mut load(), request()).remove(0).1;
        let (mut engine, mut tokens) = (load(), Vec::new());
        engine.add(request().next().unwrap()).unwrap();
        while !engine.is_idle() {
            tokens.extend(engine.step().unwrap().iter().filter_map(|it| it.token));
            if tokens.len() == 5 {
                tune(&mut engine, true);
            }
        }
        assert_eq!(tokens, expected, "{keys}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    let packed = format!("{ROUTED}, {NVFP4}");
    let cases = [
        (HEADS[2], Dtype::Bf16, 90, 2),
        (ODD, Dtype::F32, 80, 1),
        (ROUTED, Dtype::F16, 90, 3),
        (&packed, Dtype::Bf16, 90, 1),
    ];
    let listed = cases.into_iter().flat_map(|(keys, dtype, sm, tp)| {
        compile_tactics(&checkpoint(keys), MODEL, &options(dtype, tp), sm).unwrap()
    });
    let listed = Vec::from_iter(BTreeSet::from_iter(listed));
    insta::assert_snapshot!("tactics", listed.join("\n"));
}
