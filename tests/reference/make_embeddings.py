#!/usr/bin/env python3
"""Writes embeddings.json: what sentence-transformers gives under many settings."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from diffusion_cases import Keys
from encoder_cases import write
from make_diffusion import seeded
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

ROOT = Path(__file__).with_name("encoders")
TEXTS = ["a red fox", " Two HERONS in the snow, " * 2]
QWEN3 = ["klein-picture/text_encoder", "klein-picture/tokenizer"]
FORWARD = dict(method="forward", method_output_name="last_hidden_state")
CHAT = dict(
    modality_config=dict(text=FORWARD, message=dict(FORWARD, format="flat")),
    module_output_name="token_embeddings",
)
PROMPT: Keys = dict(prompts=dict(query="query "), default_prompt_name="query")


def files(pooling: Keys, after: str = "", module: Keys | None = None, **model: object) -> Keys:
    names = ["Transformer", "Pooling", *after.split()]
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names) if index)]
    listed = [
        dict(idx=index, name=str(index), path=path, type=f"sentence_transformers.models.{name}")
        for index, (name, path) in enumerate(zip(names, paths, strict=True))
    ]
    return {
        "modules.json": listed,
        "1_Pooling/config.json": dict(pooling, word_embedding_dimension=1),
        "sentence_bert_config.json": module or dict(max_seq_length=12),
        "config_sentence_transformers.json": model,
    }


ALL = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# The folders whose files lie together, and further files.
CASES: list[tuple[list[str], Keys]] = [
    (["bert"], {}),
    (
        ["bert"],
        files(dict(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False), "Normalize"),
    ),
    (["bert"], files(dict(pooling_mode_mean_sqrt_len_tokens=True), truncate_dim=5)),
    (["bert"], files({}, module=dict(do_lower_case=True))),
    (["bert", "dense"], files({}, "Dense Normalize")),
    (["xlm-roberta"], files(dict(pooling_mode_max_tokens=True, pooling_mode_lasttoken=True))),
    (["t5"], files(dict(pooling_mode=ALL, include_prompt=False), **PROMPT)),
    (["t5"], files(dict(pooling_mode="mean"), **PROMPT)),
    (QWEN3, files(dict(pooling_mode_lasttoken=True), "Normalize", dict(max_seq_length=99))),
    (QWEN3, files(dict(pooling_mode=ALL))),
    (QWEN3, files(dict(pooling_mode="lasttoken"), module=dict(CHAT, max_seq_length=30), **PROMPT)),
]


def vectors(folders: list[str], own: Keys) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        for name in folders:
            shutil.copytree(ROOT / name, folder, dirs_exist_ok=True)
        write(Path(folder), own)
        model = SentenceTransformer(folder, device="cpu", model_kwargs=dict(dtype=torch.float32))
        return [[float(f"{it:.6g}") for it in model.encode(text)] for text in TEXTS]


def main() -> None:
    transformers.logging.set_verbosity_error()
    write(ROOT / "dense", {"2_Dense/config.json": dict(in_features=24, out_features=7)})
    shapes = {"linear.weight": [7, 24], "linear.bias": [7]}
    tensors = {name: 0.2 * torch.randn(it, generator=seeded(name)) for name, it in shapes.items()}
    save_file(tensors, ROOT / "dense/2_Dense/model.safetensors")
    cases = [
        dict(folders=folders, files=own, vectors=vectors(folders, own)) for folders, own in CASES
    ]
    lines = ",\n".join(map(json.dumps, cases))
    (ROOT / "embeddings.json").write_text(
        f'{{"texts": {json.dumps(TEXTS)}, "cases": [\n{lines}\n]}}\n'
    )


if __name__ == "__main__":
    main()
