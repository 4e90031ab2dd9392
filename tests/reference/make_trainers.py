#!/usr/bin/env python3
"""Writes adapters under the names that diffusion trainers use, with what diffusers computes."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from checkpoints import seeded
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
RANK = 2
# The inputs and outputs of each layer.
Layers = dict[str, tuple[int, int]]


def double_block(width: int, mlp: tuple[int, int], index: int) -> Layers:
    sizes = {"attn.qkv": (width, 3 * width), "attn.proj": (width, width)}
    sizes |= {"mlp.0": (width, mlp[0]), "mlp.2": (mlp[1], width)}
    streams = [f"double_blocks.{index}.{stream}_" for stream in ["img", "txt"]]
    return {stream + layer: size for stream in streams for layer, size in sizes.items()}


def wan_blocks() -> Layers:
    names = [f"{kind}_attn.{layer}" for kind in ["self", "cross"] for layer in "qkvo"]
    sizes = dict.fromkeys([*names, "cross_attn.k_img", "cross_attn.v_img"], (48, 48))
    sizes |= {"ffn.0": (48, 43), "ffn.2": (43, 48)}
    return {f"blocks.{n}.{layer}": size for n in range(4) for layer, size in sizes.items()}


FLUX = double_block(40, (160, 160), 1) | {
    "double_blocks.1.img_mod.lin": (40, 240),
    "double_blocks.1.txt_mod.lin": (40, 240),
    "single_blocks.0.linear2": (200, 40),
    "single_blocks.0.modulation.lin": (40, 120),
}
FLUX2 = double_block(48, (144, 72), 0) | {
    "single_blocks.0.linear1": (48, 288),
    "single_blocks.0.linear2": (120, 48),
}
WAN = wan_blocks() | {"time_embedding.0": (16, 48), "text_embedding.2": (48, 48)}
XLABS = {
    f"double_blocks.0.processor.{layer}_lora{stream}": (40, outputs)
    for layer, outputs in [("qkv", 120), ("proj", 40)]
    for stream in [1, 2]
}
KOHYA = ("lora_unet_", "lora_down", "lora_up")
ORIGINAL = ("diffusion_model.", "lora_A", "lora_B")
ADAPTERS = {
    "flux.kohya": ("Flux", FLUX, KOHYA),
    "flux.xlabs": ("Flux", XLABS, ("", "down", "up")),
    "flux2.original": ("Flux2", FLUX2, ORIGINAL),
    "wan-i2v.original": ("Wan", WAN, ORIGINAL),
    "wan-i2v.kohya": ("Wan", wan_blocks(), KOHYA),
}


def tensors(layers: Layers, spelling: tuple[str, str, str]) -> dict[str, torch.Tensor]:
    (prefix, down, up), made = spelling, {}
    for layer, (inputs, outputs) in layers.items():
        name = prefix + (layer.replace(".", "_") if spelling == KOHYA else layer)
        for half, shape in [(down, (RANK, inputs)), (up, (outputs, RANK))]:
            values = 0.2 * torch.randn(shape, generator=seeded(name, half))
            made[f"{name}.{half}.weight"] = values.bfloat16().float()
        if spelling == KOHYA:
            made[f"{name}.alpha"] = torch.tensor(3.0)
    return made


def main() -> None:
    torch.set_grad_enabled(False)
    expected, folder = {}, HERE / "trainers"
    folder.mkdir(exist_ok=True)
    for name, (family, layers, spelling) in ADAPTERS.items():
        case, adapter = HERE / "diffusion" / name.split(".")[0], tensors(layers, spelling)
        save_file(adapter, folder / f"{name}.safetensors")
        model = diffusers.AutoModel.from_pretrained(str(case), torch_dtype=torch.float32)
        pipeline: Any = getattr(diffusers, f"{family}Pipeline")
        converted = pipeline.lora_state_dict(adapter)
        model.load_lora_adapter(converted, prefix="transformer")
        expected[name] = model(**load_file(case / "inputs.safetensors")).sample.contiguous()
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
