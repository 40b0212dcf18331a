"""Following a call from block to block."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from fxstruct._compat import torch_engine


class Callee(NamedTuple):
    """The module that a call enters: the limited model, or a part of it."""

    module: nn.Module
    path: str  # its name in the model

    def blocks(self, names: Sequence[str]) -> dict[str, nn.Module]:
        """Those of the model's blocks that are in this module, by their names in the model."""
        found, prefix = {}, self.path and f"{self.path}."
        for name in names:
            if f"{name}.".startswith(prefix):
                with contextlib.suppress(AttributeError):  # the block has been taken out since
                    found[name] = self.module.get_submodule(name[len(prefix) :])
        return found


@contextlib.contextmanager
def announcing(blocks: Mapping[str, nn.Module], begin: Callable[[str], None]) -> Iterator[None]:
    """Call `begin` with a block's name as this thread's forward enters it, and with "" as it leaves."""
    thread = threading.get_ident()

    def hook(name: str, *call: object) -> None:
        if threading.get_ident() == thread and not torch_engine.in_backward():
            begin(name)

    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_pre_hook(functools.partial(hook, name)))
            stack.enter_context(block.register_forward_hook(functools.partial(hook, "")))
        yield
