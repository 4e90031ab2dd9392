#!/usr/bin/env python3
"""Writes tokenizers.json: random files around two tiny tokenizers, and what AutoTokenizer does."""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

Keys = dict[str, Any]

TEXTS = [
    " the  cat's 123 he\u0301re\n",
    "<s>the</s> the <x>the <y> he<|endoftext|> <z>",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }} {% endfor %}"
    "{{ pad_token }}{{ unk_token }}{{ image_token }}"
)
WORDS = ["the", "he", "cat", "12", "123"]
MODELS = ["llama", "mistral", "qwen2", "qwen3", "gpt_neox", "mamba", "deepseek_v3", "gemma"]
SENTENCEPIECE = ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"]
BYTE_LEVEL = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "LlamaTokenizerFast"]


def bpe(alphabet: list[str], space: str, **options: Any) -> Any:
    words = [*WORDS, *(space + word for word in WORDS), space * 2]
    merges = list(
        dict.fromkeys((w[: n - 1], w[n - 1]) for w in words for n in range(2, len(w) + 1))
    )
    pieces = dict.fromkeys([*alphabet, *("".join(pair) for pair in merges)])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))


def sentencepiece() -> Keys:
    """As Llama 2's was converted."""
    alphabet = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁theca123"]
    made = bpe(alphabet, "▁", unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    made.add_special_tokens(["<unk>", "<s>", "</s>"])
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return dict(json.loads(made.to_str()))


def byte_level() -> Keys:
    made = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    made.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    return dict(json.loads(made.to_str()))


def draw_files(rng: random.Random, stored: Keys, classes: list[str]) -> Keys:
    def details(content: str) -> Keys:
        flags = ["lstrip", "rstrip", "normalized", "special"]
        return dict(content=content, single_word=False) | {f: rng.random() < 0.4 for f in flags}

    def some(options: Keys) -> Keys:
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.35}

    def tokens(tag: Keys) -> Keys:
        usual = dict(bos_token="<s>", eos_token="</s>", pad_token="<x>", image_token="<z>")
        options = {key: [it, "<y>", details(it) | tag] for key, it in usual.items()}
        return some(options | dict(additional_special_tokens=[["<y>", "<z>"], ["<x>"]]))

    switches = ["legacy", "add_prefix_space", "add_bos_token", "add_eos_token"]
    settings = tokens({"__type": "AddedToken"}) | some(dict.fromkeys(switches, [True, False]))
    if rng.random() < 0.8:
        settings["tokenizer_class"] = rng.choice([*classes, "PreTrainedTokenizerFast"])
    end = 1 + max(*stored["model"]["vocab"].values(), *(t["id"] for t in stored["added_tokens"]))
    if rng.random() < 0.5:
        listed = {it["id"]: details(it["content"]) for it in stored["added_tokens"]}
        settings["added_tokens_decoder"] = listed | {end: details("<x>"), end + 1: details("<y>")}
    others = {"special_tokens_map.json": [tokens({})], "added_tokens.json": [{"<z>": end}]}
    config = dict(model_type=rng.choice(MODELS))
    return {"config.json": config, "tokenizer_config.json": settings} | some(others)


def outcome(files: Keys) -> Keys:
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).write_text(json.dumps(contents))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    messages = [dict(role="user", content=WORDS[0])]
    chat = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, return_dict=False)
    decoded = [tokenizer.decode(it, skip_special_tokens=True) for it in ids]
    return dict(ids=ids, decoded=decoded, chat=chat, eos=tokenizer.eos_token_id)


def main(count: int = 120) -> None:
    transformers.logging.set_verbosity_error()
    stored, rng = dict(spaces=sentencepiece(), bytes=byte_level()), random.Random(0)
    cases: list[str] = []
    while len(cases) < count:
        kind, classes = rng.choice([("spaces", SENTENCEPIECE), ("bytes", BYTE_LEVEL)])
        files = draw_files(rng, stored[kind], classes)
        try:
            expected = outcome(files | {"tokenizer.json": stored[kind]})
        except Exception:  # tokenizers raises nothing narrower
            continue
        cases.append(json.dumps(dict(kind=kind, files=files, expected=expected)))
    common = json.dumps(dict(texts=TEXTS, template=TEMPLATE, stored=stored))
    text = f'{common[:-1]}, "cases": [\n' + ",\n".join(cases) + "\n]}\n"
    Path(__file__).with_name("tokenizers.json").write_text(text)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
