#!/usr/bin/env python3
"""Writes tokenizers.json: random files around some tiny tokenizers, and what AutoTokenizer does."""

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
    "The CAT \u4e2d\u6587, cats! [SEP] <extra_id_1>",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }} {% endfor %}"
    "{{ pad_token }}{{ unk_token }}{{ image_token }}"
)
WORDS = ["the", "he", "cat", "12", "123"]
MODELS = ["llama", "mistral", "qwen2", "qwen3", "gpt_neox", "mamba", "deepseek_v3", "gemma"]
SENTENCEPIECE = ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"]
BYTE_LEVEL = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "LlamaTokenizerFast"]
KINDS = [
    ("spaces", SENTENCEPIECE, MODELS),
    ("bytes", BYTE_LEVEL, MODELS),
    ("bytes", ["RobertaTokenizer", "CLIPTokenizer"], ["roberta"]),
    ("merges", ["RobertaTokenizer", "CLIPTokenizer", "GPT2Tokenizer"], ["roberta"]),
    ("wordpiece", ["BertTokenizerFast", "DistilBertTokenizer", "MPNetTokenizer"], ["bert"]),
    ("lines", ["BertTokenizer"], ["bert"]),
    ("unigram", ["T5Tokenizer", "XLMRobertaTokenizerFast"], ["t5", "xlm-roberta"]),
]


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


def wordpiece() -> Keys:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *WORDS, "The", "##s", "##re", "h\u00e9", "\u4e2d", *"',!s"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.add_special_tokens(special)
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return dict(json.loads(made.to_str()))


def unigram() -> Keys:
    special = ["<s>", "</s>", "<unk>", "<pad>"]
    pieces = [*special, *"▁theca123s", *WORDS, *("▁" + word for word in WORDS)]
    scored = [(piece, -1.0 - index % 5) for index, piece in enumerate(pieces)]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unk_id=2))
    made.add_special_tokens(special)
    made.normalizer = normalizers.Lowercase()
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    return dict(json.loads(made.to_str()))


def stored_files() -> dict[str, Keys]:
    """For each kind, the files that hold its vocabulary. Text stands as it is."""
    whole = dict(spaces=sentencepiece, bytes=byte_level, wordpiece=wordpiece, unigram=unigram)
    model = byte_level()["model"]
    symbols = [*model["vocab"], "<|endoftext|>", "<s>", "</s>", "he</w>", "e</w>", "s</w>"]
    merges = "".join(f"{left} {right}\n" for left, right in [("h", "e</w>"), *model["merges"]])
    return {kind: {"tokenizer.json": make()} for kind, make in whole.items()} | dict(
        lines={"vocab.txt": "".join(f"{piece}\n" for piece in wordpiece()["model"]["vocab"])},
        merges={
            "vocab.json": {symbol: index for index, symbol in enumerate(symbols)},
            "merges.txt": "#version: 0.2\n" + merges,
        },
    )


def draw_files(rng: random.Random, stored: Keys, classes: list[str], models: list[str]) -> Keys:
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
    if models == ["bert"]:
        switches = ["do_lower_case", "strip_accents", "tokenize_chinese_chars"]
    settings = tokens({"__type": "AddedToken"}) | some(dict.fromkeys(switches, [True, False]))
    if rng.random() < 0.8:
        plain = ["PreTrainedTokenizerFast"] * ("tokenizer.json" in stored)
        settings["tokenizer_class"] = rng.choice(classes + plain)
    added = stored.get("tokenizer.json", {}).get("added_tokens", [])
    end = 1 + max([len(stored.get("vocab.json", [])), 300, *(it["id"] for it in added)])
    if rng.random() < 0.5:
        listed = {it["id"]: details(it["content"]) for it in added}
        settings["added_tokens_decoder"] = listed | {end: details("<x>"), end + 1: details("<y>")}
    others = {"special_tokens_map.json": [tokens({})], "added_tokens.json": [{"<z>": end}]}
    config = dict(model_type=rng.choice(models))
    return {"config.json": config, "tokenizer_config.json": settings} | some(others)


def outcome(files: Keys) -> Keys:
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            text = contents if isinstance(contents, str) else json.dumps(contents)
            Path(folder, name).write_text(text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    messages = [dict(role="user", content=WORDS[0])]
    chat = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, return_dict=False)
    decoded = [tokenizer.decode(it, skip_special_tokens=True) for it in ids]
    return dict(ids=ids, decoded=decoded, chat=chat, eos=tokenizer.eos_token_id)


def main(count: int = 160) -> None:
    transformers.logging.set_verbosity_error()
    stored, rng = stored_files(), random.Random(0)
    cases: list[str] = []
    while len(cases) < count:
        kind, classes, models = rng.choices(KINDS, [4, 4, 1, 1, 1, 1, 2])[0]
        files = draw_files(rng, stored[kind], classes, models)
        try:
            expected = outcome(files | stored[kind])
        except Exception:  # tokenizers raises nothing narrower
            continue
        cases.append(json.dumps(dict(kind=kind, files=files, expected=expected)))
    common = json.dumps(dict(texts=TEXTS, template=TEMPLATE, stored=stored))
    text = f'{common[:-1]}, "cases": [\n' + ",\n".join(cases) + "\n]}\n"
    Path(__file__).with_name("tokenizers.json").write_text(text)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
