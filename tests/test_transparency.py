"""Every case, through every entry point, against the same model without checkpointing."""

import pytest
import torch

import fxstruct
from tests.cases import CASES
from tests.cases.adapters import FXSTRUCT
from tests.cases.harness import judge

pytestmark = pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")

REPORTED_FAULTS = {
    "namedtuple_keeps_its_type",
    "module_keeps_its_output_type",
    "view_output_keeps_its_gradient",
    "namedtuples_gather",
    "saved_subclass_keeps_its_attributes",
}
# Inductor takes seconds for each case, so it gets those that its lowering could break.
THROUGH_INDUCTOR = REPORTED_FAULTS | {
    "autocast",
    "batchnorm",
    "bias_updated_before_backward",
    "buffer_read_then_updated",
    "data_dependent_shape",
    "dropout",
    "drops_activations",
    "dynamic_batch_size",
    "keyword_tensor_refilled",
    "outputs_are_views",
    "python_random",
    "retain_graph",
    "wrapper_subclass_in_out",
}


def applies(entry, build):
    return not build.flags & FXSTRUCT[entry][1] and (
        entry != "inductor" or build.__name__ in THROUGH_INDUCTOR
    )


@pytest.mark.parametrize(
    ("entry", "build"),
    [
        pytest.param(entry, build, id=f"{entry}-{build.__name__}")
        for entry in FXSTRUCT
        for build in CASES
        if applies(entry, build)
    ],
)
def test_matches_the_plain_model(entry, build, eager_random_numbers):
    if (entry, build.__name__) == ("inductor", "autocast") and torch.__version__ < "2.13":
        pytest.skip("this Inductor cannot round 16-bit values on CPU as eager mode does")
    result = judge(build, FXSTRUCT[entry][0])
    if result.status == "loud" and entry in ("backend", "inductor", "budget") and torch.__version__ >= "2.14":
        alone = judge(build, lambda model, *_: torch.compile(model, backend="aot_eager"))
        if alone.reason == result.reason:
            pytest.skip(f"torch.compile fails in the same way without fxstruct: {alone.reason}")
    if (entry, build.__name__) == ("compiled blocks", "still_symbolically_traces"):
        assert "dynamo-optimized function" in result.reason  # FX refuses any module that the user compiled
    elif entry == "transform" and "untraceable" in build.flags and result.status == "loud":
        assert result.reason.startswith("TraceError") and "fxstruct.mark" in result.detail, result.detail
    else:
        assert result.status == "pass", result.detail


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(("eager", name) for name in ("batchnorm", "dropout", "nested_regions", "retain_graph")),
        ("aot_eager", "spectral_norm_twice"),
        *((backend, "buffer_read_then_updated") for backend in ("eager", "aot_eager", "inductor")),
    ],
)
def test_regions_are_right_under_other_backends(backend, name):
    def compiled(model, *_):
        fxstruct.region(model.block)
        return torch.compile(model, backend=backend)

    result = judge(next(build for build in CASES if build.__name__ == name), compiled)
    assert result.status == "pass", result.detail


def test_the_chosen_cases_exist():
    assert {build.__name__ for build in CASES} >= THROUGH_INDUCTOR
