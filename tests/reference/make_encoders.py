#!/usr/bin/env python3
"""Writes encoders/: tiny encoders, a VAE and pipelines, with what their libraries give."""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
import transformers
from diffusion_cases import Keys
from encoder_cases import ENCODERS, PICTURE, PIPELINES, SCHEDULER, TOKENIZERS, VAE, write
from make_diffusion import Tensors, instance, randomise, relative_error, seeded, write_json
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).with_name("encoders")
# (pattern, mean, deviation) of the tensors for which `randomise` has no good rule.
SPECIAL = [
    (r"LayerNorm\.weight|running_var", 1.0, 0.25),
    (r"embed\w*\.weight|shared|relative_attention_bias|running_mean", 0.0, 1.0),
    # T5 does not scale its scores.
    (r"Attention\.q\.", 0.0, 0.15),
    (r"decoder\.conv_out\.weight", 0.0, 0.1),
]


def write_model(name: str, config: Keys, folder: Path) -> Any:
    if hasattr(diffusers, name):
        model = instance(dict(config, _class_name=name))
    else:
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**config))
    seed = str(folder.relative_to(ROOT))
    randomise(model, seed)
    for key, tensor in model.state_dict().items():
        for _, mean, deviation in (rule for rule in SPECIAL if re.search(rule[0], key)):
            if "Transformer" not in name:
                tensor.copy_(
                    mean + deviation * torch.randn(tensor.shape, generator=seeded(seed, key))
                )
    model.to(torch.bfloat16).save_pretrained(folder)
    if name.startswith("Autoencoder"):
        file = folder / "diffusion_pytorch_model.safetensors"
        save_file({key: it for key, it in load_file(file).items() if "encoder" not in key}, file)
    return model.float().eval()


def save(folder: Path, inputs: Tensors, expected: Tensors) -> None:
    for name, tensors in dict(inputs=inputs, expected=expected).items():
        save_file(
            {key: it.contiguous() for key, it in tensors.items()}, folder / f"{name}.safetensors"
        )


def rounded(error: float) -> float:
    return float(f"{error:.3g}")


def make_encoder(name: str) -> Keys:
    exercises, kind, config, lengths = ENCODERS[name]
    model = write_model(kind, config, ROOT / name)
    encoder = model.encoder if name == "t5" else model.base_model
    shape = (len(lengths), max(lengths))
    inputs = dict(input_ids=torch.randint(config["vocab_size"], shape, generator=seeded(name)))
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    if not mask.all():
        inputs["attention_mask"] = mask.long()
    if name == "bert":
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    if "eos_token_id" in config:
        inputs["input_ids"][:, [9, 14]] = config["eos_token_id"]

    def run(dtype: torch.dtype) -> Tensors:
        found = {key: it.float() for key, it in copy.deepcopy(encoder).to(dtype)(**inputs).items()}
        return found | dict(last_hidden_state=found["last_hidden_state"] * mask[..., None])

    exact, narrow = run(torch.float32), run(torch.bfloat16)
    save(ROOT / name, inputs, exact)
    keys = dict(last_hidden_state="bf16_error", pooler_output="pooler_bf16_error")
    errors = {keys[key]: rounded(relative_error(narrow[key], it)) for key, it in exact.items()}
    heads = config.get("num_heads") or config["num_attention_heads"]
    return dict(errors, exercises=exercises, kind="encoder", heads=heads, layers=2)


def make_vae() -> Keys:
    config = dict(
        VAE, block_out_channels=[3, 6, 6, 9], norm_num_groups=3, use_post_quant_conv=False
    )
    model = write_model("AutoencoderKL", config, ROOT / "vae")
    latents = torch.randn(2, 2, 3, 5, generator=seeded("vae")).bfloat16()
    exact = model.decode(latents.float()).sample
    narrow = model.to(torch.bfloat16).decode(latents).sample
    save(ROOT / "vae", dict(latents=latents.float()), dict(sample=exact))
    exercises = "Odd widths and sides, two samples, no post_quant_conv"
    return dict(exercises=exercises, kind="vae", bf16_error=rounded(relative_error(narrow, exact)))


