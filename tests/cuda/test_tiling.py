"""Tiling at a real model's size, on the CUDA allocator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes

pytestmark = pytest.mark.cuda_memory

TOKENS, WIDTH, VOCABULARY = 16384, 2048, 128256
WEIGHT, LOGITS = 2 * WIDTH * VOCABULARY, 2 * TOKENS * VOCABULARY


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, device="cuda", dtype=torch.bfloat16)

    def forward(self, ids):
        logits = F.linear(self.embedding(ids).tanh(), self.embedding.weight)
        return F.cross_entropy(logits.float().flatten(0, 1), ids.flatten()), logits


def by_backend(model, budget):
    return torch.compile(model, backend=fxstruct.backend(budget=budget, compiler="eager"))


@pytest.mark.parametrize("enter", [by_backend, fxstruct.limit])
def test_a_bfloat16_head_trains_in_less_than_its_logits(enter):
    model, ids = TiedHead(), torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
    budget = 5 * WEIGHT
    run = enter(model, budget)

    def step():
        run(ids)[0].backward()
        model.zero_grad()

    step()
    assert peak_bytes(step, "cuda") <= budget < LOGITS
    assert run(ids)[1].argmax(-1).shape == ids.shape


@pytest.mark.parametrize("enter", [by_backend, fxstruct.limit])
def test_a_float16_head_trains_where_cublas_accumulates_in_16_bits(enter):
    model, ids = TiedHead().half(), torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        run = enter(model, 6 * WEIGHT)
        assert peak_bytes(lambda: run(ids)[0].backward(), "cuda") <= 6 * WEIGHT
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_tiled_scores_with_dropout_draw_as_many_numbers_as_whole_ones_in_less_memory():
    class Attention(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).view(-1, 3, 8, 64).permute(1, 2, 0, 3)
            return (F.dropout((q @ k.mT).softmax(-1), 0.1) @ v).sum()

    model, x = Attention(512, 1536, device="cuda"), torch.zeros(4096, 512, device="cuda")

    def measure():
        torch.manual_seed(0)
        return peak_bytes(lambda: model(x).backward(), "cuda"), torch.cuda.default_generators[0].get_offset()

    plain_peak, plain_offset = measure()
    fxstruct.limit(model, budget := int(0.65 * plain_peak))
    peak, offset = measure()
    assert peak <= budget and offset == plain_offset
