"""A deferred tensor that is still alive changes nothing in other code."""

import torch
from torch import nn

from fxstruct._deferred import DeferredTensor, deferring
from fxstruct._tiling.function import EagerLauncher
from tests.cases.subclass import tag


def test_compiled_code_still_sets_the_attributes_of_a_subclass_in_one_graph():
    with deferring(16, EagerLauncher(2)):
        alive = nn.Linear(4, 64)(torch.ones(8, 4))
    run = torch.compile(lambda x: tag(x.data * 2, 3.0), backend="eager", fullgraph=True)
    assert run(torch.ones(3)).gain == 3.0 and type(alive) is DeferredTensor
