"""The cases: which models, of what sizes, stored how."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Variant:
    """The case's weights under another config.json."""

    keys: dict[str, Any] = field(default_factory=dict)
    without: list[str] = field(default_factory=list)
    # It spells the same model, so the logits must not change. Otherwise they must.
    same: bool = False


@dataclass
class Case:
    family: str
    model: str
    exercises: str
    config: dict[str, Any]
    tokens: int
    # config.json holds `config` as it is spelled here, not as transformers 5 rewrites it.
    verbatim: bool = False
    shard_size: str = "1GB"
    variants: dict[str, Variant] = field(default_factory=dict)
    # cases.json lists only the architectures that are built in.
    shipped: bool = True
    # One tensor holds a layer of all the experts, as transformers keeps them in memory.
    stacked: bool = False
    # The checkpoint holds a multi-token-prediction layer.
    drafts: bool = False
    # These go before the `DISTRIBUTIONS` that all cases share.
    distributions: list[tuple[str, float, float]] = field(default_factory=list)


DECODER = dict(
    hidden_act="silu",
    attention_bias=False,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
)

DEEPSEEK = dict(
    DECODER, rms_norm_eps=1e-6, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1
)
DEEPSEEK_V3 = dict(
    DEEPSEEK,
    vocab_size=256,
    hidden_size=128,
    intermediate_size=192,
    moe_intermediate_size=32,
    num_hidden_layers=4,
    first_k_dense_replace=1,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=48,
    kv_lora_rank=32,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=32,
    n_routed_experts=16,
    n_shared_experts=1,
    n_group=4,
    topk_group=2,
    num_experts_per_tok=4,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=0,
    max_position_embeddings=10240,
    rope_theta=10000,
    rope_scaling=dict(
        type="yarn",
        factor=40,
        beta_fast=32,
        beta_slow=1,
        mscale=1.0,
        mscale_all_dim=1.0,
        original_max_position_embeddings=256,
    ),
)

MAMBA = dict(
    hidden_act="silu",
    layer_norm_epsilon=1e-5,
    residual_in_fp32=True,
    use_bias=False,
    use_conv_bias=True,
    expand=2,
    conv_kernel=4,
    bos_token_id=0,
    eos_token_id=0,
    pad_token_id=0,
)

SMALL = dict(vocab_size=131, num_hidden_layers=5, bos_token_id=1, eos_token_id=2)
FULL, SLIDING = "full_attention", "sliding_attention"

