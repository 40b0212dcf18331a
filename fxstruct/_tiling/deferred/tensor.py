"""The deferred tensor. Row-wise calls extend it, narrowing ones run in tiles, and any other computes it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import (
    patches,
    torch_autograd,
    torch_dynamo,
    torch_entries,
    torch_modes,
    torch_pytree,
    torch_tensors,
)
from fxstruct._errors import Error
from fxstruct._structure import listed_tensors, tensors_in
from fxstruct._tape import writes
from fxstruct._tiling.deferred import engines, grad_fns, whole
from fxstruct._tiling.deferred.calls import (
    Arguments,
    CallModes,
    FakeCall,
    FrozenCall,
    OperandSpec,
    dry_run,
    freeze,
)
from fxstruct._tiling.deferred.expression import LazyExpression, after_write, extend, tiled_program
from fxstruct._tiling.deferred.policy import Policy, Start
from fxstruct._tiling.deferred.rewrites import rewritten
from fxstruct._tiling.deferred.sources import Source
from fxstruct._tiling.deferred.whole import LazyState, LazyView, ViewCall, is_lazy, make_whole, state_of
from fxstruct._tiling.function import run_program
from fxstruct._tiling.terms import gradient_path

# What the wrapper knows by itself.
_METADATA = frozenset({
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "dtype", "device", "layout",
    "element_size", "itemsize", "nbytes", "is_contiguous", "is_floating_point", "is_complex", "get_device",
    "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_sparse_csr", "is_nested", "names",
    "is_mkldnn", "is_quantized", "is_conj", "is_neg", "is_inference", "requires_grad", "is_leaf", "is_signed",
    "output_nr", "retains_grad", "grad", "storage_offset", "_version", "_base", "_is_view", "__len__",
})  # fmt: skip
# These keep no tie to their operand's memory, so a narrow view can be computed for them by itself.
_COPIES_OUT = frozenset({
    "item", "tolist", "__float__", "__int__", "__bool__", "__repr__", "__format__", "cpu", "cuda", "to",
    "nonzero", "masked_select", "multinomial", "equal", "allclose",
})  # fmt: skip
# These act on the tensor itself, and no operator shows that.
_NEEDS_IDENTITY = frozenset({
    "data", "requires_grad_", "detach_", "__set__", "__delete__", "backward", "grad", "grad_fn", "map_",
    "register_hook", "retain_grad", "share_memory_", "rename_", "apply_", "map2_", "module_load",
})  # fmt: skip


class DeferredTensor(Tensor):
    """A tensor that is computed when it is read, and in tiles if the reader narrows it."""

    _fxstruct_opaque = True

    @classmethod
    @torch_dynamo.never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = whole.name_of(function), kwargs or {}
        if args and type(args[0]) is cls and not state_of(args[0]).is_replaced:
            answer = _answer(name, function, args, kwargs)
            if answer is not NotImplemented:
                return answer
        with torch_modes.RestoredOnInterrupt():
            return _call(name, function, (args, kwargs))

    @classmethod
    @torch_dynamo.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Run `op` on whole tensors. Only C++ callers get here, after autograd has seen the wrapper."""
        if torch.Tag.inplace_view in op.tags and type(args[0]) is cls:
            raise Error(f"{op} cannot reshape a deferred tensor from C++. Call .data_ptr() on it first.")

        def value(tensor: DeferredTensor) -> Tensor:
            with torch_modes.above_autograd(), torch_tensors.no_torch_function():
                return whole.value_of(tensor, str(op)).detach()

        args, kwargs = torch_pytree.tree_map_only(DeferredTensor, value, (args, kwargs or {}))
        return op(*args, **kwargs)

    # Torch does not offer these two to `__torch_function__`.

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(make_whole(self, "as_subclass"), cls)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return Tensor.set_(make_whole(self, "set_"), *args, **kwargs)


