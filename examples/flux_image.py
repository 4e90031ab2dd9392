#!/usr/bin/env python3
"""Draws a picture with Flux.1: diffusers encodes the prompt and decodes the latents.

Flags that it does not know go to `shardwright denoise`, such as --tp 3, --seed 7 or --lora FILE.
"""

import argparse
import subprocess
import tempfile

import torch
from diffusers import FluxPipeline
from safetensors.torch import load_file, save_file

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("pipeline", help="a folder or a Hugging Face id")
parser.add_argument("prompt")
parser.add_argument("picture", help="the file to write")
parser.add_argument("--side", type=int, default=1024)
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--guidance", type=float, default=3.5)
arguments, flags = parser.parse_known_args()
side = arguments.side

torch.set_grad_enabled(False)
pipeline = FluxPipeline.from_pretrained(
    arguments.pipeline, transformer=None, torch_dtype=torch.bfloat16
).to("cuda" if torch.cuda.is_available() else "cpu")
embeds, pooled, _ = pipeline.encode_prompt(arguments.prompt)

with tempfile.TemporaryDirectory() as folder:
    inputs, output = f"{folder}/inputs.safetensors", f"{folder}/output.safetensors"
    save_file({"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}, inputs)
    flags += [f"--inputs={inputs}", f"--output={output}", f"--height={side}", f"--width={side}"]
    flags += [f"--steps={arguments.steps}", f"--guidance={arguments.guidance}"]
    subprocess.run(["shardwright", "denoise", arguments.pipeline, *flags], check=True)
    latents = load_file(output)["latents"]

vae = pipeline.vae
latents = pipeline._unpack_latents(latents, side, side, pipeline.vae_scale_factor)
latents = latents / vae.config.scaling_factor + vae.config.shift_factor
pixels = vae.decode(latents.to(vae.device, vae.dtype)).sample
pipeline.image_processor.postprocess(pixels)[0].save(arguments.picture)
