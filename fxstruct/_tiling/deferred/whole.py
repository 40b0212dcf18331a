"""Making a deferred tensor whole: the wrapper becomes the plain tensor, for everyone who holds it."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import (
    torch_autograd,
    torch_callers,
    torch_dynamo,
    torch_modes,
    torch_pytree,
    torch_tensors,
)
from fxstruct._errors import users_line
from fxstruct._structure import subclass, tensors_in
from fxstruct._tiling.deferred import grad_fns
from fxstruct._tiling.deferred.calls import FrozenCall, OperandSpec
from fxstruct._tiling.deferred.expression import LazyExpression, evaluate
from fxstruct._tiling.deferred.policy import WholeChain
from fxstruct._tiling.terms import Term, gradient_path
from fxstruct._walking import reached

STATE = "_fxstruct_state"


class ViewCall:
    """A call that took views of a deferred tensor, to be made again once that is whole."""

    def __init__(self, call: FrozenCall, operands: Sequence[OperandSpec], index: int, parent: Tensor) -> None:
        self.parent, self._call, self._operands, self._index = parent, call, operands, index
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run(self, parent: Tensor) -> list[Any]:
        with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
            operands = [  # of the others, as in `view_as`, only the shape matters
                parent if index == self._index else parent.new_empty((), dtype=spec.dtype).expand(spec.shape)
                for index, spec in enumerate(self._operands)
            ]
            views: list[Any] = torch_pytree.tree_leaves(self._call(operands))
        return views


class LazyView(NamedTuple):
    call: ViewCall
    position: int  # among its results


class LazyState:
    """What a wrapper holds."""

    whole: Tensor | None = None  # once it is computed
    small_reads = 0  # of its views
    is_replaced = False  # its Python object has become the whole tensor, and only C++ still holds it
    edge_use: grad_fns.Bypass | None = None  # C++ may have sent a gradient to the wrapper's own grad_fn

    def __init__(self, wrapper: Tensor, expr: LazyExpression, view: LazyView | None, patches: object) -> None:
        self.expr, self.view, self._patches = expr, view, patches
        self.node = wrapper.grad_fn
        self.base: LazyState | None = view and state_of(view.call.parent).root
        vars(wrapper)[STATE] = self
        _wrappers[id(wrapper)] = wrapper

    @property
    def root(self) -> "LazyState":
        """The state of the tensor that owns the memory."""
        return self.base or self

    def release(self) -> None:
        self.expr, self.view, self.base = self.expr._replace(sources={}), None, None
        self.node = self._patches = None


_wrappers: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def state_of(wrapper: Tensor) -> LazyState:
    state: LazyState = vars(wrapper)[STATE]
    return state


def lazy_states() -> dict[LazyState, Tensor]:
    """Return the wrappers that are alive and not computed, oldest first."""
    wrappers = (reference() for reference in _wrappers.valuerefs())
    states = ((vars(wrapper).get(STATE), wrapper) for wrapper in wrappers if wrapper is not None)
    return {state: wrapper for state, wrapper in states if state is not None and state.whole is None}


def is_lazy(wrapper: Tensor) -> bool:
    """Whether its expression says all about it. DDP gives one another grad_fn without computing it."""
    state = state_of(wrapper)
    return state.whole is None and wrapper.grad_fn is state.node


def make_whole(wrapper: Tensor, operator: str) -> Tensor:
    """Turn `wrapper` into the plain tensor and return that. `operator` is what needs it."""
    with _as_in_forward():
        state = vars(wrapper).get(STATE)
        if state is None or isinstance(wrapper, BypassedTensor):  # it was made whole with another
            return wrapper
        if wrapper.retains_grad:  # by `backward(inputs=...)`, which does not ask the tensor
            grad_fns.refuse_to_watch()
        if not state.is_replaced:
            for member in _compute(state, operator) if state.whole is None else [wrapper]:
                _replace(member)
    return state.whole  # type: ignore[no-any-return]


def value_of(wrapper: Tensor, operator: str) -> Tensor:
    """Return the whole tensor, and leave `wrapper` as it is, since C++ is using it and its grad_fn."""
    state = state_of(wrapper)
    if state.whole is None:
        with _as_in_forward():
            _compute(state, operator)
    if state.edge_use is None:
        state.edge_use = grad_fns.Bypass(gradient_path([state.expr.term]))
    assert state.whole is not None
    return state.whole


@contextlib.contextmanager
def _as_in_forward() -> Iterator[None]:
    """Run operators as the deferred calls would have, whatever the reader has switched on since."""
    with contextlib.ExitStack() as stack:
        # A checkpoint's second run will find the tensor whole, so its first may not see these operators.
        while (hooks := torch_autograd.top_hooks(True)) and torch_autograd.is_stock_checkpoint_hook(hooks[0]):
            torch_autograd.pop_hooks()
            stack.callback(torch_autograd.push_hooks, *hooks)
            stack.enter_context(torch_modes.no_modes())
        with torch_tensors.no_torch_function(), torch_modes.no_functorch(), torch_modes.recording_gradients():
            yield


def _relatives(state: LazyState, states: Sequence[LazyState]) -> list[LazyState]:
    """Return the states that share memory with `state`, or a gradient's path, so that they stay related."""
    paths = {other: gradient_path([other.expr.term]) for other in states}

    def is_related(one: LazyState, other: LazyState) -> bool:
        return one.expr.term in paths[other] or other.expr.term in paths[one] or other.root is one.root

    found = reached([state], lambda one: (other for other in states if is_related(one, other)))
    return sorted(found, key=lambda member: member.expr.term.number)


