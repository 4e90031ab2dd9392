//! The kernels of experts and of latent attention, with a routing that rounding cannot change.

use shardwright_runtime::{Device, Dtype, Engine, Options, Request, compile_kernels};

use super::{DEVICE, MODEL, WHOLE, check, check_split, checkpoint, options, prompts, run};

macro_rules! routed {
    ($($keys:literal),*) => { concat!(r#""model_type": "test""#, $(", ", $keys),*) };
}

const ODD: &str = routed!(
    r#""hidden_size": 45, "intermediate_size": 27, "num_attention_heads": 3, "bias": true"#,
    r#""latent_width": 21, "key_width": 7, "rotary_width": 6, "value_width": 5"#
);
const SMALL: [&str; 4] = [
    routed!(),
    ODD,
    routed!(r#""shared": false, "expert_count": 300, "picks": 9, "num_attention_heads": 20"#),
    routed!(r#""normed": true, "bias": true, "latent_width": 200, "key_width": 40"#),
];
/// One layer of `scripts/shapes/deepseek-16b.json`.
const REAL: &str = routed!(
    r#""hidden_size": 2048, "intermediate_size": 1408, "expert_count": 64, "picks": 6"#,
    r#""latent_width": 512, "key_width": 128, "rotary_width": 64, "value_width": 128"#,
    r#""num_attention_heads": 16, "num_hidden_layers": 1"#
);
/// On Hopper its experts, its matmuls by head and its attention all take wgmma.
const MANY_HEADS: &str = routed!(
    r#""hidden_size": 352, "intermediate_size": 160, "expert_count": 20, "picks": 3, "bias": true"#,
    r#""latent_width": 512, "key_width": 96, "rotary_width": 64, "value_width": 32"#,
    r#""num_attention_heads": 72, "num_hidden_layers": 1"#
);

#[test]
#[ignore = "needs a GPU"]
fn batches_of_tokens_with_many_heads() {
    check(MANY_HEADS, 1, &[&[200, 70], &[3; 12], &[2; 80]]);
    check(MANY_HEADS, 20, &[&[150, 3]]);
}

#[test]
#[ignore = "needs a GPU"]
fn few_tokens_stream_their_experts_and_absorb_the_latent() {
    for keys in SMALL {
        check(keys, 1, &[&[150], &[70, 3, 20], &[2; 40]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn many_tokens_take_grouped_matmuls_and_flash_attention() {
    for keys in SMALL {
        check(keys, 333, &[&[600, 1, 129, 17], &[5]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_at_the_shape_of_a_real_model() {
    // A step of one token, one of 32 sequences, and two prefills.
    check(REAL, WHOLE, &[&[1], &[1; 32], &[70], &[2048]]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_mix_joins_the_all_reduce_between_streams() {
    let _alone = DEVICE.write();
    for keys in [SMALL[0], ODD] {
        check_split(keys, 40, &[&[1], &[2; 3], &[70, 3]], 3);
    }
}

/// The logits and the tokens of a few prompts.
fn generate(dtype: Dtype, choose: impl FnOnce(&mut Options)) -> Vec<(Vec<f32>, Vec<u32>)> {
    let mut options = support::options();
    (options.device, options.dtype) = (Some(Device::Cuda), Some(dtype));
    options.cache_tokens = Some(8192);
    choose(&mut options);
    let requests = prompts(&[300, 5, 61]).map(|prompt| {
        let mut request = Request::new(prompt, 12);
        request.logits = true;
        request
    });
    run(
        &mut Engine::load(&checkpoint(SMALL[0]), MODEL, &options).unwrap(),
        requests,
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_stream_changes_no_bit() {
    let _shared = DEVICE.read();
    let [with, without] = [true, false].map(|on| generate(Dtype::Bf16, |it| it.overlap = on));
    assert!(with == without);
}

#[test]
#[ignore = "needs a GPU"]
fn drafts_change_no_token() {
    let _shared = DEVICE.read();
    let [with, without] = [3, 0].map(|drafts| {
        let outcomes = generate(Dtype::F32, |it| it.drafts = drafts).into_iter();
        Vec::from_iter(outcomes.map(|(_, tokens)| tokens))
    });
    assert_eq!(with, without);
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    for (keys, dtype, sm, tp) in [
        (ODD, Dtype::F32, 90, 1),
        (ODD, Dtype::F16, 80, 3),
        (REAL, Dtype::Bf16, 80, 1),
        // As `verify` runs it, in 99 KB of shared memory.
        (REAL, Dtype::F32, 89, 1),
        (MANY_HEADS, Dtype::Bf16, 90, 2),
    ] {
        let names = compile_kernels(&checkpoint(keys), MODEL, &options(dtype, tp), sm).unwrap();
        let attention = if keys == MANY_HEADS {
            "hopper_mla"
        } else {
            "mla"
        };
        for name in [
            "dispatch",
            "grouped_gemv",
            "grouped_gemm",
            attention,
            "mla_merge",
        ] {
            assert!(names.contains(&name), "{name} with {keys}");
        }
    }
}
