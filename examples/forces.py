"""A force field. Its loss is on the energy's gradient, so backward differentiates another backward."""

import torch
from torch import nn

import fxstruct

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
ATOMS, EDGES, WIDTH = 200, 8000, 32


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(8, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, basis, source, target):
        return x.index_add(0, target, x[source] * self.filter(basis), alpha=ATOMS / EDGES)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(10, WIDTH), nn.ModuleList(Interaction() for _ in range(6))

    def forward(self, elements, places, source, target):
        distances = (places[source] - places[target]).norm(dim=1, keepdim=True)
        x, basis = self.embed(elements), (distances - torch.arange(8, device=DEVICE)).square().neg().exp()
        for layer in self.layers:
            x = layer(x, basis, source, target)
        return x.mean(1).sum()


model = fxstruct.limit(Potential().to(DEVICE), None if HAS_GPU else "64MiB", offload=HAS_GPU)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    places = torch.randn(ATOMS, 3, device=DEVICE, requires_grad=True)
    edges = torch.randint(ATOMS, (2, EDGES), device=DEVICE)
    energy = model(torch.randint(10, (ATOMS,), device=DEVICE), places, *edges)
    (slope,) = torch.autograd.grad(energy, places, create_graph=True)
    slope.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(fxstruct.plan_of(model))