def picture(
    kind: str, parts: Keys, latents: torch.Tensor, lora: Path | None = None, **more: Any
) -> Any:
    options = PICTURE | more
    dtype, init = options.pop("dtype", torch.float32), options.pop("init", {})
    pipeline = getattr(diffusers, kind)(**copy.deepcopy(parts), **init).to(dtype)
    pipeline.set_progress_bar_config(disable=True)
    if lora:
        pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    options |= dict(
        num_inference_steps=options.pop("steps"), guidance_scale=options.pop("guidance")
    )
    image = pipeline(**options, latents=latents.to(dtype), output_type="np").images[0]
    return (torch.from_numpy(image) * 255).round().to(torch.uint8).contiguous()


def write_adapters(parts: Keys, folder: Path) -> None:
    """One as diffusers saves it, with its alphas in the header, and one as kohya's trainer does."""
    saved, kohya = {}, {}
    targets = dict(text_encoder=["q_proj", "out_proj", "fc1"], transformer=["to_v"])
    for part, modules in targets.items():
        model, config = (
            copy.deepcopy(parts[part]),
            peft.LoraConfig(r=2, lora_alpha=5, target_modules=modules),
        )
        model.add_adapter(config)
        randomise(model, part, only="lora_")
        saved[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(model)
        saved[f"{part}_lora_adapter_metadata"] = config.to_dict()
    diffusers.FluxPipeline.save_lora_weights(folder, weight_name="lora.safetensors", **saved)
    for key, tensor in saved["text_encoder_lora_layers"].items():
        layer, half = key.split(".lora_")
        layer = "lora_te1_text_model_" + layer.removeprefix("text_model.").replace(".", "_")
        kohya[f"{layer}.lora_{'down' if half[0] == 'A' else 'up'}.weight"] = tensor
        kohya[f"{layer}.alpha"] = torch.tensor(6.0)
    layer = "lora_unet_double_blocks_0_img_attn_proj"
    for half, shape in dict(down=[2, 18], up=[18, 2]).items():
        kohya[f"{layer}.lora_{half}.weight"] = 0.2 * torch.randn(shape, generator=seeded(half))
    save_file(kohya | {f"{layer}.alpha": torch.tensor(1.0)}, folder / "kohya.safetensors")


def make_pipeline(name: str) -> Keys:
    (exercises, kind, models), folder = PIPELINES[name], ROOT / name
    parts = {part: write_model(*model, folder / part) for part, model in models.items()}
    for path in folder.glob("tokenizer*"):
        stated = json.loads((path / "tokenizer_config.json").read_text())["tokenizer_class"]
        parts[path.name] = getattr(transformers, stated).from_pretrained(path)
    parts["scheduler"] = instance(SCHEDULER)
    index = {
        key: [type(it).__module__.split(".")[0], type(it).__name__] for key, it in parts.items()
    }
    write_json(folder / "model_index.json", index | dict(_class_name=kind))
    write_json(folder / "scheduler/scheduler_config.json", SCHEDULER)

    is_flux = kind == "FluxPipeline"
    latents = torch.randn([1, 6, 8] if is_flux else [1, 8, 2, 3], generator=seeded(name)).bfloat16()
    exact = picture(kind, parts, latents)
    variants: dict[str, Keys] = dict(long=dict(prompt="two herons " * 300), empty=dict(prompt=""))
    if is_flux:
        write_adapters(parts, folder)
        variants |= {it: dict(lora=folder / f"{it}.safetensors") for it in ("lora", "kohya")}
    else:
        variants["distilled"] = dict(init=dict(is_distilled=True))
    others = {key: picture(kind, parts, latents, **options) for key, options in variants.items()}

    def error(other: torch.Tensor) -> float:
        return float((other.float() - exact).abs().mean())

    # The tolerance in float32 is 0.5.
    assert min(map(error, others.values())) > 1.5, {key: error(it) for key, it in others.items()}
    save(folder, dict(latents=latents.float()), dict(pixels=exact))
    save_file(others, folder / "variants.safetensors")
    bf16_error = rounded(error(picture(kind, parts, latents, dtype=torch.bfloat16)))
    return dict(
        PICTURE, exercises=exercises, kind="picture", heads=3, layers=2, bf16_error=bf16_error
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
    shutil.rmtree(ROOT, ignore_errors=True)
    for folder, files in TOKENIZERS.items():
        write(ROOT / folder, files())
    index = {name: make_encoder(name) for name in ENCODERS} | dict(vae=make_vae())
    write_json(ROOT / "cases.json", index | {name: make_pipeline(name) for name in PIPELINES})


if __name__ == "__main__":
    main()
