"""Keeps a script's tiny model from finishing its job before a lost replica is back."""

import time

from torchtitan_monarch.adapters.pytorch import launched
from torchtitan_monarch.observe.events import read_events

_LEAVING = ("replica_failed", "replica_excused")
_num_short_steps = 0


def wait_for_replacements():
    """Call this once in a step. It waits until each replacement is built, and then steps ever more slowly."""
    global _num_short_steps
    job = launched.current()
    if job is None or job.context.link.member is None:  # In the warm-up there is no slot yet.
        return
    link = job.context.link
    while True:
        unbuilt, away = set(), set()
        for event in read_events(job.checkpointing.run_dir):
            if event["event"] in _LEAVING:
                away.add(event["replica"])
            if event["event"] == "replica_failed":
                unbuilt.add(event["replica"])
            elif event["event"] == "replica_ready":
                unbuilt.discard(event["replica"])
            elif event["event"] in ("replica_rejoined", "restored"):
                away.discard(event["replica"])
        away.discard(link.member.slot)
        _num_short_steps = _num_short_steps + 1 if away else 0
        if not away:
            return
        link.report_activity("wait", 0)
        time.sleep(0.1 * min(_num_short_steps, 20))
        if not unbuilt & away:
            return
        _num_short_steps = 0