def _compute(state: LazyState, operator: str) -> list[Tensor]:
    """Compute `state` and its relatives, in one autograd graph. Return their wrappers."""
    wrappers = lazy_states()
    members = _relatives(state, list(wrappers))
    sources = {term: source for member in members for term, source in member.expr.sources.items()}
    taken: dict[ViewCall, list[Any]] = {}

    def take(view: LazyView, values: Mapping[Term, Tensor]) -> Any:
        if view.call not in taken:
            taken[view.call] = view.call.run(values[state_of(view.call.parent).expr.term])
        return taken[view.call][view.position]

    terms = [member.expr.term for member in members if not member.view or member.expr.term.requires_grad]
    views = {m.expr.term: functools.partial(take, m.view) for m in members if m.view and m.expr.term in terms}
    with torch.inference_mode(wrappers[state.root].is_inference()):
        values = evaluate(terms, lambda term: sources[term].read(), views)
    for member in members:
        if member.view:
            values[member.expr.term] = take(member.view, values)
    chain = WholeChain(state.root.expr.term.bytes, operator, users_line())
    for member in members:
        member.whole, policy = values[member.expr.term], member.expr.policy
        for start in member.expr.starts:
            policy.made_whole.setdefault(start, chain)
        if policy.follow:
            policy.follow([member.whole])
    return [wrappers[member] for member in members]


def _replace(wrapper: Tensor) -> None:
    """Give the wrapper's Python object the whole tensor. What C++ holds then stands for that object."""
    state, cls = state_of(wrapper), type(wrapper)
    whole = state.whole
    assert whole is not None
    if wrapper.grad_fn is not state.node:
        whole = subclass.tied(wrapper, whole.detach)
    if not torch_tensors.can_swap(whole):  # the gradients of its relatives go around this alias
        whole, state.edge_use = whole[...], grad_fns.Bypass(gradient_path([state.expr.term]))
    is_bypassed, swap = grad_fns.is_bypassed(state.expr.term), torch_tensors.swap_contents
    own = {name: value for name, value in vars(wrapper).items() if name != STATE}
    own |= {STATE: (state.expr.term, state.edge_use)} if is_bypassed else {}
    # Or else it passes each call on, as to a fake in `explain`.
    can_swap = torch_tensors.can_swap(wrapper) and not isinstance(whole, torch_tensors.FakeTensor)
    _wrappers.pop(id(wrapper), None)
    # No call comes between these lines, so no interrupt does.
    state.whole, state.is_replaced = wrapper if can_swap else whole, True
    if can_swap:
        wrapper.__class__, wrapper.__dict__ = BypassedTensor if is_bypassed else Tensor, own
        whole.__class__, whole.__dict__ = cls, {STATE: state}
        swap(wrapper, whole)
    state.release()


def name_of(function: Any) -> str:
    """Return the name of a function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def watched_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors whose own gradient this call asks for."""
    if function is torch.autograd.grad and len(args) > 1:
        return tensors_in(args[1])
    if name_of(function) in ("register_hook", "retain_grad"):
        return [args[0]]
    return tensors_in(kwargs["inputs"]) if "inputs" in kwargs else []


def grad_fn_for_caller(tensor: Tensor, term: Term) -> object:
    """Return what the caller may take for the grad_fn, or NotImplemented if it needs the plain model's."""
    with torch_tensors.no_torch_function():
        node, caller = tensor.grad_fn, torch_callers.calling_module()
    if node is None or caller.startswith(torch_callers.GRAD_FN_READERS):
        return node
    if not grad_fns.is_bypassed(term):
        return NotImplemented
    return grad_fns.refuse_to_watch() if caller == "torch.autograd.graph" else grad_fns.BypassedNode(node)


class BypassedTensor(Tensor):
    """A tensor that was made whole while a gradient was still to go around it. It refuses to be watched."""

    @classmethod
    @torch_dynamo.never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        states = {id(t): (t, vars(t)[STATE]) for t in tensors_in((args, kwargs)) if type(t) is cls}
        with torch_tensors.no_torch_function():
            if not states:  # it is in a container that torch looks into and we do not
                return function(*args, **kwargs)
            kept = {i for i, (t, (term, _)) in states.items() if grad_fns.is_bypassed(term) or t.retains_grad}
            name, is_first = name_of(function), bool(args) and id(args[0]) in kept
            reads_a_part = is_first and name == "grad" and function is not torch.autograd.grad
            watched = set(map(id, watched_by(function, args, kwargs)))
            if (reads_a_part and args[0].retains_grad) or kept & watched:
                grad_fns.refuse_to_watch()
        if is_first and name == "grad_fn":
            return grad_fn_for_caller(args[0], states[id(args[0])][1][0])
        try:
            for tensor, _ in states.values():
                tensor.__class__ = Tensor  # type: ignore[assignment]
                del vars(tensor)[STATE]
            return function(*args, **kwargs)
        finally:
            for tensor, state in map(states.__getitem__, kept):
                tensor.__class__, tensor.__dict__[STATE] = cls, state
