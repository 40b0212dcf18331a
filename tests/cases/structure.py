"""Containers, non-tensor leaves and aliasing, going into and coming out of a region."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from enum import Enum
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import gather
from torch.nn.parallel._functions import Gather
from torch.nn.utils.rnn import pack_padded_sequence
from transformers.modeling_outputs import BaseModelOutput

from tests.cases.harness import Case, case, train
from tests.cases.models import BATCH, DIM, Block, Model, Pair, PairBlock, batch, gated

Streams = namedtuple("Streams", "left right")
Phase = Enum("Phase", "WARMUP MAIN")


@dataclass(frozen=True)
class Scaled:
    hidden: torch.Tensor
    scale: float

    def __post_init__(self):  # running the constructor a second time changes the value
        object.__setattr__(self, "hidden", self.hidden * self.scale)


class Node:
    def __init__(self, value, parent=None):
        self.hidden = value
        self.parent = parent
        self.child = None


@case
def namedtuple_keeps_its_type():
    """A collections.namedtuple goes in and comes out, with one field passed through."""

    class B(Block):
        def forward(self, streams):
            return Streams(self.mlp(streams.left) + streams.right, streams.right)

    class M(Model):
        def call_block(self, h):
            return self.block(Streams(h, h.cos()))

    return Case(M(B(), lambda out: out.left * out.right), (batch(),))


@case
def module_keeps_its_output_type():
    """A typing.NamedTuple holds an intermediate result and the final one."""
    return Case(Model(PairBlock(), gated), (batch(requires_grad=False),))


@case
def namedtuples_gather():
    """DataParallel's gather joins the NamedTuples of two shards."""

    def drive(run, model, args, kwargs):
        def sharded(x):
            return gather([run(x), run(x.flip(0))], "cpu")

        # The leaf operation needs an accelerator; the walk over containers is the real one.
        with mock.patch.object(Gather, "apply", lambda device, dim, *parts: torch.cat(parts, dim)):
            return train(sharded, model, args, kwargs)

    return Case(Model(PairBlock(), gated), (batch(),), drive=drive)


@case
def frozen_dataclass():
    """The output is a frozen dataclass whose __post_init__ must run exactly once."""

    class B(Block):
        def forward(self, x):
            return Scaled(self.mlp(x), 0.5)

    return Case(Model(B(), lambda out: out.hidden + out.scale), (batch(),))


@case
def model_output():
    """The output is a transformers ModelOutput with a tuple field and an unset field."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            return BaseModelOutput(last_hidden_state=h.tanh(), hidden_states=(x, h))

    return Case(Model(B(), lambda out: out.last_hidden_state + out["hidden_states"][1]), (batch(),))


@case
def nested_dicts():
    """The output nests a defaultdict and an OrderedDict in a dict with unsorted keys."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            taps = defaultdict(list)
            taps["mlp"].append(h.cos())
            return {"taps": taps, "hidden": h, 3: OrderedDict(z=h.sum(), a=h.mean())}

    return Case(Model(B(), lambda out: out["hidden"] * out["taps"]["mlp"][0]), (batch(),))


@case
def tensordict_in_out():
    """A TensorDict goes in and a nested one comes out."""
    from tensordict import TensorDict  # a machine that runs only the device tests may lack it

    class B(Block):
        def forward(self, td):
            h = self.mlp(td["x"])
            return TensorDict({"hidden": h, "extra": {"gate": h.sigmoid()}}, td.batch_size)

    class M(Model):
        def call_block(self, h):
            return self.block(TensorDict({"x": h}, [BATCH]))

    return Case(M(B(), lambda out: out["hidden"] * out["extra", "gate"]), (batch(),))


@case(untraceable=True)
def packed_sequence():
    """A PackedSequence passes through a GRU inside the region."""

    class B(Block):
        def forward(self, packed):
            return self.rnn(packed._replace(data=self.mlp(packed.data)))[0]

    class M(Model):
        def call_block(self, h):
            return self.block(pack_padded_sequence(h, [2, 3], enforce_sorted=False))

    return Case(M(B(rnn=nn.GRU(DIM, DIM)), lambda out: out.data), (batch(3, 2, DIM),))


@case
def cyclic_plain_object():
    """The output is an unregistered object that is part of a reference cycle."""

    class B(Block):
        def forward(self, x):
            root = Node(self.mlp(x))
            root.child = Node(root.hidden.tanh(), parent=root)
            return root

    return Case(Model(B(), lambda out: out.child.hidden * out.child.parent.hidden), (batch(),))


@case
def non_tensor_leaves():
    """None, numbers, a string, an enum, a dtype and a Size travel beside a tensor."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x), None, 3, 0.5, True, "label", Phase.MAIN, x.dtype, x.shape

    return Case(Model(B(), lambda out: out[0] * out[2]), (batch(),))


@case
def keyword_inputs():
    """Differentiable tensors arrive by keyword, some of them inside a list in a dict."""

    class B(Block):
        def forward(self, x, *, shift, extras):
            return self.mlp(x + shift) * extras["gates"][0]

    class M(Model):
        def call_block(self, h, shift, extras):
            return self.block(h, shift=shift + h.cos(), extras=extras)

    return Case(M(B()), (batch(),), {"shift": batch(), "extras": {"gates": [batch()]}})


@case
def same_tensor_twice():
    """One tensor is passed twice, one is returned twice, and an input is returned as is."""

    class B(Block):
        def forward(self, query, key, memory):
            h = self.mlp(query) * (2 if query is key else 3)
            return h, h, memory

    class M(Model):
        def call_block(self, h, memory):
            return self.block(h, h, memory)

    return Case(M(B(), lambda out: out[0] * out[1] + out[2]), (batch(), batch()))


@case
def outputs_are_views():
    """Outputs are views of an input and of another output; the caller writes through one."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            return h, h[:2], x.t()

    class M(Model):
        def call_block(self, h):
            whole, top, transposed = self.block(h)
            top.mul_(2)
            return Pair(whole, transposed), top, h

    return Case(M(B(), lambda out: out[0].hidden + out[0].gate.t()), (batch(),))
