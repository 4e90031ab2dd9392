"""Saves a BERT with random bf16 weights, times it compiled in transformers, and prints JSON.

The time is that of the quickest batch size, with the texts sorted by length. The JSON also has the
texts' tokens, their mean-pooled vectors in f32, and the error of bf16.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import DEVICE, median_ms

TINY = Path(__file__).parents[2] / "tests/reference/encoders/bert"
SHORTEST = 16


def padded(texts: list[torch.Tensor], size: int) -> list[torch.Tensor]:
    starts = range(0, len(texts), size)
    pad = torch.nn.utils.rnn.pad_sequence
    return [pad(texts[start : start + size], batch_first=True) for start in starts]


def embed(model: Any, batches: list[torch.Tensor]) -> torch.Tensor:
    vectors = []
    for ids in (batch.to(DEVICE) for batch in batches):
        mask = ids > 0
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]
        vectors.append(states.sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True))
    return torch.cat(vectors).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("config", type=Path)
    parser.add_argument("--texts", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config = transformers.BertConfig(**json.loads(arguments.config.read_text()))
    model = transformers.BertModel(config).to(DEVICE, torch.bfloat16).eval()
    model.save_pretrained(arguments.folder)
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copy(TINY / name, arguments.folder)
    lengths = torch.randint(SHORTEST, config.max_position_embeddings + 1, [arguments.texts])
    texts = [torch.randint(1, config.vocab_size, [length]) for length in sorted(lengths.tolist())]

    exact = embed(model.float(), padded(texts, 32))
    narrow = embed(model.to(torch.bfloat16), padded(texts, 32))
    model.compile(dynamic=True)

    def time_of(size: int) -> float:
        batches = padded(texts, size)
        return median_ms(lambda: embed(model, batches), 10)

    facts = dict(tokens=[text.tolist() for text in texts], vectors=exact.tolist())
    error = float((narrow - exact).norm() / exact.norm())
    print(json.dumps(dict(facts, bf16_error=error, ms=min(map(time_of, (32, 64, 256))))))


if __name__ == "__main__":
    main()
