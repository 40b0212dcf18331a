import pytest

from tests.programs import explore


@pytest.mark.parametrize(
    ("entry", "count"), [("region", 150), ("transform", 60), ("eager", 15), ("inductor", 2)]
)
def test_generated_programs_match_the_plain_model(entry, count):
    assert explore(count, entry)["same"] >= count / 2
