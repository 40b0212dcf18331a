"""Where in the user's model a graph node came from."""

import os
import re
from typing import NamedTuple

import torch
from torch import fx

from fxstruct._ir.cost import op_name

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ROOT = re.compile(r"^[LG]\['[^']*'\](?:\[\d+\])?")
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Origin(NamedTuple):
    what: str
    module: str = ""
    source: str = ""


def module_path(node: fx.Node) -> str:
    """The qualified name of the innermost module that `node` ran in."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    # Dynamo spells paths as the expressions that reach them, such as L['self']._modules['layers'][0].
    paths = [path for path, _ in stack.values()]
    path = _ROOT.sub("", next((path for path in reversed(paths) if not path.startswith("G[")), paths[-1]))
    parts = re.findall(r"\w+", re.sub(r"\[slice\([^)]*\)\]", "", path))
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod", "getattr", "__dict__"))


def origin_of(node: fx.Node) -> Origin:
    producer = node.all_input_nodes[0] if op_name(node) == "getitem" else node
    frames = _FRAME.findall(producer.meta.get("stack_trace") or "")
    lines = [f"{os.path.basename(file)}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return Origin(op_name(producer), module_path(producer), lines[-1] if lines else "")
