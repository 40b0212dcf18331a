"""Objects to tensors and back, tensor subclasses, and comparing and snapshotting them."""

from fxstruct._structure.walk import Kind, Node, Spec, flatten, unflatten

# Released pickles name Kind, Node and Spec here.
__all__ = ["Kind", "Node", "Spec", "flatten", "unflatten"]
