"""Deferred tensors under FSDP2 and DeepSpeed, which free weights early and hook every output.

Tiles go around an output, so its hooks move to the sources. Every rank then makes the same collectives,
whether it defers or not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fxstruct._compat import sharding, torch_tensors
from fxstruct._tape import writes
from fxstruct._tiling.deferred import grad_fns, whole
from fxstruct._tiling.deferred.expression import LazyExpression


class DeferringWatcher(sharding.UnitWatcher):
    def end_unit(self, freed: Sequence[Tensor]) -> None:
        """Copy the weights that a deferred tensor reads, or compute it if it is smaller than they are."""
        with torch_tensors.no_torch_function():
            storages = {torch_tensors.storage_key(w) for w in freed if type(w) is torch.nn.Parameter}
            for state, wrapper in whole.lazy_states().items():
                read = (source for source in state.expr.sources.values() if source.lies_in(storages))
                if state.base is None and state.expr.term.bytes <= sum(s.tensor.nbytes for s in read):
                    whole.make_whole(wrapper, "a sharded module's end")
            writes.announce(freed)

    def hook_output(self, identity: Callable[[Tensor], Tensor], output: Tensor) -> bool:
        """Put `identity` on one source. As the newest node, it runs before any weight gets its gradient."""
        with torch_tensors.no_torch_function():
            if output is not whole.lazy_states().get(vars(output).get(whole.STATE)):  # type: ignore[arg-type]
                return False
            state = whole.state_of(output)
            trained = [source for source in state.expr.sources.values() if source.tensor.requires_grad]
            if not whole.is_lazy(output) or not state.expr.term.requires_grad:
                return False
            for source in trained:
                source.pass_through(identity if source is trained[-1] else lambda tensor: tensor[...])
            grad_fns.attach(output, state.expr)
            state.node = output.grad_fn
        return True

    def may_save_views(self) -> bool:
        return not torch.is_grad_enabled()


class _Handles(NamedTuple):
    handles: list[RemovableHandle]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


def register_hook(expr: LazyExpression, hook: Callable[..., Any]) -> Any:
    """Register an engine's hook on the sources of `expr`. Returns NotImplemented for any other hook."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    owner = str(getattr(function, "__module__", ""))
    sources = [source for source in expr.sources.values() if source.tensor.requires_grad]
    if owner.startswith("torch.distributed."):  # it only wants to know that backward has begun
        return next((s.tensor.register_hook(hook) for s in sources if not s.is_weight), NotImplemented)
    if owner == "deepspeed.runtime.utils":  # it also divides by a number, which every source's gradient needs
        return _Handles([source.tensor.register_hook(hook) for source in sources])
    return NotImplemented
