#!/usr/bin/env python3
"""Writes adapters for some cases as PEFT saves them, with the logits that PEFT computes."""

import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from make_diffusion import randomise
from safetensors.torch import load_file, save_file

ADAPTERS: dict[str, dict[str, Any]] = {
    "llama-uneven": dict(
        r=4,
        lora_alpha=3,
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "down_proj"],
        rank_pattern={"down_proj": 2},
        alpha_pattern={"1.self_attn.v_proj": 1},
    ),
    # Its weights are stored transposed, and q, k and v joined.
    "gpt2": dict(r=2, lora_alpha=4, fan_in_fan_out=True, target_modules=["c_attn", "c_proj"]),
}


def main() -> None:
    torch.set_grad_enabled(False)
    # PEFT saves the path that the model was loaded from.
    os.chdir(Path(__file__).parent)
    for name, settings in ADAPTERS.items():
        case, folder = Path(name), Path("adapters", name)
        base = transformers.AutoModelForCausalLM.from_pretrained(case, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
        randomise(model, name, only="lora_")
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        logits = model(**load_file(case / "inputs.safetensors")).logits
        save_file(dict(logits=logits[:, -1].contiguous()), folder / "expected.safetensors")


if __name__ == "__main__":
    main()
