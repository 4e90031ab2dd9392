#!/usr/bin/env python3
"""Times a whole Flux.1-dev picture, its VAE and BERT-base beside their compiled peers, on one GPU.

Pictures and vectors come from `serve`. A picture's time includes HTTP and the PNG, and BERT's is
given with and without HTTP. The weights are random, and take 35 GB in the temporary folder.
Exits 0 if every result agrees with the peer's and every target is met. Needs torch, diffusers,
transformers, Pillow and nvidia-smi.
"""

import argparse
import array
import base64
import json
import math
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from conformance import read_picture
from measure import (
    GIB,
    ON_GPU,
    SCRIPTS,
    UNTUNED,
    Job,
    bench,
    output_of,
    passes_cases,
    query_gpu,
    row,
)
from serving import served

PICTURE_SHAPES = ["flux.1-dev", "clip-l", "t5-xxl", "flux.1-vae"]
PROMPT, SIZE, STEPS, TEXTS, REPEATS = "A red fox in the snow", 1024, 28, 256, 10
# The least ratio of the peer's time to ours.
TARGETS = {"picture": 1.12, "picture in FP8": 1.5, "VAE": 1.0, "BERT": 1.5}
MAX_EXTRA_MEMORY = 4 * GIB


def post(port: int, path: str, body: object, repeats: int) -> tuple[Any, float]:
    """The answer, and the median time in ms. The first request does not count."""
    url, headers = f"http://127.0.0.1:{port}/v1/{path}", {"Content-Type": "application/json"}
    request, times = urllib.request.Request(url, json.dumps(body).encode(), headers), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        with urllib.request.urlopen(request) as response:
            answer = response.read()
        times.append(time.perf_counter() - start)
    return json.loads(answer), statistics.median(times[1:]) * 1000


def inference_seconds(port: int) -> float:
    """From tokens to vectors on the host, as the server has summed it over all texts."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = response.read().decode().splitlines()
    return float(next(it for it in lines if "inference_time_seconds_sum" in it).split()[-1])


def report(name: str, agrees: bool, theirs: float, ours: float) -> bool:
    cells = ["yes" if agrees else "NO", f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"]
    target = TARGETS[name]
    return row(name, *cells, f"{target}x", is_met=agrees and theirs / ours >= target)


def distance(first: Path, second: Path) -> float:
    a, b = (read_picture(path)["pixels"][2] for path in (first, second))
    return sum(abs(x - y) for x, y in zip(a, b, strict=True)) / len(a)


def pictures(binary: Path, folder: Path) -> list[bool]:
    configs = [SCRIPTS / "shapes" / f"{name}.json" for name in PICTURE_SHAPES]
    job = [f"--prompt={PROMPT}", f"--steps={STEPS}"]
    peer = [sys.executable, SCRIPTS / "peers/diffusers_picture.py", folder, *configs]
    theirs = json.loads(output_of(*peer, *job, f"--size={SIZE}"))
    pipeline, sizes = folder / "pipeline", [f"--height={SIZE}", f"--width={SIZE}"]
    ours = bench(binary, pipeline / "vae", Job("step", 1, 1), UNTUNED, *sizes)["ms"]
    agrees = passes_cases(binary, str(folder), "--dtype", "bf16")
    verdicts, extra = [report("VAE", agrees, theirs["vae_ms"], ours)], list[int]()

    # As for the reference cases, twice diffusers' own error.
    rounding = max(distance(folder / "wide.png", folder / "narrow.png"), 0.5)
    body = dict(prompt=PROMPT, size=f"{SIZE}x{SIZE}", num_inference_steps=STEPS)

    def meets(name: str, *flags: str) -> bool:
        files = ["--inputs", folder / "noise.safetensors", "--output", folder / "ours.png"]
        output_of(binary, "generate", pipeline, *job, *sizes, *files, *ON_GPU, *flags)
        error = distance(folder / "wide.png", folder / "ours.png")
        print(f"Off by {error:.2f} of 255, and diffusers by {rounding:.2f}", file=sys.stderr)
        idle = int(query_gpu("memory.used"))
        with served(binary, pipeline, *ON_GPU, *flags) as port:
            _, ours = post(port, "images/generations", body, 3)
            for side in [] if extra else [SIZE, 2 * SIZE]:
                brief = dict(body, size=f"{side}x{side}", num_inference_steps=1)
                post(port, "images/generations", brief, 1)
                weights = sum(file.stat().st_size for file in pipeline.glob("*/*.safetensors"))
                extra.append(((int(query_gpu("memory.used")) - idle) << 20) - weights)
        return report(name, error <= 2 * rounding, theirs["picture_ms"], ours)

    verdicts.append(meets("picture", UNTUNED))
    verdicts.append(meets("picture in FP8", UNTUNED, "--quantize=fp8"))
    for side, used, most in [
        (SIZE, extra[0], MAX_EXTRA_MEMORY),
        (2 * SIZE, extra[1], 4 * extra[0]),
    ]:
        name = f"GiB beyond the weights, at {side} x {side}"
        cells = [name, "", "", f"{used / GIB:.2f}", "", f"{most / GIB:.2f}"]
        verdicts.append(row(*cells, is_met=used <= most))
    return verdicts


def vectors(binary: Path, folder: Path) -> list[bool]:
    peer = [sys.executable, SCRIPTS / "peers/transformers_bert.py", folder]
    theirs = json.loads(output_of(*peer, SCRIPTS / "shapes/bert-base.json", f"--texts={TEXTS}"))
    with served(binary, folder, *ON_GPU, UNTUNED) as port:
        body = dict(input=theirs["tokens"], encoding_format="base64")
        post(port, "embeddings", body, 1)
        before = inference_seconds(port)
        answer, over_http = post(port, "embeddings", body, REPEATS)
        ours = (inference_seconds(port) - before) * 1000 / (TEXTS * (1 + REPEATS))
    print(f"BERT with HTTP and JSON: {over_http:.1f} ms, {theirs['ms'] / over_http:.2f}x")
    found = array.array("f", b"".join(base64.b64decode(it["embedding"]) for it in answer["data"]))
    wanted = [value for vector in theirs["vectors"] for value in vector]
    error = math.dist(found, wanted) / math.hypot(*wanted)
    return [report("BERT", error <= 2 * theirs["bf16_error"], theirs["ms"], ours)]


def main() -> None:
    jobs = dict(vectors=vectors, pictures=pictures)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    arguments = parser.parse_args()
    print(f"{query_gpu('name')}, driver {query_gpu('driver_version')}\n")
    print("| Job | Agrees | Peer, ms | ms | Ratio | Target |\n" + "| --- " * 6 + "|")
    verdicts = []
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            verdicts += jobs[job](arguments.binary, Path(folder))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
