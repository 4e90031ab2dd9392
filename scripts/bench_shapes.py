#!/usr/bin/env python3
"""Times many architectures against what the card can do.

The same binary first passes conformance on a few layers at each shape's widths, and quantised
matmuls are compared with the CPU's. Exits 0 if that passes and every target is met.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from bench_quantized import FP8_BLOCKS
from measure import (
    DECODE,
    PREFILL,
    UNTUNED,
    Job,
    bench,
    ceiling_gb_per_s,
    conforms,
    matmuls_match,
    query_gpu,
    row,
    shape,
)

BATCH = Job("decode", 32, 1024)
THROUGHPUT = Job("throughput", 512, 1000)
THROUGHPUT_FLAGS = ["--output-tokens", "1000", "--requests", "512"]
MXFP4 = dict(quant_method="mxfp4")


@dataclass(frozen=True)
class Model:
    name: str
    # The least per cent of the read ceiling, TFLOP/s of a prefill, or tokens/s of a throughput job.
    targets: dict[Job, float]
    changes: dict[str, object] = field(default_factory=dict)
    flags: str = ""

    def __str__(self) -> str:
        return f"{self.name}{', quantised' if self.changes else ''} {self.flags}".strip()


MODELS = [
    Model("qwen3-0.6b", {DECODE: 60}),
    Model("gemma2-9b", {DECODE: 88, PREFILL: 640}),
    Model("llama-3.1-70b", {DECODE: 85}, flags="--tp 8 --rank 0"),
    Model("qwen3-30b-a3b", {DECODE: 72, BATCH: 80}),
    Model("qwen3-30b-a3b", {DECODE: 55}, dict(quantization_config=FP8_BLOCKS)),
    Model(
        "deepseek-v3",
        {Job("decode", 512, 1024): 60},
        flags="--tp 32 --ep 32 --attention-dp --rank 0",
    ),
    Model("qwen3.5-35b-a3b", {DECODE: 55, BATCH: 70}),
    # 11,557 is what TensorRT-LLM publishes for an H100, with more requests.
    Model(
        "gpt-oss-20b", {DECODE: 55, BATCH: 70, THROUGHPUT: 11557}, dict(quantization_config=MXFP4)
    ),
    Model("mamba-2.8b", {DECODE: 72, PREFILL: 330}),
]
# What is checked has two layers, and these changes: a rank's share, or a layer of each kind.
CHECKED: dict[str, dict[str, object]] = {
    "llama-3.1-70b": dict(
        num_attention_heads=8, num_key_value_heads=1, head_dim=128, intermediate_size=3584
    ),
    "deepseek-v3": dict(n_routed_experts=32, first_k_dense_replace=1, quantization_config=None),
    "qwen3.5-35b-a3b": dict(num_hidden_layers=4, num_experts=64),
}


def is_right(binary: Path, name: str) -> bool:
    changes = dict(num_hidden_layers=2, vocab_size=4096) | CHECKED.get(name, {})
    return conforms(binary, shape(name, **changes), ["bf16"])


def meets(binary: Path, model: Model, job: Job) -> bool:
    flags = model.flags.split() + (THROUGHPUT_FLAGS if job == THROUGHPUT else [])
    try:
        result = bench(binary, shape(model.name, **model.changes), job, UNTUNED, *flags)
    except subprocess.CalledProcessError:
        return row(model, job, "", "FAILED", "", is_met=False)
    if job == THROUGHPUT:
        rate, unit = result["output_tokens_per_s"], " tokens/s"
    elif job == PREFILL:
        rate, unit = result["tflop_per_s"], " TFLOP/s"
    else:
        rate, unit = 100 * result["gb_per_s"] / ceiling_gb_per_s(binary), "%"
    ms, target = f"{result['ms']:.3f}" if "ms" in result else "", model.targets[job]
    return row(model, job, ms, f"{rate:,.1f}{unit}", f"{target:,}", is_met=rate >= target)


def main() -> None:
    names = list(dict.fromkeys(model.name for model in MODELS))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--tests", type=Path, help="a build of tests/cuda, in place of cargo")
    parser.add_argument("--unchecked", action="store_true", help="leave out the checks")
    parser.add_argument("--shapes", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    binary, passed = arguments.binary, True

    if not arguments.unchecked:
        with ThreadPoolExecutor(len(names)) as pool:
            checks = pool.map(lambda name: is_right(binary, name), arguments.shapes)
            if not all([matmuls_match(arguments.tests, "an_expert", "the_layers"), *checks]):
                sys.exit("a check fails")
    print(f"{query_gpu('name')}, which reads {ceiling_gb_per_s(binary):.0f} GB/s\n")
    print("| Shape | Job | ms | Rate | Target |\n" + "| --- " * 5 + "|")
    for model in MODELS:
        for job in model.targets if model.name in arguments.shapes else []:
            passed &= meets(binary, model, job)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
