"""Times Humming's int4 GEMM in a CUDA graph, and prints microseconds for each as JSON.

usage: humming_int4.py TOKENS,TOKENS.. DEPTHxWIDTH..
Weights are symmetric in groups of 128, and inputs are bf16. There are enough copies of each matrix
that none stays in L2.
"""

import json
import sys

import torch
from humming.layer import HummingLayer

COLD_BYTES = 256 << 20
REPLAYS = 10


def layers_of(depth: int, width: int) -> tuple[torch.Tensor, list[torch.nn.Module]]:
    weight = torch.randn(width, depth, dtype=torch.bfloat16)
    layers = []
    for _ in range(max(8, COLD_BYTES // (depth * width // 2))):
        config = {"dtype": "int4", "group_size": 128}
        layer = HummingLayer(width, depth, config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(weight)
        layer.transform()
        layers.append(layer)
    return weight, layers


def microseconds(weight: torch.Tensor, layers: list[torch.nn.Module], tokens: int) -> float:
    x = torch.randn(tokens, weight.shape[1], dtype=torch.bfloat16)
    exact = (x @ weight.T).float()
    assert (layers[0](x) - exact).norm() < 0.2 * exact.norm()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x)
    graph.replay()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / REPLAYS / len(layers)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    times = {}
    for shape in sys.argv[2:]:
        weight, layers = layers_of(*map(int, shape.split("x")))
        counts = sys.argv[1].split(",")
        times[shape] = {count: microseconds(weight, layers, int(count)) for count in counts}
    print(json.dumps(times))
