import subprocess

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

checkpoint, ids = "distilbert/distilgpt2", torch.tensor([[464, 3139, 286, 4881, 318]])
save_file({"input_ids": ids}, "ids.safetensors")
flags = "--dtype f32 --inputs ids.safetensors --output out.safetensors --trace trace.safetensors"
subprocess.run(
    ["shardwright", "forward", checkpoint, "--model", "gpt2.model", *flags.split()], check=True
)
ours = load_file("trace.safetensors")

model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
names = {module: name for name, module in model.named_modules() if name in ours}


def compare(module, inputs, output):
    output = output[0] if isinstance(output, tuple) else output
    error = (ours[names[module]].view_as(output) - output).norm() / output.norm()
    print(f"{error:.1e} {names[module]}")


for module in names:
    module.register_forward_hook(compare)
model(ids)