CASES = {
    "llama": Case(
        family="llama",
        model="llama",
        exercises="GQA, llama3 rope scaling with kept, blended and slowed frequencies, untied head",
        config=dict(
            DECODER,
            vocab_size=256,
            hidden_size=256,
            intermediate_size=192,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
            mlp_bias=False,
            rms_norm_eps=1e-5,
            max_position_embeddings=512,
            rope_theta=5000.0,
            rope_scaling=dict(
                rope_type="llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=64,
            ),
        ),
        tokens=53,
        verbatim=True,
    ),
    "llama-uneven": Case(
        family="llama",
        model="llama",
        exercises="9 heads over 3 kv heads, odd widths, tied head, attention and MLP biases, "
        "several files",
        config=dict(
            DECODER,
            vocab_size=251,
            hidden_size=144,
            intermediate_size=173,
            num_hidden_layers=5,
            num_attention_heads=9,
            num_key_value_heads=3,
            attention_bias=True,
            mlp_bias=True,
            rms_norm_eps=1e-6,
            tie_word_embeddings=True,
            max_position_embeddings=512,
            rope_theta=20000.0,
        ),
        tokens=41,
        shard_size="500KB",
    ),
    "mistral": Case(
        family="mistral",
        model="mistral",
        exercises="a window on every layer that crosses a page, head_dim apart from hidden_size",
        config=dict(
            SMALL,
            hidden_size=47,
            intermediate_size=61,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=10,
            sliding_window=19,
            rms_norm_eps=1e-5,
            rope_theta=3000.0,
        ),
        tokens=59,
        verbatim=True,
        variants={
            "null window": Variant(dict(sliding_window=None)),
            "layer_types": Variant(dict(layer_types=[FULL, SLIDING, SLIDING, FULL, SLIDING])),
            "default eps": Variant(without=["rms_norm_eps"]),
            "relu": Variant(dict(hidden_act="relu")),
        },
    ),
    "qwen2": Case(
        family="qwen2",
        model="qwen2",
        exercises="q, k and v biases, windows by max_window_layers, 7 heads over 1, a tied head",
        config=dict(
            SMALL,
            hidden_size=56,
            intermediate_size=67,
            num_attention_heads=7,
            num_key_value_heads=1,
            use_sliding_window=True,
            sliding_window=7,
            max_window_layers=2,
            tie_word_embeddings=True,
            rope_theta=2000.0,
        ),
        tokens=23,
        verbatim=True,
        variants={
            "window off": Variant(without=["use_sliding_window"]),
            "null window": Variant(dict(sliding_window=None)),
            "default max_window_layers": Variant(without=["max_window_layers"]),
            "swish": Variant(dict(hidden_act="swish"), same=True),
            "partial_rotary_factor": Variant(dict(partial_rotary_factor=0.5), same=True),
        },
    ),
    "qwen3": Case(
        family="qwen3",
        model="qwen3",
        exercises="q and k norms, windows by layer_types, attention biases, 14 heads over 7",
        config=dict(
            SMALL,
            hidden_size=43,
            intermediate_size=59,
            num_attention_heads=14,
            num_key_value_heads=7,
            head_dim=6,
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=5,
            layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
            rope_theta=700.0,
        ),
        tokens=23,
        variants={
            "max_window_layers": Variant(dict(max_window_layers=3), without=["layer_types"]),
            "yarn": Variant(
                dict(
                    rope_theta=700.0,
                    rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=16),
                ),
                without=["rope_parameters"],
            ),
        },
    ),
    "gpt-neox": Case(
        family="gpt_neox",
        model="gpt_neox",
        exercises="parallel branches, LayerNorm, partial rotary, q, k and v joined head by head",
        config=dict(
            SMALL,
            hidden_size=56,
            intermediate_size=53,
            num_attention_heads=7,
            rotary_pct=0.8,
            rotary_emb_base=300,
        ),
        tokens=23,
        verbatim=True,
        variants={
            "in series": Variant(dict(use_parallel_residual=False)),
            "default rotary_pct": Variant(without=["rotary_pct"]),
            "rope_parameters": Variant(
                dict(
                    rope_parameters=dict(
                        rope_type="default", rope_theta=300, partial_rotary_factor=0.8
                    )
                ),
                without=["rotary_pct", "rotary_emb_base"],
                same=True,
            ),
            "gelu_fast": Variant(dict(hidden_act="gelu_fast")),
        },
    ),
    "gpt2": Case(
        family="gpt2",
        model="gpt2",
        exercises="the tutorial's model: learned positions, transposed and joined weights",
        config=dict(
            vocab_size=131,
            n_embd=35,
            n_head=5,
            n_layer=3,
            n_positions=43,
            bos_token_id=1,
            eos_token_id=2,
        ),
        tokens=23,
        shipped=False,
    ),
    "deepseek-v3": Case(
        family="deepseek",
        model="deepseek_v3",
        exercises="MLA with low-rank queries, YaRN with mscale, grouped biased routing, "
        "shared expert",
        config=DEEPSEEK_V3,
        tokens=47,
        verbatim=True,
    ),
    "deepseek-v3-uneven": Case(
        family="deepseek",
        model="deepseek_v3",
        exercises="full-rank queries, 6 heads, 10 experts, 2 shared, odd widths, "
        "mscale != mscale_all_dim",
        config=dict(
            DEEPSEEK_V3,
            vocab_size=211,
            hidden_size=96,
            intermediate_size=149,
            moe_intermediate_size=27,
            num_hidden_layers=5,
            first_k_dense_replace=2,
            num_attention_heads=6,
            num_key_value_heads=6,
            q_lora_rank=None,
            kv_lora_rank=48,
            qk_nope_head_dim=16,
            v_head_dim=16,
            n_routed_experts=10,
            n_shared_experts=2,
            n_group=2,
            topk_group=1,
            num_experts_per_tok=3,
            routed_scaling_factor=1.5,
            max_position_embeddings=2048,
            rope_theta=1000.0,
            rope_scaling=dict(
                rope_type="yarn",
                factor=8.0,
                beta_fast=8.0,
                beta_slow=2.0,
                mscale=1.0,
                mscale_all_dim=0.707,
                original_max_position_embeddings=256,
            ),
        ),
        tokens=43,
        variants={
            "one group": Variant(dict(n_group=1)),
            "two of five groups": Variant(dict(n_group=5, topk_group=2)),
            "raw scores": Variant(dict(norm_topk_prob=False)),
            "halves turn": Variant(dict(rope_interleave=False)),
            "no yarn": Variant(dict(rope_parameters=dict(rope_type="default", rope_theta=1000.0))),
        },
    ),
    "deepseek-v3-mtp": Case(
        family="deepseek",
        model="deepseek_v3",
        exercises="a whole multi-token-prediction layer, with its unread copies of embedding "
        "and head",
        config=dict(
            DEEPSEEK_V3,
            vocab_size=192,
            intermediate_size=160,
            first_k_dense_replace=2,
            num_attention_heads=4,
            num_key_value_heads=4,
            n_routed_experts=8,
            n_group=2,
            topk_group=1,
            num_experts_per_tok=2,
            num_nextn_predict_layers=1,
        ),
        tokens=41,
        verbatim=True,
        drafts=True,
    ),
    "qwen3-moe": Case(
        family="qwen",
        model="qwen3_moe",
        exercises="per-head q and k norm, head_dim != hidden / heads, renormalised softmax routing",
        config=dict(
            DECODER,
            vocab_size=256,
            hidden_size=96,
            intermediate_size=192,
            moe_intermediate_size=32,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=2,
            head_dim=32,
            num_experts=12,
            num_experts_per_tok=3,
            norm_topk_prob=True,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            rms_norm_eps=1e-6,
            use_sliding_window=False,
            sliding_window=None,
            max_position_embeddings=512,
            rope_theta=1000000.0,
            rope_scaling=None,
        ),
        tokens=41,
        verbatim=True,
    ),
    "qwen3-moe-stacked": Case(
        family="qwen",
        model="qwen3_moe",
        exercises="stacked experts of an odd width, dense layers by step and by list, raw scores",
        config=dict(
            SMALL,
            hidden_size=60,
            intermediate_size=53,
            moe_intermediate_size=19,
            num_hidden_layers=6,
            num_attention_heads=6,
            num_key_value_heads=2,
            num_experts=7,
            num_experts_per_tok=2,
            decoder_sparse_step=2,
            mlp_only_layers=[3],
            attention_bias=True,
        ),
        tokens=37,
        stacked=True,
        variants={
            "normalised": Variant(dict(norm_topk_prob=True)),
            "every expert": Variant(dict(num_experts_per_tok=7)),
            "window": Variant(dict(use_sliding_window=True, sliding_window=9)),
        },
    ),
    "mamba": Case(
        family="mamba",
        model="mamba",
        exercises="selective scan, causal convolution, a head that is tied by default",
        config=dict(
            MAMBA,
            vocab_size=256,
            hidden_size=96,
            intermediate_size=192,
            state_size=16,
            time_step_rank=6,
            num_hidden_layers=4,
        ),
        tokens=43,
        verbatim=True,
    ),
    "mamba-uneven": Case(
        family="mamba",
        model="mamba",
        exercises="odd widths, 3 taps, biases on the projections but not on the convolution",
        config=dict(
            SMALL,
            hidden_size=37,
            expand=3,
            state_size=11,
            conv_kernel=3,
            use_bias=True,
            use_conv_bias=False,
            tie_word_embeddings=False,
        ),
        tokens=29,
        verbatim=True,
        variants={
            "auto rank": Variant(dict(time_step_rank="auto"), same=True),
            "eps": Variant(dict(layer_norm_epsilon=1e-2)),
        },
    ),
    "mamba2": Case(
        family="mamba",
        model="mamba2",
        exercises="one group, so the gated norm spans all heads; a bare Infinity in the config",
        config=dict(
            MAMBA,
            vocab_size=256,
            hidden_size=128,
            num_heads=8,
            head_dim=32,
            state_size=32,
            n_groups=1,
            chunk_size=16,
            num_hidden_layers=4,
            tie_word_embeddings=True,
            time_step_limit=[0.0, math.inf],
        ),
        tokens=59,
        verbatim=True,
    ),
    "mamba2-groups": Case(
        family="mamba",
        model="mamba2",
        exercises="12 heads in 3 groups with a gated norm each, biases on the projections",
        config=dict(
            MAMBA,
            vocab_size=233,
            hidden_size=96,
            num_heads=12,
            head_dim=16,
            state_size=16,
            n_groups=3,
            chunk_size=32,
            num_hidden_layers=4,
            use_bias=True,
            tie_word_embeddings=False,
        ),
        tokens=67,
    ),
    "nemotron-h": Case(
        family="mamba",
        model="nemotron_h",
        exercises="layers of Mamba-2, of attention without positions, and of squared-ReLU MLPs",
        config=dict(
            vocab_size=256,
            hidden_size=96,
            intermediate_size=224,
            hybrid_override_pattern="M-M*-M*-",
            num_hidden_layers=8,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            attention_bias=False,
            mamba_num_heads=12,
            mamba_head_dim=16,
            ssm_state_size=32,
            n_groups=2,
            conv_kernel=4,
            expand=2,
            chunk_size=16,
            mamba_hidden_act="silu",
            mlp_hidden_act="relu2",
            mlp_bias=False,
            mamba_proj_bias=False,
            use_bias=False,
            use_conv_bias=True,
            layer_norm_epsilon=1e-5,
            residual_in_fp32=False,
            time_step_limit=[0.0, math.inf],
            max_position_embeddings=512,
            tie_word_embeddings=False,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
        ),
        tokens=53,
        verbatim=True,
    ),
    "nemotron-h-uneven": Case(
        family="mamba",
        model="nemotron_h",
        exercises="15 heads in 3 groups, odd widths, 5 taps, biases, a list of layer types",
        config=dict(
            SMALL,
            hidden_size=41,
            intermediate_size=53,
            hybrid_override_pattern="*MM-M",
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=7,
            mamba_num_heads=15,
            mamba_head_dim=5,
            ssm_state_size=9,
            n_groups=3,
            conv_kernel=5,
            chunk_size=8,
            mlp_bias=True,
            use_bias=True,
        ),
        tokens=29,
        variants={
            "pattern": Variant(
                dict(hybrid_override_pattern="*MM-M"), without=["layers_block_type"], same=True
            ),
            "step limits": Variant(dict(time_step_limit=[0.1, 0.3])),
            "mamba_dt_limit": Variant(dict(mamba_dt_limit=[0.05, 0.2])),
            "silu": Variant(dict(mlp_hidden_act="silu")),
        },
    ),
}
