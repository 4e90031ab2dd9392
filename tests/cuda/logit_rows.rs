//! Prompts whose logits nobody asks for, so that the last layer ends on one row of each, or on none.

use shardwright_runtime::{Device, Dtype, Engine, QuantizeActivations, Request};

use super::packed::STATIC_FP8;
use super::{
    DEVICE, MODEL, ODD, TILED, TOLERANCES, WHOLE, checkpoint, logits, options_on, prompts, run,
};

/// One row streams its weights, and twelve do not.
const BATCHES: [&[usize]; 2] = [&[21], &[5; 12]];

/// Each first token is the CPU's, or one whose logit is within rounding of it.
fn check(keys: &str, chunk: usize, tp: usize) {
    let load = |device, dtype, chunk| {
        let mut options = options_on(device, dtype, chunk, tp);
        options.quantize_activations = QuantizeActivations::Never;
        Engine::load(&checkpoint(keys), MODEL, &options).unwrap()
    };
    let mut rows = logits(&mut load(Device::Cpu, Dtype::F32, WHOLE), &BATCHES).into_iter();
    let lengths = BATCHES.concat().into_iter();
    let expected = Vec::from_iter(lengths.map(|length| rows.nth(length - 1).unwrap()));
    for (dtype, tolerance) in TOLERANCES {
        let mut engine = load(Device::Cuda, dtype, chunk);
        let drawn = BATCHES.map(|lengths| {
            let requests = prompts(lengths).map(|prompt| Request::new(prompt, 1));
            run(&mut engine, requests)
        });
        for ((_, tokens), row) in drawn.concat().iter().zip(&expected) {
            let top = row.iter().copied().fold(f32::MIN, f32::max);
            let shortfall = f64::from((top - row[tokens[0] as usize]) / top);
            assert!(shortfall < tolerance, "{dtype}: {shortfall} with {keys}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn first_tokens_of_each_kind_of_layer() {
    let _shared = DEVICE.read();
    let recurrent = r#""model_type": "recurrent""#;
    let packed = format!(r#""hidden_size": 128, "inner_size": 256, {STATIC_FP8}"#);
    for (keys, chunk) in [
        (ODD, 1),
        (ODD, 16),
        (TILED, WHOLE),
        (&packed, 16),
        (recurrent, 1),
        (recurrent, 16),
        (r#""model_type": "test""#, 16),
    ] {
        check(keys, chunk, 1);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn first_tokens_between_streams() {
    let _alone = DEVICE.write();
    check(ODD, 16, 3);
}
