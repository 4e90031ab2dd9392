"""DeepSeek-V3's multi-token prediction. transformers has only its decoder layer, so the wiring
around that follows the published description."""

import math
from pathlib import Path
from typing import Any

import torch
from cases import Case
from safetensors.torch import load_file

NORMS = ("enorm", "hnorm", "shared_head.norm")


def prefix(case: Case) -> str:
    return f"model.layers.{case.config['num_hidden_layers']}."


def draft_shapes(case: Case) -> dict[str, list[int]]:
    """The tensors that the prediction layer has beyond those of a decoder layer."""
    if not case.drafts:
        return {}
    hidden = case.config["hidden_size"]
    shapes = {norm: [hidden] for norm in NORMS} | {"eh_proj": [hidden, 2 * hidden]}
    return {f"{prefix(case)}{layer}.weight": shape for layer, shape in shapes.items()}


def draft_copies(case: Case) -> dict[str, str]:
    """The prediction layer's unread copies of the model's tensors, with their sources."""
    if not case.drafts:
        return {}
    return {
        prefix(case) + "embed_tokens.weight": "model.embed_tokens.weight",
        prefix(case) + "shared_head.head.weight": "lm_head.weight",
    }


class Drafter(torch.nn.Module):
    """Takes the last layer away from the model."""

    def __init__(self, case: Case, folder: Path, model: Any) -> None:
        super().__init__()
        model.config.num_hidden_layers -= 1
        layer = model.model.layers.pop(-1)
        norm, hidden, eps = (
            type(layer.input_layernorm),
            layer.hidden_size,
            model.config.rms_norm_eps,
        )
        self.enorm, self.hnorm = norm(hidden, eps), norm(hidden, eps)
        self.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.shared_head = torch.nn.ModuleDict(dict(norm=norm(hidden, eps)))
        tensors = load_file(folder / "model.safetensors")
        self.load_state_dict({name: tensors[prefix(case) + name] for name in self.state_dict()})
        self.to(model.dtype)
        self.layer = layer

    def forward(self, model: Any, input_ids: torch.Tensor) -> torch.Tensor:
        state = model.model(input_ids, use_cache=False).last_hidden_state[:, :-1]
        following = model.model.embed_tokens(input_ids[:, 1:])
        stream = self.eh_proj(torch.cat([self.enorm(following), self.hnorm(state)], dim=-1))
        length = stream.shape[1]
        causal = torch.full((1, 1, length, length), -math.inf, dtype=stream.dtype).triu(1)
        rope = model.model.rotary_emb(stream, torch.arange(length)[None])
        stream = self.layer(stream, attention_mask=causal, position_embeddings=rope)
        return model.lm_head(self.shared_head.norm(stream)).float()
