"""Checks the steps that `bench --job mixed` times against transformers, at a real model's widths.

usage: check_steps.py BINARY CONFIG.json --bf16 STEP.. --fp8 STEP..
Sequences from the last timed step of each kind run through transformers in float32. Their top
logprobs may be twice as far from that as those of transformers in bf16, which for FP8 also rounds
the weights, inputs, keys and values that we do. Exits 0 if all are.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from full_size_case import randomise
from transformers import AutoConfig, AutoModelForCausalLM

LAYERS = 2
FP8_FLAGS = ["--quantize", "fp8", "--kv-dtype", "fp8"]
FP8_LARGEST = 448


def in_fp8(values: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    rounded = (values.float() / scale).to(torch.float8_e4m3fn).float()
    return (rounded * scale).to(values.dtype)


def by_rows(values: torch.Tensor) -> torch.Tensor:
    return in_fp8(values, values.float().abs().amax(-1, keepdim=True) / FP8_LARGEST)


def quantised(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.weight.copy_(by_rows(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: by_rows(inputs[0]))
        if name.endswith(("k_proj", "v_proj")):
            layer.register_forward_hook(lambda _, __, output: in_fp8(output, 1.0))
    return model


def logprobs(model: torch.nn.Module, sample: dict[str, Any]) -> torch.Tensor:
    logits = model(torch.tensor([sample["tokens"]], device="cuda"), logits_to_keep=1).logits
    return logits[0, -1].float().log_softmax(-1)


def passes(result: dict[str, Any], exact: torch.nn.Module, rounded: torch.nn.Module) -> bool:
    worst = 0.0
    for sample in result["samples"]:
        ids, ours = zip(*sample["top_logprobs"], strict=True)
        expected = logprobs(exact, sample)
        allowed = 2 * (logprobs(rounded, sample) - expected).square().mean().sqrt()
        errors = torch.tensor(ours, device="cuda") - expected[list(ids)]
        worst = max(worst, (errors.square().mean().sqrt() / allowed).nan_to_num(9.0).item())
    print(f"{result['step']}: {worst:.2f} of the allowed error", flush=True)
    return 0 < worst <= 1


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("config", type=Path)
    parser.add_argument("--bf16", nargs="+", required=True)
    parser.add_argument("--fp8", nargs="+", required=True)
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.config)
    config.num_hidden_layers = LAYERS
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    randomise(model)
    exact, passed = copy.deepcopy(model).float(), True

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        command = [args.binary, "bench", folder, "--device", "cuda", "--dtype", "bf16", "--json"]
        command += ["--job", "mixed", "--logprobs", "20", "--samples", "6"]
        for steps, flags, rounded in (
            (args.bf16, [], model),
            (args.fp8, FP8_FLAGS, quantised(model)),
        ):
            all_steps = [f"--step={step}" for step in steps]
            output = subprocess.check_output([*command, *flags, *all_steps], text=True)
            for line in output.splitlines():
                passed &= passes(json.loads(line), exact, rounded)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
