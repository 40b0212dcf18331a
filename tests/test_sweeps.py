"""A fixed part of the sweeps. `make sweep` runs them whole."""

import pytest

from tests.sweeps import failures, sweep

pytest.importorskip("expecttest")  # torch's tables import it


@pytest.mark.parametrize(("entry", "every"), [("region", 8), ("limit", 20), ("backend", 200)])
def test_torchs_operators_and_modules_match_the_plain_model(entry, every):
    outcomes = sweep(entry, every, start=3, samples=1)
    assert not failures(outcomes)
    assert outcomes["same"].total() > 0.6 * sum(names.total() for names in outcomes.values())
