#!/usr/bin/env python3
"""Writes tiny random diffusion models, with the outputs that diffusers computes for them.

With --config, it writes one case called `full-size`: that Flux.1 or Wan config's widths, with two
blocks of each kind.
"""

import argparse
import json
import math
import re
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from diffusion_cases import CASES, DiffusionCase, Keys
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]

BATCH = 2
LORA = "lora.safetensors"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARGUMENTS = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "frames": "num_frames",
    "true-cfg": "true_cfg_scale",
}
# (pattern, mean, deviation): the first match decides. A matrix's deviation is divided by the square
# root of its fan-in.
DISTRIBUTIONS = [
    (r"bias$|scale_shift_table", 0.0, 0.2),
    (r"norm\w*\.weight", 1.0, 0.3),
    (r"(norm\w*|modulation\w*)\.linear|time_proj|lora_", 0.0, 0.5),
    (r"", 0.0, 1.0),
]


def seeded(*labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(labels).encode()))


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def randomise(model: Any, seed: str, only: str = "") -> None:
    """Every value can be stored in bfloat16."""
    for name, tensor in model.named_parameters():
        if only in name:
            mean, deviation = next(rule[1:] for rule in DISTRIBUTIONS if re.search(rule[0], name))
            fan_in = 1 if "table" in name else math.prod(tensor.shape[1:])
            noise = torch.randn(tensor.shape, generator=seeded(seed, name))
            tensor.copy_((mean + deviation / math.sqrt(fan_in) * noise).bfloat16())


def instance(config: Keys) -> Any:
    return getattr(diffusers, config["_class_name"]).from_config(config)


def write_model(case: DiffusionCase, folder: Path, seed: str) -> None:
    if case.weights_of:
        folder.mkdir(parents=True)
        for name in ("config.json", "diffusion_pytorch_model.safetensors"):
            (folder / name).symlink_to(Path("../..", case.weights_of, name))
        return
    model = instance(case.config)
    randomise(model, seed)
    model.to(torch.bfloat16).save_pretrained(folder)
    if case.lora:
        import peft

        model.add_adapter(peft.LoraConfig(**case.lora))
        randomise(model, seed, only="lora_")
        diffusers.FluxPipeline.save_lora_weights(
            folder,
            peft.get_peft_model_state_dict(model),
            weight_name=LORA,
            transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
        )


def load_model(case: DiffusionCase, folder: Path, dtype: torch.dtype) -> Any:
    model = getattr(diffusers, case.config["_class_name"]).from_pretrained(
        folder, torch_dtype=dtype
    )
    if case.lora:
        model.load_lora_adapter(folder, weight_name=LORA)
    return model.to(DEVICE)


def noise(seed: str, **shapes: list[int]) -> Tensors:
    return {
        name: torch.randn(BATCH, *shape, generator=seeded(seed, name)).bfloat16().float()
        for name, shape in shapes.items()
    }


def is_wan(config: Keys) -> bool:
    return "Wan" in config["_class_name"]


def call_inputs(config: Keys, sizes: Keys, seed: str) -> Tensors:
    channels, height, width, text = (
        config["in_channels"],
        sizes["height"],
        sizes["width"],
        sizes["text"],
    )
    if is_wan(config):
        shapes = dict(
            hidden_states=[channels, sizes["frames"], height, width],
            encoder_hidden_states=[text, config["text_dim"]],
        )
        if "image" in sizes:
            shapes["encoder_hidden_states_image"] = [sizes["image"], config["image_dim"]]
        return noise(seed, **shapes) | dict(timestep=torch.tensor([873, 41]))
    shapes = dict(
        hidden_states=[height * width, channels],
        encoder_hidden_states=[text, config["joint_attention_dim"]],
    )
    if "pooled_projection_dim" in config:
        shapes["pooled_projections"] = [config["pooled_projection_dim"]]
    coordinates = len(config["axes_dims_rope"])
    ids = torch.randint(9, (text + height * width, coordinates), generator=seeded(seed)).float()
    # Diffusers multiplies these by 1000 in the model's type, and in bfloat16 they stay exact.
    levels = dict(timestep=torch.tensor([0.25, 1.0]), guidance=torch.tensor([1.0, 2.0]))
    return (
        noise(seed, **shapes)
        | levels
        | dict(txt_ids=ids[:text].clone(), img_ids=ids[text:].clone())
    )


