"""Weights and optimizer state on the host, activations within the GPU. Run it with torchrun."""

import torch.distributed as dist
from common import BUDGET, DEVICE, HAS_GPU, load, parse_options, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fxstruct

options = parse_options(__doc__)
dist.init_process_group("cuda:nccl,cpu:gloo" if HAS_GPU else "gloo")
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
model = load(options.model)
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=HAS_GPU))
fxstruct.limit(model, BUDGET)
train(model, options)
dist.destroy_process_group()
