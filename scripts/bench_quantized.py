#!/usr/bin/env python3
"""Times quantised models beside our own bf16, and our int4 GEMM beside Humming's.

First each matmul that is timed is compared with the CPU's, at its real shape. Exits 0 if that
passes and every target is met.
"""

import argparse
import json
import sys
from pathlib import Path

from bench_diffusion import STEP
from measure import SCRIPTS, bench, bench_steps, matmuls_match, output_of, query_gpu, row, shape

LLAMA = "llama-3.1-8b"
STEPS = ["decode:1x192", "decode:16x192", "decode:64x192", "prefill:1x2048"]
INT4 = dict(quant_method="gptq", bits=4, group_size=128, sym=True)
FP8_BLOCKS = dict(quant_method="fp8", weight_block_size=[128, 128])
# The least speed-up of each step, and the most that layers may take of their memory in bf16.
FP8_TARGETS, FOUR_BIT_TARGETS = ([1.6, 0, 0, 1.35], 0.52), ([2.2, 1.8, 1.2, 0.85], 0.3)
FORMATS = {
    "FP8, static scales": (dict(quant_algo="FP8"), FP8_TARGETS),
    "FP8 blocks": (FP8_BLOCKS, FP8_TARGETS),
    "int4": (INT4, FOUR_BIT_TARGETS),
    "NVFP4": (dict(quant_algo="NVFP4"), FOUR_BIT_TARGETS),
}
# The depth and the width of each matmul, by a word of its launch.
MATMULS = dict(q_proj="4096x6144", o_proj="4096x4096", up_proj="4096x28672", down_proj="14336x4096")
TOKENS = [1, 16, 64, 256]
LEAST_FLUX_SPEED_UP = 1.3


def llama(binary: Path) -> bool:
    print(f"| Weights | {' | '.join(STEPS)} | Memory |\n" + "| --- " * 6 + "|")
    plain, passed = bench_steps(binary, shape(LLAMA), STEPS), True
    row("bf16", *(f"{it['ms']:.3f}" for it in plain), "", is_met=True)
    keys = json.loads(shape(LLAMA).read_text())
    # The embedding and the head stay in bf16.
    tables = 2 * 2 * keys["vocab_size"] * keys["hidden_size"]
    for name, (config, (targets, most_memory)) in FORMATS.items():
        ours = bench_steps(binary, shape(LLAMA, quantization_config=config), STEPS)
        ratios = [base["ms"] / it["ms"] for base, it in zip(plain, ours, strict=True)]
        memory = (ours[0]["weight_bytes"] - tables) / (plain[0]["weight_bytes"] - tables)
        cells = [f"{it['ms']:.3f} ({ratio:.2f}x)" for it, ratio in zip(ours, ratios, strict=True)]
        is_quick = all(ratio >= least for ratio, least in zip(ratios, targets, strict=True))
        passed &= row(name, *cells, f"{memory:.1%}", is_met=is_quick and memory <= most_memory)
    return passed


def humming(binary: Path) -> bool:
    """Ours are timed in their places in a step, with the norm or activation that is fused in."""
    print(f"| Tokens | {' | '.join(MATMULS.values())} | Ratio of the sums |\n" + "| --- " * 6 + "|")
    peer = [SCRIPTS / "peers/humming_int4.py", ",".join(map(str, TOKENS)), *MATMULS.values()]
    times = json.loads(output_of(sys.executable, *peer).splitlines()[-1])
    config = shape(LLAMA, quantization_config=INT4, num_hidden_layers=8)
    steps = bench_steps(binary, config, [f"decode:{count}x48" for count in TOKENS], "--profile")
    passed = True
    for count, step in zip(TOKENS, steps, strict=True):
        launches = sorted(step["profile"], key=lambda it: -it["launches"])
        ours = [
            next(it["microseconds"] for it in launches if word in it["kernel"]) for word in MATMULS
        ]
        theirs = [times[size][str(count)] for size in MATMULS.values()]
        cells = [f"{own:.1f}; {other:.1f}" for own, other in zip(ours, theirs, strict=True)]
        ratio = sum(theirs) / sum(ours)
        passed &= row(count, *cells, f"{ratio:.2f}x", is_met=ratio >= 1)
    return passed


def flux(binary: Path) -> bool:
    print("| Flux.1-dev in bf16, ms | In FP8, ms | Ratio |\n" + "| --- " * 3 + "|")
    plain, ours = (
        bench(binary, shape("flux.1-dev"), STEP, *flags)["ms"]
        for flags in ([], ["--quantize", "fp8"])
    )
    cells = [f"{plain:.1f}", f"{ours:.1f}", f"{plain / ours:.2f}x"]
    return row(*cells, is_met=plain >= LEAST_FLUX_SPEED_UP * ours)


def main() -> None:
    parts = {it.__name__: it for it in (llama, humming, flux)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--tests", type=Path, help="a build of tests/cuda, in place of cargo")
    parser.add_argument("--unchecked", action="store_true", help="leave out the comparison")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()

    passed = arguments.unchecked or matmuls_match(arguments.tests, "llama_8b")
    print(query_gpu("name") + ("" if passed else "; the matmuls DO NOT MATCH"))
    for name in arguments.parts:
        print(flush=True)
        passed &= parts[name](arguments.binary)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
