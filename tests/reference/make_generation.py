#!/usr/bin/env python3
"""Writes generation.json: what transformers generates under each kind of generation setting."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import CASES
from checkpoints import load
from safetensors.torch import load_file

HERE = Path(__file__).parent
NEW_TOKENS = 16
MIN_MARGIN = 2e-4


def settings(usual: list[list[int]]) -> list[dict[str, Any]]:
    """Each gets in the way of the usual continuations."""
    first, second = usual
    return [
        dict(repetition_penalty=1.3),
        dict(repetition_penalty=0.4),
        dict(repetition_penalty=0.3, no_repeat_ngram_size=2),
        dict(no_repeat_ngram_size=1),
        dict(suppress_tokens=[first[2], second[5]], begin_suppress_tokens=[first[0]]),
        dict(bad_words_ids=[first[3:6], second[1:2]]),
        dict(sequence_bias=[[first[1:3], -9.0], [second[:1], 1.5]], repetition_penalty=1.7),
        dict(eos_token_id=first[3], min_new_tokens=NEW_TOKENS),
    ]


def generate(model: Any, prompt: torch.Tensor, **keys: Any) -> list[list[int]]:
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **keys,
    )
    best = torch.stack(output.scores).topk(2).values
    assert (best[..., 0] - best[..., 1]).min() > MIN_MARGIN, keys
    return list(output.sequences[:, prompt.shape[1] :].tolist())


def main() -> None:
    transformers.logging.set_verbosity_error()
    lines = []
    for name in ["llama-uneven", "deepseek-v3-mtp"]:
        model = load(CASES[name], HERE / name, torch.float32)
        model.config.num_hidden_layers -= CASES[name].drafts
        model.generation_config.eos_token_id = None
        prompt = load_file(HERE / name / "inputs.safetensors")["input_ids"]
        usual = generate(model, prompt)
        for keys in settings(usual):
            generated = generate(model, prompt, **keys)
            assert generated != usual, keys
            lines.append(json.dumps(dict(case=name, settings=keys, generated=generated)))
    (HERE / "generation.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
