"""The process's settings that choose a kernel or its precision.

The public properties are too slow to read for each operator, and refuse to be set once frozen.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Flags = tuple[object, ...]  # the first few settings, or all of them

_FOR_EVERY_KERNEL = 3
_SWITCHES = (
    "mkldnn_enabled", "mkldnn_deterministic", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic",
    "nnpack_enabled", "blas_preferred_backend", "linalg_preferred_backend", "cublas_allow_fp16_accumulation",
    "cublas_allow_bf16_reduced_precision_reduction", "cublas_allow_fp16_reduced_precision_reduction",
)  # fmt: skip
_changing = threading.RLock()


class _Setting(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _switch(name: str) -> _Setting:
    setter = getattr(torch._C, f"_set_{name}")
    return _Setting(
        getattr(torch._C, f"_get_{name}"),
        lambda value: setter(*value) if type(value) is tuple else setter(value),
    )


def _precision(backend: str, kind: str) -> _Setting:
    get = functools.partial(torch._C._get_fp32_precision_getter, backend, kind)

    def set_precision(value: str) -> None:
        torch._C._set_fp32_precision_setter(backend, kind, "none")  # inherit, if that gives the value
        if get() != value:
            torch._C._set_fp32_precision_setter(backend, kind, value)

    return _Setting(get, set_precision)


def _set_deterministic(on: bool) -> None:
    torch._C._set_deterministic_algorithms(on, warn_only=torch._C._get_deterministic_algorithms_warn_only())


_SETTINGS = (
    _Setting(torch.is_grad_enabled, torch.set_grad_enabled),  # an LSTM returns its workspace only with it
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    *(_switch(name) for name in _SWITCHES if hasattr(torch._C, f"_get_{name}")),
    _Setting(torch._C._get_deterministic_algorithms, _set_deterministic),
    *(_precision(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")),
)
_ALL = tuple(setting.get for setting in _SETTINGS)
_FEW = _ALL[:_FOR_EVERY_KERNEL]


def current(everything: bool = True) -> Flags:
    """Element-wise kernels depend on only a few."""
    return tuple(map(operator.call, _ALL if everything else _FEW))


@contextlib.contextmanager
def restored(flags: Flags) -> Iterator[None]:
    with _changing, contextlib.ExitStack() as undo:
        for setting, wanted in zip(_SETTINGS, flags, strict=False):
            if (present := setting.get()) != wanted:
                undo.callback(setting.set, present)
                setting.set(wanted)
        yield
