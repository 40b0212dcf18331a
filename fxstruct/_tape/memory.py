"""The recorder's view of memory: what each storage holds, and how to get that back later."""

import weakref

import torch
from torch import Tensor, nn

from fxstruct._compat import torch_autograd, torch_storage, torch_tensors
from fxstruct._tape.values import FROM_OUTSIDE, Cell, Geometry, Operand, Segment, Step, Value, geometry_of


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(torch_tensors.view_base(tensor), nn.Parameter)


def mark(tensor: Tensor) -> bool:
    """Make the storage copy-on-write, with itself as the only owner. False if it cannot be."""
    try:
        torch_storage.lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def _copy_now(tensor: Tensor, geometry: Geometry) -> Operand:
    """Copy just the span of the storage that `tensor` covers."""
    size, stride, _, dtype = geometry
    span = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if tensor.numel() else 0
    data = tensor.as_strided((span,), (1,)).clone()
    return Operand(Value(geometry_of(data), data), (size, stride, 0, dtype))


class Memory:
    """The cells of one recording."""

    def __init__(self) -> None:
        self._cells: dict[int, Cell] = {}
        self._parameters_are_freed = torch_autograd.shards_parameters()
        self._written_parameters: set[Cell] = set()

    def find(self, tensor: Tensor) -> Cell | None:
        """The cell of `tensor`'s storage, brought up to date with any unseen access."""
        storage = tensor.untyped_storage()
        cell = self._cells.get(id(storage))
        if cell is None or cell.storage() is not storage:
            return None
        value = cell.value
        if value is not None and value.version is None and not torch_storage.is_copy_on_write(tensor):
            cell.forget()
            cell.escaped = not is_parameter(tensor)
        return cell

    def cell(self, tensor: Tensor) -> Cell:
        found = self.find(tensor)
        if found is None:
            storage = tensor.untyped_storage()
            found = self._cells[id(storage)] = Cell(storage, FROM_OUTSIDE)
        return found

    def read(self, tensor: Tensor, segment: Segment) -> Operand:
        """An operand that will give what `tensor` holds now, whatever happens to it later."""
        cell, geometry = self.cell(tensor), geometry_of(tensor)
        value = cell.value
        if value is None:
            value = None if cell.escaped else self._snapshot(tensor, cell, geometry)
            if value is None:
                return _copy_now(tensor, geometry)
            cell.value = value
        elif value.step is not None and value.step.order < segment.start:
            segment.owner_of(value.step).exports.append(weakref.ref(value))
        return Operand(value, geometry)

    def _snapshot(self, tensor: Tensor, cell: Cell, geometry: Geometry) -> Value | None:
        parameter = is_parameter(tensor) and cell not in self._written_parameters
        base = torch_tensors.view_base(tensor)
        owner = tensor if base is None else base
        # A copy would keep a gathered parameter alive after FSDP has freed it.
        freed = parameter and (self._parameters_are_freed or torch_autograd.is_flat_parameter(owner))
        data = None if freed else torch_storage.lazy_copy(tensor)
        if data is not None:
            return Value(geometry, data)
        if not parameter or (owner.dim() < 2 and not freed) or owner.is_inference():
            return None
        watched = Value(geometry_of(owner), owner)
        watched.version = torch_tensors.version(owner)
        return watched

    def prepare_write(self, tensor: Tensor) -> Cell:
        """Let any snapshot of `tensor` take its copy now, so that `tensor` keeps its address."""
        cell = self.cell(tensor)
        value = cell.value
        if value is not None and value.data is not None:
            if value.version is None:
                value.data.data_ptr()
            else:
                copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                copy.set_(tensor.untyped_storage().clone())
                value.data, value.geometry, value.version = copy, geometry_of(copy), None
        if is_parameter(tensor):
            self._written_parameters.add(cell)
        return cell

    def remark(self, tensor: Tensor, value: Value) -> None:
        """Restore the mark after a call that took the address of `tensor` only to read it."""
        if value.step is not None:
            mark(tensor)
        elif value.version is None and self._cells[id(tensor.untyped_storage())].value is value:
            value.data, value.geometry = torch_storage.lazy_clone(tensor), geometry_of(tensor)

    def add_result(self, tensor: Tensor, step: Step, index: int) -> None:
        """Note that `step` made `tensor`, unless it is a view of something older."""
        storage = tensor.untyped_storage()
        cell = self._cells.get(id(storage))
        if (cell is None or cell.storage() is not storage) and mark(tensor):
            self._cells[id(storage)] = Cell(
                storage, step.order, Value(geometry_of(tensor), None, step, index)
            )

    def rewrite(self, cell: Cell, tensor: Tensor, step: Step, index: int) -> None:
        """Note that `step` has written the storage of `cell`."""
        if mark(tensor):
            cell.value = Value(geometry_of(tensor), None, step, index)
            cell.escaped, cell.pinned = False, None
        else:
            cell.forget()

    def release(self) -> None:
        """Clear the marks that nothing needs any more, so that survivors are ordinary tensors."""
        for cell in self._cells.values():
            if cell.recomputable and (storage := cell.storage()) is not None:
                storage.data_ptr()
        self._cells.clear()
        self._written_parameters.clear()
