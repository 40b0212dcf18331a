"""The engine that runs a backward pass, and the graph that it runs."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.checkpoint import CheckpointFunction

from fxstruct._compat import torch_autograd, torch_dynamo
from fxstruct._compat.patches import SharedPatch

sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


class BackwardPass(NamedTuple):
    run: Callable[[], Any]
    retains_graph: bool
    builds_graph: bool
    accumulates: bool  # into `.grad`, as `backward()` does and `grad()` does not


def around_backward(around: Callable[[BackwardPass], Any]) -> SharedPatch:
    """A context in which every `backward()` and `grad()` runs through `around`, on the caller's thread.

    The engine's own callbacks will not do in any supported release: they may run on a device's thread,
    and what they change of the thread's state is undone when they return.
    """

    def replace(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(
            roots: Any, gradients: Any, retains: Any, builds: Any, *args: Any, **kwargs: Any
        ) -> Any:
            bound = functools.partial(run, roots, gradients, retains, builds, *args, **kwargs)
            return around(BackwardPass(bound, retains, builds, kwargs.get("accumulate_grad", False)))

        torch_dynamo.hide_from_dynamo(run_backward)
        return run_backward

    return SharedPatch(lambda: torch.autograd, "_engine_run_backward", replace)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def holds_what_it_has_unpacked() -> bool:
    """Whether compiled autograd is running a last backward. Its graph holds every saved tensor to the end."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if not (compiled and compiled.in_compiled_autograd_region):
        return False
    return torch_autograd.current_autograd_node() is None and not torch_autograd.backward_keeps_graph()


@functools.cache
def _saved_slots(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[object]:
    """What `node` has saved, as it was packed. No unpack hook runs, so nothing is recomputed."""
    slots: list[Any] = []
    for name in _saved_slots(node.__class__):
        with contextlib.suppress(RuntimeError):  # an earlier backward has freed them
            found = getattr(node, name)
            slots += found if isinstance(found, tuple) else [found]
    return [slot.data for slot in slots]


def compiled_nodes(outputs: Sequence[Any]) -> set[Any]:
    """The autograd node of the compiled call that returned `outputs`, or views of them."""
    tensors = (t for output in outputs if isinstance(output, Tensor) for t in (output, output._base))
    nodes = {tensor.grad_fn for tensor in tensors if tensor is not None}
    return {n for n in nodes if torch_autograd.is_compiled_function(torch_autograd.function_of(n) or object)}


def leaf_of(node: object) -> Tensor | None:
    return getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None


def frontier(
    roots: Sequence[Tensor], first: int, older: Collection[object]
) -> tuple[list[GradientEdge], bool]:
    """The edges by which gradients leave the nodes that this thread has made, from number `first` on.

    Also returns whether one of those nodes is a reentrant checkpoint. Numbers count within each thread, so
    nodes that are known to be `older` are named too.
    """
    numbers = range(first, torch_autograd.next_node_number())
    pending: list[Any] = [root.grad_fn for root in roots]
    seen, edges, is_reentrant = set(pending), {}, False
    while pending:
        node = pending.pop()
        is_reentrant |= torch_autograd.function_of(node) is CheckpointFunction
        for child, output in node.next_functions:
            if child is None:
                continue
            if leaf_of(child) is not None or child in older or child._sequence_nr() not in numbers:
                edges[child, output] = GradientEdge(child, output)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
    return list(edges.values()), is_reentrant
