//! DeepSeek-V3 at random sizes, over random mappings, with drafts and without.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use shardwright::{Boundary, Checkpoint, Mapping};

use super::{assert_same, degrees, edited, options, request, run};

const VOCABULARY: u32 = 29;
const LAYERS: usize = 3;

prop_compose! {
    fn small_deepseek(ranks: usize)(
        (heads, groups, members) in (ranks..8, 1..=3_usize, ranks.max(2)..8),
        (hidden, inner, expert_inner, shared) in (5..30, 6..30, 6..20, 0..3),
        // A norm of one element is a step, which magnifies rounding a thousandfold.
        (q_rank, latent, half_rot) in (prop::option::of(4..12), 4..20, 1..5),
        (nope, value, dense, picks) in (1..12, 1..12, 0..2, 1..=2),
        [tied, bias, normalised] in any::<[bool; 3]>(),
    ) -> Value {
        json!({
            "model_type": "deepseek_v3", "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS,
            "hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads,
            "q_lora_rank": q_rank, "kv_lora_rank": latent, "qk_nope_head_dim": nope,
            "qk_rope_head_dim": 2 * half_rot, "v_head_dim": value, "attention_bias": bias,
            "moe_intermediate_size": expert_inner, "n_routed_experts": groups * members,
            "n_shared_experts": shared, "num_experts_per_tok": picks, "n_group": groups,
            "topk_group": 1, "first_k_dense_replace": dense, "routed_scaling_factor": 1.5,
            "norm_topk_prob": normalised, "tie_word_embeddings": tied,
            "num_nextn_predict_layers": 1,
        })
    }
}

prop_compose! {
    fn mapping(tp: usize)(
        [ep, groups] in prop::array::uniform2(select(Vec::from_iter((1..=tp).filter(|n| tp.is_multiple_of(*n))))),
        shares in prop::option::of(prop::collection::vec(1..=9_usize, tp)),
        pp in 1..=LAYERS,
        pp_boundary in select(&[Boundary::Whole, Boundary::ReduceScatter]),
    ) -> Mapping {
        let mut mapping = Mapping::default();
        (mapping.tp, mapping.pp, mapping.ep, mapping.attention_dp) = (tp, pp, ep, groups);
        (mapping.shares, mapping.pp_boundary) = (shares.unwrap_or_default(), pp_boundary);
        mapping
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::with_cases(48)
    })]

    #[test]
    fn split_equals_unsplit(
        (config, mapping) in (1..=6_usize).prop_flat_map(|tp| (small_deepseek(tp), mapping(tp))),
        prompts in prop::collection::vec(prop::collection::vec(0..VOCABULARY, 1..12), 1..=5),
        (chunk, max_batch, drafts) in (1..16_usize, 1..=5_usize, 0..3_usize),
        logits in prop::array::uniform5(any::<bool>()),
    ) {
        let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
        let mut requests = Vec::from_iter(prompts.into_iter().map(request));
        for (request, logits) in requests.iter_mut().zip(logits).skip(1) {
            request.logits = logits;
        }
        let mut split = options(mapping);
        (split.chunk, split.max_batch, split.drafts) = (chunk, max_batch, drafts);
        assert_same(
            &run(&checkpoint, &split, &requests),
            &run(&checkpoint, &degrees(1, 1), &requests),
        );
    }
}

#[test]
fn a_bias_that_makes_every_score_negative_changes_no_route_and_no_weight() {
    let [usual, lowered] = [0.0, -2.0].map(|shift| {
        let (_folder, checkpoint) = edited("deepseek-v3", |_, tensors| {
            let biases = (tensors.iter_mut()).filter(|(name, _)| name.ends_with("correction_bias"));
            let biases = Vec::from_iter(biases.flat_map(|(_, (_, values))| values));
            assert!(!biases.is_empty());
            biases.into_iter().for_each(|bias| *bias += shift);
        });
        run(&checkpoint, &degrees(1, 1), &[request((0..12).collect())])
    });
    assert_same(&lowered, &usual);
}

#[test]
fn a_rank_whose_experts_get_no_token_joins_every_collective() {
    // A token's 2 picks reach at most 2 of the 4 ranks.
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS,
        "hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "head_dim": 4,
        "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts": 8,
        "num_experts_per_tok": 2,
    });
    let (checkpoint, requests) = (
        Checkpoint::random(&config.to_string()).unwrap(),
        [request(vec![3])],
    );
    let mut split = degrees(4, 1);
    split.mapping.ep = 4;
    assert_same(
        &run(&checkpoint, &split, &requests),
        &run(&checkpoint, &degrees(1, 1), &requests),
    );
}
