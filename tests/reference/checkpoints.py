"""Writing checkpoints with seeded random weights, and loading them into transformers."""

import copy
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import Case
from safetensors.torch import load_file, save_file

# (pattern, mean, deviation): the first match decides.
# A matrix's deviation is divided by the square root of its fan-in.
DISTRIBUTIONS = [
    # Each branch adds about as much as the embedding, so rounding errors do not snowball.
    (r"\.((o|down|c)_proj|dense|dense_4h_to_h)\.weight", 0.0, 0.1),
    (r"\.((o|down|c)_proj|dense|dense_4h_to_h)\.bias", 0.0, 0.01),
    # Mixed signs in the last norm keep a tied head from predicting its own input for ever.
    (r"^model\.norm\.|ln_f\.weight", 0.0, 1.0),
    (r"bias$", 0.0, 0.2),
    (r"(norm\w*|ln_\d)\.weight", 1.0, 0.3),
    (r"", 0.0, 1.0),
]


def seeded(*labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(labels).encode()))


def draw(name: str, shape: torch.Size, rng: torch.Generator) -> torch.Tensor:
    mean, deviation = next(rule[1:] for rule in DISTRIBUTIONS if re.search(rule[0], name))
    fan_in = math.prod(shape[1:]) if name.endswith("weight") else 1
    return mean + deviation / math.sqrt(fan_in) * torch.randn(shape, generator=rng)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_checkpoint(case: Case, folder: Path) -> None:
    """Lets save_pretrained choose the files, names and shapes, then replaces every value."""
    # transformers edits the rope dictionary that it is given.
    config = transformers.AutoConfig.for_model(case.model, **copy.deepcopy(case.config))
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=case.shard_size)
    if case.verbatim:
        identity = dict(
            architectures=[type(model).__name__], model_type=case.model, torch_dtype="bfloat16"
        )
        write_json(folder / "config.json", case.config | identity)

    for file in folder.glob("*.safetensors"):
        tensors = {
            name: draw(name, tensor.shape, seeded(folder.name, name)).to(torch.bfloat16)
            for name, tensor in load_file(file).items()
        }
        save_file(tensors, file, metadata={"format": "pt"})


def load(folder: Path, dtype: torch.dtype) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()
