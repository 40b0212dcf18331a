"""Torch's caches on disk: their folder, their switches, and what they take for a key."""

import abc
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_aot, torch_inductor
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "the cache of plans",
    cache_dir="torch._inductor.runtime.cache_dir_utils:cache_dir",
    write_atomic="torch._inductor.codecache:write_atomic",
    counters="torch._dynamo.utils:counters",
    custom_passes="torch._inductor.custom_graph_pass:",
    autograd_cache="torch._functorch._aot_autograd.autograd_cache:",
    OutputCode="torch._inductor.output_code:OutputCode",
    BundledCode="torch._functorch._aot_autograd.aot_autograd_result:BundledOutputCodeLoadable",
    BoxedBool="torch._inductor.utils:BoxedBool",
)
_this = sys.modules[__name__]


def folder() -> Path | None:
    """Return Inductor's cache folder, or None if the user has switched its caches off."""
    config = torch_inductor.inductor_config
    is_off = torch.compiler.config.force_disable_caches or config.force_disable_caches
    return None if is_off or not config.fx_graph_cache else Path(_this.cache_dir())


def graph_hits() -> int:
    """How many graphs Inductor has taken from its cache."""
    return int(_this.counters["inductor"]["fxgraph_cache_hit"])


def settings() -> list[object]:
    """The options of torch that bear on a joint graph or its kernels, as far as they are plain values."""
    configs = (torch_inductor.inductor_config, torch_aot.functorch_config)
    options = (sorted(config.save_config_portable().items()) for config in configs)
    plain = [item for items in options for item in items if isinstance(item[1], (bool, int, float, str))]
    return [torch.compiler.config.cache_key_tag, *plain]


def shows_all_its_code(module: fx.GraphModule) -> bool:
    """Whether the text of a graph settles what it does, by the judgement of AOTAutograd's cache."""
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    try:
        for node in (node for graph in graphs for node in graph.nodes):
            _this.autograd_cache.check_node_safe(node)
    except _this.autograd_cache.BypassAOTAutogradCache:
        return False
    return True


def policy_of(body: fx.GraphModule) -> Any:
    """The `context_fn` of a checkpoint operator's body. From torch 2.13, it is cached by a `cache_hash`."""
    return body.meta.get("_checkpoint_context_fn")


class _Keyed:
    """A function in Inductor's settings, which its caches know by a key."""

    def __init__(self, function: Callable[..., object], key: Callable[[], str | None]) -> None:
        self.function, self.uuid = function, key

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> "_Keyed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:  # every release pickles some of these settings into its keys
        return str, (self.uuid(),)


def keyed(function: Callable[..., object], key: Callable[[], str | None]) -> Any:
    """`function` as a custom pass or partitioner. A key of None has Inductor bypass its cache."""
    _register_keyed()
    return _Keyed(function, key)


@functools.cache
def _register_keyed() -> None:
    for name in ("CustomGraphPass", "CustomPartitionerFn", "CustomSchedulerPass"):  # 2.11 lacks the last
        if isinstance(kind := getattr(_this.custom_passes, name, None), abc.ABCMeta):
            kind.register(_Keyed)
