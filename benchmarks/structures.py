"""How the time at each boundary grows with the number of objects, shared or not.

    python -m benchmarks.structures [--objects 500]

Prints processor time for that many objects and for ten times as many, and the ratio. The collector is
paused while a run is timed: its cost depends on everything else in the process.
"""

import argparse
import gc
import itertools
import time
import types

import torch
from torch import nn

import fxstruct
from fxstruct._structure import flatten, unflatten


def _states(count):
    return [types.SimpleNamespace(state=torch.ones(2, 2, requires_grad=True)) for _ in range(count)]


def separate(count):
    return _states(count)


def chained(count):
    """As deep as it is long."""
    objects = _states(count)
    for first, second in itertools.pairwise(objects):
        first.next = second
    return objects[:1]


def shared(count):
    """Each object holds the next twice, so the number of paths doubles with each."""
    objects = _states(count)
    for first, second in itertools.pairwise(objects):
        first.left = first.right = second
    return objects[:1]


def cyclic(count):
    objects = _states(count)
    for index, each in enumerate(objects):
        each.peers = [objects[(index + step) % count] for step in (-1, 1, 7)]
    return objects


class Identity(fxstruct.Function):
    @staticmethod
    def forward(ctx, objects):
        return objects

    @staticmethod
    def backward(ctx, gradient):
        return (gradient,)


class First(nn.Module):
    def forward(self, objects):
        return objects[0].state.sin(), objects


BOUNDARIES = {
    "flatten and unflatten": lambda objects: unflatten(*flatten(objects)),
    "Function, with backward": lambda objects: Identity.apply(objects)[0].state.sum().backward(),
    "scatter and gather": lambda objects: fxstruct.gather(fxstruct.scatter(objects, ["cpu", "cpu"]), "cpu"),
    "transform, and one call": lambda objects: fxstruct.transform(First(), (objects,))(objects),
    "verify": lambda objects: fxstruct.verify(fxstruct.region(First()), (objects,)),
}


def seconds(run, objects, rounds):
    times = []
    for _ in range(rounds):
        gc.disable()
        start = time.process_time()
        run(objects)
        times.append(time.process_time() - start)
        gc.enable()
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shapes = (separate, chained, shared, cyclic)
    print(
        f"| ms for {options.objects:,} and {10 * options.objects:,} objects |",
        *(f"{s.__name__} |" for s in shapes),
    )
    print("|---" * (len(shapes) + 1) + "|")
    for name, run in BOUNDARIES.items():
        cells = []
        for shape in shapes:
            few, many = (seconds(run, shape(n * options.objects), options.rounds) for n in (1, 10))
            cells.append(f"{1e3 * few:.0f}, {1e3 * many:.0f} ({many / few:.1f}x)")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
