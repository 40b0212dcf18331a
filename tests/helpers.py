"""Small models, and comparisons with the plain model."""

import copy
from collections import Counter
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.meter import peak_bytes
from fxstruct._api.marking import DECORATED, mark_of

WIDTH = 32


class Output(NamedTuple):
    loss: torch.Tensor
    hidden: torch.Tensor


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Layer(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.middle = nn.Sequential(*middle, nn.GELU())
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, depth=6, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return Output(x.square().mean(), x)


def stateful_layer():
    return Layer(nn.BatchNorm1d(4 * WIDTH), nn.Dropout(0.3))


def rows(count=2048, device="cpu"):
    return torch.randn(count, WIDTH, device=device)


def llama(layers=2, vocab=64, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2} | options
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=vocab, num_hidden_layers=layers, **sizes)).train()


def tokens(batch=2, length=16, vocab=64):
    ids = torch.randint(vocab, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}


def twins(model):
    return model, copy.deepcopy(model)


def step(run, *args, **kwargs):
    torch.manual_seed(1)
    output = run(*args, **kwargs)
    output.loss.backward()
    return output


def peak(model, run, *args, device="cpu", **kwargs):
    """The allocator's peak over one step, for a caller that keeps only the loss."""
    model.zero_grad()

    def one_step():
        run(*args, **kwargs).loss.backward()
        model.zero_grad()

    return peak_bytes(one_step, device)


def errors_against(exact, ids):
    """Return what gives a language model's relative error in each gradient, with `exact`'s as the truth."""

    def gradients(model):
        model.zero_grad()
        (model(input_ids=ids, labels=ids).loss * 256).backward()  # scaled, as float16 needs
        return [weight.grad for weight in model.parameters()]

    def errors(model):
        pairs = zip(gradients(model), expected, strict=True)
        return torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).cpu()

    expected = gradients(exact)
    return errors


def assert_same_training(model, run, plain, *args, tolerance=1e-4, **kwargs):
    """One step of `run`, which trains `model`, has the effects of one step of `plain`."""
    model.zero_grad()
    plain.zero_grad()
    expected, actual = step(plain, *args, **kwargs), step(run, *args, **kwargs)
    assert type(actual) is type(expected)
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(actual.loss, expected.loss, **close)
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (model, plain)]
    torch.testing.assert_close(*gradients, **close)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), **close)


class OpCounts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def backward_ops(loss):
    """How often each operator runs in backward, recomputation included."""
    with OpCounts() as mode:
        loss.backward()
    return mode.counts


def is_region(module):
    """Whether `module` is a region, by a mark or by a decorator."""
    settings = mark_of(module)
    return not settings.stored if settings else hasattr(type(module).forward, DECORATED)
