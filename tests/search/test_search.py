"""The planner's search, on problems with no torch in them."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxstruct._search import solver
from fxstruct._search.problem import Lifetimes, Op, Problem
from fxstruct._search.segments import checkpointed, interior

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
    return Problem(ops, sizes, length, segmentations=[[None] * length, [i // block for i in range(length)]])


def peak(problem, schedule):
    """By brute force, without the code under test."""

    def is_live(buffer, step):
        for index in schedule[step:]:
            if buffer in problem.ops[index].writes:
                return False
            if buffer in problem.ops[index].reads:
                return True
        return False

    return max(
        sum(
            size for b, size in enumerate(problem.sizes) if b in problem.ops[index].writes or is_live(b, step)
        )
        for step, index in enumerate(schedule)
    )


networks = st.builds(network, st.integers(2, 24), st.randoms(use_true_random=False))
quick = settings(max_examples=120, deadline=None, derandomize=True)


@quick
@given(networks, st.floats(0, 1))
def test_schedules_are_valid_and_fit_whenever_the_lowest_does(problem, share):
    plain = list(range(len(problem.ops)))
    lowest = peak(problem, solver.lowest(problem))
    limit = int(lowest + share * (peak(problem, plain) - lowest))
    schedule = solver.cheapest(problem, limit)
    assert list(dict.fromkeys(schedule)) == plain
    assert all(problem.ops[index].recomputable for index in plain if schedule.count(index) > 1)
    assert Lifetimes(problem, schedule).peak == peak(problem, schedule) <= limit
    assert schedule == solver.cheapest(problem, limit)


@quick
@given(networks)
def test_never_worse_than_keeping_everything_or_checkpointing_blocks(problem):
    for peer in (list(range(len(problem.ops))), checkpointed(problem, problem.segmentations[1])):
        schedule = solver.cheapest(problem, peak(problem, peer))
        assert peak(problem, schedule) <= peak(problem, peer)
        assert problem.extra_cost(schedule) <= problem.extra_cost(peer)


@quick
@given(networks, st.integers(0, 20_000))
def test_no_budget_keeps_the_inside_of_a_region(problem, limit):
    regions = problem.segmentations[1]
    problem = dataclasses.replace(
        problem, must_recompute=frozenset(interior(problem, regions)), segmentations=[regions]
    )
    lives = Lifetimes(problem, solver.cheapest(problem, limit))
    assert all(lives.death[lives.copies[buffer][0]] <= problem.boundary for buffer in problem.must_recompute)


def optimum(problem, limit):
    """The least extra cost, by an integer program in the manner of Checkmate (Jain et al., 2020).

    Before each backward operator, any forward operators may run again in their order. `run` says which
    do, and `live` which buffers hold memory at each slot.
    """
    boundary, ops = problem.boundary, problem.ops
    slots = [(index, False) for index in range(boundary + 2)]
    for index in range(boundary + 2, len(ops)):
        slots += [*((repeat, True) for repeat in range(boundary) if ops[repeat].recomputable), (index, False)]
    count, buffers = len(slots), len(problem.sizes)

    def live(slot, buffer):
        return count + slot * buffers + buffer

    rows = []
    for slot, (index, _) in enumerate(slots):
        rows.append(({live(slot, b): size for b, size in enumerate(problem.sizes)}, limit))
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
        problem = network(7, random.Random(seed))
        limit = int(share * peak(problem, list(range(len(problem.ops)))))
        schedule, exact = solver.cheapest(problem, limit), optimum(problem, limit)
        if exact is None:
            assert peak(problem, schedule) > limit
            continue
        assert peak(problem, schedule) <= limit
        found.append(problem.extra_cost(schedule))
        best.append(exact)
        assert found[-1] >= exact - 1e-6
    assert len(best) >= 10
    assert sum(found) <= 1.1 * sum(best)


@pytest.mark.parametrize("length", [64, 256])
def test_the_lowest_peak_of_a_chain_grows_like_a_root(length):
    forward = [Op((i - 1,) if i else (), (i,), 1.0, True) for i in range(length)]
    backward = [Op((i,), (), 2.0) for i in reversed(range(length))]
    problem = Problem([*forward, Op((), ()), Op((), ()), *backward], [100] * length, length)
    assert Lifetimes(problem, solver.lowest(problem)).peak <= 100 * 2 * length**0.5
