import pytest
import torch
from tensordict import TensorDict
from torch import nn

import fxstruct
from tests.cases.harness import Snapshot, differences
from tests.cases.models import Pair
from tests.cases.subclass import Tagged, tag
from tests.helpers import Output, Stack, rows, stateful_layer, twins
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
    shards = fxstruct.scatter([TensorDict({"a": torch.ones(4, 3)}, [4])], ["cpu", "cpu"])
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
