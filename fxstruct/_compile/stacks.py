"""Finding the deep stacks of like blocks in a model, so that `explain` traces only a few of each.

Tracing a block takes about a second, and running it on fake tensors far less. So the whole model is run
once, to see that its blocks do the same, and the shortened model once, to see that nothing else changed.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._call import calling
from fxstruct._compat import torch_autograd, torch_modes
from fxstruct._config import FEWEST_BLOCKS, LONGEST_PERIOD
from fxstruct._errors import logger
from fxstruct._ir.depth import Shortened
from fxstruct._marking import mark_of
from fxstruct._regions.label import Region
from fxstruct._structure import tensors_in

Running = Callable[[], contextlib.AbstractContextManager[None]]  # around a step, to undo what it changes
Blocks = nn.ModuleList | nn.Sequential
# A span of a run: from the start of a block to the next, or with an index of None, outside any stack.
Span = tuple[str, int | None]
Log = dict[Span, list[Hashable]]


@contextlib.contextmanager
def shortening(model: nn.Module, step: Callable[[], object], running: Running) -> Iterator[list[Shortened]]:
    """Take the last blocks of each deep stack out of `model`, if `step` shows that they only repeat."""
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, Blocks) and len(module) >= FEWEST_BLOCKS
    }
    whole = _log(lists, step, running) if lists else None
    found = (_shortened(path, len(blocks), whole) for path, blocks in lists.items()) if whole else ()
    stacks = [stack for stack in found if stack]
    removed: list[tuple[Blocks, list[nn.Module]]] = []

    def put_back() -> None:
        while removed:
            blocks, last = removed.pop()
            blocks.extend(last)

    try:
        for stack in stacks:
            blocks, count = lists[stack.path], stack.missing * stack.period
            removed.append((blocks, list(blocks)[-count:]))
            del blocks[-count:]
        if whole and stacks and _log(lists, step, running) != _without(whole, stacks):
            put_back()
            stacks = []
        yield stacks
    finally:
        put_back()


def _shortened(path: str, count: int, log: Log) -> Shortened | None:
    """Return how many blocks of a stack only repeat earlier ones, or None if none do."""
    if any((path, index) not in log for index in range(count)):
        return None
    for period in range(1, LONGEST_PERIOD + 1):
        stack = Shortened(path, period, 0)
        missing = (count - stack.traced) // period
        if missing > 0 and all(log[path, i] == log[path, i - period] for i in range(2 + period, count - 1)):
            return stack._replace(missing=missing)
    return None


def _without(log: Log, stacks: Sequence[Shortened]) -> Log:
    """Return the log that the shortened model should give."""
    for stack in stacks:
        last = max(index for path, index in log if path == stack.path and index is not None)
        kept = last - stack.missing * stack.period
        log = {
            (path, kept if (path, index) == (stack.path, last) else index): calls
            for (path, index), calls in log.items()
            if path != stack.path or index is None or not kept <= index < last
        }
    return log


def _log(lists: Mapping[str, Blocks], step: Callable[[], object], running: Running) -> Log | None:
    """Run `step` and return its operators, block by block. None if it fails or calls a block twice."""
    logging = _Logging()
    try:
        with running(), contextlib.ExitStack() as hooks:
            for path, blocks in lists.items():
                for index, block in enumerate(blocks):
                    hooks.enter_context(block.register_forward_pre_hook(logging.starting(path, index)))
                hooks.enter_context(blocks[-1].register_forward_hook(logging.starting(path, None)))
            with logging, calling.observed_by(logging), torch.compiler.set_stance("force_eager"):
                step()
    except Exception as error:  # if the fault is the model's, tracing it whole will say so
        logger.debug("every block is traced, because the model does not run on fake tensors: %r", error)
        return None
    return None if logging.revisits else logging.log


class _Logging(torch_modes.TorchDispatchMode):
    """Writes down each operator with where its operands came from, in terms that like blocks share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.current: Span = ("(start)", None)
        self.previous: Span = self.current
        self.log: Log = {self.current: []}
        self.revisits = False
        self._sources = WeakIdKeyDictionary()

    def starting(self, path: str, index: int | None) -> Callable[..., None]:
        span = (path, index)

        def hook(block: nn.Module, *_: object) -> None:
            self.revisits |= span in self.log
            self.previous, self.current = self.current, span
            self.log[span] = [_settings(module) for module in block.modules()]

        return hook

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> object:
        self.log[self.current].append(_region_settings(region))
        result = function(*args, **kwargs)
        self.log[self.current].append("the end of a region")
        return result

    def keep(self, tensor: Tensor) -> None:
        self.log[self.current].append(("keep", self._describe(tensor)))

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        results = op(*args, **kwargs or {})
        if getattr(op, "namespace", None) != "prim":  # a fake tensor's answers to questions about itself
            calls = self.log[self.current]
            operands = [self._describe(tensor) for tensor in tensors_in((args, kwargs))]
            made = tensors_in(results)
            self._sources.update((tensor, (self.current, len(calls), i)) for i, tensor in enumerate(made))
            modes = torch.is_grad_enabled(), torch_autograd.top_hooks(True) is None
            calls.append((op, modes, *operands, *((tensor.shape, tensor.dtype) for tensor in made)))
        return results

    def _describe(self, tensor: Tensor) -> Hashable:
        """A tensor that no operator made, such as a weight, counts as made where it is first read."""
        span, *place = self._sources.setdefault(tensor, (self.current, len(self.log[self.current])))
        is_near = span[1] is not None and span in (self.current, self.previous)
        return span == self.current if is_near else span, *place, tensor.shape, tensor.requires_grad


def _settings(module: nn.Module) -> tuple[object, ...]:
    region = mark_of(module)
    return type(module), *(() if region is None else _region_settings(region))


def _region_settings(region: Region) -> tuple[Hashable, ...]:
    return region.stored, region.kept_ops, region.context_fn, region.offload
