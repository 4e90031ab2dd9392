"""What the GPU benchmarks share: running `bench`, and checking the binary that is timed."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parent
SCRATCH = tempfile.TemporaryDirectory()
ON_GPU = ["--device", "cuda", "--dtype", "bf16"]
UNTUNED = "--no-tuning"
GIB = 1 << 30
MAX_EXTRA_MEMORY = 2 * GIB


@dataclass(frozen=True)
class Job:
    name: str
    batch: int
    context: int

    def __str__(self) -> str:
        return f"{self.name}, {self.batch} x {self.context}"


DECODE, BATCH_DECODE, PREFILL = (
    Job("decode", 1, 128),
    Job("decode", 32, 128),
    Job("prefill", 1, 2048),
)


def written(name: str, config: dict[str, Any]) -> Path:
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name)) / f"{name}.json"
    path.write_text(json.dumps(config))
    return path


def shape(name: str, **changes: object) -> Path:
    """A copy of a config in `shapes/` with some keys changed. `None` removes one."""
    keys = json.loads((SCRIPTS / "shapes" / f"{name}.json").read_text()) | changes
    return written(name, {key: value for key, value in keys.items() if value is not None})


def row(*cells: object, is_met: bool) -> bool:
    print("|", " | ".join(map(str, cells)), "|" if is_met else "| missed", flush=True)
    return is_met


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


def matmuls_match(tests: Path | None, *models: str) -> bool:
    """Compares the quantised matmuls of these models with the CPU's, by a build of tests/cuda."""
    cargo = ["cargo", "test", "--release", "--test=cuda", "--"]
    command = [*([str(tests)] if tests else cargo), "--ignored"]
    command += [f"each_matmul_of_{model}" for model in models]
    report = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True).stdout
    print(report, file=sys.stderr)
    return "test result: ok" in report and " 0 passed" not in report


def bench_steps(
    binary: Path, config: Path, steps: Iterable[str], *more: object
) -> list[dict[str, Any]]:
    flags = ["--job", "mixed", *(f"--step={step}" for step in steps), *more]
    lines = output_of(binary, "bench", config, *ON_GPU, "--json", *flags).splitlines()
    return [json.loads(line) for line in lines]


def bench(binary: Path, config: Path, job: Job, *more: str) -> dict[str, Any]:
    flags = ["--job", job.name, "--batch", job.batch, "--context", job.context, *more]
    result: dict[str, Any] = json.loads(
        output_of(binary, "bench", config, *ON_GPU, "--json", *flags)
    )
    return result


@cache
def ceiling_gb_per_s(binary: Path) -> float:
    """What a kernel that only reads achieves on this card."""
    small = SCRIPTS / "shapes/llama-3.2-1b.json"
    return float(bench(binary, small, DECODE, "--profile")["ceilings"]["gb_per_s"])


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
