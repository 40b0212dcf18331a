import itertools

import pytest
import torch
from torch import nn

import fxstruct
from tests.cases.harness import Snapshot, differences, gradients
from tests.helpers import Layer, Stack, rows, stateful_layer, step

_calls = itertools.count()


@torch.library.custom_op("fxstruct_tests::impure", mutates_args=())
def impure(x: torch.Tensor) -> torch.Tensor:
    """Breaks its promise to be pure: it gives another result during backward."""
    return x + (torch._C._current_autograd_node() is not None)


impure.register_autograd(lambda ctx, grad: grad)


class Impure(nn.Module):
    def forward(self, x):
        return impure(x)


def test_a_sound_model_passes_and_is_left_as_it_was():
    model, x = fxstruct.mark(Stack(2, stateful_layer)), rows(8).requires_grad_()
    step(model, x)

    def state():
        return Snapshot(
            weights=model.state_dict(), gradients=gradients(model, (x,), {}), random=torch.get_rng_state()
        )

    before = state()
    report = fxstruct.verify(model, (x,))
    assert report and report.regions == ("layers.0", "layers.1") and "match" in str(report)
    assert not differences(before, state())


def test_the_first_region_that_differs_is_named():
    model = Stack(4)
    model.layers[1], model.layers[3] = Layer(Impure()), Layer(Impure())
    report = fxstruct.verify(fxstruct.mark(model), (rows(8),))
    assert not report and report.region == "layers.1"
    assert "gradient of layers.1.down.weight is off" in "\n".join(report.differences)


def test_a_model_that_is_not_repeatable_blames_no_region():
    model = fxstruct.mark(Stack(2))
    model.register_forward_pre_hook(lambda module, args: args[0] + next(_calls))
    report = fxstruct.verify(model, (rows(8),))
    assert not report and report.region is None and "differs from itself" in str(report)


def test_a_model_without_regions_is_refused():
    with pytest.raises(fxstruct.Error, match="No region ran"):
        fxstruct.verify(Stack(1), (rows(2),))
