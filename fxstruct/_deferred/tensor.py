"""The deferred tensor. Row-wise calls extend it, narrowing ones run in tiles, and any other computes it."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_dynamo, torch_modes, torch_pytree, torch_tensors
from fxstruct._deferred import grad_fns
from fxstruct._deferred.expression import FakeCall, FakeResult, LazyExpression, Policy, run_on_fakes
from fxstruct._deferred.sources import before_write
from fxstruct._errors import Error
from fxstruct._structure import tensors_in
from fxstruct._tiling.propagate import Untileable, tile_terms

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# What the wrapper knows by itself.
_METADATA = frozenset({
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "dtype", "device", "layout",
    "element_size", "itemsize", "nbytes", "is_contiguous", "is_floating_point", "is_complex", "get_device",
    "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_sparse_csr", "is_nested", "names",
    "is_mkldnn", "is_quantized", "is_conj", "is_neg", "is_inference", "requires_grad", "grad_fn", "is_leaf",
    "output_nr", "retains_grad", "grad", "storage_offset", "_version", "_base", "_is_view", "__len__",
})  # fmt: skip
_COPIES_OUT = frozenset({"item", "tolist", "__float__", "__int__", "__bool__", "__repr__", "__format__"})
_WATCHES_GRADIENT = frozenset({"register_hook", "retain_grad"})
_NEEDS_MEMORY = frozenset({"data", "requires_grad_", "detach_", "__set__", "backward", "grad", "as_subclass"})


class _LazyView(NamedTuple):
    """How to take the same view of the base, once that is whole."""

    base: "DeferredTensor"
    take: Callable[[], Tensor]


class DeferredTensor(Tensor):
    """A tensor that is computed when it is read, and in tiles if the reader narrows it."""

    _fxstruct_opaque = True

    expr: LazyExpression | None  # until it is whole
    _whole: Tensor | None
    _view: _LazyView | None
    _aliases: "weakref.WeakValueDictionary[int, DeferredTensor]"
    _node: object  # its grad_fn. A custom Function that returns the tensor gives it another.
    _is_bypassed: bool  # some gradient reaches its sources without passing it

    @classmethod
    @torch_dynamo.never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name == "__hash__":
            return id(args[0])
        if name in _METADATA and function is not torch.autograd.grad and _is_lazy(args[0] if args else None):
            with torch_tensors.no_torch_function():
                return function(*args, **kwargs)
        if name in _WATCHES_GRADIENT and _is_fsdp_hook(args[-1]) and _is_lazy(args[0]):
            made = (source.tensor for source in args[0].expr.sources.values() if not source.is_trained)
            return next((tensor.register_hook(args[-1]) for tensor in made if tensor.requires_grad), None)
        watched = args[0] if name in _WATCHES_GRADIENT else kwargs.get("inputs")
        _refuse_to_watch(args[1] if function is torch.autograd.grad and len(args) > 1 else watched)
        if name in _COPIES_OUT and _is_lazy(args[0]) and args[0].expr.term not in args[0].expr.wide:
            return function(_narrow_value(args[0]), *args[1:], **kwargs)
        lazy = [tensor for tensor in _tensors((args, kwargs)) if _is_lazy(tensor)]
        if lazy and _may_extend(name, lazy[0].expr.policy):
            result = defer(function, (args, kwargs), lazy[0].expr.policy)
            if result is not NotImplemented:
                return result
        return _on_whole(function, (args, kwargs))

    @classmethod
    @torch_dynamo.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Run `op` on whole tensors. Only C++ callers get here, after autograd has seen the wrapper."""

        def value(tensor: DeferredTensor) -> Tensor:
            with torch_modes.above_autograd():
                return tensor.whole().detach()

        args, kwargs = torch_pytree.tree_map_only(DeferredTensor, value, (args, kwargs or {}))
        return op(*args, **kwargs)

    def whole(self) -> Tensor:
        """The tensor itself, computed once."""
        with torch_tensors.no_torch_function(), torch.inference_mode(False), torch.enable_grad():
            if self._whole is None:
                assert self.expr is not None
                self._whole = self._view.take() if self._view else self.expr.whole()
                self.expr = self._view = None
            if self.grad_fn is not self._node:
                self._whole, self._node = grad_fns.value_of(self, [self._whole]), self.grad_fn
            return self._whole


def _tensors(value: Any) -> list[Any]:
    return list({id(t): t for t in tensors_in(value)}.values())


def _is_lazy(value: object) -> bool:
    if not isinstance(value, DeferredTensor) or value.expr is None:
        return False
    return value._view is None or _is_lazy(value._view.base)


def _is_unchanged(tensor: DeferredTensor) -> bool:
    """Whether `tensor` is still lazy, and no custom Function has given it another grad_fn."""
    with torch_tensors.no_torch_function():
        return _is_lazy(tensor) and tensor.grad_fn is tensor._node


def _may_extend(name: str, policy: Policy) -> bool:
    """Whether the call `name` may extend a lazy expression, instead of computing it.

    A custom Function may hand its operands to a kernel, and a clone after forward is meant to keep values.
    """
    if name in _NEEDS_MEMORY or name in _WATCHES_GRADIENT:
        return False
    if torch_modes.is_in_custom_function():
        return name == "clone"  # DDP's own, of every output
    return (policy.is_active or name != "clone") and not torch_modes.is_transforming()


