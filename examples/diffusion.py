"""A diffusion transformer on a small card: adapters on weights that are stored in float8."""

import diffusers
import peft
import torch
from common import DEVICE, DTYPE, HAS_GPU

import fxstruct

sizes = {"in_channels": 16, "attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
# A tiny FLUX. For the real one, use `from_pretrained`.
model = diffusers.FluxTransformer2DModel(
    num_layers=2, num_single_layers=4, joint_attention_dim=32, pooled_projection_dim=32, **sizes
)
peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]), model)
model.to(DEVICE, DTYPE)
model.enable_layerwise_casting(torch.float8_e4m3fn, DTYPE, skip_modules_pattern=("lora", "embed"))
fxstruct.limit(model, None if HAS_GPU else "10MiB", offload=HAS_GPU)

optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
shapes = (2, 256, 16), (2, 16, 32), (2, 32), (2,), (256, 3), (16, 3)
for _ in range(3):
    latents, *conditions = (torch.randn(shape, device=DEVICE, dtype=DTYPE) for shape in shapes)
    torch.nn.functional.mse_loss(model(latents, *conditions).sample, latents).backward()
    optimizer.step()
    optimizer.zero_grad()
print(fxstruct.plan_of(model))
