"""What an accelerator's allocator says of itself, and how much of the device tensors can have."""

import functools
import threading
from typing import NamedTuple

import torch

from fxstruct._compat import torch_modes
from fxstruct._errors import OptionError

# Shares of the memory that weights and optimizer state leave, kept free for the allocator's gaps: usually,
# and with expandable segments. Chosen on the null CUDA runtime.
_GAP_RESERVE, _EXPANDABLE_GAP_RESERVE = 0.1, 0.03
# Bytes that libraries may yet take outside torch's allocator, as they load kernels.
_LIBRARY_RESERVE = 256 * 2**20
# Times a step's largest allocation, also kept free unless segments are expandable. Offloading frees tensors
# in another order than it made them, which leaves more gaps. Chosen on the null CUDA runtime.
_FRAGMENTS, _OFFLOADING_FRAGMENTS = 2, 3


class Allocated(NamedTuple):
    now: int = 0
    most: int = 0


def allocated(device: torch.device) -> Allocated:
    """Nothing, on a device whose allocator keeps no statistics."""
    if device.type not in ("cuda", "xpu"):
        return Allocated()
    figures = torch.get_device_module(device).memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Allocated(figures["current"], figures["peak"])


def cache_flushes(device: torch.device) -> int:
    """How often the allocator has found the device full, and has had to empty its cache."""
    figures = torch.get_device_module(device).memory_stats_as_nested_dict(device)
    return int(figures.get("num_alloc_retries", 0))


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise OptionError(
            f"With no number, limit fills a CUDA card, but the model is on {device}. "
            'Give a budget, such as limit(model, "2GiB"), or total=.'
        )


def capacity(device: torch.device) -> int:
    """This process's share of the device, less what others hold."""
    require_gpu(device)
    free, size = torch.cuda.mem_get_info(device)
    share = size * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device) - _LIBRARY_RESERVE, share))


def usable_bytes(device: torch.device) -> int:
    """The bytes that a plan may count on: the capacity, less a reserve.

    Gaps in the allocator grow with what a step allocates and frees, so the reserve is a share of that.
    """
    most = capacity(device)
    gaps = _EXPANDABLE_GAP_RESERVE if _has_expandable_segments() else _GAP_RESERVE
    return int(most - gaps * max(0, most - allocated(device).now))


def fragmented_bytes(largest_allocation: int, renewed_bytes: int, offloads: bool) -> int:
    """What a full device needs free besides: gaps that are each too small for the step's largest tensor.

    A weight that each step allocates anew lands in an activation's segment, which then cannot be freed.
    """
    blocks = _OFFLOADING_FRAGMENTS if offloads else _FRAGMENTS
    return 0 if _has_expandable_segments() else blocks * largest_allocation + renewed_bytes // 4


def release_cached_segments() -> None:
    """Before a step of another size. Carved into its tensors, the last step's segments would leave gaps."""
    if not _has_expandable_segments():
        torch.cuda.empty_cache()


def take_workspaces(device: torch.device, has_backward: bool) -> None:
    """Have cuBLAS allocate now what it keeps for each thread and stream, so that no step counts it."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        _take_workspaces(torch.cuda.current_stream(device), threading.get_ident(), has_backward)


@functools.cache
def _take_workspaces(stream: torch.cuda.Stream, thread: int, has_backward: bool) -> None:
    def multiply(*_: object) -> None:
        torch.addmm(square[0], square, square).mm(square)  # through cuBLASLt, and then cuBLAS

    _has_expandable_segments.cache_clear()
    with torch_modes.no_modes(), torch.inference_mode(False):  # which also turns gradients on
        square = torch.zeros(16, 16, device=stream.device)
        multiply()
        if has_backward:  # autograd has a thread of its own
            (leaf := square.detach().requires_grad_()).register_hook(multiply)
            leaf.neg().backward(square)  # cuBLAS warns unless a kernel has given that thread a context


@functools.cache
def _has_expandable_segments() -> bool:
    """The allocator is asked, since torch ignores the setting in some variables and on some builds."""
    is_native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    return is_native and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
