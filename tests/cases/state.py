"""Buffers and Python state that a recomputation can disturb."""

import copy

import torch
from torch import nn
from transformers import DynamicCache

from tests.cases.harness import Case, Snapshot, case, gradients, step, train
from tests.cases.models import BATCH, DIM, HIDDEN, Block, Model, batch

# Buffers


@case
def batchnorm():
    """Running statistics advance once per step, during forward."""
    return Case(Model(Block(nn.BatchNorm1d(HIDDEN))), (batch(),))


@case
def buffer_read_then_updated():
    """A moving average is read by the block and then updated in place."""

    class B(Block):
        def forward(self, x):
            centred = x - self.mean
            self.mean.lerp_(x.detach().mean(0), 0.5)
            return self.mlp(centred)

    block = B()
    block.register_buffer("mean", torch.zeros(DIM))
    return Case(Model(block), (batch(),))


# Python state changed by the region


@case
def kv_cache():
    """The block extends a transformers DynamicCache that lives for one model call."""

    class B(Block):
        def forward(self, x, cache):
            keys, values = cache.update(self.mlp(x), x, 0)
            return (x @ keys.mT).softmax(-1) @ values

    class M(Model):
        def call_block(self, h):
            cache = DynamicCache()
            return self.block(self.block(h, cache), cache), cache.layers[0].keys

    return Case(M(B(), lambda out: out[0]), (batch(1, 2, BATCH, DIM),))


@case(untraceable=True)
def list_appended_in_region():
    """The block appends a differentiable tensor to a list owned by the caller."""

    class B(Block):
        def forward(self, x, taps):
            taps.append(x.cos())
            return self.mlp(x)

    class M(Model):
        def call_block(self, h, taps):
            return self.block(h, taps) + taps[-1]

    def drive(run, model, args, kwargs):
        taps = args[1]
        seen = []
        for _ in range(2):
            taps.clear()
            seen += [step(run, model, args, kwargs), len(taps)]
        return seen

    return Case(M(B()), (batch(), []), drive=drive)


@case
def dict_entry_overwritten():
    """The block replaces an entry of its dict argument and returns the same dict."""

    class B(Block):
        def forward(self, state):
            state["features"] = self.mlp(state["features"])
            return state

    class M(Model):
        def call_block(self, h):
            return self.block({"features": h})

    return Case(M(B(), lambda out: out["features"]), (batch(),))


@case(untraceable=True)
def aux_loss_on_module():
    """The block leaves an auxiliary loss on itself, and the caller takes it away."""

    class B(Block):
        def forward(self, x):
            self.aux = self.router(x).softmax(-1).square().mean()
            return self.mlp(x)

    class M(Model):
        def call_block(self, h):
            out, aux = self.block(h), self.block.aux
            self.block.aux = None
            return out + aux

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs), model.block.aux

    return Case(M(B(router=nn.Linear(DIM, 3), aux=None)), (batch(),), drive=drive)


@case(untraceable=True)
def call_counter():
    """A warm-up factor depends on an integer that the block increments."""

    class B(Block):
        def forward(self, x):
            self.calls += 1
            return self.mlp(x * self.calls / 4)

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs), model.block.calls

    return Case(Model(B(calls=0)), (batch(),), drive=drive)


@case(untraceable=True)
def forward_hooks_fire_once():
    """Forward hooks on the block and on a layer inside it fire once per step."""
    model, calls = Model(Block()), []
    model.block.register_forward_hook(lambda *_: calls.append("block"))
    model.block.mlp[0].register_forward_hook(lambda *_: calls.append("inner"))

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs), " ".join(calls)

    return Case(model, (batch(),), drive=drive)


# State changed between forward and backward


@case
def keyword_tensor_refilled():
    """A bias that the plain backward never needs is overwritten in place before backward."""

    class B(Block):
        def forward(self, x, bias):
            return self.mlp(x + bias)

    class M(Model):
        def call_block(self, h, bias):
            return self.block(h, bias=bias)

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs, before_backward=lambda: kwargs["bias"].add_(1))

    return Case(M(B()), (batch(),), {"bias": batch(requires_grad=False)}, drive)


@case
def eval_before_backward():
    """The model is switched to eval() between forward and backward."""

    def drive(run, model, args, kwargs):
        return [step(run, model.train(), args, kwargs, before_backward=model.eval) for _ in range(2)]

    return Case(Model(Block(nn.BatchNorm1d(HIDDEN))), (batch(),), drive=drive)


@case
def deepcopy_is_independent():
    """A deep copy computes with its own weights and receives its own gradients."""

    def drive(run, model, args, kwargs):
        run_copy, model_copy = copy.deepcopy((run, model))
        steps = train(run_copy, model_copy, args, kwargs)
        return Snapshot(copy=steps, original=gradients(model, args, kwargs))

    return Case(Model(Block()), (batch(),), drive=drive)


@case
def bias_updated_before_backward():
    """A bias, which the plain backward never reads, is updated before backward."""

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs, torch.no_grad()(lambda: model.block.mlp[0].bias.add_(1)))

    return Case(Model(Block()), (batch(),), drive=drive)


@case(compile_differs=True)
def weights_clipped_through_data():
    """Weights are overwritten through `.data`, which no version counter sees."""

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs, lambda: model.block.mlp[0].weight.data.clamp_(-0.1, 0.1))

    return Case(Model(Block()), (batch(),), drive=drive)


@case
def spectral_norm_twice():
    """Two calls each advance the power iteration that the other has read."""

    class M(Model):
        def call_block(self, h):
            return self.block(self.block(h))

    return Case(M(Block(nn.utils.parametrizations.spectral_norm(nn.Linear(HIDDEN, HIDDEN)))), (batch(),))


@case
def buffer_replaced():
    """The block reads a buffer, and then binds a new tensor to its name."""

    class B(Block):
        def forward(self, x):
            out = self.mlp(x - self.mean)
            self.mean = self.mean * 0.5 + x.detach().mean(0)
            return out

    block = B()
    block.register_buffer("mean", torch.ones(DIM))
    return Case(Model(block), (batch(),))


@case
def input_overwritten_by_residual():
    """The caller adds the block's output onto the block's input, in place."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x + 1)

    class M(Model):
        def call_block(self, h):
            return h.add_(self.block(h))

    return Case(M(B()), (batch(),))
