#!/usr/bin/env python3
"""Times the DeepSeek 16B shape on one H100, in bf16, with two streams and with one.

No peer comes close on this shape, so the targets are shares of what the card can do. The same
binary first passes conformance on four layers of it. Exits 0 if that passes and each target is met.
"""

import argparse
import sys
from pathlib import Path

from measure import (
    BATCH_DECODE,
    DECODE,
    PREFILL,
    SCRIPTS,
    bench,
    ceiling_gb_per_s,
    conforms,
    query_gpu,
)

CONFIG = SCRIPTS / "shapes/deepseek-16b.json"
TARGETS = {DECODE: ("of_ceiling", 0.6), PREFILL: ("tflop_per_s", 300)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    binary = parser.parse_args().binary

    passed = conforms(binary, CONFIG, ["f32", "bf16"], "--layers", 4)
    print(f"{query_gpu('name')}; conformance {'passes' if passed else 'FAILS'}\n")
    print("| Job | ms | On one stream, ms | GB/s | Of the ceiling | TFLOP/s | Target |")
    print("| --- " * 7 + "|")
    for job in (DECODE, BATCH_DECODE, PREFILL):
        ours, serial = bench(binary, CONFIG, job), bench(binary, CONFIG, job, "--no-overlap")
        ours["of_ceiling"] = ours["gb_per_s"] / ceiling_gb_per_s(binary)
        target = ""
        if job in TARGETS:
            rate, least = TARGETS[job]
            passed &= ours[rate] >= least
            target = f"{least:g} {rate}" + ("" if ours[rate] >= least else ", MISSED")
        cells = [
            str(job),
            f"{ours['ms']:.3f}",
            f"{serial['ms']:.3f}",
            f"{ours['gb_per_s']:.0f}",
            f"{ours['of_ceiling']:.0%}",
            f"{ours['tflop_per_s']:.0f}",
            target,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
