#!/usr/bin/env python3
"""Times several shapes in bf16, beside PyTorch, diffusers or the card's ceiling, against targets.

Every shape is tuned, in a cache of its own, and the same binary then passes conformance at its real
widths, so the kernels that are timed are the kernels that were checked. Exits 0 if every check
passes and every target is met. Needs torch, transformers, diffusers and nvidia-smi.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import bench_diffusion
from conformance import read_tensors
from measure import (
    BATCH_DECODE,
    DECODE,
    GIB,
    MAX_EXTRA_MEMORY,
    ON_GPU,
    PREFILL,
    SCRIPTS,
    Job,
    bench,
    ceiling_gb_per_s,
    extra_memory,
    output_of,
    passes_cases,
    query_gpu,
)

FLUX = "flux.1-dev"
# The layers that conformance runs. The first shape is whole, since `generate` is timed on it.
CHECKED_LAYERS = {"llama-3.2-1b": 16, "llama-3.1-8b": 4, "deepseek-16b": 4, "mamba2-2.7b": 8}
# Few enough that transformers has room for all the shapes at once.
CHECKED_TOKENS = 500
# A case has two sequences, so these give steps of 2,048, 1, 8 and 32 tokens.
CHECKED_STEPS = ["--graph-tokens 2048", "--chunk 1 --max-batch 1", "--chunk 4", "--chunk 16"]

BATCHES = {Job("decode", 8, 128): 1.15, BATCH_DECODE: 1.15}
PROMPTS = {PREFILL: 1.08, Job("prefill", 1, 8192): 1.08}
LONG_CONTEXTS = {Job("decode", 1, 8192): 0.8, Job("decode", 32, 8192): 0.8}
# The least ratio of the peer's time to ours, and the least share of the memory's bandwidth.
OVER_PEER = {
    "llama-3.2-1b": {DECODE: 1.4} | BATCHES | PROMPTS,
    "llama-3.1-8b": {DECODE: 1.2} | BATCHES | PROMPTS,
}
OF_CEILING = {
    "llama-3.2-1b": LONG_CONTEXTS,
    "llama-3.1-8b": LONG_CONTEXTS,
    "deepseek-16b": {DECODE: 0.7},
    "mamba2-2.7b": {DECODE: 0.78},
}
OVER_DIFFUSERS = 1.12
GENERATE_OVER_BENCH = 1 / 1.03
# They include the capture of the graph, which `bench` leaves out too.
FIRST_TOKENS = 4


@dataclass(frozen=True)
class Row:
    shape: str
    job: object
    ms: float
    against: str
    their_ms: float
    target: float

    def is_met(self) -> bool:
        return self.their_ms / self.ms >= self.target

    def __str__(self) -> str:
        form = "{:.1%}" if self.against == "ceiling" else "{:.3f}x"
        times = f"{self.ms:.3f} | {self.against} | {self.their_ms:.3f}"
        target = form.format(self.target) + ("" if self.is_met() else ", missed")
        ratio = form.format(self.their_ms / self.ms)
        return f"| {self.shape} | {self.job} | {times} | {ratio} | {target} |"


def config_of(shape: str) -> Path:
    return SCRIPTS / "shapes" / f"{shape}.json"


def tune(binary: Path, shape: str) -> None:
    sizes = [] if shape == FLUX else ["--max-batch", "32", "--graph-tokens", "2048"]
    print(output_of(binary, "tune", config_of(shape), *ON_GPU, *sizes), file=sys.stderr)


def conforms(binary: Path, shape: str, cases: Path) -> bool:
    if shape == FLUX:
        return bench_diffusion.conforms(binary, config_of(shape))
    maker, layers = SCRIPTS / "peers/full_size_case.py", CHECKED_LAYERS[shape]
    sizes = ["--layers", layers, "--tokens", CHECKED_TOKENS]
    output_of(sys.executable, maker, config_of(shape), cases, *sizes)
    write_tokenizer(cases / shape)
    mappings = [f"--mappings={flags}" for flags in CHECKED_STEPS]
    passed = passes_cases(binary, str(cases), "--dtype", "bf16", *mappings)
    return passed and (shape not in OVER_PEER or draws_likeliest(binary, cases / shape))


def draws_likeliest(binary: Path, checkpoint: Path) -> bool:
    """Checks the prefill that is timed, which keeps no logits. Rounding may swap the top two."""
    ids = read_tensors(checkpoint / "inputs.safetensors")["input_ids"][2].cast("q")
    _, (*_, width), expected = read_tensors(checkpoint / "expected.safetensors")["logits"]
    logits = expected.cast("f")[-width:].tolist()
    flags = ["--prompt", words_of(ids[-CHECKED_TOKENS:]), "--max-tokens", 1, "--graph-tokens", 2048]
    word = output_of(binary, "generate", checkpoint, *ON_GPU, *flags)
    shortfall = 1 - logits[int(word.strip("w \n"))] / max(logits)
    case = json.loads((checkpoint.parent / "cases.json").read_text())[checkpoint.name]
    print(f"{checkpoint.name}: the first token is {shortfall:.1e} below the top", file=sys.stderr)
    return bool(shortfall <= 2 * case["bf16_error"])


def beside_torch(binary: Path, shape: str) -> Iterator[Row]:
    config, jobs = config_of(shape), OVER_PEER[shape]
    sizes = ["--batch", *(job.batch for job in jobs if job.name == "decode")]
    sizes += ["--prefill", *(job.context for job in jobs if job.name == "prefill")]
    lines = output_of(sys.executable, SCRIPTS / "peers/torch_llama.py", config, *sizes).splitlines()
    for (job, target), line in zip(jobs.items(), lines, strict=True):
        ms = bench(binary, config, job)["ms"]
        yield Row(shape, job, ms, "PyTorch", json.loads(line)["ms"], target)


def beside_ceiling(binary: Path, shape: str) -> Iterator[Row]:
    for job, target in OF_CEILING[shape].items():
        ours = bench(binary, config_of(shape), job)
        least_ms = ours["ms"] * ours["gb_per_s"] / ceiling_gb_per_s(binary)
        yield Row(shape, job, ours["ms"], "ceiling", least_ms, target)


def beside_diffusers(binary: Path) -> Row:
    config, sample = config_of(FLUX), bench_diffusion.TARGETS[FLUX]
    theirs = bench_diffusion.peer_ms(config, sample)
    ms = bench(binary, config, bench_diffusion.STEP, *sample.flags())["ms"]
    return Row(
        FLUX, f"step, {sample.width} x {sample.height}", ms, "diffusers", theirs, OVER_DIFFUSERS
    )


def words_of(ids: Iterable[int]) -> str:
    return " ".join(f"w{token}" for token in ids)


def write_tokenizer(checkpoint: Path) -> None:
    """Each token is a word."""
    size = json.loads((checkpoint / "config.json").read_text())["vocab_size"]
    words = {f"\u2581w{token}": token for token in range(size)}
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "\u2581w0"}
    tokenizer = {"model": model, "pre_tokenizer": spaces, "decoder": spaces}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))


def beside_bench(binary: Path, checkpoint: Path) -> Row:
    """The mean time between words, as the reader of the command's output sees it."""
    prompt = words_of(range(DECODE.context))
    command = [str(binary), "generate", str(checkpoint), *ON_GPU, "--prompt", prompt]
    command += "--max-tokens 128 --temperature 0.8 --top-p 0.9 --seed 0".split()
    arrivals: list[float] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout and (text := process.stdout.read(4096)):
            arrivals += [time.perf_counter()] * text.count(b"w")
    if process.returncode:
        sys.exit("generate failed")
    arrivals = arrivals[FIRST_TOKENS:]
    ms = 1e3 * (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)
    theirs = bench(binary, checkpoint, DECODE)["ms"]
    return Row(checkpoint.name, "generate, top-p", ms, "bench", theirs, GENERATE_OVER_BENCH)