def loop_inputs(config: Keys, sizes: Keys, sampling: Keys, seed: str) -> Tensors:
    rows, columns = sampling["height"] // 16, sampling["width"] // 16
    channels = config["out_channels"] or config["in_channels"]
    shapes = {}
    for prefix, key in [("", "text"), ("negative_", "negative")]:
        if key in sizes:
            width = config["text_dim" if is_wan(config) else "joint_attention_dim"]
            shapes[f"{prefix}prompt_embeds"] = [sizes[key], width]
            if "pooled_projection_dim" in config:
                shapes[f"{prefix}pooled_prompt_embeds"] = [config["pooled_projection_dim"]]
    if is_wan(config):
        video = [1 + (sampling["frames"] - 1) // 4, 2 * rows, 2 * columns]
        shapes["latents"] = [channels, *video]
        if "image" in sizes:
            shapes["condition"] = [config["in_channels"] - channels, *video]
            shapes["image_embeds"] = [sizes["image"], config["image_dim"]]
    elif "pooled_projection_dim" in config:
        shapes["latents"] = [rows * columns, channels]
    else:
        shapes["latents"] = [channels, rows, columns]
    inputs = noise(seed, **shapes)
    # The pipeline takes one image for the whole batch.
    return {name: value[:1] if name == "image_embeds" else value for name, value in inputs.items()}


def placed(inputs: Tensors, dtype: torch.dtype) -> Tensors:
    exact = "timestep|guidance|_ids"
    return {
        name: value.to(DEVICE, None if re.search(exact, name) else dtype)
        for name, value in inputs.items()
    }


def sample(model: Any, scheduler: Keys, sampling: Keys, inputs: Tensors) -> torch.Tensor:
    options: Keys = {ARGUMENTS.get(key, key): value for key, value in sampling.items()}
    options |= placed(inputs, model.dtype)
    family = model.config["_class_name"].split("Transformer")[0]
    condition = options.pop("condition", None)
    kind = getattr(diffusers, family + ("" if condition is None else "ImageToVideo") + "Pipeline")
    absent = dict.fromkeys(kind._get_signature_keys(kind)[0])
    pipeline = kind(**absent | dict(transformer=model, scheduler=instance(scheduler)))
    pipeline.set_progress_bar_config(disable=True)
    if condition is not None:
        # These stand for the VAE, which makes the condition from the image.
        vars(pipeline)["vae"] = SimpleNamespace(config=SimpleNamespace(z_dim=None))
        pipeline.prepare_latents = lambda *_: (options["latents"].float(), condition)
        pipeline.check_inputs = lambda *_: None
        options["image"] = torch.zeros(1, 3, sampling["height"], sampling["width"])
    latents: torch.Tensor = pipeline(**options, output_type="latent", return_dict=False)[0]
    return latents.float().cpu().contiguous()


def make_case(case: DiffusionCase, folder: Path) -> Keys:
    """Writes the folder, and returns the case's entry in cases.json."""
    shutil.rmtree(folder, ignore_errors=True)
    own = folder / "transformer" if case.scheduler else folder
    write_model(case, own, folder.name)
    exact, rounded = (load_model(case, own, dtype) for dtype in (torch.float32, torch.bfloat16))
    config = dict(exact.config)
    facts: Keys = dict(exercises=case.exercises, heads=config["num_attention_heads"])
    if case.scheduler:
        inputs = loop_inputs(config, case.sizes, case.sampling, folder.name)
        found = [sample(model, case.scheduler, case.sampling, inputs) for model in (exact, rounded)]
        write_json(folder / "scheduler/scheduler_config.json", case.scheduler)
        facts |= dict(case.sampling, kind="denoise")
    else:
        inputs = call_inputs(config, case.sizes, folder.name)
        found = [it(**placed(inputs, it.dtype)).sample.float().cpu() for it in (exact, rounded)]
        facts |= dict(kind="diffusion") | (dict(lora_rank=case.lora["r"]) if case.lora else {})
    if case.variants:
        others = {
            name: sample(exact, it, case.sampling, inputs) for name, it in case.variants.items()
        }
        assert all(relative_error(other, found[0]) > 1e-3 for other in others.values())
        write_json(folder / "variants.json", case.variants)
        save_file(others, folder / "variants.safetensors")
    save_file(
        {name: value.contiguous() for name, value in inputs.items()}, folder / "inputs.safetensors"
    )
    name = "latents" if case.scheduler else "sample"
    save_file({name: found[0].contiguous()}, folder / "expected.safetensors")
    return facts | dict(bf16_error=float(f"{relative_error(found[1], found[0]):.3g}"))


def full_size(path: Path) -> DiffusionCase:
    config = json.loads(path.read_text())
    config |= {key: 2 for key in ("num_layers", "num_single_layers") if key in config}
    return DiffusionCase(path.stem, config, dict(frames=2, height=18, width=26, text=77))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="case", help="default: " + ", ".join(CASES))
    parser.add_argument("--config", type=Path)
    arguments = parser.parse_args()
    cases = {"full-size": full_size(arguments.config)} if arguments.config else CASES
    if unknown := set(arguments.names) - set(cases):
        parser.error("unknown case: " + ", ".join(sorted(unknown)))

    if not arguments.config:
        torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    diffusers.logging.set_verbosity_error()
    index_file = arguments.out_dir / "cases.json"
    index = json.loads(index_file.read_text()) if index_file.exists() else {}
    for name in arguments.names or cases:
        index[name] = make_case(cases[name], arguments.out_dir / name)
        write_json(index_file, index)
        print(name, flush=True)


if __name__ == "__main__":
    main()
