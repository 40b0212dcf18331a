"""FSDP2 within a budget for each rank. Run it with: torchrun --nproc-per-node 2 examples/distributed.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxstruct

world = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= world else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (world,))

torch.manual_seed(0)
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), num_layers=4)
fxstruct.limit(model, "128MiB" if device == "cuda" else "4MiB")  # cuBLAS takes a workspace at first
for layer in model.layers:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(dist.get_rank())
for step in range(3):
    x = torch.randn(8, 32, 64, device=device)
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
