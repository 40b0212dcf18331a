"""The planner's search, on problems with no torch in them."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxstruct._planner import solver
from fxstruct._planner.checkpoints import checkpointed, interior
from fxstruct._planner.graph import Lifetimes, Op, StepGraph

optimize, sparse = pytest.importorskip("scipy.optimize"), pytest.importorskip("scipy.sparse")


def network(length, rng, block=3):
    """A chain with skips. Backward reads the forward buffers in reverse, and passes a gradient along."""
    forward = []
    for index in range(length):
        reads = {index - 1, rng.randrange(index)} if index and rng.random() < 0.3 else {index - 1} - {-1}
        forward.append(Op(tuple(sorted(reads)), (index,), rng.randint(1, 9), rng.random() < 0.9))
    backward = [
        Op((length + step, *forward[index].reads), (length + step + 1,), 1.0)
        for step, index in enumerate(reversed(range(length)))
    ]
    ops = [*forward, Op((length - 1,), ()), Op((), (length,)), *backward, Op((2 * length,), ())]
    sizes = [rng.randint(1, 9) * 100 for _ in range(length)] + [100] * (length + 1)
    return StepGraph(ops, sizes, length, segmentations=[[None] * length, [i // block for i in range(length)]])


def peak(graph, schedule):
    """By brute force, without the code under test."""

    def is_live(buffer, step):
        for index in schedule[step:]:
            if buffer in graph.ops[index].writes:
                return False
            if buffer in graph.ops[index].reads:
                return True
        return False

    return max(
        sum(size for b, size in enumerate(graph.sizes) if b in graph.ops[index].writes or is_live(b, step))
        for step, index in enumerate(schedule)
    )


networks = st.builds(network, st.integers(2, 24), st.randoms(use_true_random=False))
quick = settings(max_examples=120, deadline=None, derandomize=True)


@quick
@given(networks, st.floats(0, 1))
def test_schedules_are_valid_and_fit_whenever_the_lowest_does(graph, share):
    plain = list(range(len(graph.ops)))
    lowest = peak(graph, solver.lowest(graph))
    limit = int(lowest + share * (peak(graph, plain) - lowest))
    schedule = solver.cheapest(graph, limit)
    assert list(dict.fromkeys(schedule)) == plain
    assert all(graph.ops[index].recomputable for index in plain if schedule.count(index) > 1)
    assert Lifetimes(graph, schedule).peak == peak(graph, schedule) <= limit
    assert schedule == solver.cheapest(graph, limit)


@quick
@given(networks)
def test_never_worse_than_keeping_everything_or_checkpointing_blocks(graph):
    for peer in (list(range(len(graph.ops))), checkpointed(graph, graph.segmentations[1])):
        schedule = solver.cheapest(graph, peak(graph, peer))
        assert peak(graph, schedule) <= peak(graph, peer)
        assert graph.extra_cost(schedule) <= graph.extra_cost(peer)


@quick
@given(networks, st.integers(0, 20_000))
def test_no_budget_keeps_the_inside_of_a_region(graph, limit):
    regions = graph.segmentations[1]
    graph = dataclasses.replace(
        graph, must_recompute=frozenset(interior(graph, regions)), segmentations=[regions]
    )
    lives = Lifetimes(graph, solver.cheapest(graph, limit))
    assert all(lives.death[lives.copies[buffer][0]] <= graph.boundary for buffer in graph.must_recompute)


def optimum(graph, limit):
    """The least extra cost, by an integer program in the manner of Checkmate (Jain et al., 2020).

    Before each backward operator, any forward operators may run again in their order. `run` says which
    do, and `live` which buffers hold memory at each slot.
    """
    boundary, ops = graph.boundary, graph.ops
    slots = [(index, False) for index in range(boundary + 2)]
    for index in range(boundary + 2, len(ops)):
        slots += [*((repeat, True) for repeat in range(boundary) if ops[repeat].recomputable), (index, False)]
    count, buffers = len(slots), len(graph.sizes)

    def live(slot, buffer):
        return count + slot * buffers + buffer

    rows = []
    for slot, (index, _) in enumerate(slots):
        rows.append(({live(slot, b): size for b, size in enumerate(graph.sizes)}, limit))
        rows += [({slot: 1, live(slot, b): -1}, 0) for b in (*ops[index].reads, *ops[index].writes)]
        for b in range(buffers):
            sources = ({live(slot - 1, b): -1} if slot else {}) | (
                {slot: -1} if b in ops[index].writes else {}
            )
            rows.append(({live(slot, b): 1, **sources}, 0))
    matrix = sparse.lil_array((len(rows), count * (buffers + 1)))
    for row, (terms, _) in enumerate(rows):
        matrix[row, list(terms)] = list(terms.values())
    padding = [0] * (count * buffers)
    result = optimize.milp(
        [ops[index].cost * optional for index, optional in slots] + padding,
        constraints=optimize.LinearConstraint(matrix.tocsr(), ub=[bound for _, bound in rows]),
        integrality=np.ones(matrix.shape[1]),
        bounds=optimize.Bounds([not optional for _, optional in slots] + padding, 1),
    )
    return result.fun if result.success else None


def test_close_to_the_exact_optimum_on_small_graphs():
    found, best = [], []
    for seed, share in itertools.product(range(12), (0.85, 0.65)):
        graph = network(7, random.Random(seed))
        limit = int(share * peak(graph, list(range(len(graph.ops)))))
        schedule, exact = solver.cheapest(graph, limit), optimum(graph, limit)
        if exact is None:
            assert peak(graph, schedule) > limit
            continue
        assert peak(graph, schedule) <= limit
        found.append(graph.extra_cost(schedule))
        best.append(exact)
        assert found[-1] >= exact - 1e-6
    assert len(best) >= 10
    assert sum(found) <= 1.1 * sum(best)


@pytest.mark.parametrize("length", [64, 256])
def test_the_lowest_peak_of_a_chain_grows_like_a_root(length):
    forward = [Op((i - 1,) if i else (), (i,), 1.0, True) for i in range(length)]
    backward = [Op((i,), (), 2.0) for i in reversed(range(length))]
    graph = StepGraph([*forward, Op((), ()), Op((), ()), *backward], [100] * length, length)
    assert Lifetimes(graph, solver.lowest(graph)).peak <= 100 * 2 * length**0.5
