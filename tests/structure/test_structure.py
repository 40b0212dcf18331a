import collections
import dataclasses
import functools
import sys
import types
from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree
from transformers.modeling_outputs import CausalLMOutput

import fxstruct
from fxstruct._structure import flatten, unflatten
from tests.cases.harness import Snapshot, differences
from tests.cases.structure import Node, Scaled
from tests.cases.subclass import Boxed, Tagged, tag
from tests.structure.graphs import AttrDict


class Named(NamedTuple):
    value: torch.Tensor
    label: str = "x"


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor
    unset: int = dataclasses.field(init=False)


@functools.cache
def converting_class():
    attrs = pytest.importorskip("attrs")
    return attrs.make_class(
        "Converted", {"value": attrs.field(converter=lambda t: t + 1)}, frozen=True, slots=True
    )


class Counting(dict):
    def __init__(self, required):
        super().__init__(value=required)
        self.writes = 0

    def __setitem__(self, key, value):
        self.writes += 1
        super().__setitem__(key, value)


def cyclic(t):
    node = Node(t)
    node.child = Node(t + 1, parent=node)
    return node


def cycle_through_tuple(t):
    inner = [t]
    inner.append((inner,))
    return inner[1]


BUILDERS = {
    "named tuple": Named,
    "return type": lambda t: t.max(0),
    "post_init": lambda t: Scaled(t, 0.5),
    "slots": Slotted,
    "attrs": lambda t: converting_class()(t),
    "dict subclass": Counting,
    "defaultdict": lambda t: collections.defaultdict(list, a=[t]),
    "deque": lambda t: collections.deque([t], maxlen=3),
    "namespace": lambda t: types.SimpleNamespace(a=t, b=None),
    "model output": lambda t: CausalLMOutput(logits=t, hidden_states=(t + 1,)),
    "tensordict": lambda t: pytest.importorskip("tensordict").TensorDict({"a": t, "b": {"c": t + 1}}, [2]),
    "partial": lambda t: functools.partial(torch.add, t),
    "shared": lambda t: [t, t, (inner := [t]), inner],
    "cyclic": cyclic,
    "cycle through a tuple": cycle_through_tuple,
    "overlay": lambda t: tag(t, 3.0),
    "wrapper": lambda t: Boxed(t, "metre"),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_round_trip_with_new_tensors(build):
    original = build(torch.randn(2, 3))
    registered = set(_pytree.SUPPORTED_NODES)
    tensors, spec = flatten(original)
    rebuilt = unflatten([tensor.clone() for tensor in tensors], spec)
    assert rebuilt is not original
    if build is not cycle_through_tuple:  # the snapshot does not follow cycles of tuples
        assert not differences(Snapshot(value=original), Snapshot(value=rebuilt))
    assert not set(map(id, tensors)) & set(map(id, flatten(rebuilt)[0]))
    assert set(_pytree.SUPPORTED_NODES) == registered


def test_a_plain_tensor_gets_its_subclass_back_without_being_changed():
    _, spec = flatten(tag(torch.ones(2), 3.0))
    plain = torch.zeros(2, requires_grad=True)
    rebuilt = unflatten([plain], spec)
    assert (type(rebuilt), rebuilt.gain, vars(plain)) == (Tagged, 3.0, {})
    rebuilt.sum().backward()
    assert plain.grad.tolist() == [1, 1]


def test_objects_without_tensors_keep_their_identity():
    sentinel, config = object(), types.SimpleNamespace(depth=2)
    rebuilt = unflatten(*flatten([sentinel, config, torch.ones(1)]))
    assert rebuilt[0] is sentinel and rebuilt[1] is config


def test_an_opaque_holder_is_refused_by_path_until_registered():
    class Failure(Exception):
        pass

    value = {"result": [Failure(torch.ones(1))]}
    with pytest.raises(fxstruct.StructureError, match=r"value\['result'\]\[0\] is a Failure.*register"):
        flatten(value)
    fxstruct.register(Failure, lambda error: (error.args, None), lambda args, _: Failure(*args))
    assert unflatten([torch.zeros(1)], flatten(value)[1])["result"][0].args[0].item() == 0


def nest(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), torch.ones(1))


