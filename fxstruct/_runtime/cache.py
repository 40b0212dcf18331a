"""Plans and rates on disk, in torch's cache folder, so that a restart does not search again.

The cache is disposable. An entry is written atomically, and is ignored unless its checksum, which covers
its key, is right. Each key covers fxstruct's source.
"""

import contextlib
import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

from fxstruct import passes
from fxstruct._compat import torch_inductor
from fxstruct._planner import search
from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.graph import StepGraph

_PACKAGE, _PASSES = Path(__file__).parents[1], Path(passes.__file__).parent  # apart, in a checkout


def planned(graph: StepGraph, budget: int | None, machine: Machine) -> MemoryPlan:
    """`search.plan`, which is pure, remembered by its arguments."""
    key = graph, budget, machine
    found: MemoryPlan | None = load(key)
    if found is None:
        store(key, found := search.plan(graph, budget, machine))
    return found


@functools.cache
def source_digest() -> str:
    paths = sorted({*_PACKAGE.rglob("*.py"), *_PASSES.glob("*.py")}, key=lambda path: path.parts[-2:])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def load(key: object) -> Any:
    """What was stored under a key with the same `repr`, or None."""
    with contextlib.suppress(OSError):
        if path := _path(key):
            content = path.read_bytes()
            checksum, payload = content[:32], content[32:]
            return pickle.loads(payload) if checksum == _checksum(path, payload) else None
    return None


def store(key: object, value: object) -> None:
    with contextlib.suppress(OSError):
        if path := _path(key):
            payload = pickle.dumps(value)
            torch_inductor.write_atomic(str(path), _checksum(path, payload) + payload, make_dirs=True)


def _path(key: object) -> Path | None:
    folder = torch_inductor.cache_folder()
    return folder and folder / "fxstruct" / hashlib.sha256(repr((source_digest(), key)).encode()).hexdigest()


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()
