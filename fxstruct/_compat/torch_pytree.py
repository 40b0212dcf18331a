"""The pytree registry."""

import sys
from typing import Any

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "structures",
    pytree_nodes="torch.utils._pytree:SUPPORTED_NODES",
    TreeSpec="torch.utils._pytree:TreeSpec",
    tree_leaves="torch.utils._pytree:tree_leaves",
    tree_map_only="torch.utils._pytree:tree_map_only",
)
_this = sys.modules[__name__]


def pytree_codec(cls: type) -> tuple[Any, Any] | None:
    entry = _this.pytree_nodes.get(cls)
    return (entry.flatten_fn, entry.unflatten_fn) if entry else None
