import types

import pytest
import torch
from torch import nn

import fxstruct
from tests.cases.harness import Snapshot, differences
from tests.cases.models import Pair
from tests.cases.subclass import Tagged, tag
from tests.helpers import Output, Stack, rows, stateful_layer, twins
from tests.structure.graphs import Apply
from tests.structure.test_structure import BUILDERS


@pytest.mark.parametrize(
    "name", [name for name in BUILDERS if name not in ("cycle through a tuple", "tensordict")]
)
def test_gather_undoes_scatter(name):
    whole = BUILDERS[name](torch.randn(4, 4))
    joined = fxstruct.gather(fxstruct.scatter(whole, ["cpu", "cpu"]), "cpu")
    assert not differences(Snapshot(value=whole), Snapshot(value=joined))


def test_shards_keep_types_and_gradients_flow(device):
    x = torch.randn(5, 2, requires_grad=True)
    shards = fxstruct.scatter(
        {"pair": Pair(tag(x, 2.0), torch.tensor(3.0)), "names": ["a"]}, [device, device]
    )
    assert [len(shard["pair"].hidden) for shard in shards] == [3, 2]
    assert (type(shards[1]["pair"].hidden), shards[1]["pair"].hidden.gain) == (Tagged, 2.0)
    assert shards[0]["names"] == shards[1]["names"] and shards[0]["names"] is not shards[1]["names"]
    joined = fxstruct.gather(shards, "cpu")
    assert joined["pair"].gate.tolist() == [3, 3] and joined["names"] == ["a"]
    joined["pair"].hidden.sum().backward()
    assert torch.equal(x.grad, torch.ones(5, 2))


def test_a_tensordict_keeps_its_batch_size_right():
    tensordict = pytest.importorskip("tensordict")
    shards = fxstruct.scatter([tensordict.TensorDict({"a": torch.ones(4, 3)}, [4])], ["cpu", "cpu"])
    assert shards[0][0].batch_size == (2,) and fxstruct.gather(shards, "cpu")[0].batch_size == (4,)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [torch.ones(1, 2), "y"]}, r"output\['a'\]\[1\] is 'x' in one and 'y'"),
        ({"a": [None, "x"]}, r"output\['a'\]\[0\] is a Tensor in one and a NoneType"),
        ({"b": []}, "output has items"),
        ({"a": [torch.ones(1, 3), "x"]}, r"shards of output\['a'\]\[0\] cannot be joined"),
    ],
)
def test_shards_that_disagree_are_named_by_path(other, message):
    with pytest.raises(fxstruct.StructureError, match=message):
        fxstruct.gather([{"a": [torch.ones(1, 2), "x"]}, other], "cpu")


@pytest.mark.real_gpu
def test_data_parallel(device):
    model, plain = twins(Stack(2).to(device))
    ids = ["cpu", "cpu"] if device == "cpu" else [0, torch.cuda.device_count() - 1]
    parallel, x = fxstruct.DataParallel(fxstruct.mark(model), ids), rows(8, device)
    output = parallel(x)
    assert isinstance(parallel, nn.DataParallel) and type(output) is Output and output.loss.shape == (2,)
    output.loss.mean().backward()
    plain(x).loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_only_the_first_shard_updates_buffers():
    model = Stack(1, stateful_layer)
    fxstruct.DataParallel(model, ["cpu", "cpu"])(rows(8))
    assert model.layers[0].middle[0].num_batches_tracked == 1


CPUS = ["cpu", "cpu"]


def parallel(function):
    return fxstruct.DataParallel(Apply(lambda _, *inputs: function(*inputs)), CPUS)


@pytest.mark.parametrize("lengths", [(4, 3, 3, 1), (2, 5, 1), (3,)])
def test_a_packed_sequence_is_split_by_sequence(lengths):
    gru, sequences = nn.GRU(3, 3), [torch.randn(length, 3, requires_grad=True) for length in lengths]
    is_sorted = list(lengths) == sorted(lengths, reverse=True)
    results = [
        run(nn.utils.rnn.pack_sequence(sequences, is_sorted))
        for run in (parallel(lambda packed: gru(packed)[0]), lambda packed: gru(packed)[0])
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.data.sin().sum(), sequences) for result in results)
    )


