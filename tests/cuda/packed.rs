//! Matmuls by packed weights, and attention over an FP8 cache.

use shardwright_runtime::QuantizeActivations::{Always, Auto};
use shardwright_runtime::{
    Architecture, Denoiser, Denoising, Device, Dtype, Engine, Options, Quantize,
    QuantizeActivations, compile_kernels,
};

use crate::{
    DEVICE, HEADS, MODEL, ODD, WHOLE, check, checkpoint, logits, options, options_on,
    relative_error,
};

mod matmul {
    shardwright::include_model!("../models/matmul.model");
}

mod expert_matmul {
    shardwright::include_model!("../models/expert_matmul.model");
}

const MATMULS: &[&Architecture] = &[&matmul::ARCHITECTURE, &expert_matmul::ARCHITECTURE];

pub const STATIC_FP8: &str = r#""quantization_config": {"quant_algo": "FP8"}"#;
pub const DYNAMIC_FP8: &str = r#""quantization_config": {"quant_method": "fp8"}"#;
pub const FP8_BLOCKS: &str =
    r#""quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}"#;
pub const NVFP4: &str = r#""quantization_config": {"quant_algo": "NVFP4"}"#;
pub const FORMATS: [&str; 4] = [STATIC_FP8, DYNAMIC_FP8, FP8_BLOCKS, NVFP4];

/// No width is a whole number of blocks or of cache lines.
pub const DENSE: &str = r#""hidden_size": 1168, "inner_size": 208, "bias": true"#;
pub const ROUTED: &str =
    r#""model_type": "test", "hidden_size": 272, "intermediate_size": 144, "bias": true"#;

/// The depth and the width of each matmul.
pub const LLAMA_8B: [[usize; 2]; 4] = [[4096, 6144], [4096, 4096], [4096, 28672], [14336, 4096]];
const FLUX: [[usize; 2]; 4] = [[3072, 9216], [3072, 3072], [3072, 12288], [12288, 3072]];

/// Each element is within one step of bf16, at its own size or else at the usual one.
fn assert_within_rounding(found: &[f32], expected: &[f32], case: &str) {
    let squares: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let usual = (squares / expected.len() as f64).sqrt() as f32;
    let steps = |(a, b): (&f32, &f32)| (a - b).abs() / a.abs().max(b.abs()).max(usual) * 128.0;
    let worst = found
        .iter()
        .zip(expected)
        .map(steps)
        .max_by(f32::total_cmp)
        .unwrap();
    println!(
        "{worst:.2} steps, error {:.1e}: {case}",
        relative_error(found, expected)
    );
    assert!(
        found.len() == expected.len() && usual > 0.1 && worst <= 1.0,
        "{worst} steps: {case}"
    );
}

