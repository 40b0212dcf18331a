"""Models for diffusion, video, vision, volumes and molecules at full size, each with its loss."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import diffusers
import peft
import timm
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.race.jobs import H100, RTX4090, Card

noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
integers = partial(torch.zeros, device="cuda", dtype=torch.long)


def lora(model, targets="to_q to_k to_v to_out.0 net.0.proj net.2 proj_mlp"):
    return peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, target_modules=targets.split()), model
    ).bfloat16()


def flux(rows, tokens=4096, float8=False):
    model = lora(diffusers.FluxTransformer2DModel(guidance_embeds=True))
    if float8:
        model.enable_layerwise_casting(
            torch.float8_e4m3fn, torch.bfloat16, skip_modules_pattern=("lora", "embed")
        )
    x, *given = noise(rows, tokens, 64), noise(rows, 512, 4096), noise(rows, 768), noise(rows)
    given += noise(tokens, 3), noise(512, 3), noise(rows)
    return model, lambda: F.mse_loss(model(x, *given).sample, x)


def wan(frames, **config):
    model, x = (
        lora(diffusers.WanTransformer3DModel(**config)),
        noise(1, 16, frames // 4 + 1, 480 // 8, 832 // 8),
    )
    return model, lambda: F.mse_loss(model(x, integers(1), noise(1, 512, 4096)).sample, x)


def sdxl(rows):
    model = diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D"] + 2 * ["CrossAttnDownBlock2D"], block_out_channels=(320, 640, 1280),
        up_block_types=2 * ["CrossAttnUpBlock2D"] + ["UpBlock2D"], transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20), cross_attention_dim=2048, use_linear_projection=True,
        addition_embed_type="text_time", addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )  # fmt: skip
    x, added = noise(rows, 4, 128, 128), {"text_embeds": noise(rows, 1280), "time_ids": noise(rows, 6)}
    return model, lambda: F.mse_loss(
        model(x, integers(rows), noise(rows, 77, 2048), added_cond_kwargs=added).sample, x
    )


def vae(side):
    blocks = {"up_block_types": ["UpDecoderBlock2D"] * 4, "down_block_types": ["DownEncoderBlock2D"] * 4}
    model = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    return model, lambda: F.l1_loss(
        model.decode(noise(1, 4, side // 8, side // 8)).sample, noise(1, 3, side, side)
    )


def classifier(name, rows, side=384):
    model = timm.create_model(name, drop_path_rate=0.1).to(memory_format=torch.channels_last)
    images = noise(rows, side, side, 3).float().permute(0, 3, 1, 2)
    return model, lambda: F.cross_entropy(model(images), integers(rows))


class Convolutions(nn.Sequential):
    def __init__(self, given, width, stride=1):
        super().__init__()
        for conv in nn.Conv3d(given, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1):
            self.extend([conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)])


class UNet(nn.Module):  # nnU-Net's default for volumes
    def __init__(self, widths=(32, 64, 128, 256, 320, 320)):
        super().__init__()
        pairs, self.head = list(itertools.pairwise(widths)), nn.Conv3d(widths[0], 14, 1)
        self.down = nn.ModuleList([Convolutions(1, widths[0]), *(Convolutions(a, b, 2) for a, b in pairs)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.up = nn.ModuleList(Convolutions(2 * a, a) for a, _ in pairs[::-1])

    def forward(self, x):
        skips = [x := block(x) for block in self.down][:-1]
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def unet3d(side):
    return (model := UNet()), lambda: F.cross_entropy(
        model(noise(2, 1, side, side, side)), integers(2, *[side] * 3)
    )


class Interaction(nn.ModuleList):  # SchNet's
    def __init__(self, width=256):
        super().__init__(
            nn.Sequential(nn.Linear(n, width), nn.SiLU(), nn.Linear(width, width)) for n in (64, width)
        )

    def forward(self, x, basis, source, target):
        return x + self[1](torch.zeros_like(x).index_add(0, target, x[source] * self[0](basis)))


class Potential(nn.Sequential):
    def forward(self, elements, places, source, target):
        embed, *layers, head = self
        x, distances = embed(elements), (places[source] - places[target]).norm(dim=1, keepdim=True)
        basis = (-(distances - torch.linspace(0, 6, 64, device=x.device)).square()).exp()
        for layer in layers:
            x = layer(x, basis, source, target)
        return head(x).sum()


def forces(atoms):
    model = Potential(nn.Embedding(100, 256), *(Interaction() for _ in range(6)), nn.Linear(256, 1))

    def loss():
        energy = model(
            integers(atoms), places := noise(atoms, 3).float().requires_grad_(), *integers(2, 50 * atoms)
        )
        return energy.square() + torch.autograd.grad(energy, places, create_graph=True)[0].square().mean()

    return model, loss


class FieldJob(NamedTuple):
    build: Callable
    size: int  # of the batch, the video, the image or the molecule
    card: Card
    block: str  # how the names of its blocks' classes end
    autocast: bool = True
    sizes: Sequence[int] = ()  # among which the largest is sought


WAN_1B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
JOBS = {
    "flux_h100": FieldJob(flux, 4, H100, "TransformerBlock", False),
    "flux_float8_4090": FieldJob(partial(flux, float8=True), 1, RTX4090, "TransformerBlock", False),
    "wan_1b_4090": FieldJob(partial(wan, **WAN_1B), 81, RTX4090, "Block", False),
    "sdxl_h100": FieldJob(sdxl, 12, H100, "TransformerBlock"),
    "vae_4090": FieldJob(vae, 1280, RTX4090, "ResnetBlock2D", sizes=range(1280, 2240, 64)),
    "convnext_4090": FieldJob(partial(classifier, "convnext_large"), 64, RTX4090, "Block"),
    "resnet_4090": FieldJob(partial(classifier, "resnet152"), 128, RTX4090, "Bottleneck"),
    "unet3d_4090": FieldJob(unet3d, 224, RTX4090, "Convolutions", sizes=range(192, 416, 32)),
    "forces_4090": FieldJob(forces, 6000, RTX4090, "Interaction", False, range(5000, 8000, 200)),
}
