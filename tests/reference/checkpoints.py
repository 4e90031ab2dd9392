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
from drafter import draft_copies, draft_shapes
from safetensors.torch import load_file, save_file

# (pattern, mean, deviation): the first match decides.
# A matrix's deviation is divided by the square root of its fan-in.
DISTRIBUTIONS = [
    # A scan's memories last from about one token to longer than the prompt.
    (r"A_log", -0.5, 1.0),
    (r"dt_bias|dt_proj\.bias", -2.0, 1.0),
    (r"\.D$", 0.8, 0.5),
    (r"x_proj", 0.0, 1.4),
    (r"sinks", 3.0, 1.0),
    (r"scale$", 1.0, 0.25),
    (r"layer_scalar", 1.2, 0.05),
    (r"\.experts\.down_proj_bias", 0.0, 0.03),
    (r"\.experts\.\d+\.w2", 0.0, 0.1),
    # Routed experts add little, because bfloat16 always changes a few routing decisions.
    (r"\.experts\.\d+\.down_proj", 0.0, 0.03),
    (r"\.experts\.down_proj", 0.0, 0.1),
    (r"e_score_correction_bias", 0.0, 0.06),
    (r"eh_proj", 0.0, 0.1),
    # Each branch adds about as much as the embedding, so rounding errors do not snowball.
    (r"\.((o|out|down|c)_proj|dense|dense_4h_to_h)\.weight", 0.0, 0.1),
    (r"\.((o|out|down|c)_proj|dense|dense_4h_to_h)\.bias", 0.0, 0.01),
    # Mixed signs in the last norm keep a tied head from predicting its own input for ever.
    (r"^model\.norm\.|(ln|norm)_f\.weight", 0.0, 1.0),
    (r"bias$", 0.0, 0.2),
    (r"(norm\w*|ln_\d)\.weight", 1.0, 0.3),
    (r"", 0.0, 1.0),
]


def seeded(*labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(labels).encode()))


def draw(case: Case, name: str, shape: torch.Size, rng: torch.Generator) -> torch.Tensor:
    rules = case.distributions + DISTRIBUTIONS
    mean, deviation = next(rule[1:] for rule in rules if re.search(rule[0], name))
    fan_in = shape[-1] if len(shape) > 1 and "A_log" not in name else 1
    return mean + deviation / math.sqrt(fan_in) * torch.randn(shape, generator=rng)


def storage(name: str) -> torch.dtype:
    """DeepSeek publishes its routing bias in float32."""
    return torch.float32 if "e_score_correction_bias" in name else torch.bfloat16


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_checkpoint(case: Case, folder: Path) -> None:
    """Lets save_pretrained choose the files, names and shapes, then replaces every value."""
    # transformers edits the rope dictionary that it is given.
    config = transformers.AutoConfig.for_model(case.model, **copy.deepcopy(case.config))
    config.num_hidden_layers += case.drafts
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size=case.shard_size, save_original_format=not case.stacked
    )
    if case.verbatim:
        identity = dict(
            architectures=[type(model).__name__], model_type=case.model, torch_dtype="bfloat16"
        )
        write_json(folder / "config.json", case.config | identity)

    for file in folder.glob("*.safetensors"):
        shapes = {name: tensor.shape for name, tensor in load_file(file).items()}
        tensors = {
            name: draw(case, name, shape, seeded(folder.name, name)).to(storage(name))
            for name, shape in (shapes | draft_shapes(case)).items()
        }
        tensors |= {name: tensors[source].clone() for name, source in draft_copies(case).items()}
        save_file(tensors, file, metadata={"format": "pt"})


def load(case: Case, folder: Path, dtype: torch.dtype) -> Any:
    """With `drafts`, the model has one layer too many, for `Drafter` to take."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers += case.drafts
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    unread = set(report["unexpected_keys"]) - {*draft_shapes(case), *draft_copies(case)}
    assert not report["missing_keys"] and not unread, report
    return model.eval()
