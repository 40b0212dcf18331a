"""Keeping torch's own partitioner from recomputing out of an input that the graph has overwritten.

It would read the new contents in backward, and say nothing.
"""

import operator
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_checkpoint, torch_ops
from fxstruct._regions.policy import save_node

aten = torch.ops.aten
_MAY_BE_ELIDED = (aten.clone.default, aten.copy.default)


def guard(graph: fx.Graph) -> None:
    """Act when the joint `graph` gets its output, since the writes to its inputs are traced last."""
    torch_checkpoint.before_output(graph, _store_readers_of_written_inputs)


def guarded(joint: fx.GraphModule, inputs: object) -> fx.GraphModule:
    """The same, as a pass on a joint graph that is complete."""
    _store_readers_of_written_inputs(joint.graph)
    # An input that is written once forward has returned is among its outputs.
    outputs = joint.graph.output_node().meta.get("desc", ())
    written = [getattr(output, "mutated_input", None) for output in outputs]
    for node in joint.graph.find_nodes(op="placeholder"):
        if node.meta.get("desc") in filter(None, written):
            _store_readers(node)
    return joint


def _store_readers_of_written_inputs(graph: fx.Graph) -> None:
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _store_readers(write.all_input_nodes[0])


def _store_readers(source: fx.Node) -> None:
    for reader in source.users:
        target: Any = reader.target
        if getattr(target, "is_view", False) or target in _MAY_BE_ELIDED or _is_part(reader):
            _store_readers(reader)
        elif _is_forward(reader) and not _only_updates(reader):
            for node in (reader, *filter(_is_part, reader.users)):
                save_node(node)


def _is_forward(node: fx.Node) -> bool:
    is_write = node.op == "output" or node.target is aten.copy_.default
    return not is_write and ("recompute" in node.meta or node.meta.get("partitioner_tag") == "is_forward")


def _is_part(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _only_updates(node: fx.Node) -> bool:
    """Batch norm in training reads its running statistics only to move them."""
    if not isinstance(node.target, torch_ops.OpOverload) or "batch_norm" not in node.target.__name__:
        return False
    return any(arg is True for arg in node.args) or "with_update" in node.target.__name__
