"""The clock of the peers that are timed from the host."""

import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def median_ms(work: Callable[[], object], repeats: int) -> float:
    """`work` must wait for its result. Its first run compiles, and does not count."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000
