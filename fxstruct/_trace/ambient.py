"""The thread's settings that change what a torch call does, and the graph nodes that set them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from fxstruct._compat import torch_tracing

Setting = tuple[Any, ...]  # the function that makes it, and its arguments

_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")


def set_grad_enabled(enabled: bool) -> None:
    torch.set_grad_enabled(enabled)


def set_autocast(device_type: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device_type, enabled)
    torch.set_autocast_dtype(device_type, dtype)


def set_attention_backends(*names: str) -> None:
    torch_tracing.set_sdpa_backends([getattr(SDPBackend, name) for name in names])


def set_default_dtype(dtype: torch.dtype) -> None:
    torch.set_default_dtype(dtype)


def current() -> list[Setting]:
    return [
        (set_grad_enabled, torch.is_grad_enabled()),
        *(
            (set_autocast, kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in _DEVICE_TYPES
        ),
        (set_attention_backends, *(backend.name for backend in torch_tracing.sdpa_backends())),
        (set_default_dtype, torch.get_default_dtype()),
    ]


def changes(before: list[Setting], after: list[Setting]) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
    return [(new[0], new[1:]) for old, new in zip(before, after, strict=True) if old != new]


@contextlib.contextmanager
def preserved(settings: list[Setting]) -> Iterator[None]:
    """Put `settings` back even if a graph fails half way. To autocast's cache, the graph is one context."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
        for setter, arguments in changes(current(), settings):
            setter(*arguments)


@contextlib.contextmanager
def restored_on_failure() -> Iterator[None]:
    """Around a graph of Dynamo's, whose nodes enter and leave autocast with no `with`."""
    settings, depth = current(), torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        with preserved(settings):
            while torch.autocast_decrement_nesting() >= depth:
                pass
            torch.autocast_increment_nesting()
        raise
