"""A quick, seeded part of each search for differences between deferred and real tensors."""

from unittest import mock

import torch

from fxstruct._tape import memory
from tests.deferred import programs, sweep


def test_generated_programs_cannot_tell_a_deferred_tensor_from_a_real_one():
    counts, failed = programs.explore(range(500))
    assert not failed
    assert counts["same"] > 300 and counts["refused"] < 25, counts


def test_overridable_functions_take_a_deferred_tensor_in_each_position():
    outcomes = sweep.sweep(list(sweep.overridable())[::40])
    assert not sweep.failures(outcomes)
    assert outcomes["same"].total() > 100


def test_a_function_that_reads_an_operands_strides_sees_the_real_ones():
    outcomes = sweep.sweep([("slice_inverse", lambda: sweep.guessed_calls(torch.slice_inverse))])
    assert outcomes["same"] and not sweep.failures(outcomes)


@mock.patch.multiple(memory, COPIED_BYTES=0, COPIED_VECTOR_BYTES=0)  # as for a large weight
def test_a_weight_that_is_replaced_in_inference_mode_before_backward_gets_its_gradient():
    program = [("narrow", "", 0, 0)], [("swap weight", "inference", 0, 0)], False, False
    (plain, expected), (run, error) = programs.observe(program, False), programs.observe(program, True)
    assert expected is None and error is None
    assert run.deferred and all(map(programs.same, plain.seen, run.seen))
