#!/usr/bin/env python3
"""Times Llama-3.1-8B and Flux.1-dev in FP8 and NVFP4 beside our own bf16, on one H100.

First each matmul that is timed is compared with the CPU's, at its real shape. Exits 0 if that
passes and every target is met.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_diffusion import STEP
from measure import BATCH_DECODE, DECODE, PREFILL, SCRIPTS, Job, bench, query_gpu


@dataclass(frozen=True)
class Format:
    # Without one, the weights are converted while they load.
    quantization_config: dict[str, Any] | None
    # The least speed-up of each job, or 0.
    speedups: dict[Job, float]
    # The most that quantised layers may take of their memory in bf16.
    memory: float = 0.52


FP8_SPEEDUPS = {DECODE: 1.6, BATCH_DECODE: 0, PREFILL: 1.35}
SHAPES = {
    "llama-3.1-8b": {
        "fp8, static": Format({"quant_algo": "FP8"}, FP8_SPEEDUPS),
        "fp8, converted": Format(None, FP8_SPEEDUPS),
        "fp8 blocks": Format(
            {"quant_method": "fp8", "weight_block_size": [128, 128]}, FP8_SPEEDUPS
        ),
        "nvfp4": Format({"quant_algo": "NVFP4"}, {DECODE: 2.2, BATCH_DECODE: 0, PREFILL: 0}, 0.3),
    },
    "flux.1-dev": {"fp8, converted": Format(None, {STEP: 1.3})},
}


def matmuls_match(tests: Path | None) -> bool:
    cargo = ["cargo", "test", "--release", "--test=cuda", "--"]
    command = [*([str(tests)] if tests else cargo), "--ignored", "each_matmul_of_llama"]
    return subprocess.run(command, check=False, stdout=sys.stderr).returncode == 0


def bench_in(form: Format, binary: Path, config: Path, job: Job) -> dict[str, Any]:
    if form.quantization_config is None:
        return bench(binary, config, job, "--quantize", "fp8")
    keys = json.loads(config.read_text()) | {"quantization_config": form.quantization_config}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(keys, file)
        file.flush()
        return bench(binary, Path(file.name), job)


def table_bytes(config: Path) -> int:
    """Of a language model's embedding and head, which stay in bf16."""
    keys = json.loads(config.read_text())
    return int(2 * 2 * keys.get("vocab_size", 0) * keys.get("hidden_size", 0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--tests", type=Path, help="a build of tests/cuda.rs, in place of cargo")
    arguments = parser.parse_args()

    passed = matmuls_match(arguments.tests)
    print(f"{query_gpu('name')}; the matmuls {'match' if passed else 'DO NOT MATCH'}\n")
    print("| Shape | Weights | Job | bf16, ms | ms | Speed-up | Target | Memory |")
    print("| --- " * 8 + "|")
    for shape, formats in SHAPES.items():
        config = SCRIPTS / "shapes" / f"{shape}.json"
        jobs = next(iter(formats.values())).speedups
        plain = {job: bench(arguments.binary, config, job) for job in jobs}
        tables = table_bytes(config)
        for name, form in formats.items():
            for job, target in form.speedups.items():
                base, ours = plain[job], bench_in(form, arguments.binary, config, job)
                speedup = base["ms"] / ours["ms"]
                memory = (ours["weight_bytes"] - tables) / (base["weight_bytes"] - tables)
                passed &= speedup >= target and memory <= form.memory
                cells = [
                    shape,
                    name,
                    str(job),
                    f"{base['ms']:.3f}",
                    f"{ours['ms']:.3f}",
                    f"{speedup:.2f}x",
                    f"{target or ''}" + ("" if speedup >= target else ", MISSED"),
                    f"{memory:.1%}" + ("" if memory <= form.memory else ", MISSED"),
                ]
                print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
