"""Times one run of a Flux.1 or Wan transformer in diffusers, at its quickest, and prints JSON.

Weights are random bf16. Its blocks are compiled, with q, k and v fused and cuDNN's attention.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

WARM_UP, REPEATS = 2, 10


def inputs(config: dict[str, Any], sizes: argparse.Namespace) -> dict[str, torch.Tensor]:
    channels = config["in_channels"]
    if "Wan" in config["_class_name"]:
        video = 1 + (sizes.frames - 1) // 4, sizes.height // 8, sizes.width // 8
        return dict(
            hidden_states=torch.randn(1, channels, *video),
            encoder_hidden_states=torch.randn(1, sizes.context, config["text_dim"]),
            timestep=torch.tensor([500]),
        )
    tokens = sizes.height // 16 * (sizes.width // 16)
    return dict(
        hidden_states=torch.randn(1, tokens, channels),
        encoder_hidden_states=torch.randn(1, sizes.context, config["joint_attention_dim"]),
        pooled_projections=torch.randn(1, config["pooled_projection_dim"]),
        timestep=torch.tensor([0.5]),
        guidance=torch.tensor([3.5]),
        img_ids=torch.randint(64, (tokens, 3)).float(),
        txt_ids=torch.zeros(sizes.context, 3),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    for size in ("height", "width", "frames", "context"):
        parser.add_argument(f"--{size}", type=int, required=True)
    arguments = parser.parse_args()
    config = json.loads(arguments.config.read_text())
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = getattr(diffusers, config["_class_name"]).from_config(config).eval()
        given = inputs(config, arguments)
    model.fuse_qkv_projections()
    model.compile_repeated_blocks(fullgraph=True)

    times = []
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for _ in range(WARM_UP + REPEATS):
            start = time.perf_counter()
            model(**given)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    print(json.dumps({"ms": statistics.median(times[WARM_UP:]) * 1000}))


if __name__ == "__main__":
    main()
