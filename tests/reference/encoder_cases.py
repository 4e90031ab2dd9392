"""The encoders, VAEs and whole pipelines: their configs, and tokenizers small enough for them."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from diffusion_cases import DYNAMIC, Keys

WORDS = ["a", "red", "fox", "in", "the", "snow", "two", "herons", "query"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"

BERT = dict(
    vocab_size=70,
    hidden_size=24,
    intermediate_size=20,
    num_hidden_layers=2,
    num_attention_heads=3,
    max_position_embeddings=44,
)
T5 = dict(vocab_size=48, d_model=12, d_kv=4, d_ff=10, num_layers=2, num_heads=5)
CLIP = dict(BERT, hidden_size=12, max_position_embeddings=20, bos_token_id=0, pad_token_id=0)
VAE = dict(
    block_out_channels=[4, 4, 8, 8],
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    layers_per_block=1,
    norm_num_groups=2,
    latent_channels=2,
)
TRANSFORMER = dict(num_layers=1, num_single_layers=1, num_attention_heads=3, in_channels=8)

# What each exercises, its class in transformers, its config, and the lengths of its sequences.
ENCODERS: dict[str, tuple[str, str, Keys, list[int]]] = {
    "bert": ("Padding, token types, a pooler", "BertModel", BERT, [19, 7, 1]),
    "xlm-roberta": (
        "Positions that go by the ids, a prefix before each name, an unread head, no pooler",
        "XLMRobertaForMaskedLM",
        dict(BERT, type_vocab_size=1, hidden_act="gelu_new"),
        [42, 13],
    ),
    "t5": (
        "A whole checkpoint with ReLU; distances past the last bucket, in two tiles of queries",
        "T5Model",
        dict(T5, num_decoder_layers=1),
        [140, 9],
    ),
    "clip-text": (
        "Causal scores, quick GELU, pooling at the first end token",
        "CLIPTextModel",
        dict(CLIP, eos_token_id=5),
        [20, 20],
    ),
}

# Each part's class and config. The tokenizers are written by the functions below.
PIPELINES: dict[str, tuple[str, str, dict[str, tuple[str, Keys]]]] = {
    "flux-picture": (
        "CLIP without tokenizer.json, gated T5, embedded guidance, latents that are shifted",
        "FluxPipeline",
        dict(
            text_encoder=("CLIPTextModel", dict(CLIP, vocab_size=72, eos_token_id=2)),
            text_encoder_2=("T5EncoderModel", dict(T5, feed_forward_proj="gated-gelu")),
            transformer=(
                "FluxTransformer2DModel",
                TRANSFORMER
                | dict(attention_head_dim=6, axes_dims_rope=[2, 2, 2], guidance_embeds=True)
                | dict(joint_attention_dim=12, pooled_projection_dim=12),
            ),
            vae=("AutoencoderKL", dict(VAE, scaling_factor=0.7, shift_factor=0.2)),
        ),
    ),
    "klein-picture": (
        "Qwen3's layers under a chat template, classifier-free guidance, a batch norm",
        "Flux2KleinPipeline",
        dict(
            text_encoder=(
                "Qwen3ForCausalLM",
                dict(vocab_size=280, hidden_size=8, intermediate_size=6, num_hidden_layers=28)
                | dict(num_attention_heads=3, num_key_value_heads=1, head_dim=4)
                | dict(max_position_embeddings=600),
            ),
            transformer=(
                "Flux2Transformer2DModel",
                TRANSFORMER
                | dict(attention_head_dim=8, axes_dims_rope=[2, 2, 2, 2], guidance_embeds=False)
                | dict(joint_attention_dim=24, timestep_guidance_channels=16, mlp_ratio=1.0),
            ),
            vae=("AutoencoderKLFlux2", VAE),
        ),
    ),
}
SCHEDULER = DYNAMIC
PICTURE: Keys = dict(prompt="A red fox in the snow", steps=3, guidance=4.0, height=32, width=48)
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'a' if enable_thinking is false }}{% endif %}"
)


def write(folder: Path, files: Keys) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))


def bpe(alphabet: list[str], words: list[list[str]], special: list[str]) -> tuple[Keys, str]:
    """A vocabulary in which each word's symbols merge from the left, and its merges."""
    pairs = {("".join(word[:end]), word[end]): 0 for word in words for end in range(1, len(word))}
    pieces = dict.fromkeys([*alphabet, *map("".join, pairs), *special])
    merges = "".join(f"{left} {right}\n" for left, right in pairs)
    return {piece: index for index, piece in enumerate(pieces)}, merges


def wordpiece_files() -> Keys:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[1:], *LETTERS]
    lines = "".join(f"{piece}\n" for piece in [*pieces, *("##" + it for it in LETTERS)])
    settings = dict(tokenizer_class="BertTokenizer", do_lower_case=False)
    return {"vocab.txt": lines, "tokenizer_config.json": settings}


def unigram_files(name: str, special: list[str], **settings: Any) -> Keys:
    pieces = [*special, "▁", *LETTERS, *("▁" + word for word in WORDS)]
    model = tokenizers.models.Unigram([(it, -2.0) for it in pieces], special.index("<unk>"))
    return {
        "tokenizer.json": tokenizers.Tokenizer(model).to_str(),
        "tokenizer_config.json": dict(settings, tokenizer_class=name),
    }


def t5_files() -> Keys:
    return unigram_files("T5Tokenizer", ["<pad>", "</s>", "<unk>"], extra_ids=2)


def clip_files() -> Keys:
    alphabet = [*LETTERS, *(letter + "</w>" for letter in LETTERS)]
    words = [[*word[:-1], word[-1] + "</w>"] for word in WORDS[:6]]
    vocabulary, merges = bpe(alphabet, words, ["<|startoftext|>", "<|endoftext|>"])
    settings = dict(tokenizer_class="CLIPTokenizer", model_max_length=20)
    return {"vocab.json": vocabulary, "merges.txt": merges, "tokenizer_config.json": settings}


def qwen_files() -> Keys:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary, merges = bpe(alphabet, [["Ġ", *word] for word in WORDS[:6]], special)
    return {
        "vocab.json": vocabulary,
        "merges.txt": merges,
        "tokenizer_config.json": dict(
            tokenizer_class="Qwen2Tokenizer", extra_special_tokens=special
        ),
        "chat_template.jinja": CHAT,
    }


# By the folder that they go into.
TOKENIZERS = {
    "bert": wordpiece_files,
    "xlm-roberta": lambda: unigram_files("XLMRobertaTokenizer", ["<s>", "<pad>", "</s>", "<unk>"]),
    "t5": t5_files,
    "flux-picture/tokenizer": clip_files,
    "flux-picture/tokenizer_2": t5_files,
    "klein-picture/tokenizer": qwen_files,
}
