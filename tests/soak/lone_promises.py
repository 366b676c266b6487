"""What memory copies promise a lone replica: few steps lost, no needless trip to disk, and the same bits."""

import itertools
import shutil
from typing import NamedTuple

from jobs import assert_same_weights

MAX_LOST_STEPS = 5
# A partner may lack the newest copy, and a corrupt copy gives way to the one before.
MAX_LOST_STEPS_WITH_A_COPY = 2 * MAX_LOST_STEPS


class Restart(NamedTuple):
    """The job had committed step `left`, and went on from `step`."""

    left: int
    step: int
    is_from_memory: bool
    is_from_rescue: bool
    num_destroyed: int
    """The faults that have destroyed a copy, since the hosts last had the time to make up for one."""


def restarts_of(events, is_spare_partner):
    destroying = ["host_loss", "corrupt_copy", *(["spare_loss"] if is_spare_partner else [])]
    committed, rescued = 0, set()
    # Until a partner has been there for a few steps, it is as if its copy had been destroyed.
    has_partner, exposed_at, num_destroyed = not is_spare_partner, 0, 1
    for event in events:
        if event["event"] == "commit":
            committed = event["step"]
            if not has_partner:
                exposed_at = committed
            elif committed > exposed_at + MAX_LOST_STEPS_WITH_A_COPY:
                num_destroyed = 0
        elif event["event"] == "spare_hosts" and is_spare_partner:
            has_partner = bool(event["hosts"])
        elif event["event"] == "fault_injected" and event["kind"] in destroying:
            exposed_at = committed
            num_destroyed += 1
        elif event["event"] == "checkpoint" and event["is_rescue"]:
            rescued.add(event["step"])
        elif event["event"] == "restored" and event["attempt"]:
            step = event["step"]
            yield Restart(committed, step, event.get("is_from_memory", False), step in rescued, num_destroyed)
            committed = step


def check_restarts(job, *, is_spare_partner):
    """Only two faults that each destroy a copy may cost more than a few steps. Returns the restarts."""
    restarts = list(restarts_of(job.events(), is_spare_partner))
    for restart in restarts:
        if restart.num_destroyed >= 2:
            continue
        assert restart.is_from_memory or restart.is_from_rescue, f"it went back to disk: {restart}"
        limit = MAX_LOST_STEPS_WITH_A_COPY if restart.num_destroyed else MAX_LOST_STEPS
        assert restart.left - restart.step <= limit, f"too many steps were lost: {restart}"
    assert any(restart.is_from_memory for restart in restarts), "no memory copy was used; give more faults"
    return restarts


def check_bits(job, new_calm_job, interval, breaks):
    """Train the stretch that had most faults again with none, and compare. Returns its ends and its faults.

    No stretch spans one of the steps in `breaks`, at which the job has left a fault-free run's path.
    """
    written = (event["step"] for event in job.events("checkpoint", is_rescue=False))
    ends = [0, *sorted({step for step in written if step % interval == 0 and job.checkpoint(step).is_dir()})]
    ends = [
        step for step in ends if step < job.events("job_finished")[0]["step"]
    ]  # A stop's sync is its own.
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
