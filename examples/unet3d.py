"""A 3D U-Net. Its skip connections wait the longest for backward, so they are offloaded first."""

import itertools

import torch
from torch import nn

import fxstruct

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


class Convolutions(nn.Sequential):
    def __init__(self, given, width, stride=1):
        super().__init__()
        for conv in nn.Conv3d(given, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1):
            self.extend([conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()])


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64), classes=4):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([Convolutions(1, widths[0]), *(Convolutions(a, b, 2) for a, b in pairs)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(Convolutions(2 * a, a) for a, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x):
        skips = [x := block(x) for block in self.down][:-1]
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


model = fxstruct.limit(UNet().to(DEVICE), None if HAS_GPU else "56MiB", offload=HAS_GPU)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    volumes = torch.randn(2, 1, 32, 32, 32, device=DEVICE)
    labels = torch.randint(4, (2, 32, 32, 32), device=DEVICE)
    nn.functional.cross_entropy(model(volumes), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
print(fxstruct.plan_of(model))
