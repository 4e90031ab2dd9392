//! Quantised Llamas whose widths fall on the blocks, or miss them, over random mappings.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use shardwright::{Checkpoint, Quantize};

use super::{assert_same, degrees, mapping, options, request, run};

const HEADS: usize = 6;
const LAYERS: usize = 2;

fn schemes() -> Vec<Value> {
    vec![
        Value::Null,
        json!({"quant_algo": "FP8"}),
        json!({"quant_algo": "NVFP4", "exclude_modules": ["*.0.self_attn.v_proj"]}),
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
        json!({"quant_method": "awq", "bits": 4, "group_size": 32}),
        json!({"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": true}),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::with_cases(40)
    })]

    #[test]
    fn split_equals_unsplit(
        scheme in select(schemes()),
        (hidden, inner, head) in (select(&[24, 48, 144]), select(&[40, 80, 272, 384]), select(&[8, 16, 64])),
        mapping in mapping(HEADS, LAYERS),
        chunk in 1..16_usize,
    ) {
        let config = json!({
            "model_type": "llama", "vocab_size": 31, "hidden_size": hidden,
            "intermediate_size": inner, "num_hidden_layers": LAYERS, "head_dim": head,
            "num_attention_heads": HEADS, "num_key_value_heads": 3, "attention_bias": true,
            "quantization_config": scheme,
        });
        let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
        let requests = [request(Vec::from_iter(1..11))];
        let (mut split, mut whole) = (options(mapping), degrees(1, 1));
        let conversion = scheme.is_null().then_some(Quantize::Fp8);
        (split.chunk, split.quantize, whole.quantize) = (chunk, conversion, conversion);
        assert_same(&run(&checkpoint, &split, &requests), &run(&checkpoint, &whole, &requests));
    }
}
