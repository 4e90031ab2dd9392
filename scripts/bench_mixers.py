#!/usr/bin/env python3
"""Times the delta rule against fla-core's, and attention with sinks or ALiBi against plain.

Ours are the times of `bench --profile`, in bf16. The same binary first passes conformance at the
shapes that are timed. Exits 0 if that and every target holds.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from measure import SCRIPTS, Job, bench, conforms, output_of, query_gpu, written

DELTA, SINKS = (SCRIPTS / f"shapes/{name}.json" for name in ["qwen3.5-35b-a3b", "gpt-oss-20b"])
DELTA_JOBS = [
    Job("decode", 1, 128),
    Job("decode", 32, 128),
    Job("prefill", 1, 2048),
    Job("prefill", 1, 8192),
]
ATTENTION_JOBS = [Job("decode", 1, 4096), Job("decode", 32, 1024), Job("prefill", 1, 8192)]
MOST_SLOWDOWN = 1.05
# All else is small, so that a run loads quickly.
SMALL = dict(
    vocab_size=4096, num_hidden_layers=4, intermediate_size=256, max_position_embeddings=131072
)
BLOOM = dict(SMALL, model_type="bloom", hidden_size=4096, num_attention_heads=32)


def pairs() -> dict[str, list[dict[str, Any]]]:
    """Models with and without a feature, whose attention is otherwise the same."""
    sinks = json.loads(SINKS.read_text()) | SMALL | dict(layer_types=["full_attention"] * 4)
    unrotated = dict(model_type="smollm3", num_key_value_heads=32, no_rope_layers=[0] * 4)
    return dict(sinks=[sinks, sinks | dict(model_type="llama")], ALiBi=[BLOOM, BLOOM | unrotated])


def kernel_time(binary: Path, config: dict[str, Any], job: Job, kernel: str) -> float:
    rows = bench(binary, written("config", config), job, "--profile")["profile"]
    return float(next(row["microseconds"] for row in rows if kernel in row["kernel"]))


def report(name: str, job: Job, ours: float, other: float, most: float) -> bool:
    is_met = ours <= most * other
    ratio = f"{ours / other:.2f}{'' if is_met else ', MISSED'}"
    print(f"| {name} | {job} | {ours:.1f} | {other:.1f} | {ratio} |", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--unchecked", action="store_true", help="leave out conformance")
    arguments = parser.parse_args()
    binary = arguments.binary

    passed = arguments.unchecked or all(
        conforms(binary, config, ["bf16"], "--layers", 4, "--vocab", 4096)
        for config in [DELTA, SINKS, written("bloom", BLOOM)]
    )
    print(f"{query_gpu('name')}\n\n| Kernel | Job | Ours, us | The other, us | Ratio |")
    print("| --- " * 5 + "|")
    for name, configs in pairs().items():
        for job in ATTENTION_JOBS:
            shaped, plain = (kernel_time(binary, config, job, "attend") for config in configs)
            passed &= report(
                f"Attention with {name}, against plain", job, shaped, plain, MOST_SLOWDOWN
            )

    jobs = [
        f"{job.name}:{job.batch if job.name == 'decode' else job.context}" for job in DELTA_JOBS
    ]
    peer = json.loads(
        output_of(sys.executable, SCRIPTS / "peers/fla_delta_rule.py", DELTA, *jobs).splitlines()[
            -1
        ]
    )
    config = json.loads(DELTA.read_text()) | SMALL | dict(num_experts=8)
    for job, name in zip(DELTA_JOBS, jobs, strict=True):
        ours = kernel_time(binary, config, job, "delta_scan")
        passed &= report("The delta rule, against fla-core", job, ours, peer[name], 1)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
