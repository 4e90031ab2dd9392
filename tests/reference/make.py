#!/usr/bin/env python3
"""Writes tiny random checkpoints, with the outputs that transformers computes for them."""

import argparse
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import Case
from checkpoints import load, seeded, write_checkpoint, write_json
from drafter import Drafter, draft_copies
from family_cases import ALL_CASES
from safetensors.torch import save_file

BATCH = 2
NEW_TOKENS = 16
MIN_LOGIT_MARGIN = 5e-3
MIN_ROUTING_MARGIN = 1e-4
MIN_TENSOR_EFFECT = 2e-3
F32_TOLERANCE = 1e-4
ROUNDINGS = 200


def forward(model: Any, input_ids: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids, use_cache=False).logits
    return logits.float()


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class RoutingMargin(torch.overrides.TorchFunctionMode):
    """Notes the smallest gap between a score that a router keeps and one that it drops."""

    smallest = math.inf

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_top = function in (torch.topk, torch.Tensor.topk)
        if is_top and (kept := result.values.shape[-1]) < args[0].shape[-1]:
            scores = args[0].sort(descending=True).values
            gaps = scores[..., kept - 1] - scores[..., kept]
            # An indexer has masked the later keys.
            self.smallest = min(self.smallest, gaps.nan_to_num(math.inf).min().item())
        return result


def routing_margin(model: Any, drafter: Drafter | None, input_ids: torch.Tensor) -> float:
    with RoutingMargin() as routing:
        forward(model, input_ids)
        if drafter:
            drafter(model, input_ids)
    return float(routing.smallest)


def find_prompt(
    model: Any, drafter: Drafter | None, name: str, tokens: int
) -> tuple[torch.Tensor, torch.Tensor, dict[str, float]]:
    """Draws prompts until one has a varied continuation, without EOS and without a near tie."""
    model.generation_config.eos_token_id = None
    for attempt in range(300):
        prompt = torch.randint(
            model.config.vocab_size, (BATCH, tokens), generator=seeded(name, attempt)
        )
        if routing_margin(model, drafter, prompt) <= MIN_ROUTING_MARGIN:
            continue
        text = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
        )
        generated = text[:, tokens:].contiguous()
        best = forward(model, text)[:, tokens - 1 : -1].topk(2)
        margin = (best.values[..., 0] - best.values[..., 1]).min().item()
        routing = routing_margin(model, drafter, text)
        varied = all(
            len(set(row)) >= NEW_TOKENS // 2 and model.config.eos_token_id not in row
            for row in generated.tolist()
        )
        if varied and margin > MIN_LOGIT_MARGIN and routing > MIN_ROUTING_MARGIN:
            assert torch.equal(best.indices[..., 0], generated), "the cache changes the tokens"
            margins = dict(logit_margin=margin, routing_margin=routing)
            return prompt, generated, {k: v for k, v in margins.items() if v < math.inf}
    raise RuntimeError(f"{name}: no prompt is free of near ties")


def weakest_tensor_effect(module: Any, run: Callable[[], torch.Tensor]) -> float:
    """The smallest change of the logits when one tensor or expert is flattened to its mean."""
    logits, effects = run(), []
    for name, tensor in module.state_dict().items():
        if tensor.numel() == 1:
            continue
        for part in tensor if ".experts." in name else [tensor]:
            original = part.clone()
            part.fill_(original.mean())
            effects.append((relative_error(run(), logits), name))
            part.copy_(original)
    effect, name = min(effects)
    assert effect > MIN_TENSOR_EFFECT, f"{name} hardly matters: {effect:.1e}"
    return effect


