#!/usr/bin/env python3
"""Times the Mamba2-2.7B shape on one H100, in bf16.

The targets are shares of what the card can do. Longer prompts must take time in proportion, and no
more memory. The same binary first passes conformance at that shape. Exits 0 if all of that holds.
"""

import argparse
import sys
from pathlib import Path

from measure import (
    BATCH_DECODE,
    DECODE,
    PREFILL,
    SCRIPTS,
    Job,
    bench,
    ceiling_gb_per_s,
    conforms,
    query_gpu,
)

CONFIG = SCRIPTS / "shapes/mamba2-2.7b.json"
TARGETS = {DECODE: ("of_ceiling", 0.7), PREFILL: ("tflop_per_s", 350)}
LONG_PREFILLS = [Job("prefill", 1, tokens) for tokens in (8192, 65536)]
# How much slower a token of a long prompt may be. The card's clock falls under a long load.
MOST_SLOWDOWN = 1.1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    binary = parser.parse_args().binary

    passed = conforms(binary, CONFIG, ["f32", "bf16"])
    print(f"{query_gpu('name')}; conformance {'passes' if passed else 'FAILS'}\n")
    print("| Job | ms | GB/s | Of the ceiling | TFLOP/s | State, MiB | Target |")
    print("| --- " * 7 + "|")
    results = {}
    for job in (DECODE, BATCH_DECODE, PREFILL, *LONG_PREFILLS):
        ours = results[job] = bench(binary, CONFIG, job)
        target, met = "", True
        ours["of_ceiling"] = ours["gb_per_s"] / ceiling_gb_per_s(binary)
        if job in TARGETS:
            rate, least = TARGETS[job]
            target, met = f"{least:g} {rate}", ours[rate] >= least
        elif job in LONG_PREFILLS:
            short = results[PREFILL]
            most = MOST_SLOWDOWN * short["ms"] * job.context / PREFILL.context
            target = f"{most:.0f} ms, and no more state"
            met = ours["ms"] <= most and ours["cache_bytes"] <= short["cache_bytes"]
        passed &= met
        cells = [
            str(job),
            f"{ours['ms']:.3f}",
            f"{ours['gb_per_s']:.0f}",
            f"{ours['of_ceiling']:.0%}",
            f"{ours['tflop_per_s']:.0f}",
            f"{ours['cache_bytes'] / 2**20:.0f}",
            target + ("" if met else ", MISSED"),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
