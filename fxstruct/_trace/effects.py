"""Showing FX which traced calls have effects. By itself it goes by the target, and no method is impure."""

from typing import Any

from torch import fx

from fxstruct._compat.patches import overriding

_KEY = "fxstruct.effect"


class _Effect:
    """In a node's metadata, which copies of the node take along."""

    def __new__(cls) -> "_Effect":
        _PATCH.hold(self := super().__new__(cls))
        return self


def note_effect(node: fx.Node) -> fx.Node:
    """Make `node` impure, and return it."""
    node.meta[_KEY] = _Effect()
    return node


def _is_impure(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _KEY in args[0].meta or own(*args, **kwargs)


_PATCH = overriding(fx.Node, "is_impure", _is_impure)
