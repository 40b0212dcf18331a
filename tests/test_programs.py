import pytest

from tests.programs import explore


@pytest.mark.parametrize(
    ("entry", "count"),
    [
        ("region", 120),
        ("offload", 40),
        ("limit", 40),
        ("deferred", 30),
        ("transform", 40),
        ("eager", 10),
        ("inductor", 2),
    ],
)
def test_generated_programs_match_the_plain_model(entry, count):
    assert explore(count, entry)["same"] >= count / 2
