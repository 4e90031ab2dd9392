//! Matmuls by 4-bit weights.

use shardwright_runtime::{Dtype, compile_kernels};

use crate::packed::{DENSE, LLAMA_8B, NVFP4, ROUTED, check_expert_matmuls, check_matmul};
use crate::{MODEL, WHOLE, check, checkpoint, options};

const SYMMETRIC: &str = r#""quantization_config": {"quant_method": "gptq", "bits": 4}"#;
const AWQ: &str = r#""quantization_config": {"quant_method": "awq", "group_size": 32}"#;
const ACT_ORDER: &str = r#""quantization_config": {"quant_method": "gptq", "group_size": 64, "sym": false, "desc_act": true}"#;
/// Only experts have it.
const MXFP4: &str = r#""quantization_config": {"quant_method": "mxfp4"}"#;
/// Its activation can be the epilogue of no 4-bit matmul.
const ODD: &str = r#""hidden_size": 45, "inner_size": 173, "bias": true"#;

fn check_llama(format: &str) {
    for shape in LLAMA_8B {
        check_matmul(format, shape, &[1, 16, 64, 256, 2048], |_| ());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_llama_8b_in_int4() {
    check_llama(SYMMETRIC);
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_llama_8b_in_nvfp4() {
    check_llama(NVFP4);
}

#[test]
#[ignore = "needs a GPU"]
fn matmuls_of_odd_shapes() {
    for format in [SYMMETRIC, AWQ, ACT_ORDER] {
        for shape in [[1168, 203], [2883, 400]] {
            check_matmul(
                &format!(r#""bias": true, {format}"#),
                shape,
                &[1, 7, 20, 131],
                |_| (),
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_matmul_of_an_expert_of_gpt_oss() {
    check_expert_matmuls(MXFP4, &[[2880, 5760], [2880, 2880]]);
}

#[test]
#[ignore = "needs a GPU"]
fn dense_layers_keep_their_prologues_and_epilogues() {
    for (keys, format) in [(DENSE, SYMMETRIC), (DENSE, ACT_ORDER), (ODD, AWQ)] {
        check(
            &format!("{keys}, {format}"),
            WHOLE,
            &[&[1], &[5], &[20], &[150]],
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn experts_keep_their_epilogues() {
    for format in [MXFP4, ACT_ORDER] {
        check(
            &format!("{ROUTED}, {format}"),
            WHOLE,
            &[&[1], &[20], &[300]],
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    for (keys, format, dtype, sm) in [
        (DENSE, SYMMETRIC, Dtype::F16, 90),
        (DENSE, AWQ, Dtype::F32, 80),
        (ROUTED, MXFP4, Dtype::Bf16, 90),
        (ROUTED, ACT_ORDER, Dtype::Bf16, 80),
    ] {
        let checkpoint = checkpoint(&format!("{keys}, {format}"));
        let names = compile_kernels(&checkpoint, MODEL, &options(dtype, 1), sm).unwrap();
        assert!(names.contains(&"mixed_gemm") && names.contains(&"gemv"));
        assert_eq!(names.contains(&"permute"), format == ACT_ORDER);
    }
}