def test_sparse_and_jagged_tensors():
    x = torch.randn(4, 3, requires_grad=True)
    result = parallel(lambda sparse: sparse * 2)(x.to_sparse())
    assert result.is_sparse and torch.autograd.grad(result.to_dense().sum(), x)[0].eq(2).all()
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 2, 4]))
    torch.testing.assert_close(parallel(torch.sin)(jagged).unbind(), jagged.sin().unbind())
    with pytest.raises(fxstruct.StructureError, match=r"inputs\['a'\] cannot be split along dimension 0"):
        fxstruct.scatter({"a": torch.eye(4).to_sparse_csr()}, CPUS)


def test_a_tensordict_with_no_batch_size_is_a_dict():
    tensordict = pytest.importorskip("tensordict")
    x = torch.randn(4, 3)
    result = parallel(lambda given: tensordict.TensorDict(y=given["x"] * 2))(tensordict.TensorDict(x=x))
    assert torch.equal(result["y"], x * 2)


class Sized:
    def __init__(self, x, name, value):
        self.x = x
        setattr(self, name, value)


STALE = {
    "a distribution": (lambda x: torch.distributions.Normal(x, 1.0), r"_batch_shape is torch.Size"),
    "a shape": (lambda x: Sized(x, "form", tuple(x.shape)), r"\.form is \(\d, 3\)"),
    "a count": (lambda x: Sized(x, "batch_size", len(x)), r"\.batch_size is \d"),
    "a closure": (lambda x: Sized(x, "read", lambda: x), r"\.read is a function"),
}


@pytest.mark.parametrize(("make", "message"), STALE.values(), ids=STALE)
def test_what_would_go_stale_is_refused(make, message):
    with pytest.raises(fxstruct.StructureError, match=message):
        fxstruct.scatter(make(torch.ones(4, 3)), CPUS)
    with pytest.raises(fxstruct.StructureError, match=message.replace(" is a function", "")):
        parallel(make)(torch.ones(4, 3))


def test_a_registered_type_works_its_batch_size_out_again():
    class Counted(Sized):
        def __init__(self, x):
            super().__init__(x, "size", len(x))

    fxstruct.register(Counted, lambda counted: ([counted.x], None), lambda parts, _: Counted(*parts))
    assert parallel(lambda given: Counted(given.x * given.size))(Counted(torch.ones(4))).size == 4
    assert fxstruct.scatter(Sized(torch.ones(4), "classes", 4), CPUS)[0].classes == 4


def test_batches_that_do_not_match_are_refused():
    assert len(fxstruct.scatter([torch.ones(4), torch.ones(12)], CPUS)[1][1]) == 6
    with pytest.raises(fxstruct.StructureError, match=r"inputs\[1\] into shards of \[2, 1\]"):
        fxstruct.scatter([torch.ones(4, 3), torch.ones(3)], CPUS)
    with pytest.raises(fxstruct.StructureError, match="is a set that holds tensors"):
        parallel(lambda x: {x, x + 1})(torch.ones(4))


def test_shards_can_be_written_to():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3)), torch.randn(4, 3, requires_grad=True)
    runs = (fxstruct.DataParallel(model, CPUS), model)
    torch.testing.assert_close(*(torch.autograd.grad(run(x * 1).sum(), (x, model[1].weight)) for run in runs))


@pytest.mark.parametrize("examples", [4, 5])
def test_an_output_with_no_batch_is_kept_once_and_one_with_it_elsewhere_is_refused(examples):
    x, weight = torch.randn(examples, 3), torch.randn(3, 3)
    torch.testing.assert_close(parallel(lambda x: (x @ weight, weight.T))(x), (x @ weight, weight.T))
    assert parallel(lambda x: x.sum()[None])(x).shape == (2,)
    with pytest.raises(fxstruct.StructureError, match="batch is not in dimension 0"):
        parallel(lambda x: x[None])(x)


@pytest.mark.parametrize("kind", ["object", "dict", "both"])
def test_gather_pairs_attributes_and_keys_by_name(kind):
    class Both(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    make = {"object": types.SimpleNamespace, "dict": dict, "both": Both}[kind]
    a, b, c, d = torch.arange(4.0).view(4, 1)
    joined = fxstruct.gather([make(x=a, name="n", y=[b]), make(y=[d], x=c, name="n")], "cpu")
    found = joined if kind == "dict" else vars(joined)
    assert list(found) == ["x", "name", "y"]
    assert (found["x"].tolist(), found["y"][0].tolist()) == ([0, 2], [1, 3])
