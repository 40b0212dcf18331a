"""The tables inside an `nn.Module`."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

STATE_DICT_HOOKS = (
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
STATE_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", *STATE_DICT_HOOKS)
TENSOR_AND_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

children_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")


def global_forward_hooks() -> list[int]:
    """The ids of the hooks that run around every module."""
    return [*nn.modules.module._global_forward_pre_hooks, *nn.modules.module._global_forward_hooks]


def is_bookkeeping(name: str) -> bool:
    """Whether a module's attribute of this name has no bearing on what its forward computes."""
    return name in STATE_DICT_HOOKS or name.startswith(
        ("_fxstruct", "_compiled_call_impl", "_non_persistent", "_forward_hooks_", "_forward_pre_hooks_")
    )


def uncompiled(module: nn.Module) -> nn.Module:
    """`module` without the wrapper that `torch.compile` put around it."""
    inner: nn.Module = vars(module).get("_modules", {}).get("_orig_mod", module)
    return inner


def forget_compilation(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def with_own_children(module: nn.Module) -> nn.Module:
    """A copy that shares all of the state of `module`, except its table of children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin


def has_hooks_that_dynamo_misses(module: nn.Module) -> bool:
    """Whether a hook on all modules, or a backward hook, would not fire in a graph of `module`."""
    inside = (part for part in module.modules() if part is not module)
    is_hooked = any(part._backward_hooks or part._backward_pre_hooks for part in inside)
    return is_hooked or bool(nn.modules.module._has_any_global_hook())


def parts_of(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, breadth first. That names each part, which is too slow for every step."""
    parts, seen = [module], {id(module), id(None)}
    for part in parts:
        for child in part._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)  # type: ignore[arg-type]
    return parts


def state_of(parts: list[nn.Module], table: str) -> list[Tensor]:
    """The distinct "_parameters" or "_buffers" of `parts` that have been materialized."""
    found = {id(t): t for part in parts for t in vars(part)[table].values() if t is not None}
    return [tensor for tensor in found.values() if not nn.parameter.is_lazy(tensor)]
