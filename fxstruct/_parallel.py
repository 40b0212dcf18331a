"""Splitting any structure across devices, and joining the shards again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._errors import OptionError, StructureError
from fxstruct._structure import flatten, unflatten
from fxstruct._structure.compare import first_difference

Device = int | str | torch.device


def _device(device: Device) -> torch.device:
    """As in `torch.nn.parallel`, a number is an accelerator's index and -1 is the CPU."""
    return torch.device("cpu" if device == -1 else device)


def _is_tensor_like(value: Any) -> bool:
    """A TensorDict has a batch size of its own, which only its own methods keep right."""
    return hasattr(type(value), "__torch_function__") and hasattr(value, "batch_size")


def scatter(inputs: Any, devices: Sequence[Device], dim: int = 0) -> list[Any]:
    """Split every tensor in `inputs` along `dim`, and return one structure for each device.

    Zero-dimensional tensors and all other leaves go to every shard. As with `torch.chunk`, a short
    batch makes fewer shards than there are devices. Gradients flow back.
    """
    if not devices:
        raise OptionError("scatter needs at least one device.")
    tensors, spec = flatten(inputs, "inputs", _is_tensor_like)
    chunks = {}
    for index, (tensor, path) in enumerate(zip(tensors, spec.paths, strict=True)):
        if tensor.dim() and not -tensor.dim() <= dim < tensor.dim():
            raise StructureError(
                f"{path} has shape {list(tensor.shape)}, and so no dimension {dim} to split."
            )
        if tensor.dim():
            chunks[index] = tensor.chunk(len(devices), dim)
    counts = {len(parts): spec.paths[index] for index, parts in chunks.items()}
    if len(counts) > 1:
        sizes = " and ".join(f"{path} into {count}" for count, path in counts.items())
        raise StructureError(f"Dimension {dim} splits {sizes} shards. Give every tensor the same batch size.")
    return [
        unflatten(
            [(chunks[i][shard] if i in chunks else t).to(_device(device)) for i, t in enumerate(tensors)],
            spec,
        )
        for shard, device in enumerate(devices[: min(counts, default=len(devices))])
    ]


def gather(outputs: Sequence[Any], device: Device, dim: int = 0) -> Any:
    """Join like structures into one on `device`, concatenating their tensors along `dim`.

    Zero-dimensional tensors are stacked. Other leaves must be equal, and are kept once. Gradients flow back.
    """
    shards = [flatten(output, "output", _is_tensor_like) for output in outputs]
    if not shards:
        raise OptionError("gather needs at least one shard.")
    spec = shards[0][1]
    for index, (_, other) in enumerate(shards[1:], 1):
        if difference := first_difference(spec, other, "output"):
            raise StructureError(
                f"Shards 0 and {index} disagree: {difference}. Return what varies between shards as a tensor."
            )
    joined = []
    for path, *parts in zip(spec.paths, *(tensors for tensors, _ in shards), strict=True):
        parts = [part.to(_device(device)) for part in parts]
        shapes = ", ".join(f"{getattr(part, 'dtype', '')}{list(part.shape)}" for part in parts)
        problem = StructureError(
            f"The shards of {path} cannot be joined along dimension {dim}: they are {shapes}."
        )
        if isinstance(parts[0], Tensor) and len({(part.dtype, part.dim()) for part in parts}) > 1:
            raise problem
        try:
            joined.append(torch.cat(parts, dim) if parts[0].dim() else torch.stack(parts))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise problem from error
    return unflatten(joined, spec)


class DataParallel(nn.DataParallel[nn.Module]):
    """`torch.nn.DataParallel` for inputs and outputs of any structure.

    With `device_ids=["cpu", "cpu"]` the shards run one after another, so that code can be tested
    without a GPU. As on GPUs, only the first shard updates the buffers.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        on_cpu = bool(device_ids) and all(
            device in ("cpu", -1, torch.device("cpu")) for device in device_ids or ()
        )
        if on_cpu:
            nn.Module.__init__(self)
            self.module, self.device_ids, self.dim = module, [], dim
        else:
            super().__init__(module, device_ids, output_device, dim)  # type: ignore[arg-type]
        self._cpu_shards = len(device_ids or ()) if on_cpu else 0

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._cpu_shards:
            return super().forward(*inputs, **kwargs)
        shards = scatter((inputs, kwargs), ["cpu"] * self._cpu_shards, self.dim)
        buffers = [{name: buffer.clone() for name, buffer in self.module.named_buffers()} for _ in shards[1:]]
        outputs = [self.module(*shards[0][0], **shards[0][1])]
        outputs += (
            torch.func.functional_call(self.module, own, *shard)
            for own, shard in zip(buffers, shards[1:], strict=True)
        )
        return gather(outputs, "cpu", self.dim)

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]
    ) -> Any:
        return tuple(zip(*scatter((inputs, kwargs or {}), device_ids, self.dim), strict=True))

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return gather(outputs, output_device, self.dim)
