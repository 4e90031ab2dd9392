"""A Llama step on the kernels of vLLM and SGLang: cuBLAS, and FlashInfer's for all the rest.

usage: flashinfer_llama.py CONFIG.json STEP.. [--fp8] [--layers N]
A step is `decode:64x1024` (sequences x context), `prefill:1x2048` (prompts x length), or both
joined by `+`. Weights are random. A step is one CUDA graph and its time leaves out scheduling,
which flatters those engines. `--fp8` has static scales and an FP8 cache. Prints one JSON line for
each step. Needs flashinfer-python 0.6.18 and apache-tvm-ffi.
"""

import argparse
import json
from collections.abc import Sequence

import flashinfer
import torch
import torch.nn.functional as F
from torch_llama import median_ms

PAGE = 16
WIDE = torch.bfloat16


def integers(values: Sequence[int]) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32)


class Sequences:
    """Sequences of one length that all decode or all prefill, with a cache for each layer."""

    def __init__(
        self, text: str, layers: int, heads: int, kv_heads: int, dim: int, narrow: torch.dtype
    ) -> None:
        job, size = text.split(":")
        count, length = map(int, size.split("x"))
        new, each = (1 if job == "decode" else length), -(-length // PAGE)
        self.tokens, self.narrow = count * new, narrow
        self.last_rows = torch.arange(new - 1, self.tokens, new)
        self.starts, self.pages = (
            integers(range(0, count * each + 1, each)),
            integers(range(count * each)),
        )
        self.last = integers([length - (each - 1) * PAGE] * count)
        self.owners = integers(range(count)).repeat_interleave(new)
        self.positions = integers(range(length - new, length)).repeat(count)
        self.caches = [
            torch.randn(count * each, 2, PAGE, kv_heads, dim, dtype=WIDE).to(narrow)
            for _ in range(layers)
        ]
        workspace = torch.zeros(512 << 20, dtype=torch.uint8)
        layout = (self.starts, self.pages, self.last, heads, kv_heads, dim, PAGE)
        if job == "decode":
            self.attention = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, "NHD", use_tensor_cores=True
            )
            self.attention.plan(*layout, q_data_type=WIDE, kv_data_type=narrow)
        else:
            backend = "auto" if narrow == WIDE else "fa2"
            self.attention = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                workspace, "NHD", backend=backend
            )
            rows = integers(range(0, self.tokens + 1, new))
            self.attention.plan(rows, *layout, causal=True, q_data_type=WIDE, kv_data_type=narrow)

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
    ) -> None:
        k, v, cache = k.to(self.narrow), v.to(self.narrow), self.caches[layer]
        flashinfer.append_paged_kv_cache(
            k, v, self.owners, self.positions, cache, self.pages, self.starts, self.last, "NHD"
        )
        self.attention.run(q, cache, out=out)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("steps", nargs="+")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--layers", type=int, help="fewer layers, to compile the kernels ahead")
    args = parser.parse_args()
    with open(args.config) as file:
        config = json.load(file)
    torch.set_default_device("cuda")
    narrow = torch.float8_e4m3fn if args.fp8 else WIDE
    hidden, inner, vocab = (
        config[key] for key in ("hidden_size", "intermediate_size", "vocab_size")
    )
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    dim = config.get("head_dim") or hidden // heads

    def weight(rows: int, columns: int, dtype: torch.dtype = narrow) -> torch.Tensor:
        return (torch.randn(rows, columns, dtype=WIDE) * columns**-0.5).to(dtype)

    shapes = [
        ((heads + 2 * kv_heads) * dim, hidden),
        (hidden, heads * dim),
        (2 * inner, hidden),
        (hidden, inner),
    ]
    layers = [
        [weight(*shape) for shape in shapes]
        for _ in range(args.layers or config["num_hidden_layers"])
    ]
    table, head = weight(vocab, hidden, WIDE), weight(vocab, hidden, WIDE)
    gain, one = torch.ones(hidden, dtype=WIDE), torch.ones(())
    angles = torch.arange(65536.0)[:, None] * 500000.0 ** (-torch.arange(dim // 2) / (dim // 2))
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)

    def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        if args.fp8:
            return torch._scaled_mm(
                x.to(narrow), w.t(), one, one, out_dtype=WIDE, use_fast_accum=True
            )
        return F.linear(x, w)

    def measure(text: str) -> float:
        groups = [
            Sequences(part, len(layers), heads, kv_heads, dim, narrow) for part in text.split("+")
        ]
        sizes = [group.tokens for group in groups]
        ids, positions = (
            torch.randint(vocab, (sum(sizes),)),
            torch.cat([group.positions for group in groups]),
        )
        last_rows = torch.cat(
            [group.last_rows + sum(sizes[:at]) for at, group in enumerate(groups)]
        )
        mixed = torch.empty(sum(sizes), heads, dim, dtype=WIDE)

        def step() -> torch.Tensor:
            x = table[ids]
            residual = torch.zeros_like(x)
            for layer, (qkv, out, gate_up, down) in enumerate(layers):
                flashinfer.fused_add_rmsnorm(x, residual, gain)
                q, k, v = linear(x, qkv).split(
                    [heads * dim, kv_heads * dim, kv_heads * dim], dim=-1
                )
                flashinfer.apply_rope_with_cos_sin_cache_inplace(
                    positions, q, k, dim, cos_sin, is_neox=True
                )
                runs = [part.unflatten(-1, (-1, dim)).split(sizes) for part in (q, k, v)]
                for group, *parts in zip(groups, *runs, mixed.split(sizes), strict=True):
                    group.attend(layer, *parts)
                x = linear(mixed.flatten(1), out)
                flashinfer.fused_add_rmsnorm(x, residual, gain)
                x = linear(flashinfer.silu_and_mul(linear(x, gate_up)), down)
            flashinfer.fused_add_rmsnorm(x, residual, gain)
            return F.linear(x[last_rows], head).argmax(-1)

        return median_ms(step, 10 if sum(sizes) > 4096 else 50)

    for text in args.steps:
        print(
            json.dumps(
                {
                    "config": args.config,
                    "step": text,
                    "fp8": args.fp8,
                    "ms": round(measure(text), 3),
                }
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
