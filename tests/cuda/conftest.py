"""Tests marked `cuda_memory` run on a GPU or on the null runtime. Those marked `cuda` need a GPU."""

import importlib
import os

import pytest
import torch

IS_SIMULATED = torch.cuda.is_available() and torch.cuda.get_device_name().startswith("NULL")

if IS_SIMULATED:
    importlib.import_module("unbuilt")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda_memory") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU or the null runtime: make test-cuda"))
        elif item.get_closest_marker("cuda") and IS_SIMULATED and "REHEARSAL" in os.environ:
            item.add_marker(pytest.mark.xfail(raises=AssertionError, reason="no value is computed"))
        elif item.get_closest_marker("cuda") and IS_SIMULATED:
            item.add_marker(pytest.mark.skip(reason="the null runtime computes no values"))