def rows(binary: Path, shapes: list[str], folder: Path) -> Iterator[Row]:
    for shape in shapes:
        if shape in OVER_PEER:
            yield from beside_torch(binary, shape)
        if shape in OF_CEILING:
            yield from beside_ceiling(binary, shape)
        if shape == next(iter(CHECKED_LAYERS)):
            yield beside_bench(binary, folder / shape / shape)
        if shape == FLUX:
            yield beside_diffusers(binary)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    known = [*CHECKED_LAYERS, FLUX]
    parser.add_argument("--shapes", nargs="+", choices=known, default=known)
    arguments = parser.parse_args()
    binary, shapes = arguments.binary, arguments.shapes

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        os.environ.setdefault("SHARDWRIGHT_CACHE", str(folder / "cache"))
        for shape in shapes:
            tune(binary, shape)
        passed = all(list(pool.map(lambda it: conforms(binary, it, folder / it), shapes)))
        card = f"{query_gpu('name')}, driver {query_gpu('driver_version')}"
        print(f"{card}; conformance {'passes' if passed else 'FAILS'}\n")
        print("| Shape | Job | ms | Against | Its ms | Ratio | Target |")
        print("| --- | --- | ---: | --- | ---: | ---: | --- |")
        for row in rows(binary, shapes, folder):
            passed &= row.is_met()
            print(row, flush=True)
        for shape in sorted(OVER_PEER.keys() & shapes):
            extra = extra_memory(binary, config_of(shape), PREFILL)
            passed &= 0 < extra < MAX_EXTRA_MEMORY
            print(f"\n{shape} holds {extra / GIB:.2f} GiB beyond weights and cache")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
