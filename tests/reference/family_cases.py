"""The cases of the architectures that are built from the shared parts. Their widths are odd."""

from typing import Any

from cases import CASES, FULL, SLIDING, Case, Variant

TINY = dict(
    vocab_size=67,
    hidden_size=34,
    intermediate_size=27,
    num_hidden_layers=4,
    num_attention_heads=4,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=None,
    max_position_embeddings=512,
)
GQA = dict(TINY, num_key_value_heads=2, head_dim=8)
MLA = dict(
    TINY,
    num_key_value_heads=4,
    q_lora_rank=12,
    kv_lora_rank=16,
    qk_nope_head_dim=8,
    qk_rope_head_dim=8,
    v_head_dim=10,
    rope_scaling=dict(
        type="yarn", factor=8, mscale=0.7, mscale_all_dim=0.9, original_max_position_embeddings=64
    ),
)
ROUTED = dict(
    moe_intermediate_size=11, n_routed_experts=6, num_experts_per_tok=2, routed_scaling_factor=1.5
)
DELTA = dict(
    GQA,
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    full_attention_interval=3,
)
GATED = dict(
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=11,
    shared_expert_intermediate_size=13,
)
GEMMA4 = dict(
    GQA,
    sliding_window=21,
    global_head_dim=16,
    layer_types=[SLIDING, FULL, SLIDING, FULL],
    final_logit_softcapping=3.0,
    vocab_size_per_layer_input=67,
)
NEMOTRON = dict(
    GQA,
    **ROUTED,
    hybrid_override_pattern="ME*E",
    mamba_num_heads=4,
    mamba_head_dim=6,
    ssm_state_size=8,
    n_groups=2,
    moe_shared_expert_intermediate_size=13,
    chunk_size=16,
)
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.2, 2.0], long_factor=[1.1, 3.0, 9.0])
# For cases where one changed route would otherwise outweigh the rounding of bfloat16.
SMALL_EXPERTS = [(r"\.experts\.\d+\.(down_proj|w2)", 0.0, 0.008)]


def case(
    model: str,
    exercises: str,
    config: dict[str, Any],
    variants: dict[str, dict[str, Any]],
    **more: Any,
) -> Case:
    """Its prompt crosses a page of the cache."""
    changed = {name: Variant(keys) for name, keys in variants.items()}
    return Case(model, model, exercises, config, tokens=67, variants=changed, **more)


