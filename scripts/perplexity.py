#!/usr/bin/env python3
"""Measures a language model's perplexity on a text, unquantised and with each FP8 flag.

The start of the text is cut into windows that do not overlap. Each token but a window's first is
predicted from those before it. Needs numpy, safetensors and tokenizers 1.0 or later.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

VARIANTS = [
    "",
    "--quantize fp8",
    "--quantize fp8 --quantize-activations never",
    "--kv-dtype fp8",
    "--quantize fp8 --kv-dtype fp8",
]


def mean_loss(binary: Path, checkpoint: Path, flags: str, ids: list[int]) -> float:
    """The mean negative log-likelihood of one window."""
    with tempfile.TemporaryDirectory() as folder:
        inputs, output = Path(folder, "inputs"), Path(folder, "output")
        save_file({"input_ids": numpy.array([ids], numpy.int64)}, inputs)
        files = ["--inputs", str(inputs), "--output", str(output)]
        command = [str(binary), "forward", str(checkpoint), "--dtype", "bf16", *flags.split()]
        subprocess.run([*command, *files], check=True)
        logits = load_file(output)["logits"][0, :-1]
    logits = logits - logits.max(axis=1, keepdims=True)
    totals = numpy.log(numpy.exp(logits).sum(axis=1, dtype=numpy.float64))
    return float((totals - logits[numpy.arange(len(logits)), ids[1:]]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("checkpoint", type=Path, help="the folder of an unquantised checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window", type=int, default=1024, help="tokens in each")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.checkpoint / "tokenizer.json")).compile()
    ids = tokenizer.encode(arguments.text.read_text("utf-8-sig"), add_special_tokens=False).ids
    count, size = arguments.windows, arguments.window
    if min(count, size) < 2 or len(ids) < count * size:
        parser.error(f"{count} windows of {size} need 2 or more of each, within {len(ids)} tokens")
    windows = [ids[first : first + size] for first in range(0, count * size, size)]

    print("| Flags | Perplexity | Change | Its standard error |\n" + "| --- " * 4 + "|")
    plain: list[float] = []
    for flags in VARIANTS:
        losses = [mean_loss(arguments.binary, arguments.checkpoint, flags, one) for one in windows]
        plain = plain or losses
        changes = [loss - base for loss, base in zip(losses, plain, strict=True)]
        cells = [
            f"`{flags}`" if flags else "None",
            f"{math.exp(statistics.mean(losses)):.3f}",
            f"{math.expm1(statistics.mean(changes)):+.2%}",
            f"{statistics.stdev(changes) / math.sqrt(count):.2%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
