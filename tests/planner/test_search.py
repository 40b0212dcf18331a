"""Plans, on made-up graphs."""

import itertools
import random

import pytest

from fxstruct._planner import min_cut, search
from fxstruct._planner.actions import Machine, Offload, Prefetch, Wait
from fxstruct._planner.graph import Op, StepGraph, Tape
from fxstruct._planner.min_cut import SegmentBuffer, SegmentGraph, SegmentOp
from fxstruct._planner.search import plan

MIB = 2**20


def stack(blocks, backward=True):
    """Each block is a dear product, a cheap activation and a product that narrows. Backward reads all."""
    ops, sizes = [Op((), (0,))], [MIB]
    for _ in range(blocks):
        for cost, size in ((1.0, 4), (0.01, 4), (1.0, 1)):
            ops.append(Op((len(sizes) - 1,), (len(sizes),), cost, True))
            sizes.append(size * MIB)
    boundary = len(ops)
    ops.append(Op((), ()))
    ops += [Op(op.reads, (), op.cost) for op in ops[boundary - 1 : 0 : -1] if backward]
    boundaries = [frozenset({3 * block}) for block in range(1, blocks + 1)]
    tape = Tape(range(1, boundary, 3), boundaries, {}, frozenset(), frozenset(), frozenset())
    return StepGraph(ops, sizes, boundary, tape)


def carried_out(graph, found):
    """The peak of the plan's actions, run one at a time. It fails if one reads what is not there."""
    actions = list(found.schedule)
    for step, transfer in reversed(found.transfers):
        actions.insert(step, transfer)
    present, leaving, arriving, peak = set(), set(), set(), 0

    def is_wanted(buffer, position):
        for action in actions[position:]:
            if isinstance(action, int) and buffer in graph.ops[action].reads + graph.ops[action].writes:
                return buffer in graph.ops[action].reads
        return False

    for position, action in enumerate(actions, 1):
        match action:
            case int(op):
                assert present.issuperset(graph.ops[op].reads)
                present.update(graph.ops[op].writes)
                peak = max(peak, graph.ops[op].workspace + sum(graph.sizes[b] for b in present | arriving))
                present = {buffer for buffer in present if is_wanted(buffer, position)}
            case Offload(buffer):
                assert buffer in present
                leaving.add(buffer)
            case Prefetch(buffer):
                assert buffer not in present
                arriving.add(buffer)
            case Wait(buffer) if buffer in arriving:
                arriving.remove(buffer)
                present.add(buffer)
            case Wait(buffer):
                leaving.remove(buffer)
                present.remove(buffer)
    assert not leaving and not arriving
    return peak


@pytest.mark.parametrize("host", [0, 20, 1000])
def test_the_actions_take_what_the_plan_says_and_more_room_is_never_slower(host):
    graph, machine, seconds = stack(8), Machine(link=3 * MIB, host_bytes=host * MIB), []
    for budget in range(13 * MIB, 80 * MIB, 6 * MIB):
        found = plan(graph, budget, machine)
        assert carried_out(graph, found) == found.peak <= budget and found.host_bytes <= host * MIB
        seconds.append(round(found.seconds, 9))
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > seconds[-1] == 0


def test_the_cheap_results_are_recomputed_first():
    assert plan(stack(8), 45 * MIB, Machine()).seconds <= 8 * 0.01 + 1e-9


def test_a_fast_link_replaces_recomputation_and_a_slow_one_costs_nothing():
    alone, slow, fast = (
        plan(stack(8), 20 * MIB, Machine(link=rate * MIB, host_bytes=host))
        for rate, host in ((1, 0), (0.001, 2**30), (1000, 2**30))
    )
    assert fast.seconds < 0.02 * alone.seconds and slow.seconds <= alone.seconds
    assert fast.transfers and not plan(stack(8), 80 * MIB, Machine(link=MIB, host_bytes=2**30)).transfers


def test_a_step_may_have_no_backward():
    found = plan(stack(4, backward=False), 9 * MIB, Machine())
    assert (found.peak, found.seconds) == (8 * MIB, 0)


def test_like_blocks_are_solved_once_and_few_plans_are_evaluated(monkeypatch):
    calls = []
    for name in ("trades", "evaluate"):
        real = getattr(search, name)
        monkeypatch.setattr(search, name, lambda *a, real=real, name=name: calls.append(name) or real(*a))
    assert plan(stack(500), 1500 * MIB, Machine()).peak <= 1500 * MIB
    assert calls.count("trades") <= 3 and calls.count("evaluate") <= 30


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all_choices(seed):
    draw = random.Random(seed)
    ops = [
        SegmentOp(
            draw.choice([None, *range(1, 9)]), tuple(draw.sample(range(n), min(n, draw.randint(1, 2)))), ()
        )
        for n in range(9)
    ]
    buffers = [SegmentBuffer(draw.randint(1, 9), n, draw.random() < 0.5) for n in range(9)]
    segment, time, size = SegmentGraph(tuple(ops), tuple(buffers)), draw.randint(1, 4), draw.randint(1, 4)
    repeatable = [n for n, op in enumerate(ops) if op.cost]
    choices = (frozenset(c) for count in range(10) for c in itertools.combinations(repeatable, count))

    def price(trade):
        return trade.cost * size + trade.stored_bytes * time

    assert price(min_cut._cheapest(segment, time, size)) == min(
        price(min_cut._trade(segment, c)) for c in choices
    )
