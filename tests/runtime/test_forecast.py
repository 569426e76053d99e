"""Corrections of an estimate, on a clock that the test sets."""

import pytest

from ggufkit.runtime.forecast import Forecast
from ggufkit.runtime.progress import Reporter

TASKS = [("Measuring", 600), ("Running GPTQ", 1200), ("Running GPTQ", 1200)]


def notes_of(*runs):
    """Each run is a task, the steps of its hundred that were done before, and the seconds of each other."""
    now, notes, reporter = [0.0], [], Reporter()
    with reporter.watched_by(Forecast(TASKS, notes.append, lambda: now[0]).see):
        for name, before, seconds in runs:
            (advance := reporter.task(name, 100))(before)
            for _ in range(100 - before):
                now[0] += seconds
                advance(1)
    return notes


def test_a_good_estimate_is_left_alone():
    assert notes_of(("Measuring it", 0, 6.3), ("Other", 0, 0.01), *[("Running GPTQ", 0, 12)] * 2) == []


@pytest.mark.parametrize(("pace", "left"), [(3, "2.5 h"), (0.5, "24 min")])
def test_a_wrong_one_is_corrected_once(pace, left):
    notes = notes_of(("Measuring", 0, 6 * pace), *[("Running GPTQ", 0, 12 * pace)] * 2)
    assert notes == [f"At the pace so far, {left} of work is left."]


def test_what_an_interrupted_run_did_is_not_taken_for_speed():
    notes = notes_of(("Running GPTQ", 50, 12), ("Running GPTQ", 0, 12))
    assert notes == ["At the pace so far, 29 min of work is left."]
