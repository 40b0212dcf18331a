"""The process's settings that choose a kernel or its precision.

The public properties are too slow to read for each operator, and refuse to be set once frozen.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Flags = tuple[object, ...]  # the first few settings, or all of them
FOR_ELEMENT_WISE, FOR_PRODUCTS, FOR_ANY = "element-wise", "products", "any"  # groups of operators

_changing = threading.RLock()


class _Setting(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _switch(name: str) -> _Setting:
    getter, setter = getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")
    return _Setting(getter, lambda value: setter(*value) if type(value) is tuple else setter(value))


def _precision(backend: str, kind: str) -> _Setting:
    get = functools.partial(torch._C._get_fp32_precision_getter, backend, kind)

    def set_precision(value: str) -> None:
        torch._C._set_fp32_precision_setter(backend, kind, "none")  # inherit, if that gives the value
        if get() != value:
            torch._C._set_fp32_precision_setter(backend, kind, value)

    return _Setting(get, set_precision)


def _set_deterministic(on: bool) -> None:
    torch._C._set_deterministic_algorithms(on, warn_only=torch._C._get_deterministic_algorithms_warn_only())


def _switches(*names: str) -> tuple[_Setting, ...]:
    return tuple(_switch(name) for name in names if hasattr(torch._C, f"_get_{name}"))


@functools.cache
def _settings(group: str) -> tuple[_Setting, ...]:
    """The settings that a group of operators depends on. Each group begins with the one before it."""
    if group == FOR_ELEMENT_WISE:
        return _Setting(torch.get_default_dtype, torch.set_default_dtype), _switch("mkldnn_enabled")
    if group == FOR_PRODUCTS:
        return (
            *_settings(FOR_ELEMENT_WISE),
            *(_precision(backend, "matmul") for backend in ("cuda", "mkldnn")),
            *_switches(*(f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16"))),
            *_switches("cublas_allow_fp16_accumulation"),
        )
    return (
        *_settings(FOR_PRODUCTS),
        *_switches("mkldnn_deterministic", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        *_switches("nnpack_enabled", "blas_preferred_backend", "linalg_preferred_backend"),
        *(_precision(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("conv", "rnn")),
        _Setting(torch._C._get_deterministic_algorithms, _set_deterministic),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled),  # an LSTM returns its workspace only with it
    )


def current(group: str = FOR_ANY) -> Flags:
    return tuple([setting.get() for setting in _settings(group)])


@contextlib.contextmanager
def restored(flags: Flags) -> Iterator[None]:
    with _changing, contextlib.ExitStack() as undo:
        for setting, wanted in zip(_settings(FOR_ANY), flags, strict=False):
            if (present := setting.get()) != wanted:
                undo.callback(setting.set, present)
                setting.set(wanted)
        yield