def _is_fsdp_hook(hook: object) -> bool:
    """Whether `hook` is from torch.distributed, which only wants to know that backward has begun."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.")


def _refuse_to_watch(tensors: object) -> None:
    if any(isinstance(tensor, DeferredTensor) and tensor._is_bypassed for tensor in _tensors(tensors)):
        raise Error(
            "This tensor was deferred, and a result has been computed from it in tiles, so its own gradient "
            "is never whole. Ask for the gradient before the tensor is used, or pass defer=False."
        )


def _narrow_value(view: Any) -> Tensor:
    try:
        return view.expr.run(tile_terms([view.expr.term], view.expr.wide))[0]  # type: ignore[no-any-return]
    except Untileable:
        return view.whole()  # type: ignore[no-any-return]


def _on_whole(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Call `function` on whole tensors, and update the grad_fn of any deferred one that it writes."""
    deferred = [tensor for tensor in _tensors(arguments) if isinstance(tensor, DeferredTensor)]
    if not deferred:  # it is in a container that torch looks into and pytrees do not
        with torch_tensors.no_torch_function():
            return function(*arguments[0], **arguments[1])
    args, kwargs = torch_pytree.tree_map_only(DeferredTensor, DeferredTensor.whole, arguments)
    versions = [torch_tensors.version(tensor.whole()) for tensor in deferred]
    result = function(*args, **kwargs)
    for tensor, version in zip(deferred, versions, strict=True):
        if torch_tensors.version(tensor.whole()) != version and torch.is_grad_enabled():
            for alias in list(tensor._aliases.values()):
                with torch_tensors.no_torch_function():
                    alias._node = grad_fns.follow(alias, alias.whole()).grad_fn
    return result


def defer(function: Callable[..., Any], arguments: Arguments, policy: Policy) -> Any:
    """The call's result, with its wide tensors deferred. NotImplemented if it must be made on whole ones."""
    tensors = _tensors(arguments)
    values: list[Any] = [
        (t.expr if _is_unchanged(t) else t.whole()) if isinstance(t, DeferredTensor) else t for t in tensors
    ]
    if not all(isinstance(value, LazyExpression) or _is_plain(value) for value in values):
        return NotImplemented
    call = run_on_fakes(function, arguments, list(zip(tensors, values, strict=True)), policy)
    if call is None:
        return NotImplemented
    try:
        results = _make_results(call, tensors, function, arguments)
    except Untileable:
        return NotImplemented
    for tensor, value in zip(tensors, values, strict=True):
        if isinstance(value, LazyExpression) and torch.is_grad_enabled():
            tensor._is_bypassed |= any(r is not tensor and r.requires_grad for r in results.values())
    if not any(isinstance(value, LazyExpression) for value in values):
        policy.widths.append(max(term.bytes for o in call.results.values() for term in o.expr.wide))
    return torch_pytree.tree_map_only(Tensor, lambda fake: results[id(fake)], call.value)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and torch_tensors.is_ordinary(value)


def _make_results(
    call: FakeCall, tensors: Sequence[Any], function: Callable[..., Any], arguments: Arguments
) -> dict[int, Tensor]:
    """Return a real or deferred tensor for each fake. Raises `Untileable` before changing anything."""
    results: dict[int, Tensor] = {}
    narrow: dict[int, FakeResult] = {}
    for key, result in call.results.items():
        expr, base = result.expr, None if result.view_of is None else tensors[result.view_of]
        is_wide, is_written = expr.term in expr.wide, result.same_as in call.written
        if is_written and isinstance(base, DeferredTensor):
            if not is_wide or not _is_unchanged(base) or len(base._aliases) > 1 or len(call.results) > 1:
                raise Untileable(expr.term)
            results[key] = _make(expr, base)
        elif is_written and is_wide:
            raise Untileable(expr.term)
        elif result.same_as is not None and not is_written:
            results[key] = tensors[result.same_as]
        elif isinstance(base, DeferredTensor) and _is_unchanged(base):
            position = [id(t) for t in torch_pytree.tree_leaves(call.value)].index(key)
            take = functools.partial(_take_view, function, arguments, position, torch.is_grad_enabled())
            results[key] = _make(expr, view=_LazyView(base, take))
        elif base is not None and not is_written:
            raise Untileable(expr.term)
        elif is_wide:
            results[key] = _make(expr)
        else:
            narrow[key] = result
    if narrow:
        expr = next(iter(narrow.values())).expr
        computed = expr.run(tile_terms([result.expr.term for result in narrow.values()], expr.wide))
        for (key, result), value in zip(narrow.items(), computed, strict=True):
            if result.same_as is not None:  # such as the target of `index_add_`
                before_write(tensors[result.same_as])
                value = tensors[result.same_as].copy_(value)
            results[key] = value
    return results


def _take_view(function: Callable[..., Any], arguments: Arguments, position: int, has_grad: bool) -> Tensor:
    args, kwargs = torch_pytree.tree_map_only(DeferredTensor, DeferredTensor.whole, arguments)
    with torch.set_grad_enabled(has_grad):
        return torch_pytree.tree_leaves(function(*args, **kwargs))[position]  # type: ignore[no-any-return]


def _make(
    expr: LazyExpression, target: DeferredTensor | None = None, view: _LazyView | None = None
) -> DeferredTensor:
    """A deferred tensor for `expr`: a new one, or `target`, which has been written in place."""
    inputs = [source.tensor for source in expr.sources.values()] if expr.term.requires_grad else []
    with torch_tensors.no_torch_function():
        tensor: DeferredTensor = grad_fns.attach(DeferredTensor, target, expr, *inputs)
        tensor.expr, tensor._node = expr, tensor.grad_fn
    if target is None:
        tensor._whole, tensor._view, tensor._is_bypassed = None, view, False
        tensor._aliases = view.base._aliases if view else weakref.WeakValueDictionary()
        tensor._aliases[id(tensor)] = tensor
    return tensor
