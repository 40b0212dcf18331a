"""Everything that running a model can change, captured so that it can be put back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_modes, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary, storage_key
from fxstruct._structure import subclass
from fxstruct._structure.compare import same_value
from fxstruct._structure.generators import GeneratorStates, default_generators
from fxstruct._structure.objects import set_attribute
from fxstruct._structure.reachable import Reachable


class Snapshot(Reachable):
    """A `Reachable` that can undo a run: it also copies data, gradients, hooks and generator states."""

    def __init__(self, **roots: object) -> None:
        super().__init__(**roots)
        self.random = GeneratorStates((*default_generators().values(), *self.generators))
        self.array_copies = [(a, a.copy()) for a in self.arrays if not isinstance(a, np.memmap)]
        with torch_tensors.no_torch_function(), torch.no_grad():
            tensors = [t for t in self.tensors if not subclass.is_opaque(t) and not nn.parameter.is_lazy(t)]
            self._autograd = [_AutogradState.of(tensor) for tensor in tensors]
            held = [*tensors, *(state.gradient for state in self._autograd if state.gradient is not None)]
            inner = [t for tensor in held for t in subclass.innermost(tensor) if not t.is_inference()]
            sparse = [tensor for tensor in inner if torch_tensors.sparse_parts(tensor)]
            parts = [part for tensor in sparse for part in torch_tensors.sparse_parts(tensor)]
            self._data = [_Data.of(tensor) for tensor in (*inner, *parts) if _has_data(tensor)]
            self._sparse = [_SparseData(t, t.detach().clone(), torch_tensors.version(t)) for t in sparse]

    def changed_arrays(self) -> list[np.ndarray]:
        return [a for a, copy in self.array_copies if not same_value(np.asarray(a), np.asarray(copy))]

    def rewind(self) -> None:
        """Put everything back, and stay ready to do so again."""
        for place in self.places:
            place.restore()
        self.random.restore()
        for array, values in self.array_copies:
            if array.flags.writeable:
                array[...] = values
        with torch_tensors.no_torch_function(), torch.no_grad():
            for data in self._data:
                data.restore()
            for sparse in self._sparse:
                sparse.restore()
            for state in self._autograd:
                state.restore()

    def restore(self) -> None:
        """Put everything back, and let go of the copies."""
        self.rewind()
        shared = [data.alias for data in self._data if torch_storage.is_copy_on_write(data.alias)]
        self._data, self._sparse, self._autograd = [], [], []
        for alias in shared:
            alias.data_ptr()  # with the copy gone, this only clears the copy-on-write mark


class _AutogradState(NamedTuple):
    tensor: Tensor
    is_leaf: bool
    requires_grad: bool
    gradient: Tensor | None
    hooks: list[dict[int, object]]

    @staticmethod
    def of(tensor: Tensor) -> "_AutogradState":
        gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        hooks = [dict(table or {}) for table in torch_tensors.hook_tables(tensor)]
        return _AutogradState(tensor, tensor.is_leaf, tensor.requires_grad, gradient, hooks)

    def restore(self) -> None:
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf and torch_tensors.owner_of(tensor) is tensor:
            tensor.detach_()  # a buffer to which a differentiable value was added
        if tensor.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not self.gradient:
            tensor.grad = self.gradient
        for table, hooks in zip(torch_tensors.hook_tables(tensor), self.hooks, strict=True):
            if table is not None and table != hooks:
                table.clear()
                table.update(hooks)


class _Data(NamedTuple):
    tensor: Tensor
    alias: Tensor  # keeps the memory and the geometry, even if `tensor` is given others
    copy: Tensor
    version: int

    @staticmethod
    def of(tensor: Tensor) -> "_Data":
        alias = tensor.data
        # Buffers are usually written to, and a lazy copy would then move them to another address.
        copy = torch_storage.lazy_copy(alias) if isinstance(tensor, nn.Parameter) else None
        return _Data(tensor, alias, alias.clone() if copy is None else copy, torch_tensors.version(tensor))

    def restore(self) -> None:
        tensor, alias, copy, version = self
        is_moved = storage_key(tensor) != storage_key(alias)
        if is_moved or subclass.layout_of(tensor) != subclass.layout_of(alias):
            tensor.data = alias
        address = torch_tensors.data_address
        untouched = torch_storage.is_copy_on_write(alias) and address(alias) == address(copy)
        if not untouched and not torch.equal(alias, copy):
            distinct = tuple(slice(None) if stride else slice(1) for stride in alias.stride())
            alias[distinct].copy_(copy[distinct])
        torch_tensors.set_version((tensor,), (version,))


class _SparseData(NamedTuple):
    """Writes to its indices and values are undone as those to any tensor. This undoes replacing them."""

    tensor: Tensor
    copy: Tensor
    version: int

    def restore(self) -> None:
        tensor, copy, version = self
        pairs = zip(torch_tensors.sparse_parts(tensor), torch_tensors.sparse_parts(copy), strict=True)
        if tensor.shape != copy.shape or not all(torch.equal(*pair) for pair in pairs):
            if tensor.is_sparse:
                tensor.data = copy.clone()
            else:
                tensor.resize_as_sparse_(copy).copy_(copy)
        torch_tensors.set_version((tensor,), (version,))


def _has_data(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not (tensor.is_inference() or torch_tensors.is_functorch_wrapper(tensor))


def stand_ins(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A tensor like each input that autograd does not tie to it, and the leaf that collects its gradient.

    It has the input's type and layout, and is a leaf if the input is one. Where it can, it shares the
    input's memory, and so overlaps with the others as the inputs do. A `Snapshot` undoes writes to it.
    """
    pairs = [_stand_in(tensor) for tensor in tensors]
    return [tensor for tensor, _ in pairs], [leaf for _, leaf in pairs]


def _stand_in(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if subclass.is_opaque(tensor):
        tensor = tensor.clone()
    with torch_tensors.no_torch_function(), torch.enable_grad():
        if torch_modes.functorch_is_active():  # it forbids new leaves
            result = leaf = tensor.clone()
        elif subclass.is_wrapper(tensor) or not _has_data(tensor):
            leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            result = leaf if tensor.is_leaf else leaf.clone()
            if type(tensor) is nn.Parameter:
                result = leaf = nn.Parameter(leaf, tensor.requires_grad)
        elif tensor.is_leaf:
            result = leaf = torch_tensors.make_subclass(type(tensor), tensor.data, tensor.requires_grad)
        else:
            leaf = tensor.data.requires_grad_()
            result = subclass.tied(leaf, lambda: torch_tensors.make_subclass(type(tensor), tensor.data))
    for name, value in subclass.attributes(tensor).items():
        if not subclass.is_wrapper(tensor) or not hasattr(result, name):
            set_attribute(result, name, value)
    return result, leaf
