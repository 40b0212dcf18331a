"""torch's stream sanitizer, fed from beneath every Python mode.

As a dispatch mode it would miss fxstruct's own copies, which are hidden from modes, and would take every
tensor's address, so that a recording would store what it otherwise drops or offloads.
"""

import contextlib

import torch
from torch.cuda import _gpu_trace, _sanitizer

from tests.cuda.null_runtime.null_kernels import standing_in, tensors


def addresses(*trees):
    return {torch._C._data_address(tensor) for tensor in tensors(*trees) if tensor.is_cuda and tensor.numel()}


@contextlib.contextmanager
def finding_races():
    """Yields a list, which gains an error for each access to a storage that is not ordered after the last."""
    races, handler = [], _sanitizer.CUDASanitizerDispatchMode().event_handler

    def kernel(op, launch, args, kwargs):
        given = _sanitizer.zip_arguments(op._schema, args, kwargs)
        written = addresses([value for argument, value in given if argument.is_write])
        result = launch()
        made = addresses(result) - addresses(args, kwargs)
        read, stream = addresses(args, kwargs) - written, torch.cuda.current_stream().cuda_stream
        names = {address: [] for address in read | written | made}
        races.extend(handler._handle_kernel_launch(stream, read, written | made, made, op._schema, names))
        return result

    try:
        with standing_in(kernel):
            yield races
    finally:
        for registry in vars(_gpu_trace).values():
            if isinstance(registry, torch._utils.CallbackRegistry):
                registry.callback_list.clear()
