import pytest

from tests import habits
from tests.programs import check, explore


@pytest.mark.parametrize(
    ("entry", "count"),
    [
        ("region", 120),
        ("offload", 40),
        ("limit", 24),
        ("limit over regions", 20),
        ("deferred", 30),
        ("transform", 40),
        ("eager", 10),
        ("inductor", 2),
    ],
)
def test_generated_programs_match_the_plain_model(entry, count):
    """Under `limit`, a program counts only if the budget also lowered the allocator's peak."""
    outcomes = explore(count, entry)
    assert outcomes["same"] >= 0.75 * count, outcomes


def test_a_fused_kernel_reads_a_buffer_after_it_is_written_in_place():
    writes = (("softmax", 0, 1), ("write through view", 0, 2), ("queue", 0, 2)), "tuple", False
    reads = (("linear", 0, 2), ("linear", 1, 0)), "tuple", True
    both = ((writes, 1, 0), (reads, 0, 1), ("linear", 2, 0)), "tuple", False
    assert check(((("sort", 2, 4), (both, 0, 0)), "named", True), "inductor", None) == "same"


@pytest.mark.parametrize("entry", habits.ENTRIES)
def test_programs_with_ordinary_habits_match_the_plain_model(entry):
    count = 4 if entry == "tiled blocks" else 25
    assert {habits.check(seed, entry) for seed in range(count)} == {"same"}


def test_a_teacher_in_a_tiled_block_may_be_updated_before_backward():
    assert habits.check(9590) == "same"