def _answer(name: str, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Return the result of a method that needs no values, or NotImplemented."""
    if name in _METADATA and function is not torch.autograd.grad:
        with torch_tensors.no_torch_function():
            if name == "grad" and args[0].retains_grad:  # by `backward(inputs=...)`, which does not ask
                grad_fns.refuse_to_watch()
            return function(*args, **kwargs)
    if name == "grad_fn":
        return whole.grad_fn_for_caller(args[0], state_of(args[0]).expr.term)
    if name == "register_hook" and state_of(args[0]).whole is None:
        return engines.register_hook(state_of(args[0]).expr, args[-1])
    return NotImplemented


def _wrappers_in(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if type(tensor) is DeferredTensor]


# Times a block's input: a mask that takes more, with its copy in floats, than tiling the block would save.
_LARGE_MASK = 5


def has_large_deferred_mask(args: Any, kwargs: Any) -> bool:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    masks = [t.nbytes for t in tensors if type(t) is DeferredTensor and t.dtype is torch.bool]
    return bool(masks) and max(masks) > _LARGE_MASK * max(t.nbytes * t.is_floating_point() for t in tensors)


def with_whole_tensors(args: Any, kwargs: Any) -> Any:
    """The arguments for a block that is compiled or tiled as one. It may write to the caller's containers."""
    wrappers = [leaf for leaf in torch_pytree.tree_leaves((args, kwargs)) if type(leaf) is DeferredTensor]
    plain = {id(wrapper): make_whole(wrapper, "a block") for wrapper in wrappers}
    if all(id(tensor) == key for key, tensor in plain.items()):
        return args, kwargs
    return torch_pytree.tree_map_only(DeferredTensor, lambda t: plain[id(t)], (args, kwargs))


def _call(name: str, function: Any, arguments: Arguments) -> Any:
    """Make a call on deferred tensors: lazily or in tiles if that can be done, and else on whole ones."""
    for tensor in _wrappers_in(whole.watched_by(function, *arguments)):
        if grad_fns.is_bypassed(state_of(tensor).expr.term):
            grad_fns.refuse_to_watch()
    wrappers = _wrappers_in(arguments)
    expr = state_of(wrappers[0]).expr if wrappers else None
    if expr and _may_stay_lazy(name, function, expr) and not _is_scanned(wrappers[0]):
        result = defer(function, arguments, expr.policy)
        if result is not NotImplemented:
            return result
        if name in _COPIES_OUT and (copies := _narrow_copies(wrappers)):
            return _call_with(lambda tensor: copies[id(tensor)], function, arguments)
    if torch_modes.is_in_custom_function():
        return _call_with(lambda tensor: whole.value_of(tensor, name), function, arguments)
    plain = {id(tensor): make_whole(tensor, name) for tensor in wrappers}
    if not plain or any(id(tensor) != key for key, tensor in plain.items()):
        return _call_with(lambda tensor: plain[id(tensor)], function, arguments)
    return function(*arguments[0], **arguments[1])


def _call_with(value: Callable[[Tensor], Tensor], function: Any, arguments: Arguments) -> Any:
    """Call `function` on other tensors. A wrapper that is hidden in some container goes on to dispatch."""
    with torch_tensors.no_torch_function():
        args, kwargs = torch_pytree.tree_map_only(DeferredTensor, value, arguments)
        return function(*args, **kwargs)


def _may_stay_lazy(name: str, function: object, expr: LazyExpression) -> bool:
    """A custom Function may hand its operands to a kernel, and a late clone is meant to keep values."""
    is_torchs = (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"
    if name in _NEEDS_IDENTITY or not is_torchs:
        return False
    if torch_modes.is_in_custom_function():
        return name == "clone"  # DDP's own, of every output
    return (name != "clone" or expr.policy.is_active or expr.term not in expr.wide) and may_defer()


# Reads, and the bytes under which they count. Each read holds gradients of its own: with 8, a scan goes over.
MAX_SMALL_READS, SMALL_SLICE = 4, 64 * 1024


def _is_scanned(wrapper: Tensor) -> bool:
    """Count a read. Return whether a loop is training on small slices, each of which costs milliseconds."""
    state = state_of(wrapper)
    term = state.expr.term
    if state.base and torch.is_grad_enabled() and term.requires_grad and term.bytes < SMALL_SLICE:
        state.root.small_reads += 1
        if state.root.small_reads > MAX_SMALL_READS:
            state.expr.policy.useful -= state.expr.starts
            return True
    return False


def may_defer() -> bool:
    """Stock checkpointing would run its function again, and might then find whole tensors."""
    hooks = torch_autograd.top_hooks(True)
    is_checkpointed = hooks and torch_autograd.is_stock_checkpoint_hook(hooks[0]) and torch.is_grad_enabled()
    return not (is_checkpointed or torch_modes.is_transforming() or torch_modes.is_tracing())


def _narrow_copies(wrappers: Sequence[Tensor]) -> dict[int, Tensor]:
    """Return the values of `wrappers` by id, if all are narrow views that can be computed in tiles."""
    copies = {}
    with torch_tensors.no_torch_function():
        for wrapper in wrappers:
            expr = state_of(wrapper).expr if type(wrapper) is DeferredTensor and is_lazy(wrapper) else None
            if expr is None or expr.term in expr.wide or not (values := _in_tiles([expr])):
                return {}
            copies[id(wrapper)] = values[0] if torch.is_grad_enabled() else values[0].detach()
    return copies


def _in_tiles(exprs: Sequence[LazyExpression]) -> list[Tensor] | None:
    """Compute narrow results of one call, or return None if a wide value would have to be whole."""
    terms, (_, wide, sources, starts, policy) = [expr.term for expr in exprs], exprs[0]
    if (tiled := tiled_program(terms, wide)) is None:
        return None
    program, inputs = tiled[0], [sources[term] for term in tiled[1]]
    values = run_program(program, [source.read() for source in inputs], {}, policy.launcher)
    policy.useful |= starts
    if policy.follow:
        policy.follow(values)
    for term, value in zip(terms, values, strict=True):
        if value.grad_fn is not None:
            value.grad_fn.register_prehook(grad_fns.Bypass(gradient_path([term])))
    return values


def _seal(sources: Iterable[Source]) -> None:
    for source in sources:
        source.seal()


def end_forward(policy: Policy) -> None:
    """Prepare the deferred tensors that are still alive for a time in which no write is announced."""
    with torch_tensors.no_torch_function():
        for state in whole.lazy_states():
            if state.expr.policy is policy:
                policy.useful |= state.expr.starts
                _seal(state.expr.sources.values())


def defer(function: Callable[..., Any], arguments: Arguments, policy: Policy, start: Start = None) -> Any:
    """The call's result, with its wide tensors deferred. NotImplemented if it must be made on whole ones."""

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = _defer_as_it_is(function, (args, kwargs), policy, start)
        return function(*args, **kwargs) if result is NotImplemented else result

    result = rewritten(call, function, *arguments)
    return _defer_as_it_is(function, arguments, policy, start) if result is NotImplemented else result


def _defer_as_it_is(function: Callable[..., Any], arguments: Arguments, policy: Policy, start: Start) -> Any:
    if (frozen := freeze(function, arguments)) is None:
        return NotImplemented
    call, tensors = frozen
    with torch_tensors.no_torch_function():
        if not all(is_lazy(t) if type(t) is DeferredTensor else _is_plain(t) for t in tensors):
            return NotImplemented
        operands = [state_of(t).expr if type(t) is DeferredTensor else t for t in tensors]
        counter = _row_counter(arguments[0][1]) if function is Tensor.__getitem__ else None
        specs = tuple(OperandSpec.of(tensor, tensor is counter) for tensor in tensors)
        fake = dry_run(call, specs, CallModes.current(spec.device for spec in specs))
        if fake is None or not _is_faithful(fake, tensors):
            return NotImplemented
        if not (exprs := extend(fake, operands, policy, start)):
            return NotImplemented
        if (results := _make_results(fake, exprs, tensors, call, specs)) is None:
            return NotImplemented
        if not any(isinstance(operand, LazyExpression) for operand in operands):
            policy.widths.append(max(term.bytes for term in exprs[0].wide))
        if not policy.is_active and _wrappers_in(list(results.values())):
            _seal(exprs[0].sources.values())
    if isinstance(fake.value, Tensor):
        return results[id(fake.value)]
    return torch_pytree.tree_map_only(Tensor, lambda tensor: results[id(tensor)], fake.value)


def _is_plain(tensor: Tensor) -> bool:
    is_own = type(tensor) in (Tensor, torch.nn.Parameter, torch_tensors.FakeTensor)  # `explain` runs on fakes
    is_own = is_own and not torch_tensors.is_functorch_wrapper(tensor)
    return is_own and torch_tensors.is_ordinary(tensor)


def _row_counter(index: object) -> Tensor | None:
    """Return the first index of `matrix[arange(rows), columns]`, recognised by its values, or None."""
    rows = index[0] if isinstance(index, tuple) and len(index) == 2 else None
    if type(rows) is not Tensor or rows.dim() != 1 or rows.dtype is not torch.int64:
        return None
    return rows if torch.equal(rows, torch.arange(len(rows), device=rows.device)) else None


def _is_faithful(call: FakeCall, tensors: Sequence[Tensor]) -> bool:
    """Whether an expression would do all that the call does, and give its results the same gradients."""
    wrappers = [tensor for tensor in tensors if type(tensor) is DeferredTensor]
    if call.written and not wrappers:  # such as a lookup with `max_norm`
        return False
    taken_without_grad = any(t.requires_grad and not state_of(t).expr.term.requires_grad for t in wrappers)
    return not (taken_without_grad and any(result.term.requires_grad for result in call.results))


def _make_results(
    fake: FakeCall,
    exprs: Sequence[LazyExpression],
    tensors: Sequence[Tensor],
    call: FrozenCall,
    specs: Sequence[OperandSpec],
) -> dict[int, Tensor] | None:
    """Return a real or deferred tensor for the id of each fake, or None with nothing changed."""
    results: dict[int, Tensor] = {}
    narrow: list[tuple[int, LazyExpression, Tensor | None]] = []
    views = functools.cache(lambda index: ViewCall(call, specs, index, tensors[index]))
    is_single = fake.value is fake.results[0].fake
    positions = [] if is_single else list(map(id, torch_pytree.tree_leaves(fake.value)))
    for (example, _, same_as, view_of), expr in zip(fake.results, exprs, strict=True):
        key, base = id(example), None if view_of is None else tensors[view_of]
        is_wide, is_written = expr.term in expr.wide, same_as in fake.written
        if is_written and type(base) is DeferredTensor:
            root = state_of(base).root
            if not is_wide or len(exprs) > 1 or sum(state.root is root for state in whole.lazy_states()) > 1:
                return None
            results[key] = _stand_for(base, after_write(root.expr, expr), None)
        elif is_written and not is_wide:  # such as the target of `index_add_`
            narrow.append((key, expr, base))
        elif same_as is not None and not is_written:
            results[key] = tensors[same_as]
        elif type(base) is DeferredTensor and not fake.written:
            view = LazyView(views(view_of), positions.index(key) if positions else 0)
            results[key] = _stand_for(_wrapper(example, expr, base), expr, view)
        elif base is not None:
            return None
        elif is_wide:
            results[key] = _stand_for(_wrapper(example, expr, None), expr, None)
        else:
            narrow.append((key, expr, None))
    if narrow:
        writes.announce(target for _, _, target in narrow)
        if (values := _in_tiles([expr for _, expr, _ in narrow])) is None:
            return None
        for (key, _, target), value in zip(narrow, values, strict=True):
            results[key] = value if target is None else target.copy_(value)
    return results


def _wrapper(example: Tensor, expr: LazyExpression, base: Tensor | None) -> Tensor:
    """Return a wrapper that looks like `example`, which is a view of `base` if that is given."""
    offset = 0 if base is None else base.storage_offset() * base.element_size() // example.element_size()
    if base is None or base.is_inference() == torch.is_inference_mode_enabled():
        wrapper = torch_tensors.without_data(DeferredTensor, example, offset)
    else:
        with torch.inference_mode(base.is_inference()):
            wrapper = torch_tensors.without_data(DeferredTensor, example, offset)
    return wrapper.requires_grad_() if example.requires_grad and not expr.term.requires_grad else wrapper


def _stand_for(wrapper: Tensor, expr: LazyExpression, view: LazyView | None) -> Tensor:
    if expr.term.requires_grad:
        grad_fns.attach(wrapper, expr)
    LazyState(wrapper, expr, view, holder := _hold_entries())
    if expr.policy.is_active:
        expr.policy.interception = holder
    return wrapper


def _before_entry(name: str, values: Iterable[object]) -> None:
    for tensor in listed_tensors(tuple(values)):
        if type(tensor) is DeferredTensor:
            _make_whole_uncompiled(tensor, name)


_make_whole_uncompiled = torch_dynamo.never_compiled(make_whole)
_hold_entries = patches.shared_holder(lambda: torch_entries.before_entries(_before_entry))
