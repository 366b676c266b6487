"""What memory copies promise a lone replica: few steps lost, no needless trip to disk, and the same bits."""

import itertools
import shutil
from typing import NamedTuple

from jobs import assert_same_weights

MAX_LOST_STEPS = 5
# A partner may lack the newest copy, and a corrupt copy gives way to the one before.
MAX_LOST_STEPS_WITH_A_COPY = 2 * MAX_LOST_STEPS
DESTROY_A_COPY = ("host_loss", "spare_loss", "corrupt_copy")


class Restart(NamedTuple):
    """The job had committed step `left`, and went on from `step`."""

    left: int
    step: int
    is_from_memory: bool
    is_from_rescue: bool
    num_destroyed: int
    """The faults that have destroyed a copy, since the hosts last had the time to make up for one."""


def restarts_of(events):
    committed, struck_at, num_destroyed, rescued = 0, 0, 0, set()
    for event in events:
        if event["event"] == "commit":
            committed = event["step"]
            if committed > struck_at + MAX_LOST_STEPS_WITH_A_COPY:
                num_destroyed = 0
        elif event["event"] == "fault_injected" and event["kind"] in DESTROY_A_COPY:
            struck_at = committed
            num_destroyed += 1
        elif event["event"] == "checkpoint" and event["is_rescue"]:
            rescued.add(event["step"])
        elif event["event"] == "restored" and event["attempt"]:
            step = event["step"]
            yield Restart(committed, step, event.get("is_from_memory", False), step in rescued, num_destroyed)
            committed = step


def check_restarts(job):
    """Only two faults that each destroy a copy may cost more than a few steps. Returns the restarts."""
    restarts = list(restarts_of(job.events()))
    for restart in restarts:
        if restart.num_destroyed >= 2:
            continue
        assert restart.is_from_memory or restart.is_from_rescue, f"it went back to disk: {restart}"
        limit = MAX_LOST_STEPS_WITH_A_COPY if restart.num_destroyed else MAX_LOST_STEPS
        assert restart.left - restart.step <= limit, f"too many steps were lost: {restart}"
    assert any(restart.is_from_memory for restart in restarts), "no memory copy was used; give more faults"
    return restarts


def check_bits(job, new_calm_job, breaks):
    """Train the stretch that had most faults again with none, and compare. Returns its ends and its faults.

    No stretch spans one of the steps in `breaks`, at which the job has left a fault-free run's path.
    """
    written = (event["step"] for event in job.events("checkpoint", is_rescue=False))
    ends = [0, *sorted({step for step in written if job.checkpoint(step).is_dir()})[:-1]]
    struck = [event["step"] for event in job.events("fault_injected")]
    num_faults = {
        (first, last): sum(first < step <= last for step in struck)
        for first, last in itertools.combinations(ends, 2)
        if not any(first <= step < last for step in breaks)
    }
    assert any(num_faults.values()), "no fault lies between two checkpoints; give the soak more faults"
    first, last = max(num_faults, key=num_faults.get)

    calm = new_calm_job(f"replay-{first}")
    if first:
        shutil.copytree(job.checkpoint(first), calm.checkpoint(first))
    try:
        calm.start().wait_for("checkpoint", step=last)
        calm.process.terminate()
        calm.finish(75)
    finally:
        calm.close()
    assert_same_weights(job.checkpoint(last), calm.checkpoint(last))
    return first, last, num_faults[first, last]