pub fn check_matmul(
    keys: &str,
    [depth, width]: [usize; 2],
    tokens: &[usize],
    choose: impl Fn(&mut Options),
) {
    let _shared = DEVICE.read();
    let keys = format!(r#""model_type": "matmul", "depth": {depth}, "width": {width}, {keys}"#);
    let [mut gpu, mut cpu] = [Device::Cuda, Device::Cpu].map(|device| {
        let mut options = options_on(device, Dtype::Bf16, WHOLE, 1);
        choose(&mut options);
        Denoiser::load(&checkpoint(&keys), MATMULS, &options).unwrap()
    });
    for &tokens in tokens {
        let trial = cpu.trial(&Denoising::new(1, 16, 16), 1, tokens).unwrap();
        let [found, expected] = [&mut gpu, &mut cpu].map(|model| model.run_trial(&trial).unwrap());
        assert_within_rounding(&found, &expected, &format!("{tokens} tokens, {keys}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_llama_8b_in_fp8() {
    for shape in LLAMA_8B {
        check_matmul(STATIC_FP8, shape, &[1, 32, 2048], |_| ());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_llama_8b_in_fp8_blocks() {
    for shape in LLAMA_8B {
        check_matmul(FP8_BLOCKS, shape, &[1, 32, 2048], |_| ());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_llama_8b_and_flux_converted() {
    let convert = |options: &mut Options| options.quantize = Some(Quantize::Fp8);
    for shape in LLAMA_8B {
        check_matmul(r#""bias": false"#, shape, &[1, 32, 2048], convert);
    }
    for shape in FLUX {
        check_matmul(r#""bias": true"#, shape, &[512, 4096, 4608], convert);
    }
    for modulation in [[3072, 18432], [3072, 9216]] {
        check_matmul(r#""bias": true"#, modulation, &[1], convert);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn matmuls_of_odd_shapes() {
    for (format, when) in FORMATS
        .into_iter()
        .flat_map(|format| [(format, Auto), (format, Always)])
    {
        let keys = format!(r#""bias": true, {format}"#);
        for shape in [[1168, 203], [256, 400]] {
            check_matmul(&keys, shape, &[1, 7, 20, 131, 132], |options| {
                options.quantize_activations = when
            });
        }
    }
}

pub fn check_expert_matmuls(format: &str, shapes: &[[usize; 2]]) {
    let _shared = DEVICE.read();
    for [depth, width] in shapes {
        let keys = format!(
            r#""model_type": "expert_matmul", "depth": {depth}, "width": {width}, "expert_count": 4, {format}"#
        );
        let [found, expected] = [Device::Cuda, Device::Cpu].map(|device| {
            let options = options_on(device, Dtype::Bf16, WHOLE, 1);
            let mut engine = Engine::load(&checkpoint(&keys), MATMULS, &options).unwrap();
            logits(&mut engine, &[&[1], &[8], &[40], &[150], &[1024]]).concat()
        });
        assert_within_rounding(&found, &expected, &keys);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_an_expert_of_deepseek_v3() {
    for format in [STATIC_FP8, FP8_BLOCKS, NVFP4] {
        check_expert_matmuls(format, &[[7168, 4096], [2048, 7168]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_an_expert_of_qwen3_30b() {
    check_expert_matmuls(FP8_BLOCKS, &[[2048, 1536], [768, 2048]]);
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_the_layers_around_those_experts() {
    let deepseek_v3 = [
        [7168, 2112],
        [1536, 24576],
        [16384, 7168],
        [7168, 4096],
        [2048, 7168],
    ];
    let qwen3_30b = [[2048, 5120], [4096, 2048]];
    for shape in deepseek_v3.into_iter().chain(qwen3_30b) {
        check_matmul(FP8_BLOCKS, shape, &[1, 16], |_| ());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn packed_dense_layers_keep_their_prologues_and_epilogues() {
    for format in [STATIC_FP8, FP8_BLOCKS, NVFP4] {
        check(&format!("{DENSE}, {format}"), WHOLE, &[&[1], &[20], &[150]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn packed_experts_keep_their_epilogues() {
    for format in [STATIC_FP8, FP8_BLOCKS, NVFP4] {
        check(&format!("{ROUTED}, {format}"), WHOLE, &[&[1], &[300]]);
    }
}

/// Coarse rounding makes any difference grow, so each device is compared with the unrounded result.
fn assert_loses_what_the_cpu_loses(
    keys: &str,
    dtype: Dtype,
    chunk: usize,
    choose: impl Fn(&mut Options),
) {
    let _shared = DEVICE.read();
    let run = |options: Options| {
        logits(
            &mut Engine::load(&checkpoint(keys), MODEL, &options).unwrap(),
            &[&[140, 33]],
        )
        .concat()
    };
    let exact = run(options_on(Device::Cpu, Dtype::F32, WHOLE, 1));
    let [gpu, cpu] = [(Device::Cuda, chunk), (Device::Cpu, WHOLE)].map(|(device, chunk)| {
        let mut options = options_on(device, dtype, chunk, 1);
        choose(&mut options);
        relative_error(&run(options), &exact)
    });
    assert!(
        (0.85..1.15).contains(&(gpu / cpu)),
        "{gpu:.2e} against {cpu:.2e}: {dtype}, chunk {chunk}, {keys}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn quantised_inputs_in_whole_models() {
    for (format, dtype) in
        FORMATS
            .into_iter()
            .zip([Dtype::Bf16, Dtype::F16, Dtype::Bf16, Dtype::Bf16])
    {
        for keys in [DENSE, ROUTED] {
            assert_loses_what_the_cpu_loses(
                &format!("{keys}, {format}"),
                dtype,
                WHOLE,
                |options| options.quantize_activations = Always,
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_over_an_fp8_cache() {
    for keys in [ODD, HEADS[4], ROUTED] {
        for (dtype, chunk) in [
            (Dtype::F32, 1),
            (Dtype::Bf16, 1),
            (Dtype::Bf16, 100),
            (Dtype::F16, 100),
        ] {
            assert_loses_what_the_cpu_loses(keys, dtype, chunk, |options| {
                options.kv_dtype = Some(Quantize::Fp8)
            });
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_hoppers_fp8_tensor_cores() {
    let wide = r#""hidden_size": 4096, "inner_size": 14336, "head_width": 128, "kv_heads": 8, "group_size": 4"#;
    for (format, kv_dtype) in [(DYNAMIC_FP8, Some(Quantize::Fp8)), (FP8_BLOCKS, None)] {
        let mut options = options(Dtype::Bf16, 1);
        options.kv_dtype = kv_dtype;
        let names = compile_kernels(
            &checkpoint(&format!("{wide}, {format}")),
            MODEL,
            &options,
            90,
        )
        .unwrap();
        assert!(names.contains(&"hopper_gemm") && names.contains(&"batch_decode"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    let cases: [(_, _, _, _, QuantizeActivations); 6] = [
        (DENSE, NVFP4, Dtype::Bf16, 90, Always),
        (DENSE, DYNAMIC_FP8, Dtype::F16, 80, Always),
        (DENSE, FP8_BLOCKS, Dtype::F32, 80, Auto),
        (ROUTED, FP8_BLOCKS, Dtype::Bf16, 90, Auto),
        (ROUTED, STATIC_FP8, Dtype::F16, 90, Auto),
        (ROUTED, NVFP4, Dtype::F16, 80, Auto),
    ];
    for (keys, format, dtype, sm, when) in cases {
        let mut options = options(dtype, 1);
        (options.quantize_activations, options.kv_dtype) = (when, Some(Quantize::Fp8));
        let names = compile_kernels(
            &checkpoint(&format!("{keys}, {format}")),
            MODEL,
            &options,
            sm,
        )
        .unwrap();
        assert!(names.contains(&if format == NVFP4 {
            "mixed_gemm"
        } else {
            "grouped_gemm"
        }));
        assert_eq!(names.contains(&"quantize"), when == Always || sm == 90);
    }
}
