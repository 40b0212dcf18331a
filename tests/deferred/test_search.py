"""A quick, seeded part of each search for differences between deferred and real tensors."""

from tests.deferred import programs, sweep


def test_generated_programs_cannot_tell_a_deferred_tensor_from_a_real_one():
    counts, failed = programs.explore(range(500))
    assert not failed
    assert counts["same"] > 300 and counts["refused"] < 25, counts


def test_overridable_functions_take_a_deferred_tensor_in_each_position():
    outcomes = sweep.sweep(list(sweep.overridable())[::40])
    assert not sweep.failures(outcomes)
    assert outcomes["same"].total() > 100
