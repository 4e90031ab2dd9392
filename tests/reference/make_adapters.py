#!/usr/bin/env python3
"""Writes adapters for some cases as PEFT saves them, with the logits that PEFT computes."""

import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from checkpoints import seeded
from make_diffusion import randomise
from safetensors.torch import load_file, save_file

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
HEAD = ["lm_head", "embed_tokens"]
# Each has its case and its settings. The heads of `llama-uneven` and `qwen2` are tied.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-uneven": (
        "llama-uneven",
        dict(
            r=4,
            lora_alpha=3,
            use_rslora=True,
            target_modules=["q_proj", "v_proj", "down_proj"],
            rank_pattern={"down_proj": 2},
            alpha_pattern={"1.self_attn.v_proj": 1},
        ),
    ),
    # Its weights are stored transposed, and q, k and v joined.
    "gpt2": ("gpt2", dict(lora_alpha=4, fan_in_fan_out=True, target_modules=["c_attn", "c_proj"])),
    "tied-head": ("llama-uneven", dict(target_modules=["lm_head"])),
    "tied-table": ("llama-uneven", dict(target_modules=["embed_tokens"])),
    "tied-both": ("llama-uneven", dict(target_modules=HEAD)),
    "tied-ensured": ("llama-uneven", dict(target_modules=HEAD[1:], ensure_weight_tying=True)),
    "saved-head": ("qwen2", dict(target_modules=["o_proj"], modules_to_save=["lm_head", "norm"])),
    "saved-table": ("qwen2", dict(target_modules=["o_proj"], modules_to_save=HEAD[1:])),
    "saved-ensured": (
        "qwen2",
        dict(target_modules=["o_proj"], modules_to_save=HEAD[1:], ensure_weight_tying=True),
    ),
    "biases": ("qwen2", dict(target_modules=["k_proj"], bias="all", lora_bias=True)),
    "experts": ("qwen3-moe", dict(r=1, target_modules=[], target_parameters=STACKS)),
    "experts-stacked": (
        "qwen3-moe-stacked",
        dict(target_modules=["q_proj"], target_parameters=[STACKS[1], "mlp.gate.weight"]),
    ),
    "latent": ("deepseek-v3-uneven", dict(target_modules=["kv_b_proj", "kv_a_proj_with_mqa"])),
    "joined-by-head": ("gpt-neox", dict(target_modules=["query_key_value"], layers_to_transform=1)),
}


def main() -> None:
    torch.set_grad_enabled(False)
    # PEFT saves the path that the model was loaded from.
    os.chdir(Path(__file__).parent)
    for name, (case, settings) in ADAPTERS.items():
        folder, config = Path("adapters", name), peft.LoraConfig(**(dict(r=2) | settings))
        model = peft.get_peft_model(load(case), config)
        randomise(model, name, only="lora_")
        for key, tensor in model.named_parameters():
            if tensor.requires_grad and "lora_" not in key:
                tensor += 0.05 * torch.randn(tensor.shape, generator=seeded(name, key))
        model.to(torch.float32 if name == case else torch.bfloat16)
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        model = peft.PeftModel.from_pretrained(load(case), folder).eval()
        logits = model(**load_file(f"{case}/inputs.safetensors")).logits
        save_file(dict(logits=logits[:, -1].contiguous()), folder / "expected.safetensors")


def load(case: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        case, dtype=torch.float32, experts_implementation="eager"
    )


if __name__ == "__main__":
    main()
