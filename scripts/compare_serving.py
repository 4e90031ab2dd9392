#!/usr/bin/env python3
"""Prints the first tables of docs/performance.md: Llama-3.1-8B under load, against each target.

Exits 0 if the timed steps match transformers and every target is met. Needs torch, transformers,
what peers/flashinfer_llama.py needs, and nvidia-smi.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from measure import ON_GPU, SCRIPTS, UNTUNED, bench_steps, output_of, query_gpu, row

CONFIG = SCRIPTS / "shapes/llama-3.1-8b.json"
FP8 = ["--quantize", "fp8", "--kv-dtype", "fp8"]
# The least ratio of FlashInfer's time to ours.
BF16_STEPS = {
    "decode:1x192": 1.29,
    "decode:16x1096": 1.2,
    "decode:64x1104": 1.15,
    "decode:128x1120": 1.1,
    "decode:256x1152": 1.05,
    "decode:508x197+prefill:4x128": 1.1,
    "decode:64x2048+prefill:1x1984": 1.1,
} | {f"prefill:1x{tokens}": 1.05 for tokens in (64, 128, 300, 512, 1024, 2048, 8192, 32768)}
FP8_STEPS = {
    "decode:16x1096": 1.3,
    "decode:64x1104": 1.3,
    "decode:256x1152": 1.3,
    "decode:1016x197+prefill:8x128": 1.2,
}
# Prompt tokens, output tokens and requests, with what TensorRT-LLM publishes for them on an H100.
# The rate depends on the requests: with few, the KV cache never fills at 1000/1000.
THROUGHPUT = {(128, 128, 30000): 28312, (1000, 1000, 3000): 15220, (2048, 128, 3000): 3450}
LEAST_OF_PUBLISHED = 0.95
CACHED_SPEED_UP = 5
SAMPLER_STEP, MOST_SAMPLER_COST = "decode:256x1152", 0.03


def results(*command: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(*command).splitlines()]


def bench(binary: Path, job: str, *flags: object) -> list[dict[str, Any]]:
    return results(binary, "bench", CONFIG, *ON_GPU, UNTUNED, "--json", "--job", job, *flags)


def step_times(binary: Path, steps: Iterable[str], *flags: object) -> list[float]:
    return [it["ms"] for it in bench_steps(binary, CONFIG, steps, UNTUNED, *flags)]


def conforms(binary: Path) -> bool:
    command = [sys.executable, str(SCRIPTS / "peers/check_steps.py"), str(binary), str(CONFIG)]
    command += ["--bf16", *list(BF16_STEPS)[:-1], "--fp8", *FP8_STEPS]
    return subprocess.run(command, check=False).returncode == 0


def beside_flashinfer(binary: Path) -> bool:
    print("| Step | Type | ms | FlashInfer, ms | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    peer, passed = [sys.executable, SCRIPTS / "peers/flashinfer_llama.py", CONFIG], True
    for kind, steps, flags in ("bf16", BF16_STEPS, []), ("FP8", FP8_STEPS, FP8):
        theirs = results(*peer, *steps, *(["--fp8"] if flags else []))
        ours = step_times(binary, steps, *flags)
        for (step, target), ms, their in zip(steps.items(), ours, theirs, strict=True):
            ratio = their["ms"] / ms
            times = [f"{ms:.2f}", f"{their['ms']:.2f}", f"{ratio:.2f}x"]
            passed &= row(f"`{step}`", kind, *times, is_met=ratio >= target)
    return passed


def beside_published(binary: Path) -> bool:
    print(
        "| Prompt/output | Requests | Tokens/s | TensorRT-LLM | Between tokens, p50 and p99, ms |"
    )
    print("| --- | ---: | ---: | ---: | ---: |")
    passed = True
    for (prompt, output, requests), published in THROUGHPUT.items():
        sizes = ["--context", prompt, "--output-tokens", output, "--requests", requests]
        [ours] = bench(binary, "throughput", *sizes, *FP8)
        rate, between = ours["output_tokens_per_s"], ours["time_between_tokens_ms"]
        cells = [f"{rate:,.0f}", f"{published:,}", f"{between['p50']:.1f}, {between['p99']:.1f}"]
        is_met = rate >= LEAST_OF_PUBLISHED * published
        passed &= row(f"{prompt}/{output}", f"{requests:,}", *cells, is_met=is_met)
    return passed


def features(binary: Path) -> bool:
    print("| Feature | Without, ms | With, ms |\n| --- | ---: | ---: |")
    whole, cached = (
        step_times(binary, ["prefill:1x4096"], "--shared-prefix", shared)[0] for shared in (0, 3686)
    )
    is_met = whole >= CACHED_SPEED_UP * cached
    passed = row("90% of 4,096 tokens cached", f"{whole:.2f}", f"{cached:.2f}", is_met=is_met)
    plain, rich = (
        step_times(binary, [SAMPLER_STEP], *flags)[0]
        for flags in ([], ["--penalties", "--logprobs", "20"])
    )
    is_met = rich < (1 + MOST_SAMPLER_COST) * plain
    return row("Penalties and logprobs", f"{plain:.2f}", f"{rich:.2f}", is_met=is_met) and passed


def main() -> None:
    parts = {it.__name__: it for it in (conforms, beside_flashinfer, features, beside_published)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print(f"{query_gpu('name')}, driver {query_gpu('driver_version')}")
    passed = True
    for name in arguments.parts:
        print(flush=True)
        passed &= parts[name](arguments.binary)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
