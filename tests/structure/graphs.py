"""Random graphs of objects, and a description of one that owes nothing to fxstruct's own walk."""

import collections
import dataclasses
import functools
import random
import types
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import fxstruct
from tests.cases.subclass import Boxed, Tagged


class Apply(nn.Module):
    """A model whose forward is `function(layer, *inputs)`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


class Pair(NamedTuple):
    first: object
    second: object


class NotedPair(Pair):
    """A named tuple that takes attributes."""


class Batch(list):
    def __init__(self, items, mask):
        super().__init__(items)
        self.mask = mask


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Plain:
    def __init__(self, value):
        self.value = value

    def read(self):
        return self.value


class WithSlots:
    __slots__ = ("link", "value")

    def __init__(self, value):
        self.value = value


class SlottedTensor(Tensor):
    __slots__ = ("unit",)


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    value: object
    count: int = 0

    def __post_init__(self):  # running it again would show
        object.__setattr__(self, "count", self.count + 100)


@dataclasses.dataclass(eq=False)
class Reversed:
    first: object
    second: object


pytree.register_pytree_node(Reversed, lambda r: ([r.second, r.first], None), lambda p, _: Reversed(*p[::-1]))


class Failure(Exception):
    """An extension type, as far as its layout goes."""


fxstruct.register(Failure, lambda error: (error.args, None), lambda parts, _: Failure(*parts))


def noted(a, b):
    pair = NotedPair(a, "note")
    pair.note = b
    return pair


def with_method(a, b):
    owner = Plain(a)
    owner.reader, owner.other = owner.read, b
    return owner


HOLDERS = (
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"a": a, 3: b},
    lambda a, b: collections.OrderedDict(z=a, y=b),
    lambda a, b: collections.defaultdict(lambda: 0, a=a, b=b),
    lambda a, b: collections.deque([a, b], maxlen=9),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: functools.partial(print, a, end=b),
    lambda a, b: Batch([a], b),
    lambda a, b: AttrDict(a=a, b=b),
    lambda a, b: Plain(a),
    lambda a, b: Plain(a).read,
    lambda a, b: WithSlots(a),
    lambda a, b: Frozen(a),
    lambda a, b: Failure(a, b),
    Pair,
    Reversed,
    noted,
    with_method,
)
ATOMS = (None, True, 7, 2.5, "text", torch.float16, Plain, torch.sin)


def build(seed, tensor, *, subclasses=True):
    """The graph for `seed`, in a list. `tensor(index)` makes each of its tensors."""
    draw = random.Random(seed)
    pool, tensors = [], []

    def new_tensor():
        value = tensor(len(tensors))
        kind = draw.randrange(9) if subclasses else None
        if kind == 0:
            value = value.as_subclass(Tagged)
            value.gain = draw.choice([2.0, "high"])
        elif kind == 1:
            value = value.as_subclass(SlottedTensor)
            value.unit = "m"
        elif kind == 2:
            value = Boxed(value.detach(), "volt")
        elif kind == 3 and pool:
            value.extra = draw.choice(pool)
        tensors.append(value)
        pool.append(value)
        return value

    def part():
        roll = draw.random()
        if roll < 0.5 and pool:
            return draw.choice(pool[-4:])
        return new_tensor() if roll < 0.85 else draw.choice(ATOMS)

    for _ in range(draw.randint(1, 7)):
        pool.append(draw.choice(HOLDERS)(part(), part()))
    root = [pool[-1], draw.choice(pool), new_tensor()]
    for _ in range(draw.choice([0, 0, 1, 2])):
        _link(draw.choice(pool), draw.choice([root, *pool]))
    return root


def _link(owner, target):
    """Any link may close a cycle."""
    if isinstance(owner, (list, collections.deque)):
        owner.append(target)
    elif isinstance(owner, dict):
        owner["link"] = target
    elif isinstance(owner, (Plain, WithSlots, types.SimpleNamespace, NotedPair, Tagged, Reversed)):
        owner.link = target


def children(obj, into_tensors=True):
    found = []
    if isinstance(obj, Boxed):
        return [("unit", obj.unit)]
    if isinstance(obj, Tensor) and not into_tensors:
        return found
    if isinstance(obj, dict):
        found += obj.items()
    elif isinstance(obj, (list, tuple, collections.deque)):
        found += enumerate(obj)
    elif isinstance(obj, functools.partial):
        found += [*enumerate(obj.args), *obj.keywords.items()]
    elif isinstance(obj, types.MethodType):
        return [("self", obj.__self__)]
    elif isinstance(obj, Failure):
        found += enumerate(obj.args)
    if isinstance(obj, AttrDict):
        return [*found, ("is its own __dict__", vars(obj) is obj)]
    names = [*getattr(obj, "__dict__", ()), *getattr(type(obj), "__slots__", ())]
    return found + [(n, getattr(obj, n)) for n in sorted(names) if hasattr(obj, n) and not n.startswith("_")]


def survey(root, into_tensors=True):
    """A listing that is equal for like graphs, and the distinct objects in the order of that listing."""
    listing, numbers, objects, pending = [], {}, [], [("root", root)]
    while pending:
        label, obj = pending.pop()
        if obj is None or isinstance(obj, (int, float, str, type, torch.dtype, types.BuiltinFunctionType)):
            listing.append((label, obj))
        elif id(obj) in numbers:
            listing.append((label, "again", numbers[id(obj)]))
        else:
            if type(obj) not in (tuple, Pair, types.MethodType):  # nothing can tell these from equal ones
                numbers[id(obj)] = len(numbers)
            objects.append(obj)
            listing.append((label, type(obj), getattr(obj, "maxlen", None)))
            pending += children(obj, into_tensors)[::-1]
    return listing, objects


def tensors_of(root, into_tensors=True):
    """As plain tensors."""
    found = (obj for obj in survey(root, into_tensors)[1] if isinstance(obj, Tensor))
    return [
        t.inner if isinstance(t, Boxed) else t if type(t) is Tensor else t.as_subclass(Tensor) for t in found
    ]


def mix(root, into_tensors=True):
    """A result in which each tensor of the graph has a weight of its own."""
    return sum((t * (index + 1)).sin() for index, t in enumerate(tensors_of(root, into_tensors)))


def assert_alike(actual, expected):
    assert survey(actual)[0] == survey(expected)[0]
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected))
