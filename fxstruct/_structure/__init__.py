"""Objects to tensors and back, tensor subclasses, and comparing and snapshotting them."""

from fxstruct._structure.build import unflatten
from fxstruct._structure.codecs import register
from fxstruct._structure.objects import ATOMS, listed_tensors, tensors_in
from fxstruct._structure.spec import Kind, Node, Spec
from fxstruct._structure.walk import flatten

# Released pickles name Kind, Node and Spec here.
__all__ = [
    "ATOMS",
    "Kind",
    "Node",
    "Spec",
    "flatten",
    "listed_tensors",
    "register",
    "tensors_in",
    "unflatten",
]
