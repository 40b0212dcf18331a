"""Splitting any structure across devices, and joining the shards again."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._context import context
from fxstruct._errors import OptionError, StructureError
from fxstruct._structure import Spec, flatten, unflatten
from fxstruct._structure.batches import Batching, batching_of, remembered_sizes
from fxstruct._structure.compare import pair_tensors, require_order
from fxstruct._structure.objects import hidden_tensors

Device = int | str | torch.device


def scatter(inputs: Any, devices: Sequence[Device], dim: int = 0) -> list[Any]:
    """Split every tensor in a structure across devices. Gradients flow back.

        first, second = fxstruct.scatter(batch, ["cuda:0", "cuda:1"])

    Args:
        inputs: Any structure. Zero-dimensional tensors and all other leaves go to every shard.
        devices: Where the shards go.
        dim: The dimension to split.

    Returns:
        One structure for each device. As with `torch.chunk`, a short batch makes fewer.
    """
    return _scatter(inputs, devices, dim)[0]


def _scatter(inputs: object, devices: Sequence[Device], dim: int) -> tuple[list[Any], list[int]]:
    """The shards, and the number of examples in each."""
    if not devices:
        raise OptionError("scatter needs at least one device.")
    values, spec = _flatten(inputs, "inputs", dim)
    lengths: dict[int, list[int]] = {}  # of the shards of each value that is split
    for index, value in enumerate(values):
        if not _is_scalar(value):
            if isinstance(value, Tensor) and not -value.dim() <= dim < value.dim():
                raise StructureError(
                    f"{spec.paths[index]} has shape {list(value.shape)}, and so no dimension {dim} to split."
                )
            lengths[index] = _chunk_lengths(_batching(value, dim).size(value, dim), len(devices))
    count = _shard_count(lengths, spec, dim) if lengths else len(devices)
    if count > 1:
        _refuse_stale_parts(spec, values, dim, "splitting", {sum(parts) for parts in lengths.values()})
    shards: list[list[object]] = [[] for _ in range(count)]
    for index, value in enumerate(values):
        with _named_failure(spec, index, f"cannot be split along dimension {dim}"):
            parts = _split(value, lengths.get(index), dim)
            for shard, part, device in zip(shards, parts, devices, strict=False):
                shard.append(_moved(part, device, copy=count > 1))
    return [unflatten(shard, spec) for shard in shards], min(filter(all, lengths.values()), default=[])


def gather(outputs: Sequence[Any], device: Device, dim: int = 0) -> Any:
    """Join like structures into one, concatenating their tensors. Gradients flow back.

        output = fxstruct.gather([first, second], "cuda:0")

    Args:
        outputs: The shards. Zero-dimensional tensors are stacked, and other leaves must be equal.
        device: Where the result goes.
        dim: The dimension to concatenate along.

    Returns:
        One structure of the shards' type.
    """
    return _gather(outputs, device, dim, [])


def _gather(outputs: Sequence[object], device: Device, dim: int, examples: list[int]) -> Any:
    """Join the shards. The number of `examples` in each tells which tensors have no batch along `dim`."""
    shards = [_flatten(output, "output", dim) for output in outputs]
    if not shards:
        raise OptionError("gather needs at least one shard.")
    values, spec = shards[0]
    for index, (own, other) in enumerate(shards[1:], 1):
        if isinstance(order := pair_tensors(spec, other), str):
            raise StructureError(
                f"Shards 0 and {index} disagree: {order}. Return what varies between shards as a tensor."
            )
        own[:] = [own[position] for position in order]
    if len(shards) > 1:
        require_order(spec)
        _refuse_stale_parts(spec, values, dim, "joining", set())
    joined = []
    for index, parts in enumerate(zip(*(values for values, _ in shards), strict=True)):
        if examples[1:] and _lacks_the_batch(parts, examples, dim):
            if all(torch.equal(parts[0], part.to(parts[0].device)) for part in parts[1:]):
                joined.append(_moved(parts[0], device, copy=False))  # such as a weight, or positions
                continue
            if all(count in part.shape for part, count in zip(parts, examples, strict=True)):
                raise StructureError(
                    f"{spec.paths[index]} has shape {list(parts[0].shape)} for {examples[0]} examples, so "
                    f"its batch is not in dimension {dim}. Move it there with movedim before you return it."
                )
        with _named_failure(spec, index, f"cannot be joined along dimension {dim}", "The shards of ", parts):
            joined.append(_join([_moved(part, device, copy=False) for part in parts], dim))
    return unflatten(joined, spec)


def _lacks_the_batch(parts: Sequence[object], examples: list[int], dim: int) -> bool:
    """Whether `dim` of these shards is not the batch. A single number, such as a loss, counts as one."""
    dense = [p for p in parts if isinstance(p, Tensor) and p.layout is torch.strided and not p.is_nested]
    if len(dense) < len(parts) or not all(-p.dim() <= dim < p.dim() and p.numel() > 1 for p in dense):
        return False
    sizes = {part.shape[dim] for part in dense}
    return len(sizes) == 1 and (len(set(examples)) > 1 or sizes.pop() % examples[0] != 0)


def _flatten(structure: object, name: str, dim: int) -> tuple[list[Any], Spec]:
    return flatten(structure, name, lambda obj: not isinstance(obj, Tensor) and bool(batching_of(obj, dim)))


def _batching(value: object, dim: int) -> Batching:
    batching = batching_of(value, dim)
    assert batching is not None  # the walk lists nothing else
    return batching


def _has_dim(tensor: Tensor, dim: int) -> bool:
    return not tensor.is_nested and -tensor.dim() <= dim < tensor.dim()


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and not value.dim()


def _chunk_lengths(size: int, chunks: int) -> list[int]:
    """As `torch.chunk` has them."""
    step = -(-size // chunks)
    return [min(step, size - start) for start in range(0, size, step)] if size else [0] * chunks


def _shard_count(lengths: dict[int, list[int]], spec: Spec, dim: int) -> int:
    """Return the number of shards. Raise unless each gets the same share of every value."""
    first = max(lengths, key=lambda index: sum(lengths[index]))
    reference = lengths[first]
    for index, parts in lengths.items():
        shares = [part * sum(reference) for part in parts], [part * sum(parts) for part in reference]
        if shares[0] != shares[1] and any(parts):
            raise StructureError(
                f"Dimension {dim} splits {spec.paths[first]} into shards of {reference} and "
                f"{spec.paths[index]} into shards of {parts}. Give every tensor the same batch size."
            )
    return len(reference)


def _split(value: object, lengths: list[int] | None, dim: int) -> Iterable[object]:
    return itertools.repeat(value) if lengths is None else _batching(value, dim).split(value, lengths, dim)


def _join(parts: list[Any], dim: int) -> object:
    if isinstance(parts[0], Tensor) and len({(part.dtype, part.dim()) for part in parts}) > 1:
        raise ValueError("they differ in type or in rank")
    return torch.stack(parts) if _is_scalar(parts[0]) else _batching(parts[0], dim).join(parts, dim)


def _moved(value: Any, device: Device, *, copy: bool) -> object:
    """With `copy`, a shard that stays on its device can be written to, like one that has left it."""
    moved = value.to(torch.device("cpu" if device == -1 else device))  # other numbers are accelerators
    return moved.clone() if copy and moved is value and hasattr(value, "clone") else moved


def _refuse_stale_parts(spec: Spec, values: list[Any], dim: int, action: str, sizes: set[int]) -> None:
    """Raise if a part that is passed on unchanged holds the batch or its size."""
    shapes = [value.shape for value in values if isinstance(value, Tensor) and _has_dim(value, dim)]
    # A dict of inputs may well carry the size of the whole batch on purpose, to scale a loss.
    for path, value in remembered_sizes(spec, shapes, dim, in_mappings=action == "joining"):
        raise StructureError(
            f"{path} is {value!r}, which is the size of the batch and would be wrong after {action} it. Pass "
            "the tensors alone, or call fxstruct.register for the type with an unflatten that works it out."
        )
    sizes = sizes | {shape[dim] for shape in shapes}
    for row, leaf in spec.opaque().items():
        for tensor in () if isinstance(leaf, nn.Module) else hidden_tensors(leaf):
            is_data = _has_dim(tensor, dim) and not isinstance(tensor, nn.Parameter)
            if is_data and (not sizes or tensor.shape[dim] in sizes):
                raise StructureError(
                    f"{spec.row_paths[row]} is a {type(leaf).__name__} that captures a tensor of the batch's "
                    f"size, which {action} cannot reach. Use a method, a functools.partial or a plain class."
                )


@contextlib.contextmanager
def _named_failure(
    spec: Spec, index: int, problem: str, prefix: str = "", parts: Sequence[object] = ()
) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        dense = (part for part in parts if isinstance(part, Tensor) and not part.is_nested)
        shapes = ", ".join(f"{part.dtype}{list(part.shape)}" for part in dense)
        reason = f"they are {shapes}" if shapes else str(error).partition("\n")[0].partition(". ")[0]
        raise StructureError(f"{prefix}{spec.paths[index]} {problem}: {reason}.") from error


class DataParallel(nn.DataParallel[nn.Module]):
    """`torch.nn.DataParallel` for inputs and outputs of any structure.

        output = fxstruct.DataParallel(model, device_ids=[0, 1])(batch)

    Args:
        module: What each device runs. Only the first shard updates its buffers.
        device_ids: By default every GPU. With `["cpu", "cpu"]` the shards run in turn, for tests.
        output_device: Where a call's gathered output goes. By default the first device.
        dim: The dimension that is split and joined.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        on_cpu = all(device in ("cpu", -1, torch.device("cpu")) for device in device_ids or ())
        if device_ids and on_cpu:
            nn.Module.__init__(self)
            self.module, self.device_ids, self.dim = module, [], dim
        else:
            super().__init__(module, device_ids, output_device, dim)  # type: ignore[arg-type]
        self._cpu_shards = len(device_ids or ()) if on_cpu else 0

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._cpu_shards:
            return super().forward(*inputs, **kwargs)
        shards, examples = _scatter((inputs, kwargs), ["cpu"] * self._cpu_shards, self.dim)
        buffers = [{name: buffer.clone() for name, buffer in self.module.named_buffers()} for _ in shards[1:]]
        outputs = [self.module(*shards[0][0], **shards[0][1])]
        for own, shard in zip(buffers, shards[1:], strict=True):
            outputs.append(torch.func.functional_call(self.module, own, *shard))
        return _gather(outputs, "cpu", self.dim, examples)

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]
    ) -> Any:
        shards, context.shard_sizes = _scatter((inputs, kwargs or {}), device_ids, self.dim)
        return tuple(zip(*shards, strict=True))

    def gather(self, outputs: Any, output_device: Any) -> Any:
        examples, context.shard_sizes = context.shard_sizes or [], None
        return _gather(outputs, output_device, self.dim, examples if len(examples) == len(outputs) else [])
