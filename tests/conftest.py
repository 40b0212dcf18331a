import os

import pytest
import torch
import torch._inductor.config

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def pytest_configure(config):
    config.addinivalue_line("markers", "long: too slow for every run; ask for it with -m long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and "long" not in item.config.option.markexpr:
        pytest.skip("run it with -m long")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def eager_random_numbers():
    """Inductor has a generator of its own, so by default it draws other numbers than the plain model."""
    with torch._inductor.config.patch(fallback_random=True):
        yield
