//! The kernels of convolutions and scans, with memories that outlast a chunk.

use shardwright_runtime::{Device, Dtype, Engine, Request, compile_kernels};

use super::{DEVICE, MODEL, WHOLE, check, check_split, checkpoint, options, prompts, run};

macro_rules! recurrent {
    ($($keys:literal),*) => { concat!(r#""model_type": "recurrent""#, $(", ", $keys),*) };
}

const ODD: &str = recurrent!(
    r#""hidden_size": 45, "group_count": 3, "group_size": 5, "head_width": 9, "state_size": 11"#,
    r#""taps": 5, "bias": false"#
);
const APART: &str = recurrent!(
    r#""group_count": 1, "group_size": 77, "head_width": 1, "decays_apart": true, "normed": false"#
);
const HYBRID: &str = recurrent!(r#""attends": true"#);
const LOW_RANK: &str =
    recurrent!(r#""group_count": 1, "group_size": 77, "head_width": 1, "dt_rank": 40"#);
const SMALL: [&str; 10] = [
    LOW_RANK,
    recurrent!(r#""state_size": 40, "dt_rank": 264, "bias": false"#),
    ODD,
    APART,
    HYBRID,
    recurrent!(r#""head_width": 80, "state_size": 256, "taps": 16"#),
    recurrent!(r#""group_count": 1, "group_size": 43, "head_width": 24, "state_size": 128"#),
    recurrent!(r#""head_width": 3, "state_size": 1, "taps": 1"#),
    recurrent!(r#""state_size": 40, "decays_apart": true"#),
    recurrent!(r#""group_size": 24, "head_width": 1, "state_size": 16, "decays_apart": true"#),
];
/// One layer of `scripts/shapes/mamba2-2.7b.json`.
const REAL: &str = recurrent!(
    r#""hidden_size": 2560, "group_count": 1, "group_size": 80, "head_width": 64"#,
    r#""state_size": 128, "num_hidden_layers": 1"#
);

#[test]
#[ignore = "needs a GPU"]
fn one_token_at_a_time() {
    for keys in SMALL {
        check(keys, 1, &[&[150], &[70, 3, 20], &[2; 40]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ragged_and_continued_sequences() {
    for keys in SMALL {
        check(keys, 333, &[&[600, 1, 129, 17], &[5]]);
        check(keys, 2, &[&[21, 4]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_at_the_shape_of_a_real_model() {
    check(REAL, WHOLE, &[&[1], &[1; 32], &[2048]]);
    check(REAL, 1, &[&[20]]);
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_share_a_group() {
    let _alone = DEVICE.write();
    for (keys, tp) in [(ODD, 4), (APART, 3)] {
        check_split(keys, 40, &[&[1], &[2; 3], &[70, 3]], tp);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn filler_rows_leave_the_state_of_a_waiting_sequence_alone() {
    let _shared = DEVICE.read();
    let [cpu, gpu] = [Device::Cpu, Device::Cuda].map(|device| {
        // With five pages, sequences wait or start again while three run in a graph for four.
        let mut options = support::options();
        (options.device, options.cache_tokens) = (Some(device), Some(5 * 64));
        let mut engine = Engine::load(&checkpoint(HYBRID), MODEL, &options).unwrap();
        let requests = prompts(&[60, 50, 40, 30, 20]).map(|prompt| Request::new(prompt, 40));
        run(&mut engine, requests)
    });
    assert_eq!(gpu, cpu);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    for (keys, dtype, sm, tp, prefill) in [
        (ODD, Dtype::F32, 90, 1, "chunked_scan"),
        (APART, Dtype::F16, 80, 3, "scan"),
        (LOW_RANK, Dtype::Bf16, 90, 1, "scan"),
        (REAL, Dtype::Bf16, 80, 3, "chunked_scan"),
        (REAL, Dtype::Bf16, 90, 1, "chunked_scan"),
    ] {
        let names = compile_kernels(&checkpoint(keys), MODEL, &options(dtype, tp), sm).unwrap();
        for name in ["causal_conv", "scan_update", prefill] {
            assert!(names.contains(&name), "{name} with {keys}");
        }
    }
}
