#!/usr/bin/env python3
"""Writes defaults.json: what transformers and diffusers make of absent, null and mixed keys."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file

HERE = Path(__file__).parent
CASES = """llama llama-uneven mistral qwen2 qwen3 gpt-neox deepseek-v3 qwen3-moe qwen3-moe-stacked
    mamba-uneven mamba2-groups nemotron-h diffusion/flux2 diffusion/wan-t2v bloom deepseek-v2
    deepseek-v32 gemma2 gemma3 gemma4 gemma4-moe glm4-moe gpt-oss llama4 minimax-m2 ministral3
    mixtral nemotron-h-moe phi3 qwen3-next qwen3.5 qwen3.5-moe smollm3""".split()
# Without these, a config is refused or is for other inputs.
NEEDED = {"model_type", "_class_name", "guidance_embeds"}
# The same for single cases, where transformers would fill in one published model's RoPE.
ALSO_NEEDED = dict.fromkeys(["gemma4", "gemma4-moe", "gpt-oss", "ministral3"], {"rope_parameters"})
ALSO_NEEDED["phi3"] = {"max_position_embeddings", "original_max_position_embeddings"}
MOST_WEIGHTS = 20_000_000
KEPT_VALUES = 12
Edit = dict[str, Any]
LINEAR = dict(rope_type="linear", factor=2.0)
# Values that are set, by case.
SPELLINGS: dict[str, list[dict[str, Any]]] = {
    "llama": [
        dict(rope_scaling=dict(type="dynamic", factor=2.0)),
        dict(rope_parameters=LINEAR | dict(rope_theta=77.0)),
        dict(rope_parameters=LINEAR, rope_scaling=None),
        dict(rope_scaling=LINEAR | dict(rope_theta=77.0)),
    ],
    "llama-uneven": [dict(rope_theta=77.0), dict(rope_scaling=LINEAR), dict(rope_scaling={})],
    "mistral": [dict(model_type="ministral")],
    "gpt-neox": [dict(rope_theta=77.0), dict(rope_parameters=LINEAR)],
    "diffusion/wan-t2v": [dict(cross_attn_norm=False)],
}


def last_values(folder: Path, base: dict[str, Any], edit: Edit) -> list[float] | None:
    """The end of the result, or None if the library cannot run the config on these weights."""
    config = {key: value for key, value in base.items() if key not in edit.get("absent", [])}
    config |= dict.fromkeys(edit.get("null", [])) | edit.get("set", {})
    (folder / "config.json").write_text(json.dumps(config))
    try:
        if "_class_name" in config:
            loader, settings = getattr(diffusers, config["_class_name"]), config
            options = dict(torch_dtype=torch.float32)
        else:
            loader = transformers.AutoModelForCausalLM
            settings = transformers.AutoConfig.from_pretrained(folder)
            eager = dict(attn_implementation="eager", experts_implementation="eager")
            options = dict(eager, dtype=torch.float32)
        with torch.device("meta"):
            assert loader.from_config(settings).num_parameters() < MOST_WEIGHTS
        model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        assert not report["missing_keys"]
        result = model(**load_file(folder / "inputs.safetensors"))[0]
    except Exception:  # a config can fail in any way
        return None
    return [float(f"{value:.7g}") for value in result.flatten()[-KEPT_VALUES:]]


def entries(case: str, folder: Path) -> Iterator[tuple[Edit, list[float]]]:
    """Each key that changes the result by itself, and then all the others together."""
    base = json.loads((folder / "config.json").read_text())
    usual = last_values(folder, base, {})
    assert usual
    for keys in SPELLINGS.get(case, []):
        found = last_values(folder, base, dict(set=keys))
        assert found, keys
        yield dict(set=keys), found
    for mode in ["absent", "null"]:
        harmless: list[str] = []
        for key in sorted(base.keys() - NEEDED - ALSO_NEEDED.get(case, set())):
            found = last_values(folder, base, {mode: [key]})
            if found and math.dist(found, usual) > 0:
                yield {mode: [key]}, found
            elif found and last_values(folder, base, {mode: [*harmless, key]}) == usual:
                harmless.append(key)
        yield {mode: harmless}, usual


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(HERE / case, scratch, dirs_exist_ok=True)
            for edit, values in entries(case, Path(scratch)):
                lines.append(json.dumps(dict(case=case, **edit, values=values)))
    (HERE / "defaults.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
