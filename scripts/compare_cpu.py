#!/usr/bin/env python3
"""Times shardwright's CPU back end beside transformers, on the same cores, and prints a table.

The two take turns, so that a noisy machine slows both. Each figure is the median over the rounds
of a median. Exits 1 if shardwright is slower anywhere.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
DECODE_STEPS = 16
PREFILLS = 3


def median_ms(step: Callable[[], object], count: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        step()
        return (time.perf_counter() - start) * 1000

    return statistics.median(once() for _ in range(count))


def time_transformers(model: Any, job: str, context: int) -> float:
    """The bare forward pass with the head on the last token only: no `generate` around it."""
    prompt = torch.randint(model.config.vocab_size, (1, context))
    # This also warms the model up.
    cache = model(prompt, logits_to_keep=1).cache
    if job == "prefill":
        return median_ms(lambda: model(prompt, logits_to_keep=1).logits.argmax(), PREFILLS)
    return median_ms(lambda: model(prompt[:, -1:], cache=cache).logits.argmax(), DECODE_STEPS)


def time_shardwright(args: argparse.Namespace, dtype: str, job: str, context: int) -> float:
    command = [args.binary, "bench", args.checkpoint, "--device", "cpu", "--dtype", dtype]
    command += ["--job", job, "--context", str(context), "--json"]
    environment = os.environ | {"RAYON_NUM_THREADS": str(args.threads)}
    return float(json.loads(subprocess.check_output(command, env=environment))["ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of shardwright")
    parser.add_argument("checkpoint", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--decode-context", type=int, default=128)
    parser.add_argument("--prefill-context", type=int, default=512)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", end=", ")
    print(f"{args.threads} threads\n")
    print("| Type | Job | Context | shardwright, ms | transformers, ms | Speed-up |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    slower = False
    for dtype in args.dtype:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.checkpoint, dtype=DTYPES[dtype]
        )
        for job, context in ("decode", args.decode_context), ("prefill", args.prefill_context):
            rounds = [
                (
                    time_shardwright(args, dtype, job, context),
                    time_transformers(model, job, context),
                )
                for _ in range(args.rounds)
            ]
            ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
            slower |= ours > theirs
            figures = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x"
            print(f"| {dtype} | {job} | {context} | {figures} |", flush=True)
    sys.exit(slower)


if __name__ == "__main__":
    main()
