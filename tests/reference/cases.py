"""The cases: which models, of what sizes, stored how."""

from dataclasses import dataclass
from typing import Any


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


DECODER = dict(
    hidden_act="silu",
    attention_bias=False,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
)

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
}
