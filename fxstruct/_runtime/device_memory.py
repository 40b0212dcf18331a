"""What an accelerator's allocator says of itself, and how much of the device tensors can have."""

import os
from typing import NamedTuple

import torch

from fxstruct._errors import OptionError

# Shares of the memory that weights and optimizer state leave, kept free for the allocator's gaps: usually,
# and with expandable segments. Chosen on the null CUDA runtime.
_GAP_RESERVE, _EXPANDABLE_GAP_RESERVE = 0.1, 0.03
# Bytes that libraries may yet take outside torch's allocator, as they load kernels.
_LIBRARY_RESERVE = 256 * 2**20
# Times a step's largest allocation, also kept free unless segments are expandable. Offloading frees tensors
# in another order than it made them, which leaves more gaps. Chosen on the null CUDA runtime.
FRAGMENTS, _OFFLOADING_FRAGMENTS = 2, 3


class Allocated(NamedTuple):
    now: int = 0
    most: int = 0


def allocated(device: torch.device) -> Allocated:
    """Nothing, on a device whose allocator keeps no statistics."""
    if device.type not in ("cuda", "xpu"):
        return Allocated()
    figures = torch.get_device_module(device).memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Allocated(figures["current"], figures["peak"])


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


def fragmented_bytes(largest_allocation: int, offloads: bool) -> int:
    """What a full device needs free besides: gaps that are each too small for the step's largest tensor."""
    blocks = _OFFLOADING_FRAGMENTS if offloads else FRAGMENTS
    return 0 if _has_expandable_segments() else blocks * largest_allocation


def release_cached_segments() -> None:
    """Before a step of another size. Carved into its tensors, the last step's segments would leave gaps."""
    if not _has_expandable_segments():
        torch.cuda.empty_cache()


def _has_expandable_segments() -> bool:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return "expandable_segments:True" in "".join(settings).replace(" ", "")
