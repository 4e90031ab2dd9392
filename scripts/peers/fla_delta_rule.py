"""Times fla-core's gated delta rule in a CUDA graph, and prints microseconds for one layer as JSON.

usage: fla_delta_rule.py CONFIG.json JOB..     A job is `decode:BATCH` or `prefill:TOKENS`.
As in our op, q and k are normalised and the decay is known beforehand. Each layer has a state.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

LAYERS = 12
REPLAYS = 10


def microseconds(config: dict[str, Any], job: str) -> float:
    kind, size = job.split(":")
    batch, tokens = (int(size), 1) if kind == "decode" else (1, int(size))
    rule = fused_recurrent_gated_delta_rule if kind == "decode" else chunk_gated_delta_rule
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key, value = config["linear_key_head_dim"], config["linear_value_head_dim"]
    q, k = (
        torch.nn.functional.normalize(torch.randn(batch, tokens, key_heads, key), dim=-1).bfloat16()
        for _ in range(2)
    )
    v = torch.randn(batch, tokens, heads, value).bfloat16()
    decay, beta = -0.1 * torch.rand(batch, tokens, heads), torch.rand(batch, tokens, heads)
    states = [torch.randn(batch, heads, key, value) for _ in range(LAYERS)]

    def run() -> list[Any]:
        return [
            rule(q, k, v, g=decay, beta=beta, initial_state=state, output_final_state=True)
            for state in states
        ]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    graph.replay()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    assert results[0][0].isfinite().all()
    return float(start.elapsed_time(end)) * 1000 / REPLAYS / LAYERS


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    config = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({job: microseconds(config, job) for job in sys.argv[2:]}))
