"""The diffusion cases: which models, of what sizes, sampled how."""

from dataclasses import dataclass, field
from typing import Any

Keys = dict[str, Any]


@dataclass
class DiffusionCase:
    exercises: str
    config: Keys
    # In latents and prompt tokens. A pipeline's latents follow from `sampling`.
    sizes: Keys
    # With these it is a pipeline, and otherwise one call of the transformer.
    scheduler: Keys = field(default_factory=dict)
    sampling: Keys = field(default_factory=dict)
    # Other schedulers for the same weights and inputs.
    variants: dict[str, Keys] = field(default_factory=dict)
    # For PEFT's `LoraConfig`.
    lora: Keys = field(default_factory=dict)
    # An earlier case with the same config, whose files this one links to.
    weights_of: str = ""


FLUX = dict(
    _class_name="FluxTransformer2DModel",
    num_layers=2,
    num_single_layers=2,
    num_attention_heads=5,
    attention_head_dim=8,
    axes_dims_rope=[2, 2, 4],
    in_channels=12,
    joint_attention_dim=19,
    pooled_projection_dim=7,
    guidance_embeds=True,
)
FLUX2 = dict(
    _class_name="Flux2Transformer2DModel",
    num_layers=1,
    num_single_layers=3,
    num_attention_heads=4,
    attention_head_dim=12,
    axes_dims_rope=[2, 4, 4, 2],
    in_channels=8,
    joint_attention_dim=16,
    timestep_guidance_channels=32,
    mlp_ratio=1.5,
)
WAN = dict(
    _class_name="WanTransformer3DModel",
    num_layers=4,
    num_attention_heads=3,
    attention_head_dim=16,
    ffn_dim=43,
    freq_dim=16,
    text_dim=9,
    in_channels=4,
    out_channels=4,
)
WAN_IMAGE = dict(WAN, in_channels=12, image_dim=10, added_kv_proj_dim=48)

EULER = dict(_class_name="FlowMatchEulerDiscreteScheduler", shift=3.0)
DYNAMIC = dict(EULER, use_dynamic_shifting=True)
UNIPC = dict(
    _class_name="UniPCMultistepScheduler",
    prediction_type="flow_prediction",
    use_flow_sigmas=True,
    flow_shift=3.0,
)
IMAGE = dict(steps=4, guidance=4.0, height=48, width=80)
VIDEO = dict(steps=5, guidance=3.0, height=32, width=48, frames=5)

CASES = {
    "flux": DiffusionCase(
        "5 heads, odd widths, fewer channels out than in",
        dict(FLUX, out_channels=5),
        dict(height=7, width=5, text=11),
    ),
    "flux-lora": DiffusionCase(
        "An adapter whose header gives its alpha, on some of a merged product's layers",
        FLUX,
        dict(height=3, width=5, text=7),
        lora=dict(
            r=3,
            lora_alpha=2,
            target_modules=["to_q", "to_v", "net.2", "proj_out", "linear", "x_embedder"],
        ),
    ),
    "flux-denoise": DiffusionCase(
        "Euler steps, a shift that depends on the image's size, embedded guidance",
        FLUX,
        dict(text=7),
        DYNAMIC,
        IMAGE,
        dict(
            linear=dict(DYNAMIC, time_shift_type="linear", base_shift=2.0, max_shift=9.0),
            terminal=dict(DYNAMIC, shift_terminal=0.02),
            unipc=dict(UNIPC, use_dynamic_shifting=True),
        ),
        weights_of="flux-lora",
    ),
    "flux-negative": DiffusionCase(
        "No embedded guidance, a fixed shift, classifier-free guidance",
        dict(FLUX, guidance_embeds=False),
        dict(text=7, negative=7),
        EULER,
        IMAGE | {"true-cfg": 2.0},
    ),
    "flux2": DiffusionCase(
        "Shared modulation, joined projections, four coordinates, heads of width 12",
        FLUX2,
        dict(height=4, width=5, text=9),
    ),
    "flux2-denoise": DiffusionCase(
        "A shift that depends on the steps; latents that go in as a grid and come out packed",
        FLUX2,
        dict(text=9),
        DYNAMIC,
        IMAGE,
        weights_of="flux2",
    ),
    "wan-t2v": DiffusionCase(
        "Norms across heads, patches that span frames, cross attention",
        dict(WAN, patch_size=[2, 1, 3], out_channels=3),
        dict(frames=4, height=5, width=9, text=13),
    ),
    "wan-i2v": DiffusionCase(
        "A second cross attention, to an image's embeddings",
        WAN_IMAGE,
        dict(frames=2, height=6, width=4, text=512, image=5),
    ),
    "wan-denoise": DiffusionCase(
        "UniPC, and classifier-free guidance by a negative prompt of another length",
        WAN,
        dict(text=13, negative=6),
        UNIPC,
        VIDEO,
        dict(
            first_order=dict(UNIPC, solver_order=1),
            third_order=dict(UNIPC, solver_order=3),
            uncorrected=dict(UNIPC, disable_corrector=[0, 2]),
            euler=EULER,
        ),
    ),
    "wan-i2v-denoise": DiffusionCase(
        "The sampling loop with an image's condition and embeddings",
        WAN_IMAGE,
        dict(text=512, negative=512, image=5),
        UNIPC,
        dict(VIDEO, steps=3),
        weights_of="wan-i2v",
    ),
}
