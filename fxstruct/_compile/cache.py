"""Decisions and plans on disk, in torch's cache folder.

The cache is disposable. An entry is written atomically, and is ignored unless its checksum, which covers
its key, is right. Each key covers fxstruct's source and torch's version.
"""

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, fx

from fxstruct import passes
from fxstruct._compat import torch_caches
from fxstruct._compile.graph import DynamoGraph
from fxstruct._errors import logger
from fxstruct._ir import cost
from fxstruct._ir.planning import Decision, Goal, TileScopes, decide
from fxstruct._ir.step import StepModel
from fxstruct._regions.label import calls_of
from fxstruct._report.progress import progress
from fxstruct._structure import subclass

_PACKAGE, _PASSES = Path(__file__).parents[1], Path(passes.__file__).parent  # apart, in a checkout


def decided(model: StepModel, goal: Goal, headroom: int = 0, scopes: TileScopes | None = None) -> Decision:
    """`decide`, which is pure, remembered by its graph."""
    graph, dims = model.graph(goal.dims), model.all_dims(goal.dims)
    facts = (graph, sorted(model.outputs), model.device.type, model.fuses, goal._replace(dims={}), headroom)
    key = key_of("decision", *facts, scopes)
    if not isinstance(decision := load(key), Decision):
        with progress("searching for a plan"):
            decision = decide(model, goal, headroom, scopes)
        store(key, decision)
    return decision._replace(dims=dims)


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr((source_digest(), torch.__version__, facts)).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    paths = {*_PACKAGE.rglob("*.py"), *_PASSES.glob("*.py")}
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(paths, key=lambda path: path.parts[-2:]))
    ).hexdigest()


def load(key: str | None) -> object:
    if key is None or (folder := torch_caches.folder()) is None:
        return None
    try:
        content = (folder / "fxstruct" / key).read_bytes()
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    return pickle.loads(payload) if checksum == _checksum(key, payload) else None


def store(key: str | None, value: object) -> None:
    if key is None or (folder := torch_caches.folder()) is None:
        return
    payload = pickle.dumps(value)
    try:
        path = str(folder / "fxstruct" / key)
        torch_caches.write_atomic(path, _checksum(key, payload) + payload, make_dirs=True)
    except OSError as error:
        logger.info("a plan was not cached: %s", error)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def module_key(graph: DynamoGraph, module: fx.GraphModule, goal: Goal, *facts: object) -> str | None:
    """The key of `module` on this graph's inputs, for a goal. None if a policy is the user's own code."""
    bodies = [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    policies = [_policy(body) for body in bodies]
    if None in policies:
        return None
    tensors = [part for fake in graph.fakes if isinstance(fake, Tensor) for part in subclass.innermost(fake)]
    devices = sorted({tensor.device for tensor in tensors}, key=str)
    return key_of(
        [(body.code, [node.meta.get("custom") for node in body.graph.nodes]) for body in bodies],
        [repr(inner) for inner in module.modules() if not isinstance(inner, fx.GraphModule)],
        policies,
        graph.shortened,
        [
            (type(fake).__qualname__, getattr(fake, "requires_grad", None) or _size(fake))
            for fake in graph.fakes
        ],
        [list(_layout(graph, tensor)) for tensor in tensors],
        goal._replace(dims={}),
        sorted(map(str, goal.dims.items())),
        [_machine(device) for device in devices],
        [torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()],
        torch_caches.settings(),
        facts,
    )


def _policy(body: fx.GraphModule) -> str | None:
    """What a region keeps, in words that mean the same in every process."""
    if (context_fn := torch_caches.policy_of(body)) is None:
        return ""
    region = calls_of(body)[-1].region if calls_of(body) else None
    if region is None or region.context_fn is not None or (region.kept_ops and region.kept_ops.predicates):
        return None
    context_fn.cache_hash = name = repr((region.kept_ops and sorted(region.kept_ops.names), region.offload))
    return name


def _size(value: object) -> str | None:
    return None if isinstance(value, Tensor) else str(value)


def _layout(graph: DynamoGraph, tensor: Tensor) -> Iterator[object]:
    yield from (tensor.dtype, tensor.device, tensor.layout)
    for size in (*tensor.shape, *(tensor.stride() if tensor.layout is torch.strided else ())):
        # The goal has the sizes that the inputs show. A plan takes any other at its first value.
        is_hidden = isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= graph.sources.keys()
        yield str(size), size.node.hint if isinstance(size, torch.SymInt) and is_hidden else None


def _machine(device: torch.device) -> list[object]:
    """What costs, scratch memory and the choice of kernels depend on."""
    autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    cuda = torch.backends.cuda
    attention: list[Callable[[], bool]] = [
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.cudnn_sdp_enabled,
    ]
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return [
        torch.cuda.get_device_name(device) if is_gpu else torch.get_num_threads(),
        cost.rates_for(device),
        autocast and torch.get_autocast_dtype(device.type),
        [is_enabled() for is_enabled in attention],
    ]
