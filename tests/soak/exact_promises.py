"""What exact mode promises of a run that faults have struck: whole batches, and the fault-free weights."""

import itertools
import math
import shutil

import torch
from jobs import read_weights

NUM_REPLAYS = 5
# Rounding gives a far smaller part of a stretch's whole change, and one wrong batch a larger one.
MAX_DRIFT = 0.005
# A bit that flips within a step is trained on until the next digest finds it.
FLIP_STEPS = 20


def shrunk_stretches(job):
    """Each is the step after which the job announced a smaller batch, and the last step that had it."""
    restored = [event["step"] for event in job.events("batch_restored")]
    starts = [event["step"] for event in job.events("batch_shrunk")]
    return [(start, min((end for end in restored if end > start), default=math.inf)) for start in starts]


def touches(stretches, first, last):
    return any(start < last and first < end for start, end in stretches)


def check_batches(job, commits, batch_tokens):
    """Every step has the whole global batch, unless the job has said otherwise. Returns how many had."""
    shrunk = shrunk_stretches(job)
    totals = [(each["step"], each["total_tokens"]) for each in (next(iter(c.values())) for c in commits)]
    num_whole = 0
    for (first, before), (last, after) in itertools.pairwise([(0, 0), *totals]):
        if not touches(shrunk, first, last):
            assert after - before == (last - first) * batch_tokens, f"step {last} has {after - before} tokens"
            num_whole += last - first
    return num_whole


def check_weights(job, new_calm_job, interval):
    """Train the stretches between checkpoints that had most faults again with none, and compare.

    A whole run cannot be compared, since training magnifies rounding. Returns each stretch's drift.
    """
    faults = job.events("fault_injected")
    flips = [(each["step"] - 1, each["step"] + FLIP_STEPS) for each in faults if each["kind"] == "bit_flip"]
    exempt = shrunk_stretches(job) + flips
    saved = {event["step"] for event in job.events("checkpoint") if job.checkpoint(event["step"]).is_dir()}
    num_faults = {
        first: sum(first < each["step"] <= first + interval for each in faults)
        for first in saved
        if first % interval == 0
        and first + interval in saved
        and not touches(exempt, first, first + interval)
    }
    chosen = sorted(filter(num_faults.get, num_faults), key=num_faults.get)[-NUM_REPLAYS:]
    assert chosen, "no fault lies between two checkpoints; give the soak more faults"

    drifts = {}
    for first in chosen:
        last = first + interval
        calm = new_calm_job(f"replay-{first}")
        shutil.copytree(job.checkpoint(first), calm.checkpoint(first))
        try:
            calm.start().wait_for("checkpoint", step=last)
            calm.process.terminate()
            calm.finish(75)
        finally:
            calm.close()
        start, struck, expected = (
            torch.cat([weight.flatten() for _, weight in sorted(read_weights(path).items())])
            for path in (job.checkpoint(first), job.checkpoint(last), calm.checkpoint(last))
        )
        drift = drifts[first] = float((struck - expected).norm() / (expected - start).norm())
        assert drift < MAX_DRIFT, f"faults changed steps {first} to {last}, by {drift:.2g} of their change"
    return drifts
