"""Scaling a product's narrow result, in place of its wide operand.

A backward through `y + scale * (x @ w)` would write a scaled copy of a whole gradient, only to multiply it.
"""

import torch
from torch import fx

from fxstruct._compat import torch_fakes

aten = torch.ops.aten
_VIEWS = aten.view.default, aten.permute.default
_WIDE_RANGE = torch.bfloat16, torch.float32, torch.float64  # an unscaled float16 product might overflow


def scale_after_products(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        (source, factor), products = node.args, _readers(node)
        is_constant = isinstance(factor, int | float) and 0 < abs(factor) < 1e9
        if not (isinstance(source, fx.Node) and is_constant):
            continue
        before, after = source.meta["val"], node.meta["val"]
        is_alike = before.dtype == after.dtype in _WIDE_RANGE and str(before.stride()) == str(after.stride())
        feeds_products = is_alike and all(map(_is_product, products))
        if feeds_products and sum(map(_elements, products)) < _elements(node) / 2:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            views: dict[str, fx.Node] = {}  # Inductor would write `source` once for each of two like views
            for view in sorted(user for user in source.users if user.target is aten.view.default):
                view.replace_all_uses_with(views.setdefault(str(view.args), view))
            for product in products:
                with graph.inserting_after(product):
                    scaled = graph.call_function(aten.mul.Tensor, (product, factor))
                scaled.meta["val"] = product.meta["val"] * factor
                product.replace_all_uses_with(scaled)
                scaled.args = product, factor
    module.recompile()


def _readers(node: fx.Node) -> list[fx.Node]:
    return [reader for user in node.users for reader in (_readers(user) if user.target in _VIEWS else [user])]


def _is_product(node: fx.Node) -> bool:
    return node.target is aten.mm.default and len(node.all_input_nodes) == 2


def _elements(node: fx.Node) -> int:
    return torch_fakes.hint(node.meta["val"].numel())