ALL_CASES = CASES | {
    "bloom": case(
        "bloom",
        "ALiBi with 5 heads",
        dict(
            vocab_size=67,
            hidden_size=30,
            n_layer=4,
            n_head=5,
            tie_word_embeddings=False,
            bos_token_id=1,
            eos_token_id=2,
        ),
        dict(normed_residual=dict(apply_residual_connection_post_layernorm=True)),
    ),
    "deepseek-v2": case(
        "deepseek_v2",
        "softmax routing within the best groups, YaRN, two shared experts",
        dict(
            MLA,
            **ROUTED,
            hidden_size=36,
            first_k_dense_replace=1,
            topk_method="group_limited_greedy",
            n_group=3,
            topk_group=1,
        ),
        dict(greedy=dict(topk_method="greedy")),
        verbatim=True,
    ),
    "deepseek-v32": case(
        "deepseek_v32",
        "an indexer that keeps 23 keys",
        dict(
            MLA,
            **ROUTED,
            first_k_dense_replace=2,
            n_group=2,
            topk_group=1,
            index_topk=23,
            index_n_heads=18,
            index_head_dim=10,
        ),
        dict(dense=dict(index_topk=2048)),
    ),
    "gemma2": case(
        "gemma2",
        "soft caps on scores and logits, alternating windows, a scale apart from the head's width",
        dict(
            GQA,
            hidden_size=36,
            sliding_window=21,
            query_pre_attn_scalar=5,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
        ),
        dict(
            uncapped=dict(attn_logit_softcapping=None), all_sliding=dict(layer_types=[SLIDING] * 4)
        ),
        verbatim=True,
    ),
    "gemma3": case(
        "gemma3_text",
        "RoPE for each type of layer, as transformers 5 spells it",
        dict(
            GQA,
            hidden_size=36,
            sliding_window=21,
            query_pre_attn_scalar=5,
            sliding_window_pattern=2,
            rope_theta=500.0,
            rope_local_base_freq=50.0,
            rope_scaling=dict(rope_type="linear", factor=4.0),
        ),
        dict(
            capped=dict(final_logit_softcapping=3.0),
            older=dict(
                rope_parameters=None,
                rope_theta=90.0,
                rope_scaling=dict(rope_type="linear", factor=2.0),
            ),
        ),
    ),
    "gemma4": case(
        "gemma4_text",
        "per-layer inputs, layers that share a cache, proportional RoPE",
        dict(
            GEMMA4, hidden_size_per_layer_input=6, num_kv_shared_layers=2, use_double_wide_mlp=True
        ),
        dict(narrower=dict(sliding_window=5)),
    ),
    "gemma4-moe": case(
        "gemma4_text",
        "experts beside an MLP, keys that serve as values, `per_layer_config`",
        dict(
            GEMMA4,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=9,
        ),
        dict(three=dict(top_k_experts=3)),
    ),
    "glm4-moe": case(
        "glm4_moe",
        "partial RoPE, biases and norms on q and k",
        dict(GQA, **ROUTED, attention_bias=True, use_qk_norm=True, n_group=2, topk_group=1),
        dict(plain=dict(norm_topk_prob=False)),
    ),
    "gpt-oss": case(
        "gpt_oss",
        "sinks, interleaved and clamped experts",
        dict(
            GQA,
            intermediate_size=11,
            num_local_experts=4,
            num_experts_per_tok=2,
            sliding_window=21,
            swiglu_limit=1.5,
            max_position_embeddings=131072,
        ),
        dict(steeper=dict(swiglu_alpha=3.0)),
        # Small experts, and biases that still matter in them.
        distributions=[
            (r"experts\.down_proj$", 0.0, 0.03),
            (r"gate_up_proj_bias", 0.0, 1.0),
            (r"router\.bias", 0.0, 0.5),
        ],
    ),
    "llama4": case(
        "llama4_text",
        "chunks of 24, a layer without RoPE, dense layers between experts",
        dict(
            GQA,
            intermediate_size=11,
            intermediate_size_mlp=27,
            num_local_experts=4,
            interleave_moe_layer_step=2,
            attention_chunk_size=24,
            floor_scale=7,
            attn_scale=0.4,
        ),
        dict(untuned=dict(attn_temperature_tuning=False), unnormed=dict(use_qk_norm=False)),
    ),
    "minimax-m2": case(
        "minimax_m2",
        "norms across all heads, `rotary_dim`",
        dict(
            GQA,
            intermediate_size=11,
            num_local_experts=4,
            num_experts_per_tok=2,
            rotary_dim=4,
            rope_theta=500.0,
        ),
        dict(wider=dict(rotary_dim=6)),
        verbatim=True,
    ),
    "ministral3": case(
        "ministral3",
        "queries that grow with their position",
        dict(
            GQA,
            rope_parameters=dict(
                rope_type="yarn",
                rope_theta=500.0,
                factor=32.0,
                original_max_position_embeddings=16,
                mscale=1.0,
                mscale_all_dim=1.0,
                llama_4_scaling_beta=0.3,
            ),
        ),
        dict(sliding=dict(sliding_window=21)),
    ),
    "mixtral": case(
        "mixtral",
        "experts under the names w1, w2 and w3",
        dict(GQA, intermediate_size=11, num_local_experts=4),
        dict(sliding=dict(sliding_window=21)),
        distributions=SMALL_EXPERTS,
    ),
    "nemotron-h-moe": case(
        "nemotron_h",
        "experts without a gate",
        NEMOTRON,
        dict(plain=dict(norm_topk_prob=False)),
    ),
    "nemotron-h-latent": case(
        "nemotron_h",
        "experts in a narrower space",
        dict(NEMOTRON, moe_latent_size=14),
        dict(grouped=dict(n_group=2)),
        verbatim=True,
        distributions=SMALL_EXPERTS,
    ),
    "phi3": case(
        "phi3",
        "LongRoPE on part of a head",
        dict(
            TINY,
            hidden_size=32,
            num_key_value_heads=2,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=64,
            rope_scaling=LONGROPE,
        ),
        dict(short=dict(original_max_position_embeddings=67), sliding=dict(sliding_window=21)),
        verbatim=True,
    ),
    "qwen3-next": case(
        "qwen3_next",
        "the gated delta rule, stored by key head; a dense layer among the experts",
        dict(DELTA, **GATED, mlp_only_layers=[1]),
        dict(plain=dict(norm_topk_prob=False)),
        verbatim=True,
        # Here the delta rule's layers, and not the routes, magnify the rounding.
        distributions=[(r"linear_attn\.out_proj", 0.0, 0.03)],
    ),
    "qwen3.5": case(
        "qwen3_5_text",
        "the gated delta rule with odd widths and 3 taps",
        dict(DELTA, linear_key_head_dim=7, linear_value_head_dim=5, linear_conv_kernel_dim=3),
        dict(coarse=dict(rms_norm_eps=1e-3)),
    ),
    "qwen3.5-moe": case(
        "qwen3_5_moe_text",
        "the gated delta rule, a gated shared expert",
        dict(DELTA, **GATED, linear_key_head_dim=16),
        dict(three=dict(num_experts_per_tok=3)),
    ),
    "smollm3": case(
        "smollm3",
        "layers without RoPE",
        dict(GQA, no_rope_layer_interval=2, rope_theta=500.0),
        dict(
            sliding=dict(use_sliding_window=True, sliding_window=21),
            listed=dict(no_rope_layers=[0, 1, 1, 1]),
        ),
        verbatim=True,
    ),
}
