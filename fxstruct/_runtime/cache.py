"""The planner's results on disk, in torch's cache folder, so that a restart does not search again.

The cache is disposable. An entry is written atomically, and is ignored unless its checksum, which covers
its key, is right. Each key covers fxstruct's source.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path

from fxstruct import passes
from fxstruct._compat import torch_inductor
from fxstruct._planner import search
from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.graph import StepGraph, TileOption

_PACKAGE, _PASSES = Path(__file__).parents[1], Path(passes.__file__).parent  # apart, in a checkout


def planned(
    graph: StepGraph, budget: int | None, machine: Machine, tilings: Sequence[TileOption]
) -> MemoryPlan:
    """`search.plan`, which is pure, remembered by its arguments."""
    if (folder := torch_inductor.cache_folder()) is None:
        return search.plan(graph, budget, machine, tilings)
    key = hashlib.sha256(repr((source_digest(), graph, budget, machine, tilings)).encode()).hexdigest()
    if (found := _load(path := folder / "fxstruct" / key)) is None:
        _store(path, found := search.plan(graph, budget, machine, tilings))
    return found


@functools.cache
def source_digest() -> str:
    paths = sorted({*_PACKAGE.rglob("*.py"), *_PASSES.glob("*.py")}, key=lambda path: path.parts[-2:])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _load(path: Path) -> MemoryPlan | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    return pickle.loads(payload) if checksum == _checksum(path, payload) else None


def _store(path: Path, found: MemoryPlan) -> None:
    payload = pickle.dumps(found)
    with contextlib.suppress(OSError):
        torch_inductor.write_atomic(str(path), _checksum(path, payload) + payload, make_dirs=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()
