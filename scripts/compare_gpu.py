#!/usr/bin/env python3
"""Times shardwright beside compiled PyTorch on one GPU, in bf16, and prints the table.

For each shape, the same binary first passes conformance on a full-size case, whole and token by
token, so the kernels that are timed are the kernels that were checked. Exits 0 if every check
passes and every target is met. Needs torch, transformers, safetensors and nvidia-smi.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parent
GIB = 1 << 30
MAX_EXTRA_MEMORY = 2 * GIB


@dataclass(frozen=True)
class Job:
    name: str
    batch: int
    context: int


DECODE, BATCH_DECODE, PREFILL = (
    Job("decode", 1, 128),
    Job("decode", 32, 128),
    Job("prefill", 1, 2048),
)

# The least ratio of the peer's time to ours.
TARGETS = {
    "llama-3.2-1b": {DECODE: 1.2, BATCH_DECODE: 0.9, PREFILL: 0.9},
    "llama-3.1-8b": {DECODE: 1.1, BATCH_DECODE: 0.9, PREFILL: 0.9},
}


def output_of(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def query_gpu(field: str) -> str:
    return output_of(
        "nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"
    ).strip()


def passes_cases(binary: Path, cases: str, *flags: str) -> bool:
    command = [sys.executable, str(SCRIPTS / "conformance.py"), str(binary), "--cases", cases]
    command += ["--device", "cuda", *flags]
    return subprocess.run(command, check=False, stdout=sys.stderr).returncode == 0


def conforms(binary: Path, config: Path, dtypes: list[str], *case_flags: object) -> bool:
    with tempfile.TemporaryDirectory() as cases:
        output_of(sys.executable, SCRIPTS / "peers/full_size_case.py", config, cases, *case_flags)
        mappings = ["--mappings=", "--mappings=--chunk 1 --max-batch 1"]
        return passes_cases(binary, cases, "--dtype", *dtypes, *mappings)


def peer_times(config: Path) -> dict[tuple[str, int], float]:
    lines = output_of(sys.executable, SCRIPTS / "peers/torch_llama.py", config).splitlines()
    return {(result["job"], result["batch"]): result["ms"] for result in map(json.loads, lines)}


def bench(binary: Path, config: Path, job: Job, *more: str) -> dict[str, Any]:
    flags = ["--job", job.name, "--batch", job.batch, "--context", job.context, *more]
    result: dict[str, Any] = json.loads(
        output_of(binary, "bench", config, "--device", "cuda", "--dtype", "bf16", "--json", *flags)
    )
    return result


def extra_memory(binary: Path, config: Path, job: Job, *more: str) -> int:
    """The peak bytes beyond weights and cache, in a run of its own: polling disturbs the timing."""
    idle = peak = int(query_gpu("memory.used"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench, binary, config, job, *more)
        while not running.done():
            peak = max(peak, int(query_gpu("memory.used")))
            time.sleep(0.01)
    result = running.result()
    return int(((peak - idle) << 20) - result["weight_bytes"] - result.get("cache_bytes", 0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--shapes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--check",
        nargs="+",
        default=["bf16"],
        metavar="DTYPE",
        help="types to check conformance in",
    )
    args = parser.parse_args()

    passed = True
    rows = [
        "| Shape | Job | PyTorch, ms | shardwright, ms | Ratio | Target | GB/s | TFLOP/s |",
        "| --- " * 8 + "|",
    ]
    notes = [f"{query_gpu('name')}, driver {query_gpu('driver_version')}"]
    for shape in args.shapes:
        config = SCRIPTS / "shapes" / f"{shape}.json"
        correct = conforms(args.binary, config, args.check)
        peer = peer_times(config)
        for job, target in TARGETS[shape].items():
            theirs, ours = peer[job.name, job.batch], bench(args.binary, config, job)
            ratio = theirs / ours["ms"]
            passed &= ratio >= target
            cells = [
                shape,
                f"{job.name}, {job.batch} x {job.context}",
                f"{theirs:.3f}",
                f"{ours['ms']:.3f}",
                f"{ratio:.2f}x",
                f"{target}x" if ratio >= target else f"{target}x, MISSED",
                f"{ours['gb_per_s']:.0f}",
                f"{ours['tflop_per_s']:.0f}",
            ]
            rows.append(f"| {' | '.join(cells)} |")
            print(rows[-1], file=sys.stderr)
        extra = max(extra_memory(args.binary, config, job) for job in (BATCH_DECODE, PREFILL))
        passed &= correct and 0 < extra < MAX_EXTRA_MEMORY
        verdict = "passes" if correct else "FAILS"
        notes.append(
            f"{shape}: conformance {verdict}; {extra / GIB:.2f} GiB beyond weights and cache"
        )
    print(*rows, "", *notes, sep="\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