def worst_rounding(rounded: Any, prompt: torch.Tensor, logits: torch.Tensor) -> float:
    """The largest error when linear layers round otherwise, and so change other routes."""
    rng = seeded("rounding")

    def perturb(_layer: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return (output * (1 + 2**-9 * torch.randn(output.shape, generator=rng))).to(output.dtype)

    for layer in rounded.modules():
        if type(layer) is torch.nn.Linear:
            layer.register_forward_hook(perturb)
    return max(relative_error(forward(rounded, prompt), logits) for _ in range(ROUNDINGS))


def write_variants(case: Case, folder: Path, prompt: torch.Tensor) -> None:
    """Writes each variant's config, and its logits at the last token."""
    base = json.loads((folder / "config.json").read_text())
    usual = forward(load(case, folder, torch.float32), prompt)[:, -1]
    configs, logits = {}, {}
    for name, variant in case.variants.items():
        configs[name] = {k: v for k, v in base.items() if k not in variant.without} | variant.keys
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(folder / "model.safetensors", scratch)
            write_json(Path(scratch) / "config.json", configs[name])
            model = load(case, Path(scratch), torch.float32)
            logits[name] = forward(model, prompt)[:, -1].contiguous()
        effect = relative_error(logits[name], usual)
        assert effect == 0 if variant.same else effect > 1.5 * F32_TOLERANCE, (name, effect)
    write_json(folder / "variants.json", configs)
    save_file(logits, folder / "variants.safetensors")


def sizes(model: Any) -> dict[str, int]:
    """What limits the mappings, or 0 where a model has none."""

    def first(*keys: str) -> int:
        stated = vars(model.config)
        return next(
            (
                stated.get(key) or getattr(model.config, key)
                for key in keys
                if key in stated or hasattr(model.config, key)
            ),
            0,
        )

    heads = first("num_attention_heads", "num_heads")
    has_experts = any(".experts." in name for name in model.state_dict())
    return dict(
        layers=model.config.num_hidden_layers,
        heads=heads,
        kv_heads=first("num_key_value_heads", "n_groups") or heads,
        experts=first("num_local_experts", "num_experts") if has_experts else 0,
    )


def make_case(case: Case, folder: Path) -> dict[str, Any]:
    """Writes the folder, and returns the case's entry in cases.json."""
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(case, folder)
    model, rounded = load(case, folder, torch.float32), load(case, folder, torch.bfloat16)
    drafter = Drafter(case, folder, model) if case.drafts else None
    prompt, generated, measured = find_prompt(model, drafter, folder.name, case.tokens)
    expected = dict(logits=forward(model, prompt), generated=generated)
    effects = [weakest_tensor_effect(model, lambda: forward(model, prompt))]
    if drafter:
        expected["draft_logits"] = drafter(model, prompt)
        drafted = Drafter(case, folder, rounded)(rounded, prompt)
        measured["draft_bf16_error"] = relative_error(drafted, expected["draft_logits"])
        effects.append(weakest_tensor_effect(drafter, lambda: drafter(model, prompt)))
    measured["bf16_error"] = relative_error(forward(rounded, prompt), expected["logits"])
    if sizes(model)["experts"]:
        worst = worst_rounding(rounded, prompt, expected["logits"])
        assert worst < 2 * measured["bf16_error"], f"another rounding gives an error of {worst:.1e}"
    measured["weakest_tensor_effect"] = min(effects)
    save_file(dict(input_ids=prompt), folder / "inputs.safetensors")
    save_file(expected, folder / "expected.safetensors")
    if case.variants:
        write_variants(case, folder, prompt)
    return dict(
        {key: float(f"{value:.3g}") for key, value in measured.items()},
        family=case.family,
        model=case.model,
        kind="causal_lm",
        exercises=case.exercises,
        **sizes(model),
        unused_tensors=list(draft_copies(case)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="case", help="default: " + ", ".join(ALL_CASES))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL_CASES):
        parser.error("unknown case: " + ", ".join(sorted(unknown)))

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    index_file = arguments.out_dir / "cases.json"
    index = json.loads(index_file.read_text()) if index_file.exists() else {}
    for name in arguments.names or ALL_CASES:
        entry = make_case(ALL_CASES[name], arguments.out_dir / name)
        if ALL_CASES[name].shipped:
            index[name] = entry
            write_json(index_file, index)
        print(name, flush=True)


if __name__ == "__main__":
    main()