def test_nesting_has_no_limit():
    tensors, spec = flatten(unflatten(*flatten(nest(20_000))))
    assert len(tensors) == 1 and len(spec.paths[0]) <= 160


def calls_made(function):
    """Work is counted in calls, so that a busy machine cannot change it."""
    count = 0

    def tick(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_flattening_is_linear_in_the_leaves():
    small, large = ({str(i): [torch.empty(0)] for i in range(n)} for n in (200, 2000))
    assert calls_made(lambda: unflatten(*flatten(large))) < 11 * calls_made(
        lambda: unflatten(*flatten(small))
    )


def test_sharing_does_not_blow_up():
    doubled = functools.reduce(lambda inner, _: (inner, inner), range(100), torch.ones(1))
    assert calls_made(lambda: unflatten(*flatten(doubled))) < 50_000


def test_recording_is_linear_in_the_operators():
    def run(count):
        x = torch.ones(2, requires_grad=True)
        fxstruct.checkpoint(lambda: functools.reduce(lambda h, _: h.sin(), range(count), x)).sum().backward()

    run(1)
    assert calls_made(lambda: run(3000)) < 11 * calls_made(lambda: run(300))


def test_a_dict_that_is_a_namespace_stays_one():
    owner = types.SimpleNamespace(value=torch.ones(1))
    first, second = Node(torch.ones(1)), Node(None)
    second.__dict__ = first.__dict__
    tensors, spec = flatten([AttrDict(y=torch.ones(1)), owner, vars(owner), first, second])
    attribute_dict, owner, namespace, first, second = unflatten([t + 1 for t in tensors], spec)
    assert vars(attribute_dict) is attribute_dict and vars(owner) is namespace and vars(first) is vars(second)
    assert attribute_dict.y == owner.value == second.hidden == 2


def test_a_registered_type_comes_apart_its_own_way_and_keeps_what_that_leaves_out():
    @dataclasses.dataclass
    class Doubling:
        value: torch.Tensor

        def __post_init__(self):
            self.value, self.derived = self.value * 2, self.value + 1

    _pytree.register_pytree_node(Doubling, lambda d: ([d.value], None), lambda parts, _: Doubling(*parts))
    original = Doubling(torch.ones(1))
    original.added = torch.ones(1)
    _, spec = flatten(original)
    rebuilt = unflatten([torch.tensor(5), torch.tensor(7)], spec)
    assert spec.paths == ["value.value", "value.added"]
    assert (rebuilt.value, rebuilt.derived, rebuilt.added) == (5, 6, 7)


def test_a_model_output_keeps_keys_that_its_constructor_does_not_take():
    output = CausalLMOutput(logits=torch.ones(1))
    output["auxiliary"] = torch.ones(1)
    assert unflatten([torch.tensor(2), torch.tensor(3)], flatten(output)[1]).auxiliary == 3


def test_what_an_object_that_is_handed_back_holds_is_handed_back_too():
    config = types.SimpleNamespace(names=[])
    assert unflatten(*flatten([config.names, config]))[0] is config.names


@pytest.mark.parametrize(
    "hide",
    [lambda t: {t: 1}, lambda t: {Node(t): 1}, lambda t: iter([[[[t]]]]), lambda t: KeyError(t)],
    ids=["as a key", "in a key", "deep in an iterator", "in an extension type"],
)
def test_a_tensor_that_cannot_be_replaced_is_refused(hide):
    with pytest.raises(fxstruct.StructureError, match=r"value\[1\]\['a'\] (is|has) a"):
        flatten([0, {"a": hide(torch.ones(1))}])
