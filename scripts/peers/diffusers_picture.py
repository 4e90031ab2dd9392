"""Saves a Flux.1 pipeline with random bf16 weights, times it in diffusers, and prints JSON.

The transformer's blocks, T5 and the VAE's decoder are compiled. Beside the pipeline go the starting
noise, the picture in f32 and in bf16, and a conformance case for the VAE.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from timing import DEVICE, median_ms
from torch.nn.attention import SDPBackend, sdpa_kernel

TINY = Path(__file__).parents[2] / "tests/reference/encoders/flux-picture"


def save_pipeline(configs: list[Path], folder: Path) -> Any:
    transformer, clip, t5, vae = (json.loads(path.read_text()) for path in configs)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE):
        parts = dict(
            transformer=diffusers.FluxTransformer2DModel.from_config(transformer),
            text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
            text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5)),
            vae=diffusers.AutoencoderKL.from_config(vae),
        )
    torch.set_default_dtype(torch.float32)
    length = dict(model_max_length=clip["max_position_embeddings"])
    pipeline = diffusers.FluxPipeline(
        **{name: part.eval() for name, part in parts.items()},
        tokenizer=transformers.CLIPTokenizer.from_pretrained(TINY / "tokenizer", **length),
        tokenizer_2=transformers.T5Tokenizer.from_pretrained(TINY / "tokenizer_2"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(TINY / "scheduler"),
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained(folder)
    return pipeline


def save_vae_case(vae: Any, latents: torch.Tensor, folder: Path) -> None:
    shutil.copytree(folder / "pipeline/vae", folder / "vae")
    narrow = vae.decode(latents).sample.float()
    torch.backends.cudnn.allow_tf32 = False
    exact = vae.float().decode(latents.float()).sample
    vae.to(torch.bfloat16)
    save_file(dict(latents=latents.float().cpu()), folder / "vae/inputs.safetensors")
    save_file(dict(sample=exact.contiguous().cpu()), folder / "vae/expected.safetensors")
    facts = dict(kind="vae", bf16_error=float((narrow - exact).norm() / exact.norm()))
    (folder / "cases.json").write_text(json.dumps(dict(vae=facts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("configs", type=Path, nargs=4, help="the transformer, CLIP, T5 and the VAE")
    parser.add_argument("--prompt", required=True)
    for count in ("size", "steps"):
        parser.add_argument(f"--{count}", type=int, required=True)
    arguments = parser.parse_args()
    folder, size = arguments.folder, arguments.size
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    pipeline = save_pipeline(arguments.configs, folder / "pipeline")
    channels, like = pipeline.vae.config.latent_channels, dict(device=DEVICE, dtype=torch.bfloat16)
    noise = torch.randn(1, (size // 16) ** 2, 4 * channels, **like)
    latents = torch.randn(1, channels, size // 8, size // 8, **like)
    save_file(dict(latents=noise.cpu()), folder / "noise.safetensors")
    save_vae_case(pipeline.vae, latents, folder)

    def picture() -> Any:
        sizes = dict(height=size, width=size, num_inference_steps=arguments.steps)
        return pipeline(arguments.prompt, latents=noise.to(pipeline.dtype), **sizes).images[0]

    # TF32 has three bits more than bf16, and spares minutes.
    torch.backends.cuda.matmul.allow_tf32 = True
    pipeline.to(torch.float32)
    picture().save(folder / "wide.png")
    pipeline.to(torch.bfloat16)
    torch.cuda.empty_cache()
    pipeline.transformer.fuse_qkv_projections()
    pipeline.transformer.compile_repeated_blocks(fullgraph=True)
    pipeline.text_encoder_2.compile()
    pipeline.vae.to(memory_format=torch.channels_last).decoder.compile()
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends, set_priority=True):
        picture().save(folder / "narrow.png")
        picture_ms = median_ms(picture, 3)
        vae_ms = median_ms(lambda: pipeline.vae.decode(latents).sample.float().cpu(), 10)
    print(json.dumps(dict(picture_ms=picture_ms, vae_ms=vae_ms)))


if __name__ == "__main__":
    main()
