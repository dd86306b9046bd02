"""Seeded runs give the figures that the first release gave, within what another processor changes."""

import pytest
from promises import commands, seeded_runs

RECORDED = commands.read_json(commands.HERE / "figures.json")


def _tolerance(run, figure):
    if run not in seeded_runs.IN_FLOAT32:
        return {"rel": 1e-5, "abs": 1e-8}
    if "accuracy" in figure:
        return {"abs": 0.03}  # one sample on the border may change sides
    return {"rel": 2e-2} if run == "learn" else {"rel": 5e-4, "abs": 1e-6}


@pytest.mark.parametrize("run", RECORDED)
def test_a_seeded_run_gives_the_recorded_figures(run):
    found = seeded_runs.RUNS[run]()
    expected = {name: pytest.approx(value, **_tolerance(run, name)) for name, value in RECORDED[run].items()}
    assert expected and {name: found.get(name) for name in expected} == expected
