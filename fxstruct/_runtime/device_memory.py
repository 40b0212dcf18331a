"""What an accelerator's allocator says of itself, and how much of the card tensors can have."""

from typing import NamedTuple

import torch

from fxstruct._errors import OptionError

# Of what the process may reserve: room for the allocator's unusable gaps and for the libraries' own memory.
LEAST_RESERVE, MOST_RESERVE = 0.10, 0.20


class Allocated(NamedTuple):
    now: int = 0
    most: int = 0


def allocated(device: torch.device) -> Allocated:
    """Nothing, on a device whose allocator keeps no statistics."""
    if device.type not in ("cuda", "xpu"):
        return Allocated()
    figures = torch.get_device_module(device).memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Allocated(figures["current"], figures["peak"])


def require_card(device: torch.device) -> None:
    if device.type != "cuda":
        raise OptionError(
            f"With no number, limit fills a CUDA card, but the model is on {device}. "
            'Give a budget, such as limit(model, "2GiB"), or total=.'
        )


def usable_bytes(device: torch.device) -> int:
    """The card, or this process's share of it, less what others hold and less a reserve."""
    require_card(device)
    free, size = torch.cuda.mem_get_info(device)
    figures = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = figures["reserved_bytes"]["all"]
    capacity = min(free + reserved["current"], size * torch.cuda.get_per_process_memory_fraction(device))
    reserve = MOST_RESERVE
    # Only a card that has been nearly full, and has never had to empty its cache, shows what gaps cost.
    if reserved["peak"] > (1 - 2 * MOST_RESERVE) * capacity and not figures["num_alloc_retries"]:
        gaps = 1 - figures["allocated_bytes"]["all"]["peak"] / reserved["peak"]
        reserve = min(LEAST_RESERVE + gaps, MOST_RESERVE)
    return int(capacity * (1 - reserve))
