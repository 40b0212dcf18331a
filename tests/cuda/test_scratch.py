"""What CUDA's kernels take for themselves, against the allocator."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.meter import MIB
from fxstruct._planner.model.scratch import scratch

pytestmark = pytest.mark.cuda_memory


def values(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="cuda", requires_grad=True)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.long, device="cuda")


def attention(backend, groups=32, length=4096, width=64):
    query, key, value = (values(1, length, heads, width).transpose(1, 2) for heads in (32, groups, groups))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=groups != 32)


CALLS = {
    "flash": lambda: attention(SDPBackend.FLASH_ATTENTION, length=4000, width=80),
    "grouped flash": lambda: attention(SDPBackend.FLASH_ATTENTION, 8),
    "efficient": lambda: attention(SDPBackend.EFFICIENT_ATTENTION, width=80),
    "cudnn": lambda: attention(SDPBackend.CUDNN_ATTENTION),
    "embedding": lambda: F.embedding(indices(16384), values(50_000, 1024)),
    "small vocabulary": lambda: F.embedding(indices(65536), values(1000, 512)),
    "sort": lambda: values(256, 32768).sort().values,
    "sort of long rows": lambda: values(4, 2**21).sort().values,
    "sort of columns": lambda: values(8192, 1024).sort(0).values,
    "topk": lambda: values(512, 32768).topk(8192).values,
    "sum of many rows": lambda: values(4, 4096, 2048).sum((0, 1)),
    "sum of few rows": lambda: values(1024, 4096).sum(0),
    "sum of narrow rows": lambda: values(2**20, 32).sum(0),
    "variance": lambda: values(4096, 2048).var(0),
    "count": lambda: (values(4096, 2048) > 0).sum(),
    "index": lambda: values(32768, 64)[indices(2**18)],
    "softmax": lambda: values(4096, 4096).softmax(1),
    "logsumexp": lambda: values(4096, 4096).logsumexp(1),
    "mean square": lambda: F.mse_loss(values(4096, 4096), values(4096, 4096)),
}
DETERMINISTIC_CALLS = {
    "grouped flash": CALLS["grouped flash"],
    "index_select": lambda: values(32768, 128).index_select(0, indices(2**18)),
    "gather": lambda: values(4096, 1024).gather(1, indices(4096, 256)),
}


class Scratch(TorchDispatchMode):
    """The most that one call took and gave back, and the most that the rules allow for one."""

    measured = modelled = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        torch.cuda.reset_peak_memory_stats()
        result = op(*args, **kwargs or {})
        self.measured = max(self.measured, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        self.modelled = max(self.modelled, scratch(op, args, kwargs or {}, result))
        return result


def assert_modelled(call):
    gc.collect()
    gc.disable()  # a collection inside a call would look like scratch
    try:
        with Scratch() as found:
            if (result := call()).requires_grad:
                result.backward(torch.ones_like(result))
    finally:
        gc.enable()
    assert found.measured > 4 * MIB
    assert found.modelled == pytest.approx(found.measured, rel=0.05, abs=2 * MIB)


@pytest.mark.parametrize("name", CALLS)
def test_scratch_is_modelled(name):
    assert_modelled(CALLS[name])


@pytest.mark.parametrize("name", DETERMINISTIC_CALLS)
def test_deterministic_scratch_is_modelled(name):
    torch.use_deterministic_algorithms(True)
    try:
        assert_modelled(DETERMINISTIC_CALLS[name])
    finally:
        torch.use_deterministic_algorithms(False)
