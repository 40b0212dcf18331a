"""The CUDA paths that need no GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fxstruct._sizes import bytes_of
from fxstruct._tape.operators import facts_of

aten = torch.ops.aten
needs_a_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")


@needs_a_cuda_build
def test_sizes_are_rounded_as_the_allocator_rounds_them():
    with FakeTensorMode():
        assert [bytes_of(torch.empty(n, device="cuda")) for n in (1, 128, 129)] == [512, 512, 1024]


def test_cudnn_kernels_write_more_than_their_schemas_say():
    written = [
        [name for _, name in facts_of(op.default).writes] for op in (aten._cudnn_rnn, aten.cudnn_batch_norm)
    ]
    assert written == [["dropout_state"], ["running_mean", "running_var"]]
