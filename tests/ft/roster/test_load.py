"""A survivor with several replicas' rows must not look stuck or slow to the watchdog."""

from types import SimpleNamespace

import pytest

from torchtitan_monarch.ft.roster.link import rank


@pytest.mark.parametrize(("load", "so_far", "finished"), [(1.0, 8, 16), (8.0, 1, 2), (0.5, 8, 32)])
def test_pulses_give_the_time_of_a_usual_steps_worth(monkeypatch, load, so_far, finished):
    now = 100.0
    monkeypatch.setattr(rank, "time", SimpleNamespace(monotonic=lambda: now))
    link = rank.RankLink()
    pulses = []
    link.client = SimpleNamespace(send=pulses.append)
    link.report_activity("compute", 1)
    link.report_load(load)
    now += 8
    link._pulse()
    now += 8
    link.report_activity("wait", 1)
    link._pulse()
    assert pulses[-2].seconds == so_far
    assert pulses[-1].step_seconds == (finished,) and link.last_step_seconds == 16
